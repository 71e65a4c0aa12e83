"""The two lowering tables: one for backend operations, and one for whole layers."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

OPERATIONS: dict[str, Lowering] = {}
LAYERS: dict[type, Lowering] = {}


def lowers(*names: str) -> Callable[[F], F]:
    """Enter a function as the lowering of the backend operations with these names."""

    def enter(lowering: F) -> F:
        OPERATIONS.update(dict.fromkeys(names, lowering))
        return lowering

    return enter


def register_lowering(layer_class: type, lowering: Lowering | None = None) -> Any:
    """Say how to export a layer whose `call` cannot be traced. Also works as a decorator.

    `lowering(layer, *inputs)` is used in place of `call` when exporting. Write it in `keras.ops`,
    or add an ONNX operator with `x.onnx("Erf")`, which takes further inputs and attributes.
    """
    if lowering is None:
        return lambda function: register_lowering(layer_class, function)
    LAYERS[layer_class] = lowering
    return lowering


def lowering_for(layer: Any) -> Lowering | None:
    """The entry of the layer's class, or of a base class whose `call` it still uses."""
    for cls in type(layer).__mro__:
        if cls in LAYERS:
            return LAYERS[cls]
        if "call" in vars(cls):
            break
    return None
