"""Arrays of samples, in memory or in NumPy's files: read a batch at a time, never unpickled."""

import math
import os
import tokenize
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from eightfold.arithmetic import Array
from eightfold.data.spec import Inputs
from eightfold.errors import DataError, EightfoldError
from eightfold.files import read_head

LARGEST_READ = 2 << 30

ONE_CALL = b"eightfold: one call"
"""The zip comment of a `.npz` file whose arrays are the inputs of one call."""

LABEL_NAMES = ("labels", "label", "y", "targets", "target")
_CUSTOMARY_INPUT_NAMES = ("x", "arr_0", "data", "images", "input", "inputs", "samples")
# NumPy parses a header as Python text, and zipfile refuses what it lacks with a RuntimeError.
_READ_ERRORS = (
    *(EOFError, OSError, OverflowError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class LazyArray(ABC):
    """An array on disk that can be sliced, most cheaply along its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def __getitem__(self, rows: Any) -> Array: ...


class MappedArray(LazyArray):
    """A `.npy` file, memory-mapped anew for each slice so that read pages are released."""

    def __init__(self, path: Path) -> None:
        if not read_head(path, DataError).startswith(npy.MAGIC_PREFIX):
            raise DataError(f"{path} is not a NumPy file. Write it with numpy.save or numpy.savez.")
        self._path = path
        self.shape, self.dtype = self._open_memmap().shape, self._open_memmap().dtype

    def _open_memmap(self) -> Any:
        with _wrap_read_errors(self._path):
            return np.load(self._path, mmap_mode="r", allow_pickle=False)

    def __getitem__(self, rows: Any) -> Array:
        return np.array(self._open_memmap()[rows])


class _Member(LazyArray):
    """One array of a `.npz` file, decompressed as far as it is read."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        is_first_format = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(self._file)
        self._start = self._file.tell()
        self._whole: Array | None = None
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"it has the shape {self.shape}")

    def __getitem__(self, rows: Any) -> Array:
        if self._is_fortran or rows is ... or isinstance(rows, tuple) or not self.shape:
            if self._whole is None:
                self._whole = self._read(0, self.shape)
            return np.asarray(self._whole[rows])
        if isinstance(rows, int):
            return np.asarray(self[rows : rows + 1][0])
        first, end, _ = rows.indices(self.shape[0])
        return self._read(first * math.prod(self.shape[1:]), (end - first, *self.shape[1:]))

    def _read(self, skipped: int, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if size > LARGEST_READ:
            raise DataError(f"{self._path} needs over {LARGEST_READ >> 30} GiB for one batch.")
        with _wrap_read_errors(self._path):
            self._file.seek(self._start + skipped * self.dtype.itemsize)
            flat = np.frombuffer(self._file.read(size), self.dtype)
            return flat.reshape(shape, order="F" if self._is_fortran else "C")


@contextmanager
def open_archive(path: Path) -> Iterator[dict[str, LazyArray]]:
    """The arrays of a `.npz` file, by name."""
    with ExitStack() as opened:
        with _wrap_read_errors(path):
            archive = opened.enter_context(zipfile.ZipFile(path))
            members = [name for name in archive.namelist() if not is_hidden(name.split("/"))]
            arrays: dict[str, LazyArray] = {
                name.removesuffix(".npy"): _Member(path, opened.enter_context(archive.open(name)))
                for name in members
            }
        yield arrays


def is_one_call(path: Path) -> bool:
    with _wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        return archive.comment == ONE_CALL


def inputs_and_labels(named: Mapping[str, Any], inputs: Inputs) -> tuple[Any, Any]:
    """Split named arrays into inputs and labels. A lone input may have a name such as `x`."""
    arrays, wanted = dict(named), [spec.name for spec in inputs or ()]
    label_names = (*LABEL_NAMES, "arr_1") if len(wanted) < 2 else LABEL_NAMES
    label = next((n for n in arrays if n.lower() in label_names and n not in wanted), "")
    labels = arrays.pop(label, None)
    if len(wanted) < 2 and len(arrays) == 1 and min(arrays).lower() in _CUSTOMARY_INPUT_NAMES:
        return arrays.popitem()[1], labels
    return arrays, labels


def visible_files(folder: Path) -> list[Path]:
    """The files under `folder`, sorted, without hidden files and macOS metadata."""
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # Symlinks can form a cycle.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden([name]))
        files += [Path(parent, name) for name in names if not is_hidden([name])]
    return sorted(file for file in files if file.is_file())


def is_hidden(parts: list[str]) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in parts)


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except EightfoldError:
        raise
    except _READ_ERRORS as cause:
        raise DataError(
            f"Cannot read {path}: {cause}. It must be a whole NumPy file of plain numbers; "
            "pickled objects are never loaded."
        ) from cause
