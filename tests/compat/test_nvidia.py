"""NVIDIA's interface: specs, wrappers, settings, errors and utilities."""

import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers

import eightfold as ef
from eightfold.compat import tensorflow_quantization as tq
from eightfold.compat.tensorflow_quantization import (
    custom_qdq_cases as cases,
    quantize_wrappers,
    quantizers,
    utils,
)
from eightfold.compat.tensorflow_quantization.quantize import LayerConfig
from tests.support import Graph, normal, run_all, sqnr

X = normal(8, 8, 8, 4, scale=30)


def block(name="block"):
    x = keras.Input((8, 8, 4), name="x")
    branch = layers.BatchNormalization(name="bn")(layers.Conv2D(4, 1, name="conv")(x))
    return keras.Model(x, layers.Add(name="add")([branch, x]), name=name)


def stack(*steps):
    return keras.Sequential([keras.Input((8, 8, 4)), *steps])


def spec_of(*args, **kwargs):
    spec = tq.QuantizationSpec()
    spec.add(*args, **kwargs)
    return spec


def placed(model):
    """The quantizers of each layer that has any."""
    found = {}
    for layer, _, point, _ in model._preparation.wiring.connections():
        found.setdefault(layer.name, set()).add(point)
    return found


def converted(model, folder, **options):
    model(X, training=True)
    tq.convert_keras_model_to_onnx(model, folder / "model.onnx", **options)
    return Graph(folder / "model.onnx")


@pytest.fixture
def registry(monkeypatch):
    """Starts with the shipped wrappers only, and forgets those that a test defines."""
    known = tq.BaseQuantizeWrapper.CHILD_WRAPPERS
    known = {name: wrapper for name, wrapper in known.items() if name in vars(quantize_wrappers)}
    monkeypatch.setattr(tq.BaseQuantizeWrapper, "CHILD_WRAPPERS", known)


@pytest.mark.keras
def test_the_copy_starts_accurate_far_beyond_a_range_of_six():
    model = block()
    quantized = tq.quantize_model(model)
    assert quantized.name == model.name and not quantized.compiled
    outputs = [keras.ops.convert_to_numpy(each(X)) for each in (model, quantized)]
    assert 35 < sqnr(*outputs) < 70


def test_nested_models_are_quantized_and_addressed_by_path(tmp_path):
    model = stack(block("first"), block("second"))
    spec = spec_of("second/conv", quantize_input=False, quantize_weight=False)
    graph = converted(tq.quantize_model(model, "full", spec, [cases.ResNetV1QDQCase()]), tmp_path)
    assert graph.is_quantized("first/conv", 1) and not graph.is_quantized("second/conv", 1)
    for name in ("first/add", "second/add"):
        assert [graph.is_quantized(name, index) for index in (0, 1)] == [False, True]
    assert spec.layers == [LayerConfig("second/conv", False, False, False)]


def test_class_entries_honour_their_flags():
    model = stack(
        layers.Conv2D(4, 1, name="a"), layers.Dense(4, name="b"), layers.Dense(4, name="c")
    )
    spec = spec_of(
        ["Conv2D", "Dense", "c"], [True, True, False], [False, False, True], [False, True, True]
    )
    assert placed(tq.quantize_model(model, quantization_spec=spec)) == {
        "b": {"weight:_kernel"},
        "c": {"weight:_kernel", "input:0"},
    }


def test_a_case_skips_the_layers_that_the_user_named():
    spec = spec_of("add", quantization_index=[0])
    model = tq.quantize_model(block(), "partial", spec, [cases.ResNetV1QDQCase()])
    assert placed(model) == {"add": {"input:0"}}


def test_the_efficientnet_case_rounds_both_factors():
    x = keras.Input((8, 8, 4))
    gate = layers.Conv2D(4, 1, activation="sigmoid")(
        layers.GlobalAveragePooling2D(keepdims=True)(x)
    )
    model = keras.Model(x, layers.Multiply(name="excite")([x, gate]) + x)
    quantized = tq.quantize_model(model, "partial", custom_qdq_cases=[cases.EfficientNetQDQCase()])
    assert placed(quantized) == {"excite": {"input:0", "input:1"}}


def test_a_users_case_can_use_the_helpers():
    class AfterNormalization(tq.CustomQDQInsertionCase):
        def case(self, keras_model, qspec):
            parents = utils.find_my_predecessors(keras_model, "add")
            picked = [i for i, parent in enumerate(parents) if cases.is_parent_pattern(parent)]
            return spec_of("add", quantization_index=picked)

    model = tq.quantize_model(block(), "partial", custom_qdq_cases=[AfterNormalization()])
    assert placed(model) == {"add": {"input:0"}}


def test_a_wrapper_subclass_turns_its_class_on(registry, tmp_path, caplog):
    model = stack(layers.Conv2DTranspose(5, 2, name="up"), layers.GlobalMaxPooling2D(name="pool"))
    assert sqnr(model(X), tq.quantize_model(model)(X)) > 100 and "'up'" in caplog.text

    class Conv2DTransposeQuantizeWrapper(tq.WeightedBaseQuantizeWrapper):
        pass

    class GlobalMaxPool2DQuantizeWrapper(tq.NonWeightedBaseQuantizeWrapper):
        def call(self, inputs, training=None):
            return super().call(inputs, training=training)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ef.EightfoldWarning)
        graph = converted(tq.quantize_model(model), tmp_path)
    assert graph.is_quantized("up") and graph.scale("up", 1).shape == (5,)
    assert graph.is_quantized("pool")


def test_a_wrapper_with_its_own_code_is_told_that_it_is_not_run(registry):
    class DenseQuantizeWrapper(tq.BaseQuantizeWrapper):
        def call(self, inputs, training=None):
            return self.layer.call(inputs)

    with pytest.warns(UserWarning, match="add_qat_layer_mapping"):
        tq.quantize_model(stack(layers.Dense(2)))


def test_what_trains_at_4_bits_ships_at_4_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(tq, "G_NUM_BITS", 4)
    model = tq.quantize_model(stack(layers.Conv2D(4, 3, name="conv")))
    monkeypatch.undo()
    graph = converted(model, tmp_path)
    assert np.abs(graph.codes("conv")).max() == 7
    (actual,) = run_all(graph.proto, X, fuse=False)
    assert sqnr(model(X), actual) > 80


def test_asymmetric_ranges_are_declined_aloud(monkeypatch):
    monkeypatch.setattr(tq, "G_SYMMETRIC", False)
    with pytest.warns(UserWarning, match="G_SYMMETRIC"):
        tq.quantize_model(block())


class Subclassed(keras.Model):
    def call(self, x):
        return x


class ReturnsAList(tq.CustomQDQInsertionCase):
    def case(self, keras_model, qspec):
        return ["add"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: tq.quantize_model(Subclassed()), "prepare_qat"),
        (lambda: tq.quantize_model(None), "takes a Keras model"),
        (lambda: tq.quantize_model(block(), "partial"), "needs a quantization_spec"),
        (lambda: tq.quantize_model(block(), "Full"), "'full' or 'partial'"),
        (lambda: tq.quantize_model(block(), "full", spec_of("MaxPool2D", True)), "'MaxPooling2D'"),
        (lambda: tq.quantize_model(block(), custom_qdq_cases=[ReturnsAList()]), "must return"),
        (lambda: tq.quantize_model(block(), custom_qdq_cases=[cases.BNQDQCase]), "instances"),
        (lambda: spec_of(["a", "b"], [True]), "needs 2 items"),
        (lambda: quantize_wrappers.DenseQuantizeWrapper(layers.Dense(1)), "quantize_model"),
        (lambda: utils.find_my_successors(Subclassed(), "x"), "Functional"),
        (lambda: utils.find_my_successors(block(), 3), "string"),
        (lambda: utils.KerasModelTraveller().get_layer_names("model"), "Keras model"),
    ],
)
def test_mistakes_raise_assertion_errors_that_are_ours_too(mistake, words):
    with pytest.raises(AssertionError, match=words) as caught:
        mistake()
    assert isinstance(caught.value, ef.EightfoldError)


def test_a_failed_call_leaves_no_state():
    with pytest.raises(NotImplementedError):
        tq.quantize_model(block(), custom_qdq_cases=[tq.CustomQDQInsertionCase()])
    assert set(placed(tq.quantize_model(block()))) == {"conv"}


def test_an_untrained_model_converts_with_a_warning_and_is_not_changed(tmp_path):
    model = tq.quantize_model(block())
    before = model.get_weights()
    with pytest.warns(UserWarning, match="random noise"):
        tq.convert_keras_model_to_onnx(model, tmp_path / "model.onnx")
    assert Graph(tmp_path / "model.onnx").is_quantized("conv")
    np.testing.assert_equal(model.get_weights(), before)


@pytest.mark.parametrize("opset", [13, 17, 22])
def test_the_file_has_the_opset_that_is_asked_for(opset, tmp_path):
    model = tq.quantize_model(stack(block(), layers.GlobalAveragePooling2D(), layers.Dense(3)))
    proto = converted(model, tmp_path, opset=opset).proto
    onnx.checker.check_model(proto, full_check=True)
    assert proto.opset_import[0].version == opset
    assert sqnr(model(X), run_all(proto, X, fuse=False)[0]) > 40


def test_folders_are_strings_and_keep_what_they_hold(tmp_path):
    assets = tq.CreateAssetsFolders(tmp_path / "a" / "b")
    assets.add_folder("run")
    Path(assets.run.fp32 + "/notes.txt").write_text("kept")
    assets.add_folder("run")
    assert Path(assets.run.fp32, "notes.txt").read_text() == "kept"
    assert assets.run.int8_saved_model == str(tmp_path / "a/b/run/int8/saved_model.keras")
    assert assets.run.fp32_onnx_model == str(tmp_path / "a/b/run/fp32/original.onnx")
    with pytest.raises(ef.EightfoldError, match="does not exist"):
        tq.convert_saved_model_to_onnx(assets.run.int8_saved_model, assets.run.int8_onnx_model)


def test_cleaning_empties_a_folder_but_never_the_working_one(tmp_path, monkeypatch):
    (tmp_path / "old" / "inner").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ef.EightfoldError, match="working directory"):
        utils.ensure_and_clean_dir(".")
    utils.ensure_and_clean_dir("old")
    assert not list((tmp_path / "old").iterdir())


def test_looking_around_a_model(capsys):
    model, traveller = stack(block(), layers.Dense(2, name="head")), utils.KerasModelTraveller()
    assert [p["name"] for p in utils.find_my_predecessors(model, "block/add")] == ["bn", "x"]
    assert [s["class"] for s in utils.find_my_successors(model, "block")] == ["Dense"]
    assert utils.find_my_predecessors(model, "missing") is None
    assert traveller.get_layer_names(model) == ["x", "conv", "bn", "add", "head"]
    assert traveller.get_layer_names(model, layers.Dense) == ["head"]
    traveller.get_layer_information(model, "Add")
    assert capsys.readouterr().out == "add (Add)\n"


@pytest.mark.keras
def test_last_value_quantize_keeps_the_last_batchs_range():
    low, high = keras.Variable([-6.0, -6.0]), keras.Variable([6.0, 6.0])
    options = {"per_channel": True, "narrow_range": True, "symmetric": True}
    x = np.float32([[127, -1.27], [2.5, 0.014]])
    rounded = keras.ops.convert_to_numpy(quantizers.LastValueQuantize(x, low, high, **options))
    np.testing.assert_allclose(rounded, [[127, -1.27], [2, 0.01]], rtol=1e-5)
    later = quantizers.LastValueQuantize(2 * x, low, high, is_training=False, **options)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(later)[0], [127, -1.27], rtol=1e-5)


@pytest.mark.slow
def test_the_tutorial_runs_shortened_on_the_demos_data(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import nvidia_tutorial
    import tiny_resnet

    assert tiny_resnet.model().count_params() == 137_310
    arguments = "--data demo --most 320 --epochs 2 --fine-tune 1 --output".split()
    accuracy = nvidia_tutorial.main([*arguments, str(tmp_path)])
    assert accuracy["Float"] > 0.15
    assert accuracy["Straight after quantize_model"] == pytest.approx(accuracy["Float"], abs=0.03)
    assert accuracy["Exported INT8 file"] == pytest.approx(accuracy["Fine-tuned"], abs=0.01)
    graph = Graph(tmp_path / "example/int8/quantized.onnx")
    assert (
        sum(
            graph.is_quantized(name, 1)
            for name, node in graph.nodes.items()
            if node.op_type in ("Conv", "Gemm")
        )
        == 9
    )


SCRIPT = """
import tensorflow as tf
from eightfold.compat.tensorflow_quantization import quantize_model, utils

assets = utils.CreateAssetsFolders("assets")
assets.add_folder("run")
layers = tf.keras.layers
model = tf.keras.Sequential([layers.Input((8, 8, 4)), layers.Conv2D(4, 3, name="conv")])
model.export(assets.run.fp32_saved_model)
utils.convert_saved_model_to_onnx(assets.run.fp32_saved_model, assets.run.fp32_onnx_model)
quantized = quantize_model(model)
quantized.compile("sgd", "mse")
quantized.fit(tf.random.normal((64, 8, 8, 4)), tf.zeros((64, 6, 6, 4)), verbose=0)
tf.keras.models.save_model(quantized, assets.run.int8_saved_model)
utils.convert_saved_model_to_onnx(assets.run.int8_saved_model, assets.run.int8_onnx_model)
"""


@pytest.mark.extras
def test_a_tensorflow_script_converts_a_real_saved_model_and_a_qat_model(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    subprocess.run([sys.executable, "-O", "-c", SCRIPT], cwd=tmp_path, check=True)
    files = (
        tmp_path / "assets/run/fp32/original.onnx",
        tmp_path / "assets/run/int8/quantized.onnx",
    )
    assert Graph(files[1]).is_quantized("conv", 1)
    assert sqnr(*(run_all(file, X / 30, fuse=False)[0] for file in files)) > 15


def test_onnx_runtimes_optimizer_does_not_change_a_trained_file(tmp_path):
    """It rounds float biases to int32, which would move some codes in each layer."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "relu", bias_initializer="random_normal") for _ in range(3)]
    x = np.random.default_rng(0).normal(size=(64, 16)).astype("f")
    qat = tq.quantize_model(keras.Sequential([keras.Input((16,), name="x"), *layers]))
    qat(x, training=True)
    tq.convert_keras_model_to_onnx(qat, tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(found, qat.predict_on_batch(x), atol=1e-5)
