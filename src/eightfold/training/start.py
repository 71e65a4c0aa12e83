"""Where training starts: the result of the post-training passes, in the terms of the user's model.

The user's weights are not rescaled. A gain g on a tensor is simulated as quantize(x g) / g, and on
the weights that read it as quantize(W / g) g. `gains.py` writes them into the trained graph.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from eightfold.algorithms.bias_correction import bias_slot
from eightfold.algorithms.qparams import activation_ranges
from eightfold.algorithms.tied_weights import tied_tables
from eightfold.arithmetic import Array, Format
from eightfold.calibration.collect import Calibration
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError
from eightfold.graph.editing import constant_of, input_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft
from eightfold.plan import Plan
from eightfold.quanters import Auto, MinMax

SMALLEST_GAIN = 1e-12
"""Folding a gain below this makes a channel dead: it ships as zeros."""


class Trainee(ABC):
    """A copy of the user's model, traced, which has no quantizers yet.

    Attributes:
        graph: Its float graph, not folded.
        calibration: The data, as that graph takes it.
        is_whole: Whether the graph has all the layers, and so can be written as a file.
    """

    graph: FloatGraph
    calibration: Calibration
    is_whole: bool

    @abstractmethod
    def place(self, config: Settings) -> Draft:
        """Fold a copy of the graph, and place the sites that training can reach."""

    @abstractmethod
    def without_gains(self, draft: Draft) -> Collection[str]:
        """The names of the sites whose quantizers could not simulate a gain for each channel."""

    @abstractmethod
    def attach(self, draft: Draft, start: Start | None) -> Any:
        """The QAT model, with a quantizer on each site of a draft that `place` gave."""


@dataclass(frozen=True)
class ActivationStart:
    """The range is that of the tensor times its `gain`, once a Clip has cut that at `ceiling`."""

    low: float
    high: float
    gain: Array | None = None
    ceiling: Array | None = None


@dataclass(frozen=True)
class WeightStart:
    """All is in the layer's own units, before anything is folded into it.

    Attributes:
        scale: For each channel, of the weights divided by `input_gain`. NaN if folding zeroes it.
        rows: The weights on the codes that GPTQ chose, a row for each channel.
        is_tied: Whether this table reads the codes of its head.
    """

    scale: Array
    input_gain: Array | None
    output_gain: Array | None
    bias_shift: Array | None
    rows: Array | None
    is_tied: bool


@dataclass(frozen=True)
class Start:
    """`activations` is by site, and `weights` by node."""

    activations: dict[str, ActivationStart]
    weights: dict[str, WeightStart]
    repairs: tuple[str, ...]

    @classmethod
    def between(cls, placed: Draft, final: Draft, repairs: Sequence[str] = ()) -> Start:
        """What the passes did to make `final` of `placed`."""
        gains, tensors = final.graph.gains, {site.name: site.tensor for site in final.plan.sites}
        activations = {
            name: ActivationStart(
                *ends, gains.get(("tensor", tensors[name])), gains.get(("ceiling", tensors[name]))
            )
            for name, ends in activation_ranges(final.plan, final.statistics).items()
        }
        before = {site.layer: x for x, site, _ in weighted_layers(placed.graph, placed.plan)}
        folded, tied, weights = placed.graph.folded_gains(), tied_tables(final), {}
        for after, site, _ in weighted_layers(final.graph, final.plan):
            name, old = site.layer, before[site.layer]
            inputs, outputs = gains.get(("input", name)), gains.get(("output", name))
            outer = 1 if outputs is None else outputs
            fold = np.broadcast_to(folded.get(name, 1), old.shape[old.axis])
            undo = 1 / np.where(np.abs(fold) < SMALLEST_GAIN, np.nan, fold)
            shift = np.nan_to_num((_bias_of(after) / outer - _bias_of(old)) * undo)
            rows = None
            if final.config.effort == "high" and name in final.statistics.moments:
                rows = after.rows() * np.reshape(undo / outer, (-1, 1))
                rows = rows if inputs is None else rows * by_row(inputs, old)
            scale = site.qparams[0] * np.abs(undo) / outer
            weights[name] = WeightStart(scale, inputs, outputs, shift, rows, name in tied)
        return cls(activations, weights, tuple(repairs))


def by_row(gain: Array, weights: Weights) -> Array:
    """A value for each input channel, shaped to multiply `weights.rows()`."""
    channels, groups = weights.shape[weights.axis], weights.groups
    taps = int(np.prod(weights.shape)) // (channels * weights.input_channels)
    by_group = np.tile(gain.reshape(groups, -1), taps)
    return by_group if groups == 1 else np.repeat(by_group, channels // groups, axis=0)


def _bias_of(weights: Weights) -> Any:
    bias = constant_of(input_of(*slot)) if (slot := bias_slot(weights)) else None
    return 0 if bias is None else bias.ravel()


def kept_plain(plan: Plan, sites: Collection[str]) -> Plan:
    """The plan with a quanter on `sites` that no pass rescales."""
    return plan.updated(
        replace(site, quanter=MinMax(**site.quanter.settings()))
        for site in plan.sites
        if site.name in sites and isinstance(site.quanter, Auto)
    )


def require_trainable(format: Format) -> None:
    if format.dynamic or format.block_size:
        raise ConfigError(f"Training cannot simulate {format}. Use `quantize` for that format.")
