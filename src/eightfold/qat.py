"""Controls and building blocks for quantization-aware training. Importing this imports Keras."""

from typing import TYPE_CHECKING

from eightfold.frontends import keras_frontend

__all__ = [
    "ActivationQuantizer",
    "Freeze",
    "WeightQuantizer",
    "float_layers",
    "freeze",
    "set_enabled",
]

if not TYPE_CHECKING:
    keras_frontend()  # Chooses a backend, or names the missing extra.

from eightfold.frontends.keras.qat.controls import Freeze, float_layers, freeze, set_enabled
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer
from eightfold.frontends.keras.qat.quantizers.weights import WeightQuantizer
