"""Loads the demo's images and network, which `scripts/make_demo_assets.py` made."""

from pathlib import Path
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.frontends import keras_frontend, open_model

FOLDER = Path(__file__).with_name("files")

Labelled = tuple[Array, Array]


def fashion_mnist() -> tuple[Labelled, Labelled]:
    """The training and test parts: float32 images from 0 to 1, (N, 28, 28, 1), and labels."""
    with np.load(FOLDER / "fashion_mnist.npz") as arrays:
        train, test = (
            (arrays[f"{part}_images"] / np.float32(255), arrays[f"{part}_labels"].astype(np.int64))
            for part in ("train", "test")
        )
    return train, test


def network() -> Any:
    """A trained Keras residual network that takes those images and gives 10 logits."""
    keras_frontend("The demo")
    return open_model(FOLDER / "network.keras")[1]
