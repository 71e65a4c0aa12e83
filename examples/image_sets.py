"""Labelled 32x32 colour images, scaled to 0..1, as `(train, test)` pairs of images and labels."""

from pathlib import Path

import keras
import numpy as np
from PIL import Image

from eightfold.demo import assets


def load(source: str | None):
    """`None` downloads CIFAR-10 (Krizhevsky, 2009) through Keras.

    A folder holds `train/<class>/<image>` and `test/<class>/<image>`. `demo` gives the few
    Fashion-MNIST images that come with Eightfold.
    """
    if source == "demo":
        return [(_as_colour(images), labels) for images, labels in assets.fashion_mnist()]
    if source is None:
        splits = keras.datasets.cifar10.load_data()
    else:
        splits = [_from_folder(Path(source, split)) for split in ("train", "test")]
    return [(images.astype("float32") / 255, labels.ravel()) for images, labels in splits]


def _as_colour(images):
    return np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, axis=-1)


def _from_folder(folder: Path):
    files = sorted(folder.glob("*/[!.]*"))
    if not files:
        raise SystemExit(f"{folder} holds no images. It needs a folder of them for each class.")
    classes = sorted({file.parent.name for file in files})
    # Keras holds out the last samples for validation, so they must not all be of one class.
    files = [files[index] for index in np.random.default_rng(0).permutation(len(files))]
    images = [np.asarray(Image.open(file).convert("RGB").resize((32, 32))) for file in files]
    return np.stack(images), np.array([classes.index(file.parent.name) for file in files])
