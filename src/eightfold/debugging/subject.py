"""A quantized model under examination, paired with its float model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from eightfold.config import QuantConfig
from eightfold.data import Batch, Dataset, Source
from eightfold.debugging.anatomy import Anatomy
from eightfold.debugging.effects import measure_effects
from eightfold.debugging.findings import Finding, findings_of
from eightfold.debugging.options import QuantizationDebugOptions
from eightfold.debugging.survey import Survey
from eightfold.debugging.tallies import WeightTally
from eightfold.debugging.twin import float_twin, open_session
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.models import is_keras
from eightfold.pipeline import convert, open_quantized
from eightfold.result import QuantizedModel
from eightfold.runtime.fidelity import Fidelity
from eightfold.runtime.prediction import Predict, predictor, shared_inputs, with_outputs_of
from eightfold.runtime.session import UNFUSED

_KERNEL_SAMPLES = 4
_SAME_FUNCTION_DB = 50.0
_PLAIN_ROUNDING = 0.5  # The most rmse/scale that rounding to the nearest code can leave.


@dataclass
class Subject:
    """A file, its float model, and the data that both run on.

    Attributes:
        config: What the file was made with, as far as that is known.
        twin_is_exact: Whether the file, with every rounding undone, is the float model.
    """

    float_model: ir.Model
    quantized: ir.Model
    anatomy: Anatomy
    config: QuantConfig
    dataset: Dataset
    twin_is_exact: bool = True
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, source: FloatGraph, given: Any, data: Source, config: QuantConfig | None = None
    ) -> Subject:
        given = convert(given) if is_keras(given) else given
        quantized, origin = with_outputs_of(source.model, open_quantized(given)), source
        dataset = Dataset(data, shared_inputs(source.model, quantized))
        if isinstance(given, QuantizedModel):
            config = config or given.config
            if given.plan.is_trained:
                # Its weights were rounded from its own trained ones, not from the float model's.
                origin = FloatGraph(given._float_model, source.scopes, source.layers)
        anatomy = Anatomy(origin, quantized)
        config = config or QuantConfig(
            target=anatomy.plan.target if anatomy.plan else "onnxruntime"
        )
        subject = cls(source.model, quantized, anatomy, config, dataset)
        if not (isinstance(given, QuantizedModel) and given._float_model is source.model):
            subject._check_twin(next(dataset.rows_of(next(iter(dataset)))), origin is source)
        return subject

    def survey(self, options: QuantizationDebugOptions, whole_batches: bool = False) -> Survey:
        survey = Survey(self.anatomy, options)
        exact = None if self.twin_is_exact else _predictor(self.float_model)
        survey.run(self.dataset, whole_batches, _predictor(self.quantized), exact)
        return survey

    def rank(self, survey: Survey, checkpoint: Callable[[], None] = lambda: None) -> list[Finding]:
        effects = measure_effects(survey, _predictor(self.quantized), checkpoint)
        return findings_of(survey, effects, self.config)

    def kernel_loss(self, survey: Survey) -> float:
        """The dB that this CPU's fused kernels lose against the file's own arithmetic."""
        names, rows = list(survey.fidelity.outputs), survey.kept.rows()[:_KERNEL_SAMPLES]
        expected = list(map(_predictor(self.float_model), rows))

        def sqnr(settings: Mapping[str, str]) -> float:
            actual, fidelity = _predictor(self.quantized, settings), Fidelity(names)
            for row, outputs in zip(rows, expected, strict=True):
                fidelity.add(outputs, actual(row), None)
            return fidelity.sqnr

        return sqnr(UNFUSED) - sqnr({})

    def _check_twin(self, row: Batch, uses_float_weights: bool) -> None:
        plan = self.anatomy.plan
        is_trained = plan is not None and plan.is_trained
        if is_trained and uses_float_weights:
            tallies = (WeightTally.of(x.weights) for x in self.anatomy.layers if x.weights)
            if any(tally and tally.rmse_over_scale > _PLAIN_ROUNDING for tally in tallies):
                self.anatomy.forget_weights()
        fidelity = Fidelity([name_of(value) for value in self.float_model.graph.outputs])
        expected = _predictor(self.float_model)(row)
        fidelity.add(expected, _predictor(float_twin(self.anatomy).finish())(row), None)
        self.twin_is_exact = fidelity.sqnr > _SAME_FUNCTION_DB
        if not self.twin_is_exact:
            why = (
                "Training has moved its weights" if is_trained else "Check that it is the right one"
            )
            self.notes.append(
                "Even with its roundings undone, the file is not the float model "
                f"({fidelity.sqnr:.1f} dB on the first sample). {why}. The layers' figures count "
                "rounding only."
            )


def _predictor(model: ir.Model, settings: Mapping[str, str] | None = None) -> Predict:
    return predictor(model, open_session(model, settings))
