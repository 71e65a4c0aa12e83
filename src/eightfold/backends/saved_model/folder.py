"""Puts a SavedModel into a folder that may hold an older one. Needs no TensorFlow."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eightfold.errors import OutputError
from eightfold.files import atomic_write, check_writable

_GRAPH_FILE = "saved_model.pb"
_VARIABLES = "variables"
# What TensorFlow would read together with a new graph file, or in its place.
_PARTS = (
    _GRAPH_FILE,
    "saved_model.pbtxt",
    "fingerprint.pb",
    "keras_metadata.pb",
    "debug/saved_model_debug_info.pb",
    f"{_VARIABLES}/variables.index",
    f"{_VARIABLES}/variables.data-*",
)


def check_replaceable(folder: Path, source: Path) -> None:
    """Refuse a folder whose SavedModel cannot be replaced, or not without harm to `source`."""
    parts = _parts(folder)
    if any(part.samefile(own) for part in parts for own in _parts(source)):
        raise OutputError(
            f"The output folder {folder} holds the SavedModel that is being quantized, which the "
            "quantized one would replace. Choose another folder."
        )
    for part in parts:
        check_writable(part)
    if folder.is_dir():
        check_writable(folder / _GRAPH_FILE)


@contextmanager
def replacing(folder: Path, graph: bytes | None) -> Iterator[None]:
    """If the block succeeds, the folder's SavedModel becomes `graph`. With `None`, it goes."""
    if graph is None:
        yield
    else:
        with atomic_write(folder / _GRAPH_FILE) as path:
            path.write_bytes(graph)
            yield
    try:
        _remove([x for x in _parts(folder) if graph is None or x != folder / _GRAPH_FILE], folder)
    except OSError as cause:
        raise OutputError(
            f"Cannot remove {cause.filename}, a part of an older SavedModel: {cause.strerror}."
        ) from cause


def _remove(parts: list[Path], folder: Path) -> None:
    for part in parts:
        is_inner = part.parent != folder
        # What a link leads to may belong to another model.
        if is_inner and part.parent.is_symlink():
            part.parent.unlink()
        part.unlink(missing_ok=True)
    for inner in {folder / _VARIABLES, *(part.parent for part in parts)} - {folder}:
        with suppress(OSError):  # It is not there, or holds something else.
            inner.rmdir()


def _parts(folder: Path) -> list[Path]:
    return [path for pattern in _PARTS for path in folder.glob(pattern) if path.is_file()]
