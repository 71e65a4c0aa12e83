"""Binds a source's items to a model's inputs, checks them, and holds some out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data.array_files import LABEL_NAMES
from eightfold.data.sources import Source
from eightfold.data.spec import InputSpec, is_structure, to_numpy
from eightfold.errors import DataError, listing
from eightfold.progress import track

# Its multiples spread evenly and never repeat, so sorted and alternating classes are parted fairly.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Batch:
    """Arrays by input name. Rows beyond `size` only fill a fixed batch size, and have no labels."""

    feeds: dict[str, Array]
    size: int
    labels: Array | None = None
    first_sample: int = 0

    def rows(self, start: int, stop: int) -> Batch:
        stop = min(stop, self.size)
        feeds = {name: x[start:stop] if x.ndim else x for name, x in self.feeds.items()}
        labels = None if self.labels is None else self.labels[start:stop]
        return Batch(feeds, stop - start, labels, self.first_sample + start)

    def real_rows(self, outputs: Iterable[Array]) -> list[Array]:
        """A model's outputs for this batch, without the rows that only filled it."""
        filled = next((len(x) for x in self.feeds.values() if x.ndim), self.size)
        return [x[: self.size] if getattr(x, "shape", ())[:1] == (filled,) else x for x in outputs]


class Dataset:
    """Checked batches for a model with `inputs`. It can be iterated any number of times."""

    def __init__(self, data: Any, inputs: Sequence[InputSpec]) -> None:
        self.source: Source = data.source if isinstance(data, Dataset) else Source.of(data)
        self.inputs = tuple(inputs)
        sizes = {spec.batch_size for spec in inputs} - {None}
        self.fixed_batch_size = sizes.pop() if len(sizes) == 1 else None

    def __iter__(self) -> Iterator[Batch]:
        size = self.fixed_batch_size
        return _rebatched(self._batches(), size) if size else self._batches()

    def tracked(self, description: str) -> Iterator[Batch]:
        """The batches, behind a progress bar."""
        return track(self, description, None if self.fixed_batch_size else self.source.length)

    def rows_of(self, batch: Batch) -> Iterator[Batch]:
        """The batch one row at a time, or whole if the model does not allow that."""
        lengths = {len(array) for array in batch.feeds.values() if array.ndim}
        if len(lengths) != 1 or any(spec.batch_size for spec in self.inputs):
            yield batch
        else:
            yield from (batch.rows(row, row + 1) for row in range(batch.size))

    def _batches(self) -> Iterator[Batch]:
        count = 0
        for item, file in self.source.read_with_files(self.inputs):
            try:
                batch = bind(item, self.inputs, count)
            except DataError as error:
                if file is None:
                    raise
                raise DataError(f"{file}: {error}") from None
            count += batch.size
            if batch.size:
                yield batch
        if not count:
            raise DataError(
                "The data holds no samples. Pass about 100 real inputs. A generator is used up "
                "by one call, and a function must return a fresh one each time."
            )


def bind(item: Any, inputs: Sequence[InputSpec], first_sample: int = 0) -> Batch:
    """One item of a source as a batch."""
    by_name, labels = _split(item, [spec.name for spec in inputs], f"Sample {first_sample}")
    feeds = {spec.name: spec.conform(by_name[spec.name], first_sample) for spec in inputs}
    size = next((len(array) for array in feeds.values() if array.ndim), 1)
    if not _share_first_axis(feeds) or len({spec.batch_size for spec in inputs} - {None}) > 1:
        _check_first_axes(feeds, inputs, first_sample)
    if isinstance(labels, Mapping) and len(labels) == 1:
        (labels,) = labels.values()
    if labels is None or isinstance(labels, Mapping) or is_structure(labels):
        return Batch(feeds, size, None, first_sample)  # Several heads have no one accuracy.
    labels = to_numpy(labels)
    if size == 1 and labels.shape[:1] != (1,):
        labels = labels[None]
    if labels.shape[:1] != (size,):
        raise DataError(
            f"Sample {first_sample}: a batch of {size} has labels of shape {labels.shape}."
        )
    return Batch(feeds, size, labels, first_sample)


def _share_first_axis(feeds: Mapping[str, Array]) -> bool:
    return len({len(array) for array in feeds.values() if array.ndim}) < 2


def _check_first_axes(feeds: Mapping[str, Array], inputs: Sequence[InputSpec], sample: int) -> None:
    """Inputs that share no batch axis, as with a recurrent state, cannot be cut to fit."""
    for spec in inputs:
        if spec.batch_size and len(feeds[spec.name]) != spec.batch_size:
            raise DataError(
                f"Sample {sample}, input {spec.name!r}: the model takes the shape {spec.shape}, "
                f"but the batch has {feeds[spec.name].shape}. Yield batches of that size."
            )


def _split(item: Any, names: list[str], where: str) -> tuple[Mapping[str, Any], Any]:
    """An item's inputs by name, and its labels."""
    if isinstance(item, Mapping):
        label = next((name for name in LABEL_NAMES[:2] if name in item and name not in names), None)
        unknown = [name for name in item if name not in names and name != label]
        missing = [name for name in names if name not in item]
        if unknown or missing:
            faults = {"has the unknown input": unknown, "lacks the input": missing}
            fault = " and ".join(f"{text} {listing(keys)}" for text, keys in faults.items() if keys)
            raise DataError(f"{where} {fault}. The model's inputs are {listing(names, 32)}.")
        return item, item[label] if label else None
    parts = list(item) if is_structure(item) else [item]
    is_nested = isinstance(parts[0], Mapping) or (is_structure(parts[0]) and len(names) > 1)
    if is_nested and len(parts) <= 3:
        return _split(parts[0], names, where)[0], parts[1] if len(parts) > 1 else None
    if len(parts) - len(names) not in (0, 1):
        raise DataError(
            f"{where} has {len(parts)} arrays, but the model's inputs are {listing(names, 32)}. "
            "Give a dict by name, or the inputs in order, with the labels last if there are any."
        )
    return dict(zip(names, parts, strict=False)), parts[-1] if len(parts) > len(names) else None


def _rebatched(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    waiting: list[Batch] = []
    for batch in batches:
        is_divisible = _share_first_axis(batch.feeds)
        if waiting and not (is_divisible and _can_join(batch, waiting[0])):
            yield _joined(waiting, size)
            waiting = []
        if not is_divisible:
            yield batch
            continue
        while batch.size:
            room = size - sum(part.size for part in waiting)
            waiting.append(batch.rows(0, room))
            batch = batch.rows(waiting[-1].size, batch.size)
            if waiting[-1].size == room:
                yield _joined(waiting, size)
                waiting = []
    if waiting:
        yield _joined(waiting, size)


def _can_join(first: Batch, second: Batch) -> bool:
    pairs = zip(first.feeds.values(), second.feeds.values(), strict=True)
    return all(a.shape[1:] == b.shape[1:] if a.ndim else a == b for a, b in pairs)


def _joined(parts: list[Batch], size: int) -> Batch:
    """The parts as one batch, its samples repeated until there are `size`."""
    feeds = {
        name: np.resize(np.concatenate([p.feeds[name] for p in parts]), (size, *first.shape[1:]))
        if first.ndim
        else first
        for name, first in parts[0].feeds.items()
    }
    labels = [part.labels for part in parts if part.labels is not None]
    joined = np.concatenate(labels) if len(labels) == len(parts) else None
    return Batch(feeds, sum(part.size for part in parts), joined, parts[0].first_sample)


def part_of(source: Source, share: float, held_out: bool = False) -> Source:
    """An evenly spread `share` of the samples, or with `held_out`, all the others."""

    def read(inputs: Sequence[InputSpec] | None) -> Iterator[Any]:
        if inputs is None:  # Only the shapes are wanted.
            yield from source.read(None)
            return
        for batch in Dataset(source, inputs):
            numbers = batch.first_sample + np.arange(batch.size)
            rows = np.flatnonzero((numbers * _GOLDEN_RATIO % 1 < share) != held_out)
            if len(rows):
                feeds = {name: x[rows] if x.ndim else x for name, x in batch.feeds.items()}
                yield feeds if batch.labels is None else (feeds, batch.labels[rows])

    return source if share == 1 and not held_out else Source(read)
