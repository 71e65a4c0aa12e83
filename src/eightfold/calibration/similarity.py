"""Finds the calibration samples that are near copies of one another, as the model sees them.

A sample's signature is the mean of each input channel of a few layers. It hardly changes when a
photo is flipped, cropped or brightened, or when a sentence loses a word, so no kind of data needs
code of its own. The limits below come from the sets of `benchmarks/calibration_sets.py`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.data.dataset import GOLDEN_RATIO
from eightfold.graph.editing import is_constant, name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights, matrix_rows

_LAYERS = 8
_MOST_CHANNELS = 256
_SAMPLES_TO_COMPARE, _THUMBNAILS = 64, 32  # Enough to estimate typical distance and correlation.
_THUMBNAIL_SIDE, _THUMBNAIL_VALUES = 6, 1024
# The near-duplicate radius, as a share of the distance between unrelated samples. Augmented
# copies lay within 0.42, and the nearest unrelated photos or sentences beyond 0.5.
_COPY_RADIUS = 0.45
MOSTLY_DISTINCT = 0.85
"""The share of unrelated samples that stays distinct, given a few near-duplicates by chance."""
# In data that holds copies, looser groups count too if they lie well apart, as two cameras do: that
# is, if these multiples of the radius give the same number of them.
_RADIUS_FACTORS = (1.4, 1.7)
# Samples show one scene if the channel means of most layers vary by less than this share of their
# size, and the inputs correlate closely. Thumbnails of a panning video correlate loosely, as those
# of aligned faces might, so then no layer at all may vary more.
_LEAST_VARIATION, _HIGH_CORRELATION, _LOOSE_CORRELATION = 0.3, 0.9, 0.75
_NEIGHBOURS_CORRELATE = 0.5
# A random walk has an effective sample size of 1.5 to 3, however long it is.
_RANDOM_WALK_SAMPLES = 4
# Two classes in sorted order correlate with time by at most 0.87. Chance gives 0.9 to one column in
# 500,000 at 16 samples.
_TREND, _SAMPLES_FOR_A_TREND = 0.9, 16
_DISTINCT_IF_DRIFTING = 4


@dataclass(frozen=True)
class Signature:
    """A sample's channel means at a few layers. A layer that it did not reach has an empty array.

    `positions` is how many tokens or pixels the first layer's means are over.
    """

    means: tuple[Array, ...]
    positions: int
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
    """Computes sample signatures at layers spread over the graph that read one of `tensors`."""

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
        """A signature for each sample, or one for the whole batch if it cannot be split."""
        count = (batch.filled_to or batch.size) if batch.axes.is_divisible else 1
        by_layer = []
        for layer in self._layers:
            name = name_of(operand(layer.node))
            by_layer.append(_samples_of(layer, seen[name], count, tokens[name]))
        return [_sample_signature([samples[row] for samples in by_layer]) for row in range(count)]


def rows_by_sample(rows: Array, samples: int, tokens: Array | None) -> list[Array]:
    """Split a matrix product's input rows by sample."""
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


def _sample_signature(inputs: Sequence[Array]) -> Signature:
    means = []
    for x in inputs:
        some = x[:, :: -(-x.shape[1] // _MOST_CHANNELS)] if x.size else x
        axes = (0, *range(2, x.ndim))
        with np.errstate(all="ignore"):
            means.append(np.nan_to_num(some.mean(axes), False, 0, 0, 0) if x.size else np.empty(0))
    first = inputs[0] if inputs else np.empty(0)
    is_image = first.ndim == 4 and min(first.shape[2:]) >= _THUMBNAIL_SIDE and first.size > 0
    values = _thumbnail(first[0]) if is_image else first
    step = values.size // _THUMBNAIL_VALUES | 1  # An odd stride varies the column.
    positions = first.size // first.shape[1] if first.size else 1
    return Signature(tuple(means), positions, values.ravel()[::step].copy(), is_image)


def _thumbnail(image: Array) -> Array:
    """A coarse thumbnail of an image, robust to crops and shifts and invariant to mirroring."""
    for axis in (1, 2):
        width = image.shape[axis] // _THUMBNAIL_SIDE
        starts = np.arange(_THUMBNAIL_SIDE) * width
        image = np.add.reduceat(image.take(range(starts[-1] + width), axis), starts, axis)
    return np.asarray(image + image[..., ::-1])


def group(signatures: Iterable[Signature], count: int, input_values: float) -> Grouping:
    """Cluster `count` samples into near-duplicates. `input_values` is infinite for tokens."""
    tables, positions, some = _tabulate_channel_means(signatures, count)
    if not tables or count < 2:
        return Grouping(np.arange(count), count)
    points = _sample_feature_vectors(tables, positions)
    spread = points[np.arange(count) * GOLDEN_RATIO % 1 < _SAMPLES_TO_COMPARE / count]
    pairs = [_squared_distances(spread[:at], spread[at]) for at in range(1, len(spread))]
    mean_square = 2 * float(np.square(points).sum()) / (count - 1)
    # The upper quartile is a distance between groups even if there are only two.
    unrelated = float(np.quantile(np.concatenate(pairs), 0.75)) or mean_square
    # With few input values, some of many independent samples lie close together by chance.
    radius = _COPY_RADIUS * count ** (-1 / input_values)
    groups = _leader_clusters(points, radius, unrelated)
    if groups.max() + 1 < MOSTLY_DISTINCT * count:
        wider, widest = (_leader_clusters(points, x * radius, unrelated) for x in _RADIUS_FACTORS)
        if wider.max() == widest.max():
            groups = wider
    distinct = int(groups.max()) + 1
    steps = float(np.square(np.diff(points, axis=0)).sum()) / (count - 1)
    correlation = 1 - steps / mean_square if mean_square else 1
    follows_time = correlation > _NEIGHBOURS_CORRELATE
    if follows_time:
        # The effective sample size of an autoregressive series.
        effective = int(count * (1 - correlation) / (1 + correlation))
        distinct = min(distinct, effective if effective >= _RANDOM_WALK_SAMPLES else 1)
    # Unrelated sentences share position embeddings, so text would look like one scene.
    is_text = input_values == np.inf and not some[0].is_image
    if not is_text and _is_one_scene(some, tables):
        distinct = 1
    if drifts := _has_drift_over_time(tables[0]):
        distinct = min(distinct, _DISTINCT_IF_DRIFTING)
    return Grouping(groups, distinct, follows_time, drifts)


def _tabulate_channel_means(
    signatures: Iterable[Signature], count: int
) -> tuple[list[Array], Array, list[Signature]]:
    """A table of channel means per layer, each sample's positions, and a few signatures."""
    tables: dict[tuple[int, int], Array] = {}
    positions, some = np.ones(count), []
    for row, signature in enumerate(signatures):
        positions[row] = signature.positions
        for layer, means in enumerate(signature.means):
            if len(means):
                if (layer, len(means)) not in tables:
                    tables[layer, len(means)] = np.zeros((count, len(means)))
                tables[layer, len(means)][row] = means
        if row * GOLDEN_RATIO % 1 < _THUMBNAILS / count:
            some.append(signature)
    return [tables[key] for key in sorted(tables)], positions, some


def _sample_feature_vectors(tables: Sequence[Array], positions: Array) -> Array:
    """A normalized feature vector per sample, weighting layers and their channels equally."""
    parts = [np.zeros((len(tables[0]), 1))]
    # A mean over one token varies far more than one over a prompt. Unless that is evened out, all
    # the prompts look alike beside the decoding steps.
    weights = np.sqrt(positions / positions.mean())[:, None]
    for table in tables:
        centred = (table - np.average(table, axis=0, weights=positions)) * weights
        spread = centred.std(axis=0)
        # Equal samples differ by float32's rounding, which must not be magnified.
        varies = spread > 1e-5 * np.abs(table).max(axis=0)
        if varies.any():
            scaled = centred[:, varies] / (spread[varies] + np.median(spread[varies]))
            parts.append(scaled / np.linalg.norm(scaled))
    return np.concatenate(parts, axis=1, dtype=np.float32)


def _squared_distances(points: Array, point: Array) -> Array:
    return np.asarray(np.square(points - point).sum(axis=1))


def _leader_clusters(points: Array, radius: float, unrelated: float) -> Array:
    """Leader clustering: each sample's cluster. Unlike single linkage, it does not chain."""
    groups, nearest, leaders = np.zeros(len(points), int), np.full(len(points), np.inf), 0
    lengths = np.square(points).sum(axis=1)
    for index, point in enumerate(points):
        if nearest[index] > radius**2:
            squares = lengths + lengths[index] - 2 * (points @ point)
            # Outliers lie further even from their own copies, so distances are scaled by norm.
            squares /= np.maximum(lengths + lengths[index], unrelated) + 1e-30
            groups[squares < nearest] = leaders
            nearest, leaders = np.minimum(nearest, squares), leaders + 1
    return np.asarray(np.unique(groups, return_inverse=True)[1])


def _is_one_scene(signatures: Sequence[Signature], tables: Sequence[Array]) -> bool:
    """Whether all samples show one scene, which distances relative to each other cannot show."""
    varying = sum(map(_varies_across_samples, tables))
    length = min(len(each.thumbnail) for each in signatures)
    if length < 2 or varying >= len(tables) / 2:
        return False
    rows = np.array([each.thumbnail[:length] for each in signatures], float)
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30
    correlation = np.median((rows @ rows.T)[np.triu_indices(len(rows), 1)])
    limit = _LOOSE_CORRELATION if signatures[0].is_image and not varying else _HIGH_CORRELATION
    return bool(correlation > limit)


def _varies_across_samples(table: Array) -> bool:
    """Whether a layer's channel means vary across samples. Mostly dead layers show only noise."""
    is_awake = np.count_nonzero(table.any(axis=0)) > table.shape[1] / 2
    size = np.square(table).mean(axis=0).sum()
    return bool(is_awake and table.var(axis=0).sum() > _LEAST_VARIATION**2 * size)


def _has_drift_over_time(table: Array) -> bool:
    if len(table) < _SAMPLES_FOR_A_TREND:
        return False
    time, centred = np.linspace(-1, 1, len(table)), table - table.mean(axis=0)
    limits = _TREND * np.linalg.norm(time) * np.linalg.norm(centred, axis=0)
    return bool((np.abs(time @ centred) > limits).any())
