"""Pretrained keras-hub models after training and through QAT, scored on held-out data.

    python -m benchmarks.keras_hub_models --data FOLDER [distilbert] [two_bits] [resnet]

keras-hub needs Keras 3.15: `make .venv/keras-3.15.1`, and put that folder on PYTHONPATH.
Each file is run in a plain ONNX Runtime session, and compared with the task's own `predict`.
"""

import argparse
import time
from pathlib import Path

import keras
import keras_hub
import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import eightfold as ef
from benchmarks.samples import sentences, table

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "hf://timm/resnet18.a1_in1k"


def report(name: str, result, feeds, expected, labels) -> None:
    proto = result.model.SerializeToString()
    session, rows = ort.InferenceSession(proto), range(0, len(labels), 50)
    feeds = feeds if isinstance(feeds, dict) else {session.get_inputs()[0].name: feeds}
    parts = [session.run(None, {k: x[at : at + 50] for k, x in feeds.items()})[0] for at in rows]
    actual = np.concatenate(parts)
    sqnr = 10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())
    classes, kernels = actual.argmax(1), result.artifact.kernels()
    print(
        f"{name:<34} {sqnr:5.1f} dB, agrees {np.mean(classes == expected.argmax(1)):.2%}, "
        f"accuracy {np.mean(classes == labels):.2%}, {len(proto) / 1e6:.1f} MB, "
        f"{kernels.integer} integer and {len(kernels.float_layers)} float layers",
        *result.check.repairs,
        flush=True,
    )


def trained(model, x, y, loss, rate: float, batch: int, epochs: int = 1):
    schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * len(y) // batch)
    keras.utils.set_random_seed(0)
    model.compile(optimizer=keras.optimizers.Adam(schedule), loss=loss, metrics=None)
    start = time.perf_counter()
    model.fit(x, y, batch_size=batch, epochs=epochs, verbose=0)
    print(f"  {epochs * len(y) // batch} steps took {time.perf_counter() - start:.0f} s")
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


def sentiment_task(data: Path):
    """The classifier, sentences to calibrate and distil on, and what scores a file on others."""
    task, rows = sentiment_classifier(), table(data, "sst2_dev")
    texts, labels = [row["sentence"] for row in rows], np.array([int(x["label"]) for x in rows])
    train = [row["sentence"] for row in table(data, "sst2_calibration")]
    feeds = {name: np.asarray(x, "int32") for name, x in task.preprocessor(texts).items()}
    expected = task.predict(texts, verbose=0)
    print(f"DistilBERT, float: accuracy {np.mean(expected.argmax(1) == labels):.2%}")
    return task, train + sentences(data, "calibration", 64), (feeds, expected, labels)


def distilbert(data: Path) -> None:
    task, train, scoring = sentiment_task(data)
    report("quantize", ef.quantize(task, train[:128]), *scoring)
    report(
        "QAT, fast, step 0", ef.convert(ef.prepare_qat(task, train[:128], effort="fast")), *scoring
    )
    qat = ef.prepare_qat(task, train[:128])
    report("QAT, step 0", ef.convert(qat), *scoring)
    ef.qat.freeze(qat)
    trained(qat, train, task.predict(train, verbose=0), "mse", 1e-6, 16)
    report("QAT, distilled", ef.convert(qat), *scoring)


def two_bits(data: Path) -> None:
    task, train, scoring = sentiment_task(data)
    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=2), effort="high")
    report("2 bits, high effort", ef.quantize(task, train[:128], config=config), *scoring)
    qat = ef.prepare_qat(task, train[:128], config=config)
    report("2 bits, QAT, step 0", ef.convert(qat), *scoring)
    trained(qat, train, task.predict(train, verbose=0), "mse", 5e-5, 16, epochs=3)
    report("2 bits, QAT, distilled", ef.convert(qat), *scoring)


def resnet(data: Path) -> None:
    def photos(split: str):
        files = sorted((data / "photos" / split).glob("*.jpg"))
        pixels = [np.asarray(Image.open(file).convert("RGB"), np.float32) for file in files]
        return np.array(pixels), np.array([int(file.stem) for file in files])

    task = keras_hub.models.ImageClassifier.from_preset(RESNET)
    (calibration, _), (images, labels) = photos("calibration"), photos("test")
    expected = task.predict(images, verbose=0)
    print(f"ResNet-18, float: accuracy {np.mean(expected.argmax(1) == labels):.2%}")
    scoring = images, expected, labels
    report("quantize", ef.quantize(task, calibration), *scoring)
    report("QAT, step 0", ef.convert(ef.prepare_qat(task, calibration)), *scoring)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (distilbert, two_bits, resnet)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.data)
