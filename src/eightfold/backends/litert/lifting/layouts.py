"""Tracks the axis order of each .tflite tensor's ONNX value, so that Transposes are lazy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.backends.litert.lifting.sizes import Dims, fixed

Order = tuple[int | None, ...]
"""For each axis of an ONNX value, the .tflite axis it holds, or `None` for an extra one of size 1.

A tensor's axes of length 1 may be left out. A channels-last image is held as (0, 3, 1, 2).
"""

Step = tuple[str, list[int] | None, dict[str, Any]]
"""An ONNX operator, its constant second input, and its attributes."""


@dataclass(frozen=True)
class View:
    value: ir.Value
    order: Order


def plain(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int) -> Order:
    return (0, rank - 1, *range(1, rank - 1))


def held(dims: Dims, order: Order) -> Dims:
    """The ONNX shape of a .tflite tensor of shape `dims` whose axes are in `order`."""
    return tuple(1 if axis is None else dims[axis] for axis in order)


def renumbered(order: Order, axes: Sequence[int | None]) -> Order:
    """The axis order of a derived tensor, whose axes are the `axes` of a tensor in `order`."""
    return tuple(axes.index(x) if x is not None and x in axes else None for x in order)


def completed(order: Order, rank: int, needed: Iterable[int]) -> Order:
    """`order`, with all the missing axes inserted if it lacks any of the `needed` ones."""
    if set(needed) <= set(order):
        return order
    if rank == 4 and len(order) > 2 and order[1] == 3:
        return channels_first(rank)
    axes = [axis for axis in order if axis is not None]
    for axis in sorted(set(range(rank)) - set(axes)):
        axes.insert(axes.index(axis - 1) + 1 if axis else 0, axis)
    return tuple(axes)


def steps(dims: Dims, picks: Order) -> Iterator[Step]:
    """The ONNX ops that rearrange shape `dims` to the axes `picks`, where `None` adds an axis."""
    kept, target = [axis for axis in picks if axis is not None], held(dims, picks)
    if any(size != 1 for axis, size in enumerate(dims) if axis not in kept):
        raise ValueError("the shapes of its tensors do not fit together")
    long = [axis for axis in kept if dims[axis] != 1]
    stays = long == sorted(long)
    if stays and target == dims:
        return
    if stays and len(picks) == 2 < len(dims) and picks[0] == 0:
        yield "Flatten", None, {}
        return
    # A one-channel image gets a Transpose, not a Reshape, since our passes match Transposes.
    is_vector = stays and len(set(long) - {0}) <= 1
    is_mixed = len(kept) < min(len(dims), len(picks)) or (is_vector and kept != sorted(kept))
    if stays and is_mixed and sum(not isinstance(size, int) for size in target) <= 1:
        yield "Reshape", [size if isinstance(size, int) else -1 for size in target], {}
        return
    if dropped := [axis for axis in range(len(dims)) if axis not in kept]:
        yield "Squeeze", dropped, {}
    if kept != sorted(kept):
        yield "Transpose", None, {"perm": np.argsort(np.argsort(kept)).tolist()}
    if None in picks:
        yield "Unsqueeze", [at for at, axis in enumerate(picks) if axis is None], {}


Group = tuple[list[int], list[int]]
"""A reshape's input axes, and the output axes that hold the same elements."""


def groups_of(before: Dims, after: Dims) -> list[Group]:
    """Split a reshape into the smallest groups of axes that are known to be independent."""
    old, new = list(range(len(before))), list(range(len(after)))
    ends: dict[int, list[Group]] = {0: [], -1: []}
    for end, found in ends.items():
        while old and new:
            a, b = before[old[end]], after[new[end]]
            if a == b:
                found.append(([old.pop(end)], [new.pop(end)]))
            elif 1 in (a, b):
                (old if a == 1 else new).pop(end)
            else:
                break
    old, new = [i for i in old if before[i] != 1], [i for i in new if after[i] != 1]
    sizes = fixed([before[i] for i in old]), fixed([after[i] for i in new])
    middle: list[Group] = [(old, new)] if old or new else []
    if sizes[0] and sizes[1]:
        counts = [np.cumprod(part or ()).tolist() for part in sizes]
        shared = [count for count in counts[0][:-1] if count in counts[1][:-1]]
        parts = (
            [part.tolist() for part in np.split(np.array(axes), [at.index(n) + 1 for n in shared])]
            for axes, at in zip((old, new), counts, strict=True)
        )
        middle = list(zip(*parts, strict=True))
    return [*ends[0], *middle, *reversed(ends[-1])]


def regrouped(order: Order, groups: Sequence[Group]) -> Order | None:
    """The axis order after reshaping a value in `order`, or `None` if it needs a Transpose."""
    grouped = {axis for old, _ in groups for axis in old}
    long, after = [axis for axis in order if axis in grouped], dict[int | None, list[int]]()
    for old, new in groups:
        if len(old) == len(new) == 1 and old[0] not in order:
            continue
        at = long.index(old[0]) if old and old[0] in long else len(long)
        if not old or long[at : at + len(old)] != old:
            return None
        after[old[0]] = new
    return tuple(axis for first in long for axis in after.get(first, ()))
