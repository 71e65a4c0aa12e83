"""Makes a quantized model a drop-in for its .tflite source: same inputs, outputs and metadata."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.metadata import turned_ends
from eightfold.backends.litert.model import LAYERS, Model
from eightfold.graph.editing import Names

TASK_METADATA = "TFLITE_METADATA"
"""The metadata entry that MediaPipe Tasks and the Task Library read (`metadata_schema.fbs`)."""
BAD_OFFSET = (struct.error, IndexError, OverflowError, TypeError, ValueError)
"""The exceptions that an out-of-range offset raises, since flatbuffers checks none itself."""

_STALE_AFTER_QUANTIZING = {
    # These entries refer to tensors or operators by index, and quantizing renumbers those.
    *("OfflineMemoryAllocation", "COMPRESSION_METADATA", "model_control_dependencies"),
    "debug_metadata",
    "buffer_location",  # This entry claims that the weights follow the flatbuffer.
    "reduced_precision_support",  # This entry permits float16 inference, which is unchecked.
}
# The oldest runtime that our files have run in, and the first with dynamic-range layers that have
# a scale for each channel.
_OLDEST_RUNTIME, _FOR_DYNAMIC_RANGE = (2, 14, 0), (2, 17, 0)
_VERSION_BYTES = 16
_PTQ_DYNAMIC_RANGE, _PTQ_FULL_INTEGER = 1002, 1003  # From `conversion_metadata.fbs`.
# The positions of fields in the tables of `metadata_schema.fbs`.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _STATS, _MAX, _MIN = 3, 2, 3, 5, 0, 1


def in_place_of(source: Model, model: Model, fixed_batch: bool) -> Model:
    """`model` with the source's envelope, and the source's input and output names and shapes."""
    pairs = [
        (ours[name], theirs[name], name in nhwc_names)
        for ours, theirs, nhwc_names in zip(
            (model.inputs, model.outputs),
            (source.inputs, source.outputs),
            turned_ends(model),
            strict=True,
        )
        for name in theirs
    ]
    names = Names(original.name for _, original, _ in pairs)
    for tensor in model.tensors():
        tensor.name = names.fresh(tensor.name)
    for tensor, original, is_nhwc in pairs:
        tensor.name = original.name
        if len(tensor.shape) == len(original.shape) and not (is_nhwc or fixed_batch):
            tensor.shape, tensor.first_shape = original.shape, original.first_shape
    return replace(model, signature=source.signature, envelope=source.envelope)


def with_true_metadata(models: Sequence[Model]) -> list[Model]:
    """The quantized signatures of one file, with their source's metadata brought up to date."""
    updates = {
        "min_runtime_version": _min_runtime_version,
        "CONVERSION_METADATA": _update_converter_metadata,
        TASK_METADATA: _quantize_metadata_stats,
    }
    entries = tuple(
        (name, updates[name](entry, models) if name in updates else entry)
        for name, entry in models[0].envelope.entries
        if name not in _STALE_AFTER_QUANTIZING
    )
    return [replace(x, envelope=replace(x.envelope, entries=entries)) for x in models]


def stats_in(entry: bytes | bytearray, graph: int) -> Iterator[tuple[int, int, Array]]:
    """Yield (0 for input or 1 for output, position, min or max array) from task metadata.

    The arrays are views of `entry`. Its other fields stay valid after quantization, since
    normalization comes before rounding, and thresholds after.
    """
    if entry[4:8] != b"M001":
        return
    graphs = _read_table_vector(_flatbuffer_root(entry), _SUBGRAPHS)
    for described in (x for at, x in enumerate(graphs) if at == graph):
        for side, field in enumerate((_INPUTS, _OUTPUTS)):
            for place, tensor in enumerate(_read_table_vector(described, field)):
                stats = _read_subtable(tensor, _STATS)
                for at in filter(None, (stats and _field_offset(stats, x) for x in (_MAX, _MIN))):
                    limits = np.frombuffer(entry, "<f4", stats.VectorLen(at), stats.Vector(at))
                    yield side, place, limits


def _quantize_metadata_stats(entry: bytes, models: Sequence[Model]) -> bytes:
    """Convert the min and max of integer inputs and outputs to codes, as TFLite's writers do."""
    edited = bytearray(entry)
    for model in models:
        io_tensors = [*model.inputs.values()], [*model.outputs.values()]
        for side, place, limits in stats_in(edited, model.envelope.graph_index):
            if place < len(io_tensors[side]) and (coding := io_tensors[side][place].quantization):
                span = np.iinfo(io_tensors[side][place].dtype)
                codes = np.rint(limits / coding.scale[0].astype(float)) + coding.zero_point[0]
                limits[:] = codes.clip(span.min, span.max)
    return bytes(edited)


def _min_runtime_version(entry: bytes, models: Sequence[Model]) -> bytes:
    needed = _FOR_DYNAMIC_RANGE if _PTQ_DYNAMIC_RANGE in _ptq_modes(models) else _OLDEST_RUNTIME
    with suppress(ValueError):
        if tuple(map(int, entry.partition(b"\0")[0].split(b"."))) >= needed:
            return entry
    return ".".join(map(str, needed)).encode().ljust(_VERSION_BYTES, b"\0")


def _ptq_modes(models: Sequence[Model]) -> list[int]:
    modes = set()
    for layer in (x for model in models for x in model.operators if x.kind in LAYERS):
        x, weights = map(layer.input, LAYERS[layer.kind][:2])
        if x and weights and weights.quantization:
            modes.add(_PTQ_FULL_INTEGER if x.quantization else _PTQ_DYNAMIC_RANGE)
    return sorted(modes)


def _update_converter_metadata(entry: bytes, models: Sequence[Model]) -> bytes:
    """Rewrite CONVERSION_METADATA with our quantization modes, keeping the converter's version."""
    import flatbuffers

    builder, int32 = flatbuffers.Builder(), flatbuffers.number_types.Int32Flags
    try:
        before = _read_subtable(_flatbuffer_root(entry), 0)
        at = before and _field_offset(before, 0)
        version = builder.CreateString(before.String(before.Pos + at) if at else b"")
        numbers = {x: before.GetSlot(4 + 2 * x, 0, int32) for x in (1, 2)} if before else {}
    except BAD_OFFSET:  # An unreadable record claims nothing false, so it is kept.
        return entry
    modes = builder.CreateNumpyVector(np.array(_ptq_modes(models), "<i4"))

    def table(offsets: list[int], numbers: dict[int, int]) -> Any:
        builder.StartObject(len(offsets) + len(numbers))
        for field, offset in enumerate(offsets):
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, number in numbers.items():
            builder.PrependInt32Slot(field, number, 0)
        return builder.EndObject()

    builder.Finish(table([table([version], numbers), table([modes], {})], {}))
    return bytes(builder.Output())


def _flatbuffer_root(entry: bytes | bytearray) -> Any:
    import flatbuffers

    return flatbuffers.table.Table(entry, struct.unpack_from("<I", entry)[0])


def _field_offset(table: Any, position: int) -> int:
    """The offset of a field in its flatbuffer table, or 0 if the field is absent."""
    return int(table.Offset(4 + 2 * position))


def _read_subtable(table: Any, position: int) -> Any:
    at = _field_offset(table, position)
    return type(table)(table.Bytes, table.Indirect(table.Pos + at)) if at else None


def _read_table_vector(table: Any, position: int) -> Iterator[Any]:
    if at := _field_offset(table, position):
        for index in range(table.VectorLen(at)):
            yield type(table)(table.Bytes, table.Indirect(table.Vector(at) + 4 * index))
