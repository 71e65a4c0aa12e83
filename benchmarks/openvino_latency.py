"""The `openvino` target against NNCF, both run in OpenVINO on one thread.

python benchmarks/openvino_latency.py --data FOLDER --prepare   # quantizes, once
python benchmarks/openvino_latency.py --data FOLDER             # measures
"""

import argparse
import os
from functools import partial
from pathlib import Path

os.environ.setdefault("NNCF_CI", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

import models
import numpy as np
import peers_recipes
import samples

import eightfold as ef
from eightfold.analysis.timing import interleaved_medians
from eightfold.arithmetic import decibels
from eightfold.backends.openvino import OpenVinoSession
from eightfold.graph.storage import read_onnx


def files_of(name: str, data: Path) -> dict[str, Path]:
    source = models.resnet18() if name == "resnet18" else data / "models/efficientnet_lite0.onnx"
    made = {tool: models.CACHE / f"{name}.openvino.{tool}.onnx" for tool in ("NNCF", "Eightfold")}
    return {"float": source, **made}


def prepare(name: str, data: Path) -> None:
    files, images = files_of(name, data), samples.photos(data, "calibration", name)[0]
    batches = [{"input": image[None]} for image in images]
    if not files["NNCF"].exists():
        peers_recipes.nncf(files["float"], batches, files["NNCF"], is_transformer=False)
    ef.quantize(files["float"], batches, target="openvino").save(files["Eightfold"])


def measure(name: str, data: Path, seconds: float) -> None:
    files, images = files_of(name, data), samples.photos(data, "test", name, 32)[0]
    runs = [OpenVinoSession(read_onnx(path), threads=1) for path in files.values()]
    outputs = [np.array([run({"input": image[None]})[0] for image in images]) for run in runs]
    times = interleaved_medians([partial(run, {"input": images[:1]}) for run in runs], seconds)
    for tool, time, output in zip(files, times, outputs, strict=True):
        sqnr = decibels(np.square(outputs[0]).sum(), np.square(output - outputs[0]).sum())
        fidelity = "" if tool == "float" else f"{sqnr:6.1f} dB"
        print(f"{name:<9} {tool:<10} {time:7.2f} ms  {time / times[1]:.2f} of NNCF {fidelity}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--seconds", type=float, default=8)
    options = parser.parse_args()
    for network in ("resnet18", "lite0"):
        if options.prepare:
            prepare(network, options.data)
        else:
            measure(network, options.data, options.seconds)
