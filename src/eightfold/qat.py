"""Controls and building blocks for quantization-aware training. Importing this imports Keras."""

from typing import TYPE_CHECKING

from eightfold.frontends.keras import require_keras

__all__ = [
    "ActivationQuantizer",
    "Freeze",
    "WeightQuantizer",
    "float_layers",
    "freeze",
    "set_enabled",
]

if not TYPE_CHECKING:
    require_keras()

from eightfold.frontends.keras.qat.controls import Freeze, float_layers, freeze, set_enabled
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer
from eightfold.frontends.keras.qat.quantizers.weights import WeightQuantizer
