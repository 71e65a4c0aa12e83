"""GPTQ (Frantar et al., 2022): the weights not yet rounded make up for each one's rounding error.

It minimises e H e' for each row's error e, where H is the covariance of the layer's inputs. This
form needs one Cholesky factor of H, and no inverse. The weights are rounded in the order of their
inputs' variance, which the paper's code calls act-order.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from eightfold.algorithms.bias_correction import mean_output
from eightfold.algorithms.caution import Caution
from eightfold.algorithms.tied_weights import tied_heads
from eightfold.arithmetic import LARGEST_PAIR_SUM, Array, Format
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import SHARED_LAYERS, FloatGraph
from eightfold.graph.weights import (
    Weights,
    bias_slot,
    matrix_rows,
    row_qparams,
    weighted_layers,
    windows,
)
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Site
from eightfold.rewrites.constants import RoundWeights, ShiftBias
from eightfold.statistics import Statistics

_log = logging.getLogger(__name__)


_BLOCK = 64
# Neighbouring convolution windows are nearly alike, so a sample of them estimates H well enough.
_WINDOWS_PER_IMAGE = 256
# Input rows are buffered, since one large matrix product is far faster than many small ones.
_ROWS_AT_ONCE = 512


_Uses = list[tuple[Weights, Site]]
"""The layers that share one weight, each with its site."""


@dataclass(frozen=True)
class GPTQ(Pass):
    """Replaces the weights by the values of their chosen codes, and corrects the biases.

    Attributes:
        damping: The share by which H's diagonal grows, as in the paper.
        damping_per_term: More of that for each term of a row per sample, since few samples show
            correlations that are not there.
        ridge: A share of the mean variance that is added too, for inputs that never vary.
        memory_budget: The bytes for the covariances of one pass over the data. A layer that needs
            more is rounded to the nearest code.
    """

    damping: float = 0.01
    damping_per_term: float = 0.5
    ridge: float = 1e-3
    memory_budget: int = 512 << 20

    def needs(self, draft: Draft) -> Watchlist:
        return Watchlist(layers=draft.plan.weighted_layers)

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        caution = Caution.of(draft.statistics)
        if calibration.dataset is None:
            _log.warning("With no data, high effort rounds each weight to its nearest code.")
        if calibration.dataset is None or not caution.fits_channels:
            return
        # Covariances come from the unrounded weights, so the memory budget cannot alter the result.
        unrounded = draft.graph.copy()
        for some in self._split_by_memory_budget(self._eligible_layers_by_weight(draft)):
            names = [[site.layer for _, site in uses] for uses in some]
            for uses, seen in zip(some, covariances(unrounded, calibration, names), strict=True):
                if seen.count:
                    hessian = seen.matrix(centred=all(bias_slot(layer) for layer, _ in uses))
                    samples = seen.count * caution.distinct_share
                    yield from self._rounded(uses, hessian, samples, draft.statistics)

    def _eligible_layers_by_weight(self, draft: Draft) -> list[_Uses]:
        # GPTQ's errors cancel only in one layer's products, so skip weights that are reused.
        serve_elsewhere = tied_heads(draft) | draft.source.model.meta.get(SHARED_LAYERS, set())
        known = draft.statistics.moments.keys() - serve_elsewhere
        sharing: dict[str, _Uses] = {}
        for weights, site, _ in weighted_layers(draft.graph, draft.plan):
            if site.layer in known and Covariance.bytes_for(weights) <= self.memory_budget:
                sharing.setdefault(site.tensor, []).append((weights, site))
        return [uses for uses in sharing.values() if _can_share_weight_codes(uses)]

    def _split_by_memory_budget(self, layers: list[_Uses]) -> Iterator[list[_Uses]]:
        start = needed = 0
        for index, uses in enumerate(layers):
            needed += Covariance.bytes_for(uses[0][0])
            if needed > self.memory_budget:
                yield layers[start:index]
                start, needed = index, Covariance.bytes_for(uses[0][0])
        if layers:
            yield layers[start:]

    def _rounded(
        self, uses: _Uses, hessian: Array, samples: float, statistics: Statistics
    ) -> Choices:
        (weights, site), rows = uses[0], uses[0][0].rows()
        scale, zero_point = row_qparams(site, weights)
        growth = 1 + self.damping + self.damping_per_term * hessian.shape[1] / samples
        feedback = partial(_error_feedback_matrix, growth=growth, ridge=self.ridge)
        codes = _round(weights, rows / scale + zero_point, scale, hessian, feedback, site.format)
        rewrite = RoundWeights(site, codes)
        error = rows - rewrite.rows(weights)
        for layer, each in uses:
            yield ShiftBias(each.layer, mean_output(layer, error, statistics.moments[each.layer]))
        yield rewrite


def _can_share_weight_codes(uses: _Uses) -> bool:
    """Whether the layers that share a weight are its only readers, and read the same codes."""
    first, site = uses[0]
    return len(first.value.uses()) == len(uses) and all(
        (weights.axis, weights.groups, other.format) == (first.axis, first.groups, site.format)
        and np.array_equal(other.qparams[0], site.qparams[0])
        for weights, other in uses
    )


def _round(
    weights: Weights,
    wanted: Array,
    scale: Array,
    hessian: Array,
    feedback_of: Callable[[Array], Array],
    format: Format,
) -> Array:
    """GPTQ's integer codes for `wanted`, the weight rows divided by their `scale`."""
    groups, size = hessian.shape[:2]
    # Act-order: round high-variance inputs' weights first, while the others can still compensate.
    order = np.argsort(hessian.diagonal(axis1=1, axis2=2).sum(axis=0), kind="stable")
    feedback = feedback_of(hessian[:, order[:, None], order])

    def by_term(rows: Array) -> Array:
        grouped = np.broadcast_to(rows, wanted.shape).reshape(groups, -1, size)
        return grouped.transpose(0, 2, 1)[:, order]

    # Errors move between weights in real units, which matters where blocks have their own scales.
    steps = by_term(scale) if format.block_size else np.ones((1, size, 1), np.float32)
    targets = np.ascontiguousarray(by_term(wanted) * steps, np.float32)
    errors, codes = targets.copy(), np.zeros((size + 2, groups, targets.shape[2]), np.float32)
    is_paired = weights.input_channels % 2 == 0
    for stop in range(size, 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        targets[:, start:stop] += feedback[:, start:stop, stop:] @ errors[:, stop:]
        for at in reversed(range(start, stop)):
            recent = feedback[:, at : at + 1, at + 1 : stop] @ errors[:, at + 1 : stop]
            code = np.rint((targets[:, at] + recent[:, 0]) / steps[:, at])
            term = order[at]
            if format.pair_safe:
                for other in codes[[(term ^ 1) + 1] if is_paired else [term, term + 2]]:
                    code = code.clip(-LARGEST_PAIR_SUM - other, LARGEST_PAIR_SUM - other)
            codes[term + 1] = code.clip(format.lowest, format.highest)
            errors[:, at] -= codes[term + 1] * steps[:, at]
    return codes[1:-1].reshape(size, -1).T.astype(format.storage)


def _error_feedback_matrix(hessian: Array, growth: float, ridge: float) -> Array:
    """A matrix whose entry (i, j) is the share of weight j's rounding error that weight i takes."""
    diagonal = np.einsum("gii->gi", hessian)
    diagonal *= growth
    diagonal += ridge * diagonal.mean(axis=1, keepdims=True) + 1e-20
    try:
        factor = np.linalg.cholesky(hessian)
    except np.linalg.LinAlgError:  # Constant inputs make the Hessian singular.
        return np.zeros_like(hessian)
    factor /= factor.diagonal(axis1=1, axis2=2).copy()[:, None]
    return np.nan_to_num(factor, copy=False).transpose(0, 2, 1)


class Covariance:
    """Accumulates a layer's input covariance (GPTQ's Hessian), for each convolution group."""

    def __init__(self, weights: Weights) -> None:
        self.count = 0
        groups, size = weights.groups, _fan_in(weights)
        self._products = np.zeros((groups, size, size), np.float32)
        self._total = np.zeros((groups, 1, size))
        # Inputs are centred on the first rows' mean, or float32 sums would lose the variance.
        self._origin: Array | None = None
        self._waiting: list[Array] = []
        self._random = np.random.default_rng(0)

    @staticmethod
    def bytes_for(weights: Weights) -> int:
        size = _fan_in(weights)
        return 4 * weights.groups * size * (size + _ROWS_AT_ONCE)

    def add(self, weights: Weights, x: Array) -> None:
        if weights.node.op_type == "Conv":
            view = windows(weights, x)
            positions = view.shape[: x.ndim - 1]
            count = math.prod(positions)
            picked = self._random.choice(count, min(count, len(x) * _WINDOWS_PER_IMAGE), False)
            x = view[np.unravel_index(picked, positions)]
        else:
            x = matrix_rows(weights, x)
        by_group = x.reshape(len(x), -1, weights.groups, weights.input_channels)
        self._waiting.append(by_group.transpose(2, 0, 1, 3).reshape(weights.groups, len(x), -1))
        self.count += len(x)
        if sum(rows.shape[1] for rows in self._waiting) >= _ROWS_AT_ONCE:
            self._accumulate_buffered_rows()

    def matrix(self, centred: bool) -> Array:
        """The inputs' second-moment matrix E[x x'], or their covariance if `centred`."""
        self._accumulate_buffered_rows()
        assert self._origin is not None
        offset = (self._total / self.count).astype(np.float32)
        matrix: Array = self._products / self.count
        matrix -= offset.transpose(0, 2, 1) * offset
        if not centred:
            mean = offset + self._origin
            matrix += mean.transpose(0, 2, 1) * mean
        return matrix

    def _accumulate_buffered_rows(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting, axis=1), []
        if self._origin is None:
            self._origin = rows.mean(axis=1, keepdims=True)
        rows -= self._origin
        self._products += rows.transpose(0, 2, 1) @ rows
        self._total += rows.sum(axis=1, keepdims=True)


def covariances(
    graph: FloatGraph, calibration: Calibration, layers: Sequence[Sequence[str]]
) -> list[Covariance]:
    """One covariance for each list of layers that share their weights."""
    by_name = {name_of(node): weights for node in graph.graph if (weights := Weights.of(node))}
    found = [Covariance(by_name[names[0]]) for names in layers]
    inputs = {name: name_of(operand(by_name[name].node)) for names in layers for name in names}
    for _, seen in calibration.stream(graph, list(inputs.values()), "Rounding weights"):
        for covariance, names in zip(found, layers, strict=True):
            for name in names:
                if seen[inputs[name]].size:
                    covariance.add(by_name[name], seen[inputs[name]])
        seen.clear()
    return found


def _fan_in(weights: Weights) -> int:
    return math.prod(weights.shape) // weights.shape[weights.axis]
