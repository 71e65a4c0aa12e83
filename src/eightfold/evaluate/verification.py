"""Measures a quantized file's accuracy, size, latency and kernels in its real runtime."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from eightfold.backends.base import Artifact, Kernels
from eightfold.calibration.masks import Masks
from eightfold.data import Batch, Dataset, Source
from eightfold.errors import ConfigError, EightfoldError
from eightfold.evaluate.check import fallback_warnings
from eightfold.evaluate.ends import Ends
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.prediction import Evaluate, Predict, evaluated, predictor, shared_inputs
from eightfold.evaluate.streaming import Stream
from eightfold.evaluate.summary import Verification as Verification, shares
from eightfold.evaluate.timing import latencies, slowest_operators
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.randomness import randomness_notes
from eightfold.graph.session import Run
from eightfold.graph.simplify import normalized
from eightfold.graph.states import state_links
from eightfold.graph.storage import source_bytes
from eightfold.progress import step

_log = logging.getLogger(__name__)

_FEW_BATCHES = 4  # Limits the slow runs: exact kernels, and a framework's uncompiled model.
_SATURATION_DB = 1.0
_SLOW_RATIO = 0.8  # Files that run well take 0.3 to 0.75 of float's time.
_AS_FAST_RATIO = 1.05  # A file that runs float's own kernels is timed within this of float.

_Figure = TypeVar("_Figure")


@step("Measuring")
def measure(
    float_model: ir.Model,
    artifact: Artifact,
    data: Any,
    evaluate: Evaluate | None = None,
    own: Run | None = None,
) -> Verification:
    """Run both models in the artifact's runtime. `own` gives the float outputs in its place.

    It raises if they cannot be compared. Any other measurement that fails is only left out.
    """
    if evaluate is not None and not callable(evaluate):
        raise ConfigError(f"`evaluate` must be a function of `predict`, not {evaluate!r}.")
    runtime, unmeasured = artifact.runtime(), dict[str, str]()

    def attempt(name: str, measurement: Callable[[], _Figure], otherwise: _Figure) -> _Figure:
        try:
            return measurement()
        except (EightfoldError, MemoryError, OSError) as error:
            unmeasured[name] = str(error) or type(error).__name__
            return otherwise

    dataset = Dataset(data, shared_inputs(float_model, artifact.as_qdq()))
    masks = attempt("padding", lambda: _padding_masks(float_model, dataset), None)
    ends = Ends.of(float_model, artifact.as_qdq())
    pair = _Pair(artifact.backend.read(float_model), artifact, ends, dataset, masks, own)
    scores = pair.scores(evaluate) if evaluate else [None, None]
    fidelity, early_sqnr = pair.compare(pair.quantized.session(), dataset.tracked("Verifying"))
    saturation = attempt("saturation", lambda: pair.saturation(early_sqnr), 0.0)
    kernels = attempt("kernels", artifact.kernels, Kernels(0, (), 0, Counter()))
    times, slowest = [math.nan] * 2, dict[str, float]()
    if artifact.is_timed:
        times = attempt("latency", pair.latencies, times)
    if times[1] > _SLOW_RATIO * times[0]:
        slowest = attempt("profile", pair.slowest_operators, {})
    in_float = float_layer_reasons(artifact, kernels)
    result = Verification(
        target=artifact.backend.target.name,
        runtime=runtime,
        samples=fidelity.samples,
        sqnr=fidelity.sqnr,
        output_sqnr={name: distance.sqnr for name, distance in fidelity.outputs.items()},
        cosine=fidelity.cosine,
        top1_agreement=fidelity.agreement.value,
        float_accuracy=fidelity.float_accuracy.value,
        quantized_accuracy=fidelity.accuracy.value,
        float_bytes=source_bytes(float_model),
        quantized_bytes=artifact.size(),
        float_latency_ms=times[0],
        quantized_latency_ms=times[1],
        integer_kernels=kernels.integer,
        float_layers=in_float,
        float_products=kernels.float_products,
        operators=dict(sorted(kernels.operators.items())),
        saturation_db=saturation,
        outside_xnnpack=attempt("delegation", artifact.undelegated, {}),
        cpu_nodes=attempt("partitions", artifact.on_cpu, None),
        firmware_bytes=attempt("memory", artifact.firmware, {}),
        violations=artifact.violations(),
        kl_divergence=fidelity.kl_divergence,
        float_score=scores[0],
        quantized_score=scores[1],
        state_outputs=tuple(name for name, each in fidelity.outputs.items() if each.is_state),
        length_mismatch=fidelity.length_mismatch,
        slowest_operators=slowest,
        unmeasured=unmeasured,
        verdict=fidelity.judgement().verdict,
    )
    warnings = (*ends.notes, *advice(result, fidelity, artifact))
    for warning in warnings:
        _log.warning(warning)
    return replace(result, warnings=warnings)


def float_layer_reasons(artifact: Artifact, kernels: Kernels) -> dict[str, str]:
    """Why each layer runs in float, of those with weights that the runtime runs so."""
    reasons = artifact.plan.float_layers if artifact.plan else {}
    otherwise = "the runtime has no integer kernel for it as it is written"
    return {name: reasons.get(name, otherwise) for name in kernels.float_layers}


def _padding_masks(model: ir.Model, dataset: Dataset) -> Masks | None:
    """The model's padding masks, traced in the simplified graph. A lone input is never a mask."""
    if len(dataset.inputs) < 2:
        return None
    return Masks(FloatGraph.from_onnx(normalized(model)), dataset, {})


def steps_apart(trained: Run, float_model: ir.Model, artifact: Artifact, data: Source) -> float:
    """How far an artifact is from its QAT model, whose float export is `float_model`.

    It is the root mean square difference in the worst output, in 8-bit steps of its range.
    """
    file = predictor(artifact.as_qdq(), artifact.session(), Ends.of(float_model, artifact.as_qdq()))
    worst = 0.0
    for batch in islice(Dataset(data, shared_inputs(float_model, artifact.as_qdq())), _FEW_BATCHES):
        for ours, theirs in zip(batch.real_rows(trained(batch.feeds)), file(batch), strict=True):
            if ours.dtype.kind == "f" and (finite := np.isfinite(ours)).any():
                step = np.ptp(np.append(ours[finite], 0)) / 255 or 1.0
                difference = np.sqrt(np.mean(np.square(ours[finite] - theirs[finite], dtype=float)))
                worst = max(worst, float(difference / step) if np.isfinite(difference) else np.inf)
    return worst


class _Pair:
    """A float and a quantized model with the same random draws. At most two sessions are alive."""

    def __init__(
        self,
        reference: Artifact,
        artifact: Artifact,
        ends: Ends,
        dataset: Dataset,
        masks: Masks | None,
        own: Run | None,
    ) -> None:
        self.reference, self.quantized = reference.repeatable(), artifact.repeatable()
        self._dataset, self._ends = dataset, ends
        self._masks, self._own = masks, own

    def scores(self, evaluate: Evaluate) -> list[float]:
        inputs = self._dataset.inputs
        first = evaluated(evaluate, self._float_predictor(), inputs)
        actual = predictor(self.quantized.as_qdq(), self.quantized.session(), self._ends)
        return [first, evaluated(evaluate, actual, inputs)]

    def _float_predictor(self) -> Predict:
        return predictor(self.reference.as_qdq(), self._own or self.reference.session())

    def compare(self, session: Run, batches: Iterable[Batch]) -> tuple[Fidelity, float]:
        """The fidelity of a session of the quantized model, and its SQNR on the first batches."""
        links = state_links(self.reference.as_qdq())
        expected = Stream(self._float_predictor(), links)
        actual = Stream(predictor(self.quantized.as_qdq(), session, self._ends), links)
        fidelity, early = Fidelity.of(self.reference.as_qdq(), self._masks), 0.0
        for number, batch in enumerate(batches):
            if number == 0 and batch.labels is not None and batch.labels.dtype.kind in "SU":
                _log.warning("The labels are text. To measure accuracy, give class numbers.")
            fidelity.add(expected(batch), actual(batch), batch.labels, batch)
            fidelity.samples += batch.size
            early = fidelity.sqnr if number < _FEW_BATCHES else early
        return fidelity, early

    def saturation(self, early_sqnr: float) -> float:
        """The dB that the first batches lose to saturation on this CPU."""
        if not self.quantized.may_saturate():
            return 0.0
        batches = islice(self._dataset, _FEW_BATCHES)
        _, if_exact = self.compare(self.quantized.exact_session(), batches)
        return if_exact - early_sqnr if if_exact > early_sqnr else 0.0

    def latencies(self) -> list[float]:
        feeds = self._first_sample_batch().feeds
        return latencies([(self.reference, feeds), (self.quantized, self._ends.feeds(feeds))])

    def slowest_operators(self) -> dict[str, float]:
        return slowest_operators(self.quantized, self._ends.feeds(self._first_sample_batch().feeds))

    def _first_sample_batch(self) -> Batch:
        return next(self._dataset.rows_of(next(iter(self._dataset))))


def advice(result: Verification, fidelity: Fidelity, artifact: Artifact) -> Iterator[str]:
    if artifact.caveat:
        yield artifact.caveat
    elif round(result.latency_ratio, 2) > (_AS_FAST_RATIO if result.faster_in_float else 1):
        cause = "Its layers may be too small or too narrow to gain"
        cause = "Some layers run in float" if result.float_layers else cause
        spent = f" Its time goes to {shares(result.slowest_operators)}."
        yield (
            f"The INT8 file is slower than float: {result.latency_ratio:.2f} times its latency. "
            f"{cause}.{spent if result.slowest_operators else ''}"
        )
    for name, why in result.unmeasured.items():
        yield f"The {name} could not be measured. {why}"
    yield from fallback_warnings(result.cpu_nodes)
    yield from randomness_notes(artifact.as_qdq())
    yield from fidelity.length_notes()
    if (judgement := fidelity.judgement()).is_poor:
        warning = judgement.warning(f"on {result.samples} samples")
        yield f"{warning} `eightfold debug` finds the layer that hurts."
    if result.saturation_db > _SATURATION_DB:
        yield (
            "This CPU has no VNNI, and the file's products saturate 16 bits on it, which costs "
            f"{result.saturation_db:.1f} dB. Quantize with 7-bit weights, as the target "
            "'onnxruntime-avx2' does."
        )
