"""The front end for TensorFlow's SavedModels, through tf2onnx."""

import copy
import importlib
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf import message, text_format

from eightfold.data import InputSpec
from eightfold.errors import ModelError, import_extra, listing
from eightfold.files import PathLike, read_head
from eightfold.frontends.rehearsal import rehearse
from eightfold.frontends.signature_graph import SignatureGraph
from eightfold.frontends.tf2onnx_fixes import handlers
from eightfold.frontends.translated import ORIGINAL, TranslatedFrontend, made_up_calls
from eightfold.graph.editing import name_of
from eightfold.graph.logs import log_level
from eightfold.graph.storage import SOURCE_FILES, read_onnx

DEFAULT_SIGNATURE = "serving_default"
DEFAULT_TAGS = ("serve",)

_OPSET = 17
_GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
# tf2onnx names a node that it adds after the operation that called for it: `dense/MatMul_Gemm__7`.
_NEW_NODE_SUFFIX = re.compile(r"(_[A-Z][A-Za-z]*)?__\d+$")
_ADVICE = "Copy or export the model again."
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
    """One signature converted to ONNX, with the TensorFlow operations behind each node."""

    model: ir.Model
    origins: Mapping[str, list[Operation]]

    @property
    def output_names(self) -> list[str]:
        return [name_of(value) for value in self.model.graph.outputs]


def is_saved_model(path: Path) -> bool:
    """Whether `path` can only be meant as a SavedModel: a folder, or the graph file inside one."""
    return path.is_dir() or path.name in _GRAPH_FILES


def folder_of(path: PathLike) -> Path:
    """A SavedModel's folder, given the folder itself or the graph file inside it."""
    return Path(path).parent if Path(path).name in _GRAPH_FILES else Path(path)


def files_in(folder: Path) -> list[Path]:
    patterns = ("*.pb", "*.pbtxt", "variables/*", "assets/**/*", "assets.extra/**/*")
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


class SavedModelFrontend(TranslatedFrontend):
    """Opens a SavedModel's serving signature as ONNX."""

    def open(self, model: Any, trust: bool = False) -> ir.Model:
        saved = SavedModel(model)
        key = saved.signature_keys[0] if len(saved.signature_keys) == 1 else DEFAULT_SIGNATURE
        opened = saved.convert(key).model
        opened.meta[ORIGINAL].notes = saved.notes_on_leaving_out([key])
        return opened


class SavedModel:
    """The graph of a SavedModel that has `tags`. Without tags: its only graph, or `serve`."""

    def __init__(self, path: PathLike, tags: Collection[str] = ()) -> None:
        self.folder = folder_of(path)
        self._file = _find_graph_file(self.folder)
        graphs = {frozenset(g.meta_info_def.tags): g for g in _read_meta_graphs(self._file)}
        self.tags = frozenset(tags or (next(iter(graphs)) if len(graphs) == 1 else DEFAULT_TAGS))
        if self.tags not in graphs:
            raise ModelError(
                f"{self._file} has no graph with the tags {sorted(self.tags)}. Its tag sets are "
                f"{listing(map(sorted, graphs))}."
            )
        # Copy the signatures, since references to them would keep the whole graph in memory.
        self._signatures = copy.deepcopy(dict(graphs[self.tags].signature_def))
        self.signature_keys = sorted(key for key in self._signatures if not key.startswith("_"))
        if not self.signature_keys:
            raise ModelError(
                f"{self._file} has no signature. Save it with tf.saved_model.save(..., "
                "signatures=...), or with a Keras model's `export`."
            )
        self._has_variables = graphs[self.tags].HasField("saver_def")
        self._updated, self._digests = {}, {}
        for key in self.signature_keys:
            graph = SignatureGraph(graphs[self.tags], key)
            self._updated[key], self._digests[key] = graph.updated, graph.digest

    def aliases(self, key: str) -> list[str]:
        """All signature keys that call the same function as `key`, including `key`."""
        return [other for other, digest in self._digests.items() if digest == self._digests[key]]

    def notes_on_leaving_out(self, keys: Collection[str]) -> list[str]:
        """A note naming the signatures that a result lacks if it has only `keys`."""
        kept = {alias for key in keys for alias in self.aliases(key)}
        if not (others := [key for key in self.signature_keys if key not in kept]):
            return []
        return [
            f"The result has only the signature {listing(keys)} of {self.folder}, and lacks "
            f"{listing(others)}. Name all those that you want in the `signature_keys` of "
            "eightfold.compat.tf_quantization."
        ]

    def check_has(self, key: str) -> None:
        if key not in self.signature_keys:
            raise ModelError(
                f"{self._file} has no signature {key!r}, only {listing(self.signature_keys)}. "
                "Choose with `signature_keys`, in eightfold.compat.tf_quantization."
            )

    def signature_def(self, key: str) -> Any:
        """The SignatureDef: the names, types and shapes of a signature's inputs and outputs."""
        return self._signatures[key]

    def convert(self, key: str = DEFAULT_SIGNATURE) -> OnnxSignature:
        """Convert the signature `key` to ONNX, keeping its input and output names."""
        from eightfold.frontends.tensorflow_signature import LoadedSignature, reason

        self.check_has(key)
        what = f"the signature {key!r} of {self._file}"
        if updated := self._updated[key]:
            raise ModelError(
                f"Each call of {what} changes the variable or table {listing(updated)}, and a "
                "quantized model holds only constants. Export a signature that takes that state "
                "as an input, and returns the new one."
            )
        self._trial_load_in_subprocess(key)
        with _converting(lambda why: self._error(f"TensorFlow cannot load {what}: {reason(why)}")):
            loaded = LoadedSignature(self._file, sorted(self.tags), key, _OPSET)
        advice = "Check that the file is whole, or export the model without that operation."
        with _converting(lambda why: ModelError(f"Cannot convert {what} to ONNX: {why}. {advice}")):
            model = read_onnx(loaded.to_onnx())
        if foreign := foreign_operators(model):
            remedy = _REMEDIES.get(foreign[0], "Export the model without those operations.")
            raise ModelError(f"tf2onnx cannot convert {listing(foreign)} in {what}. {remedy}")
        model.meta.update({ORIGINAL: loaded, SOURCE_FILES: files_in(self.folder.absolute())})
        operations = {operation.name: operation for operation in loaded.frozen.node}
        return OnnxSignature(model, {name_of(n): _origins(n, operations) for n in model.graph})

    def _trial_load_in_subprocess(self, key: str) -> None:
        if _matches_fingerprint(self.folder):
            return
        index, weights = (
            [file for file in self.folder.glob(pattern) if os.access(file, os.R_OK)]
            for pattern in ("variables/*.index", "variables/*.data-*")
        )
        arguments = [str(self._file), key, *self.tags]
        if fault := rehearse("tensorflow", _probe, arguments, [self._file, *index], weights):
            raise ModelError(
                f"TensorFlow {fault} as it reads or runs {self._file}, so that file or its "
                f"variables/variables.index is damaged. {_ADVICE}"
            )

    def _error(self, failure: str) -> ModelError:
        """An error that names the damaged file, which TensorFlow's messages seldom do."""
        if self._has_variables and (file := _find_damaged_checkpoint(self.folder / "variables")):
            return ModelError(f"{file} is missing, cut off or damaged. {_ADVICE} {failure}.")
        return ModelError(f"{failure}. Check that the folder is whole, with its assets. {_ADVICE}")


def convert_function(function: Any, specs: list[Any], opset: int, failure: Exception) -> Any:
    """A `tf.function` as an ONNX model of `opset`. Raises `failure` if tf2onnx cannot make one."""
    tf2onnx = import_extra("tf2onnx", "tensorflow", "Exporting this TensorFlow code")
    tf2onnx.utils.INTERNAL_NAME = 1
    with _converting(lambda _: failure):
        proto, _ = tf2onnx.convert.from_function(
            function, specs, _OPSET, custom_op_handlers=handlers()
        )
        if foreign_operators(ir.from_proto(proto)):
            return proto
        return onnx.version_converter.convert_version(proto, opset)


def foreign_operators(model: ir.Model) -> list[str]:
    """The TensorFlow operations that tf2onnx left in the model, having no conversion for them."""
    types = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    return sorted(op for op in types if not onnx.defs.has(op))


def _origins(node: ir.Node, operations: Mapping[str, Any]) -> list[Operation]:
    name = name_of(node)
    found = [operations[n] for n in (name, _NEW_NODE_SUFFIX.sub("", name)) if n in operations][:1]
    if found and found[0].op == "BiasAdd" and node.op_type in ("Conv", "ConvTranspose"):
        # tf2onnx names a convolution with a fused bias after the BiasAdd.
        found += [operations[n] for n in found[0].input[:1] if n in operations]
    return [Operation(operation.name, operation.op) for operation in found]


def _find_graph_file(folder: Path) -> Path:
    if not folder.exists():
        raise ModelError(f"{folder} does not exist. Check the path.")
    file = next((folder / name for name in _GRAPH_FILES if (folder / name).is_file()), None)
    if file is None:
        raise ModelError(
            f"{folder} is not a SavedModel: it holds no saved_model.pb. {_what_to_pass(folder)}"
        )
    return file


def _read_meta_graphs(file: Path) -> Any:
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


def _matches_fingerprint(folder: Path) -> bool:
    """Whether the graph and the variables' index have the checksums in `fingerprint.pb`.

    Older models lack that file, and tools that edit a graph leave it stale, so it refuses nothing.
    """
    with suppress(Exception):  # TensorFlow has no public API to compute the fingerprint.
        from tensorflow.core.protobuf.fingerprint_pb2 import FingerprintDef
        from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting

        then = FingerprintDef.FromString((folder / "fingerprint.pb").read_bytes())
        now = FingerprintDef.FromString(fingerprinting.CreateFingerprintDef(str(folder)))
        fields = ("saved_model_checksum", "checkpoint_hash")
        return all(getattr(then, field) == getattr(now, field) for field in fields)
    return False


def _probe(file: str, key: str, *tags: str) -> None:
    """Load a signature and run it once, so that `rehearse` can detect a crash or a hang."""
    import tensorflow as tf

    from eightfold.frontends.tensorflow_signature import LoadedSignature

    loaded, specs = LoadedSignature(Path(file), tags, key, _OPSET), []
    for name, end in SavedModel(file, tags).signature_def(key).inputs.items():
        shape = tf.TensorShape(end.tensor_shape)
        dtype = np.dtype(tf.as_dtype(end.dtype).as_numpy_dtype)
        specs.append(InputSpec(name, dtype, None if shape.rank is None else tuple(shape)))
    for feeds in made_up_calls(specs):
        with suppress(ModelError):
            loaded.run(feeds)
            return


def _find_damaged_checkpoint(folder: Path) -> Path | None:
    """The checkpoint file that TensorFlow cannot read or whose checksum fails, if any."""
    import tensorflow as tf

    file = folder / "variables.index"
    try:
        reader = tf.train.load_checkpoint(str(folder / "variables"))
        names = reader.get_variable_to_dtype_map()
        shards = list(folder.glob("variables.data-*"))
        file = shards[0] if len(shards) == 1 else folder / "variables.data-*"
        for name in names:
            reader.get_tensor(name)
    except Exception:  # TensorFlow's errors share no narrower base.
        return file
    return None


@contextmanager
def _converting(failure: Callable[[Exception], Exception]) -> Iterator[None]:
    """Silence tf2onnx's log, and raise `failure(cause)` for any exception in the block."""
    try:
        with log_level(logging.CRITICAL, "tf2onnx"):
            yield
    except Exception as cause:  # Neither TensorFlow's errors nor tf2onnx's share a narrower base.
        raise failure(cause) from cause
