"""One signature of a SavedModel, loaded in TensorFlow: its run, and its conversion by tf2onnx."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx, utils

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.tf2onnx_fixes import handlers
from eightfold.frontends.translated import Feeds, Original
from eightfold.graph.agreement import agree
from eightfold.graph.session import Session
from eightfold.graph.storage import read_onnx

_LONGEST_REASON = 400  # Characters kept of an error, which has pages of stack traces.


class LoadedSignature(Original):
    """A signature loaded in TensorFlow. `frozen` is its frozen graph, for tf2onnx."""

    framework = "TensorFlow"

    def __init__(self, file: Path, tags: Sequence[str], key: str, opset: int) -> None:
        self.file, self._key, self._opset = file, key, opset
        loaded = tf_loader.from_saved_model(
            str(file.parent),
            None,
            None,
            list(tags),
            [key],
            return_concrete_func=True,
            return_initialized_tables=True,
            return_tensors_to_rename=True,
        )
        # Keep the loaded object: it owns the variables that the function needs.
        self.frozen, self._inputs, self._outputs, self._function, self._owner = loaded[:5]
        self._tables, self._renames = loaded[5:]

    def to_onnx(self) -> onnx.ModelProto:
        graph = self._converted(self._outputs, self._renames)
        proto: onnx.ModelProto = optimizer.optimize_graph(graph).make_model(self._key)
        return proto

    def _converted(self, outputs: list[str], renames: Mapping[str, str]) -> Any:
        # Reset tf2onnx's global name counter, so that a model always gets the same node names.
        utils.INTERNAL_NAME = 1
        with tf.device("/cpu:0"), self._import_frozen_graph().as_default() as source:
            return tfonnx.process_tf_graph(
                source,
                opset=self._opset,
                input_names=self._inputs,
                output_names=outputs,
                tensors_to_rename=renames,
                initialized_tables=self._tables,
                custom_op_handlers=handlers(),
            )

    def _import_frozen_graph(self) -> Any:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(self.frozen, name="")
        return graph

    def run(self, feeds: Feeds) -> list[Array]:
        try:
            with tf.device("/cpu:0"):  # A GPU would round products to TF32.
                outputs = self._function(**{name: tf.constant(x) for name, x in feeds.items()})
            return [_tensor_to_numpy(outputs[name]) for name in sorted(outputs)]
        except Exception as cause:  # TensorFlow's errors share no narrower base.
            raise ModelError(
                f"TensorFlow cannot run the signature {self._key!r} of {self.file} on this data: "
                f"{reason(cause)}"
            ) from cause

    def first_difference(self, feeds: Feeds) -> str | None:
        """Find the first operation whose ONNX result differs from the frozen graph's."""
        graph = self._import_frozen_graph()
        operations = [x for x in graph.get_operations() if x.inputs]
        tensors = [y for x in operations for y in x.outputs[:1] if y.dtype.is_numeric]
        names = [tensor.name for tensor in tensors]
        fed = {name: feeds[self._renames.get(name, name)] for name in self._inputs}
        actual = Session(read_onnx(self._converted(names, {}).make_model(self._key)), names)(fed)
        on_cpu = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        with tf.compat.v1.Session(graph=graph, config=on_cpu) as session:
            expected = session.run(names, fed)
        for tensor, ours, theirs in zip(tensors, actual, expected, strict=True):
            if not agree(ours, np.asarray(theirs)):
                return f"the {tensor.op.type} operation {tensor.op.name!r}"
        return None


def reason(cause: Exception) -> str:
    """The core message of a TensorFlow error, without the stack trace before it."""
    message = str(cause).strip()
    if "defined at (most recent call last)" in message:
        message = message.rpartition("\n\n")[2]
    return " ".join(message.split())[:_LONGEST_REASON].rstrip(".")


def _tensor_to_numpy(tensor: Any) -> Array:
    """Convert a tensor to NumPy, decoding bytes to text as ONNX Runtime does."""
    if tensor.dtype != tf.string:
        return np.asarray(tensor)
    texts = [each.decode(errors="replace") for each in tf.reshape(tensor, [-1]).numpy()]
    return np.array(texts, object).reshape(tensor.shape)
