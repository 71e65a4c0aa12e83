"""Replacing the SavedModel in a folder harms nothing else, and is all or nothing."""

import shutil
from pathlib import Path

import pytest

from eightfold.compat.tf_quantization.writer.folder import check_replaceable, replacing
from eightfold.errors import OutputError

PARTS = ("saved_model.pb", "variables/variables.index", "assets/a/words.txt", "assets.extra/warmup")


def model_in(folder, names=PARTS):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{folder.name} {name}")
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def write(folder, source):
    check_replaceable(folder, source)
    with replacing(folder, b"new", source) as stage:
        (stage / "serve.onnx").write_text("new")


@pytest.fixture
def source(tmp_path):
    return model_in(tmp_path / "source")


def expected(source):
    assets = {name: text for name, text in contents(source).items() if name.startswith("assets")}
    return assets | {"saved_model.pb": "new", "serve.onnx": "new"}


def test_the_assets_are_the_sources_and_other_files_stay(source, tmp_path):
    mine = ("notes.txt", "variables/notes.txt")
    out = model_in(tmp_path / "out", (*PARTS, "assets.extra/stale", *mine))
    write(out, source)
    assert contents(out) == expected(source) | {name: f"out {name}" for name in mine}


@pytest.mark.parametrize("kind", ["entries", "files", "hard"])
def test_links_are_replaced_and_never_followed(kind, source, tmp_path):
    other, out = model_in(tmp_path / "other", (*PARTS, "serve.onnx")), tmp_path / "out"
    before = contents(other)
    for name in [x.name for x in other.iterdir()] if kind == "entries" else before:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (Path.hardlink_to if kind == "hard" else Path.symlink_to)(out / name, other / name)
    write(out, source)
    assert contents(other) == before and contents(out) == expected(source)


@pytest.mark.parametrize("name", ["saved_model.pb", "variables", "assets"])
def test_a_source_that_links_into_the_output_is_refused(name, source, tmp_path):
    out = shutil.copytree(source, tmp_path / "out")
    (source / name).rename(tmp_path / "moved")
    (source / name).symlink_to(out / name)
    with pytest.raises(OutputError, match="holds the SavedModel that is being quantized"):
        write(out, source)


def test_folders_that_are_not_ours_are_refused(source, tmp_path):
    with pytest.raises(OutputError, match="belongs to no SavedModel"):
        write(model_in(tmp_path / "site", ["assets/logo.png"]), source)
    with pytest.raises(OutputError, match="among the source's assets"):
        write(source / "assets/int8", source)


@pytest.mark.parametrize("failing", range(8))
def test_a_failure_at_any_move_leaves_the_older_model(failing, source, tmp_path, monkeypatch):
    out, rename, calls = model_in(tmp_path / "out"), Path.rename, []
    before = contents(out), sorted(out.iterdir())

    def unreliable(path, target):
        calls.append(path)
        if len(calls) == failing + 1:
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", unreliable)
    with pytest.raises(OutputError, match="Input/output error"):
        write(out, source)
    assert (contents(out), sorted(out.iterdir())) == before


def test_a_failure_leaves_no_new_folder(source, tmp_path):
    (source / "assets/lost").symlink_to(tmp_path / "nowhere")
    with pytest.raises(OutputError, match="lost"):
        write(tmp_path / "new/out", source)
    assert not (tmp_path / "new").exists()
