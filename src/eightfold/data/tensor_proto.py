"""TensorFlow's `RepresentativeDataSample` message, to and from arrays, without TensorFlow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from eightfold.arithmetic import Array
from eightfold.data.spec import to_numpy
from eightfold.data.tfrecord import LARGEST_RECORD
from eightfold.errors import DataError

LARGEST_RANK = 32
# A tensor may list fewer values than its shape holds, and the last then fills the rest.
LARGEST_FILL = 64 << 20

# The protobuf fields that we read, as (number, type). A star marks a repeated field or a map.
_SCHEMA = {
    "Sample": {"inputs": (2, "*Input")},
    "Input": {"name": (1, "string"), "tensor": (2, "Tensor")},
    "Shape": {"dim": (2, "*Dim"), "unknown_rank": (3, "bool")},
    "Dim": {"size": (1, "int64")},
    "Tensor": {
        "dtype": (1, "int32"),
        "tensor_shape": (2, "Shape"),
        "tensor_content": (4, "bytes"),
        "float_val": (5, "*float"),
        "double_val": (6, "*double"),
        "int_val": (7, "*int32"),
        "string_val": (8, "*bytes"),
        "scomplex_val": (9, "*float"),
        "int64_val": (10, "*int64"),
        "bool_val": (11, "*bool"),
        "dcomplex_val": (12, "*double"),
        "half_val": (13, "*int32"),
        "uint32_val": (16, "*uint32"),
        "uint64_val": (17, "*uint64"),
    },
}


@dataclass(frozen=True)
class _Storage:
    """The `TensorProto` field that lists a dtype's values, as the type `listed_as` if given.

    TensorFlow writes a tensor of several values as raw bytes instead, unless `always_listed`.
    """

    dtype: Any
    field: str
    listed_as: Any = None
    always_listed: bool = False


_STORAGE = {
    1: _Storage(np.float32, "float_val"),
    2: _Storage(np.float64, "double_val"),
    3: _Storage(np.int32, "int_val"),
    4: _Storage(np.uint8, "int_val"),
    5: _Storage(np.int16, "int_val"),
    6: _Storage(np.int8, "int_val"),
    7: _Storage(np.object_, "string_val", always_listed=True),
    8: _Storage(np.complex64, "scomplex_val", np.float32, always_listed=True),
    9: _Storage(np.int64, "int64_val"),
    10: _Storage(np.bool_, "bool_val", always_listed=True),
    14: _Storage(ml_dtypes.bfloat16, "half_val", np.uint16),
    17: _Storage(np.uint16, "int_val", always_listed=True),
    18: _Storage(np.complex128, "dcomplex_val", np.float64, always_listed=True),
    19: _Storage(np.float16, "half_val", np.uint16),
    22: _Storage(np.uint32, "uint32_val"),
    23: _Storage(np.uint64, "uint64_val"),
}
_CODES = {np.dtype(storage.dtype): code for code, storage in _STORAGE.items()}


def _build_sample_proto_class() -> Any:
    """Build the protobuf message class, in a private pool so it cannot clash with TensorFlow's."""
    file: Any = descriptor_pb2.FileDescriptorProto(name="sample.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label, kind = "LABEL_REPEATED" if "*" in kind else "LABEL_OPTIONAL", kind.lstrip("*")
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    return message_factory.GetMessages([file], pool)["Sample"]


_Sample = _build_sample_proto_class()


def encode_sample(sample: Mapping[str, Any], place: str) -> bytes:
    encoded = _Sample()
    for name, value in sorted(sample.items()):
        array = _as_storable_array(value, f"{place}, input {name!r}")
        _encode_tensor(array, encoded.inputs.add(name=name).tensor)
    payload = encoded.SerializeToString()
    if len(payload) > LARGEST_RECORD:
        raise _record_too_large_error(place)
    return bytes(payload)


def decode_sample(payload: bytes, place: str) -> dict[str, Array]:
    try:
        sample = _Sample.FromString(payload)
    except (message.DecodeError, UnicodeDecodeError):
        sample = _Sample()
    if payload and not sample.inputs:
        found = "a tf.train.Example, not" if payload.startswith(b"\n") else "not"
        raise DataError(
            f"{place} is {found} a RepresentativeDataSample. Parse and preprocess such records, "
            "then pass the arrays, or save them with TfRecordRepresentativeDatasetSaver."
        )
    arrays, bytes_left = {}, LARGEST_FILL + 8 * len(payload)
    for entry in sample.inputs:
        try:
            arrays[entry.name] = _decode_tensor(entry.tensor, bytes_left)
        except (OverflowError, ValueError) as cause:
            raise DataError(f"{place}, input {entry.name!r}: {cause}. Save it again.") from None
        bytes_left -= arrays[entry.name].nbytes
    return arrays


def _as_storable_array(value: Any, place: str) -> Array:
    """`value` as an array to store. Python numbers become float32 or int32, as in TensorFlow."""
    array = to_numpy(value)
    if array.nbytes > LARGEST_RECORD:
        raise _record_too_large_error(place)
    if not hasattr(value, "dtype") and _holds_python_numbers(value):
        narrow = array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype))
        array = narrow if array.dtype.kind == "f" or np.array_equal(narrow, array) else array
    if array.dtype.kind in "OSUT":
        texts = [text.encode() if isinstance(text, str) else text for text in array.flat]
        if all(isinstance(text, bytes) for text in texts):
            return np.array(list(map(bytes, texts)), object).reshape(array.shape)
    elif (native := array.dtype.newbyteorder("=")) in _CODES:
        return array.astype(native, copy=False)
    raise DataError(f"{place} holds {array.dtype} values. Give arrays of numbers or of text.")


def _holds_python_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_holds_python_numbers, value))
    return type(value) in (int, float)


def _record_too_large_error(place: str) -> DataError:
    return DataError(f"{place} is over {LARGEST_RECORD >> 20} MiB. Save smaller batches.")


def _encode_tensor(array: Array, tensor: Any) -> None:
    tensor.dtype = _CODES[array.dtype]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    storage = _STORAGE[tensor.dtype]
    if array.size > 1 and not storage.always_listed:
        tensor.tensor_content = array.tobytes()
    else:
        listed = array.ravel().view(storage.listed_as or storage.dtype)
        getattr(tensor, storage.field).extend(listed.tolist())


def _decode_tensor(tensor: Any, bytes_left: int) -> Array:
    if (storage := _STORAGE.get(tensor.dtype)) is None:
        raise ValueError(f"TensorFlow's type number {tensor.dtype} is not one that a model takes")
    dtype = np.dtype(storage.dtype)
    shape = _checked_shape(tensor.tensor_shape, bytes_left // dtype.itemsize)
    count = math.prod(shape)
    if content := tensor.tensor_content:
        if dtype.hasobject or len(content) != count * dtype.itemsize:
            raise ValueError(f"{len(content)} bytes are not a {dtype} tensor of shape {shape}")
        return np.frombuffer(content, dtype).reshape(shape).copy()
    listed = list(getattr(tensor, storage.field))
    values = np.array(listed, storage.listed_as or dtype).view(dtype)
    if len(values) > count:
        raise ValueError(f"{len(values)} values are too many for the shape {shape}")
    array = np.empty(count, dtype)
    array[: len(values)] = values
    array[len(values) :] = values[-1] if len(values) else b"" if dtype.hasobject else 0
    return array.reshape(shape)


def _checked_shape(shape: Any, most_values: int) -> tuple[int, ...]:
    if shape.unknown_rank or len(shape.dim) > LARGEST_RANK:
        raise ValueError(f"its shape has an unknown rank, or over {LARGEST_RANK} axes")
    sizes = tuple(dim.size for dim in shape.dim)
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has an unknown size")
    if math.prod(sizes) > most_values:
        raise ValueError(
            f"the shape {sizes} needs over {LARGEST_FILL >> 20} MiB more than the record holds"
        )
    return sizes
