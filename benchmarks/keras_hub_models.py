"""Pretrained keras-hub models after training and through QAT, scored on held-out data.

Each file is run in a plain ONNX Runtime session, and compared with the task's own `predict`.
"""

from collections.abc import Iterator
from pathlib import Path

import keras
import keras_hub
import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import eightfold as ef
from benchmarks.measuring import sqnr
from benchmarks.models import DISTILBERT
from benchmarks.page import Row
from benchmarks.samples import sentences, table

RESNET = "hf://timm/resnet18.a1_in1k"


def scored(name: str, result, feeds, expected, labels) -> Row:
    session = ort.InferenceSession(result.model.SerializeToString())
    feeds = feeds if isinstance(feeds, dict) else {session.get_inputs()[0].name: feeds}
    batches = ({k: x[at : at + 50] for k, x in feeds.items()} for at in range(0, len(labels), 50))
    actual = np.concatenate([session.run(None, batch)[0] for batch in batches])
    return {
        "File": name,
        "SQNR": f"{sqnr(expected, actual):.1f}",
        "Accuracy": f"{np.mean(actual.argmax(1) == labels):.1%}",
        "Labels as float": f"{np.mean(actual.argmax(1) == expected.argmax(1)):.1%}",
    }


def distilled(model, texts: list[str], logits, rate: float, epochs: int):
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * len(texts) // 16)
    keras.utils.set_random_seed(0)
    model.compile(optimizer=keras.optimizers.Adam(schedule), loss="mse", metrics=None)
    model.fit(texts, logits, batch_size=16, epochs=epochs, verbose=0)
    return model


def sentiment_classifier():
    """keras-hub converts the backbone, but not the head. Distillation wants no dropout."""
    preset = f"hf://{DISTILBERT}"
    task = keras_hub.models.DistilBertTextClassifier(
        keras_hub.models.DistilBertBackbone.from_preset(preset),
        num_classes=2,
        preprocessor=keras_hub.models.DistilBertTextClassifierPreprocessor.from_preset(
            preset, sequence_length=64
        ),
    )
    weights = load_file(hf_hub_download(DISTILBERT, "model.safetensors"))
    for layer, name in ((task.pooled_dense, "pre_classifier"), (task.output_dense, "classifier")):
        layer.set_weights([weights[f"{name}.weight"].T, weights[f"{name}.bias"]])
    for layer in task._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    return task


def hub_training(data: Path) -> Iterator[Row]:
    task, rows = sentiment_classifier(), table(data, "sst2_dev")
    texts, labels = [row["sentence"] for row in rows], np.array([int(x["label"]) for x in rows])
    train = [row["sentence"] for row in table(data, "sst2_calibration")]
    train += sentences(data, "calibration", 64)
    feeds = {name: np.asarray(x, "int32") for name, x in task.preprocessor(texts).items()}
    expected, logits = task.predict(texts, verbose=0), task.predict(train, verbose=0)
    scoring = feeds, expected, labels
    yield {"File": "Float", "SQNR": "", "Accuracy": f"{np.mean(expected.argmax(1) == labels):.1%}"}

    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=2), effort="high")
    yield scored(
        "2-bit weights, high effort", ef.quantize(task, train[:128], config=config), *scoring
    )
    qat = distilled(ef.prepare_qat(task, train[:128], config=config), train, logits, 5e-5, epochs=3)
    yield scored("2-bit weights, QAT after 60 steps", ef.convert(qat), *scoring)


def hub_photos(data: Path) -> Iterator[Row]:
    def photos(split: str):
        files = sorted((data / "photos" / split).glob("*.jpg"))
        pixels = [np.asarray(Image.open(file).convert("RGB"), np.float32) for file in files]
        return np.array(pixels), np.array([int(file.stem) for file in files])

    task = keras_hub.models.ImageClassifier.from_preset(RESNET)
    (calibration, _), (images, labels) = photos("calibration"), photos("test")
    scoring = images, task.predict(images, verbose=0), labels
    yield scored("`quantize`", ef.quantize(task, calibration), *scoring)
    yield scored("QAT at step 0", ef.convert(ef.prepare_qat(task, calibration)), *scoring)
