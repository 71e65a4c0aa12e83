"""The front end for TensorFlow's SavedModels, through tf2onnx."""

import copy
import importlib
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf import message, text_format

from eightfold.errors import ModelError, import_extra, listing
from eightfold.files import PathLike, read_head
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.graph.editing import name_of
from eightfold.graph.storage import read_onnx

DEFAULT_SIGNATURE = "serving_default"
DEFAULT_TAGS = ("serve",)

_OPSET = 17
_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
# tf2onnx names a node that it adds after the operation that called for it: `dense/MatMul_Gemm__7`.
_NEW_NODE_SUFFIX = re.compile(r"(_[A-Z][A-Za-z]*)?__\d+$")
_REMEDIES = {
    "XlaCallModule": "It was exported from JAX. Pass the Keras model or its .keras file instead."
}


@dataclass(frozen=True)
class Operation:
    """A node of the TensorFlow graph."""

    name: str
    type: str


@dataclass(frozen=True)
class OnnxSignature:
    """One signature as ONNX, with the operations that each of its nodes does the work of."""

    model: ir.Model
    origins: Mapping[str, list[Operation]]

    @property
    def output_names(self) -> list[str]:
        return [name_of(value) for value in self.model.graph.outputs]


def is_saved_model(path: Path) -> bool:
    """Whether `path` can only be meant as a SavedModel: a folder, or the graph file inside one."""
    return path.is_dir() or path.name in _GRAPH_FILES


def folder_of(path: PathLike) -> Path:
    """A SavedModel's folder, given that or the graph file inside it."""
    return Path(path).parent if Path(path).name in _GRAPH_FILES else Path(path)


class SavedModelFrontend(OnnxFrontend):
    """It opens the serving signature as ONNX."""

    def open(self, model: Any, trust: bool = False) -> ir.Model:
        return SavedModel(model).convert().model


class SavedModel:
    """The graph of a SavedModel that has `tags`. Without tags: its only graph, or `serve`."""

    def __init__(self, path: PathLike, tags: Collection[str] = ()) -> None:
        self.folder = folder_of(path)
        graphs = {frozenset(g.meta_info_def.tags): g for g in _meta_graphs(self.folder)}
        self.tags = frozenset(tags or (next(iter(graphs)) if len(graphs) == 1 else DEFAULT_TAGS))
        if self.tags not in graphs:
            raise ModelError(
                f"{self.folder} has no graph with the tags {sorted(self.tags)}. Its tag sets are "
                f"{listing(map(sorted, graphs))}."
            )
        # Copied, or they would keep the whole graph in memory.
        self._signatures = copy.deepcopy(dict(graphs[self.tags].signature_def))
        self.signature_keys = sorted(key for key in self._signatures if not key.startswith("_"))
        if not self.signature_keys:
            raise ModelError(
                f"{self.folder} has no signature. Save it with tf.saved_model.save(..., "
                "signatures=...), or with a Keras model's `export`."
            )

    def check_has(self, key: str) -> None:
        if key not in self.signature_keys:
            raise ModelError(
                f"{self.folder} has no signature {key!r}, only {listing(self.signature_keys)}. "
                "Choose with `signature_keys`, in eightfold.compat.tf_quantization."
            )

    def signature_def(self, key: str) -> Any:
        """TensorFlow's message with the names, types and shapes of a signature's ends."""
        return self._signatures[key]

    def convert(self, key: str | None = None) -> OnnxSignature:
        """The signature `key`, with its input and output names. By default, the serving one."""
        if key is None:
            key = self.signature_keys[0] if len(self.signature_keys) == 1 else DEFAULT_SIGNATURE
        self.check_has(key)
        what = f"the signature {key!r} of {self.folder}"
        advice = (
            "Check that the folder is whole, with its variables, and that tf.saved_model.load "
            "opens it."
        )
        with _converting(lambda why: ModelError(f"Cannot convert {what} to ONNX: {why}. {advice}")):
            proto, frozen = _to_onnx(self.folder, sorted(self.tags), key)
        model = read_onnx(proto)
        if foreign := foreign_operators(model):
            remedy = _REMEDIES.get(foreign[0], "Export the model without those operations.")
            raise ModelError(f"tf2onnx cannot convert {listing(foreign)} in {what}. {remedy}")
        operations = {operation.name: operation for operation in frozen.node}
        return OnnxSignature(model, {name_of(n): _origins(n, operations) for n in model.graph})


def convert_function(function: Any, specs: list[Any], opset: int, failure: Exception) -> Any:
    """A `tf.function` as an ONNX model of `opset`. Raises `failure` if tf2onnx cannot make one."""
    tf2onnx = import_extra("tf2onnx", "tensorflow", "Exporting this TensorFlow code")
    tf2onnx.utils.INTERNAL_NAME = 1
    with _converting(lambda _: failure):
        proto, _ = tf2onnx.convert.from_function(
            function, specs, _OPSET, custom_op_handlers=_handlers()
        )
        if foreign_operators(ir.from_proto(proto)):
            return proto
        return onnx.version_converter.convert_version(proto, opset)


def foreign_operators(model: ir.Model) -> list[str]:
    """The operations that tf2onnx has left as they were, for want of a conversion."""
    types = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    return sorted(op for op in types if not onnx.defs.has(op))


def _origins(node: ir.Node, operations: Mapping[str, Any]) -> list[Operation]:
    name = name_of(node)
    found = [operations[n] for n in (name, _NEW_NODE_SUFFIX.sub("", name)) if n in operations][:1]
    if found and found[0].op == "BiasAdd" and node.op_type in ("Conv", "ConvTranspose"):
        # A convolution that has taken in its bias has taken its name too.
        found += [operations[n] for n in found[0].input[:1] if n in operations]
    return [Operation(operation.name, operation.op) for operation in found]


def _meta_graphs(folder: Path) -> Any:
    if not folder.exists():
        raise ModelError(f"{folder} does not exist. Check the path.")
    file = next((folder / name for name in _GRAPH_FILES if (folder / name).is_file()), None)
    if file is None:
        raise ModelError(
            f"{folder} is not a SavedModel: it holds no saved_model.pb. {_what_to_pass(folder)}"
        )
    read_head(file, ModelError)
    for module in ("tensorflow", "tf2onnx"):
        import_extra(module, "tensorflow", "Reading a SavedModel")
    saved = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel()
    try:
        if file.suffix == ".pb":
            saved.ParseFromString(file.read_bytes())
        else:
            text_format.Parse(file.read_bytes(), saved)
    except (message.DecodeError, text_format.ParseError, UnicodeError) as cause:
        raise ModelError(f"{file} is not a SavedModel, or is cut off. Export it again.") from cause
    return saved.meta_graphs


def _what_to_pass(folder: Path) -> str:
    inside = [
        *(file.parent for file in folder.glob("*/saved_model.pb")),
        *folder.glob("*.onnx"),
        *folder.glob("*.keras"),
    ]
    if inside:
        return f"Did you mean {max(inside)}?"
    return "Pass a SavedModel folder, an .onnx file or a .keras file."


def _to_onnx(folder: Path, tags: list[str], key: str) -> tuple[onnx.ModelProto, Any]:
    import tensorflow as tf
    from tf2onnx import optimizer, tf_loader, tfonnx, utils

    # tf2onnx numbers its nodes with one counter, and the same input must give the same names.
    utils.INTERNAL_NAME = 1
    frozen, inputs, outputs, tables, renames = tf_loader.from_saved_model(
        str(folder),
        None,
        None,
        tags,
        [key],
        return_initialized_tables=True,
        return_tensors_to_rename=True,
    )
    with tf.device("/cpu:0"), tf.Graph().as_default() as source:
        tf.import_graph_def(frozen, name="")
        graph = tfonnx.process_tf_graph(
            source,
            opset=_OPSET,
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=renames,
            initialized_tables=tables,
            custom_op_handlers=_handlers(),
        )
        return optimizer.optimize_graph(graph).make_model(key), frozen


def _handlers() -> dict[str, Any]:
    return {"Erfc": (_lower_erfc, [])}


def _lower_erfc(graph: Any, node: Any, *_: Any) -> None:
    """TensorFlow's GELU uses Erfc, which tf2onnx lacks."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.output[0]))
    one = graph.make_const(f"{node.name}/one", np.ones((), dtype))
    erf = graph.make_node("Erf", node.input[:1], name=f"{node.name}/Erf")
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])


@contextmanager
def _converting(failure: Callable[[Exception], Exception]) -> Iterator[None]:
    """Word the libraries' failures, which tf2onnx would also log at length."""
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except Exception as cause:  # Neither TensorFlow's errors nor tf2onnx's share a narrower base.
        raise failure(cause) from cause
    finally:
        logger.setLevel(level)
