"""Checked reads and atomic writes of files, so that a failure loses nothing."""

import difflib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from eightfold.errors import EightfoldError, ModelError, OutputError

PathLike = str | os.PathLike[str]

_GIT_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGE = (b"<!doctype html", b"<html")
_MODEL_MAGIC = {".onnx": (0, b"\x08"), ".tflite": (4, b"TFL3")}  # An offset, and the bytes there.
_MODEL_SUFFIXES = set(
    ".ckpt .engine .gguf .h5 .hdf5 .keras .mlmodel .mlpackage .onnx .onnx_data .ort .pdiparams "
    ".pdmodel .pdopt .pdparams .pt .pt2 .pte .pth .ptl .safetensors .task .tflite .trt".split()
)
"""Suffixes that belong to a model format, so no other format is written under them."""
_OTHER_SUFFIXES = set(
    ".bin .csv .data .gz .html .joblib .jpeg .jpg .json .jsonl .md .msgpack .npy .npz .parquet .pb "
    ".pickle .pkl .plan .png .py .tar .tfrecord .toml .tsv .txt .wav .xml .yaml .yml .zip".split()
)
"""Suffixes of other file types, under which Eightfold never writes a model."""


def read_head(path: Path, error: type[EightfoldError]) -> bytes:
    """The first bytes of a file. Raises `error` if it is missing, empty or a failed download."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except FileNotFoundError:
        raise error(f"{path} does not exist. {_advice_for_missing(path, error)}") from None
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from cause
    if not head:
        raise error(f"{path} is empty. Write or download it again.")
    if head.startswith(_GIT_LFS_POINTER):
        raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if head.lstrip().lower().startswith(_WEB_PAGE) and path.suffix.lower() != ".txt":
        raise error(
            f"{path} is a web page, not the file itself. Download it again by its raw or "
            "download link, signed in if the site asks for that."
        )
    return head


def _advice_for_missing(path: Path, error: type[EightfoldError]) -> str:
    text, is_model = path.as_posix(), issubclass(error, ModelError)
    # A `Path` keeps only one of an address's two slashes.
    if is_model and (page := re.fullmatch(r"https?:/huggingface\.co/([^/]+/[^/]+)", text)):
        return f"For that model of Hugging Face, write hf://{page[1]}."
    if re.search(r"\b(https?|s3|gs):/", text):
        return "Addresses are not fetched: download the file, and pass its path."
    if "*" in text:
        return "Patterns are not expanded: pass one file, or a folder."
    if text.startswith("~/"):
        return "Only a shell expands ~: write the path in full."
    if close := difflib.get_close_matches(path.name, _names_beside(path), n=1, cutoff=0.85):
        return f"Check the path. Did you mean {path.with_name(close[0])}?"
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not path.parent.exists()
    if is_model and is_hub_name and path.suffix.lower() not in _MODEL_SUFFIXES | _OTHER_SUFFIXES:
        return f"Check the path. For a model of Hugging Face, write hf://{text}."
    return "Check the path."


def _names_beside(path: Path) -> list[str]:
    try:
        return [each.name for each in path.parent.iterdir() if each.name != path.name]
    except OSError:
        return []


def output_path(given: PathLike) -> Path:
    """`given` as a `Path`, refusing a trailing separator, which `Path` would silently drop."""
    if os.fspath(given).endswith(("/", os.sep)):
        raise OutputError(f"Cannot write {given}: that names a folder. Give a file name.")
    return Path(given)


def check_writable(path: PathLike, *inputs: PathLike | None) -> None:
    """Refuse a bad output path before any long work is done."""
    if not isinstance(path, str | os.PathLike):
        raise OutputError(f"The output must be a path, not a {type(path).__name__}.")
    path = output_path(path)
    linked = Path(os.path.realpath(path)) if path.is_symlink() else None
    if linked and not linked.parent.is_dir():
        raise OutputError(f"Cannot write {path}: it is a link into a folder that does not exist.")
    if linked and linked.is_symlink():
        raise OutputError(f"Cannot write {path}: its links lead in a circle. Choose another path.")
    if path.is_dir():
        raise OutputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not path.parent.is_dir():
        raise OutputError(
            f"Cannot write {path}: the folder {path.parent} does not exist. Create it first."
        )
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise OutputError(f"Cannot write {path}: permission denied. Choose another path.")
    if path.exists() and not path.is_file():
        raise OutputError(f"Cannot write {path}: it is not a regular file. Choose another path.")
    for source in inputs:
        if source and path.exists() and Path(source).exists() and path.samefile(source):
            raise OutputError(f"The output {path} is also an input. Choose another name.")


def check_format(path: PathLike, suffix: str) -> None:
    """Refuse to write a file in the format of `suffix` where it could replace another kind."""
    path, is_model = Path(path), suffix in _MODEL_MAGIC
    foreign = _MODEL_SUFFIXES | _OTHER_SUFFIXES if is_model else _MODEL_SUFFIXES
    for name in (path, Path(os.path.realpath(path))):
        found = name.suffix.lower()
        if found in foreign and found != suffix:
            raise OutputError(
                f"Cannot write {name}: {found} is the suffix of another format. Name it {suffix}."
            )
    if not (is_model and path.is_file() and path.stat().st_size):
        return
    if path.is_symlink():
        raise OutputError(
            f"Cannot write {path}: it is a link, and writing would replace {path.resolve()}. "
            "Remove the link, or choose another name."
        )
    offset, magic = _MODEL_MAGIC[suffix]
    if path.suffix.lower() != suffix and not read_head(path, OutputError).startswith(magic, offset):
        raise OutputError(f"Cannot write {path}: it holds another kind of file. Name it {suffix}.")


@contextmanager
def atomic_write(path: PathLike, suffix: str | None = None) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` only if the block succeeds.

    `suffix` stands for the format, where the user chose the name. Files written beside the yielded
    path, such as external data, move with it.
    """
    check_writable(path)
    if suffix:
        check_format(path, suffix)
    destination = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".eightfold-", dir=destination.parent) as folder:
            temporary = Path(folder, destination.name)
            yield temporary
            for written in sorted(Path(folder).iterdir(), key=temporary.__eq__):
                with written.open("r+b") as file:  # Windows syncs only what is open for writing.
                    os.fsync(file.fileno())
                if written == temporary and destination.exists():
                    shutil.copymode(destination, temporary)
                written.replace(destination.with_name(written.name))
    except OSError as cause:
        if isinstance(cause, EightfoldError):
            raise
        raise OutputError(f"Cannot write {path}: {cause.strerror or cause}.") from cause


def check_folder(path: PathLike, replaced: Collection[str]) -> None:
    """Refuse to write a folder where one exists with other files than those that are `replaced`."""
    path = Path(path)
    if not path.exists():
        check_writable(path)
        return
    if not path.is_dir():
        raise OutputError(f"Cannot write the folder {path}: that is a file. Choose another name.")
    if Path.cwd().is_relative_to(path.resolve()):
        raise OutputError(f"Cannot replace {path}: it is the working folder. Name a new one.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise OutputError(f"Cannot write {path}: permission denied. Choose another path.")
    files = (x for x in path.rglob("*") if x.is_symlink() or not x.is_dir())
    if found := sorted({file.relative_to(path).as_posix() for file in files} - {*replaced}):
        raise OutputError(
            f"Cannot write the folder {path}: it holds other files, such as {found[0]}, which "
            "would be lost. Choose a new name, or move them."
        )


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Yield a folder to fill, which replaces `path` only if the block succeeds."""
    destination = Path(path).resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".eightfold-", dir=destination.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            try:
                if destination.exists():
                    destination.rename(old)
                new.rename(destination)
            finally:
                if old.exists() and not destination.exists():
                    old.rename(destination)
    except OSError as cause:
        if isinstance(cause, EightfoldError):
            raise
        raise OutputError(f"Cannot write {path}: {cause.strerror or cause}.") from cause


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. On an error it tests for a full disk, which runtimes misreport."""
    # Windows cannot delete a file that a runtime still has open.
    with tempfile.TemporaryDirectory(prefix="eightfold-", ignore_cleanup_errors=True) as folder:
        try:
            yield Path(folder)
        except Exception:
            try:
                Path(folder, "probe").write_bytes(bytes(1 << 16))
            except OSError as cause:
                raise OutputError(
                    f"The temporary folder {Path(folder).parent} cannot take a file: "
                    f"{cause.strerror}. Free some space, or set TMPDIR to another folder."
                ) from cause
            raise
