"""Expands a sparse tensor of a .tflite file, which lists its values axis by axis, as in CSR."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eightfold.arithmetic import Array

_DENSE = 0  # The schema's `DimensionType` of an axis that is stored whole.


def densified(values: Array, sparsity: Any, shape: Sequence[int]) -> Array:
    """The dense tensor. Raises `LookupError`, `TypeError` or `ValueError` if the lists do not fit.

    `sparsity` is the schema's `SparsityParametersT`. After the tensor's own axes, its
    `traversalOrder` numbers an axis for the inside of each block.
    """
    order, blocked = list(sparsity.traversalOrder), list(_or_empty(sparsity.blockMap))
    if sorted(order) != [*range(len(shape) + len({*blocked}))] or len(blocked) > len(shape):
        raise ValueError("its axes are not each listed once")
    _check_counts(sparsity.dimMetadata, values.size, math.prod(shape))
    places, count = dict[int, Array](), 1  # The index along each axis so far, of every entry.
    for axis, level in zip(order, sparsity.dimMetadata, strict=True):
        if level.format == _DENSE:
            children = np.full(count, level.denseSize)
            indices = np.tile(np.arange(level.denseSize), count)
        else:
            children = np.diff(np.asarray(level.arraySegments.values, np.int64))
            indices = np.asarray(_or_empty(level.arrayIndices.values), np.int64)
        if (len(children), children.sum()) != (count, len(indices)) or (indices < 0).any():
            raise ValueError("its segments do not fit its indices")
        places = {key: np.repeat(each, children) for key, each in places.items()} | {axis: indices}
        count = len(indices)
    for inner, axis in enumerate(blocked, len(shape)):
        size = sparsity.dimMetadata[order.index(inner)].denseSize
        places[axis] = places[axis] * size + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values.reshape(count)
    return dense


def _check_counts(levels: Sequence[Any], stored: int, whole: int) -> None:
    """Follow the lists by their lengths alone, so that a damaged file allocates nothing."""
    count = 1
    for level in levels:
        is_dense = level.format == _DENSE
        count = count * level.denseSize if is_dense else len(_or_empty(level.arrayIndices.values))
        if count > whole:
            raise ValueError("it lists more values than its shape has")
    if count != stored:
        raise ValueError(f"it lists {count} values, and stores {stored}")


def _or_empty(vector: Any) -> Any:
    return () if vector is None else vector
