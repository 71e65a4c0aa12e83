"""Runs a layer's code in a TensorFlow graph, and lowers the operations that it adds there.

The code sees symbolic tensors, as it does under `fit`. Wherever they return to Keras (in a
sublayer, in `keras.ops`, or as the result) they become stand-ins again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.tensor import Builder, Size, Tensor, builder_of
from eightfold.frontends.keras.tensorflow_code import sizes
from eightfold.frontends.keras.tensorflow_code.groups import group_of
from eightfold.frontends.keras.tensorflow_code.reading import lowered
from eightfold.frontends.keras.tensorflow_code.region import Region

_FUNCTION = type(tf.function(lambda: None))


class Bridge:
    """Converts between our traced tensors and the symbolic tensors of one TensorFlow graph."""

    def __init__(self, builder: Builder, model: Any) -> None:
        self._builder, self._graph = builder, tf.__internal__.FuncGraph("traced")
        # Each TensorFlow tensor's value, by name: a traced tensor, a weight, an array or sizes.
        self._values: dict[str, Any] = {}
        # On another backend, only a Keras 2 model has variables that TensorFlow can read.
        owner = model if keras.backend.backend() == "tensorflow" else sources.source_of(model)
        self._weights = {id(x.handle): v for v in owner.variables for x in _tf_variables(v)}

    @property
    def is_in_control_flow(self) -> bool:
        """Whether a `tf.cond` or loop body is being built, which tf2onnx converts as a whole."""
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is not self._graph

    def in_graph(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` in the TensorFlow graph, converting traced tensors in and out."""
        with self._graph.as_default():
            args, kwargs = _map_leaves(self._to_tf_symbolic, (args, kwargs))
            result = function(*args, **kwargs)
        return _map_leaves(self._to_traced_tensor, result)

    def on_stand_ins(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` on our traced tensors, converting TensorFlow's in and out."""
        if tf.executing_eagerly():
            return function(*args, **kwargs)
        with tf.init_scope():
            args, kwargs = _map_leaves(self._to_traced_tensor, (args, kwargs))
            result = function(*args, **kwargs)
        return _map_leaves(self._to_tf_symbolic, result)

    def _to_tf_symbolic(self, x: Any) -> Any:
        if isinstance(x, Size):
            return self._make_placeholder_for(np.array(x, object), "int32", ())
        if isinstance(x, np.ndarray) and type(x) is not np.ndarray:  # Keeps TracedWeights intact.
            return self._make_placeholder_for(x, x.dtype, x.shape)
        if not isinstance(x, Tensor):
            return x
        shape = [a if a == b else None for a, b in zip(*map(x.shape_at, (0, 1)), strict=True)]
        return _with_mask(self._make_placeholder_for(x, x.dtype, shape), x, self._to_tf_symbolic)

    def _make_placeholder_for(self, value: Any, dtype: Any, shape: Any) -> Any:
        placeholder = tf.compat.v1.placeholder(dtype, shape)
        self._values[placeholder.name] = value
        return placeholder

    def _to_traced_tensor(self, x: Any) -> Any:
        if isinstance(x, tf.TensorShape):
            return tuple(x)
        if not tf.is_symbolic_tensor(x):
            return x
        value = self._lower_with_dependencies(x)
        if sizes.are_sizes(value):
            return sizes.as_tensor(value, x.dtype.name) if value.ndim else value.item()
        if type(value) is np.ndarray:
            value = tf.constant(value)
        return _with_mask(value, x, self._to_traced_tensor)

    def _lower_with_dependencies(self, wanted: Any) -> Any:
        """Lower the ops that `wanted` depends on. Other ops, such as assertions, are dropped."""
        waiting = [wanted]
        while waiting:
            tensor = waiting[-1]
            if tensor.name in self._values:
                waiting.pop()
            elif tensor.op.type == "Placeholder":
                self._values[tensor.name] = self._captured_value(tensor)
            elif missing := [x for x in group_of(tensor.op).inputs if x.name not in self._values]:
                waiting += missing
            else:
                self._values |= self._lower_op_group(tensor)
        return self._values[wanted.name]

    def _captured_value(self, placeholder: Any) -> Any:
        outer = next(outer for outer, inner in self._graph.captures if inner is placeholder)
        if outer.dtype != tf.resource:
            return np.asarray(outer)
        others = (v for v in self._graph.variables if v.handle is outer)
        return self._weights[id(outer)] if id(outer) in self._weights else next(others, outer)

    def _lower_op_group(self, tensor: Any) -> dict[str, Any]:
        group = group_of(tensor.op)
        region = Region(tensor, group, self._values, self._builder)
        results = lowered(group, self._values)
        if results is None:
            results = region.computed() if region.is_constant else region.converted()
        return region.with_known_values(results)


def _tf_variables(weight: Any) -> Any:
    """The `tf.Variable`s behind a Keras weight: one per replica when distributed."""
    with internals.full_precision():
        stored = weight.value if isinstance(weight, keras.Variable) else weight
    return [x for x in getattr(stored, "values", [stored]) if isinstance(x, tf.Variable)]


def _map_leaves(convert: Callable[[Any], Any], structure: Any) -> Any:
    def leaf(x: Any) -> Any:
        is_slice = isinstance(x, slice)
        return slice(*map(convert, (x.start, x.stop, x.step))) if is_slice else convert(x)

    return keras.tree.map_structure(leaf, structure)


def _with_mask(new: Any, old: Any, convert: Callable[[Any], Any]) -> Any:
    if (mask := internals.get_keras_mask(old)) is not None and mask is not old:
        internals.set_keras_mask(new, _map_leaves(convert, mask))
    return new


@contextmanager
def functions_inlined(on_real_tensors: bool = False) -> Iterator[None]:
    """Run the `tf.function`s in this thread's trace as Python, so that their layers are seen."""
    thread, original = threading.get_ident(), _FUNCTION.__call__

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_traced = builder_of(args, kwargs) or not tf.executing_eagerly()
        if (is_traced or on_real_tensors) and threading.get_ident() == thread:
            # A function that needs AutoGraph for a loop or a branch is converted as a whole.
            with suppress(tf.errors.OperatorNotAllowedInGraphError):
                return function.python_function(*args, **kwargs)
        return original(function, *args, **kwargs)

    _FUNCTION.__call__ = call
    try:
        yield
    finally:
        _FUNCTION.__call__ = original
