"""Files that are not what they should be, and writes that fail."""

import errno
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.graph import session, storage, validation
from tests.support import float_kernels, model_from, normal, residual_network, run, sqnr

X = normal(8, 3, 16, 16)
WHOLE = residual_network().SerializeToString()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.onnx", None, "does not exist"),
        ("empty.onnx", b"", "is empty"),
        ("cut.onnx", WHOLE[: len(WHOLE) // 2], "cut off"),
        ("notes.onnx", b"some text\n", "not an ONNX model"),
        ("m.tflite", b"\x1c\0\0\0TFL3" + bytes(20), "cut off or damaged"),
        ("m.pt", pickle.dumps({"weight": 1}), "torch.onnx.export"),
        ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(20), "Keras that wrote it, and save it as .keras"),
        ("m.onnx", b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("m.keras", b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("m.keras", b"PK\x03\x04 cut", "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_wrong_kind_of_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ef.EightfoldError, match=f"{name}.*{message}"):
        ef.quantize(tmp_path / name, X)


def test_a_zipped_pytorch_file_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        archive.writestr("m/data.pkl", b"")
    with pytest.raises(ef.EightfoldError, match="PyTorch"):
        ef.quantize(tmp_path / "m.pt", X)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "mes modèles" / "float.onnx"
    path.parent.mkdir()
    onnx.save(
        residual_network(), path, save_as_external_data=True, location="w.bin", size_threshold=0
    )
    return path


def test_a_large_model_goes_by_external_data(external, monkeypatch):
    expected = ef.quantize(residual_network(), X).predict(X)[0]
    monkeypatch.setattr(storage, "LARGEST_SINGLE_FILE", 100)
    monkeypatch.setattr(session, "_LARGEST_IN_MEMORY", 100)
    output = external.with_name("int8.onnx")
    ef.quantize(external, X).save(output)
    assert {p.name for p in output.parent.iterdir()} == {
        "float.onnx",
        "w.bin",
        "int8.onnx",
        "int8.onnx.data",
    }
    np.testing.assert_array_equal(run(output, X), expected)
    assert ef.verify(external, output, X).integer_kernels == 4


def test_a_small_model_with_external_data_becomes_one_file(external, tmp_path):
    config = ef.QuantConfig()
    config.add_name_config("conv1")
    expected, result = run(external, X), ef.quantize(external, X, config=config)
    shutil.rmtree(external.parent)
    result.save(tmp_path / "int8.onnx")
    assert sqnr(expected, run(tmp_path / "int8.onnx", X)) > 25


@pytest.mark.parametrize(
    ("name", "message"),
    [("float.onnx", "also an input"), ("w.bin", "also an input"), ("m.keras", "Name it .onnx")],
)
def test_a_result_never_overwrites_a_source(external, name, message):
    before = {path: path.read_bytes() for path in external.parent.iterdir()}
    with pytest.raises(ef.EightfoldError, match=message):
        ef.quantize(external, X).save(external.with_name(name))
    assert {path: path.read_bytes() for path in external.parent.iterdir()} == before


@pytest.mark.parametrize(("keep", "message"), [(None, "needs its external data"), (100, "cut off")])
def test_missing_external_data(external, keep, message):
    weights = external.with_name("w.bin")
    weights.write_bytes(weights.read_bytes()[:keep]) if keep else weights.unlink()
    with pytest.raises(ef.EightfoldError, match=message):
        ef.quantize(external, X)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_cannot_point_outside_the_folder(external, tmp_path, way):
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"relative": "../w.bin", "absolute": str(outside)}.get(
            way, "w.bin"
        )
    external.write_bytes(model.SerializeToString())
    if way == "link":
        external.with_name("w.bin").symlink_to(outside)
    with pytest.raises(ef.EightfoldError, match="outside its own folder"):
        ef.quantize(external, X)


def test_subgraphs_nest_only_so_deep():
    body = "y0 = Identity(x)"
    for depth in range(1, validation.DEEPEST_NESTING + 2):
        branches = f"then_branch = t () => (float[2] y{depth - 1}) {{ {body} }}"
        branches += ", else_branch = e () => (float[2] z) { z = Neg(x) }"
        body = f"y{depth} = If<{branches}>(c)"
    with pytest.raises(ef.EightfoldError, match="nests subgraphs more than 24 deep"):
        ef.quantize(model_from(f"g (float[2] x, bool c) => (float[2] y{depth}) {{ {body} }}"), X)


@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure):
    result, path = ef.quantize(residual_network(), X), tmp_path / "int8.onnx"
    result.save(path)

    def write_half(self, content):
        self.write_text("half")
        raise failure

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises((KeyboardInterrupt, ef.EightfoldError)):
        result.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert float_kernels(path) == 0


@pytest.mark.parametrize(
    ("name", "message"), [(".", "is a folder"), ("no/such.onnx", "does not exist")]
)
def test_an_unwritable_output(tmp_path, name, message):
    with pytest.raises(ef.EightfoldError, match=message):
        ef.quantize(residual_network(), X).save(tmp_path / name)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_SINGLE_FILE", 100)
    monkeypatch.setattr(session, "_LARGEST_IN_MEMORY", 100)


@pytest.mark.parametrize("how", ["renamed", "copied", "another model's"])
def test_a_large_result_leaves_the_data_of_other_models_alone(tmp_path, all_large, how):
    path, other = tmp_path / "m.onnx", tmp_path / "m.fp32.onnx"
    onnx.save(residual_network(), path, save_as_external_data=True, location="m.onnx.data")
    (shutil.copy if how == "copied" else shutil.move)(path, other)
    expected = run(other, X)
    result = ef.quantize(residual_network() if how == "another model's" else other, X)
    for _ in range(2):
        result.save(path)
        assert {x.name for x in tmp_path.glob("*.data")} == {"m.onnx.data", "m.onnx.1.data"}
        np.testing.assert_array_equal(run(other, X), expected)
        np.testing.assert_array_equal(run(path, X), result.predict(X)[0])


@pytest.mark.parametrize("change", ["overwritten", "cut", "replaced", "removed"])
def test_weights_that_are_read_in_place_must_not_change(external, all_large, change):
    config = ef.QuantConfig()
    config.add_name_config("conv1")
    result, weights = ef.quantize(external, X, config=config), external.with_name("w.bin")
    size = weights.stat().st_size
    if change in ("replaced", "removed"):
        weights.unlink()
    if change != "removed":
        weights.write_bytes(bytes(size // 2 if change == "cut" else size))
    before, output = contents(external.parent), external.with_name("int8.onnx")
    for use in (lambda: result.save(output), lambda: result.model, lambda: result.verify(X)):
        with pytest.raises(ef.ModelError, match="w.bin has changed"):
            use()
    assert contents(external.parent) == before


@pytest.mark.parametrize("target", ["onnxruntime", "litert"])
def test_no_other_format_is_replaced(tmp_path, target):
    result = ef.quantize(residual_network(), X, target=target)
    for name in "m.pt m.PTH m.ckpt m.safetensors m.h5 m.npz m.json m.pb m.weights m".split():
        (tmp_path / name).write_bytes(b"the only copy")
        with pytest.raises(ef.OutputError, match="Name it"):
            result.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == b"the only copy"
    with pytest.raises(ef.OutputError, match="suffix of another format"):
        result.save(tmp_path / "new.pt")
    for name in ("m.int8", "plain") * 2:  # These name no format.
        result.save(tmp_path / name)


def test_nothing_else_is_saved_over_a_model(tmp_path):
    result, path = ef.quantize(residual_network(), X), tmp_path / "m.onnx"
    result.save(path)
    (tmp_path / "link.toml").symlink_to(path)
    before = contents(tmp_path)
    for part in (result.config, result.plan, ef.collect_statistics(residual_network(), X)):
        for name in ("m.onnx", "link.toml"):
            with pytest.raises(ef.OutputError, match="suffix of another format"):
                part.save(tmp_path / name)
    assert contents(tmp_path) == before


def test_saving_never_reaches_another_model_through_a_link(tmp_path):
    onnx.save(residual_network(), blob := tmp_path / "5f3a")
    (tmp_path / "soft.onnx").symlink_to(blob)
    (tmp_path / "hard.onnx").hardlink_to(blob)
    result = ef.quantize(residual_network(), X)
    with pytest.raises(ef.OutputError, match="is a link.*5f3a"):
        result.save(tmp_path / "soft.onnx")
    result.save(tmp_path / "hard.onnx")
    assert blob.read_bytes() == WHOLE and float_kernels(tmp_path / "hard.onnx") == 0
