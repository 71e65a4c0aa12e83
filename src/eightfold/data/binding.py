"""Binds one item of a source to a model's inputs, and checks it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data.array_files import LABEL_NAMES
from eightfold.data.batch import Batch
from eightfold.data.batch_axes import BatchAxes
from eightfold.data.spec import InputSpec, WholeCall, is_structure, to_numpy
from eightfold.errors import DataError, listing


def bind(item: Any, inputs: Sequence[InputSpec], axes: BatchAxes, first_sample: int) -> Batch:
    """One data item as a batch along `axes`, or as one whole call if its arrays do not fit them."""
    by_name, labels = split_item(item, [spec.name for spec in inputs], f"Sample {first_sample}")
    given = {spec.name: _input_as_array(by_name, spec.name, first_sample) for spec in inputs}
    if isinstance(by_name, WholeCall):
        axes = axes.whole()
    else:
        axes = axes.for_shapes(inputs, {name: array.shape for name, array in given.items()})
    feeds = {
        spec.name: spec.conform(given[spec.name], first_sample, axes.inputs.get(spec.name))
        for spec in inputs
    }
    lengths = set(axes.lengths({name: array.shape for name, array in feeds.items()}).values())
    if len(lengths) != 1 or any(feeds[name].ndim == 0 for name in axes.inputs):
        axes, lengths = BatchAxes(), {1}
    (size,) = lengths
    # An input that happens to be as long as the batch may have a row for each sample after all.
    if size > 1 and any(x.shape[:1] == (size,) for n, x in feeds.items() if n not in axes.inputs):
        axes = axes.whole()
    pixels = (s.name for s in inputs if s.dtype.kind == "f" and given[s.name].dtype == np.uint8)
    batch = _labelled(Batch(feeds, size, None, first_sample, axes, None, frozenset(pixels)), labels)
    return batch if axes.is_divisible else _as_whole_call(batch, inputs)


def _as_whole_call(batch: Batch, inputs: Sequence[InputSpec]) -> Batch:
    """The batch marked as one indivisible call. Raises unless it fits the model as it is."""
    for spec in inputs:
        shape = batch.feeds[spec.name].shape
        if not spec.fits(shape):
            raise DataError(
                f"Sample {batch.first_sample}, input {spec.name!r}: the model takes the shape "
                f"{spec.shape}, but the batch has {shape}. Yield batches of that size."
            )
    return replace(batch, feeds=WholeCall(batch.feeds), axes=batch.axes.whole())


def split_item(item: Any, names: list[str], where: str) -> tuple[Mapping[str, Any], Any]:
    """An item's inputs by name, and its labels."""
    if isinstance(item, Mapping):
        label = next((name for name in LABEL_NAMES[:2] if name in item and name not in names), None)
        unknown = [name for name in item if name not in names and name != label]
        missing = [name for name in names if name not in item]
        if unknown or missing:
            faults = {"has the unknown input": unknown, "lacks the input": missing}
            fault = " and ".join(f"{text} {listing(keys)}" for text, keys in faults.items() if keys)
            raise DataError(
                f"{where} {fault}. The model's inputs are {listing(names, 32)}. Give one array "
                "under each of those names, and any labels as 'labels'."
            )
        return item, item[label] if label else None
    parts = list(item) if is_structure(item) else [item]
    is_nested = isinstance(parts[0], Mapping) or (is_structure(parts[0]) and len(names) > 1)
    if is_nested and len(parts) <= 3:
        return split_item(parts[0], names, where)[0], parts[1] if len(parts) > 1 else None
    if len(parts) - len(names) not in (0, 1):
        raise DataError(
            f"{where} has {len(parts)} arrays, but the model's inputs are {listing(names, 32)}. "
            "Give a dict by name, or the inputs in order, with the labels last if there are any."
        )
    return dict(zip(names, parts, strict=False)), parts[-1] if len(parts) > len(names) else None


def _input_as_array(by_name: Mapping[str, Any], name: str, first_sample: int) -> Array:
    try:
        return to_numpy(by_name[name])
    except DataError as error:
        raise DataError(f"Sample {first_sample}, input {name!r}: {error}") from error.__cause__


def _labelled(batch: Batch, labels: Any) -> Batch:
    if isinstance(labels, Mapping) and len(labels) == 1:
        (labels,) = labels.values()
    if labels is None or isinstance(labels, Mapping) or is_structure(labels):
        return batch  # Labels for several output heads give no single accuracy.
    labels, size = to_numpy(labels), batch.size
    firsts = {array.shape[:1] for array in batch.feeds.values() if array.ndim}
    if not batch.axes.inputs and labels.shape[:1] in firsts:
        size = len(labels)  # Only the labels say how many samples this call holds.
    if size == 1 and labels.shape[:1] != (1,):
        labels = labels[None]
    if labels.shape[:1] != (size,):
        raise DataError(
            f"Sample {batch.first_sample}: a batch of {size} has labels of shape {labels.shape}."
        )
    return replace(batch, size=size, labels=labels)
