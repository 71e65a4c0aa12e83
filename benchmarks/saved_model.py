"""`quantize_saved_model` on ResNet-18 and EfficientNet-Lite0, run by `tf.saved_model.load`.

python benchmarks/saved_model.py --data FOLDER
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import models
import numpy as np
import samples
import tensorflow as tf

from eightfold.arithmetic import decibels
from eightfold.backends.litert.lowering import lower
from eightfold.backends.saved_model.graph import SavedGraph
from eightfold.compat import tf_quantization as quant
from eightfold.graph.simplify import normalized
from eightfold.graph.storage import read_onnx

KEY = "serving_default"
LEAST_DB = {"resnet18": 32, "lite0": 22}
MOST_LATENCY, MOST_SIZE = 1.3, 0.3


def float_saved_model(source: Path, folder: Path) -> Path:
    """Write a float ONNX file as a SavedModel, whose images are channels-last."""
    graph = SavedGraph()
    graph.add(KEY, lower(normalized(read_onnx(source)), channels_last=True))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "saved_model.pb").write_bytes(graph.serialized())
    return folder


def photos(data: Path, split: str, name: str, count: int) -> np.ndarray:
    return np.ascontiguousarray(samples.photos(data, split, name, count)[0].transpose(0, 2, 3, 1))


def size_of(folder: Path) -> int:
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".onnx")
    return sum(file.stat().st_size for file in files)


def cpu_seconds(run, image) -> float:
    start = time.process_time()
    run(image)
    return time.process_time() - start


def measure(name: str, data: Path, work: Path, rounds: int, per_channel: bool) -> None:
    source = models.resnet18() if name == "resnet18" else data / "models/efficientnet_lite0.onnx"
    folders = float_saved_model(source, work / "float"), work / "int8"
    options = quant.QuantizationOptions(enable_per_channel_quantization=per_channel)
    quant.quantize_saved_model(*folders, options, photos(data, "calibration", name, 32))

    loaded = [tf.saved_model.load(str(folder)) for folder in folders]
    runs = [model.signatures[KEY] for model in loaded]
    images = [tf.constant(image[None]) for image in photos(data, "test", name, 64)]
    wanted, given = (np.array([tf.nest.flatten(run(x))[0] for x in images]) for run in runs)
    sqnr = decibels(np.square(wanted).sum(), np.square(given - wanted).sum())
    times = [[cpu_seconds(run, images[0]) for run in runs] for _ in range(rounds)]
    latency = statistics.median(int8 / floats for floats, int8 in times)
    before, after = map(size_of, folders)
    print(
        f"{name:<9} {sqnr:.1f} dB (at least {LEAST_DB[name]}), latency {latency:.2f} of float's "
        f"{1000 * statistics.median(pair[0] for pair in times):.1f} ms (at most {MOST_LATENCY}), "
        f"size {after / before:.3f} of {before / 1e6:.1f} MB (at most {MOST_SIZE})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--per-tensor", action="store_true", help="as TensorFlow does by default")
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    for network in LEAST_DB:
        with tempfile.TemporaryDirectory() as work:
            measure(network, arguments.data, Path(work), arguments.rounds, not arguments.per_tensor)
