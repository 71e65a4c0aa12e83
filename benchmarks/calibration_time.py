"""Percentile calibration of ResNet-18, from file to file, against ONNX Runtime's quantizer.

python benchmarks/calibration_time.py --data FOLDER
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
from pathlib import Path

import models
import samples

import eightfold as ef


def with_eightfold(model: Path, batches: list[dict], output: Path) -> None:
    config = ef.QuantConfig(activation=ef.quanters.Percentile(99.999))
    ef.quantize(model, batches, config=config).save(output)


def with_onnxruntime(model: Path, batches: list[dict], output: Path) -> None:
    """Its advised pre-processing is left out, which only favours it."""
    from onnxruntime import quantization as q

    with contextlib.redirect_stdout(io.StringIO()):
        q.quantize_static(
            model,
            output,
            samples.ort_reader(batches),
            per_channel=True,
            activation_type=q.QuantType.QUInt8,
            calibrate_method=q.CalibrationMethod.Percentile,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--photos", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    images, _ = samples.photos(options.data, "calibration", "resnet18", options.photos)
    model, batches = models.resnet18(), [{"input": image[None]} for image in images]
    seconds = {with_eightfold: [], with_onnxruntime: []}
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(options.rounds):
            for tool, times in seconds.items():
                start = time.perf_counter()
                tool(model, batches, Path(scratch, "int8.onnx"))
                times.append(time.perf_counter() - start)
    ours, theirs = map(statistics.median, seconds.values())
    print(f"Eightfold {ours:.2f} s, ONNX Runtime {theirs:.2f} s: {ours / theirs:.2f} of its time")


if __name__ == "__main__":
    main()
