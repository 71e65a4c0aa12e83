"""Finds the variable behind a traced kernel, which may be LoRA-merged, transposed or tied.

A weight goes by its path from the layer: an attribute, or `attribute.attribute` for a tied one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.tensor import as_array


@dataclass(frozen=True)
class KernelOrigin:
    """The variable behind a traced kernel. `is_plain`: the layer's own, used unchanged."""

    path: str
    channel_axes: tuple[int, ...]
    is_plain: bool


def origin_of_kernel(layer: Any, kernel: Any, axes: tuple[int, ...]) -> KernelOrigin | None:
    """Find the layer's variable behind `kernel`: by identity, or by value if it was computed."""
    variables = dict(_variables_by_path(layer))
    if isinstance(kernel, keras.Variable):
        paths = [path for path, variable in variables.items() if variable is kernel]
        own = [path for path in paths if "." not in path]
        return KernelOrigin((own or paths)[-1], axes, bool(own)) if paths else None
    array = as_array(kernel)
    for path, variable in variables.items():
        if sorted(variable.shape) == sorted(array.shape):
            weights = as_array(internals.weight_at(layer, path))
            if np.array_equal(weights, array):
                return KernelOrigin(path, axes, False)
            if array.ndim == 2 and np.array_equal(weights.T, array):
                return KernelOrigin(path, tuple(1 - axis for axis in axes), False)
    return None


def variable_at(layer: Any, path: str) -> Any:
    return dict(_variables_by_path(layer))[path]


def _variables_by_path(layer: Any, is_own: bool = True) -> Iterator[tuple[str, Any]]:
    for name, value in internals.attributes_of(layer).items():
        if isinstance(value, keras.Variable):
            yield name, value
        elif is_own and isinstance(value, keras.Layer):
            yield from ((f"{name}.{inner}", x) for inner, x in _variables_by_path(value, False))
