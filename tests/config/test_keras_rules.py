"""Rules on Keras layers hold alike after training and during it."""

import keras
import pytest
from keras import layers as L

import eightfold as ef
from eightfold.quanters import MinMax
from tests.support import Graph, float_kernels, kernels, normal
from tests.support.keras_models import Block, assert_ships_as_trained, functional, small_cnn

X = normal(8, 16, 16, 3)


@pytest.fixture(params=["quantize", "prepare_qat"])
def road(request):
    if request.param == "quantize":
        return lambda model, config: ef.quantize(model, X, config=config, effort="fast")
    return lambda model, config: assert_ships_as_trained(
        ef.prepare_qat(model, X, config=config), X, 20
    )


class WideConv(L.Conv2D):
    pass


def test_layer_name_type_enclosing_model_and_global(road):
    convs = [WideConv(3, 1, name=name) for name in "abc"]
    inner = keras.Sequential([*convs, L.Dense(3, name="d")], name="inner")
    model = functional(lambda x: L.Dense(2, name="e")(inner(x)), (16, 16, 3))
    config = ef.QuantConfig(ef.AUTO, MinMax(bits=7))
    config.add_layer_config(convs[0], ef.AUTO, MinMax(bits=3))
    config.add_name_config(["inner/a", "b"], ef.AUTO, MinMax(bits=4))
    config.add_type_config(L.Conv2D, ef.AUTO, MinMax(bits=5))
    config.add_layer_config(inner, ef.AUTO, MinMax(bits=6))
    bits = {s.layer: s.format.bits for s in road(model, config).plan.sites if s.kind == "weight"}
    assert bits == {"inner/a": 3, "inner/b": 4, "inner/c": 5, "inner/d": 6, "e": 7}
    assert "inner/d (Dense): activation: Auto(), weight: MinMax(bits=6)" in config.details(model)


@pytest.mark.parametrize("layer_type", [L.Dense, "Dense", "Gemm", "MatMul"])
def test_types_are_classes_their_names_or_operators(layer_type):
    config = ef.QuantConfig()
    config.add_type_config(layer_type)
    assert list(ef.quantize(small_cnn(), X, config=config).verify(X).float_layers) == ["head"]


def test_an_excluded_layer_runs_in_float(road):
    config = ef.QuantConfig()
    config.add_name_config("conv2")
    result = road(small_cnn(), config)
    assert (kernels(result)["QLinearConv"], float_kernels(result)) == (1, 1)


@pytest.mark.parametrize("quanter", [MinMax(bits=4), MinMax(symmetric=True)])
def test_narrow_and_symmetric_formats_reach_integer_kernels(road, quanter):
    result = road(small_cnn(), ef.QuantConfig(quanter, quanter))
    assert float_kernels(result) == 0
    assert abs(Graph(result).codes("conv2").astype(int)).max() <= 2 ** (quanter.bits - 1) - 1


def test_picked_inputs_and_a_normalization_that_is_singled_out(road):
    config = ef.QuantConfig(None, None, target="tensorrt")
    config.add_name_config("add", ef.AUTO, inputs=[1])
    config.add_name_config("bn1", ef.AUTO)
    graph = Graph(road(small_cnn(), config))
    assert [graph.is_quantized(*edge) for edge in [("add", 0), ("add", 1), ("bn1", 0)]] == [
        False,
        True,
        True,
    ]


def test_a_customized_leaf_is_quantized_as_one_layer(road):
    model = functional(lambda x: L.Conv2D(2, 1)(Block(3, name="block")(x)), (16, 16, 3))
    config = ef.QuantConfig(target="tensorrt")
    assert config.customized_leaves == []
    config.add_customized_leaf(Block)
    inside = [site for site in road(model, config).plan.sites if site.layer.startswith("block")]
    assert config.customized_leaves == [Block]
    assert {site.kind for site in inside} == {"input"}
    assert len({float(site.scale) for site in inside}) == 1


def test_the_default_mapping_lists_the_layers_with_quantized_weights():
    mapping = ef.QuantConfig().default_qat_layer_mapping
    assert mapping[L.Dense] is mapping[L.Conv2D] is ef.qat.WeightQuantizer


def test_a_layer_rule_is_saved_by_path(tmp_path):
    inner = keras.Sequential([L.Conv2D(3, 1, name="conv")], name="inner")
    model = functional(lambda x: L.Conv2D(2, 1, name="last")(inner(x)), (16, 16, 3))
    config = ef.QuantConfig()
    config.add_layer_config(inner.get_layer("conv"))
    config.save(tmp_path / "config.toml")
    assert "inner/conv" in ef.quantize(model, X, config=tmp_path / "config.toml").plan.float_layers


def test_a_saved_layer_rule_never_widens_to_others_of_its_name(tmp_path):
    blocks = [keras.Sequential([L.Conv2D(3, 1, name="conv")], name=name) for name in "ab"]
    config = ef.QuantConfig()
    config.add_layer_config(blocks[0].get_layer("conv"))
    config.save(tmp_path / "config.toml")
    model = functional(lambda x: blocks[1](blocks[0](x)), (16, 16, 3))
    with pytest.raises(ef.EightfoldError, match="'a/conv', 'b/conv' have that name"):
        ef.quantize(model, X, config=tmp_path / "config.toml")
