"""Per-token rounding, for the layers of a language model.

One token of a language model can be a thousand times as large as the next, and a few of its
channels a hundred times as large as the rest. So each token gets a scale of its own (ZeroQuant, Yao
et al., 2022). Where that is not enough, the channels are smoothed by s = sqrt(rms(W) / rms(x))
(SmoothQuant, Xiao et al., 2023), and then mixed by a Hadamard rotation, which spreads an outlier
over many channels wherever it falls (QuaRot, Ashkboos et al., 2024).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from eightfold import arithmetic
from eightfold.algorithms.smoothquant import layers_sharing_scales
from eightfold.arithmetic import Array, Format
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import name_of, operand, rank_of
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.quanters import Auto
from eightfold.rewrites.base import recordable
from eightfold.rewrites.groups import by_input, group_before
from eightfold.rewrites.smoothing import ScaleInputs, ScaleTable
from eightfold.rewrites.tokens import NormalizeTokens, RotateInputs, RotateTable, rotated

_CODES = Format(signed=True, symmetric=True, narrow=True)
_SAMPLED_TOKENS, _SAMPLED_OUTPUTS = 48, 128  # Enough to measure a layer's noise to a tenth.
_TINY = 1e-30


@dataclass(frozen=True)
class ScaleTokens(Pass):
    """Gives each token a scale of its own, in the layers whose quanter asks for that."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        if wanted := draft.plan.per_token_layers:
            yield NormalizeTokens([name_of(x) for x in draft.graph.graph if x.name in wanted])


@dataclass(frozen=True)
class SpreadOutliers(Pass):
    """Smooths and rotates the inputs of per-token layers, where that pays by their measured noise.

    Attributes:
        size: How many channels a rotation mixes. It costs that many multiplications a channel.
        least_gain: How many times less noise a rotation must leave, to be worth its time.
        quiet_noise: A share of the signal's energy that is too small to spend time on.
        floor: No channel counts as quieter than this share of the median one, since a channel that
            is silent in calibration may fire on another language.
    """

    size: int = 32
    least_gain: float = 2
    quiet_noise: float = 2e-4
    floor: float = 0.5

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        if not (wanted := draft.plan.per_token_layers):
            return
        families = [
            layers
            for layers in layers_sharing_scales(draft)
            if all(x.node.name in wanted and _has_auto_weights(draft, x) for x in layers)
        ]
        tables = [x for x, _, _ in weighted_layers(draft.graph, draft.plan) if _is_table(x)]
        for layers, tokens in zip(families, _sample(families, draft, calibration), strict=True):
            # A table that is tied to these weights must change with them, to be stored once.
            tied = [name_of(table.node) for table in tables if _are_tied(table, layers[0])]
            names, (scales, size) = [name_of(x.node) for x in layers], self._best(layers, tokens)
            if scales is not None:
                yield ScaleInputs(scales, names, _can_fold_scales(layers))
                yield from (ScaleTable(table, scales) for table in tied)
            if size:
                yield RotateInputs(names, size)
                yield from (RotateTable(table, size) for table in tied)

    def _best(self, layers: list[Weights], tokens: _Tokens) -> tuple[Array | None, int]:
        """The smoothing scales and the size of the rotation, of those two that pay."""
        size = self._rotation_size(layers)
        if not tokens.count:  # With no data to measure on, a rotation is the safe choice.
            return None, size
        weights = np.concatenate([_some(x.rows(), _SAMPLED_OUTPUTS) for x in layers])
        rows, scales = tokens.rows, self._smoothing_scales(tokens, weights)
        noise, smoothed = _noise(rows, weights), _noise(rows * scales, weights / scales)
        smooths = smoothed < noise and (_can_fold_scales(layers) or self._pays(noise, smoothed))
        if smooths:
            rows, weights, noise = rows * scales, weights / scales, smoothed
        rotates = size and self._pays(noise, _noise(rotated(rows, size), rotated(weights, size)))
        return scales if smooths else None, size if rotates else 0

    def _pays(self, before: float, after: float) -> bool:
        return before > max(self.quiet_noise, self.least_gain * after)

    def _smoothing_scales(self, tokens: _Tokens, weights: Array) -> Array:
        inputs, outputs = (
            energy + self.floor**2 * np.median(energy) + _TINY
            for energy in (tokens.energy / tokens.count, np.square(weights).mean(axis=0))
        )
        scales = (outputs / inputs) ** 0.25
        return recordable((scales / np.median(scales)).clip(2**-10, 2**10))

    def _rotation_size(self, layers: list[Weights]) -> int:
        """The largest rotation that divides the channels, or 0 if none is large enough to help."""
        size = int(np.gcd(self.size, layers[0].input_channels))
        return size if size >= 8 and all(rank_of(operand(x.node)) for x in layers) else 0


class _Tokens:
    """The energy of each channel, and a sample of the tokens. Each token has a length of 1."""

    def __init__(self, channels: int) -> None:
        self.energy, self.count = np.zeros(channels), 0
        self.rows, self._draws = np.empty((0, channels), np.float32), np.empty(0)
        self._random = np.random.default_rng(0)

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, len(self.energy))
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        usable = ((lengths > 0) & np.isfinite(lengths))[:, 0]
        rows = rows[usable] / lengths[usable]
        self.energy += np.square(rows).sum(axis=0)
        self.count += len(rows)
        draws = np.concatenate([self._draws, self._random.random(len(rows))])
        kept = np.argsort(draws)[:_SAMPLED_TOKENS]
        self.rows, self._draws = np.concatenate([self.rows, rows])[kept], draws[kept]


def _sample(families: list[list[Weights]], draft: Draft, calibration: Calibration) -> list[_Tokens]:
    found = [_Tokens(layers[0].input_channels) for layers in families]
    inputs = [[*map(name_of, by_input(layers))] for layers in families]
    if calibration.dataset is None or not families:
        return found
    tensors = [name for names in inputs for name in names]
    for _, seen in calibration.stream(draft.graph, tensors, "Finding outliers"):
        for tokens, names in zip(found, inputs, strict=True):
            for name in names:
                tokens.add(seen[name])
        seen.clear()
    return found


def _has_auto_weights(draft: Draft, layer: Weights) -> bool:
    site = draft.plan.weight_site(name_of(layer.node))
    return site is not None and isinstance(site.quanter, Auto)


def _can_fold_scales(layers: list[Weights]) -> bool:
    return all(map(group_before, by_input(layers).values()))


def _is_table(layer: Weights) -> bool:
    return layer.node.op_type == "Gather" and rank_of(layer.node.outputs[0]) is not None


def _are_tied(table: Weights, head: Weights) -> bool:
    if table.shape != (head.shape[head.axis], head.input_channels):
        return False
    return np.array_equal(
        _some(table.rows(), _SAMPLED_OUTPUTS), _some(head.rows(), _SAMPLED_OUTPUTS)
    )


def _some(rows: Array, count: int) -> Array:
    return np.array(rows[:: -(-len(rows) // count)])


def _noise(tokens: Array, weights: Array) -> float:
    """The error of a product whose two sides are rounded by row, as a share of its variance."""
    exact = tokens @ weights.T
    error = _rounded(tokens) @ _rounded(weights).T - exact
    return float(np.square(error).mean() / (exact.var(axis=0).mean() + _TINY))


def _rounded(rows: Array) -> Array:
    peaks = arithmetic.peaks(rows.T)[:, None]
    scale, _ = arithmetic.qparams(-peaks, peaks, _CODES)
    return np.asarray(arithmetic.fake_quantize(rows, scale, 0, _CODES))
