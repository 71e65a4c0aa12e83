"""A batch of samples, and how batches are cut, joined and filled along their batch axes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data.batch_axes import BatchAxes
from eightfold.errors import DataError

# Equal samples' outputs can differ by a quantization step, far less than this share of their norm.
_REPEAT_TOLERANCE = 0.05


@dataclass(frozen=True)
class Batch:
    """The input arrays of one model call, by name, holding `size` samples.

    Attributes:
        filled_to: The fixed batch size, if the samples were repeated to reach it. The repeats have
            no labels.
        from_uint8: The float inputs that were given as uint8.
    """

    feeds: dict[str, Array]
    size: int
    labels: Array | None = None
    first_sample: int = 0
    axes: BatchAxes = field(default_factory=BatchAxes)
    filled_to: int | None = None
    from_uint8: frozenset[str] = frozenset()

    def rows(self, start: int, stop: int) -> Batch:
        """The samples from `start` to `stop`. A call that cannot be divided comes whole."""
        if not self.axes.is_divisible:
            return self
        stop = min(stop, self.size)
        part = self.take(slice(start, stop), stop - start)
        return replace(part, first_sample=self.first_sample + start)

    def take(self, rows: slice | Array, count: int) -> Batch:
        """`count` samples of a divisible batch. Inputs without a batch axis stay as they are."""
        cut = {name: _at(self.feeds[name], axis, rows) for name, axis in self.axes.inputs.items()}
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, feeds=self.feeds | cut, size=count, labels=labels, filled_to=None)

    @property
    def real_feeds(self) -> dict[str, Array]:
        """The feeds, without the rows that only filled the batch."""
        return self.rows(0, self.size).feeds if self.filled_to else self.feeds

    def real_rows(self, outputs: Iterable[Array]) -> list[Array]:
        """A model's outputs for this batch, without the rows that only filled it."""
        outputs = list(outputs)
        if not self.filled_to:
            return outputs
        pairs = zip(outputs, self.output_axes(outputs), strict=True)
        return [x if axis is None else _at(x, axis, slice(self.size)) for x, axis in pairs]

    def output_axes(self, outputs: Sequence[Array]) -> list[int | None]:
        """The batch axis of each of the model's outputs for this batch, if it has one."""
        declared = self.axes.outputs
        choices = declared if len(declared) == len(outputs) else [(0,)] * len(outputs)
        return [self._output_batch_axis(x, axes) for x, axes in zip(outputs, choices, strict=True)]

    def _output_batch_axis(self, output: Array, choices: Sequence[int]) -> int | None:
        shape = getattr(output, "shape", ())
        lengths = {axis: shape[axis] for axis in choices if axis < len(shape)}
        if real := [axis for axis, length in lengths.items() if length == self.size]:
            return real[0]
        filled = [axis for axis, length in lengths.items() if length == self.filled_to]
        if filled == [0] and len(shape) > 1:
            return 0
        # A batch is filled by repeating samples, so an output repeats along its batch axis.
        repeating = (axis for axis in filled if _is_periodic_along_axis(output, axis, self.size))
        return next(repeating, 0 if filled[:1] == [0] and len(shape) > 1 else None)


def rebatched(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, regrouped where the model fixes their size."""
    waiting: list[Batch] = []
    for batch in batches:
        size = batch.axes.fixed_size if batch.axes.is_divisible else None
        if waiting and not (size and _can_join_batches(batch, waiting[0])):
            yield _join_and_fill_batch(waiting)
            waiting = []
        if not size:
            yield batch
            continue
        while batch.size:
            missing = size - sum(part.size for part in waiting)
            waiting.append(batch.rows(0, missing))
            batch = batch.rows(waiting[-1].size, batch.size)
            if waiting[-1].size == missing:
                yield _join_and_fill_batch(waiting)
                waiting = []
    if waiting:
        yield _join_and_fill_batch(waiting)


def regrouped(rows: Iterable[Batch], most: int) -> Iterator[Batch]:
    """Join single samples into batches of the model's fixed size, or else of up to `most`."""
    waiting: list[Batch] = []
    for row in rows:
        if waiting and not (
            len(waiting) < (row.axes.fixed_size or most) and _can_join_batches(row, waiting[0])
        ):
            yield _join_and_fill_batch(waiting)
            waiting = []
        if row.axes.is_divisible:
            waiting.append(row)
        else:
            yield row
    if waiting:
        yield _join_and_fill_batch(waiting)


def joined_outputs(results: Sequence[tuple[Batch, list[Array]]]) -> list[Array]:
    """The outputs of a batch that a fixed batch size made into several calls."""
    last, outputs = results[-1]
    parts = [batch.real_rows(outputs) for batch, outputs in results]
    if len(parts) == 1:
        return parts[0]
    pairs = zip(zip(*parts, strict=True), last.output_axes(outputs), strict=True)
    try:
        return [_concatenate_outputs(arrays, axis) for arrays, axis in pairs]
    except ValueError as cause:
        raise DataError(
            f"The model takes batches of {last.axes.fixed_size}, and its outputs for several "
            f"cannot be joined ({cause}). Predict one such batch at a time."
        ) from cause


def _concatenate_outputs(arrays: Sequence[Array], axis: int | None) -> Array:
    """Join several calls' outputs. Equal outputs without a batch axis are kept only once."""
    if axis is None and all(np.array_equal(arrays[0], array) for array in arrays):
        return arrays[0]
    return np.concatenate([np.atleast_1d(array) for array in arrays], axis or 0)


def _at(array: Array, axis: int, rows: slice | Array) -> Array:
    return np.ascontiguousarray(array[(*[slice(None)] * axis, rows)])


def _is_periodic_along_axis(output: Array, axis: int, period: int) -> bool:
    rows = np.moveaxis(output, axis, 0)
    later, earlier = rows[period:], rows[:-period]
    if output.dtype.kind not in "fiu":
        return np.array_equal(later, earlier)
    later, earlier = (np.where(np.isfinite(x), x, 0).astype(float) for x in (later, earlier))
    return bool(np.linalg.norm(later - earlier) <= _REPEAT_TOLERANCE * np.linalg.norm(earlier))


def _can_join_batches(first: Batch, second: Batch) -> bool:
    """Whether two batches can be joined: same sample shapes, and equal unbatched inputs."""
    axes = first.axes.inputs
    return first.axes == second.axes and all(
        _sample_shape(array, axes[name]) == _sample_shape(second.feeds[name], axes[name])
        if name in axes
        else np.array_equal(array, second.feeds[name])
        for name, array in first.feeds.items()
    )


def _sample_shape(array: Array, axis: int) -> tuple[int, ...]:
    return (*array.shape[:axis], *array.shape[axis + 1 :])


def _join_and_fill_batch(parts: list[Batch]) -> Batch:
    """The parts as one batch, its samples repeated until it has the model's fixed size."""
    first, count = parts[0], sum(part.size for part in parts)
    rows = np.arange(first.axes.fixed_size or count) % count
    feeds = {
        name: np.concatenate([part.feeds[name] for part in parts], axis).take(rows, axis)
        for name, axis in first.axes.inputs.items()
    }
    labels = [part.labels for part in parts if part.labels is not None]
    return replace(
        first,
        feeds=first.feeds | feeds,
        size=count,
        labels=np.concatenate(labels) if len(labels) == len(parts) else None,
        filled_to=len(rows) if count < len(rows) else None,
    )
