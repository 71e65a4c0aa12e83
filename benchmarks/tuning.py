"""`tune` beside NNCF's accuracy control, on a ResNet-18 with two planted outlier channels."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

import eightfold as ef
from benchmarks import models, samples
from benchmarks.measuring import session
from benchmarks.page import Row
from eightfold.data import Source
from eightfold.data.dataset import part_of
from eightfold.evaluate.timing import interleaved_medians
from eightfold.graph.inputs import inputs_of
from eightfold.graph.storage import read_onnx

MAX_DROP = 0.01
FACTOR = 100
BLOCKS = ("/layer1/layer1.1", "/layer3/layer3.0")


def plant(path: Path) -> None:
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
    onnx.save(model, path)


def with_eightfold(path: Path, images, labels) -> onnx.ModelProto:
    return ef.tune(path, (images, labels), max_drop=MAX_DROP).model


def with_nncf(path: Path, images, labels) -> onnx.ModelProto:
    """It calibrates and validates on the same two parts of the photos as `tune`."""
    import nncf

    share, inputs = min(0.5, 128 / len(images)), inputs_of(read_onnx(path))
    calibration, validation = (
        list(part_of(Source.of((images, labels)), share, held_out).read(inputs))
        for held_out in (False, True)
    )

    def validate(model: onnx.ModelProto, items) -> tuple[float, list[float]]:
        loaded = ort.InferenceSession(model.SerializeToString())
        hits = [float(loaded.run(None, feeds)[0].argmax() == label[0]) for feeds, label in items]
        return float(np.mean(hits)), hits

    return nncf.quantize_with_accuracy_control(
        onnx.load(path),
        nncf.Dataset(calibration, lambda item: item[0]),
        nncf.Dataset(validation, lambda item: item[0]),
        validate,
        max_drop=MAX_DROP,
        subset_size=len(calibration),
        preset=nncf.QuantizationPreset.MIXED,
    )


def tuning(data: Path) -> Iterator[Row]:
    images, labels = samples.photos(data, "test", "resnet18", 200, 2)
    with tempfile.TemporaryDirectory() as folder:
        plant(path := Path(folder, "planted.onnx"))
        for name, tool in {"`tune`": with_eightfold, "NNCF": with_nncf}.items():
            start, model = time.perf_counter(), tool(path, images, labels)
            seconds, files = time.perf_counter() - start, (path, model.SerializeToString())
            runs = [partial(session(file).run, None, {"input": images[:1]}) for file in files]
            before, after = interleaved_medians(runs, 4)
            yield {"Tool": name, "Tool s": f"{seconds:.0f}", "Latency": f"{after / before:.2f}"}
