"""The quantizer layers. They round in float32 with the emitter's own arithmetic."""

from eightfold.frontends.keras.qat.quantizers.activations import MARKER, ActivationQuantizer, Group
from eightfold.frontends.keras.qat.quantizers.base import current_target
from eightfold.frontends.keras.qat.quantizers.weights import (
    Surroundings,
    TracedWeights,
    WeightQuantizer,
    default_layer_mapping,
)

__all__ = [
    "MARKER",
    "ActivationQuantizer",
    "Group",
    "Surroundings",
    "TracedWeights",
    "WeightQuantizer",
    "current_target",
    "default_layer_mapping",
]
