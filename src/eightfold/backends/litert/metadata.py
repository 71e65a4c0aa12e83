"""Eightfold's metadata in a .tflite file: the Q/DQ graph, and which inputs and outputs are NHWC.

Lowering splits, merges and rewrites layers, so the operators alone cannot be paired with the
user's model again. The graph carries the plan, and points to the file's own weights.
"""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import Model
from eightfold.errors import ModelError, check_version
from eightfold.graph.input_uses import dims_of
from eightfold.graph.storage import read_onnx, to_proto

_log = logging.getLogger(__name__)

CHANNELS_LAST = "eightfold.channels_last"
"""JSON that lists the `inputs` and the `outputs` whose second axis was moved to the end."""
GRAPH, INDEX = "eightfold.graph", "eightfold.index"
"""Metadata keys: a weightless ONNX model, and JSON that locates its weights in the .tflite file."""
FORMAT_VERSION = 1

_MIN_SHARED_ELEMENTS = 16
_MAX_USES_PER_WEIGHT = 8  # Mean uses per weight, capped so that a small file cannot exhaust memory.
_KERNEL_ORDERS = ((0, 2, 3, 1), (1, 2, 3, 0))
_MATRIX_ORDERS: dict[tuple[int, int], tuple[tuple[int, ...], ...]] = {
    (2, 2): ((1, 0),),
    (2, 4): ((3, 1, 2, 0),),  # A dense layer, as the 1 x 1 convolution of a microcontroller.
}
_UNREADABLE = (AttributeError, DecodeError, LookupError, RecursionError, TypeError, ValueError)


def turned_ends(model: Model) -> tuple[list[str], list[str]]:
    nhwc = json.loads(model.metadata.get(CHANNELS_LAST, b"{}"))
    return nhwc.get("inputs", []), nhwc.get("outputs", [])


def describing(model: Model, qdq: ir.Model) -> dict[str, bytes]:
    """Encode `qdq` as metadata entries that share the file's weights. `graph_in` decodes them."""
    held, alike = _stored_arrays_by_name(model), defaultdict(list)
    for name, array in held.items():
        alike[_order_invariant_hash(array)].append(name)
    transposed_convs = (node for node in qdq.graph if node.op_type == "ConvTranspose")
    strides = {(1, 1, *node.attributes.get_ints("strides", ()))[-2:] for node in transposed_convs}
    emptied, places = qdq.clone(), {}
    for name, value in emptied.graph.initializers.items():
        assert value.const_value is not None
        array = value.const_value.numpy()
        array = array.astype(np.int8) if array.dtype.name == "int4" else array
        if array.size < _MIN_SHARED_ELEMENTS:
            continue
        for holder in alike[_order_invariant_hash(array)]:
            if layout := _layout_of(array, held[holder], sorted(strides)):
                places[name] = [holder, array.shape, *layout]
                value.const_value = ir.tensor(np.zeros(0, value.const_value.dtype.numpy()))
                break
    index = {"version": FORMAT_VERSION, "operators": _operator_kinds(model), "initializers": places}
    graph = to_proto(emptied).SerializeToString(deterministic=True)
    return {GRAPH: graph, INDEX: json.dumps(index, separators=(",", ":")).encode()}


def graph_in(model: Model) -> ir.Model | None:
    """The Q/DQ graph that the file was lowered from, if Eightfold wrote it and it still fits."""
    if GRAPH not in model.metadata:
        return None
    try:
        index, held = json.loads(model.metadata[INDEX]), _stored_arrays_by_name(model)
        version = index["version"]
    except _UNREADABLE:
        _warn_of_stale_metadata()
        return None
    check_version(version, FORMAT_VERSION, "The file's metadata", ModelError)
    try:
        proto, places = onnx.load_from_string(model.metadata[GRAPH]), index["initializers"]
        wanted = sum(held[holder].size for holder, *_ in places.values())
        fits_memory = wanted <= _MAX_USES_PER_WEIGHT * sum(array.size for array in held.values())
        if fits_memory and index["operators"] == _operator_kinds(model):
            for each in (x for x in proto.graph.initializer if x.name in places):
                holder, *layout = places[each.name]
                array = _restored(held[holder], *layout).astype(ir.DataType(each.data_type).numpy())
                each.CopyFrom(onnx.numpy_helper.from_array(array, each.name))
            qdq = read_onnx(proto)
            if _has_same_io(model, qdq.graph):
                return qdq
    except _UNREADABLE:
        pass
    _warn_of_stale_metadata()
    return None


def _warn_of_stale_metadata() -> None:
    _log.warning("Another tool has rewritten this file, so its plan no longer describes it.")


def _has_same_io(model: Model, graph: ir.Graph) -> bool:
    """Whether the input and output names match, and the input shapes too, allowing for NHWC."""
    inputs, outputs = turned_ends(model)
    for names, named, values in (
        (inputs, model.inputs, graph.inputs),
        (outputs, model.outputs, graph.outputs),
    ):
        if [*named] != [x.name for x in values] or any(len(named[x].shape) < 3 for x in names):
            return False
    for (name, tensor), value in zip(model.inputs.items(), graph.inputs, strict=True):
        sizes = [x if isinstance(x, int) else None for x in dims_of(value) or ()]
        sizes = [sizes[0], *sizes[2:], sizes[1]] if name in inputs else sizes
        if tuple(sizes[1:]) != tensor.shape[1:]:
            return False
    return True


def _operator_kinds(model: Model) -> list[str]:
    return [each.kind for each in model.operators]


def _stored_arrays_by_name(model: Model) -> dict[str, Array]:
    stored = [x for part in model.with_subgraphs() for x in part.tensors() if x.data is not None]
    scales = {f"{x.name}:scale": x.quantization.scale for x in stored if x.quantization}
    return {x.name: x.data for x in stored if x.data is not None} | scales


def _order_invariant_hash(array: Array) -> tuple[Any, ...]:
    """A hash of the array that ignores the order of its elements and any zero padding."""
    bits = array.ravel("K").view(np.uint8)
    return array.dtype, np.count_nonzero(bits), int(bits.sum(dtype=np.uint64))


def _layout_of(array: Array, stored: Array, strides: Sequence[Any]) -> tuple[Any, Any] | None:
    for layout in _layouts(array, stored, strides):
        if np.array_equal(_restored(stored, array.shape, *layout), array):
            return layout
    return None


def _layouts(array: Array, stored: Array, strides: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    is_kernel = array.ndim in (3, 4) and stored.ndim == 4
    if array.size == stored.size:
        orders = _KERNEL_ORDERS if is_kernel else _MATRIX_ORDERS.get((array.ndim, stored.ndim), ())
        yield from ((order, None) for order in (*orders, None))
    if not is_kernel or array.shape[0] != stored.shape[3]:
        return
    for each in strides:
        covers = np.multiply(each, stored.shape[1:3]) >= (1, *array.shape[2:])[-2:]
        if len(stored) == array.shape[1] * math.prod(each) and covers.all():
            yield _KERNEL_ORDERS[1], each


def _restored(stored: Array, shape: Sequence[int], order: Any, strides: Any) -> Array:
    """A stored weight in ONNX's layout. With `strides`, it was stored as a sub-pixel kernel."""
    if strides:
        (rows, columns), (height, width) = strides, (1, *shape[2:])[-2:]
        phases = stored.reshape(rows, columns, -1, *stored.shape[1:]).transpose(2, 3, 0, 4, 1, 5)
        whole = (len(phases), stored.shape[1] * rows, stored.shape[2] * columns, -1)
        stored = phases[:, ::-1, :, ::-1].reshape(whole)[:, :height, :width]
    return (stored.transpose(np.argsort(order)) if order else stored).reshape(shape)
