"""Reads the bytes of a .tflite file into a `Model`, trusting none of its sizes and indices."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.archive import PackedFiles, files_in
from eightfold.backends.litert.envelope import BAD_OFFSET, TASK_METADATA, stats_in
from eightfold.backends.litert.model import (
    CUSTOM_OPTIONS,
    DEFAULT_SIGNATURE,
    SUBGRAPH_OPTIONS,
    Envelope,
    Model,
    Operator,
    Quantization,
    Tensor,
)
from eightfold.backends.litert.schema import (
    ENUM_OPTIONS,
    IDENTIFIER,
    OPERATOR_NAMES,
    OUR_METADATA,
    schema,
)
from eightfold.backends.litert.sparsity import densified
from eightfold.errors import EightfoldError, ModelError, listing
from eightfold.graph.editing import Names

_VERSION = 3
_MAX_RANK = 32
_DEEPEST_LOOP = 2  # A loop over steps, in a loop over chunks.
_MAX_METADATA = 256 << 20
# Reads are capped at this multiple of the file's size, since tables can alias the same bytes.
_READ_BUDGET_FACTOR = 4
_MOST_SPARSE = 32  # A sparse tensor counts against that cap with one byte for this many values.
_MEDIAPIPE_TRANSPOSE_CONV = "Convolution2DTransposeBias"
_NUMBERS = "BOOL FLOAT16 FLOAT32 FLOAT64 COMPLEX64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32"
_TYPES = {
    **{name: np.dtype(name.lower()) for name in _NUMBERS.split()},
    "INT4": np.dtype(np.int8),
    # Non-numeric types are parsed only so that the error can name their operator.
    **dict.fromkeys(("STRING", "RESOURCE", "VARIANT"), np.dtype(object)),
}


def parse(content: bytes, name: str = "The model", signature: str | None = None) -> Model:
    """Parse one signature of a .tflite file: by default, that of its first subgraph."""
    with _open_parser(content, name) as parser:
        return parser.model(signature)


def signature_keys(content: bytes, name: str = "The model") -> list[str]:
    """The keys of a file's signatures. A file that has none counts as having `serving_default`."""
    with _open_parser(content, name) as parser:
        return list(parser.signatures)


@contextmanager
def _open_parser(content: bytes, name: str) -> Iterator["_Parser"]:
    if content[4:8] != IDENTIFIER:
        raise ModelError(f"{name} is not a .tflite file: it lacks the mark 'TFL3' at its start.")
    try:
        yield _Parser(content, name)
    except EightfoldError:
        raise
    except BAD_OFFSET as cause:
        raise damaged(name, "it points beyond its own end") from cause


def damaged(name: str, how: str) -> ModelError:
    return ModelError(f"{name} is cut off or damaged: {how}. Convert or download it again.")


@cache
def names_in(enumeration: str) -> dict[int, str]:
    """The member names of one of the schema's enums, by value."""
    members = vars(getattr(schema(), enumeration)).items()
    return {value: name for name, value in members if isinstance(value, int) and name[0] != "_"}


class _Parser:
    def __init__(self, content: bytes, name: str) -> None:
        self._content, self._name = content, name
        self._file = name.replace("The ", "the ", 1) if name.endswith(" model") else name
        self._root = schema().Model.GetRootAs(content, 0)
        self._read_budget = _READ_BUDGET_FACTOR * len(content)
        self._tensors: dict[int, Tensor] = {}
        self._unpacked: dict[int, Array] = {}
        version = self._root.Version()
        self._check(bool(version), "it has no schema version")
        if version != _VERSION:
            raise ModelError(
                f"{name} has schema version {version}, and LiteRT reads only version "
                f"{_VERSION}. Convert the model again."
            )
        listed = list(self._items(self._root, "SignatureDefs"))
        found = {self._decode_string(x.SignatureKey()) or DEFAULT_SIGNATURE: x for x in listed}
        self._check(len(found) == len(listed), "two of its signatures have the same key")
        self.signatures: dict[str, Any] = found or {DEFAULT_SIGNATURE: None}

    def model(self, wanted: str | None) -> Model:
        graphs = {key: x.SubgraphIndex() if x else 0 for key, x in self.signatures.items()}
        self._check(0 in graphs.values(), "none of its signatures is for its first subgraph")
        key = wanted or min(graphs, key=lambda x: (graphs[x], x != DEFAULT_SIGNATURE))
        if key not in graphs:
            raise ModelError(f"{self._name} has no signature {key!r}. It has: {listing(graphs)}.")
        self._graph = self._read_list_item(self._root, "Subgraphs", graphs[key])
        self._check(bool(self._graph.OutputsLength()), "it has no outputs")
        sides = [self._io(side, self.signatures[key]) for side in ("Inputs", "Outputs")]
        (inputs, outputs), listed = zip(*sides, strict=True)
        operators = self._read_operators()
        metadata = dict(self._metadata(key))
        for operator, name in zip(operators, _operator_names(metadata, operators), strict=False):
            operator.name = name
        envelope = Envelope(
            self._decode_string(self._root.Description()),
            tuple(self._entries(graphs[key])),
            self._read_appended_zip(),
            self._decode_string(self._graph.Name()),
            graphs[key],
            listed,
        )
        self._read_loops(operators, _DEEPEST_LOOP)
        return Model(inputs, outputs, operators, metadata, key, envelope, self._file)

    def _read_loops(self, operators: list[Operator], depth: int) -> None:
        for loop in (x for x in operators if x.kind == "WHILE"):
            self._check(depth > 0, "its loops are nested too deeply")
            places = (loop.options.get(option, -1) for option in SUBGRAPH_OPTIONS)
            loop.subgraphs = tuple(self._read_subgraph(at, loop.name) for at in places)
            for part in loop.subgraphs:
                self._read_loops(part.operators, depth - 1)

    def _read_subgraph(self, index: int, name: str) -> Model:
        self._graph, self._tensors = self._read_list_item(self._root, "Subgraphs", index), {}
        inputs, outputs = (self._io(side, None)[0] for side in ("Inputs", "Outputs"))
        return Model(inputs, outputs, [replace(x, name=name) for x in self._read_operators()])

    def _read_operators(self) -> list[Operator]:
        operators = [self._read_operator(each) for each in self._items(self._graph, "Operators")]
        for each in (x for x in operators if x.kind == "DENSIFY"):
            # Sparse tensors are expanded as they are read, which leaves this operator no work.
            stored, dense = each.inputs[0], each.outputs[0]
            is_stored = stored is not None and stored.data is not None
            self._check(is_stored, f"{each.name!r} expands a tensor that is not stored")
            assert stored is not None
            dense.data, dense.shape = stored.data, stored.shape
        return [each for each in operators if each.kind != "DENSIFY"]

    def _check(self, holds: bool, how: str) -> None:
        if not holds:
            raise damaged(self._name, how)

    def _spend_read_budget(self, size: int) -> None:
        self._read_budget -= size
        self._check(self._read_budget >= 0, "its lists are longer than the file itself")

    def _items(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend_read_budget(4 * count)
        return map(getattr(table, field), range(count))

    def _read_list_item(self, table: Any, field: str, index: int) -> Any:
        count = getattr(table, f"{field}Length")()
        self._check(0 <= index < count, f"it asks for number {index} of its {count} {field}")
        return getattr(table, field)(index)

    def _vector(self, table: Any, field: str) -> Array:
        if not getattr(table, f"{field}Length")():
            return np.zeros(0, np.int64)
        vector: Array = getattr(table, f"{field}AsNumpy")()
        self._spend_read_budget(vector.nbytes)
        return vector

    def _decode_string(self, raw: bytes | None) -> str:
        self._spend_read_budget(len(raw or b""))
        return (raw or b"").decode("utf-8", "replace").replace("\0", "")

    def _io(self, side: str, signature: Any) -> tuple[dict[str, Tensor], tuple[str, ...]]:
        """The inputs or outputs in subgraph order, and their names in signature order."""
        listed = self._items(signature, side) if signature else ()
        named = [(end.TensorIndex(), self._decode_string(end.Name())) for end in listed]
        given: dict[int, list[str]] = {}
        for index, name in named:
            given.setdefault(index, []).append(name)
        ends, names = {}, Names()
        for index in self._vector(self._graph, side).tolist():
            tensor, known = self._tensor(index), given.get(index)
            ends[names.fresh((known.pop(0) if known else "") or tensor.name)] = tensor
        for index, left in given.items():  # A signature may give one tensor two names.
            self._check(self._tensor(index) in ends.values(), f"its subgraph lacks the ends {left}")
            ends |= {names.fresh(name): self._tensor(index) for name in left}
        return ends, tuple(dict.fromkeys([*(name for _, name in named if name in ends), *ends]))

    def _read_operator(self, table: Any) -> Operator:
        code = self._read_list_item(self._root, "OperatorCodes", table.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        kind = names_in("BuiltinOperator").get(number, f"builtin {number}")
        if kind == "CUSTOM":
            kind = self._decode_string(code.CustomCode())
            if kind in vars(schema().BuiltinOperator) or not kind:
                kind = f"custom {kind}".strip()
        indices = self._vector(table, "Inputs").tolist()
        inputs = [None if index == -1 else self._tensor(index) for index in indices]
        outputs = [self._tensor(index) for index in self._vector(table, "Outputs").tolist()]
        name = outputs[0].name if outputs else kind
        self._check(all(x.data is None for x in outputs), f"{name!r} writes to a constant")
        operator = Operator(kind, inputs, outputs, self._read_builtin_options(table), name)
        if kind == _MEDIAPIPE_TRANSPOSE_CONV:
            return self._as_transpose_conv(operator, self._vector(table, "CustomOptions"))
        if number == schema().BuiltinOperator.CUSTOM:
            operator.version = code.Version()
            operator.options[CUSTOM_OPTIONS] = self._vector(table, "CustomOptions").tobytes()
        return operator

    def _as_transpose_conv(self, custom: Operator, options: Array) -> Operator:
        """MediaPipe's own operator is TRANSPOSE_CONV with a bias, which the builtin now has too."""
        is_whole = options.size >= 12 and len(custom.inputs) == 3 and len(custom.outputs) == 1
        self._check(is_whole, f"{custom.name!r} lacks its options or its tensors")
        padding, width, height = options[:12].view("<i4").tolist()
        (x, weights, bias), (result,) = custom.inputs, custom.outputs
        sizes = np.array([size or 1 for size in result.shape], np.int32)
        shape = Tensor(f"{result.name}/shape", sizes.dtype, sizes.shape, sizes)
        settings = {"padding": "SAME" if padding == 1 else "VALID", "strideW": width}
        settings |= {"strideH": height, "fusedActivationFunction": "NONE"}
        return Operator(
            "TRANSPOSE_CONV", [shape, weights, x, bias], [result], settings, custom.name
        )

    def _read_builtin_options(self, table: Any) -> dict[str, Any]:
        found = schema().BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
        options = dict(vars(found)) if found else {}
        for key, value in options.items():
            if isinstance(value, np.ndarray):
                self._spend_read_budget(value.nbytes)
                options[key] = value.tolist()
            elif key in ENUM_OPTIONS:
                names = names_in(ENUM_OPTIONS[key])
                self._check(value in names, f"a {key} is {value}")
                options[key] = names[value]
        return options

    def _tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            table = self._read_list_item(self._graph, "Tensors", index)
            self._tensors[index] = self._read_tensor(table, index)
        return self._tensors[index]

    def _read_tensor(self, table: Any, index: int) -> Tensor:
        name = self._decode_string(table.Name()) or f"tensor_{index}"
        kind = names_in("TensorType").get(table.Type(), f"number {table.Type()}")
        coding = table.Quantization()
        if (dtype := _TYPES.get(kind)) is None:
            raise self._unsupported(name, f"has the type {kind}", "with float32 or int8 weights")
        for found, (what, remedy) in _UNSUPPORTED.items():
            if found(table):
                raise self._unsupported(name, what, remedy)
        sizes, signature = (self._vector(table, x).tolist() for x in ("Shape", "ShapeSignature"))
        is_sound = len(sizes) <= _MAX_RANK and min(sizes, default=0) >= 0
        self._check(is_sound, f"the tensor {name!r} has the shape {sizes[:_MAX_RANK]}")
        tensor = Tensor(name, dtype, tuple(sizes), is_packed=kind == "INT4")
        tensor.is_variable = table.IsVariable()
        stored = self._buffer(table.Buffer()) if table.Buffer() else np.zeros(0, np.uint8)
        if sparsity := table.Sparsity():
            tensor.data = self._densified(tensor, stored, sparsity, sizes)
        elif stored.size and dtype.kind != "O":
            tensor.data = self._data(tensor, stored, table.Buffer(), sizes)
        elif len(signature) == len(sizes):
            tensor.shape = tuple(
                None if x < 0 else n for x, n in zip(signature, sizes, strict=True)
            )
            tensor.first_shape = tuple(sizes) if None in tensor.shape else ()
        self._check(math.prod(sizes) < 2**31, f"the tensor {name!r} has the shape {sizes}")
        if coding and coding.ScaleLength() and dtype.kind in "iu":
            scales = self._read_quantization(coding, name, sizes)
            tensor.quantization = replace(scales, bits=16 if dtype == np.int16 else 8)
        return tensor

    def _densified(self, tensor: Tensor, stored: Array, table: Any, sizes: list[int]) -> Array:
        self._spend_read_budget(math.prod(sizes) // _MOST_SPARSE)
        try:
            sparsity = schema().SparsityParametersT.InitFromObj(table)
            return densified(stored.view(tensor.dtype), sparsity, sizes)
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            how = f"the sparse tensor {tensor.name!r} cannot be read ({cause})"
            raise damaged(self._name, how) from cause

    def _unsupported(self, tensor: str, what: str, remedy: str) -> ModelError:
        return ModelError(
            f"The tensor {tensor!r} of {self._file} {what}, which "
            f"Eightfold does not read. Convert the model {remedy}."
        )

    def _buffer(self, index: int) -> Array:
        """A buffer's contents, as a zero-copy view of the file's bytes."""
        buffer = self._read_list_item(self._root, "Buffers", index)
        if buffer.Offset() > 1:  # A large model keeps its weights after the flatbuffer.
            return np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        return np.asarray(buffer.DataAsNumpy() if buffer.DataLength() else (), np.uint8)

    def _data(self, tensor: Tensor, stored: Array, buffer: int, sizes: list[int]) -> Array:
        count = math.prod(sizes)
        needed = (count + 1) // 2 if tensor.is_packed else count * tensor.dtype.itemsize
        self._check(
            stored.size == needed,
            f"the tensor {tensor.name!r} has {stored.size} bytes, but its shape {sizes} needs "
            f"{needed}",
        )
        if not tensor.is_packed:
            return stored.view(tensor.dtype).reshape(sizes)
        if buffer not in self._unpacked:
            self._spend_read_budget(stored.size)
            halves = np.stack([stored << 4, stored], -1).view(np.int8)  # The low nibble is first.
            self._unpacked[buffer] = (halves >> 4).ravel()
        return self._unpacked[buffer][:count].reshape(sizes)

    def _read_quantization(self, coding: Any, name: str, sizes: list[int]) -> Quantization:
        scale, zero_point = self._vector(coding, "Scale"), self._vector(coding, "ZeroPoint")
        # Old converters gave a depthwise layer's bias the axis of its weights.
        axis = coding.QuantizedDimension() if len(sizes) > 1 else 0
        fits = scale.size == 1 or (axis >= 0 and sizes[axis : axis + 1] == [scale.size])
        self._check(
            fits and zero_point.size in (0, 1, scale.size),
            f"the tensor {name!r} of shape {sizes} has {scale.size} scales and {zero_point.size} "
            f"zero points on axis {axis}",
        )
        return Quantization.of(scale, zero_point if zero_point.size else 0, axis)

    def _entries(self, graph: int) -> Iterator[tuple[str, bytes]]:
        for entry in self._items(self._root, "Metadata"):
            if (key := self._decode_string(entry.Name())).startswith(OUR_METADATA):
                continue
            stored = self._buffer(entry.Buffer())
            self._spend_read_budget(stored.size)
            content = stored.tobytes()
            try:
                if key == TASK_METADATA:
                    for *_, limits in stats_in(content, graph):
                        self._spend_read_budget(limits.nbytes)
            except BAD_OFFSET as cause:
                raise damaged(self._name, f"its metadata {key!r} cannot be read") from cause
            yield key, content

    def _read_appended_zip(self) -> PackedFiles | None:
        """The files of a zip archive after the last buffer. Weights may look like a zip too."""
        first, end = np.frombuffer(self._content, np.uint8).ctypes.data, 0
        for index, _ in enumerate(self._items(self._root, "Buffers")):
            if (stored := self._buffer(index)).size:
                end = max(end, stored.ctypes.data - first + stored.size)
        try:
            return files_in(self._content, end)
        except ValueError as cause:
            raise damaged(self._name, f"its packed files cannot be read ({cause})") from cause

    def _metadata(self, signature: str) -> Iterator[tuple[str, bytes]]:
        bytes_left = _MAX_METADATA
        for entry in self._items(self._root, "Metadata"):
            key, _, owner = self._decode_string(entry.Name()).partition(":")
            if not key.startswith(OUR_METADATA) or owner not in ("", signature):
                continue
            stream, stored = zlib.decompressobj(), self._buffer(entry.Buffer())
            self._spend_read_budget(stored.size)
            try:
                unpacked = stream.decompress(stored.tobytes(), bytes_left + 1)
            except zlib.error:
                unpacked = b""
            bytes_left -= len(unpacked)
            self._check(bytes_left >= 0, f"its metadata unpacks to over {_MAX_METADATA >> 20} MB")
            self._check(stream.eof, f"its metadata {key!r} cannot be unpacked")
            yield key, unpacked


_UNSUPPORTED: dict[Callable[[Any], object], tuple[str, str]] = {
    lambda x: x.ExternalBuffer(): ("is stored in another file", "with its weights inside"),
    lambda x: x.Quantization() and x.Quantization().DetailsType(): (
        "has blockwise or custom scales",
        "with a scale for each channel",
    ),
}


def _operator_names(metadata: dict[str, bytes], operators: list[Operator]) -> list[str]:
    """The operator names in our metadata. Empty if another tool has changed the operators."""
    try:
        names = json.loads(metadata.pop(OPERATOR_NAMES, b"[]"))
    except (RecursionError, ValueError):
        return []
    fits = isinstance(names, list) and len(names) == len(operators)
    return names if fits and all(isinstance(name, str) and name for name in names) else []
