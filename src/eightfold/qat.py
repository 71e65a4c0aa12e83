"""Controls for a QAT model of any framework, and building blocks for Keras."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from eightfold.frontends import keras_frontend, open_trainable

if TYPE_CHECKING:
    from eightfold.frontends.keras.qat.controls import Freeze
    from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer
    from eightfold.frontends.keras.qat.quantizers.weights import WeightQuantizer

__all__ = [
    "ActivationQuantizer",
    "Freeze",
    "WeightQuantizer",
    "float_layers",
    "freeze",
    "set_enabled",
]

_IN_KERAS = {
    "ActivationQuantizer": "quantizers.activations",
    "Freeze": "controls",
    "WeightQuantizer": "quantizers.weights",
}


if "keras" in sys.modules or sys.modules.get("tf_keras"):
    keras_frontend()  # Registers the classes that Keras's load_model needs for a QAT model.


def set_enabled(model: Any, enabled: bool) -> None:
    """Turn a QAT model's quantizers on or off. Off, it gives the float model's outputs."""
    frontend, opened = open_trainable(model)
    frontend.set_enabled(opened, enabled)


def freeze(model: Any, *, ranges: bool = True, batch_normalization: bool = True) -> None:
    """Stop the ranges and BatchNormalization's statistics from moving. The weights still train."""
    frontend, opened = open_trainable(model)
    frontend.freeze(opened, ranges, batch_normalization)


def float_layers(model: Any) -> dict[str, str]:
    """The reason for each layer that a QAT model trains in float, or could not open."""
    frontend, opened = open_trainable(model)
    return frontend.float_layers(opened)


def __getattr__(name: str) -> Any:
    if name not in _IN_KERAS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    keras_frontend()  # Chooses a backend, or names the missing extra.
    return getattr(
        importlib.import_module(f"eightfold.frontends.keras.qat.{_IN_KERAS[name]}"), name
    )
