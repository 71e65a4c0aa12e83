from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import eightfold as ef
from eightfold.errors import ModelError
from tests.support import Graph, float_kernels, kernels, normal, run, sqnr

QUANTIZE = "quantize model.onnx --data data.npy -o out.onnx"


def small_keras_model(*middle):
    import keras

    keras.utils.set_random_seed(0)
    first, last = keras.layers.Dense(16, "relu", name="hidden"), keras.layers.Dense(4, name="head")
    return keras.Sequential([keras.Input((8,)), first, *middle, last])


def test_writes_an_integer_file_and_ends_with_the_summary(eightfold):
    done = eightfold(QUANTIZE)
    assert done.status == 0
    assert "Wrote out.onnx" in done.out
    assert "SQNR" in done.out
    assert "4 of 4" in done.out
    assert (kernels("out.onnx")["QLinearConv"], float_kernels("out.onnx")) == (3, 0)
    images = np.load("data.npy")
    assert sqnr(run("model.onnx", images), run("out.onnx", images)) > 25


def test_options_override_the_config(eightfold):
    Path("settings.toml").write_text('target = "tensorrt"\neffort = "high"')
    options = "--config settings.toml --target ONNXRuntime --effort fast --integer-io --json"
    done = eightfold(f"{QUANTIZE} {options} --exclude conv* --exclude logits").json
    assert (done["output"], done["target"], done["verified"]) == ("out.onnx", "onnxruntime", True)
    assert set(done["float_layers"]) == {"conv1", "conv2", "logits"}
    assert done["quantized_bytes"] == Path("out.onnx").stat().st_size
    assert float_kernels("out.onnx") == 3
    assert onnx.load("out.onnx").graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8


@pytest.mark.parametrize("activation", ["Dynamic", "float"])
def test_dynamic_and_weight_only_configs_need_no_data(eightfold, activation):
    Path("settings.toml").write_text(f'activation = "{activation}"')
    done = eightfold("quantize model.onnx -o out.onnx --config settings.toml --json").json
    assert done["verified"] is False
    assert done["quantized_bytes"] < Path("model.onnx").stat().st_size
    images = np.load("data.npy")
    assert sqnr(run("model.onnx", images), run("out.onnx", images)) > 25


def test_statistics_stand_in_for_data(eightfold):
    ef.collect_statistics("model.onnx", "data.npy").save("seen.npz")
    assert eightfold("quantize model.onnx --statistics seen.npz -o out.onnx").status == 0
    assert Graph("out.onnx").scale("stem") == pytest.approx(Graph("int8.onnx").scale("stem"))


def test_photo_options_reach_the_calibration(eightfold):
    Path("photos").mkdir()
    for shade in (0, 255):
        Image.new("RGB", (40, 30), (shade,) * 3).save(f"photos/{shade}.png")
    options = "--data photos --resize 16x16 --mean 0.5,0.5,0.5 --std 0.25"
    assert eightfold(f"quantize model.onnx -o out.onnx {options}").status == 0
    assert Graph("out.onnx").scale("stem") == pytest.approx(4 / 255, rel=0.01)


def test_a_file_that_cannot_be_verified_is_still_written(eightfold, monkeypatch):
    def refuse(*_):
        raise ModelError("The outputs differ in shape.")

    monkeypatch.setattr(ef.QuantizedModel, "verify", refuse)
    done = eightfold(QUANTIZE)
    assert (done.status, float_kernels("out.onnx")) == (0, 0)
    assert "could not be verified. The outputs differ in shape." in done.err


@pytest.mark.slow
def test_a_qat_file_keeps_its_trained_scales(eightfold):
    qat = ef.prepare_qat(small_keras_model(), normal(32, 8))
    qat.save("qat.keras")
    np.save("wider.npy", normal(32, 8, scale=10))
    expected = ef.convert(qat).model.SerializeToString()
    for data in ("", "--data wider.npy"):
        assert eightfold(f"quantize qat.keras -o out.onnx {data}").status == 0
        assert Path("out.onnx").read_bytes() == expected
    assert eightfold("inspect qat.keras --json").json["counts"]["integer"] == 2
    eightfold("quantize qat.keras -o out.onnx --exclude head").refused("qat.keras", "prepare_qat")
    eightfold("quantize qat.keras -o out.tflite").refused("'litert'", "chosen in prepare_qat")


def test_code_in_a_keras_file_runs_only_with_trust(eightfold):
    import keras

    small_keras_model(keras.layers.Lambda(lambda x: x * 2)).save("lambda.keras")
    np.save("rows.npy", normal(32, 8))
    command = "quantize lambda.keras --data rows.npy -o out.onnx"
    eightfold(command).refused("lambda.keras", "--trust")
    assert eightfold(f"{command} --trust").status == 0
    assert float_kernels("out.onnx") == 0
