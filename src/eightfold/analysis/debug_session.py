"""A quantized model under examination, paired with its float model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from eightfold.analysis.accumulators import WeightStatistics
from eightfold.analysis.layer_map import LayerMap
from eightfold.analysis.layer_statistics import LayerStatistics
from eightfold.analysis.metrics import Fidelity
from eightfold.analysis.reference_model import open_session, reference_model
from eightfold.analysis.remedies import Finding, findings_of
from eightfold.analysis.sensitivity import measure_sensitivity
from eightfold.backends.prediction import Predict, predictor, shared_inputs, with_outputs_of
from eightfold.config import QuantConfig
from eightfold.data import Batch, Dataset, Source
from eightfold.debugging.options import QuantizationDebugOptions
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import UNFUSED
from eightfold.models import is_keras
from eightfold.pipeline import convert, open_quantized
from eightfold.result import QuantizedModel

_KERNEL_SAMPLES = 4
_SAME_FUNCTION_DB = 50.0
_PLAIN_ROUNDING = 0.5  # The most rmse/scale that rounding to the nearest code can leave.


@dataclass
class DebugSession:
    """A file, its float model, and the data that both run on.

    Attributes:
        config: What the file was made with, as far as that is known.
        reference_is_exact: Whether the file, with every rounding undone, is the float model.
    """

    float_model: ir.Model
    quantized: ir.Model
    layer_map: LayerMap
    config: QuantConfig
    dataset: Dataset
    reference_is_exact: bool = True
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls, source: FloatGraph, given: Any, data: Source, config: QuantConfig | None = None
    ) -> DebugSession:
        given = convert(given) if is_keras(given) else given
        quantized, origin = with_outputs_of(source.model, open_quantized(given)), source
        dataset = Dataset(data, shared_inputs(source.model, quantized))
        if isinstance(given, QuantizedModel):
            config = config or given.config
            if given.plan.is_trained:
                # Its weights were rounded from its own trained ones, not from the float model's.
                origin = FloatGraph(given._float_model, source.scopes, source.layers)
        layer_map = LayerMap(origin, quantized)
        config = config or QuantConfig(
            target=layer_map.plan.target if layer_map.plan else "onnxruntime"
        )
        session = cls(source.model, quantized, layer_map, config, dataset)
        if not (isinstance(given, QuantizedModel) and given._float_model is source.model):
            session._check_reference(next(dataset.rows_of(next(iter(dataset)))), origin is source)
        return session

    def measure(
        self, options: QuantizationDebugOptions, whole_batches: bool = False
    ) -> LayerStatistics:
        statistics = LayerStatistics(self.layer_map, options)
        exact = None if self.reference_is_exact else _predictor(self.float_model)
        statistics.run(self.dataset, whole_batches, _predictor(self.quantized), exact)
        return statistics

    def rank(
        self, statistics: LayerStatistics, checkpoint: Callable[[], None] = lambda: None
    ) -> list[Finding]:
        sensitivities = measure_sensitivity(statistics, _predictor(self.quantized), checkpoint)
        return findings_of(statistics, sensitivities, self.config)

    def kernel_loss(self, statistics: LayerStatistics) -> float:
        """The dB that this CPU's fused kernels lose against the file's own arithmetic."""
        names, rows = list(statistics.fidelity.outputs), statistics.kept.rows()[:_KERNEL_SAMPLES]
        expected = list(map(_predictor(self.float_model), rows))

        def sqnr(settings: Mapping[str, str]) -> float:
            actual, fidelity = _predictor(self.quantized, settings), Fidelity(names)
            for row, outputs in zip(rows, expected, strict=True):
                fidelity.add(outputs, actual(row), None)
            return fidelity.sqnr

        return sqnr(UNFUSED) - sqnr({})

    def _check_reference(self, row: Batch, uses_float_weights: bool) -> None:
        plan = self.layer_map.plan
        is_trained = plan is not None and plan.is_trained
        if is_trained and uses_float_weights:
            accumulated = (
                WeightStatistics.of(x.weights) for x in self.layer_map.layers if x.weights
            )
            if any(seen and seen.rmse_over_scale > _PLAIN_ROUNDING for seen in accumulated):
                self.layer_map.forget_weights()
        fidelity = Fidelity([name_of(value) for value in self.float_model.graph.outputs])
        expected = _predictor(self.float_model)(row)
        fidelity.add(expected, _predictor(reference_model(self.layer_map).finish())(row), None)
        self.reference_is_exact = fidelity.sqnr > _SAME_FUNCTION_DB
        if not self.reference_is_exact:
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
