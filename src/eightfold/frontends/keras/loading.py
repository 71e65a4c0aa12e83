"""Loads a `.keras` or `.h5` file. A damaged one gives an error, and no crash or hang."""

import math
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import keras

from eightfold.errors import EightfoldError, ModelError
from eightfold.files import read_head
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.failures import FAILS_IN_KERAS
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.keras2.files import config_in_folder, load_keras2, stored_config
from eightfold.frontends.keras.qat.model import QatModel, preparation_of

# HDF5 has no checksums, and its library may crash or loop on a damaged file. So another process
# reads all of the file's structure first.
_READ_HDF5 = """
import sys, h5py

def read(name, item):
    dict(item.attrs)
    if isinstance(item, h5py.Dataset) and item.size:
        if item.compression is None and item.id.get_storage_size() < item.nbytes:
            raise ValueError(name + " is larger than its data")
        item[(0,) * item.ndim]

with h5py.File(sys.argv[1], "r") as file:
    read("", file)
    file.visititems(read)
"""
_SECONDS, _BYTES_PER_SECOND = 15, 5e6  # This timeout is ample even on a network drive.
# Limits against damaged configs. Weights may exceed the file's size by a compression factor, plus
# the tables that a layer computes. No real input has more elements than `_LARGEST_INPUT`.
_COMPRESSION, _COMPUTED_ELEMENTS, _LARGEST_INPUT = 4, 2**26, 2**28
_FILES: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()


def load(path: Path, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
    """The file's model: one of Keras 3, unless only `tf_keras` can run it."""
    if path.is_dir():  # A folder comes here only if it holds a QAT model of Keras 2.
        with _naming_the_cause(path):
            return load_keras2(path, config_in_folder(path), custom_objects, compile, safe_mode)
    is_hdf5, name = read_head(path, ModelError).startswith(b"\x89HDF"), path.name.lower()
    if name.endswith(".weights.h5"):
        raise ModelError(
            f"{path} holds only weights. Build the model, call its `load_weights`, and pass that."
        )
    if not (is_hdf5 or zipfile.is_zipfile(path)):
        raise ModelError(
            f"{path} is not a Keras file, or is cut off. Save the model again with "
            'model.save("name.keras").'
        )
    with _naming_the_cause(path, is_hdf5):
        size = _checked_size_of_hdf5(path) if is_hdf5 else _checked_size_of_zip(path)
        with internals.variables_checked(partial(_refuse_huge_variable, size)):
            if config := stored_config(path):
                model = load_keras2(path, config, custom_objects, compile, safe_mode)
            elif is_hdf5 and path.suffix not in (".h5", ".hdf5"):
                raise ModelError("it is an HDF5 file, so Keras 3 needs it to be named .h5")
            else:
                model = internals.load_model(path, custom_objects, compile, safe_mode)
        if not sources.is_keras2(model):
            _refuse_huge_inputs(model)
        _FILES[model] = path
        return model


@contextmanager
def _naming_the_cause(path: Path, is_hdf5: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # Keras raises many types, and buries the cause in the whole config.
        root: BaseException = cause
        while not isinstance(root, EightfoldError) and (root.__cause__ or root.__context__):
            root = root.__cause__ or root.__context__ or root
        text = str(root).partition("Full object config")[0].strip()
        if "safe_mode" in text or "unsafe_deserialization" in text:
            text = (
                "it holds Python code, such as a Lambda. If you trust it, pass safe_mode=False to "
                "load_qat or keras.saving.load_model, or --trust on the command line"
            )
        remedy = " Load it with the Keras that wrote it, and save it as .keras."
        remedy = remedy if is_hdf5 and not isinstance(root, EightfoldError) else ""
        raise ModelError(f"Cannot load {path}: {text[:600].rstrip('.')}.{remedy}") from cause


def _checked_size_of_zip(path: Path) -> int:
    """The archive's uncompressed size, after verifying the checksums that Keras ignores."""
    with zipfile.ZipFile(path) as archive:
        if damaged := archive.testzip():
            raise ModelError(f"its {damaged} is damaged. Copy or save the file again")
        return sum(entry.file_size for entry in archive.infolist())


def _checked_size_of_hdf5(path: Path) -> int:
    size = path.stat().st_size
    command = [sys.executable, "-P", "-c", _READ_HDF5, str(path)]
    try:
        seconds = _SECONDS + size / _BYTES_PER_SECOND
        subprocess.run(command, capture_output=True, check=True, timeout=seconds)
    except subprocess.SubprocessError as cause:
        if b"ModuleNotFoundError" not in (getattr(cause, "stderr", None) or b""):
            raise ModelError(
                "it is damaged or cut off. Copy it again; or load it with the Keras that wrote it, "
                "and save it as .keras"
            ) from cause
    return size


def _refuse_huge_variable(file_size: int, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _COMPRESSION * file_size + _COMPUTED_ELEMENTS:
        raise ModelError(f"its config asks for weights of shape {shape}, which it cannot hold")


def _refuse_huge_inputs(model: Any) -> None:
    shapes: list[Any] = []
    if (built := internals.built_shapes(model)) is not None:
        keras.tree.map_shape_structure(shapes.append, built)
    if (graph := internals.graph_of(model)) is not None:
        shapes += [tensor.shape for tensor in graph.inputs]
    if isinstance(model, QatModel):
        signature = preparation_of(model).signature
        shapes += [*(spec.shape for spec in signature.inputs), *signature.seen.values()]
        if graph is not None and not signature.preprocesses:
            own = {spec.shape for spec in signature.inputs if spec.name not in signature.states}
            if own != {tuple(tensor.shape) for tensor in graph.inputs}:
                raise ModelError("its config gives two different shapes for one input")
    for shape in filter(None, shapes):
        if not 0 <= math.prod(n for n in shape[1:] if n is not None) <= _LARGEST_INPUT:
            raise ModelError(f"its config gives an input the impossible shape {shape}")


@contextmanager
def naming_the_file(model: Any) -> Iterator[None]:
    """Add the file's path to run-time errors: Keras loads some broken configs silently."""
    try:
        yield
    except Exception as cause:
        cannot_run = FAILS_IN_KERAS in str(cause) or "the exported model fails" in str(cause)
        if model in _FILES and (cannot_run or not isinstance(cause, EightfoldError)):
            raise ModelError(f"The model in {_FILES[model]} cannot be run. {cause}") from cause
        raise
