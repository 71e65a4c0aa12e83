"""The two lowering tables: one for backend operations, and one for whole layers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

OPERATIONS: dict[str, Lowering] = {}
LAYERS: dict[type, Lowering] = {}


def lowers(*names: str) -> Callable[[F], F]:
    """A decorator that registers the lowering of the backend operations with these names."""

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
    """The lowering of the layer's class, or of a base class whose `call` it still uses."""
    # `import eightfold` must not import Keras.
    from eightfold.frontends.keras.keras2 import sources

    if (source := sources.source_of(layer)) is not layer and (entry := lowering_for(source)):
        return functools.wraps(entry)(lambda _, *args, **kwargs: entry(source, *args, **kwargs))
    for cls in type(layer).__mro__:
        if cls in LAYERS:
            return _with_constant_folding(LAYERS[cls])
        if "call" in vars(cls):
            break
    return None


def _with_constant_folding(lowering: Lowering) -> Lowering:
    """Wrap a lowering so that a layer called only on constants is computed, not traced."""
    from eightfold.frontends.keras.tensor import builder_of  # `tensor` imports this module.

    @functools.wraps(lowering)
    def lower(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if builder_of(args, kwargs):
            return lowering(layer, *args, **kwargs)
        call = type(layer).call
        if "training" in inspect.signature(call).parameters:
            kwargs["training"] = False
        return call(layer, *args, **kwargs)

    return lower
