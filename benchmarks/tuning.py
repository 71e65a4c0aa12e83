"""`tune` against NNCF's accuracy control, on a ResNet-18 with two planted outlier channels.

python benchmarks/tuning.py --data FOLDER [--steps plant eightfold nncf compare] [--photos 500]

The steps share their files through the cache, so each can be run by itself.
"""

import argparse
import json
import time
from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime as ort
import samples
from onnx import numpy_helper

import eightfold as ef
from eightfold.analysis.timing import interleaved_medians

MAX_DROP = 0.01
FACTOR = 100
BLOCKS = ("/layer1/layer1.1", "/layer3/layer3.0")
FOLDER = models.CACHE / "tuning"
PLANTED = FOLDER / "planted.onnx"


def session(path: Path, threads: int = 0) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(path, options)


def accuracy(path: Path, images, labels) -> float:
    loaded = session(path)
    guesses = [loaded.run(None, {"input": image[None]})[0].argmax() for image in images]
    return float(np.mean(guesses == labels))


def plant(images, labels) -> dict:
    """One channel of each block's first convolution grows, and the second undoes that."""
    model = onnx.load(models.resnet18())
    nodes = {node.name: node for node in model.graph.node}
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for block in BLOCKS:
        first, second = (nodes[f"{block}/{name}/Conv"] for name in ("conv1", "conv2"))
        names = (*first.input[1:], second.input[1])
        weight, bias, reader = arrays = [numpy_helper.to_array(tensors[x]).copy() for x in names]
        channel = bias.argmax()  # One that fires often.
        weight[channel] *= FACTOR
        bias[channel] *= FACTOR
        reader[:, channel] /= FACTOR
        for name, array in zip(names, arrays, strict=True):
            tensors[name].CopyFrom(numpy_helper.from_array(array, name))
    onnx.save(model, PLANTED)
    ef.quantize(PLANTED, images[:: max(1, len(images) // 128)]).save(FOLDER / "plain.onnx")
    return {
        name: accuracy(FOLDER / f"{name}.onnx", images, labels) for name in ("planted", "plain")
    }


def eightfold(images, labels) -> dict:
    result = ef.tune(PLANTED, (images, labels), max_drop=MAX_DROP)
    result.save(FOLDER / "eightfold.onnx")
    trials = [(trial.change, trial.scores.drop) for trial in result.trials]
    return {"met": result.met_budget, "float layers": result.float_layers, "drops": trials}


def nncf(images, labels) -> dict:
    """It calibrates and validates on the same two parts of the photos as `tune`."""
    import nncf

    from eightfold.data import Source
    from eightfold.data.dataset import part_of
    from eightfold.graph.inputs import inputs_of
    from eightfold.graph.storage import read_onnx

    share, inputs = min(0.5, 128 / len(images)), inputs_of(read_onnx(PLANTED))
    calibration, validation = (
        list(part_of(Source.of((images, labels)), share, held_out).read(inputs))
        for held_out in (False, True)
    )

    def validate(model: onnx.ModelProto, items) -> tuple[float, list[float]]:
        loaded = ort.InferenceSession(model.SerializeToString())
        hits = [float(loaded.run(None, feeds)[0].argmax() == label[0]) for feeds, label in items]
        return float(np.mean(hits)), hits

    quantized = nncf.quantize_with_accuracy_control(
        onnx.load(PLANTED),
        nncf.Dataset(calibration, lambda item: item[0]),
        nncf.Dataset(validation, lambda item: item[0]),
        validate,
        max_drop=MAX_DROP,
        subset_size=len(calibration),
        preset=nncf.QuantizationPreset.MIXED,
    )
    onnx.save(quantized, FOLDER / "nncf.onnx")
    return {}


def compare(images, labels) -> dict:
    paths = {name: FOLDER / f"{name}.onnx" for name in ("planted", "eightfold", "nncf")}
    paths = {name: path for name, path in paths.items() if path.exists()}
    sessions = [session(path, threads=1) for path in paths.values()]
    runs = [lambda each=each: each.run(None, {"input": images[:1]}) for each in sessions]
    return {"ms on one thread": dict(zip(paths, interleaved_medians(runs, 4), strict=True))}


STEPS = {step.__name__: step for step in (plant, eightfold, nncf, compare)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--photos", type=int, default=500)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    all_images, all_labels = samples.photos(arguments.data, "test", "resnet18")
    chosen = np.linspace(0, len(all_images) - 1, arguments.photos).astype(int)
    for name in arguments.steps:
        start = time.perf_counter()
        figures = STEPS[name](all_images[chosen], all_labels[chosen])
        print(name, json.dumps(figures | {"seconds": time.perf_counter() - start}), flush=True)
