"""Lowerings of operations that create tensors, such as `arange`, `full` and `eye`."""

from typing import Any

import numpy as np
from keras import ops

from eightfold.frontends.keras.lowering.elementwise import builder_for, cast, exported_type
from eightfold.frontends.keras.lowering.shapes import broadcast_to
from eightfold.frontends.keras.registry import OPERATIONS, lowers
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array, builder_of


@lowers("arange")
def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    bounds = [*((0, start) if stop is None else (start, stop)), 1 if step is None else step]
    builder = builder_for(bounds)
    dtype = dtype or ("float32" if any(isinstance(x, float) for x in bounds) else "int32")
    bounds = [int(x) if isinstance(x, float) and x.is_integer() else x for x in bounds]
    if not all(isinstance(bound, int) for bound in bounds):
        raise Untraceable("`arange` needs whole numbers or sizes")
    return cast(builder.node("Range", *bounds)[0], dtype)


@lowers("linspace")
def linspace(start: float, stop: float, num: int = 50, endpoint: bool = True, **_: Any) -> Any:
    intervals = ops.maximum(num - int(endpoint), 1)
    return ops.arange(num, dtype="float32") * ((stop - start) / intervals) + start


@lowers("meshgrid")
def meshgrid(*vectors: Any, indexing: str = "xy") -> list[Any]:
    axes = [1, 0, *range(2, len(vectors))] if indexing == "xy" else list(range(len(vectors)))
    shape = [vectors[axis].shape[0] for axis in axes]
    lines = (
        ops.reshape(v, [-1 if a == axis else 1 for a in range(len(axes))])
        for v, axis in zip(vectors, axes, strict=True)
    )
    return [ops.broadcast_to(line, shape) for line in lines]


@lowers("full")
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    if not builder_of(fill_value):
        fill_value = as_array(fill_value).astype(exported_type(dtype or "float32"))
    if not builder_of(shape, fill_value):
        return fill_value * np.ones(shape, fill_value.dtype)  # type: ignore[no-any-return]
    return cast(broadcast_to(fill_value, shape), dtype)


def _full_like(x: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return x.builder.tensor(full(x.shape, fill_value, dtype or x.dtype))


def _triangle(upper: int, x: Tensor, k: int = 0) -> Tensor:
    numbers = cast(x, "float32" if x.dtype == "float32" else "int64")
    return cast(numbers.onnx("Trilu", k, upper=upper), x.dtype)


_FILLED: dict[str, Any] = {
    "eye": lambda N, M=None, k=0, dtype=None: _triangle(1, ops.tri(N, M, k, dtype), k),
    "full_like": _full_like,
    "ones": lambda shape, dtype=None: full(shape, 1, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "tri": lambda N, M=None, k=0, dtype=None: _triangle(0, full((N, M or N), 1, dtype), k),
    "tril": lambda x, k=0: _triangle(0, x, k),
    "triu": lambda x, k=0: _triangle(1, x, k),
    "zeros": lambda shape, dtype=None: full(shape, 0, dtype),
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
}
OPERATIONS.update(_FILLED)
