"""`DebugSession`: a quantized model under examination, paired with its float model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import onnx_ir as ir

from eightfold.backends.base import Artifact
from eightfold.calibration.masks import Masks
from eightfold.data import Batch, Dataset, Source
from eightfold.evaluate.accumulators import WeightStatistics
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.findings import Finding, findings_of
from eightfold.evaluate.layer_map import LayerMap
from eightfold.evaluate.layer_statistics import CustomMetrics, LayerStatistics
from eightfold.evaluate.prediction import Predict, predictor, shared_inputs
from eightfold.evaluate.reference_model import reference_model
from eightfold.evaluate.sensitivity import measure_sensitivity
from eightfold.evaluate.verdicts import EXACT_DB, SAME_FUNCTION_DB
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.randomness import randomness_notes, repeatable
from eightfold.graph.session import UNFUSED, Run, Session

if TYPE_CHECKING:
    from eightfold.quant_config import QuantConfig

_KERNEL_SAMPLES = 4
_PLAIN_ROUNDING = 0.5  # The most rmse/scale that rounding to the nearest code can leave.


class DebugSession:
    """An artifact, its float model, and the data that both run on.

    Args:
        config: What the artifact was made with, as far as that is known.
        made_from: The float model that it was made from, if that is known.

    Attributes:
        reference_is_exact: Whether the artifact, without its quantizers, is the float model.
    """

    def __init__(
        self,
        source: FloatGraph,
        artifact: Artifact,
        data: Source,
        config: QuantConfig,
        made_from: ir.Model | None = None,
    ) -> None:
        self.float_model, self.artifact, self.config = source.model, artifact, config
        self.dataset = dataset = Dataset(data, shared_inputs(source.model, artifact.as_qdq()))
        origin = source
        if made_from and artifact.plan and artifact.plan.is_trained:
            # A QAT file's codes come from its trained weights, not from the float model's.
            origin = FloatGraph(made_from, source.scopes, source.layers)
        self.layer_map = LayerMap(origin, artifact)
        self._float, self._file = repeatable(source.model), artifact.repeatable()
        self.reference_is_exact = True
        self.notes = [*self.layer_map.ends.notes, *randomness_notes(source.model)]
        if made_from is not source.model:
            self._check_reference(next(dataset.rows_of(next(iter(dataset)))), origin is source)

    def measure(self, metrics: CustomMetrics, whole_batches: bool = False) -> LayerStatistics:
        masks = Masks(self.layer_map.float_graph, self.dataset, {})
        statistics = LayerStatistics(self.layer_map, metrics, masks)
        exact = None if self.reference_is_exact else self._float_predictor()
        statistics.run(self.dataset, whole_batches, self._predictor(), exact)
        return statistics

    def rank(
        self,
        statistics: LayerStatistics,
        checkpoint: Callable[[], None] = lambda: None,
        quick: bool = False,
    ) -> list[Finding]:
        sensitivities = measure_sensitivity(statistics, self._predictor(), checkpoint, quick)
        return findings_of(statistics, sensitivities, self.config)

    def kernel_loss(self, statistics: LayerStatistics) -> float:
        """The dB that the runtime's kernels lose on this CPU, against the file's own arithmetic."""
        rows = statistics.kept.rows()[:_KERNEL_SAMPLES]
        expected = list(map(self._float_predictor(), rows))

        def sqnr(session: Run | None) -> float:
            actual, fidelity = self._predictor(session), Fidelity.of(self.float_model)
            for row, outputs in zip(rows, expected, strict=True):
                fidelity.add(outputs, actual(row), None)
            return fidelity.sqnr

        return sqnr(Session(self._file.as_qdq(), settings=UNFUSED, lean=True)) - sqnr(None)

    def _predictor(self, session: Run | None = None) -> Predict:
        """A predictor for the file without probes, by default in its own runtime."""
        session = session or self._file.session_or_simulation(lean=True)
        return predictor(self.artifact.as_qdq(), session, self.layer_map.ends)

    def _float_predictor(self) -> Predict:
        return predictor(self.float_model, Session(self._float, lean=True))

    def _reference_fidelity(self, row: Batch) -> Fidelity:
        fidelity, reference = (
            Fidelity.of(self.float_model),
            reference_model(self.layer_map).finish(),
        )
        actual = predictor(reference, Session(reference, lean=True))(row)
        fidelity.add(self._float_predictor()(row), actual, None)
        return fidelity

    def _try_as_equalized(self, row: Batch) -> bool:
        """Whether equalization explains the file's weights. A wrong scale would not cancel."""
        layers = self.layer_map.layers
        before, weights = [x.constants for x in layers], [x.weights for x in layers if x.weights]
        seen = (WeightStatistics.of(each) for each in weights)
        if not any(each and each.rmse_over_scale > _PLAIN_ROUNDING for each in seen):
            return False
        self.layer_map.assume_equalized()
        if self._reference_fidelity(row).sqnr > SAME_FUNCTION_DB:
            return True
        for layer, constants in zip(layers, before, strict=True):
            layer.constants = constants
        return False

    def _check_reference(self, row: Batch, uses_float_weights: bool) -> None:
        plan = self.layer_map.plan
        is_trained = plan is not None and plan.is_trained
        if is_trained and uses_float_weights:
            weights = (WeightStatistics.of(x.weights) for x in self.layer_map.layers if x.weights)
            if any(seen and seen.rmse_over_scale > _PLAIN_ROUNDING for seen in weights):
                self.layer_map.forget_weights()
        fidelity, is_explained = self._reference_fidelity(row), False
        self.reference_is_exact = fidelity.sqnr > EXACT_DB
        if plan is None and not self.reference_is_exact:
            is_explained = self._try_as_equalized(row)
        is_empty = not (fidelity.is_comparable or fidelity.length_notes())
        if not (self.reference_is_exact or is_empty or is_explained):
            why = (
                "Training has moved its weights" if is_trained else "Check that it is the right one"
            )
            gap = f"{fidelity.sqnr:.1f} dB" if fidelity.is_comparable else "another length"
            self.notes.append(
                "Even with its quantizers taken out, the file is not the float model "
                f"({gap} on the first sample). {why}. The layers' figures count "
                "quantization only."
            )
