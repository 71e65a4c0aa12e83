"""What a user should know about a measured file before shipping it."""

from __future__ import annotations

from collections.abc import Iterator

from eightfold.errors import listing
from eightfold.runtime.engines import Engine
from eightfold.runtime.fidelity import Fidelity
from eightfold.runtime.verification import Verification

POOR_SQNR = 12.0
POOR_ACCURACY_DROP = 0.02
_SATURATION_DB = 1.0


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
