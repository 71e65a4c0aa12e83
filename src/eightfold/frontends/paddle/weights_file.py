"""Validates a `.pdiparams` file, whose stored sizes Paddle would allocate without a check."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import BinaryIO

from eightfold.errors import ModelError
from eightfold.files import read_head

# Before each tensor: a version, a count of sequence levels, a version, and the length of the
# description that follows.
_HEADER = struct.Struct("<IQII")
_LONGEST_DESCRIPTION = 256
_TYPE_FIELD, _SIZE_FIELD = 0x08, 0x10  # The protobuf keys of a tensor's description.
# The element size in bytes for each value of Paddle's `VarType` enum.
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2, 23: 8, 24: 16}


def tensor_shapes(path: Path) -> list[list[int]]:
    """The shapes of the tensors in a weights file. Raises unless they fill the file exactly."""
    read_head(path, ModelError)
    shapes, size, end = [], path.stat().st_size, 0
    try:
        with path.open("rb") as file:
            while end < size:
                file.seek(end)
                element_bytes, shape = _read_tensor_header(file)
                end = file.tell() + element_bytes * prod(shape)
                shapes.append(shape)
    except (struct.error, LookupError, ValueError):
        end = -1
    if end != size:
        raise ModelError(f"{path} is cut off or damaged. Copy it or save the model again.")
    return shapes


def require_shapes(path: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise unless the stored shapes, sorted by name, match: Paddle does not check them."""
    if tensor_shapes(path) != [list(shapes[name]) for name in sorted(shapes)]:
        raise ValueError("The weights have other shapes than the program's parameters")


def _read_tensor_header(file: BinaryIO) -> tuple[int, list[int]]:
    *zeros, length = _HEADER.unpack(file.read(_HEADER.size))
    if any(zeros) or length > _LONGEST_DESCRIPTION:
        raise ValueError("This is no tensor's header")
    key, element_type, *sizes = _decode_varints(file.read(length))
    if key != _TYPE_FIELD or set(sizes[::2]) - {_SIZE_FIELD}:
        raise ValueError("This is no tensor's description")
    return _ELEMENT_BYTES[element_type], sizes[1::2]


def _decode_varints(content: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in content:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield number
            number = shift = 0
