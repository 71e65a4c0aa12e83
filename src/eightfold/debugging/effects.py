"""Measures what each layer's rounding alone does to the model's output, on few samples.

All layers are tried on one or two samples, and only the worst go on to more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.debugging.anatomy import Layer
from eightfold.debugging.survey import Survey
from eightfold.debugging.switchboard import Rounding, Switchboard
from eightfold.progress import track
from eightfold.runtime.prediction import Predict

_FINALISTS = 3
_SUSPECTS = 3
_SECOND_ROUND_LAYERS = 8
_SECOND_ROUND_SAMPLES = 6


@dataclass
class Effect:
    """Noise at the output, relative to the signal there, with only one layer rounded.

    Attributes:
        parts: For the worst layers, the noise of the weights alone (`None`) and of each range.
    """

    noise: float = 0
    samples: int = 0
    parts: dict[Rounding | None, float] = field(default_factory=dict)


def measure_effects(
    survey: Survey, untouched: Predict, checkpoint: Callable[[], None]
) -> dict[Layer, Effect]:
    """`checkpoint` is called between runs, and may raise to stop the work."""
    race = _Race(survey, untouched, checkpoint)
    layers = [layer for layer in survey.layers if layer.constants or layer.ranges]
    count = len(race.rows)
    race.advance(layers, 2 if count >= 16 else 1)
    # One sample can miss a fault that only some samples show, but the survey saw them all.
    suspects = sorted(layers, key=lambda layer: _local_sqnr(survey, layer))[:_SUSPECTS]
    second = min(_SECOND_ROUND_SAMPLES, count)
    race.advance([*race.leaders(_SECOND_ROUND_LAYERS), *suspects], second)
    while behind := [x for x in race.leaders(_FINALISTS) if race.effects[x].samples < count]:
        race.advance(behind, count)
    for layer in race.leaders(_FINALISTS):
        race.take_apart(layer, second)
    return race.effects


def _local_sqnr(survey: Survey, layer: Layer) -> float:
    ranges = (survey.ranges[r].rounding.sqnr for r in layer.ranges if r.grid)
    return min([survey.layers[layer].own.sqnr, *ranges])


class _Race:
    def __init__(self, survey: Survey, untouched: Predict, checkpoint: Callable[[], None]) -> None:
        self.rows, self._checkpoint = survey.kept.rows(), checkpoint
        self._board = Switchboard(survey.anatomy)
        self._collapsed = [d.collapsed_slices() for d in survey.fidelity.outputs.values()]
        exact = self._board.rounding(())
        self._exact = [self._views(exact, row) for row in self.rows]
        signal = np.sum([[_energy(view) for view in views] for views in self._exact], axis=0)
        self._signal = np.where(signal > 0, signal, np.inf)
        self._file_noise = np.array(self._noises(untouched, range(len(self.rows))))
        self.effects = {layer: Effect() for layer in survey.layers}
        self._noise: dict[Layer, list[Array]] = {layer: [] for layer in survey.layers}

    def leaders(self, count: int) -> list[Layer]:
        tried = (layer for layer, effect in self.effects.items() if effect.samples)
        return sorted(tried, key=lambda layer: -self.effects[layer].noise)[:count]

    def advance(self, layers: Sequence[Layer], samples: int) -> None:
        for layer in track(layers, "Ranking", len(layers)):
            noise = self._noise[layer]
            if len(noise) < samples:
                model = self._board.rounding([*layer.constants, *layer.ranges])
                noise += self._noises(model, range(len(noise), samples))
                self.effects[layer] = Effect(self._estimate(noise), samples)

    def take_apart(self, layer: Layer, samples: int) -> None:
        groups: dict[Rounding | None, Sequence[Rounding]] = {r: [r] for r in layer.ranges}
        if layer.constants:
            groups[None] = layer.constants
        effect = self.effects[layer]
        if len(groups) == 1:
            effect.parts = dict.fromkeys(groups, effect.noise)
            return
        for part, roundings in groups.items():
            noises = self._noises(self._board.rounding(roundings), range(samples))
            effect.parts[part] = self._estimate(noises)

    def _estimate(self, noises: list[Array]) -> float:
        """Some samples are far more sensitive than others, which the file's own noise shows."""
        seen, whole = self._file_noise[: len(noises)].sum(axis=0), self._file_noise.sum(axis=0)
        plain = np.full_like(seen, len(self.rows) / len(noises))
        factor = np.divide(whole, seen, plain, where=seen > 0)
        return float(np.max(np.sum(noises, axis=0) * factor / self._signal))

    def _noises(self, model: Predict, positions: range) -> list[Array]:
        noises = []
        for position in positions:
            pairs = zip(self._exact[position], self._views(model, self.rows[position]), strict=True)
            noises.append(np.array([_distance(exact, view) for exact, view in pairs]))
        return noises

    def _views(self, model: Predict, row: Batch) -> list[Array]:
        """Each output, and each slice that has collapsed, which the whole output would hide."""
        self._checkpoint()
        outputs = row.real_rows(model(row))
        views = [x for x in outputs if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]
        for output, collapsed in zip(outputs, self._collapsed, strict=True):
            if collapsed:
                axis, positions = collapsed
                views.append(output.take(positions, axis, mode="clip"))
        return views


def _energy(x: Array) -> float:
    return float(np.square(x[np.isfinite(x)], dtype=float).sum())


def _distance(exact: Array, actual: Array) -> float:
    if exact.shape != actual.shape:
        return _energy(exact)
    finite = np.isfinite(exact)
    return _energy(np.nan_to_num(actual[finite].astype(np.float32)).astype(float) - exact[finite])
