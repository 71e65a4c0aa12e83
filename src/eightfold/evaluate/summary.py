"""`Verification`: the figures that `verify` returns, and how they are shown."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from eightfold.errors import listing
from eightfold.evaluate.generation import Generation
from eightfold.evaluate.verdicts import MOST_MISMATCHED, Verdict, worst_of
from eightfold.plan import FASTER_IN_FLOAT


@dataclass(frozen=True)
class Verification:
    """A quantized model, measured against its float model.

    Attributes:
        verdict: "good", "lossy" or "ruined". `None` if no output could be judged.
        runtime: The runtime that was measured, and its version.
        sqnr: The signal-to-noise ratio of the worst output that is no state, in dB. NaN if none
            could be compared. `output_sqnr` has each one's.
        cosine: The mean cosine similarity of the samples, for the worst output.
        top1_agreement: How often both models pick the same class, for every sample, token or pixel.
        kl_divergence: The mean KL divergence from the float model's class scores, in nats.
        float_score: What `evaluate` gave for the float model.
        state_outputs: The caches and states, which set no headline figure.
        length_mismatch: The share of batches in which an output had another shape than the float
            model's, for the output where that happened most. `sqnr` covers the other batches.
        float_accuracy: The float model's accuracy, if the data has labels.
        float_latency_ms: The time for one sample on one thread.
        slowest_operators: For a slow file, the operators that take the most time, and their shares.
        integer_kernels: How many convolutions and matrix products run in integers.
        float_layers: The layers with weights that run in float, each with the reason if known.
        float_products: How many products without weights, as in attention, run in float.
        operators: A count of each operator in the runtime's optimised graph.
        saturation_db: How much SQNR this CPU loses to products that saturate 16 bits.
        steps_from_training: If a QAT model was given as the float one: how far the file's outputs
            are from that model's own, in 8-bit steps of their range.
        violations: Where the file breaks the target's rules.
        outside_xnnpack: The operator of each node that LiteRT runs on its slower built-in kernels.
        cpu_nodes: For an NPU, the type by name of each node that falls back to the CPU, if counted.
        firmware_bytes: For a microcontroller, the `flash` of its C++ array, and its `arena` if
            tflite-micro is installed.
        unmeasured: The measurements that failed, each with the reason.
        warnings: What the user should know before shipping the file.
        signatures: For a .tflite file that has several, the figures of each, by its key.
        generation: For a model that generates, its perplexity and speeds. The latencies are then
            those of one step, and the float one is PyTorch's.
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
    kl_divergence: float | None = None
    float_score: float | None = None
    quantized_score: float | None = None
    state_outputs: tuple[str, ...] = ()
    length_mismatch: float = 0.0
    slowest_operators: dict[str, float] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
    outside_xnnpack: dict[str, str] = field(default_factory=dict)
    verdict: Verdict | None = None
    signatures: dict[str, "Verification"] = field(default_factory=dict)
    generation: Generation | None = None
    cpu_nodes: dict[str, str] | None = None
    firmware_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def size_ratio(self) -> float:
        return self.quantized_bytes / self.float_bytes

    @property
    def latency_ratio(self) -> float:
        return self.quantized_latency_ms / self.float_latency_ms

    @property
    def float_kernels(self) -> int:
        return len(self.float_layers)

    @property
    def faster_in_float(self) -> list[str]:
        """Those of `float_layers` that were left in float because the model is faster so."""
        return [name for name, why in self.float_layers.items() if why == FASTER_IN_FLOAT]

    @property
    def is_representative(self) -> bool:
        """Whether `sqnr` covers enough of the data to be held against a threshold."""
        return not math.isnan(self.sqnr) and self.length_mismatch <= MOST_MISMATCHED

    def to_dict(self) -> dict[str, Any]:
        derived = ("size_ratio", "latency_ratio", "float_kernels")
        signatures = {"signatures": {key: x.to_dict() for key, x in self.signatures.items()}}
        return asdict(self) | {name: getattr(self, name) for name in derived} | signatures

    def rows(self) -> list[tuple[str, str]]:
        """The summary as pairs of a heading and a line of text."""
        return [
            ("Verdict", self.verdict or "None: no output could be judged"),
            *(
                ("Signature", f"{key}: {x.verdict}, {x.sqnr:.1f} dB SQNR")
                for key, x in self.signatures.items()
            ),
            *(self.generation.rows() if self.generation else self._fidelity_rows()),
            *self._size_and_speed_rows(),
            *self._firmware_rows(),
            *self._float_layer_rows(),
            *((f"Breaks {self.target}", violation) for violation in self.violations),
            *(("Warning", warning) for warning in self.warnings),
        ]

    def __str__(self) -> str:
        return "\n".join(f"{heading:<16} {text}" for heading, text in self.rows())

    def _firmware_rows(self) -> Iterator[tuple[str, str]]:
        for part, size in self.firmware_bytes.items():
            yield part.capitalize(), f"{size / 1000:.1f} kB"
        if self.firmware_bytes:
            yield "Operators", ", ".join(sorted(self.operators))

    def _fidelity_rows(self) -> Iterator[tuple[str, str]]:
        figures = f"{self.sqnr:.1f} dB SQNR, cosine {self.cosine:.4f}"
        figures = "No output could be compared" if math.isnan(self.sqnr) else figures
        yield "Fidelity", f"{figures}, on {self.samples} samples"
        if self.length_mismatch:
            yield "Lengths differ", f"In {self.length_mismatch:.0%} of the batches"
        if states := [x for x in self.state_outputs if not math.isnan(self.output_sqnr[x])]:
            worst = min(states, key=self.output_sqnr.__getitem__)
            sqnr = self.output_sqnr[worst]
            yield "States", f"{sqnr:.1f} dB SQNR in {worst}, the worst of {len(states)}"
        if self.top1_agreement is not None:
            yield "Top-1 agreement", f"{self.top1_agreement:.2%}"
        if self.kl_divergence is not None:
            yield "KL divergence", f"{self.kl_divergence:.3g} nats"
        if self.float_accuracy is not None and self.quantized_accuracy is not None:
            yield "Accuracy", f"{self.float_accuracy:.2%} -> {self.quantized_accuracy:.2%}"
        if self.float_score is not None and self.quantized_score is not None:
            yield "Score", f"{self.float_score:.4g} -> {self.quantized_score:.4g}"
        if self.steps_from_training is not None:
            yield "As trained", f"{self.steps_from_training:.2f} steps from the QAT model"

    def _float_layer_rows(self) -> Iterator[tuple[str, str]]:
        if self.faster_in_float:
            yield "Faster in float", listing(self.faster_in_float, 3)
        for name, why in self.float_layers.items():
            if why != FASTER_IN_FLOAT:
                yield "In float", f"{name}: {why}"

    def _size_and_speed_rows(self) -> Iterator[tuple[str, str]]:
        sizes = f"{self.float_bytes / 1e6:.2f} MB -> {self.quantized_bytes / 1e6:.2f} MB"
        yield "Size", f"{sizes} ({self.size_ratio:.2f} of float)"
        if not math.isnan(self.quantized_latency_ms) and not self.generation:
            times = f"{self.float_latency_ms:.3f} ms -> {self.quantized_latency_ms:.3f} ms"
            ratio = f"{self.latency_ratio:.2f} of float"
            yield "Latency", f"{times} ({ratio}; {self.runtime}, one thread)"
        if self.slowest_operators:
            yield "Time goes to", shares(self.slowest_operators)
        if "kernels" not in self.unmeasured:
            text = f"{self.integer_kernels} of {self.integer_kernels + self.float_kernels} layers"
            if self.float_products:
                text += f"; {self.float_products} products without weights run in float"
            yield "Integer kernels", text
        if self.cpu_nodes is not None:
            yield "On the CPU", named_operators(self.cpu_nodes) if self.cpu_nodes else "No node"
        if self.outside_xnnpack:
            yield "Outside XNNPACK", named_operators(self.outside_xnnpack)


def overall(by_signature: Mapping[str, Verification]) -> Verification:
    """A whole file's figures: the worst fidelity of its signatures, and the sum of their costs."""
    parts = by_signature.values()

    def total(name: str) -> Any:
        return sum(getattr(part, name) for part in parts)

    def by_path(name: str) -> dict[str, Any]:
        return {
            f"{key}/{k}": x
            for key, part in by_signature.items()
            for k, x in getattr(part, name).items()
        }

    def sentences(name: str) -> tuple[str, ...]:
        return tuple(
            f"In the signature {key!r}: {x}"
            for key, part in by_signature.items()
            for x in getattr(part, name)
        )

    labelled = [part for part in parts if part.float_accuracy is not None]
    most_harmed = max(
        labelled or parts, key=lambda x: (x.float_accuracy or 0) - (x.quantized_accuracy or 0)
    )
    agreements = (part.top1_agreement for part in parts if part.top1_agreement is not None)
    return replace(
        min(parts, key=lambda x: (x.is_representative, x.sqnr)),
        verdict=worst_of(part.verdict for part in parts),
        top1_agreement=min(agreements, default=None),
        float_accuracy=most_harmed.float_accuracy,
        quantized_accuracy=most_harmed.quantized_accuracy,
        float_latency_ms=total("float_latency_ms"),
        quantized_latency_ms=total("quantized_latency_ms"),
        integer_kernels=total("integer_kernels"),
        float_products=total("float_products"),
        operators=dict(sum((Counter(part.operators) for part in parts), Counter())),
        output_sqnr=by_path("output_sqnr"),
        state_outputs=tuple(
            f"{key}/{x}" for key, part in by_signature.items() for x in part.state_outputs
        ),
        float_layers=by_path("float_layers"),
        outside_xnnpack=by_path("outside_xnnpack"),
        unmeasured={name: why for part in parts for name, why in part.unmeasured.items()},
        violations=sentences("violations"),
        warnings=sentences("warnings"),
        signatures=dict(by_signature),
    )


def named_operators(by_node: dict[str, str]) -> str:
    kinds = dict.fromkeys(by_node.values())
    return "; ".join(f"{k} at {listing((x for x in by_node if by_node[x] == k), 3)}" for k in kinds)


def shares(by_name: dict[str, float]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in by_name.items())
