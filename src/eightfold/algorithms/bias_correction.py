"""Bias correction (Nagel et al., 2019): adds (W - quantized W) @ mean(x) to each layer's bias.

That cancels the mean error that quantizing the weights adds to each output channel.
"""

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import Editor, Use, constant_of, input_of, operator_of, sole_consumer
from eightfold.graph.weights import BIAS, Weights, row_qparams, slabs, weighted_layers
from eightfold.passes import Draft
from eightfold.statistics import Moments


def correct_biases(draft: Draft, calibration: Calibration) -> Draft:
    """Correct each layer's bias for its weights being rounded to the nearest code."""
    editor = Editor(draft.graph.graph)
    for weights, site, _ in weighted_layers(draft.graph, draft.plan):
        if (moments := draft.statistics.moments.get(site.layer)) and bias_slot(weights):
            rows, shifts = weights.rows(), []
            for part in slabs(rows):
                qparams = row_qparams(site, weights, part)
                error = rows[part] - arithmetic.fake_quantize(rows[part], *qparams, site.format)
                shifts.append(mean_output(weights, error, moments, part))
            shift_bias(weights, np.concatenate(shifts), editor)
    return draft


def mean_output(
    weights: Weights, rows: Array, moments: Moments, part: slice = slice(None)
) -> Array:
    """The mean of the channels in `part`, were their weights `rows` and their bias zero."""
    groups, channels = weights.groups, weights.shape[weights.axis]
    mean = (moments.total / moments.count).astype(np.float32)
    by_group = mean.reshape(-1, groups, weights.input_channels).swapaxes(0, 1).reshape(groups, -1)
    if groups == 1:
        return np.asarray(rows @ by_group[0])
    group_of = np.arange(channels)[part] // (channels // groups)
    return np.asarray(np.einsum("ok,ok->o", rows, by_group[group_of]))


def bias_slot(weights: Weights) -> Use | None:
    """Where the layer's bias is, or can go. A MatMul's is in the Add after it, if there is one."""
    if weights.node.op_type != "MatMul":
        return (weights.node, BIAS) if weights.takes_bias else None
    add = sole_consumer(weights.node.outputs[0])
    splits_heads = operator_of(add) == "Reshape"
    if add and splits_heads:
        add = sole_consumer(add.outputs[0])
    if add is None or operator_of(add) != "Add":
        return None
    channels = weights.shape[1]
    for index, bias in enumerate(map(constant_of, add.inputs)):
        if bias is not None and bias.size == channels:
            trailing = np.squeeze(bias).shape if splits_heads else (channels,)
            if bias.shape[-len(trailing) :] == trailing:
                return add, index
    return None


def shift_bias(weights: Weights, shift: Array, editor: Editor) -> None:
    if slot := bias_slot(weights):
        old = constant_of(input_of(*slot))
        editor.set_constant(*slot, shift if old is None else old + shift.reshape(old.shape), "bias")
