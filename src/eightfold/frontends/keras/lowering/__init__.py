"""The lowering tables' entries. Operations have the names and signatures of Keras's backend."""

from eightfold.frontends.keras.lowering import (
    activations,
    elementwise,
    filling,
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
    "filling",
    "layers",
    "products",
    "recurrent",
    "reductions",
    "shapes",
    "spatial",
]
