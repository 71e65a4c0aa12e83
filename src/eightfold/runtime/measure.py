"""Measures a quantized model against its float model, with at most two sessions alive."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import onnx_ir as ir

from eightfold.data import Batch, Dataset
from eightfold.graph.editing import name_of
from eightfold.graph.storage import stored_bytes
from eightfold.placement.conformance import violations
from eightfold.placement.targets import Target
from eightfold.placement.written import stored_plan
from eightfold.runtime.advice import advice
from eightfold.runtime.engines import ENGINES, Engine, Runner
from eightfold.runtime.fidelity import Fidelity
from eightfold.runtime.integer_io import IntegerIO
from eightfold.runtime.prediction import predictor, shared_inputs, with_outputs_of
from eightfold.runtime.saturation import cpu_saturates, exact_session
from eightfold.runtime.timing import interleaved_medians
from eightfold.runtime.verification import Verification

_log = logging.getLogger(__name__)

_SATURATION_BATCHES = 4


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
