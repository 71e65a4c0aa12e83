"""Finds the calibration samples that are near copies of one another, as the model sees them.

A sample's signature is the mean of each input channel of a few layers. It hardly changes when a
photo is flipped, cropped or brightened, or when a sentence loses a word, so no kind of data needs
code of its own. The limits below come from the sets of `benchmarks/calibration_sets.py`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.graph.editing import is_constant, name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights, matrix_rows

_LAYERS = 8
_MOST_CHANNELS = 256
_THUMBNAIL_SIDE, _THUMBNAIL_VALUES = 6, 1024
# As a share of the distance between unrelated samples. Augmented copies lay within 0.42 of it, and
# the nearest of unrelated photos or sentences beyond 0.5.
_COPY_RADIUS = 0.45
# Samples show one scene if the channel means of every layer vary by less than this share of their
# size, and the inputs correlate by more than this: as thumbnails of images, or value by value.
_LEAST_VARIATION, _ALIKE_IMAGES, _ALIKE_VALUES = 0.3, 0.75, 0.9
_NEIGHBOURS_CORRELATE = 0.5
# A random walk has an effective sample size of 1.5 to 3, however long it is.
_RANDOM_WALK = 4
# Two classes in sorted order correlate with time by at most 0.87. Chance gives 0.9 to one column in
# 500,000 at 16 samples.
_TREND, _SAMPLES_FOR_A_TREND = 0.9, 16
_DISTINCT_IF_DRIFTING = 4


@dataclass(frozen=True)
class Signature:
    """`means` has an array for each layer, which is empty if the sample did not reach the layer."""

    means: tuple[Array, ...]
    thumbnail: Array
    is_image: bool


@dataclass(frozen=True)
class Grouping:
    """How a set of samples falls into groups of near copies.

    Attributes:
        groups: Each sample's group, numbered in order of first appearance.
        distinct: How many independent samples the set is worth. It is 1 for a single scene.
        follows_time: Whether samples are like their neighbours in the data's order.
        drifts: Whether a channel of the input rises or falls from the first sample to the last.
    """

    groups: Array
    distinct: int
    follows_time: bool = False
    drifts: bool = False


class Signer:
    """Takes signatures at layers spread over the graph, among those that read one of `tensors`."""

    def __init__(self, graph: FloatGraph, tensors: Collection[str]) -> None:
        layers = [
            weights
            for node in graph.graph
            if node.op_type in ("Conv", "Gemm", "MatMul")
            and (weights := Weights.of(node))
            and not is_constant(operand(node))
            and operand(node).name in tensors
        ]
        picked = np.unique(np.linspace(0, len(layers) - 1, _LAYERS).round().astype(int))
        self._layers = [layers[index] for index in picked] if layers else []

    def signatures(
        self, batch: Batch, seen: Mapping[str, Array], tokens: Mapping[str, Array | None]
    ) -> list[Signature]:
        """One for each sample, or one for the whole batch if that cannot be divided."""
        count = (batch.filled_to or batch.size) if batch.axes.is_divisible else 1
        by_layer = []
        for layer in self._layers:
            name = name_of(operand(layer.node))
            by_layer.append(_samples_of(layer, seen[name], count, tokens[name]))
        return [_signature([samples[row] for samples in by_layer]) for row in range(count)]


def rows_by_sample(rows: Array, samples: int, tokens: Array | None) -> list[Array]:
    """A matrix product's input rows, cut into those of each sample."""
    if tokens is not None and tokens.sum() == len(rows):
        return np.split(rows, tokens.cumsum()[:-1])
    return np.array_split(rows, max(samples, 1))


def _samples_of(layer: Weights, x: Array, count: int, tokens: Array | None) -> list[Array]:
    """Each sample's part of a layer's input, with the axes (rows, channels, *positions)."""
    if not x.size:
        return [x] * count
    if layer.node.op_type == "Conv":
        return np.array_split(x, count)
    return rows_by_sample(matrix_rows(layer, x), count, tokens if count > 1 else None)


def _signature(inputs: Sequence[Array]) -> Signature:
    means = []
    for x in inputs:
        some = x[:, :: -(-x.shape[1] // _MOST_CHANNELS)] if x.size else x
        axes = (0, *range(2, x.ndim))
        with np.errstate(all="ignore"):
            means.append(np.nan_to_num(some.mean(axes), False, 0, 0, 0) if x.size else np.empty(0))
    first = inputs[0] if inputs else np.empty(0)
    is_image = first.ndim == 4 and min(first.shape[2:]) >= _THUMBNAIL_SIDE and first.size > 0
    values = _thumbnail(first[0]) if is_image else first
    step = values.size // _THUMBNAIL_VALUES | 1  # An odd step does not fall on the same column.
    return Signature(tuple(means), values.ravel()[::step].copy(), is_image)


def _thumbnail(image: Array) -> Array:
    """Coarse enough to survive a crop or a shift, and the same for the image's mirror."""
    for axis in (1, 2):
        starts = np.arange(_THUMBNAIL_SIDE) * (width := image.shape[axis] // _THUMBNAIL_SIDE)
        image = np.add.reduceat(image.take(range(starts[-1] + width), axis), starts, axis)
    return np.asarray(image + image[..., ::-1])


def group(signatures: Sequence[Signature], input_values: float) -> Grouping:
    """Group the samples, each of which has about `input_values` continuous values."""
    count = len(signatures)
    tables = [_table(means) for means in zip(*(each.means for each in signatures), strict=True)]
    if not (tables := [table for table in tables if table.size]) or count < 2:
        return Grouping(np.arange(count), count)
    squares = _squared_distances(tables)
    # The upper quartile is a distance between groups even if there are only two.
    unrelated = np.quantile(squares[np.triu_indices(count, 1)], 0.75)
    # With few input values, some of many independent samples lie close together by chance.
    radius = _COPY_RADIUS * count ** (-1 / input_values)
    groups = _leader_clusters(squares, radius**2 * unrelated)
    distinct = int(groups.max()) + 1
    mean_square = squares.sum() / (count * (count - 1))
    correlation = 1 - squares.diagonal(1).mean() / mean_square if mean_square else 1
    follows_time = bool(correlation > _NEIGHBOURS_CORRELATE)
    if follows_time:
        # The effective sample size of an autoregressive series.
        effective = int(count * (1 - correlation) / (1 + correlation))
        distinct = min(distinct, effective if effective >= _RANDOM_WALK else 1)
    if _is_one_scene(signatures, tables):
        distinct = 1
    if drifts := _has_trend(tables[0]):
        distinct = min(distinct, _DISTINCT_IF_DRIFTING)
    return Grouping(groups, distinct, follows_time, drifts)


def _table(means: Sequence[Array]) -> Array:
    """One layer's means, a row for each sample, with zeros where a sample did not reach it."""
    width = max(map(len, means))
    return np.array([row if len(row) == width else np.zeros(width) for row in means], float)


def _squared_distances(tables: Sequence[Array]) -> Array:
    """Between all samples. Each layer counts the same, and within it each channel that varies."""
    parts = []
    for table in tables:
        centred, spread = table - table.mean(axis=0), table.std(axis=0)
        # Equal samples differ by float32's rounding, which must not be magnified.
        varies = spread > 1e-5 * np.abs(table).max(axis=0)
        if varies.any():
            scaled = centred[:, varies] / (spread[varies] + np.median(spread[varies]))
            parts.append(scaled / np.linalg.norm(scaled))
    points = np.concatenate([np.zeros((len(tables[0]), 1)), *parts], axis=1).astype(np.float32)
    products = points @ points.T
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    np.fill_diagonal(squares, 0)
    return np.asarray(np.maximum(squares, 0))


def _leader_clusters(squares: Array, limit: float) -> Array:
    """Each sample joins its nearest leader. Unlike single linkage, this chains no dense data."""
    leaders: list[int] = []
    is_covered = np.zeros(len(squares), bool)
    for index in range(len(squares)):
        if not is_covered[index]:
            leaders.append(index)
            is_covered |= squares[index] <= limit
    return np.asarray(squares[:, leaders].argmin(axis=1))


def _is_one_scene(signatures: Sequence[Signature], tables: Sequence[Array]) -> bool:
    """Relative distances cannot show this: with no unrelated sample, none is a near copy."""
    for table in tables:
        if table.var(axis=0).sum() > _LEAST_VARIATION**2 * np.square(table).mean(axis=0).sum():
            return False
    length = min(len(each.thumbnail) for each in signatures)
    if length < 2:
        return False
    rows = np.array([each.thumbnail[:length] for each in signatures], float)
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
    correlation = np.median((rows @ rows.T)[np.triu_indices(len(rows), 1)])
    return bool(correlation > (_ALIKE_IMAGES if signatures[0].is_image else _ALIKE_VALUES))


def _has_trend(table: Array) -> bool:
    if len(table) < _SAMPLES_FOR_A_TREND:
        return False
    time, centred = np.linspace(-1, 1, len(table)), table - table.mean(axis=0)
    limits = _TREND * np.linalg.norm(time) * np.linalg.norm(centred, axis=0)
    return bool((np.abs(time @ centred) > limits).any())
