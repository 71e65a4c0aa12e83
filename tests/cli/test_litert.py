from pathlib import Path

import numpy as np
import pytest

import eightfold as ef
from tests.support import run, sqnr
from tests.support.litert import ends, float_layers, run_lite

QUANTIZE = "quantize model.onnx --data data.npy"


def test_the_suffix_chooses_the_target_and_every_command_takes_the_file(eightfold):
    done = eightfold(f"{QUANTIZE} -o out.tflite --channels-last --json").json
    assert (done["target"], done["integer_kernels"], done["outside_xnnpack"]) == ("litert", 4, {})
    images = np.load("data.npy")
    found = run_lite("out.tflite", np.moveaxis(images, 1, -1).copy())["logits"]
    assert sqnr(run("model.onnx", images), found) > 25 and float_layers("out.tflite") == 0

    assert (
        eightfold("verify model.onnx out.tflite --data data.npy --strict --min-sqnr 25").status == 0
    )
    rows = {row["name"]: row for row in eightfold("inspect out.tflite --json").json["layers"]}
    assert rows["conv1"]["status"] == "integer"
    assert eightfold("debug model.onnx out.tflite --data data.npy --csv layers.csv").status == 0
    assert "conv1" in Path("layers.csv").read_text(encoding="utf-8")


def test_tune_and_a_microcontroller(eightfold):
    words = "tune model.onnx --data data.npy --min-sqnr 20 -o out.tflite --target litert-micro"
    assert eightfold(words).status == 0
    assert ends("out.tflite")[0]["x"]["dtype"] == np.int8


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("-o out.tflite --target openvino", "the target 'litert'"),
        ("-o out.onnx --target litert", "Name it .tflite"),
        ("-o out.onnx --channels-last", "'litert'"),
    ],
)
def test_options_that_contradict_the_suffix_are_refused(eightfold, options, remedy):
    eightfold(f"{QUANTIZE} {options}").refused(remedy)
    assert not list(Path().glob("out.*"))


@pytest.mark.slow
def test_a_saved_file_for_microcontrollers_is_recognised(eightfold):
    assert eightfold(f"{QUANTIZE} -o out.tflite --target litert-micro").status == 0
    verify = "verify model.onnx out.tflite --data data.npy --json"
    found = eightfold(verify).json
    assert found["target"] == "litert-micro" and found["firmware_bytes"]["flash"] > 0
    assert eightfold(f"{verify} --target litert").json["target"] == "litert"


def test_inspect_names_the_target_of_a_file_for_microcontrollers(eightfold):
    ef.quantize("model.onnx", "data.npy", target="litert-micro", effort="fast").save("out.tflite")
    assert "was quantized for litert-micro" in eightfold("inspect out.tflite").out
