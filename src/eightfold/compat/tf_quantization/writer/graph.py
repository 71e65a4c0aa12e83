"""One TensorFlow graph for all the signatures, in the form that TensorFlow's own quantizer saves.

Unlike traced functions, its signatures can share constants that TensorFlow still folds.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import LAYERS, Model, Operator
from eightfold.compat.tf_quantization.writer.layers import write_layer
from eightfold.compat.tf_quantization.writer.operators import MOVERS, OPERATORS, activated
from eightfold.compat.tf_quantization.writer.values import Values
from eightfold.errors import ModelError
from eightfold.graph.session import Run, runtime_errors


class SavedGraph:
    """A SavedModel in memory. It has no variables, so `serialized` gives the whole of it."""

    def __init__(self, tags: Collection[str] = ("serve",)) -> None:
        self._tags, self._graph = sorted(tags), tf.Graph()
        self._values = Values()
        self._signatures: dict[str, Any] = {}

    def add(self, key: str, model: Model, like: Any = None) -> None:
        """Add a signature, with the input and output types and shapes of SignatureDef `like`."""
        check_operators(model)
        with self._graph.as_default(), tf.name_scope(_scope(key)):
            ends = {name: (x.dtype, x.shape) for name, x in model.inputs.items()}
            inputs = {
                name: tf.compat.v1.placeholder(*end, _scope(name))
                for name, end in (_types_and_shapes(like.inputs) if like else ends).items()
            }
            for name, tensor in model.inputs.items():
                self._values[tensor] = tf.cast(inputs[name], tensor.dtype)
            for operator in model.operators:
                self._write_operator(operator)
            outputs, wanted = {}, _types_and_shapes(like.outputs) if like else {}
            for name, tensor in model.outputs.items():
                dtype, shape = wanted.get(name, (tensor.dtype, tensor.shape))
                outputs[name] = tf.identity(tf.cast(self._values[tensor], dtype), _scope(name))
                outputs[name].set_shape(shape)
            self._signatures[key] = tf.compat.v1.saved_model.predict_signature_def(inputs, outputs)

    def add_alias(self, alias: str, key: str) -> None:
        """Give the signature `key` a second name, unless another signature has that."""
        self._signatures.setdefault(alias, self._signatures[key])

    def _write_operator(self, operator: Operator) -> None:
        what = _described(operator)
        with runtime_errors(f"TensorFlow refuses {what}"), tf.name_scope(_scope(operator.name)):
            _write_operator(self._values, operator)

    def session(self, key: str, outputs: Sequence[str]) -> Run:
        """Load a signature in TensorFlow on the CPU, as a function that returns `outputs`."""
        signature = self._signatures[key]
        fetches = [signature.outputs[name].name for name in outputs]
        on_cpu = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        session = tf.compat.v1.Session(graph=self._graph, config=on_cpu)

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            by_tensor = {signature.inputs[name].name: x for name, x in feeds.items()}
            try:
                return list(map(np.asarray, session.run(fetches, by_tensor)))
            except tf.errors.OpError as cause:
                # The underlying error gives the reason without pages of stack traces.
                reason = " ".join(str(cause.__context__ or cause).split())
                raise ModelError(f"TensorFlow cannot run the quantized model: {reason}") from cause

        return run

    def serialized(self) -> bytes:
        """The contents of `saved_model.pb`."""
        saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
        meta = saved.meta_graphs.add(graph_def=self._graph.as_graph_def())
        meta.meta_info_def.tags.extend(self._tags)
        meta.meta_info_def.tensorflow_version = tf.__version__
        for key, signature in self._signatures.items():
            meta.signature_def[key].CopyFrom(signature)
        return bytes(saved.SerializeToString(deterministic=True))


def check_operators(model: Model) -> None:
    """Refuse a model that has an operator with no TensorFlow form."""
    for operator in model.operators:
        if operator.kind not in OPERATORS and operator.kind not in LAYERS:
            raise ModelError(f"Eightfold has no TensorFlow operation for {_described(operator)}.")


def _described(operator: Operator) -> str:
    return f"the {operator.kind} of the layer {operator.name!r}"


def _write_operator(values: Values, operator: Operator) -> None:
    first = operator.inputs[0] and values.source(operator.inputs[0])
    stored = first if first and first.data is not None and first.quantization else None
    if operator.kind in LAYERS:
        values[operator.outputs[0]] = write_layer(values, operator)
        return
    if operator.kind == "DEQUANTIZE" and stored:
        values.defer(operator.outputs[0], stored)
        return
    inputs = [values[tensor] for tensor in operator.inputs if tensor]
    results = OPERATORS[operator.kind](operator, *inputs)
    for tensor, y in zip(operator.outputs, tf.nest.flatten(results), strict=True):
        if operator.kind in MOVERS:
            y = values.moved(y, inputs[0])
        values[tensor] = values.rounded(activated(operator, y), tensor)


def _types_and_shapes(infos: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {
        name: (tf.as_dtype(info.dtype), tf.TensorShape(info.tensor_shape))
        for name, info in sorted(infos.items())
    }


def _scope(name: str) -> str:
    """`name` without the characters that a TensorFlow name scope does not allow."""
    return re.sub(r"[^A-Za-z0-9_./]", "_", name).strip("_/") or "unnamed"
