"""Measures a quantized model against its float model, with at most two sessions alive."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import onnx_ir as ir

from eightfold.analysis.metrics import Fidelity
from eightfold.analysis.timing import interleaved_medians
from eightfold.analysis.verification import Verification
from eightfold.backends.conformance import violations
from eightfold.backends.engines import ENGINES, Engine, Runner
from eightfold.backends.integer_io import IntegerIO
from eightfold.backends.prediction import predictor, shared_inputs, with_outputs_of
from eightfold.backends.saturation import cpu_saturates, exact_session
from eightfold.data import Batch, Dataset
from eightfold.errors import listing
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import stored_plan
from eightfold.graph.storage import stored_bytes
from eightfold.placement.targets import Target

_log = logging.getLogger(__name__)

_SATURATION_BATCHES = 4
POOR_SQNR = 12.0
POOR_ACCURACY_DROP = 0.02
_SATURATION_DB = 1.0


def measure(float_model: ir.Model, quantized: ir.Model, data: Any, target: Target) -> Verification:
    engine = ENGINES[target.engine]
    quantized = with_outputs_of(float_model, quantized)
    dataset = Dataset(data, shared_inputs(float_model, quantized))
    sizes = stored_bytes(float_model), stored_bytes(quantized)
    kernels = engine.kernels(quantized)
    fidelity, saturation = _compare(float_model, quantized, dataset, engine)
    latencies = _latencies(float_model, quantized, dataset, engine)
    plan = stored_plan(quantized)
    reasons = plan.float_layers if plan else {}
    result = Verification(
        target=target.name,
        runtime=engine.name(),
        samples=fidelity.samples,
        sqnr=fidelity.sqnr,
        output_sqnr={name: distance.sqnr for name, distance in fidelity.outputs.items()},
        cosine=fidelity.cosine,
        top1_agreement=fidelity.agreement.value,
        float_accuracy=fidelity.float_accuracy.value,
        quantized_accuracy=fidelity.accuracy.value,
        float_bytes=sizes[0],
        quantized_bytes=sizes[1],
        float_latency_ms=latencies[0],
        quantized_latency_ms=latencies[1],
        integer_kernels=kernels.integer,
        float_layers={
            name: reasons.get(name, "the runtime has no integer kernel for it as it is written")
            for name in kernels.float_layers
        },
        float_products=kernels.float_products,
        operators=kernels.operators,
        saturation_db=saturation,
        violations=violations(quantized, target),
    )
    warnings = tuple(advice(result, fidelity, engine))
    for warning in warnings:
        _log.warning(warning)
    return replace(result, warnings=warnings)


def _compare(
    float_model: ir.Model, quantized: ir.Model, dataset: Dataset, engine: Engine
) -> tuple[Fidelity, float]:
    """The fidelity, and the dB of it that are lost to saturation on this CPU."""
    names = [name_of(value) for value in float_model.graph.outputs]
    expected = predictor(float_model, engine.load(float_model, 0))

    def run(session: Runner, batches: Iterable[Batch]) -> tuple[Fidelity, float]:
        """Also gives the SQNR of the first batches alone."""
        actual, fidelity, early = predictor(quantized, session), Fidelity(names), 0.0
        for number, batch in enumerate(batches):
            fidelity.add(expected(batch), actual(batch), batch.labels)
            fidelity.samples += batch.size
            early = fidelity.sqnr if number < _SATURATION_BATCHES else early
        return fidelity, early

    fidelity, as_run = run(engine.load(quantized, 0), dataset.tracked("Verifying"))
    if engine.caveat or not cpu_saturates():
        return fidelity, 0.0
    _, if_exact = run(exact_session(quantized), islice(dataset, _SATURATION_BATCHES))
    return fidelity, max(if_exact - as_run, 0.0)


def _latencies(
    float_model: ir.Model, quantized: ir.Model, dataset: Dataset, engine: Engine
) -> list[float]:
    feeds = next(dataset.rows_of(next(iter(dataset)))).feeds

    def timed(model: ir.Model) -> Callable[[], object]:
        session, encoded = engine.load(model, 1), IntegerIO(model).encode(feeds)
        return lambda: session.run(encoded)

    return interleaved_medians([timed(float_model), timed(quantized)])


def advice(result: Verification, fidelity: Fidelity, engine: Engine) -> Iterator[str]:
    if engine.caveat:
        yield engine.caveat
    elif result.latency_ratio > 1:
        cause = "Some layers run in float" if result.float_layers else "Its layers may be too small"
        yield (
            f"The INT8 file is slower than float: {result.latency_ratio:.2f} times its latency. "
            f"{cause}."
        )
    drop = (result.float_accuracy or 0) - (result.quantized_accuracy or 0)
    if result.sqnr < POOR_SQNR or drop > POOR_ACCURACY_DROP:
        lost = f", and {100 * drop:.1f} points lost" if drop > 0 else ""
        yield (
            f"The INT8 file is much less accurate than float: {result.sqnr:.1f} dB SQNR{lost}. "
            "`eightfold debug` finds the layer that hurts."
        )
    if result.saturation_db > _SATURATION_DB:
        yield (
            "This CPU has no VNNI, and the file's products saturate 16 bits on it, which costs "
            f"{result.saturation_db:.1f} dB. Quantize with 7-bit weights, as the target "
            "'onnxruntime-avx2' does."
        )
    for name, distance in fidelity.outputs.items():
        if collapsed := distance.collapsed_slices():
            axis, positions = collapsed
            yield (
                f"The output {name!r} has collapsed to a constant at {listing(positions)} of axis "
                f"{axis}. Values of unlike ranges share a scale there: keep the last layers in "
                "float."
            )
