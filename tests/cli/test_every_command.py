"""Each kind of bad input is refused alike by every command that takes it."""

import io
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.bad_files import LFS_POINTER, MODELS, files
from tests.support import normal, residual_network

TUNE = "tune --min-sqnr 10"


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


DATA = {
    "missing.npy": (None, "does not exist"),
    "empty.npy": (b"", "empty"),
    "cut.npy": (npy(normal(2, 3, 16, 16))[:900], "whole NumPy file"),
    "cut.npz": (b"PK\x03\x04" + bytes(40), "whole NumPy file"),
    "pointer.npy": (LFS_POINTER, "git lfs pull"),
    "objects.npy": (npy(np.array([{}])), "never loaded"),
    "none.npy": (npy(normal(0, 3, 16, 16)), "no samples"),
    "nan.npy": (npy(np.full((8, 3, 16, 16), np.nan, "f")), "NaN"),
}
CONFIGS = {
    "missing.toml": (None, "does not exist"),
    "empty.toml": (b"", "empty"),
    "pointer.toml": (LFS_POINTER, "git lfs pull"),
    "settings.yaml": (b"target: tensorrt", "not valid TOML"),
    "quoted.toml": (b'version = "1"', "without quotes"),
    "newer.toml": (b"version = 99", "Upgrade"),
}
MODEL_READERS = [
    "debug {} --data data.npy",
    "debug model.onnx {} --data data.npy",
    TUNE + " {} --data data.npy -o out.onnx",
]


def assert_all_refuse(eightfold, commands, name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    before = files()
    for command in commands:
        eightfold(command.format(name)).refused(name, cause)
    assert files() == before


@pytest.mark.parametrize("name", MODELS)
def test_a_bad_model(eightfold, name):
    assert_all_refuse(eightfold, MODEL_READERS, name, *MODELS[name])


def test_missing_external_data(eightfold):
    onnx.save(residual_network(), "split.onnx", save_as_external_data=True, location="weights.bin")
    Path("weights.bin").unlink()
    others = ["quantize {} --data data.npy -o out.onnx", "verify {} int8.onnx --data data.npy"]
    assert_all_refuse(eightfold, MODEL_READERS + others, "split.onnx", None, "weights.bin")


@pytest.mark.parametrize("name", DATA)
def test_bad_data(eightfold, name):
    commands = [
        "quantize model.onnx --data {} -o out.onnx",
        "verify model.onnx int8.onnx --data {}",
        "debug model.onnx int8.onnx --data {}",
        TUNE + " model.onnx --data {} -o out.onnx",
    ]
    assert_all_refuse(eightfold, commands, name, *DATA[name])


@pytest.mark.parametrize("name", CONFIGS)
def test_a_bad_config(eightfold, name):
    commands = [
        "quantize model.onnx --data data.npy --config {} -o out.onnx",
        "inspect model.onnx --config {}",
        "debug model.onnx --data data.npy --config {}",
        TUNE + " model.onnx --data data.npy --config {} -o out.onnx",
    ]
    assert_all_refuse(eightfold, commands, name, *CONFIGS[name])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nowhere/out", "does not exist"),
        ("model.onnx", "also an input"),
        ("data.npy", "also an input"),
    ],
)
def test_a_bad_output(eightfold, name, cause):
    commands = [
        "debug model.onnx --data data.npy --html {}",
        "debug model.onnx --data data.npy --csv {}",
        TUNE + " model.onnx --data data.npy -o {}",
        TUNE + " model.onnx --data data.npy -o out.onnx --save-config {}",
    ]
    assert_all_refuse(eightfold, commands, name, None, cause)
