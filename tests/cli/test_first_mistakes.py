"""What a new user gets wrong is refused with its true cause, and before any long work."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import eightfold as ef
from tests.cli.bad_files import files
from tests.support import normal

PAGE = b'\n\n<!DOCTYPE html>\n<html lang="en">'
ZIP = b"PK\x03\x04" + bytes(40)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.cc", b"// Written by Eightfold.", ["firmware", ".tflite", "litert-micro"]),
        ("page.onnx", PAGE, ["web page"]),
        ("page.tflite", PAGE, ["web page"]),
        ("model.pt2", ZIP, ["torch.export.load"]),
        ("model.pth", pickle.dumps({}), ["state dict"]),
        ("model.pdparams", pickle.dumps({}), ["Paddle", "paddle.jit.save"]),
        ("model.tar.gz", gzip.compress(b"model", mtime=0), ["Unpack"]),
        ("config.json", b"{}", ["no weights", "folder"]),
        ("samples.npz", ZIP, ["as the data"]),
        ("model.xml", b'<?xml version="1.0"?>', ["not a kind of model", ".onnx"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(eightfold, name, content, words):
    Path(name).write_bytes(content)
    eightfold(f"inspect {name}").refused(name, *words)


def test_an_onnx_file_is_read_whatever_its_suffix(eightfold):
    Path("model.onnx").rename("model.json")
    assert eightfold("inspect model.json").status == 0


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("model.onx", "Did you mean model.onnx?"),
        ("org/name-1.5B", "write hf://org/name-1.5B."),
        ("https://huggingface.co/org/name", "write hf://org/name."),
        ("https://example.org/model.tflite", "download the file"),
        ("*.onnx", "Patterns are not expanded"),
        ("~/model.onnx", "in full"),
        ("models/other.onnx", "Check the path.\n"),
    ],
)
def test_a_path_that_does_not_exist(eightfold, path, advice):
    eightfold("inspect", path).refused("does not exist", advice)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--data photo.png", ["single photo", "folder"]),
        ("--data int8.onnx", ["order of the arguments"]),
        ("--data y.npy", ["If these are labels", "(inputs, labels)"]),
        ("--data data.npy --data y.npy", ["`labels` in a .npz file"]),
        ("--data splits.npz", ["'x_train'", "any labels as 'labels'"]),
        ("--config settings.json", ["cannot be JSON or YAML"]),
    ],
)
def test_data_and_settings_of_the_wrong_kind(eightfold, options, words):
    Image.new("RGB", (4, 4)).save("photo.png")
    np.save("y.npy", np.arange(32))
    np.savez("splits.npz", x_train=normal(2, 3, 16, 16), y_train=np.arange(2))
    Path("settings.json").write_bytes(b'{"target": "litert"}')
    eightfold(f"quantize model.onnx -o out.onnx {options}").refused(*words)


def test_labels_that_are_text_are_not_dropped_silently(eightfold):
    np.savez("named.npz", x=normal(2, 3, 16, 16), labels=["cat", "dog"])
    assert "give class numbers" in eightfold("verify model.onnx int8.onnx --data named.npz").err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("quantize model.onnx -o mine.cc", "would replace mine.h"),
        ("tune model.onnx --min-sqnr 9 -o mine.cc", "would replace mine.h"),
        ("tune model.onnx --min-sqnr 9 -o out.onnx --save-config best.onnx", "Name it .toml"),
        ("debug model.onnx --html int8.onnx", "Name it .html"),
    ],
)
def test_a_bad_output_name_is_refused_before_the_work(eightfold, monkeypatch, command, cause):
    for name in ("quantize", "tune", "QuantizationDebugger"):
        monkeypatch.setattr(ef, name, lambda *_, **__: pytest.fail("The work began."))
    Path("mine.h").write_bytes(b"int mine;")
    before = files()
    eightfold(f"{command} --data data.npy").refused(cause)
    assert files() == before


def test_objects_that_are_mistaken_for_a_model(eightfold):
    images = normal(8, 3, 16, 16)
    result = ef.quantize("model.onnx", images)
    for given, advice in (
        ({"conv.weight": images}, "state dict"),
        (images, "order of the arguments"),
        (onnxruntime.InferenceSession("model.onnx"), "path of the .onnx file"),
        (result, "already quantized"),
    ):
        for function in (ef.quantize, ef.prepare_qat):
            with pytest.raises(ef.ModelError, match=advice):
                function(given, images)
    with pytest.raises(ef.DataError, match="quantized_model=result"):
        ef.QuantizationDebugger("model.onnx", result)
    with pytest.raises(ef.ModelError, match="call `prepare_qat` again"):
        ef.load_qat("checkpoint.pth")
    with pytest.raises(ef.ConfigError, match=r"QuantConfig\(\*\*settings\)"):
        ef.quantize("model.onnx", images, config={"effort": "fast"})


@pytest.mark.extras
def test_an_exported_program_is_refused_with_a_way_to_onnx():
    import torch

    program = torch.export.export(torch.nn.Linear(4, 4), (torch.zeros(2, 4),))
    for given in (program, program.module()):
        with pytest.raises(ef.ModelError, match=r"torch.onnx.export\(program"):
            ef.quantize(given, normal(8, 4))
