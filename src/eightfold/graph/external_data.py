"""The files beside an ONNX model that hold its weights: finding, watching and naming them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from eightfold.errors import ModelError
from eightfold.files import read_head

# These are keys of `graph.meta`, which every copy of a model inherits.
_FILES, _STAMPS = "external data", "stamps of external data"


def locate(model: ir.Model, tensors: Iterable[ir.TensorProtocol], path: Path | None) -> set[Path]:
    """Check the external data of the model at `path`, and return the files that hold it."""
    files = set()
    for tensor in tensors:
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        if path is None:
            raise ModelError("The model's external data is not loaded. Pass the file's path.")
        folder = Path(tensor.base_dir or path.parent).resolve()
        file = (folder / tensor.location).resolve()
        if not file.is_relative_to(folder):
            raise ModelError(
                f"{path} keeps weights in {str(tensor.location)!r}, outside its own folder, which "
                "is refused. Copy the model and its data into one folder."
            )
        if not file.is_file():
            raise ModelError(f"{path} needs its external data, {file}. Copy it beside the model.")
        if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            read_head(file, ModelError)  # Raises a better error for an empty or Git LFS file.
            raise ModelError(f"{file}, the external data of {path}, is cut off. Copy it again.")
        tensor.base_dir = folder
        files.add(file)
    model.graph.meta[_FILES] = files
    return files


def follow_links(model: ir.Model, path: Path) -> None:
    """Resolve external data through symlinks, as Hugging Face's cache needs."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = _resolve_tensor_symlink(value.const_value, path)


def watch(model: ir.Model) -> None:
    """Record the size and times of the external data files, to detect later changes."""
    model.graph.meta[_STAMPS] = {file: _stamp(file) for file in model.graph.meta[_FILES]}


def check_unchanged(model: ir.Model) -> None:
    """Raise if an external data file has changed since the model was opened."""
    for file, stamp in model.graph.meta.get(_STAMPS, {}).items():
        if not file.exists() or _stamp(file) != stamp:
            raise ModelError(
                f"{file} has changed or gone since the model was opened, and so large a model "
                "reads its weights from there. Quantize it again, and save the result before you "
                "change the source."
            )


def name_for_data(model: ir.Model, path: Path) -> str:
    """The data file's name for `path`: `<name>.data`, or `<name>.1.data` if that is taken."""
    sources = model.graph.meta.get(_FILES, ())
    replaceable = _data_file_names(path)
    for number in count():
        file = path.with_name(f"{path.name}.{number}.data" if number else f"{path.name}.data")
        is_free = not (file.exists() or file.is_symlink())
        if is_free or (file.name in replaceable and file.resolve() not in sources):
            break
    return file.name


def _data_file_names(path: Path) -> set[str]:
    """The files that the model now at `path` reads its weights from."""
    with suppress(FileNotFoundError, DecodeError):
        graph = onnx.load(path, "protobuf", load_external_data=False).graph
        entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
        return {entry.value for entry in entries if entry.key == "location"}
    return set()


def _stamp(file: Path) -> tuple[int, ...]:
    """A file's inode, size, mtime and ctime. The ctime catches a copy that preserves the mtime."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _resolve_tensor_symlink(tensor: Any, path: Path) -> Any:
    if isinstance(tensor, ir.ExternalTensor) and Path(tensor.location).name == tensor.location:
        file = (path.parent / tensor.location).resolve()
        if file.parent == path.resolve().parent:
            where = file.name, tensor.offset, tensor.length, tensor.dtype
            return ir.ExternalTensor(
                *where, shape=tensor.shape, name=tensor.name or "", base_dir=file.parent
            )
    return tensor
