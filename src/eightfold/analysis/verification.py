"""`Verification`: what a quantized file costs and gains, as it really runs."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any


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
