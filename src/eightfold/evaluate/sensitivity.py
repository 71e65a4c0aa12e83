"""Sensitivity analysis: the noise at the model's output with only one layer quantized.

It uses successive halving: every layer is tried on one or two samples, and only the worst go on to
more. In a large model, group testing stands in for that first round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from eightfold.arithmetic import Array
from eightfold.calibration.masks import Padding
from eightfold.data import Batch
from eightfold.evaluate.group_testing import group_test
from eightfold.evaluate.layer_map import QuantizedLayer
from eightfold.evaluate.layer_statistics import LayerStatistics
from eightfold.evaluate.metrics import is_numeric, row_sums
from eightfold.evaluate.prediction import Predict
from eightfold.evaluate.switched_model import Quantizer, SwitchedModel
from eightfold.progress import track

_FINALISTS = 3
_SUSPECTS = 3
_SECOND_ROUND_LAYERS = 8
_SECOND_ROUND_SAMPLES = 6
_MOST_TRIED_ALONE = 64  # Up to this many layers, one run each costs under twice group testing.
_THINNING = 4  # A quick analysis takes one in this many of the samples that were kept.


@dataclass
class Sensitivity:
    """Noise at the output, relative to the signal there, with only one layer quantized.

    Attributes:
        samples: How many samples it was measured on. With none, `noise` is its share of a group's.
        parts: For the worst layers, the noise of the weights alone (`None`) and of each Q/DQ pair.
    """

    noise: float = 0
    samples: int = 0
    parts: dict[Quantizer | None, float] = field(default_factory=dict)


def measure_sensitivity(
    statistics: LayerStatistics,
    untouched: Predict,
    checkpoint: Callable[[], None],
    quick: bool = False,
) -> dict[QuantizedLayer, Sensitivity]:
    """Measure each layer's sensitivity: the output noise with only that layer quantized.

    Args:
        checkpoint: Called between runs. It may raise to stop the work.
        quick: Whether to take few runs, as for a large model, however few the layers are.
    """
    layers = [layer for layer in statistics.layers if layer.constants or layer.pairs]
    local = {layer: _local_sqnr(statistics, layer) for layer in layers}
    # One sample can miss a fault that only some samples show, but the statistics saw them all.
    suspects = sorted(layers, key=local.__getitem__)[:_SUSPECTS]
    rows = statistics.kept.rows()
    if layers and (quick or len(layers) > _MOST_TRIED_ALONE):
        rows = rows[: max(len(rows) // _THINNING, 2)]
        halving = _SuccessiveHalving(statistics, rows, untouched, checkpoint)
        halving.try_in_groups(layers, [10 ** (-local[layer] / 10) for layer in layers])
        halving.advance(suspects, len(rows))
        second = max(len(rows) // 2, 1)
    else:
        halving = _SuccessiveHalving(statistics, rows, untouched, checkpoint)
        halving.advance(layers, 2 if len(rows) >= 16 else 1)
        second = min(_SECOND_ROUND_SAMPLES, len(rows))
        halving.advance([*halving.leaders(_SECOND_ROUND_LAYERS), *suspects], second)
    found = halving.sensitivities
    while behind := [x for x in halving.leaders(_FINALISTS) if found[x].samples < len(rows)]:
        halving.advance(behind, len(rows))
    for layer in halving.leaders(_FINALISTS):
        halving.take_apart(layer, second)
    return found


def _quantizers_of(layer: QuantizedLayer) -> list[Quantizer]:
    return [*layer.constants, *layer.pairs]


def _local_sqnr(statistics: LayerStatistics, layer: QuantizedLayer) -> float:
    pairs = (statistics.pairs[pair].error.sqnr for pair in layer.pairs if pair.qparams)
    return min([statistics.layers[layer].own.sqnr, *pairs])


class _SuccessiveHalving:
    def __init__(
        self,
        statistics: LayerStatistics,
        rows: list[Batch],
        untouched: Predict,
        checkpoint: Callable[[], None],
    ) -> None:
        self.rows, self._checkpoint, self._masks = rows, checkpoint, statistics.masks
        self._switched = SwitchedModel(statistics.layer_map)
        self._fidelity, names = statistics.fidelity, list(statistics.fidelity.outputs)
        self._parts = {
            names.index(name): distance.parts()
            for name, distance in self._fidelity.headline.items()
        }
        exact = self._switched.with_only(())
        self._exact = [self._run_model_on_row(exact, row) for row in self.rows]
        views = [self._views(at, outputs)[0] for at, outputs in enumerate(self._exact)]
        signal = np.sum([[_noise(x, np.zeros_like(x)) for x in each] for each in views], axis=0)
        self._signal = np.where(signal > 0, signal, np.inf)
        self._file_noise = np.array(self._noises(untouched, range(len(self.rows))))
        self.sensitivities = {layer: Sensitivity() for layer in statistics.layers}
        self._noise: dict[QuantizedLayer, list[Array]] = {layer: [] for layer in statistics.layers}

    def leaders(self, count: int) -> list[QuantizedLayer]:
        tried = (
            layer for layer, found in self.sensitivities.items() if found.samples or found.noise
        )
        return sorted(tried, key=lambda layer: -self.sensitivities[layer].noise)[:count]

    def advance(self, layers: Sequence[QuantizedLayer], samples: int) -> None:
        for layer in track(layers, "Ranking", len(layers)):
            noise = self._noise[layer]
            if len(noise) < samples:
                model = self._switched.with_only(_quantizers_of(layer))
                noise += self._noises(model, range(len(noise), samples))
                self.sensitivities[layer] = Sensitivity(self._estimate(noise), samples)

    def try_in_groups(self, layers: Sequence[QuantizedLayer], own_noise: Sequence[float]) -> None:
        def measure(positions: list[int]) -> float:
            group = [layers[position] for position in positions]
            quantizers = (q for x in group for q in _quantizers_of(x))
            noises = self._noises(self._switched.with_only(quantizers), range(1))
            if len(group) == 1:
                self._noise[group[0]] = noises
            return self._estimate(noises)

        for layer, noise in zip(layers, group_test(own_noise, measure), strict=True):
            self.sensitivities[layer] = Sensitivity(noise, len(self._noise[layer]))

    def take_apart(self, layer: QuantizedLayer, samples: int) -> None:
        groups: dict[Quantizer | None, Sequence[Quantizer]] = {pair: [pair] for pair in layer.pairs}
        if layer.constants:
            groups[None] = layer.constants
        sensitivity = self.sensitivities[layer]
        if len(groups) == 1:
            sensitivity.parts = dict.fromkeys(groups, sensitivity.noise)
            return
        for part, quantizers in groups.items():
            noises = self._noises(self._switched.with_only(quantizers), range(samples))
            sensitivity.parts[part] = self._estimate(noises)

    def _estimate(self, noises: list[Array]) -> float:
        """The relative noise on all rows, extrapolated from a few by the whole file's noise."""
        seen, whole = self._file_noise[: len(noises)].sum(axis=0), self._file_noise.sum(axis=0)
        plain = np.full_like(seen, len(self.rows) / len(noises))
        factor = np.divide(whole, seen, plain, where=seen > 0)
        return float(np.max(np.sum(noises, axis=0) * factor / self._signal))

    def _noises(self, model: Predict, positions: range) -> list[Array]:
        noises = []
        for position in positions:
            views = self._views(position, self._run_model_on_row(model, self.rows[position]))
            noises.append(np.array([_noise(*pair) for pair in zip(*views, strict=True)]))
        return noises

    def _run_model_on_row(self, model: Predict, row: Batch) -> list[Array]:
        self._checkpoint()
        return row.real_rows(model(row))

    def _views(self, position: int, outputs: list[Array]) -> tuple[list[Array], list[Array]]:
        """The judged outputs and output parts of one row: exact, and as in `outputs`."""
        matched = self._fidelity.matched(self._exact[position], outputs)
        padding = Padding(self._masks, self.rows[position].real_feeds)
        return self._judged(matched.expected, padding), self._judged(matched.actual, padding)

    def _judged(self, outputs: list[Array], padding: Padding) -> list[Array]:
        """Each headline output, and each small part of one, which the whole output would hide."""
        real = padding.outputs(outputs)
        views = [real[index] for index in self._parts if is_numeric(real[index])]
        for index, parts in self._parts.items():
            output = outputs[index]
            for part in parts:
                is_there = output.size and output.ndim > part.axis
                views.append(
                    output.take(part.channels, part.axis, mode="clip") if is_there else output
                )
        return views


def _noise(exact: Array, actual: Array) -> float:
    """The error energy of `actual`. If the shapes differ, it comes from the change in length."""
    if actual.shape != exact.shape:
        change = (actual.size - exact.size) / max(actual.size, exact.size, 1)
        return _noise(exact, np.zeros_like(exact)) * (change**2 or 1)
    return float(row_sums(exact.reshape(1, -1), actual.reshape(1, -1))[1, 0])
