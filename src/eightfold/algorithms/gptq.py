"""GPTQ (Frantar et al., 2022): the weights not yet rounded make up for each one's rounding error.

It minimises e H e' for each row's error e, where H is the covariance of the layer's inputs. This
form needs one Cholesky factor of H, and no inverse.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from eightfold.algorithms.bias_correction import bias_slot, mean_output, shift_bias
from eightfold.algorithms.caution import Caution
from eightfold.algorithms.tied_weights import tied_heads
from eightfold.arithmetic import LARGEST_PAIR_SUM, Array, Format
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import Editor, name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights, matrix_rows, row_qparams, weighted_layers, windows
from eightfold.passes import Draft, derive
from eightfold.plan import Site

_log = logging.getLogger(__name__)

MEMORY_BUDGET = 512 << 20
"""For the covariances of one pass over the data. A layer that needs more is rounded plainly."""

_BLOCK = 64
# Neighbouring windows are nearly alike, so a sample of each image's tells almost as much.
_WINDOWS_PER_IMAGE = 256
# A product of many rows at once is far faster than many small ones.
_ROWS_AT_ONCE = 512


def gptq(draft: Draft, calibration: Calibration) -> Draft:
    """Replace the weights by the values of their chosen codes, and correct the biases."""
    if calibration.dataset is None:
        _log.warning("With no data, high effort rounds each weight to its nearest code.")
        return draft
    graph, plan, statistics = draft.graph, draft.plan, draft.statistics
    caution = Caution.of(statistics)
    if not caution.fits_channels:
        return draft
    sharing: dict[str, list[tuple[Weights, Site]]] = {}
    # Errors that cancel in a head's products would all show in the table that reads its codes.
    known = statistics.moments.keys() - tied_heads(draft)
    for weights, site, _ in weighted_layers(graph, plan):
        if site.layer in known and Covariance.bytes_for(weights) <= MEMORY_BUDGET:
            sharing.setdefault(site.tensor, []).append((weights, site))
    tied = [uses for uses in sharing.values() if _are_alike(uses)]
    # Every pass runs on the unrounded weights, so that the budget cannot change the result.
    unrounded, editor = graph.copy(), Editor(graph.graph)
    for some in _passes(tied):
        names = [[site.layer for _, site in uses] for uses in some]
        for uses, covariance in zip(some, covariances(unrounded, calibration, names), strict=True):
            if not covariance.count:
                continue
            (weights, site), rows = uses[0], uses[0][0].rows()
            hessian = covariance.matrix(centred=all(bias_slot(layer) for layer, _ in uses))
            scale, zero_point = row_qparams(site, weights)
            samples = covariance.count * caution.distinct_share
            codes = _round(weights, rows / scale + zero_point, scale, hessian, samples, site.format)
            error = rows - (codes - zero_point) * scale
            for layer, each in uses:
                shift_bias(layer, mean_output(layer, error, statistics.moments[each.layer]), editor)
            derive(weights.value, partial(_decoded, weights, site, codes))
    return draft


def _are_alike(uses: list[tuple[Weights, Site]]) -> bool:
    """Whether the layers that share a weight are its only readers, and read the same codes."""
    first, site = uses[0]
    return len(first.value.uses()) == len(uses) and all(
        (weights.axis, weights.groups, other.format) == (first.axis, first.groups, site.format)
        and np.array_equal(other.qparams[0], site.qparams[0])
        for weights, other in uses
    )


def _passes(tied: list[list[tuple[Weights, Site]]]) -> Iterator[list[list[tuple[Weights, Site]]]]:
    start = needed = 0
    for index, uses in enumerate(tied):
        if (needed := needed + Covariance.bytes_for(uses[0][0])) > MEMORY_BUDGET:
            yield tied[start:index]
            start, needed = index, Covariance.bytes_for(uses[0][0])
    if tied:
        yield tied[start:]


def _decoded(weights: Weights, site: Site, codes: Array, _: Array) -> Array:
    scale, zero_point = row_qparams(site, weights)
    return weights.from_rows((codes - zero_point) * scale)


def _round(
    weights: Weights, wanted: Array, scale: Array, hessian: Array, samples: float, format: Format
) -> Array:
    """The codes for `wanted`, which holds the rows in units of their `scale`."""
    groups, size = hessian.shape[:2]
    # The inputs with the most variance go first, while the others can still make up for them.
    order = np.argsort(hessian.diagonal(axis1=1, axis2=2).sum(axis=0), kind="stable")
    feedback = _feedback(hessian[:, order[:, None], order], samples)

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


def _feedback(hessian: Array, samples: float) -> Array:
    """A matrix whose entry (i, j) is the share of weight j's rounding error that weight i takes."""
    size = hessian.shape[1]
    diagonal = np.einsum("gii->gi", hessian)
    # Few samples for many terms show correlations that are not there, so they are trusted less.
    diagonal *= 1 + 0.01 + 0.5 * size / samples
    diagonal += 1e-3 * diagonal.mean(axis=1, keepdims=True) + 1e-20
    try:
        factor = np.linalg.cholesky(hessian)
    except np.linalg.LinAlgError:  # Inputs that never vary leave only the sums' rounding errors.
        return np.zeros_like(hessian)
    factor /= factor.diagonal(axis1=1, axis2=2).copy()[:, None]
    return np.nan_to_num(factor, copy=False).transpose(0, 2, 1)


class Covariance:
    """Sums over dot products, for each group of a layer, with terms in the order of its rows."""

    def __init__(self, weights: Weights) -> None:
        self.count = 0
        groups, size = weights.groups, _terms(weights)
        self._products = np.zeros((groups, size, size), np.float32)
        self._total = np.zeros((groups, 1, size))
        # Sums are taken around a first guess at the mean, or float32 would lose the variance.
        self._origin: Array | None = None
        self._waiting: list[Array] = []
        self._random = np.random.default_rng(0)

    @staticmethod
    def bytes_for(weights: Weights) -> int:
        size = _terms(weights)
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
            self._flush()

    def matrix(self, centred: bool) -> Array:
        """The mean product of each two terms; if `centred`, of their distances from their means."""
        self._flush()
        assert self._origin is not None
        offset = (self._total / self.count).astype(np.float32)
        matrix: Array = self._products / self.count
        matrix -= offset.transpose(0, 2, 1) * offset
        if not centred:
            mean = offset + self._origin
            matrix += mean.transpose(0, 2, 1) * mean
        return matrix

    def _flush(self) -> None:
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


def _terms(weights: Weights) -> int:
    return math.prod(weights.shape) // weights.shape[weights.axis]
