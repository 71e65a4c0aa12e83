"""Files from other tools, Keras models, and models with external data."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import eightfold as ef
from tests.debugging.cases import IMAGES, chain, debugged, encoder, rescaled, sentences
from tests.support import normal, residual_network


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter([feeds])

    def get_next(self):
        return next(self.feeds, None)


def by_onnxruntime(model, feeds, folder, **options):
    onnx.save(model, folder / "float.onnx")
    paths = folder / "float.onnx", folder / "int8.onnx"
    quantization.quantize_static(*paths, Reader(feeds), reduce_range=True, **options)
    return paths


def assert_paired(debugger, layers):
    assert not any("float model" in note for note in debugger.verdict().notes)
    assert debugger.verdict().healthy
    assert all(25 < debugger.layer_statistics[name]["weight_sqnr"] < 60 for name in layers)
    assert min(layer["sqnr"] for layer in debugger.layer_statistics.values()) > 20


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": quantization.QuantType.QUInt8},
        {"extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True}},
    ],
)
def test_onnx_runtimes_files(tmp_path, options):
    images = normal(16, 3, 16, 16)
    source, file = by_onnxruntime(residual_network(), {"x": images}, tmp_path, **options)
    assert_paired(debugged(source, images, quantized_model=file), ["stem", "conv1", "logits"])
    edited = rescaled(file, lambda graph: graph.feeder("add").input[1], 50)
    assert debugged(source, images, quantized_model=edited).ranking()[0].name == "conv2"


def test_onnx_runtimes_file_of_unnamed_nodes(tmp_path):
    model = chain()
    for node in model.graph.node:
        node.name = ""
    source, file = by_onnxruntime(model, {"x": IMAGES}, tmp_path)
    assert_paired(debugged(source, quantized_model=file), ["Conv", "Conv_1", "Conv_2", "Gemm"])


def test_onnx_runtimes_encoders_static_and_dynamic(tmp_path):
    source, file = by_onnxruntime(encoder(), sentences(), tmp_path)
    assert_paired(debugged(source, sentences(), quantized_model=file), ["embed", "up", "down"])
    quantization.quantize_dynamic(source, file, reduce_range=True)
    assert_paired(debugged(source, sentences(), quantized_model=file), ["embed", "up", "down"])


def test_a_file_of_fused_operators_is_refused(tmp_path):
    fused = quantization.QuantFormat.QOperator
    source, file = by_onnxruntime(chain(), {"x": IMAGES}, tmp_path, quant_format=fused)
    with pytest.raises(ef.EightfoldError, match="QLinearConv.*Q/DQ format"):
        debugged(source, quantized_model=file)


@pytest.mark.extras
def test_nncfs_files():
    import nncf

    images = normal(16, 3, 16, 16)
    file = nncf.quantize(residual_network(), nncf.Dataset([{"x": x[None]} for x in images]))
    debugger = debugged(residual_network(), images, quantized_model=file)
    assert not any("float model" in note for note in debugger.verdict().notes)
    assert all(debugger.layer_statistics[name]["weight_sqnr"] > 35 for name in ("stem", "conv2"))
    edited = rescaled(file, lambda graph: graph.feeder("conv2").input[1], 0.05)
    assert debugged(residual_network(), images, quantized_model=edited).ranking()[0].name == "conv1"

    smoothed = nncf.quantize(
        encoder(), nncf.Dataset([sentences()]), model_type=nncf.ModelType.TRANSFORMER
    )
    debugger = debugged(encoder(), sentences(), quantized_model=smoothed)
    assert not any("float model" in note for note in debugger.verdict().notes)
    assert all(debugger.layer_statistics[name]["weight_sqnr"] > 35 for name in ("up", "down"))


def test_external_data(tmp_path):
    onnx.save(encoder(), tmp_path / "big.onnx", save_as_external_data=True, size_threshold=256)
    debugger = debugged(tmp_path / "big.onnx", sentences())
    assert debugger.layer_statistics == debugged(encoder(), sentences()).layer_statistics
    assert debugger.verdict().healthy


@pytest.fixture(scope="module")
def keras_model():
    import keras

    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            keras.layers.Conv2D(8, 3, name="conv1"),
            keras.layers.BatchNormalization(name="bn1"),
            keras.layers.ReLU(name="relu1"),
            keras.layers.Conv2D(8, 3, activation="relu", name="conv2"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, name="head"),
        ]
    )


def test_a_keras_model_is_debugged_by_its_layers_names(keras_model):
    images, config = IMAGES.transpose(0, 2, 3, 1), ef.QuantConfig()
    config.add_layer_config(keras_model.get_layer("conv2"), ef.AUTO, ef.quanters.Auto(bits=3))
    debugger = debugged(keras_model, images, config=config)
    first = debugger.ranking()[0]
    assert first.name == "conv2"
    assert ef.quantize(keras_model, images, config=first.config).verify(images).sqnr > 30
    for options, gone in [
        (ef.QuantizationDebugOptions(denylisted_ops=["Conv2D"]), {"conv1", "conv2"}),
        (ef.QuantizationDebugOptions(denylisted_ops=["FULLY_CONNECTED"]), {"head"}),
        (ef.QuantizationDebugOptions(denylisted_nodes=["conv2"]), {"conv2"}),
    ]:
        debugger.options = options
        debugger.run()
        assert {"conv1", "conv2", "head"} - set(debugger.layer_statistics) == gone


def test_a_qat_models_weights_are_compared_with_its_own(keras_model):
    images = IMAGES.transpose(0, 2, 3, 1)
    qat = ef.prepare_qat(keras_model, images)
    for weight in qat.trainable_weights:
        if weight.name == "kernel":  # As training would.
            weight.assign(np.asarray(weight) * 0.9)
    debugger = debugged(keras_model, images, quantized_model=qat)
    assert all(debugger.layer_statistics[x]["weight_sqnr"] > 35 for x in ("conv1", "conv2", "head"))
    assert debugger.model_statistics["sqnr"] < 20
    assert "Training has moved its weights" in debugger.verdict().notes[0]
    saved = debugged(keras_model, images, quantized_model=ef.convert(qat).model)
    assert not any(finding.alarm for finding in saved.ranking())
    assert "weight_sqnr" not in saved.layer_statistics["conv2"]
    assert debugged(qat, images, quantized_model=qat).verdict().healthy
