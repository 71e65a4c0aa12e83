"""Make the demo's images and its trained network from Fashion-MNIST.

    apt-get install dataset-fashion-mnist
    python scripts/make_demo_assets.py

The network trains on the whole training set, and never sees a test image.
"""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np
from keras import layers

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
PACKAGE_FOLDER = Path(__file__).parents[1] / "src" / "eightfold" / "demo" / "files"
SHIPPED_TRAIN, SHIPPED_TEST = 3000, 2000
BATCH_SIZE = 64


def read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The uint8 images and the labels of `train` or `t10k`, from the original IDX files."""

    def read(name: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


def convolve(x, name: str, width: int, stride: int = 1):
    x = layers.Conv2D(width, 3, stride, "same", use_bias=False, name=name)(x)
    return layers.BatchNormalization(momentum=0.9, name=f"{name}_bn")(x)


def stage(x, name: str, width: int):
    """Halve the resolution, then add one residual block."""
    shortcut = layers.ReLU(name=f"{name}_down_relu")(convolve(x, f"{name}_down", width, 2))
    x = layers.ReLU(name=f"{name}_conv1_relu")(convolve(shortcut, f"{name}_conv1", width))
    x = layers.Add(name=f"{name}_add")([convolve(x, f"{name}_conv2", width), shortcut])
    return layers.ReLU(name=f"{name}_relu")(x)


def residual_network() -> keras.Model:
    image = keras.Input((28, 28, 1), name="image")
    x = layers.ReLU(name="stem_relu")(convolve(image, "stem", 32, 2))
    x = stage(stage(x, "stage1", 64), "stage2", 128)
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return keras.Model(image, layers.Dense(10, name="logits")(x), name="fashion_resnet")


def trained_network(train, test, epochs: int) -> keras.Model:
    steps = epochs * len(train[1]) // BATCH_SIZE
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps * 0.9, warmup_target=3e-3, warmup_steps=steps * 0.1
    )
    model = residual_network()
    model.compile(
        keras.optimizers.AdamW(rate, weight_decay=0.05),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(train[0] / np.float32(255), train[1], BATCH_SIZE, epochs, verbose=2)
    model.evaluate(test[0] / np.float32(255), test[1], 250, verbose=2)
    # A fresh model leaves the optimizer's state behind, which would triple the file.
    shipped = residual_network()
    shipped.set_weights(model.get_weights())
    return shipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the four IDX files")
    parser.add_argument("--out", type=Path, default=PACKAGE_FOLDER)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()

    keras.utils.set_random_seed(0)
    train, test = read_part(arguments.data, "train"), read_part(arguments.data, "t10k")
    np.savez_compressed(
        arguments.out / "fashion_mnist.npz",
        train_images=train[0][:SHIPPED_TRAIN],
        train_labels=train[1][:SHIPPED_TRAIN],
        test_images=test[0][:SHIPPED_TEST],
        test_labels=test[1][:SHIPPED_TEST],
    )
    trained_network(train, test, arguments.epochs).save(arguments.out / "network.keras")


if __name__ == "__main__":
    main()
