"""One member of each `keras.applications` family, through float export, QAT and LiteRT."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import onnxruntime as ort

import eightfold as ef
from benchmarks.measuring import in_fresh_process
from benchmarks.page import Row

# Small inputs keep the run short.
FAMILIES = {
    "ConvNeXtTiny": 64,
    "DenseNet121": 64,
    "EfficientNetB0": 64,
    "EfficientNetV2B0": 64,
    "InceptionResNetV2": 75,
    "InceptionV3": 139,
    "MobileNet": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "NASNetMobile": 64,
    "ResNet50": 64,
    "ResNet50V2": 64,
    "VGG19": 32,
    "Xception": 71,
}


def with_statistics(model, images):
    """Without statistics from data, an untrained network's activations vanish.

    Centred on each ReLU's bend, they are chaotic, and any rounding grows from layer to layer.
    """
    norms = [x for x in model._flatten_layers() if isinstance(x, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
        norm.beta.assign(keras.ops.full(norm.beta.shape, 1.5))
    model(images, training=True)
    for norm in norms:
        norm.momentum = 0.99
    return model


def network(name: str, size: int):
    keras.utils.set_random_seed(0)
    shape = (size, size, 3)
    images = np.random.default_rng(0).uniform(0, 255, (8, *shape)).astype("f")
    options = {"weights": None, "input_shape": shape, "classes": 10}
    model = getattr(keras.applications, name)(**options)
    model.layers[-1].activation = keras.activations.linear  # A flat softmax would hide errors.
    return with_statistics(model, images), images


def measure(model, images):
    """The float export's error as a share of the output's range, and the INT8 file's figures."""
    expected = keras.ops.convert_to_numpy(model(images))
    with tempfile.TemporaryDirectory() as folder:
        ef.export_float(model, f"{folder}/float.onnx")
        session = ort.InferenceSession(f"{folder}/float.onnx")
    error = np.abs(session.run(None, {session.get_inputs()[0].name: images})[0] - expected).max()
    # The question is which layers can run in integers, so none is left in float for speed.
    config = ef.QuantConfig(repair=False)
    for kind in dict.fromkeys(type(x) for x in model.layers if type(x).__name__.endswith("Conv2D")):
        config.add_type_config(kind, activation=ef.AUTO, weight=ef.AUTO)
    qat = ef.prepare_qat(model, images, config=config)
    qat.compile(keras.optimizers.SGD(1e-6), "mse")
    assert np.isfinite(qat.train_on_batch(images, expected))
    return error / np.ptp(expected), ef.convert(qat).verify(images)


def _row(name: str) -> Row:
    model, images = network(name, FAMILIES[name])
    error, trained = measure(model, images)
    config = ef.QuantConfig(target="litert", repair=False)
    lite = ef.quantize(model, images, config=config).verify(images)
    row = {"Model": name, "Export error": f"{error:.0e}"}
    for title, each in {"ONNX": trained, "LiteRT": lite}.items():
        kernels = each.integer_kernels + each.float_kernels
        row[f"{title}: in float"] = f"{each.float_kernels} of {kernels}"
        row[f"{title}: SQNR"] = f"{each.sqnr:.1f}"
    return row


def applications(data: Path) -> Iterator[Row]:
    """Each in its own process, so that memory does not pile up."""
    return (in_fresh_process(_row, name) for name in FAMILIES)
