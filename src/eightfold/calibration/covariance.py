"""How the inputs of a layer's dot products vary together, gathered in one more pass."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.calibration.windows import matrix_rows, windows
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights

# Neighbouring windows are nearly alike, so a sample of each image's tells almost as much.
_WINDOWS_PER_IMAGE = 256
# A product of many rows at once is far faster than many small ones.
_ROWS_AT_ONCE = 512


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
