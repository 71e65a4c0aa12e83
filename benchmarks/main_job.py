"""Do four well-known networks run wholly on integer kernels, from a file of a quarter the size?

    python -m benchmarks.main_job --data FOLDER

The kernels are counted in the graph that ONNX Runtime optimises, without Eightfold's help.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import onnx

import eightfold as ef
from benchmarks import models, samples
from tests.support import float_kernels, kernels

PHOTOS = 32
INTEGER_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat")


def with_statistics(model: keras.Model, images: np.ndarray) -> keras.Model:
    """Random weights give sane activations once BatchNormalization has seen real data."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images, training=True)
    return model


def cases(data: Path, folder: Path) -> Iterator[tuple[str, object, Path, np.ndarray]]:
    """A name, what is quantized, its float file, and the calibration images."""
    images, _ = samples.photos(data, "calibration", "resnet18", PHOTOS)
    channels_last = images.transpose(0, 2, 3, 1)
    for build in (keras.applications.ResNet50, keras.applications.MobileNetV2):
        model = with_statistics(build(weights=None), channels_last[:8])
        ef.export_float(model, folder / "float.onnx")
        yield f"Keras {build.__name__}", model, folder / "float.onnx", channels_last
    yield "ResNet-18", models.resnet18(), models.resnet18(), images
    lite0 = data / "models" / "efficientnet_lite0.onnx"
    yield (
        "EfficientNet-Lite0",
        lite0,
        lite0,
        samples.photos(data, "calibration", "lite0", PHOTOS)[0],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    data = parser.parse_args().data

    keras.utils.set_random_seed(0)
    print(
        "| Model | Conv, Gemm and MatMul | On integer kernels | In float | Float | INT8 | Ratio |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        int8_path = Path(folder, "int8.onnx")
        for name, model, float_path, images in cases(data, Path(folder)):
            ef.quantize(model, images).save(int8_path)
            nodes = onnx.load(float_path).graph.node
            layers = sum(node.op_type in ("Conv", "Gemm", "MatMul") for node in nodes)
            counts = kernels(int8_path)
            integer = sum(counts[op_type] for op_type in INTEGER_KERNELS)
            before, after = (path.stat().st_size / 1e6 for path in (float_path, int8_path))
            print(
                f"| {name} | {layers} | {integer} | {float_kernels(int8_path)} "
                f"| {before:.1f} MB | {after:.1f} MB | {after / before:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
