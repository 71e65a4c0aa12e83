"""`eightfold verify`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eightfold as ef
from eightfold.cli import options
from eightfold.cli.output import Outcome, summary
from eightfold.errors import ConfigError, DataError, ModelError, listing

Quantized = Annotated[
    Path,
    Argument(
        metavar="QUANTIZED",
        help="Any tool's quantized .onnx or .tflite file, or a QAT .keras file.",
    ),
]
MinSqnr = Annotated[
    float | None, Option(metavar="DB", help="Fail if the worst output's SQNR is below this.")
]
MaxDrop = Annotated[
    float | None,
    Option(metavar="FRACTION", min=0, max=1, help="Fail if accuracy drops more: 0.01 is a point."),
]
MinAgreement = Annotated[
    float | None,
    Option(metavar="FRACTION", min=0, max=1, help="Fail if top-1 agreement is below this."),
]
MaxLatency = Annotated[
    float | None,
    Option(metavar="RATIO", min=0, help="Fail above this multiple of float's latency."),
]
Strict = Annotated[
    bool,
    Option(
        "--strict",
        help="Fail if a layer runs in float, unless it is faster so, or the file breaks the "
        "target's rules.",
    ),
]


def verify(
    float_model: options.FloatModel,
    quantized: Quantized,
    data: options.Data,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    target: options.Target = None,
    min_sqnr: MinSqnr = None,
    max_drop: MaxDrop = None,
    min_agreement: MinAgreement = None,
    max_latency: MaxLatency = None,
    strict: Strict = False,
    trust: options.Trust = False,
) -> Outcome:
    """Measure a quantized file against its float model.

    Shows fidelity, accuracy if the data has labels, size, latency, and which layers really run on
    integer kernels. A missed threshold gives exit status 1.
    """
    thresholds = Thresholds(min_sqnr, max_drop, min_agreement, max_latency, strict)
    samples = options.open_data(data, float_model, resize, mean, std)
    reference, candidate = (options.load_model(path, trust) for path in (float_model, quantized))
    result = ef.verify(reference, candidate, samples, target=target)
    missed = list(thresholds.missed_by(result))
    document = result.to_dict() | {"passed": not missed, "missed": missed}
    return Outcome(document, [summary(result.rows())], missed)


@dataclass(frozen=True)
class Thresholds:
    """The limits that `verify` enforces. A NaN measurement misses its limit."""

    min_sqnr: float | None = None
    max_drop: float | None = None
    min_agreement: float | None = None
    max_latency: float | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and math.isnan(value):
                raise ConfigError(f"--{name.replace('_', '-')} must be a number, not nan.")

    def missed_by(self, result: "ef.Verification") -> Iterator[str]:
        if self.min_sqnr is not None:
            yield from _min_sqnr_failures(result, self.min_sqnr)
        if self.max_drop is not None and not (drop := _accuracy_drop(result)) <= self.max_drop:
            yield f"Accuracy dropped by {drop:.4f}, above --max-drop {self.max_drop:g}."
        least = self.min_agreement
        if least is not None and not (agreement := _required_top1_agreement(result)) >= least:
            yield f"Top-1 agreement is {agreement:.4f}, below --min-agreement {least:g}."
        most = self.max_latency
        if most is not None and "latency" in result.unmeasured:
            yield "The latency could not be measured, so --max-latency is not met."
        elif most is not None and not (ratio := result.latency_ratio) <= most:
            yield f"Latency is {ratio:.2f} of float's, above --max-latency {most:g}."
        if self.strict and "kernels" in result.unmeasured:
            yield "The kernels could not be measured, so --strict is not met."
        unwanted = [name for name in result.float_layers if name not in result.faster_in_float]
        if self.strict and unwanted:
            yield f"These layers run in float: {listing(unwanted)}."
        if self.strict and result.violations:
            yield f"The file breaks the rules of {result.target}."


def _min_sqnr_failures(result: "ef.Verification", least: float) -> Iterator[str]:
    if math.isnan(result.sqnr):
        yield "No output could be compared, so --min-sqnr is not met."
    elif not result.is_representative:
        yield (
            f"The outputs' lengths differ in {result.length_mismatch:.0%} of the batches, which "
            "leaves too few to meet --min-sqnr."
        )
    elif result.sqnr < least:
        yield f"SQNR is {result.sqnr:.2f} dB, below --min-sqnr {least:g}."


def _accuracy_drop(result: "ef.Verification") -> float:
    if result.float_accuracy is None or result.quantized_accuracy is None:
        raise DataError(
            "--max-drop needs class labels in the data: a `labels` array of class numbers in a "
            ".npz file, or photos in a subfolder for each class. Without labels, use "
            "--min-agreement or --min-sqnr."
        )
    # Rounded, since 0.93 - 0.92 is a little over 0.01 in floating point.
    return round(result.float_accuracy - result.quantized_accuracy, 12)


def _required_top1_agreement(result: "ef.Verification") -> float:
    if result.top1_agreement is None:
        raise ModelError("--min-agreement needs a model that gives class scores. Use --min-sqnr.")
    return result.top1_agreement
