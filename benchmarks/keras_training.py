"""Quantization-aware training in Keras: what a step costs, and what fine-tuning wins back."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras import layers

import eightfold as ef
from benchmarks.measuring import session
from benchmarks.page import Row
from eightfold.demo import assets
from eightfold.evaluate.timing import interleaved_medians
from scripts.make_demo_assets import DEBIAN_FOLDER, read_part

BATCH_SIZE = 64
CALIBRATION_IMAGES = 256
CONFIGS = {
    "8-bit weights": ef.QuantConfig(),
    "3-bit weights": ef.QuantConfig(weight=ef.quanters.Auto(bits=3)),
    "LiteRT": ef.QuantConfig(target="litert"),
    "LiteRT for microcontrollers": ef.QuantConfig(target="litert-micro"),
}


def small_resnet():
    def unit(x, width, strides=1):
        x = layers.Conv2D(width, 3, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(unit(inputs, 16))
    for width, strides in [(16, 1), (32, 2), (64, 2)]:
        skip = x if strides == 1 else layers.Conv2D(width, 1, strides)(x)
        x = layers.ReLU()(unit(layers.ReLU()(unit(x, width, strides)), width) + skip)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def mobilenet():
    return keras.applications.MobileNetV2((96, 96, 3), weights=None, classes=10)


def transformer(width=256, tokens=64, words=8000, depth=4):
    """Post-norm, with the outlier channels of a trained one, so that it starts smoothed."""

    def normalized(x):
        gamma = keras.initializers.Constant([8.0] * 4 + [1.0] * (width - 4))
        return layers.LayerNormalization(gamma_initializer=gamma)(x)

    inputs = keras.Input((tokens,), dtype="int32")
    x = normalized(layers.Embedding(words, width)(inputs))
    for _ in range(depth):
        x = normalized(x + layers.MultiHeadAttention(width // 64, 64)(x, x))
        x = normalized(x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(x)))
    return keras.Model(inputs, layers.Dense(10, "softmax")(x[:, 0]))


MODELS = {
    "Small ResNet, 32 images of 32 px": (small_resnet, 32),
    "MobileNetV2, 16 images of 96 px": (mobilenet, 16),
    "Transformer of width 256, 32 texts": (transformer, 32),
    "DistilBERT's sizes, 16 texts": (partial(transformer, 768, 64, 30522, 6), 16),
}


def keras_steps(data: Path) -> Iterator[Row]:
    for title, (make, batch) in MODELS.items():
        model, random = make(), np.random.default_rng(0)
        x = random.standard_normal((batch, *model.input_shape[1:]), "f")
        x = random.integers(0, 8000, x.shape, "int32") if model.inputs[0].dtype == "int32" else x
        y = random.integers(0, 10, batch)
        # These weights are untrained, and repair would take some of their layers out of integers.
        both = model, ef.prepare_qat(model, x, config=ef.QuantConfig(repair=False))
        for each in both:
            each.compile("adam", keras.losses.SparseCategoricalCrossentropy(make is small_resnet))
        before, after = interleaved_medians([partial(m.train_on_batch, x, y) for m in both], 20)
        yield {"Keras on JAX": title, "Step": f"{after / before:.2f}"}


def fine_tuned(model, images, labels):
    schedule = keras.optimizers.schedules.CosineDecay(2e-4, len(images) // BATCH_SIZE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule), loss)
    model.fit(images, labels, BATCH_SIZE, shuffle=False, verbose=0)
    return model


def keras_classes(model, images):
    return model.predict(images, 250, verbose=0).argmax(axis=1)


def file_classes(result, images):
    """From a plain ONNX Runtime session, or LiteRT's interpreters."""
    if result.plan.target.startswith("litert"):
        return result.predict(images)[0].argmax(axis=1)
    file = session(result.model.SerializeToString())
    batches = np.array_split(images, max(1, len(images) // 250))
    return np.concatenate([file.run(None, {"image": x})[0] for x in batches]).argmax(axis=1)


def keras_fashion(data: Path) -> Iterator[Row]:
    """The demo's network on all test images, before and after the same 300 batches."""
    (images, labels), (test, truth) = (
        (x / np.float32(255), y)
        for x, y in (read_part(DEBIAN_FOLDER, x) for x in ("train", "t10k"))
    )
    training = images[: 300 * BATCH_SIZE], labels[: 300 * BATCH_SIZE]
    calibration, model = images[:CALIBRATION_IMAGES], assets.network()

    def row(name: str, before, after) -> Row:
        scores = (f"{np.mean(classes == truth):.2%}" for classes in (before, after))
        return dict(zip(("File", "Before training", "Fine-tuned"), (name, *scores), strict=True))

    control = fine_tuned(assets.network(), *training)
    yield row("Float", keras_classes(model, test), keras_classes(control, test))
    for name, config in CONFIGS.items():
        before = file_classes(ef.quantize(model, calibration, config=config), test)
        qat = fine_tuned(ef.prepare_qat(model, calibration, config=config), *training)
        after = file_classes(ef.convert(qat), test)
        agreement = np.mean(after == keras_classes(qat, test))
        yield row(name, before, after) | {"Agrees with the QAT model": f"{agreement:.2%}"}
