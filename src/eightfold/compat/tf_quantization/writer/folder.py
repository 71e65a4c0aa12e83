"""Puts a SavedModel into a folder that may hold an older one. Needs no TensorFlow.

Files are written to a staging folder, and then renamed. A rename replaces a hard or symbolic link,
but not the link's target, which may belong to another model.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eightfold.errors import EightfoldError, OutputError
from eightfold.files import check_writable

_GRAPH_FILE = "saved_model.pb"
_GRAPH_FILES = (_GRAPH_FILE, "saved_model.pbtxt")
_ASSETS = ("assets", "assets.extra")
# The files that TensorFlow would read together with a new saved_model.pb, or in its place.
_PARTS = (*_GRAPH_FILES, "fingerprint.pb", "keras_metadata.pb")
_INNER_PARTS = {
    "debug": ("saved_model_debug_info.pb",),
    "variables": ("variables.index", "variables.data-*"),
}


def check_replaceable(folder: Path, source: Path) -> None:
    """Refuse a folder whose SavedModel cannot be replaced, or not without harm to `source`."""
    if _would_alter_source(folder, source):
        raise OutputError(
            f"The output folder {folder} holds the SavedModel that is being quantized, or a part "
            "of it, which the quantized one would replace. Choose another folder."
        )
    for assets in _asset_paths(source):
        if _real_path(folder).is_relative_to(_real_path(assets)):
            raise OutputError(f"{folder} lies among the source's assets. Choose another folder.")
        if folder / assets.name in set(_asset_paths(folder)) - set(_saved_model_paths(folder)):
            raise OutputError(
                f"{folder / assets.name} belongs to no SavedModel, and the model's own "
                f"{assets.name} would replace it. Choose another folder."
            )
    if folder.is_dir() and not (folder / _GRAPH_FILE).is_symlink():
        check_writable(folder / _GRAPH_FILE)


@contextmanager
def replacing(folder: Path, graph: bytes | None, source: Path) -> Iterator[Path]:
    """Yield a staging folder. If the block succeeds, its files move into `folder`.

    The folder's SavedModel becomes `graph`, with the assets of `source`. `None` removes it.
    """
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".eightfold-", dir=folder) as name:
            yield (stage := Path(name))
            if graph is not None:
                (stage / _GRAPH_FILE).write_bytes(graph)
                for assets in _asset_paths(source):
                    _copy_contents(assets, stage / assets.name)
            for file in filter(Path.is_file, stage.rglob("*")):
                with file.open("r+b") as written:  # Windows syncs only what is open for writing.
                    os.fsync(written.fileno())
            _swap_in_staged_files(stage, folder)
    except OSError as cause:
        if isinstance(cause, EightfoldError):
            raise
        raise OutputError(f"Cannot write the SavedModel {folder}: {cause}.") from cause
    finally:
        for path in missing:
            with suppress(OSError):  # A folder that received files is not empty, and stays.
                path.rmdir()


def _copy_contents(source: Path, copy: Path) -> None:
    """Copy a file or a folder by content only, so that the copy is neither a link nor read-only."""
    if not source.is_dir():
        shutil.copyfile(source, copy)
        return
    copy.mkdir()
    for inner in source.iterdir():
        _copy_contents(inner, copy / inner.name)


def _swap_in_staged_files(stage: Path, folder: Path) -> None:
    """Move staged files in. saved_model.pb leaves first and arrives last, so models never mix."""
    new = sorted(stage.iterdir(), key=lambda path: path.name == _GRAPH_FILE)
    taken = [folder / path.name for path in new if os.path.lexists(folder / path.name)]
    old = list(dict.fromkeys([*_saved_model_paths(folder), *taken]))
    # The old files wait outside the staging folder, so that they survive a failed rollback.
    aside = Path(tempfile.mkdtemp(prefix=".eightfold-older-", dir=folder))
    moves = [(path, aside / path.name) for path in old] + [(x, folder / x.name) for x in new]
    for path in new:
        if (older := folder / path.name).is_file() and not older.is_symlink():
            shutil.copymode(older, path)
    done: list[tuple[Path, Path]] = []
    try:
        for start, end in moves:
            start.rename(end)
            done.append((start, end))
    except BaseException:
        for start, end in reversed(done):
            end.rename(start)
        aside.rmdir()
        raise
    shutil.rmtree(aside, ignore_errors=True)
    for inner in {path.parent for path in old} - {folder} | {folder / "variables"}:
        with suppress(OSError):  # The subfolder may be absent, or hold unrelated files.
            inner.rmdir()


def _saved_model_paths(folder: Path) -> list[Path]:
    """The paths that make up the folder's SavedModel. A symlinked subfolder counts as one."""
    parts = [folder / name for name in _PARTS if os.path.lexists(folder / name)]
    if not any(part.name in _GRAPH_FILES for part in parts):
        return []
    for name, patterns in _INNER_PARTS.items():
        files = [file for pattern in patterns for file in (folder / name).glob(pattern)]
        parts += [folder / name] if files and (folder / name).is_symlink() else files
    return parts + _asset_paths(folder)


def _asset_paths(folder: Path) -> list[Path]:
    """The folder's non-empty asset entries. TensorFlow always creates `assets`, usually empty."""
    paths = [folder / name for name in _ASSETS]
    return [x for x in paths if x.is_file() or (x.is_dir() and any(x.iterdir()))]


def _would_alter_source(folder: Path, source: Path) -> bool:
    """Whether replacing the SavedModel in `folder` would alter `source`, even through a link."""
    if folder.exists() and source.exists() and folder.samefile(source):
        return bool(_saved_model_paths(source))
    replaced = [_real_path(part.parent) / part.name for part in _saved_model_paths(folder)]
    for part in _saved_model_paths(source):
        for path in (part, *part.rglob("*")):
            if any(step.is_relative_to(entry) for step in _route(path) for entry in replaced):
                return True
    return False


def _route(path: Path) -> Iterator[Path]:
    """Every path that is traversed to resolve `path`, including the symlinks on the way."""
    seen, pending = set(), [path.absolute()]
    while pending:
        last = pending.pop()
        for each in (last, *last.parents):
            if (entry := _real_path(each.parent) / each.name) not in seen:
                seen.add(entry)
                yield entry
                if entry.is_symlink():
                    pending.append(entry.parent / entry.readlink())


def _real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))
