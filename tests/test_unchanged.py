"""After any call, whether it succeeds or fails, the user's model is bit for bit what it was.

A front end is one row of `SUBJECTS`, and an entry point one row of `ENTRY_POINTS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import keras
import onnx
import pytest

import eightfold as ef
from eightfold.compat.paddle_quantization import PTQ, QAT
from tests.frontends.eager import networks
from tests.frontends.eager.snapshot import snapshot
from tests.frontends.keras.snapshot import restless_model, snapshot as keras_snapshot
from tests.frontends.tflite.nets import classifier
from tests.support import normal, residual_network
from tests.support.packages import need

IMAGES = normal(16, 3, 16, 16)
FAST = ef.QuantConfig(effort="fast")


@dataclass
class Subject:
    """A model, and how to use it.

    Attributes:
        unfit: Data that the model fails on.
        snapshot: Gives all that a model holds, to compare with `==`.
        train: Trains a QAT model for a step. It is `None` for a model that cannot be trained.
        watched: Each model that must not change, with its snapshot.
    """

    model: Any
    data: Any
    unfit: Any
    snapshot: Callable[[Any], Any]
    train: Callable[[Any], Any] | None = None
    watched: list[tuple[Any, Any]] = field(default_factory=list)

    def watch(self, model):
        self.watched.append((model, self.snapshot(model)))
        return model


def module(framework, folder: Path):
    nn, images = framework(), networks.IMAGES
    train = partial(networks.train, nn, feeds={"image": images}, steps=1, rate=1e-3)
    return Subject(networks.restless(nn), images, images[:, :2], snapshot, train)


def keras_model(folder: Path):
    model, data = restless_model()

    def train(qat):
        qat.compile("sgd", "mse")
        qat.train_on_batch(data[:4], normal(4, 4))
        return qat

    return Subject(model, data, data[:, :2, :5], keras_snapshot, train)


def onnx_proto(folder: Path):
    return Subject(residual_network(), IMAGES, IMAGES[:, :2], onnx.ModelProto.SerializeToString)


def files_beside(path: Path):
    return {
        x: (x.read_bytes(), x.stat().st_mtime_ns) for x in path.parent.rglob("*") if x.is_file()
    }


def stored(name, write, data, folder: Path):
    (folder / "source").mkdir()
    write(path := folder / "source" / name)
    return Subject(path, data, data[:, :2, :2, :2], files_beside)


def write_onnx(path):
    onnx.save(residual_network(), path, save_as_external_data=True, location="weights")


def write_tflite(path):
    net, result = classifier()
    path.write_bytes(net.content(result))


def write_keras(path):
    layers = [keras.layers.Flatten(), keras.layers.Dense(2)]
    keras.Sequential([keras.Input(IMAGES.shape[1:]), *layers]).save(path)


def write_saved_model(path):
    import tensorflow as tf

    net = tf.Module()
    net.kernel = tf.Variable(normal(16, 8))
    spec = tf.TensorSpec((None, *IMAGES.shape[1:]))
    net.serve = tf.function(lambda x: {"y": x @ net.kernel}, input_signature=[spec])
    tf.saved_model.save(net, str(path), net.serve)


def write_paddle(path):
    paddle = need("paddle")
    spec = paddle.static.InputSpec([None, *IMAGES.shape[1:]], "float32", "x")
    paddle.jit.save(paddle.nn.Conv2D(3, 4, 1), str(path / "model"), [spec])


def quantized(subject):
    return ef.quantize(subject.model, subject.data, config=FAST)


def trained(subject):
    qat = subject.train(ef.prepare_qat(subject.model, subject.data, config=FAST))
    qat.train() if hasattr(qat, "train") else None
    return subject.watch(qat)


def flow(kind, subject, data, folder):
    steps = kind(FAST)
    ready = subject.train(steps.quantize(subject.model))
    ef.convert(steps.convert(subject.watch(ready)), data)


ANY_MODEL = {
    "quantize": lambda s, data, folder: ef.quantize(s.model, data),
    "verify": lambda s, data, folder: ef.verify(s.model, quantized(s), data),
    "result.verify": lambda s, data, folder: quantized(s).verify(data),
    "tune": lambda s, data, folder: ef.tune(s.model, data, min_sqnr=20),
    "debugger": lambda s, data, folder: ef.QuantizationDebugger(s.model, data).ranking(),
    "collect_statistics": lambda s, data, folder: ef.collect_statistics(s.model, data),
}
LIVE_MODEL = {
    "export_float": lambda s, data, folder: ef.export_float(s.model, folder / "float.onnx", data),
    "prepare_qat": lambda s, data, folder: s.train(ef.prepare_qat(s.model, data)),
    "convert": lambda s, data, folder: ef.convert(trained(s), data),
    "verify_qat": lambda s, data, folder: ef.verify(qat := trained(s), qat, data),
}
PADDLE_FLOWS = {"QAT": partial(flow, QAT), "PTQ": partial(flow, PTQ)}
ENTRY_POINTS = ANY_MODEL | LIVE_MODEL | PADDLE_FLOWS

# What makes the subject in a folder, the entry points that take it, and its marks.
EXTRAS, KERAS = [pytest.mark.extras], [pytest.mark.keras, pytest.mark.slow]
SUBJECTS = {
    "torch": (partial(module, networks.in_torch), ANY_MODEL | LIVE_MODEL, EXTRAS),
    "paddle": (partial(module, networks.in_paddle), ENTRY_POINTS, EXTRAS),
    "keras": (keras_model, ANY_MODEL | LIVE_MODEL, KERAS),
    "proto": (onnx_proto, ANY_MODEL, []),
    "onnx_file": (partial(stored, "m.onnx", write_onnx, IMAGES), ANY_MODEL, []),
    "tflite_file": (partial(stored, "m.tflite", write_tflite, normal(16, 8, 8, 3)), ANY_MODEL, []),
    "keras_file": (partial(stored, "m.keras", write_keras, IMAGES), ANY_MODEL, []),
    "saved_model": (partial(stored, "m", write_saved_model, IMAGES), ANY_MODEL, EXTRAS),
    "paddle_file": (partial(stored, "m", write_paddle, IMAGES), ANY_MODEL, EXTRAS),
}
CASES = [
    pytest.param(make, call, marks=marks, id=f"{name}-{entry}")
    for name, (make, entries, marks) in SUBJECTS.items()
    for entry, call in entries.items()
]


@pytest.mark.parametrize("fails", [False, True], ids=["succeeds", "fails"])
@pytest.mark.parametrize(("make", "call"), CASES)
def test_the_users_model_is_as_it_was(make, call, fails, tmp_path):
    subject = make(tmp_path)
    subject.watch(subject.model)
    if fails:
        with pytest.raises(ef.EightfoldError):
            call(subject, subject.unfit, tmp_path)
    else:
        call(subject, subject.data, tmp_path)
    for model, before in subject.watched:
        assert subject.snapshot(model) == before
