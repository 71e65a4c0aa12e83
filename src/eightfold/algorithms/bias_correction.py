"""Bias correction (Nagel et al., 2019): adds (W - quantized W) @ mean(x) to each layer's bias.

That cancels the mean error that quantizing the weights adds to each output channel.
"""

from dataclasses import dataclass

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.graph.weights import Weights, bias_slot, row_qparams, slabs, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.rewrites.constants import ShiftBias
from eightfold.statistics import Moments


@dataclass(frozen=True)
class CorrectBiases(Pass):
    """Corrects each layer's bias for its weights being rounded to the nearest code."""

    def needs(self, draft: Draft) -> Watchlist:
        layers = weighted_layers(draft.graph, draft.plan)
        # Most language models have no biases, which saves them a pass over the data.
        unbiased = {site.layer for weights, site, _ in layers if not bias_slot(weights)}
        skipped = unbiased & draft.plan.per_token_layers
        return Watchlist(layers=draft.plan.weighted_layers - skipped)

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        for weights, site, _ in weighted_layers(draft.graph, draft.plan):
            moments = draft.statistics.moments.get(site.layer)
            if not (moments and bias_slot(weights)):
                continue
            rows, shifts = weights.rows(), []
            for part in slabs(rows):
                qparams = row_qparams(site, weights, part)
                error = rows[part] - arithmetic.fake_quantize(rows[part], *qparams, site.format)
                shifts.append(mean_output(weights, error, moments, part))
            yield ShiftBias(site.layer, np.concatenate(shifts))


def mean_output(
    weights: Weights, rows: Array, moments: Moments, part: slice = slice(None)
) -> Array:
    """The mean output of the channels in `part`, with `rows` as the weights and no bias."""
    groups, channels = weights.groups, weights.shape[weights.axis]
    mean = (moments.total / moments.count).astype(np.float32)
    by_group = mean.reshape(-1, groups, weights.input_channels).swapaxes(0, 1).reshape(groups, -1)
    if groups == 1:
        return np.asarray(rows @ by_group[0])
    group_of = np.arange(channels)[part] // (channels // groups)
    return np.asarray(np.einsum("ok,ok->o", rows, by_group[group_of]))
