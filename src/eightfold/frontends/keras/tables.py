"""Lets a layer cut its constant arrays to a dynamic length while it is traced."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.tensor import as_array


@contextmanager
def tables_sliceable(model: Any, redirect: Callable[[str, Any, Any, Any], Any]) -> Iterator[None]:
    """Trace the indexing of layers' constant tensors, such as position encodings."""

    class Table(np.ndarray[Any, Any]):
        def __getitem__(self, key: Any) -> Any:
            return redirect("__getitem__", operator.getitem, (np.asarray(self), key), {})

    tables = [
        (vars(layer), name, value)
        for _, layer in walk(model)
        if not internals.is_built_in(type(layer))
        for name, value in vars(layer).items()
        if (isinstance(value, np.ndarray) or keras.ops.is_tensor(value))
        and not isinstance(value, keras.Variable)
    ]
    for attributes, name, value in tables:
        # A symbolic tensor left by a compiled call has no values. JAX then raises a TypeError,
        # and TensorFlow and PyTorch a RuntimeError.
        with suppress(TypeError, RuntimeError):
            attributes[name] = as_array(value).view(Table)
    try:
        yield
    finally:
        for attributes, name, value in tables:
            attributes[name] = value
