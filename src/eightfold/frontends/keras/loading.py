"""Loads a `.keras` or `.h5` file. A damaged one gives an error, and no crash or hang."""

import math
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

from eightfold.errors import EightfoldError, ModelError
from eightfold.files import read_head
from eightfold.frontends.keras import internals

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
_SECONDS, _BYTES_PER_SECOND = 15, 5e6  # Ample even for a busy machine and a network drive.
# Beyond what a file's bytes could hold, these allow for weights that were compressed, and for
# tables that a layer computes. No real sample is as large as the last.
_COMPRESSION, _COMPUTED_ELEMENTS, _LARGEST_INPUT = 4, 2**26, 2**30


def load(path: Path, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
    is_hdf5, name = read_head(path, ModelError).startswith(b"\x89HDF"), path.name.lower()
    if name.endswith(".weights.h5"):
        raise ModelError(
            f"{path} holds only weights. Build the model, call its `load_weights`, and pass that."
        )
    if is_hdf5 and path.suffix not in (".h5", ".hdf5"):
        raise ModelError(f"{path} is an HDF5 file, as Keras 2 wrote. Name it .h5.")
    if not (is_hdf5 or zipfile.is_zipfile(path)):
        raise ModelError(
            f"{path} is not a Keras 3 file, or is cut off. Save the model again with "
            'model.save("name.keras").'
        )
    try:
        size = _checked_size_of_hdf5(path) if is_hdf5 else _checked_size_of_zip(path)
        with internals.variables_checked(partial(_refuse_huge_variable, size)):
            model = internals.load_model(path, custom_objects, compile, safe_mode)
        _refuse_huge_inputs(model)
        return model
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
    """Keras reads the weights without a look at their checksum."""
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
            raise ModelError("it is damaged or cut off. Copy or save the file again") from cause
    return size


def _refuse_huge_variable(file_size: int, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > _COMPRESSION * file_size + _COMPUTED_ELEMENTS:
        raise ModelError(f"its config asks for weights of shape {shape}, which it cannot hold")


def _refuse_huge_inputs(model: Any) -> None:
    graph = internals.graph_of(model)
    for tensor in graph.inputs if graph is not None else ():
        if not 0 < math.prod(1 if n is None else n for n in tensor.shape) <= _LARGEST_INPUT:
            raise ModelError(f"its config gives an input the impossible shape {tensor.shape}")
