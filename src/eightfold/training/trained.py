"""The trained state of each quantizer, in NumPy: the input of `readback`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array, Format
from eightfold.graph.editing import constant_of, name_of, operand
from eightfold.graph.float_graph import FloatGraph, SmoothingKey
from eightfold.graph.weights import Weights
from eightfold.plan import Site
from eightfold.quanters import QuanterFactory
from eightfold.training.arithmetic import BatchNorm, Folded, WeightRounding
from eightfold.training.quantizers import WeightQuantizer

_ONE = np.ones(1, np.float32)


@dataclass(frozen=True)
class TrainedActivation:
    """A trained activation site with its qparams, smoothing scale (`gain`) and Clip ceiling."""

    site: Site
    gain: Array | None = None
    ceiling: Array | None = None


@dataclass(frozen=True)
class TrainedWeights:
    """A layer's trained weight qparams, with its smoothing scales and bias correction.

    `factor` is that of the folding that training simulated, times `output_gain`.
    """

    format: Format
    scale: Array
    zero_point: Array
    factor: Array
    input_gain: Array | None = None
    output_gain: Array | None = None
    bias_shift: Array | None = None

    def for_table(self) -> TrainedWeights:
        """The trained qparams for an embedding table that is tied to this output head."""
        return replace(self, output_gain=None, bias_shift=None)


class GraphLayers:
    """Computes what weight quantizers do, on the arrays of a graph that is not yet folded."""

    def __init__(self, graph: FloatGraph) -> None:
        self._nodes = {name_of(node): node for node in graph.graph}

    def weights(self, node: str) -> Weights:
        weights = Weights.of(self._nodes[node])
        assert weights is not None
        return weights

    def first_adjustment(self, quantizer: WeightQuantizer, quanter: QuanterFactory) -> Array:
        rounding, folded = self._rounding(quantizer)
        columns = self.weights(quantizer.node).rows().T
        return rounding.first_adjustment(columns, folded.factor, quanter)

    def trained(
        self,
        quantizer: WeightQuantizer,
        input_scale: Array | None,
        steps: Array,
        rows: Array | None = None,
    ) -> TrainedWeights:
        """The layer's trained qparams. Any `rows` replace the graph's weights, except at NaNs."""
        weights, parts = self.weights(quantizer.node), quantizer.parts
        rounding, folded = self._rounding(quantizer)
        if rows is not None:
            rows = np.where(np.isnan(rows), weights.rows(), rows).astype(np.float32)
        rows = weights.rows() if rows is None else rows
        if "input_gain" in parts:
            rows = rows / by_row(parts["input_gain"], weights)
        adjustment = steps[slice(*quantizer.steps)] if quantizer.steps else parts.get("adjustment")
        qparams = rounding.qparams(rows.T, folded, adjustment, input_scale)
        simulated = map(parts.get, ("input_gain", "output_gain", "bias_shift"))
        return TrainedWeights(quantizer.format, *qparams, folded.factor, *simulated)

    def _rounding(self, quantizer: WeightQuantizer) -> tuple[WeightRounding, Folded]:
        weights, norm = self.weights(quantizer.node), None
        if quantizer.normalization:
            node = self._nodes[quantizer.normalization]
            gamma, beta, mean, variance = map(constant_of, node.inputs[1:])
            norm = BatchNorm(
                mean, variance, gamma, beta, node.attributes.get_float("epsilon", 1e-5)
            )
        bias = weights.bias
        bias = np.zeros(weights.shape[weights.axis], np.float32) if bias is None else bias
        rounding = quantizer.rounding(quantizer.parts.get, np)
        return rounding, rounding.folded(bias, norm)


def by_row(scales: Array, weights: Weights) -> Array:
    """A value for each input channel, shaped to multiply `weights.rows()`."""
    channels, groups = weights.shape[weights.axis], weights.groups
    taps = int(np.prod(weights.shape)) // (channels * weights.input_channels)
    by_group = np.tile(scales.reshape(groups, -1), taps)
    return by_group if groups == 1 else np.repeat(by_group, channels // groups, axis=0)


class TrainedSmoothing:
    """The smoothing scales that training simulated, to compare with those that a graph has.

    They are read from the quantizers' variables, so they hold however the weights were restored.
    """

    def __init__(
        self, activations: Sequence[TrainedActivation], weights: Mapping[str, TrainedWeights]
    ) -> None:
        self._activations, self._weights = activations, weights

    def missing(self, graph: FloatGraph) -> dict[SmoothingKey, Array]:
        """What the graph's `smoothing` must still be multiplied by, wherever that is not one."""
        nodes: dict[str, ir.Node] = {name_of(node): node for node in graph.graph}
        wanted: dict[SmoothingKey, Array | None] = {}
        for each in self._activations:
            tensor = each.site.tensor
            for edge in each.site.edges[:1]:
                name, index = graph.moved_edges.get(edge, [edge])[0]
                tensor = name_of(operand(nodes[name], index))
            wanted |= {("tensor", tensor): each.gain, ("ceiling", tensor): each.ceiling}
        for name, own in self._weights.items():
            wanted |= {("input", name): own.input_gain, ("output", name): own.output_gain}
        ratios = {
            key: (_ONE if scales is None else scales) / graph.smoothing.get(key, _ONE)
            for key, scales in wanted.items()
        }
        return {key: ratio for key, ratio in ratios.items() if not np.allclose(ratio, 1, 1e-4, 0)}
