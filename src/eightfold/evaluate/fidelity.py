"""`Fidelity`: the one comparison of two models' outputs, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.masks import Masks, Padding
from eightfold.data import Batch
from eightfold.evaluate import verdicts
from eightfold.evaluate.class_scores import ClassScores, Share
from eightfold.evaluate.metrics import Distance, is_numeric
from eightfold.evaluate.output_roles import (
    is_named_as_embedding,
    is_named_as_scores,
    is_named_as_signal,
    may_hold_probabilities,
    may_hold_unlike_parts,
    scored_output,
    vocabulary_sizes,
)
from eightfold.evaluate.ranked_rows import Matched, RankedRows
from eightfold.evaluate.verdicts import MOST_MISMATCHED, Judgement, Measure, Reading, counted
from eightfold.graph.states import state_links, state_outputs
from eightfold.graph.storage import output_names


class Fidelity:
    """Accumulates every accuracy metric of one model against another, and judges the result.

    Args:
        states: The outputs that are measured, but set no headline figure. `of` finds them.

    Attributes:
        outputs: Each output's own figures, by name.
    """

    def __init__(self, output_names: Sequence[str], states: Collection[str] = ()) -> None:
        self.outputs = {name: Distance(is_state=name in states) for name in output_names}
        self._scored = scored_output([name for name in output_names if name not in states])
        self._masks: Masks | None = None
        self._ranked: RankedRows | None = None
        self._vocabularies: Collection[int] = ()
        self._is_streamed = False
        self._missed_rows = np.zeros(3)  # Sums of `Matched.missed`, `.weight` and `.rows`.
        self._class_scores = {
            name: ClassScores(name)
            for name, distance in self.outputs.items()
            if name == self._scored or (is_named_as_scores(name) and not distance.is_state)
        }
        self.samples = 0

    @classmethod
    def of(cls, float_model: ir.Model, masks: Masks | None = None) -> Fidelity:
        """A `Fidelity` for a model, with each output's role read from its name, shape and op."""
        names = output_names(float_model)
        fidelity = cls(names, state_outputs(float_model))
        for name in fidelity._class_scores:
            shape = float_model.graph.outputs[names.index(name)].shape or ()
            dynamic = tuple(axis for axis, size in enumerate(shape) if not isinstance(size, int))
            fidelity._class_scores[name] = ClassScores(name, dynamic)
        for name, value in zip(names, float_model.graph.outputs, strict=True):
            fidelity.outputs[name].is_of_one_kind = not may_hold_unlike_parts(value)
            fidelity.outputs[name].may_be_probabilities = may_hold_probabilities(value)
        fidelity._masks, fidelity._ranked = masks, RankedRows(float_model)
        fidelity._vocabularies = vocabulary_sizes(float_model)
        fidelity._is_streamed = bool(state_links(float_model))
        return fidelity

    def add(
        self,
        expected: Sequence[Array],
        actual: Sequence[Array],
        labels: Array | None,
        batch: Batch | None = None,
    ) -> None:
        """Add one batch's outputs. With the `batch`, samples come first and padding is left out."""
        axes = batch.output_axes(expected) if batch else [0] * len(expected)
        padding = Padding(self._masks, batch.real_feeds) if self._masks and batch else None
        matched = self.matched(expected, actual)
        self._missed_rows += (matched.missed, matched.weight, matched.rows)
        outputs = zip(self.outputs.items(), matched.expected, matched.actual, axes, strict=True)
        for index, ((name, distance), a, b, axis) in enumerate(outputs):
            if not (is_numeric(a) and is_numeric(b)):
                continue
            if a is not expected[index]:
                distance.is_ranked = True
                distance.add(a, b)
                continue
            if axis == 1 and b.ndim > 1:
                a, b = a.swapaxes(0, 1), b.swapaxes(0, 1)
            tokens = padding.in_output(a) if padding else None
            distance.add(a, b, tokens)
            if name in self._class_scores and not is_named_as_signal(name):
                own_labels = labels if name == self._scored else None
                self._class_scores[name].add(a, b, own_labels, tokens)

    def matched(self, expected: Sequence[Array], actual: Sequence[Array]) -> Matched:
        if self._ranked:
            return self._ranked.match(expected, actual)
        return Matched(list(expected), list(actual))

    def judgement(self) -> Judgement:
        readings = [x for name in self.headline for x in self._output_metric_readings(name)]
        missed, weight, rows = self._missed_rows.tolist()
        if weight:
            name = next(name for name, each in self.outputs.items() if each.is_ranked)
            rows = max(rows, weight)
            readings.append(counted(verdicts.RANKED_ROWS, name, rows * missed / weight, rows))
        if before := self.float_accuracy.hits:
            lost = max(before - self.accuracy.hits, 0)
            readings.append(counted(verdicts.ACCURACY, self._scored, lost, before))
        return Judgement(tuple(readings))

    def _output_metric_readings(self, name: str) -> Iterator[Reading]:
        """The metrics that suit one output's role, since SQNR compares poorly across models."""
        distance, scores = self.outputs[name], self._class_scores.get(name)
        # Waveforms whose lengths vary are misaligned even at equal length, so compare spectra.
        if (apart := distance.spectra.distance) is not None:
            yield Reading(verdicts.SPECTRUM, name, apart, apart, apart)
            return
        if (distance.mismatches.value or 0) > MOST_MISMATCHED or not distance.values:
            return

        def of_energy(measure: Measure, harm: float) -> Reading:
            factor = 10 ** (2 * min(distance.uncertainty, 100) / 10)
            harm = math.inf if math.isnan(harm) else harm
            return Reading(measure, name, harm, harm / factor, harm * factor)

        # An output that is zero in both models has 0 dB, but no harm.
        signal = of_energy(verdicts.SIGNAL, 10 ** (-distance.sqnr / 10) if distance.noise else 0)
        may_decide = distance.may_be_probabilities and not is_named_as_signal(name)
        if (whole := distance.whole) is None:  # Integers are classes, or else codes of a signal.
            same = scores.agreement if scores else Share()
            if same.count:
                yield counted(verdicts.LABELS, name, same.count - same.hits, same.count)
            elif not distance.is_ranked:
                yield signal
        elif scores and scores.classes and (scores.is_distribution or self._is_logits_output(name)):
            if scores.classes in self._vocabularies and scores.kl_divergence is not None:
                yield of_energy(verdicts.NEXT_TOKEN, scores.kl_divergence)
                yield of_energy(verdicts.ANY_NOISE, scores.centred_noise)
            else:
                yield scores.confidence()
                yield of_energy(verdicts.CLASS_NOISE, scores.centred_noise)
        elif may_decide and whole.is_decisive and not distance.is_ranked:
            yield from whole.decisions(name)
            if self._is_streamed:
                yield whole.decisions_at_any_threshold(name)
        elif is_named_as_embedding(name):
            yield of_energy(verdicts.COSINE, 1 - distance.cosine)
            # The readers of a hidden state also depend on its norm, which a cosine ignores.
            yield of_energy(verdicts.ANY_NOISE, signal.harm)
        else:
            yield signal
            for part in (parts := distance.parts()):
                yield from part.readings(name, distance.may_be_probabilities)
            # An unidentified vector may be class logits, so it must pass that limit too.
            if scores and scores.is_vector and not (parts or whole.is_in_unit_range):
                yield of_energy(verdicts.CLASS_NOISE, scores.centred_noise)

    def _is_logits_output(self, name: str) -> bool:
        """Whether an output holds class logits. Scores from 0 to 1 are taken as sigmoids'."""
        distance, scores = self.outputs[name], self._class_scores[name]
        if distance.whole is None or distance.whole.is_in_unit_range:
            return False
        is_known = is_named_as_scores(name) or scores.classes in self._vocabularies
        return is_known or (scores.is_vector and scores.is_zero_sum and not distance.parts())

    @property
    def _main_output_class_scores(self) -> ClassScores:
        return self._class_scores[self._scored]

    @property
    def headline(self) -> dict[str, Distance]:
        """The outputs that decide the verdict: no states, and integers only if none is float."""
        results = {name: each for name, each in self.outputs.items() if not each.is_state}
        return {name: each for name, each in results.items() if each.is_float} or results

    @property
    def is_comparable(self) -> bool:
        """Whether any of the `headline` outputs ever had the same shape in both models."""
        return bool(self._compared_output_distances())

    @property
    def is_representative(self) -> bool:
        """Whether `sqnr` covers enough of the data to be held against a threshold."""
        return self.is_comparable and self.length_mismatch <= MOST_MISMATCHED

    @property
    def is_out_of_step(self) -> bool:
        """Whether the model outputs waveforms of varying length, for which SQNR is meaningless."""
        return any(each.spectra.distance is not None for each in self.headline.values())

    @property
    def length_mismatch(self) -> float:
        """The largest share of batches in which a `headline` output's shapes differed."""
        return max(each.mismatches.value or 0.0 for each in self.headline.values())

    @property
    def sqnr(self) -> float:
        """The SQNR of the worst `headline` output, in dB. NaN unless `is_comparable`."""
        return min((each.sqnr for each in self._compared_output_distances()), default=math.nan)

    @property
    def uncertainty(self) -> float:
        """The standard error of `sqnr`, in dB."""
        worst = min(self._compared_output_distances(), key=lambda each: each.sqnr, default=None)
        return worst.uncertainty if worst else 0

    @property
    def cosine(self) -> float:
        return min((each.cosine for each in self._compared_output_distances()), default=math.nan)

    @property
    def agreement(self) -> Share:
        """Top-1 agreement on the one output that `scored_output` picks."""
        return self._main_output_class_scores.agreement

    @property
    def kl_divergence(self) -> float | None:
        return self._main_output_class_scores.kl_divergence

    @property
    def float_accuracy(self) -> Share:
        return self._main_output_class_scores.accuracies[0]

    @property
    def accuracy(self) -> Share:
        return self._main_output_class_scores.accuracies[1]

    def length_notes(self) -> list[str]:
        """A sentence for each output whose shape differed between the models."""
        return [
            f"The output {name!r} had another length than the float model's in "
            f"{each.mismatches.hits} of {each.mismatches.count} batches, which no SQNR counts. "
            "Judge it by a score of your own, with `evaluate`."
            for name, each in self.outputs.items()
            if each.mismatches.hits and not each.is_state
        ]

    def _compared_output_distances(self) -> list[Distance]:
        return [each for each in self.headline.values() if each.values]
