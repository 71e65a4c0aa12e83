"""Lowerings of the PyTorch functions that Keras and keras-hub call directly."""

from typing import Any

from eightfold.frontends.keras.lowering.elementwise import builder_for
from eightfold.frontends.keras.lowering.reductions import layer_normalization, rms_normalization
from eightfold.frontends.keras.tensor import Tensor


def _normalized_axes(shape: Any) -> list[int]:
    return list(range(-len(shape), 0))


def rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    x = builder_for(x, weight).tensor(x)
    return rms_normalization(x, weight, _normalized_axes(shape), eps)


def layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    x = builder_for(x, weight, bias).tensor(x)
    return layer_normalization(x, weight, bias, _normalized_axes(shape), eps)


_FUNCTIONS: dict[str, Any] = {"layer_norm": layer_norm, "rms_norm": rms_norm}


def _dispatch(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(function, "__name__", "")
    if name not in _FUNCTIONS:  # A TypeError makes `tensor * traced` try `__rmul__`.
        raise TypeError(f"the arguments of {name} must be Tensor, not a traced tensor")
    return _FUNCTIONS[name](*args, **(kwargs or {}))


Tensor.__torch_function__ = classmethod(_dispatch)  # type: ignore[attr-defined]
