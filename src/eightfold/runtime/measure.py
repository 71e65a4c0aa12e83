"""Measures a quantized model against its float model, with at most two sessions alive."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import Batch, Dataset, InputSpec
from eightfold.errors import ModelError, listing
from eightfold.graph.editing import name_of
from eightfold.graph.storage import inputs_of, stored_bytes
from eightfold.placement.conformance import violations
from eightfold.placement.targets import Target
from eightfold.plan import METADATA_KEY, Plan
from eightfold.runtime.advice import advice
from eightfold.runtime.engines import ENGINES, Engine, Runner
from eightfold.runtime.fidelity import Fidelity
from eightfold.runtime.integer_io import IntegerIO
from eightfold.runtime.saturation import cpu_saturates, exact_session
from eightfold.runtime.session import Session
from eightfold.runtime.timing import interleaved_medians
from eightfold.runtime.verification import Verification

_log = logging.getLogger(__name__)

_SATURATION_BATCHES = 4

Predict = Callable[[Batch], list[Array]]


def stored_plan(model: ir.Model) -> Plan | None:
    """The plan in a file's metadata, if Eightfold wrote the file and it still fits."""
    if METADATA_KEY not in model.metadata_props:
        return None
    tensors = {name: value.const_value for name, value in model.graph.initializers.items()}
    try:
        return Plan.from_json(model.metadata_props[METADATA_KEY], tensors, "The file's plan")
    except ModelError as error:
        if not isinstance(error.__cause__, KeyError):
            raise
        _log.warning("Another tool has rewritten this file, so its plan no longer describes it.")
        return None


def predictor(model: ir.Model, session: Runner | None = None) -> Predict:
    """Runs batches of floats, and returns floats for the real samples only."""
    io, run = IntegerIO(model), (session or Session(model)).run

    def predict(batch: Batch) -> list[Array]:
        outputs = io.decode(run(io.encode(batch.feeds)))
        filled = next((len(x) for x in batch.feeds.values() if x.ndim), batch.size)
        return [x[: batch.size] if getattr(x, "shape", ())[:1] == (filled,) else x for x in outputs]

    return predict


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


def with_outputs_of(float_model: ir.Model, quantized: ir.Model) -> ir.Model:
    """Outputs pair by name if the names are the same, and otherwise by position."""
    wanted, given = ([name_of(v) for v in m.graph.outputs] for m in (float_model, quantized))
    if len(wanted) != len(given):
        raise ModelError(
            f"These are not the same model: the float one has the outputs {listing(wanted)}, and "
            f"the quantized one {listing(given)}. Pass the model that was quantized."
        )
    if wanted == given or sorted(wanted) != sorted(given):
        return quantized
    ordered = quantized.clone()
    by_name = {value.name: value for value in ordered.graph.outputs}
    ordered.graph.outputs[:] = [by_name[name] for name in wanted]
    return ordered


def shared_inputs(float_model: ir.Model, quantized: ir.Model) -> list[InputSpec]:
    """The float model's inputs, with any size that only the quantized model fixes."""
    ours, theirs = inputs_of(float_model), {spec.name: spec for spec in inputs_of(quantized)}
    if {spec.name for spec in ours} != theirs.keys():
        raise ModelError(
            "These are not the same model: the float one has the inputs "
            f"{listing(spec.name for spec in ours)}, and the quantized one {listing(theirs)}. "
            "Pass the model that was quantized."
        )
    shared = []
    for spec in ours:
        mine, other = spec.shape or (), theirs[spec.name].shape or ()
        sizes = tuple(a or b for a, b in zip(mine, other, strict=False))
        shared.append(replace(spec, shape=sizes) if mine and len(mine) == len(other) else spec)
    return shared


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
    batch = next(iter(dataset))
    lengths = {len(array) for array in batch.feeds.values() if array.ndim}
    is_free = len(lengths) == 1 and not any(spec.batch_size for spec in dataset.inputs)
    feeds = batch.rows(0, 1).feeds if is_free else batch.feeds

    def timed(model: ir.Model) -> Callable[[], object]:
        session, encoded = engine.load(model, 1), IntegerIO(model).encode(feeds)
        return lambda: session.run(encoded)

    return interleaved_medians([timed(float_model), timed(quantized)])
