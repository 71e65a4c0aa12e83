"""Cuts arrays of samples into batches, along their batch axes and to fit in memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from eightfold.data.array_files import LazyArray
from eightfold.data.batch_axes import BatchAxes, Shapes
from eightfold.data.spec import Inputs, InputSpec, WholeCall, is_structure, to_numpy
from eightfold.errors import DataError, listing

# A batch's inputs hold about this many numbers: one 224 x 224 photo, or a few sentences.
_BATCH_ELEMENTS = 200_000
_LARGEST_BATCH = 64
_ELEMENTS_PER_TOKEN = 256
# Such batches of ResNet or BERT-base stay under both limits. A model that expands its input more,
# such as an image decoder, gets smaller ones.
_LARGEST_ACTIVATION_BYTES = 32 << 20
_ALL_ACTIVATION_BYTES = 512 << 20


class UnevenArraysError(DataError):
    """Arrays hold different numbers of samples. A caller that read a file adds the file's name."""


def read_table(table: Any, labels: Any, inputs: Inputs) -> Iterator[Any]:
    """The batches of an array or a dict of arrays, each with its labels if there are any."""
    columns, labels, specs = _columns(table, inputs), _label_column(labels), inputs or ()
    shapes = {name: tuple(column.shape) for name, column in columns.items()}
    axes = BatchAxes.of(specs).for_shapes(specs, shapes)
    known = [(s, shapes[s.name], axes.inputs.get(s.name)) for s in specs if shapes.get(s.name)]
    is_stacked = any(spec.has_extra_axis(shape, axis) for spec, shape, axis in known)
    # The axis along which each array is cut. The others go whole into every batch.
    cuts = {name: 0 for name, shape in shapes.items() if shape}
    for spec, shape, axis in known:
        if axis is None and spec.fits(shape) and ((spec.size(0) or 1) > 1 or not is_stacked):
            del cuts[spec.name]
        elif axis and len(shape) == len(spec.shape or ()):
            cuts[spec.name] = axis

    def item(rows: Any) -> Any:
        part = {name: _cut(column, cuts.get(name), rows) for name, column in columns.items()}
        feeds = part if isinstance(table, Mapping) else part.popitem()[1]
        return feeds if labels is None else (feeds, to_numpy(labels[rows]))

    lengths = {name or "inputs": shapes[name][axis] for name, axis in cuts.items()}
    is_uneven = len(set(lengths.values())) > 1
    batched = [(spec, shape, axis) for spec, shape, axis in known if spec.name in cuts]
    is_sample = bool(batched) and all(s.lacks_batch_axis(shape, a) for s, shape, a in batched)
    is_call = bool(known) and all(spec.fits(shape) for spec, shape, _ in known)
    if not cuts or is_sample or (is_call and not _can_split_into_batches(axes, is_uneven)):
        yield item(...)
        return
    if labels is not None:
        lengths["labels"] = labels.shape[0] if labels.shape else 0
    if len(set(lengths.values())) > 1:
        raise UnevenArraysError(f"The arrays hold different numbers of samples: {lengths}.")
    count = max(lengths.values())
    if is_stacked:
        yield from map(item, range(count))
        return
    step = _choose_batch_size(columns, cuts, count, specs)
    yield from (item(slice(start, start + step)) for start in range(0, count, step))


def read_call(table: Any, labels: Any, inputs: Inputs) -> Iterator[Any]:
    """An array or a dict of arrays as one whole call, with its labels if there are any."""
    arrays = {name: to_numpy(column[...]) for name, column in _columns(table, inputs).items()}
    feeds = WholeCall(arrays) if inputs else arrays.get("", arrays)
    yield feeds if labels is None else (feeds, to_numpy(labels[...]))


def require_one_input(inputs: Inputs, what: str) -> None:
    if inputs and len(inputs) > 1:
        raise DataError(
            f"{what} is ambiguous for a model with several inputs. Pass a dict of arrays, or an "
            f".npz file, with the keys {listing((spec.name for spec in inputs), 32)}."
        )


def _columns(table: Any, inputs: Inputs) -> dict[str, Any]:
    if isinstance(table, Mapping):
        return {name: _as_sliceable_array(column) for name, column in table.items()}
    require_one_input(inputs, "An array without a name")
    return {inputs[0].name if inputs else "": _as_sliceable_array(table)}


def _can_split_into_batches(axes: BatchAxes, is_uneven: bool) -> bool:
    """Whether arrays can be split into batches. Uneven lengths refute a guessed batch axis."""
    return axes.is_divisible and (axes.is_named or not is_uneven)


def _cut(column: Any, axis: int | None, rows: Any) -> Any:
    if axis is None or rows is ...:
        return to_numpy(column[...])
    return to_numpy(column[(*[slice(None)] * axis, rows) if axis else rows])


def _as_sliceable_array(column: Any) -> Any:
    return column if isinstance(column, LazyArray) else to_numpy(column)


def _label_column(labels: Any) -> Any:
    """The labels as one sliceable array, or `None` if they are for several output heads."""
    if isinstance(labels, Mapping):
        return _label_column(*labels.values()) if len(labels) == 1 else None
    if labels is None or (isinstance(labels, tuple) and is_structure(labels)):
        return None
    return _as_sliceable_array(labels)


def _choose_batch_size(
    columns: Mapping[str, Any], cuts: Mapping[str, int], count: int, specs: Sequence[InputSpec]
) -> int:
    sample: Shapes = {
        name: tuple(1 if axis == cuts.get(name) else size for axis, size in enumerate(column.shape))
        for name, column in columns.items()
    }
    cost = sum(
        math.prod(shape) * (_ELEMENTS_PER_TOKEN if columns[name].dtype.kind == "i" else 1)
        for name, shape in sample.items()
    )
    size = min(_LARGEST_BATCH, _BATCH_ELEMENTS // max(cost, 1))
    if min(size, count) > 1 and specs and specs[0].footprint:
        needs = specs[0].footprint(sample)
        limits = (_LARGEST_ACTIVATION_BYTES, needs.largest), (_ALL_ACTIVATION_BYTES, needs.total)
        size = min(size, *(limit // max(need, 1) for limit, need in limits))
    return max(size, 1)
