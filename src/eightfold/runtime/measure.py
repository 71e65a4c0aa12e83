"""Measures a quantized model against its float model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from eightfold.arithmetic import Array
from eightfold.data import Batch, Dataset
from eightfold.errors import ModelError, listing
from eightfold.graph.editing import name_of
from eightfold.graph.storage import inputs_of, stored_bytes
from eightfold.placement.targets import Target
from eightfold.plan import METADATA_KEY, Plan
from eightfold.runtime.fidelity import Fidelity
from eightfold.runtime.integer_io import IntegerIO
from eightfold.runtime.kernels import onnxruntime_kernels
from eightfold.runtime.session import Session
from eightfold.runtime.timing import interleaved_medians
from eightfold.runtime.verification import Verification

_log = logging.getLogger(__name__)

POOR_SQNR = 12.0
POOR_ACCURACY_DROP = 0.02
_SATURATION_BATCHES = 8
_SATURATION_DB = 1.0

Predict = Callable[[Batch], list[Array]]


def stored_plan(model: ir.Model) -> Plan | None:
    """The plan in a file's metadata, if Eightfold wrote the file."""
    if METADATA_KEY not in model.metadata_props:
        return None
    tensors = {name: value.const_value for name, value in model.graph.initializers.items()}
    return Plan.from_json(model.metadata_props[METADATA_KEY], tensors, "The file's plan")


def predictor(model: ir.Model, session: Session | None = None) -> Predict:
    """Runs batches of floats, and returns floats for the real samples only."""
    io, run = IntegerIO(model), (session or Session(model)).run

    def predict(batch: Batch) -> list[Array]:
        outputs = io.decode(run(io.encode(batch.feeds)))
        filled = next((len(x) for x in batch.feeds.values() if x.ndim), batch.size)
        return [x[: batch.size] if getattr(x, "shape", ())[:1] == (filled,) else x for x in outputs]

    return predict


def measure(float_model: ir.Model, quantized: ir.Model, data: Any, target: Target) -> Verification:
    _check_same_interface(float_model, quantized)
    dataset = Dataset(data, inputs_of(float_model))
    names = [name_of(value) for value in float_model.graph.outputs]
    kernels = onnxruntime_kernels(quantized)
    expected, actual = predictor(float_model), predictor(quantized)
    fidelity, samples = Fidelity(names), 0
    for batch in dataset.tracked("Verifying"):
        fidelity.add(expected(batch), actual(batch), batch.labels)
        samples += batch.size
    saturation = _saturation_loss(expected, actual, quantized, dataset, names)
    del expected, actual
    float_ms, quantized_ms = _latencies(float_model, quantized, dataset)
    plan = stored_plan(quantized)
    reasons = plan.float_layers if plan else {}
    result = Verification(
        target=target.name,
        runtime=f"ONNX Runtime {ort.__version__}",
        samples=samples,
        sqnr=fidelity.sqnr,
        output_sqnr={name: distance.sqnr for name, distance in fidelity.outputs.items()},
        cosine=fidelity.cosine,
        top1_agreement=fidelity.agreement.value,
        float_accuracy=fidelity.float_accuracy.value,
        quantized_accuracy=fidelity.accuracy.value,
        float_bytes=stored_bytes(float_model),
        quantized_bytes=stored_bytes(quantized),
        float_latency_ms=float_ms,
        quantized_latency_ms=quantized_ms,
        integer_kernels=kernels.integer,
        float_layers={
            name: reasons.get(name, "the runtime did not fuse it") for name in kernels.float_layers
        },
        float_products=kernels.float_products,
        operators=kernels.operators,
    )
    warnings = tuple(_warnings(result, fidelity, saturation))
    for warning in warnings:
        _log.warning(warning)
    return replace(result, warnings=warnings)


def _check_same_interface(float_model: ir.Model, quantized: ir.Model) -> None:
    ours, theirs = ([name_of(v) for v in model.graph.inputs] for model in (float_model, quantized))
    if set(ours) != set(theirs) or len(float_model.graph.outputs) != len(quantized.graph.outputs):
        raise ModelError(
            f"These are not the same model: the float one has the inputs {listing(ours)} and "
            f"{len(float_model.graph.outputs)} outputs, the quantized one {listing(theirs)} and "
            f"{len(quantized.graph.outputs)}. Pass the model that was quantized."
        )


def _latencies(float_model: ir.Model, quantized: ir.Model, dataset: Dataset) -> list[float]:
    batch = next(iter(dataset))
    lengths = {len(array) for array in batch.feeds.values() if array.ndim}
    is_free = len(lengths) == 1 and not any(spec.batch_size for spec in dataset.inputs)
    feeds = batch.rows(0, 1).feeds if is_free else batch.feeds

    def timed(model: ir.Model) -> Callable[[], object]:
        session, encoded = Session(model, threads=1), IntegerIO(model).encode(feeds)
        return lambda: session.run(encoded)

    return interleaved_medians([timed(float_model), timed(quantized)])


def _saturation_loss(
    expected: Predict, actual: Predict, quantized: ir.Model, dataset: Dataset, names: list[str]
) -> float:
    """The dB that this CPU loses against the runtime's slower kernels, which cannot saturate."""
    try:
        session = Session(quantized, settings={"session.x64quantprecision": "1"})
    except ModelError:  # That mode cannot load tied weights; unfused Q/DQ is exact too.
        session = Session(quantized, settings={"session.disable_quant_qdq": "1"})
    exact = predictor(quantized, session)
    as_run, if_exact = Fidelity(names), Fidelity(names)
    for batch in islice(dataset, _SATURATION_BATCHES):
        reference = expected(batch)
        as_run.add(reference, actual(batch), None)
        if_exact.add(reference, exact(batch), None)
    return if_exact.sqnr - as_run.sqnr


def _warnings(result: Verification, fidelity: Fidelity, saturation: float) -> Iterator[str]:
    if result.latency_ratio > 1:
        cause = "Some layers run in float" if result.float_layers else "Its layers may be too small"
        yield f"The INT8 file is slower than float: {result.latency_ratio:.2f} times its latency. {cause}."
    drop = (result.float_accuracy or 0) - (result.quantized_accuracy or 0)
    if result.sqnr < POOR_SQNR or drop > POOR_ACCURACY_DROP:
        lost = f", and {100 * drop:.1f} points lost" if drop > 0 else ""
        yield (
            f"The INT8 file is much less accurate than float: {result.sqnr:.1f} dB SQNR{lost}. "
            "`eightfold debug` finds the layer that hurts."
        )
    if saturation > _SATURATION_DB:
        yield (
            f"This CPU has no VNNI, and the file's products saturate 16 bits on it, which costs "
            f"{saturation:.1f} dB. Quantize with the target 'onnxruntime-avx2'."
        )
    for name, distance in fidelity.outputs.items():
        if collapsed := distance.collapsed_slices():
            yield (
                f"The output {name!r} has collapsed to a constant at {listing(collapsed[1])} of axis "
                f"{collapsed[0]}. Values of unlike ranges share a scale there: keep the last layers "
                "in float."
            )
