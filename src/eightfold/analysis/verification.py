"""`Verification`: what a quantized file costs and gains, as it really runs."""

from __future__ import annotations

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.analysis.metrics import Fidelity
from eightfold.analysis.prediction import predictor, shared_inputs
from eightfold.backends.base import Artifact, cpu_saturates
from eightfold.data import Batch, Dataset, Source
from eightfold.errors import listing
from eightfold.graph.qdq.reader import IntegerIO
from eightfold.graph.randomness import randomness_notes
from eightfold.graph.session import Run
from eightfold.graph.storage import output_names

_log = logging.getLogger(__name__)

_FEW_BATCHES = 4  # For what runs slowly: exact kernels, and a framework's uncompiled model.
POOR_SQNR = 12.0
POOR_ACCURACY_DROP = 0.02
_SATURATION_DB = 1.0
_FEWEST_ROUNDS = 7
_MOST_ROUNDS = 1000


@dataclass(frozen=True)
class Verification:
    """A quantized model, measured against its float model.

    Attributes:
        runtime: The runtime that was measured, and its version.
        sqnr: The signal-to-noise ratio of the worst output, in dB. `output_sqnr` has each one's.
        cosine: The mean cosine similarity of the samples, for the worst output.
        top1_agreement: How often both models pick the same class, if the output is class scores.
        float_accuracy: The float model's accuracy, if the data has labels.
        float_latency_ms: The median time for one sample on one thread.
        integer_kernels: How many convolutions and matrix products run in integers.
        float_layers: The layers with weights that run in float, each with the reason if known.
        float_products: How many products without weights, as in attention, run in float.
        operators: A count of each operator in the runtime's optimised graph.
        saturation_db: How much SQNR this CPU loses to products that saturate 16 bits.
        steps_from_training: If a QAT model was given as the float one: how far the file's outputs
            are from that model's own, in 8-bit steps of their range.
        violations: Where the file breaks the target's rules.
        warnings: What the user should know before shipping the file.
    """

    target: str
    runtime: str
    samples: int
    sqnr: float
    output_sqnr: dict[str, float]
    cosine: float
    top1_agreement: float | None
    float_accuracy: float | None
    quantized_accuracy: float | None
    float_bytes: int
    quantized_bytes: int
    float_latency_ms: float
    quantized_latency_ms: float
    integer_kernels: int
    float_layers: dict[str, str]
    float_products: int
    operators: dict[str, int]
    saturation_db: float = 0.0
    violations: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    steps_from_training: float | None = None

    @property
    def size_ratio(self) -> float:
        return self.quantized_bytes / self.float_bytes

    @property
    def latency_ratio(self) -> float:
        return self.quantized_latency_ms / self.float_latency_ms

    @property
    def float_kernels(self) -> int:
        return len(self.float_layers)

    def to_dict(self) -> dict[str, Any]:
        derived = ("size_ratio", "latency_ratio", "float_kernels")
        return asdict(self) | {name: getattr(self, name) for name in derived}

    def rows(self) -> list[tuple[str, str]]:
        """The summary as pairs of a heading and a line of text."""
        rows = [
            (
                "Fidelity",
                f"{self.sqnr:.1f} dB SQNR, cosine {self.cosine:.4f}, on {self.samples} samples",
            )
        ]
        if self.top1_agreement is not None:
            rows.append(("Top-1 agreement", f"{self.top1_agreement:.2%}"))
        if self.float_accuracy is not None and self.quantized_accuracy is not None:
            rows.append(("Accuracy", f"{self.float_accuracy:.2%} -> {self.quantized_accuracy:.2%}"))
        if self.steps_from_training is not None:
            rows.append(("As trained", f"{self.steps_from_training:.2f} steps from the QAT model"))
        sizes = f"{self.float_bytes / 1e6:.2f} MB -> {self.quantized_bytes / 1e6:.2f} MB"
        times = f"{self.float_latency_ms:.3f} ms -> {self.quantized_latency_ms:.3f} ms"
        kernels = f"{self.integer_kernels} of {self.integer_kernels + self.float_kernels} layers"
        if self.float_products:
            kernels += f"; {self.float_products} products without weights run in float"
        return [
            *rows,
            ("Size", f"{sizes} ({self.size_ratio:.2f} of float)"),
            ("Latency", f"{times} ({self.latency_ratio:.2f} of float; {self.runtime}, one thread)"),
            ("Integer kernels", kernels),
            *(("In float", f"{name}: {why}") for name, why in self.float_layers.items()),
            *((f"Breaks {self.target}", violation) for violation in self.violations),
            *(("Warning", warning) for warning in self.warnings),
        ]

    def __str__(self) -> str:
        return "\n".join(f"{heading:<16} {text}" for heading, text in self.rows())


def measure(float_model: ir.Model, artifact: Artifact, data: Any) -> Verification:
    """Run both models in the artifact's runtime."""
    runtime, reference = artifact.runtime(), artifact.backend.read(float_model)
    dataset = Dataset(data, shared_inputs(float_model, artifact.as_qdq()))
    sizes, kernels = (reference.size(), artifact.size()), artifact.kernels()
    fidelity, saturation = _compare(reference, artifact, dataset)
    latencies = _latencies(reference, artifact, dataset)
    reasons = artifact.plan.float_layers if artifact.plan else {}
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
        operators=dict(sorted(kernels.operators.items())),
        saturation_db=saturation,
        violations=artifact.violations(),
    )
    warnings = tuple(advice(result, fidelity, artifact))
    for warning in warnings:
        _log.warning(warning)
    return replace(result, warnings=warnings)


def steps_apart(trained: Run, float_model: ir.Model, artifact: Artifact, data: Source) -> float:
    """How far an artifact is from its QAT model, whose float export is `float_model`.

    It is the root mean square difference in the worst output, in 8-bit steps of its range.
    """
    file = predictor(artifact.as_qdq(), artifact.session(), output_names(float_model))
    worst = 0.0
    for batch in islice(Dataset(data, shared_inputs(float_model, artifact.as_qdq())), _FEW_BATCHES):
        for ours, theirs in zip(batch.real_rows(trained(batch.feeds)), file(batch), strict=True):
            if ours.dtype.kind == "f" and (finite := np.isfinite(ours)).any():
                step = np.ptp(np.append(ours[finite], 0)) / 255 or 1.0
                difference = np.sqrt(np.mean(np.square(ours[finite] - theirs[finite], dtype=float)))
                worst = max(worst, float(difference / step) if np.isfinite(difference) else np.inf)
    return worst


def _compare(reference: Artifact, artifact: Artifact, dataset: Dataset) -> tuple[Fidelity, float]:
    """The fidelity, and the dB of it that are lost to saturation on this CPU."""
    names = output_names(reference.as_qdq())
    reference, artifact = reference.repeatable(), artifact.repeatable()
    expected = predictor(reference.as_qdq(), reference.session())

    def run(session: Run, batches: Iterable[Batch]) -> tuple[Fidelity, float]:
        """Also gives the SQNR of the first batches alone."""
        actual, early = predictor(artifact.as_qdq(), session, names), 0.0
        fidelity = Fidelity.of(reference.as_qdq())
        for number, batch in enumerate(batches):
            fidelity.add(expected(batch), actual(batch), batch.labels, batch.feeds)
            fidelity.samples += batch.size
            early = fidelity.sqnr if number < _FEW_BATCHES else early
        return fidelity, early

    fidelity, as_run = run(artifact.session(), dataset.tracked("Verifying"))
    if artifact.caveat or not cpu_saturates():
        return fidelity, 0.0
    _, if_exact = run(artifact.exact_session(), islice(dataset, _FEW_BATCHES))
    return fidelity, if_exact - as_run if if_exact > as_run else 0.0


def _latencies(reference: Artifact, artifact: Artifact, dataset: Dataset) -> list[float]:
    feeds = next(dataset.rows_of(next(iter(dataset)))).feeds

    def timed(model: Artifact) -> Callable[[], object]:
        session, encoded = model.session(threads=1), IntegerIO(model.as_qdq()).encode(feeds)
        return lambda: session(encoded)

    return interleaved_medians([timed(reference), timed(artifact)])


def advice(result: Verification, fidelity: Fidelity, artifact: Artifact) -> Iterator[str]:
    if artifact.caveat:
        yield artifact.caveat
    elif result.latency_ratio > 1:
        cause = "Some layers run in float" if result.float_layers else "Its layers may be too small"
        yield (
            f"The INT8 file is slower than float: {result.latency_ratio:.2f} times its latency. "
            f"{cause}."
        )
    yield from randomness_notes(artifact.as_qdq())
    yield from fidelity.length_notes()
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


def interleaved_medians(runs: Sequence[Callable[[], object]], seconds: float = 1.0) -> list[float]:
    """The median time of each run in milliseconds, taking turns for about `seconds`."""
    for run in (*runs, *runs):
        run()
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for run, samples in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            samples.append(time.perf_counter() - start)
    return [1000 * statistics.median(samples) for samples in times]
