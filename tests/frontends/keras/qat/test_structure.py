"""Models as people write them: the file must be what was trained, on integer kernels."""

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.quanters import MinMax
from tests.support import Graph, float_kernels, kernels, normal, run, sqnr
from tests.support.keras_models import (
    assert_ships_as_trained,
    functional,
    numpy,
    outputs_of,
    small_cnn,
    subclassed,
    trained,
)

pytestmark = [pytest.mark.keras, pytest.mark.slow]

IMAGES = normal(16, 8, 8, 3)


def prepared_and_shipped(model, x, **options):
    qat = ef.prepare_qat(model, x, **options)
    return qat, assert_ships_as_trained(qat, x)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_step_0_equals_calibrated_quantization(effort):
    model, x = small_cnn(), normal(16, 16, 16, 3)
    _, result = prepared_and_shipped(model, x, effort=effort)
    plain = ef.quantize(model, x, effort=effort)
    for layer in ("conv1", "conv2", "head"):
        np.testing.assert_allclose(Graph(result).scale(layer), Graph(plain).scale(layer), rtol=1e-5)
        np.testing.assert_array_equal(Graph(result).codes(layer), Graph(plain).codes(layer))
    assert kernels(result) == kernels(plain)
    assert (kernels(result)["QLinearConv"], kernels(result)["QLinearAdd"]) == (2, 1)


def test_nested_models_keep_their_nesting():
    inner = keras.Sequential([L.Conv2D(4, 3, activation="relu", name="conv")], name="inner")
    model = keras.Sequential([keras.Input((8, 8, 3)), inner, L.Flatten(), L.Dense(2, name="head")])
    qat, result = prepared_and_shipped(model, IMAGES)
    assert isinstance(qat, keras.Sequential)
    assert [layer.name for layer in qat.layers] == [layer.name for layer in model.layers]
    assert qat.get_layer("inner").get_layer("conv") is not inner.get_layer("conv")
    assert Graph(result).is_quantized("inner/conv", 1)
    assert float_kernels(result) == 0


def test_subclassed_model_with_custom_layers():
    model = subclassed()
    qat = trained(ef.prepare_qat(model, IMAGES), IMAGES, normal(16, 4))
    result = assert_ships_as_trained(qat, IMAGES)
    assert isinstance(qat, type(model))
    assert not np.allclose(numpy(qat.blocks[0].gain), numpy(model.blocks[0].gain))
    assert (kernels(result)["QLinearConv"], float_kernels(result)) == (3, 0)


def test_a_shared_layer_stays_tied_with_a_range_for_each_call():
    conv = L.Conv2D(4, 3, name="shared")
    model = functional(lambda a, b: [conv(a), conv(b)], (8, 8, 3), (8, 8, 3))
    qat = ef.prepare_qat(model, {"x": IMAGES, "x1": 100 * IMAGES})
    graph = Graph(assert_ships_as_trained(qat, [IMAGES, 100 * IMAGES]))
    assert len(qat.trainable_weights) == 2
    assert graph.feeder("shared", 1).input[0] == graph.feeder("shared_1", 1).input[0]
    for index in (0, 2):
        small, large = sorted(
            (graph.scale(name, index) for name in ("shared", "shared_1")), key=np.max
        )
        np.testing.assert_allclose(large, 100 * small, rtol=1e-4)


def test_arithmetic_and_splits_between_layers():
    def body(x):
        y = L.Conv2D(8, 3)(x)
        left, right = ops.split(y * ops.relu6(y + 3) / 6, 2, axis=-1)
        left = L.BatchNormalization()(L.Conv2D(4, 1)(left))
        return L.Conv2D(2, 1)(L.Lambda(lambda t: ops.tanh(t))(ops.concatenate([left, right], -1)))

    model = functional(body, (8, 8, 3))
    qat, result = prepared_and_shipped(model, IMAGES)
    assert kernels(result)["QLinearConv"] == 3
    ef.qat.set_enabled(qat, False)
    np.testing.assert_array_equal(outputs_of(qat, IMAGES), outputs_of(model, IMAGES))


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.Conv2D(4, 3, dilation_rate=2, name="conv"),
        lambda: L.Conv2DTranspose(4, 3, 2, name="conv"),
        lambda: L.DepthwiseConv2D(3, depth_multiplier=2, name="conv"),
        lambda: L.SeparableConv2D(4, 3, name="conv"),
    ],
    ids=["dilated", "transposed", "depthwise", "separable"],
)
def test_batch_normalization_folds_into_every_kind_of_convolution(make):
    model = functional(lambda x: L.ReLU()(L.BatchNormalization()(make()(x))), (8, 8, 3))
    _, result = prepared_and_shipped(model, IMAGES)
    assert "BatchNormalization" not in {node.op_type for node in result.model.graph.node}
    assert result.plan.weight_site("conv").scale.shape == (model.output_shape[-1],)


def test_depthwise_scales_follow_the_exported_channel_order():
    model = functional(L.DepthwiseConv2D(3, depth_multiplier=2, name="conv"), (8, 8, 3))
    peaks = np.arange(1, 7, dtype="f")
    model.get_layer("conv").kernel.assign(np.ones((3, 3, 3, 2), "f") * peaks.reshape(3, 2))
    scales = Graph(prepared_and_shipped(model, IMAGES)[1]).scale("conv", 1)
    np.testing.assert_allclose(scales / scales[0], peaks, rtol=1e-6)


def test_per_tensor_weights_simulate_the_fold():
    config = ef.QuantConfig(weight=MinMax(bits=4, per_channel=False))
    _, result = prepared_and_shipped(small_cnn(), normal(16, 16, 16, 3), config=config)
    assert Graph(result).scale("conv1", 1).shape == ()
    assert np.abs(Graph(result).codes("conv1").astype(int)).max() == 7


def attention_model(**options):
    def body(tokens):
        x = L.Embedding(20, 16, mask_zero=True, name="embed")(tokens)
        x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 8, name="mha", **options)(x, x))
        return L.Dense(2)(L.GlobalAveragePooling1D()(x))

    return functional(body, (None,), dtype="int32")


TOKENS = np.random.default_rng(0).integers(1, 20, (8, 6), "int32") * np.int32([1, 1, 1, 1, 0, 0])


def test_attention_projections_and_embeddings_are_integers():
    qat = trained(ef.prepare_qat(attention_model(), TOKENS), TOKENS, normal(8, 2))
    result = assert_ships_as_trained(qat, TOKENS)
    assert not result.verify(TOKENS).float_layers
    assert Graph(result).constants[Graph(result).nodes["embed"].input[0]].dtype == np.int8


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_attention_products_are_covered_where_target_or_rule_asks(target, dropout):
    config = ef.QuantConfig(target=target)
    if target == "onnxruntime":
        config.add_name_config("mha", ef.AUTO, ef.AUTO)
    _, result = prepared_and_shipped(attention_model(dropout=dropout), TOKENS, config=config)
    graph = Graph(result)
    products = [
        n for n, node in graph.nodes.items() if node.op_type == "MatMul" and n.startswith("mha")
    ]
    assert len(products) == 6
    assert all(graph.is_quantized(name, 0) and graph.is_quantized(name, 1) for name in products)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_integer_inputs_and_outputs(target):
    x = normal(8, 16, 16, 3)
    qat = ef.prepare_qat(small_cnn(), x, config=ef.QuantConfig(target=target, integer_io=True))
    result = ef.convert(qat)
    ends = (*result.model.graph.input, *result.model.graph.output)
    assert [end.type.tensor_type.elem_type for end in ends] == [
        3 if target == "tensorrt" else 2
    ] * 2
    scale, zero_point = result.plan.output_site("head").qparams
    assert sqnr(outputs_of(qat, x)[0], (result.predict(x)[0] - np.float32(zero_point)) * scale) > 25


def test_recurrent_layers_stay_float_and_say_so():
    model = functional(lambda x: L.Dense(2)(L.GRU(4, name="gru")(x)), (3, 5))
    _, result = prepared_and_shipped(model, normal(8, 3, 5))
    assert result.plan.float_layers["gru"] == "training cannot reach its weights"


def test_weights_of_a_custom_layer_train_quantized():
    class Projection(keras.Layer):
        def build(self, shape):
            self.matrix = self.add_weight((shape[-1], 4))

        def call(self, x):
            return ops.matmul(x, self.matrix)

    _, result = prepared_and_shipped(functional(Projection(name="own"), (6,)), normal(8, 6))
    assert Graph(result).codes("own").dtype == np.int8
    assert float_kernels(result) == 0


def test_a_layer_that_cannot_be_opened_trains_in_float_after_a_warning():
    class Angle(keras.Layer):
        def call(self, x):
            return 50 * ops.arctan2(x, 1.0)

    model = functional(lambda x: L.Dense(2)(Angle(name="angle")(L.Dense(4)(x))), (3,))
    x = normal(16, 3)
    with pytest.warns(ef.EightfoldWarning, match="'angle'.*'arctan2'"):
        qat = ef.prepare_qat(model, x)
    expected = outputs_of(model, x)[0]
    assert 0 < np.abs(outputs_of(qat, x)[0] - expected).max() < 0.05 * np.ptp(expected)
    assert "'arctan2'" in ef.qat.float_layers(qat)["angle"]
    with pytest.raises(ef.EightfoldError, match="register_lowering"):
        ef.convert(trained(qat, x, normal(16, 2), optimizer=keras.optimizers.SGD(1e-5)))
    ef.register_lowering(Angle, lambda layer, x: 50 * ops.arctan(x))
    assert float_kernels(assert_ships_as_trained(qat, x)) == 0


def test_a_bias_that_would_overflow_widens_the_scale_in_training_too():
    model = functional(L.Dense(2, name="dense"), (4,))
    model.set_weights([normal(4, 2, scale=1e-7), np.float32([5, -5])])
    qat, result = prepared_and_shipped(model, normal(8, 4))
    np.testing.assert_allclose(run(result, normal(8, 4)), [[5, -5]] * 8, rtol=1e-4)
    np.testing.assert_allclose(outputs_of(qat, normal(8, 4))[0], [[5, -5]] * 8, rtol=1e-4)


def test_a_channel_with_zero_gamma_ships_its_bias():
    model, x = small_cnn(), normal(8, 16, 16, 3)
    model.get_layer("bn1").gamma.assign(np.float32([0, 1, -1, 1, 0, 1, 1, -2]))
    prepared_and_shipped(model, x)
