"""Rewrites that fit constants and ranges to the calibration data. Files do not record them.

Training takes them as its initial state, and then moves what they set.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from eightfold.arithmetic import Array
from eightfold.graph.editing import constant_of, input_of
from eightfold.graph.weights import Weights, bias_slot, row_qparams, slabs
from eightfold.plan import Site
from eightfold.rewrites.base import Rewrite, Rewriter, derive
from eightfold.statistics import Histogram


@dataclass(frozen=True, eq=False)
class _InPlace(Rewrite):
    @property
    def needs_placement(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class SetRange(_InPlace):
    """Overrides a tensor's calibrated min and max, and sets its `histogram` if one is given."""

    tensor: str
    low: float
    high: float
    histogram: Histogram | None = None

    def apply(self, rewriter: Rewriter) -> None:
        rewriter.statistics.set_range(self.tensor, self.low, self.high)
        if self.histogram:
            rewriter.statistics.histograms[self.tensor] = self.histogram


@dataclass(frozen=True, eq=False)
class MarkUncalibrated(Rewrite):
    """Tells placement that these nodes can have no static range."""

    nodes: set[str]

    def apply(self, rewriter: Rewriter) -> None:
        rewriter.float_graph.uncalibrated |= self.nodes


@dataclass(frozen=True, eq=False)
class ShiftBias(_InPlace):
    """Adds `shift` to a layer's bias, if the layer can have a bias."""

    layer: str
    shift: Array

    def apply(self, rewriter: Rewriter) -> None:
        if slot := bias_slot(rewriter.weights(self.layer)):
            old = constant_of(input_of(*slot))
            bias = self.shift if old is None else old + self.shift.reshape(old.shape)
            rewriter.set_constant(*slot, bias, "bias")


@dataclass(frozen=True, eq=False)
class RoundWeights(_InPlace):
    """Replaces the weights of `site` by the values of `codes`, which has a row for each channel."""

    site: Site
    codes: Array

    def rows(self, weights: Weights) -> Array:
        rows = np.empty(self.codes.shape, np.float32)
        for part in slabs(rows):
            scale, zero_point = row_qparams(self.site, weights, part)
            rows[part] = (self.codes[part] - zero_point) * scale
        return rows

    def apply(self, rewriter: Rewriter) -> None:
        weights = rewriter.weights(self.site.layer)
        derive(weights.value, partial(self._dequantized_weights, weights))

    def _dequantized_weights(self, weights: Weights, _: Array) -> Array:
        return weights.from_rows(self.rows(weights))


@dataclass(frozen=True, eq=False)
class ShareWeights(_InPlace):
    """Gives an embedding `table` the weights of the layer `head`, so that one copy serves both."""

    table: str
    head: str

    def apply(self, rewriter: Rewriter) -> None:
        table = rewriter.weights(self.table)
        rewriter.set_constant(table.node, table.index, rewriter.weights(self.head).rows(), "table")


@dataclass(frozen=True, eq=False)
class TransposeWeights(_InPlace):
    """Stores the weights of a Gemm with transB as (inputs, outputs)."""

    layer: str

    def apply(self, rewriter: Rewriter) -> None:
        weights = rewriter.weights(self.layer)
        rewriter.set_constant(weights.node, weights.index, weights.rows().T, "weight")
        del weights.node.attributes["transB"]
