"""A QAT training step against a float one, interleaved; and the time to prepare and convert.

Choose the backend with KERAS_BACKEND.
"""

import argparse
import tempfile
import time

import keras
import numpy as np
from keras import layers

import eightfold as ef
from eightfold.analysis.timing import interleaved_medians
from eightfold.quanters import LearnedStep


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


def efficientnet():
    return keras.applications.EfficientNetB0(input_shape=(96, 96, 3), weights=None, classes=10)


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
    "resnet": (small_resnet, 32),
    "mobilenet": (mobilenet, 16),
    "efficientnet": (efficientnet, 16),
    "transformer": (transformer, 32),
    "distilbert": (lambda: transformer(768, 64, 30522, 6), 16),
}


def step_times(name: str, seconds: float, learned: bool) -> None:
    make, batch = MODELS[name]
    model, random = make(), np.random.default_rng(0)
    x = random.standard_normal((batch, *model.input_shape[1:]), "f")
    x = random.integers(0, 8000, x.shape, "int32") if model.inputs[0].dtype == "int32" else x
    y = random.integers(0, 10, batch)
    # These weights are untrained, and repair would take some of their layers out of integers.
    variants = {
        "float": model,
        "default": ef.prepare_qat(model, x, config=ef.QuantConfig(repair=False)),
    }
    if learned:
        config = ef.QuantConfig(LearnedStep(), LearnedStep())
        variants["learned step"] = ef.prepare_qat(model, x, config=config)
    for variant in variants.values():
        variant.compile("adam", keras.losses.SparseCategoricalCrossentropy(name == "resnet"))
    steps = [lambda variant=variant: variant.train_on_batch(x, y) for variant in variants.values()]
    times = interleaved_medians(steps, seconds)
    ratios = ", ".join(
        f"{n} {t / times[0]:.2f}x" for n, t in list(zip(variants, times, strict=True))[1:]
    )
    print(f"{keras.backend.backend()}, {name}: float {times[0]:.0f} ms, {ratios}")


def prepare_and_convert() -> None:
    model = keras.applications.ResNet50(weights=None)
    start = time.perf_counter()
    qat = ef.prepare_qat(model)
    preparing = time.perf_counter() - start
    qat.compile(keras.optimizers.SGD(0.0), "mse")
    qat.train_on_batch(np.ones((1, 224, 224, 3), "f"), np.zeros((1, 1000), "f"))
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        ef.convert(qat).save(f"{folder}/int8.onnx")
    converting = time.perf_counter() - start
    print(f"ResNet50: prepare_qat {preparing:.1f} s, convert and save {converting:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*MODELS, "convert"])
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--no-learned", action="store_true")
    options = parser.parse_args()
    for part in options.parts:
        if part == "convert":
            prepare_and_convert()
        else:
            step_times(part, options.seconds, not options.no_learned)
