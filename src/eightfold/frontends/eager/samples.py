"""Cuts and grows a module's data into the small batches that are traced and checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import InputSpec
from eightfold.errors import DataError, listing

Feeds = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

_SAMPLES = 4


class Batching(Enum):
    """The batches that a module takes."""

    ANY = auto()
    ANY_WITH_STATES = auto()
    """Any size, which later inputs have on their second axis, as an LSTM's states do."""
    ONE = auto()
    AS_GIVEN = auto()

    def axes(self, feeds: Feeds) -> dict[str, int]:
        """The batch axis of each input that has one, unlike a causal mask."""
        first = next((name for name, x in feeds.items() if x.ndim), None)
        if first is None or self is Batching.AS_GIVEN:
            return {}
        size = len(feeds[first])
        axes = {name: 0 for name, x in feeds.items() if x.shape[:1] == (size,)}
        if self is Batching.ANY_WITH_STATES:
            later = (name for name, x in feeds.items() if name != first and x.ndim == 3)
            axes |= {name: 1 for name in later if feeds[name].shape[1] == size}
        return axes

    def rows(self, feeds: Feeds, count: int) -> Feeds:
        """A copy of the feeds, with `count` samples if the module takes any number."""
        axes, rows = self.axes(feeds), range(1 if self is Batching.ONE else count)
        return {
            name: x.take(rows, axes[name], mode="wrap") if name in axes else x.copy()
            for name, x in feeds.items()
        }


def inputs_and_samples(
    calls: Iterable[Feeds], batching: Batching
) -> tuple[tuple[InputSpec, ...], tuple[Feeds, ...], tuple[Shapes, ...]]:
    """The inputs that take all these calls, two small samples, and every set of shapes."""
    seen: dict[tuple[Any, ...], Shapes] = {}
    kept: list[Feeds] = []
    for feeds in calls:
        rows = batching.rows(feeds, 2)
        shapes = {name: x.shape for name, x in rows.items()}
        if (key := tuple(sorted(shapes.items()))) not in seen:
            # Keep a later sample too if it has fewer short axes, which suits tracing.
            if len(seen) < _SAMPLES or _shortness(rows) < min(map(_shortness, kept)):
                kept.append(rows)
            seen[key] = shapes
    if not seen:
        raise DataError("The data holds no samples. Pass about 100 real inputs.")
    if len({tuple((name, len(shape)) for name, shape in each) for each in seen}) > 1:
        raise DataError(f"The batches differ in their inputs' ranks: {listing(seen, 2)}.")
    kept.sort(key=_shortness)
    every, inputs = tuple(seen.values()), []
    batched = {} if batching is Batching.ONE else batching.axes(feeds)
    for name, x in kept[0].items():
        sizes = zip(*(each[name] for each in every), strict=True)
        shape = [n[0] if len(set(n)) == 1 else None for n in sizes]
        if name in batched:
            shape[batched[name]] = None
        inputs.append(InputSpec(name, x.dtype, tuple(shape)))
    return tuple(inputs), (_traceable(kept, every), batching.rows(kept[-1], 3)), every


def _shortness(feeds: Feeds) -> int:
    """Counts the axes of size 1, and twice those of size 0. Exporters make both static."""
    return sum(x.shape.count(1) + 2 * x.shape.count(0) for x in feeds.values())


def _traceable(samples: Sequence[Feeds], seen: Sequence[Shapes]) -> Feeds:
    """The first sample, grown until every axis that varies in the data has a size of 2 or more.

    A decoder's calls have either one new token or an empty cache. Adding the sizes of several calls
    keeps the relations between them, such as a mask that is as long as both together.
    """
    shapes = {name: list(x.shape) for name, x in samples[0].items()}
    axes = [(name, at) for name, shape in shapes.items() for at in range(len(shape))]
    varying = [(name, at) for name, at in axes if len({each[name][at] for each in seen}) > 1]
    if all(shapes[name][at] > 1 for name, at in varying):
        return samples[0]
    for other in (*seen, *seen):
        if any(shapes[name][at] < 2 and other[name][at] for name, at in varying):
            for name, at in varying:
                shapes[name][at] += other[name][at]
    largest = {name: max((each[name] for each in samples), key=np.size) for name in shapes}
    return {name: resized(x, shapes[name]) for name, x in largest.items()}


def resized(array: Array, shape: Sequence[int]) -> Array:
    """Crop or extend an array to `shape`, with random repeats: tiling would preserve means."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
        more = np.random.default_rng(0).integers(old, size=max(new - old, 0))
        array = array.take(np.r_[: min(old, new), more], axis)
    return array


def made_up(feeds: Mapping[str, Array]) -> Feeds:
    """Synthetic arrays like `feeds`: positive, and valid as an index, a mask or a length."""
    return {name: _made_up(x) for name, x in feeds.items()}


def _made_up(array: Array) -> Array:
    if array.dtype.kind == "f":
        return np.random.default_rng(0).uniform(0.1, 0.9, array.shape).astype(array.dtype)
    # Fill a boolean mask with its first value, which means "unmasked" in either convention.
    deciding = array.flat[:1] if array.dtype.kind == "b" else array
    return np.full_like(array, deciding.any())
