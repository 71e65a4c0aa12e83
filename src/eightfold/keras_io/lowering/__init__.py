"""The lowering tables' entries. Each has the name and the signature of a Keras backend operation."""

from eightfold.keras_io.lowering import (
    activations,
    elementwise,
    layers,
    products,
    recurrent,
    reductions,
    shapes,
    spatial,
)

__all__ = [
    "activations",
    "elementwise",
    "layers",
    "products",
    "recurrent",
    "reductions",
    "shapes",
    "spatial",
]
