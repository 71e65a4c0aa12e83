"""Per-token rounding, for the layers of a language model.

One token of a language model can be a thousand times as large as the next, and a few of its
channels a hundred times as large as the rest. So each token gets a scale of its own (ZeroQuant, Yao
et al., 2022). Where that is not enough, three rewrites even out the channels:

- their means move to the bias (Outlier Suppression+, Wei et al., 2023);
- they are smoothed by s = sqrt(rms(W) / rms(x)) (SmoothQuant, Xiao et al., 2023);
- a Hadamard rotation spreads any outlier over many of them (QuaRot, Ashkboos et al., 2024).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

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
from eightfold.rewrites.tokens import (
    CenterInputs,
    NormalizeTokens,
    RotateInputs,
    RotateTable,
    rotated,
)
from eightfold.rewrites.windows import MultiplyFrames

_CODES = Format(signed=True, symmetric=True, narrow=True)
_SAMPLED_TOKENS, _SAMPLED_OUTPUTS = 48, 128  # Enough to measure a layer's noise to a tenth.
_TINY = 1e-30


@dataclass(frozen=True)
class CutFrames(Pass):
    """Makes each per-token 1-D convolution a matrix product, whose tokens are its frames."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        wanted = draft.plan.per_token_layers
        for node in list(draft.graph.graph):
            if node.name in wanted and node.op_type == "Conv":
                yield MultiplyFrames(name_of(node))


@dataclass(frozen=True)
class ScaleTokens(Pass):
    """Gives each token a scale of its own, in the layers whose quanter asks for that."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        readers = [
            site.layer
            for _, site, source in weighted_layers(draft.graph, draft.plan)
            # The runtime's own kernel finds the scales of blocks.
            if source and source.format.is_per_token and not source.format.block_size
        ]
        if readers:
            yield NormalizeTokens(readers)


@dataclass(frozen=True)
class SpreadOutliers(Pass):
    """Centers, smooths and rotates the inputs of per-token layers, where their noise shows it pays.

    Attributes:
        size: How many channels a rotation mixes. It costs that many multiplications a channel.
        least_gain: How many times less noise a new operator must leave, to be worth its time.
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
            # A head's noise goes straight into the KL divergence, however small beside its logits.
            is_head = any(x.shape[0] == layers[0].shape[layers[0].axis] for x in tables)
            # A convolution gets frames because the model is sensitive to it, however quiet it is.
            has_frames = draft.graph.role_of(layers[0].node) == "recast"
            settings = replace(self, quiet_noise=0) if is_head or has_frames else self
            best = settings.best(layers, tokens)
            names = [name_of(x.node) for x in layers]
            if best.scales is not None:
                yield ScaleInputs(best.scales, names, _can_fold_scales(layers))
                yield from (ScaleTable(table, best.scales) for table in tied)
            if best.mean is not None:
                yield CenterInputs(names, best.mean)
            if best.size:
                yield RotateInputs(names, best.size)
                yield from (RotateTable(table, best.size) for table in tied)

    def best(self, layers: list[Weights], tokens: _Tokens) -> _Choice:
        """The rewrites that pay, measured on a sample of the tokens and of the output channels."""
        size = self._rotation_size(layers)
        if not tokens.count:  # With no data to measure on, a rotation is the safe choice.
            return _Choice(size=size)
        weights = np.concatenate([_some(x.rows(), _SAMPLED_OUTPUTS) for x in layers])
        is_free = _can_fold_scales(layers)

        def best_around(mean: Array) -> tuple[_Choice, float]:
            scales, best = self._smoothing_scales(tokens.energy(mean), weights), _Choice()
            best = replace(best, mean=mean) if mean.any() else best
            smoothed = _Choice(scales, recordable(mean * scales) if mean.any() else None)
            noise, after = tokens.noise(weights, best), tokens.noise(weights, smoothed)
            if after < noise and (is_free or self._pays(noise, after)):
                best, noise = smoothed, after
            after = tokens.noise(weights, replace(best, size=size))
            return (replace(best, size=size), after) if self._pays(noise, after) else (best, noise)

        (plain, noise), (centered, after) = map(best_around, (0 * tokens.mean, tokens.mean))
        return centered if self._pays(noise, after) else plain

    def _pays(self, before: float, after: float) -> bool:
        return before > max(self.quiet_noise, self.least_gain * after)

    def _smoothing_scales(self, energy: Array, weights: Array) -> Array:
        inputs, outputs = (
            each + self.floor**2 * np.median(each) + _TINY
            for each in (energy, np.square(weights).mean(axis=0))
        )
        scales = (outputs / inputs) ** 0.25
        return recordable((scales / np.median(scales)).clip(2**-10, 2**10))

    def _rotation_size(self, layers: list[Weights]) -> int:
        """The largest rotation that divides the channels, or 0 if none is large enough to help."""
        size = int(np.gcd(self.size, layers[0].input_channels))
        return size if size >= 8 and all(rank_of(operand(x.node)) for x in layers) else 0


@dataclass(frozen=True)
class _Choice:
    """What happens to a layer's input, in order: `scales`, less `mean`, a rotation of `size`."""

    scales: Array | None = None
    mean: Array | None = None
    size: int = 0


class _Tokens:
    """The moments of each channel, and a sample of the tokens.

    Each token counts by the inverse of its energy, or the first of a text would drown all others.
    """

    def __init__(self, channels: int) -> None:
        self.count, self._weight = 0, 0.0
        self._total, self._squares = np.zeros(channels), np.zeros(channels)
        self._rows, self._draws = np.empty((0, channels), np.float32), np.empty(0)
        self._random = np.random.default_rng(0)

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, len(self._total))
        energies = np.square(rows, dtype=float).sum(axis=1)
        usable = (energies > 0) & np.isfinite(energies)
        rows, weights = rows[usable], 1 / energies[usable]
        self.count, self._weight = self.count + len(rows), self._weight + weights.sum()
        self._total += weights @ rows
        self._squares += weights @ np.square(rows, dtype=float)
        draws = np.concatenate([self._draws, self._random.random(len(rows))])
        kept = np.argsort(draws)[:_SAMPLED_TOKENS]
        self._rows, self._draws = np.concatenate([self._rows, rows])[kept], draws[kept]

    @property
    def mean(self) -> Array:
        return recordable(self._total / self._weight)

    def energy(self, around: Array) -> Array:
        spread = (
            self._squares - 2 * around * self._total + np.square(around, dtype=float) * self._weight
        )
        return np.asarray(spread.clip(0) / self._weight)

    def noise(self, weights: Array, choice: _Choice) -> float:
        """The error of the product with both sides rounded by row, as a share of its variance."""
        rows, lengths = self._rows, np.linalg.norm(self._rows, axis=1, keepdims=True)
        # What all the outputs share does not count, since a Softmax would ignore it.
        signal = ((rows - self.mean) / lengths @ weights.T).var(axis=1).mean()
        if choice.scales is not None:
            rows, weights = rows * choice.scales, weights / choice.scales
        if choice.mean is not None:
            rows = rows - choice.mean
        if choice.size:
            rows, weights = rotated(rows, choice.size), rotated(weights, choice.size)
        error = (_rounded(rows) @ _rounded(weights).T - rows @ weights.T) / lengths
        return float(error.var(axis=1).mean() / (signal + _TINY))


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


def _rounded(rows: Array) -> Array:
    peaks = arithmetic.peaks(rows.T)[:, None]
    scale, _ = arithmetic.qparams(-peaks, peaks, _CODES)
    return np.asarray(arithmetic.fake_quantize(rows, scale, 0, _CODES))
