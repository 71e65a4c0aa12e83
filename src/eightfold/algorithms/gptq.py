"""GPTQ (Frantar et al., 2022): the weights not yet rounded make up for each one's rounding error.

It minimises e H e' for each row's error e, where H is the covariance of the layer's inputs. This
form needs one Cholesky factor of H, and no inverse. The weights are rounded in the order of their
inputs' variance, which the paper's code calls act-order.

In that order, input i costs d_i times its squared rounding error, where d is the square of the
factor's diagonal. Blocks use d twice. As in AWQ (Lin et al., 2024), the weights of costly inputs
are magnified: by (d_i / mean(w_i²))^(1/4), which minimises sum(d / s²) * sum(w² s²), the noise if a
block's range follows its RMS. Then each block takes the range with the least error by that cost.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.algorithms.bias_correction import mean_output
from eightfold.algorithms.caution import Caution
from eightfold.algorithms.qparams import block_qparams, has_half_scales
from eightfold.algorithms.tied_weights import ShareTables, with_tied_tables
from eightfold.arithmetic import LARGEST_PAIR_SUM, Array
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import SHARED_LAYERS, FloatGraph
from eightfold.graph.weights import (
    Weights,
    bias_slot,
    matrix_rows,
    row_qparams,
    slabs,
    weighted_layers,
    windows,
)
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Site
from eightfold.progress import track
from eightfold.quanters import Auto
from eightfold.rewrites.base import recordable
from eightfold.rewrites.constants import RoundWeights, ShiftBias
from eightfold.rewrites.groups import group_before
from eightfold.rewrites.smoothing import ScaleInputs

_log = logging.getLogger(__name__)


_BLOCK = 64
# Neighbouring convolution windows are nearly alike, so a sample of them estimates H well enough.
_WINDOWS_PER_IMAGE = 256
# Input rows are buffered, since one large matrix product is far faster than many small ones.
_ROWS_AT_ONCE = 512
# A language model's first token drives a few inputs thousands of times beyond the others. The ridge
# for blocks leaves out those above this quantile, or it would drown every other input's variance.
_USUAL_INPUTS = 0.99
# An input that calibration saw at rest keeps at least this share of its weights' resolution.
_LEAST_SCALE = 1 / 4


_Uses = list[tuple[Weights, Site]]
"""The layers that share one weight, each with its site."""
_Siblings = list[_Uses]
"""The weights that have one covariance, since they read the same tensors, as q, k and v do."""


@dataclass(frozen=True)
class _Factor:
    """A Hessian's Cholesky factor, as GPTQ uses it.

    Attributes:
        order: The inputs, from the last to be rounded to the first.
        feedback: In that order, entry (i, j) is the share of weight j's error that weight i takes.
        cost: For each input, the output's noise for a unit of squared rounding error.
    """

    order: Array
    feedback: Array
    cost: Array

    @classmethod
    def of(cls, hessian: Array, growth: float, ridge: Array) -> "_Factor":
        # Act-order: round high-variance inputs' weights first, while the others can compensate.
        order = np.argsort(hessian.diagonal(axis1=1, axis2=2).sum(axis=0), kind="stable")
        hessian = hessian[:, order[:, None], order]
        diagonal = np.einsum("gii->gi", hessian)
        diagonal *= growth
        diagonal += ridge * growth + 1e-20
        try:
            factor = np.linalg.cholesky(hessian)
        except np.linalg.LinAlgError:  # Constant inputs make the Hessian singular.
            return cls(order, np.zeros_like(hessian), np.ones(len(order)))
        pivots = factor.diagonal(axis1=1, axis2=2).copy()
        factor /= pivots[:, None]
        cost = np.square(pivots[0, np.argsort(order)], dtype=float)
        return cls(order, np.nan_to_num(factor, copy=False).transpose(0, 2, 1), cost / cost.mean())

    def for_weights_times(self, scales: Array) -> "_Factor":
        ordered = scales[self.order]
        return _Factor(
            self.order, self.feedback * ordered[:, None] / ordered, self.cost / scales**2
        )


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
        block_shares: The shares of its minimum, and of its maximum, that a block tries as ends.
        smoothing_limit: The share of the noise that may remain, for AWQ's scales to be worth it.
    """

    damping: float = 0.01
    damping_per_term: float = 0.5
    ridge: float = 1e-3
    memory_budget: int = 512 << 20
    block_shares: tuple[float, ...] = (1, 0.93, 0.85)
    smoothing_limit: float = 0.9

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
        ties = list(ShareTables().ties(draft))
        eligible = self._eligible_siblings(draft, [head for _, head, _ in ties])
        for some in self._split_by_memory_budget(eligible):
            names = [[site.layer for _, site in siblings[0]] for siblings in some]
            found = covariances(unrounded, calibration, names)
            for siblings in track(some, "Rounding weights"):
                if (seen := found.pop(0)).count:
                    samples = seen.count * caution.distinct_share
                    choices = self._rounded_siblings(siblings, seen, samples, draft)
                    yield from with_tied_tables(choices, ties)

    def _eligible_siblings(self, draft: Draft, tied_heads: list[Site]) -> list[_Siblings]:
        # GPTQ's errors cancel only in one layer's products, so skip weights that are reused. At 4
        # bits a tied head gains more than its table loses.
        wide_heads = {head.layer for head in tied_heads if head.format.bits > 4}
        serve_elsewhere = wide_heads | draft.source.model.meta.get(SHARED_LAYERS, set())
        known = draft.statistics.moments.keys() - serve_elsewhere
        sharing: dict[str, _Uses] = {}
        for weights, site, _ in weighted_layers(draft.graph, draft.plan):
            if site.layer in known and Covariance.bytes_for(weights) <= self.memory_budget:
                sharing.setdefault(site.tensor, []).append((weights, site))
        by_inputs: dict[object, _Siblings] = {}
        for uses in filter(_can_share_weight_codes, sharing.values()):
            by_inputs.setdefault(tuple(_what_it_reads(x) for x, _ in uses), []).append(uses)
        return list(by_inputs.values())

    def _split_by_memory_budget(self, layers: list[_Siblings]) -> Iterator[list[_Siblings]]:
        start = needed = 0
        for index, siblings in enumerate(layers):
            needed += (own := Covariance.bytes_for(siblings[0][0][0]))
            if needed > self.memory_budget:
                yield layers[start:index]
                start, needed = index, own
        if layers:
            yield layers[start:]

    def _rounded_siblings(
        self, siblings: _Siblings, seen: "Covariance", samples: float, draft: Draft
    ) -> Choices:
        alike: dict[tuple[bool, bool], _Siblings] = {}
        for uses in siblings:
            has_bias, site = all(bias_slot(layer) for layer, _ in uses), uses[0][1]
            has_blocks = bool(site.format.block_size) and isinstance(site.quanter, Auto)
            alike.setdefault((has_bias, has_blocks), []).append(uses)
        for (has_bias, has_blocks), some in alike.items():
            hessian = seen.matrix(centred=has_bias)
            variances = hessian.diagonal(axis1=1, axis2=2)
            if has_blocks:
                variances = np.minimum(variances, np.quantile(variances, _USUAL_INPUTS))
            ridge = self.ridge * variances.mean(axis=1, keepdims=True)
            growth = 1 + self.damping + self.damping_per_term * hessian.shape[1] / samples
            factor = _Factor.of(hessian, growth, ridge)
            may_smooth = has_blocks and not draft.placement.reach.trains
            if may_smooth and (smoothing := self._smoothing(some, factor.cost)):
                yield smoothing
                factor = factor.for_weights_times(1 / smoothing.gain)
            for uses in some:
                yield from self._rounded(uses, factor, has_blocks, draft)

    def _smoothing(self, siblings: _Siblings, cost: Array) -> ScaleInputs | None:
        """AWQ's scales for the layers' common input, if they lower the noise enough."""
        layers = [weights for uses in siblings for weights, _ in uses]
        if len(layers) > len(siblings) or layers[0].node.attributes.get_int("transA"):
            return None
        energy = sum(_column_energy(x.rows()) for x in layers) + np.full(len(cost), 1e-12)
        scales = (cost / energy) ** 0.25
        scales = (scales / np.median(scales)).clip(_LEAST_SCALE, 1 / _LEAST_SCALE**2)
        noise = np.sum(cost / scales**2) * np.sum(energy * scales**2)
        if not noise < self.smoothing_limit * cost.sum() * energy.sum():
            return None
        # The scales fold only into a normalization: a layer before it is rounded already.
        chain = group_before(layers)
        folds = chain is not None and not chain.makers and chain.ceiling == np.inf
        return ScaleInputs(recordable(1 / scales), [name_of(x.node) for x in layers], folds)

    def _rounded(self, uses: _Uses, factor: _Factor, has_blocks: bool, draft: Draft) -> Choices:
        (weights, site), rows = uses[0], uses[0][0].rows()
        if has_blocks:
            half = has_half_scales(site, draft)
            qparams = block_qparams(rows, site.format, factor.cost, self.block_shares, half)
            yield from (each.with_qparams(*qparams) for _, each in uses)
            site = site.with_qparams(*qparams)
        parts = slabs(rows) if weights.groups == 1 else [slice(None)]
        codes = np.concatenate([_round(weights, site, rows[x], x, factor) for x in parts])
        rewrite = RoundWeights(site, codes)
        biased = [(layer, each.layer) for layer, each in uses if bias_slot(layer)]
        error = rows - rewrite.rows(weights) if biased else rows
        for layer, name in biased:
            yield ShiftBias(name, mean_output(layer, error, draft.statistics.moments[name]))
        yield rewrite


def _what_it_reads(weights: Weights) -> object:
    """A key that two layers share only if their dot products have the same terms."""
    node = weights.node
    return node if node.op_type == "Conv" else (operand(node), node.attributes.get_int("transA", 0))


def _column_energy(rows: Array) -> Array:
    """Each column's share of a row's energy, summed over the rows."""
    squares = np.square(rows)
    return np.asarray((1 / (squares.sum(axis=1) + 1e-30)) @ squares)


def _can_share_weight_codes(uses: _Uses) -> bool:
    """Whether the layers that share a weight are its only readers, and read the same codes."""
    first, site = uses[0]
    return len(first.value.uses()) == len(uses) and all(
        (weights.axis, weights.groups, other.format) == (first.axis, first.groups, site.format)
        and np.array_equal(other.qparams[0], site.qparams[0])
        for weights, other in uses
    )


def _round(weights: Weights, site: Site, rows: Array, part: slice, factor: _Factor) -> Array:
    """GPTQ's integer codes for `rows`, which are that `part` of the weights' rows."""
    (scale, zero_point), format = row_qparams(site, weights, part), site.format
    wanted, order, feedback = rows / scale + zero_point, factor.order, factor.feedback
    groups, size = feedback.shape[:2]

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
