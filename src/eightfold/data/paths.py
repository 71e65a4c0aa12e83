"""Files and folders of samples, told apart by their content first and their names second."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from eightfold.data import array_files
from eightfold.data.photos import PhotoFolder, is_photo
from eightfold.data.representative import StoredSamples
from eightfold.data.spec import Inputs
from eightfold.data.tables import UnevenArraysError, read_call, read_table
from eightfold.data.tfrecord import is_tfrecord
from eightfold.errors import DataError
from eightfold.files import read_head

ReadItems = Callable[[Inputs], Iterator["FromFile"]]
ReadArrays = Callable[[Any, Any, Inputs], Iterator[Any]]

_TFRECORD_NAME = re.compile(r"\.(tf_?rec(ords?)?|tfr|records?)\b", re.IGNORECASE)
_OTHER_FORMATS = {
    (".pt", ".pth", ".pkl", ".pickle", ".joblib"): (
        "It is a pickle, which is never loaded: save the arrays with numpy.savez."
    ),
    (".onnx", ".tflite", ".keras"): (
        "It is a model: check the order of the arguments. Data is a file such as .npy or .npz."
    ),
    (".zip", ".tar", ".tgz", ".gz", ".xz", ".7z"): "Unpack it, and pass the folder.",
    (".txt", ".tsv"): (
        "Only a Hugging Face model, or a Keras one with a tokenizer, reads text. For other models, "
        "tokenize it and save the arrays with numpy.savez."
    ),
    (".csv", ".json", ".jsonl", ".parquet", ".h5", ".hdf5"): (
        "Preprocess it as for the float model, and save the arrays with numpy.savez."
    ),
}


@dataclass(frozen=True)
class FromFile:
    """An item, with the file that an error about it should name."""

    item: Any
    path: Path


def open_path(path: Path, cut: ReadArrays = read_table) -> ReadItems | PhotoFolder:
    """A reader for a file or folder of samples. `cut` splits a NumPy file's arrays into items."""
    if not path.is_dir():
        return open_files([path], cut)
    files = array_files.visible_files(path)
    others = [file for file in files if not is_photo(file) and _reader_of(file)]
    if sum(map(is_photo, files)) > len(others) or not others:
        return PhotoFolder(path)
    return partial(_read_folder, path, others, cut)


def holds_arrays(path: Path) -> bool:
    """Whether `path` is a NumPy or TFRecord file, or a folder that has one."""
    if not os.path.exists(path):  # noqa: PTH110 - a long name makes `Path.exists` raise
        return path.suffix.lower() in (".npy", ".npz", ".tfrecord")
    return any(map(_reader_of, array_files.visible_files(path) if path.is_dir() else [path]))


def holds_samples(folder: Path) -> bool:
    return any(is_photo(file) or _reader_of(file) for file in array_files.visible_files(folder))


def open_files(paths: Sequence[Path], cut: ReadArrays = read_table) -> ReadItems:
    readers = [(path, _reader_of(path) or _refuse_unknown_format(path)) for path in paths]

    def read_all(inputs: Inputs) -> Iterator[FromFile]:
        items = (FromFile(item, path) for path, read in readers for item in read(path, cut, inputs))
        if (first := next(items, None)) is None:
            raise DataError(f"{paths[0]} holds no samples. Save about 100 real inputs.")
        return itertools.chain([first], items)

    return read_all


def _read_folder(
    folder: Path, files: list[Path], cut: ReadArrays, inputs: Inputs
) -> Iterator[FromFile]:
    """Read a folder's files in turn, or as one table if they are named after inputs and labels."""
    columns = {file.stem: file for file in files if file.suffix.lower() == ".npy"}
    names = {spec.name for spec in inputs or ()}
    is_labelled = len(columns) == 2 and any(n.lower() in array_files.LABEL_NAMES for n in columns)
    if len(columns) == len(files) and (is_labelled or (len(names) > 1 and names <= set(columns))):
        arrays = {name: array_files.MappedArray(file) for name, file in columns.items()}
        return (FromFile(item, folder) for item in _read_named_arrays(folder, arrays, cut, inputs))
    return open_files(files, cut)(inputs)


def _read_npy(path: Path, cut: ReadArrays, inputs: Inputs) -> Iterator[Any]:
    return cut(array_files.MappedArray(path), None, inputs)


def _read_npz(path: Path, cut: ReadArrays, inputs: Inputs) -> Iterator[Any]:
    with array_files.open_archive(path) as arrays:
        cut = read_call if array_files.is_one_call(path) else cut
        yield from _read_named_arrays(path, arrays, cut, inputs)


def _read_named_arrays(
    path: Path, arrays: Mapping[str, Any], cut: ReadArrays, inputs: Inputs
) -> Iterator[Any]:
    try:
        yield from cut(*array_files.inputs_and_labels(arrays, inputs), inputs)
    except UnevenArraysError as error:
        raise DataError(f"{path}: {error}") from None


def _read_tfrecord(path: Path, cut: ReadArrays, inputs: Inputs) -> Iterator[Any]:
    samples = StoredSamples(path)
    if path.stat().st_size:  # An empty file is an empty dataset.
        read_head(path, DataError)
    return iter(samples)


def _reader_of(path: Path) -> Callable[[Path, ReadArrays, Inputs], Iterator[Any]] | None:
    if not path.is_file():
        return None
    if path.suffix.lower() in (".npy", ".npz"):
        is_archive = read_head(path, DataError).startswith(b"PK")
        return _read_npz if is_archive else _read_npy
    return _read_tfrecord if _TFRECORD_NAME.search(path.name) or is_tfrecord(path) else None


def _refuse_unknown_format(path: Path) -> NoReturn:
    if path.is_file() or not path.exists():
        read_head(path, DataError)
    if is_photo(path):
        raise DataError(f"{path} is a single photo. Pass the folder that holds the photos.")
    remedies = (text for kinds, text in _OTHER_FORMATS.items() if path.suffix.lower() in kinds)
    general = "Pass a .npy, .npz or TFRecord file, a folder of those, or a folder of photos."
    raise DataError(f"{path} is not a kind of data that Eightfold reads. {next(remedies, general)}")


def lines_of(path: Path) -> list[str]:
    """The lines of a UTF-8 text file that are not blank."""
    read_head(path, DataError)
    try:
        lines = [line for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except UnicodeError as cause:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8.") from cause
    if not lines:
        raise DataError(f"{path} holds no text. Give it about 100 real inputs, one on each line.")
    return lines
