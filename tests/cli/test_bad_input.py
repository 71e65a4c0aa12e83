import errno
import os
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.graph.qdq.emit import emit
from tests.cli.bad_files import LFS_POINTER, MODELS, damaged, files
from tests.support import normal, residual_network


@pytest.mark.parametrize("name", MODELS)
def test_a_bad_model_is_named_with_its_cause(eightfold, name):
    content, cause = MODELS[name]
    if content is not None:
        Path(name).write_bytes(content)
    for command in (
        f"quantize {name} --data data.npy -o out.onnx --json",
        f"verify {name} int8.onnx --data data.npy",
        f"verify model.onnx {name} --data data.npy",
        f"inspect {name}",
    ):
        eightfold(command).refused(name, cause)
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", ["--data"]),
        ("--data missing.npy", ["missing.npy", "does not exist"]),
        ("--data model.onnx", ["model.onnx", ".npz"]),
        ("--data nhwc.npy", ["NHWC"]),
        ("--data data.npy --mean 0.5", ["--mean", "folder of photos"]),
        ("--data . --mean red", ["--mean", "'red'"]),
        ("--data . --resize big", ["--resize", "'big'"]),
        ("--data data.npy --target tpu", ["'tpu'", "openvino"]),
        ("--data data.npy --effort hihg", ["'hihg'", "'high'"]),
        ("--data data.npy --exclude conv9", ["conv9", "conv1"]),
        ("--data data.npy --config missing.toml", ["missing.toml", "does not exist"]),
        ("--statistics data.npy", ["data.npy"]),
        ("--dta data.npy", ["--dta", "--data"]),
    ],
)
def test_bad_options_are_named(eightfold, options, words):
    np.save("nhwc.npy", normal(4, 16, 16, 3))
    eightfold(f"quantize model.onnx -o out.onnx {options}").refused(*words)


def test_a_quantized_model_is_not_quantized_again(eightfold):
    eightfold("quantize int8.onnx --data data.npy -o out.onnx").refused(
        "int8.onnx: ", "already quantized"
    )


def test_errors_from_deep_inside_still_name_their_file(eightfold):
    Path("odd.onnx").write_bytes(damaged(lambda m: setattr(m.graph.node[2], "op_type", "Odd")))
    eightfold("quantize odd.onnx --data data.npy -o out.onnx").refused("odd.onnx: ", "Odd")
    Path("model").mkdir()  # A word that the message holds too.
    Path("data.npy").rename("model/data.npy")
    eightfold("quantize odd.onnx --data model -o out.onnx").refused("odd.onnx: ")
    np.savez("uneven.npz", x=normal(4, 3, 16, 16), labels=np.arange(3))
    eightfold("verify model.onnx int8.onnx --data uneven.npz").refused("uneven.npz: ", "numbers")


def test_blank_calibration_data_gets_a_warning(eightfold):
    np.save("blank.npy", np.zeros((4, 3, 16, 16), "f"))
    assert "one value only" in eightfold("quantize model.onnx --data blank.npy -o out.onnx").err
    assert "one value only" not in eightfold("quantize model.onnx --data data.npy -o out.onnx").err


def test_a_file_that_the_runtime_cannot_load_is_not_written(eightfold, monkeypatch):
    def broken(*arguments):
        model = emit(*arguments)
        model.graph[0].op_type = "Odd"
        return model

    monkeypatch.setattr("eightfold.backends.onnx_file.emit", broken)
    eightfold("quantize model.onnx --data data.npy -o out.onnx").refused("Odd", "--exclude")
    assert not Path("out.onnx").exists()


def test_missing_external_data(eightfold):
    onnx.save(residual_network(), "split.onnx", save_as_external_data=True, location="weights.bin")
    Path("weights.bin").unlink()
    eightfold("inspect split.onnx").refused("split.onnx", "weights.bin")
    Path("weights.bin").write_bytes(LFS_POINTER)
    eightfold("inspect split.onnx").refused("weights.bin", "git lfs pull")


@pytest.mark.parametrize("command", ["inspect model.keras", "demo"])
def test_a_missing_extra_names_the_install_command(eightfold, monkeypatch, command):
    Path("model.keras").write_bytes(b"PK\x03\x04")
    monkeypatch.setitem(sys.modules, "keras", None)
    eightfold(command).refused('pip install "eightfold[keras]"')
    assert not Path("eightfold-demo").exists()


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("nowhere/out.onnx", "does not exist"),
        ("samples", "folder"),
        ("split.onnx", "also an input"),
        ("samples/../split.onnx", "also an input"),
        ("link.onnx", "also an input"),
        ("circle.onnx", "circle"),
        ("weights.bin", "also an input"),
        ("samples/data.npy", "also an input"),
        ("settings.toml", "also an input"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(eightfold, monkeypatch, output, cause):
    onnx.save(residual_network(), "split.onnx", save_as_external_data=True, location="weights.bin")
    Path("link.onnx").symlink_to("split.onnx")
    Path("circle.onnx").symlink_to("circle.onnx")
    Path("samples").mkdir()
    Path("data.npy").rename("samples/data.npy")
    ef.QuantConfig().save("settings.toml")
    monkeypatch.setattr("eightfold.api.quantize", pytest.fail)
    before = files()
    command = f"quantize split.onnx --data samples --config settings.toml -o {output}"
    eightfold(command).refused(output, cause)
    assert files() == before


def fill_the_disk(_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        (lambda _: signal.raise_signal(signal.SIGINT), 130, "Interrupted"),
        (lambda _: signal.raise_signal(signal.SIGTERM), 130, "Interrupted"),
        (fill_the_disk, 2, "int8.onnx: No space left"),
    ],
)
def test_a_mishap_while_writing_keeps_the_old_file(eightfold, monkeypatch, mishap, status, message):
    Path("dynamic.toml").write_text('activation = "Dynamic"')
    before = files()
    monkeypatch.setattr(os, "fsync", mishap)
    # A background job starts with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    done = eightfold("quantize model.onnx --config dynamic.toml -o int8.onnx")
    signal.signal(signal.SIGINT, handler)
    assert (done.status, done.out) == (status, "")
    assert message in done.err
    assert files() == before
    assert not list(Path().glob(".*"))
