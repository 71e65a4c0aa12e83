"""Cancels the mean error that rounding the weights adds to each output channel."""

from __future__ import annotations

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.calibration.scales import weighted_layers
from eightfold.graph.editing import Editor, constant_of, operator_of, sole_consumer
from eightfold.graph.emit import weight_grid
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import BIAS, Weights
from eightfold.plan import Plan
from eightfold.statistics import Moments, Statistics


def correct_biases(graph: FloatGraph, plan: Plan, statistics: Statistics) -> None:
    editor = Editor(graph.graph)
    for weights, site, _ in weighted_layers(graph, plan):
        if moments := statistics.moments.get(site.layer):
            rounded = arithmetic.fake_quantize(
                weights.array, *weight_grid(site, weights), site.format
            )
            shift_bias(weights, mean_output(weights, weights.array - rounded, moments), editor)


def mean_output(weights: Weights, array: Array, moments: Moments) -> Array:
    """The mean of each channel, were the layer's weights `array` and its bias zero."""
    mean = (moments.total / moments.count).astype(np.float32)
    if weights.node.op_type != "Conv":
        return np.asarray(array @ mean if weights.axis == 0 else mean @ array)
    groups, channels = weights.groups, weights.input_channels
    kernels = array.reshape(groups, len(array) // groups, channels, -1)
    return np.einsum("goct,tgc->go", kernels, mean.reshape(-1, groups, channels)).ravel()


def shift_bias(weights: Weights, shift: Array, editor: Editor) -> None:
    """Add `shift` to the layer's bias. A MatMul's is the Add after it; without one, it has none."""
    if weights.takes_bias:
        bias = weights.bias
        editor.set_constant(weights.node, BIAS, shift if bias is None else bias + shift, "bias")
    elif (add := sole_consumer(weights.node.outputs[0])) and operator_of(add) == "Add":
        for index, bias in enumerate(map(constant_of, add.inputs)):
            if bias is not None and bias.shape[-1:] == shift.shape and shift.size > 1:
                editor.set_constant(add, index, bias + shift, "bias")
