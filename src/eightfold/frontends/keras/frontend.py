"""The Keras front end: it opens models and files, with errors that say what to do."""

import os
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import keras

from eightfold.config.rules import Selector
from eightfold.data import Source
from eightfold.errors import EightfoldError, ModelError
from eightfold.files import PathLike, read_head
from eightfold.frontends.base import TrainingFrontend
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.export import lower, run_in_keras
from eightfold.frontends.keras.qat.convert import read_quantizers
from eightfold.frontends.keras.qat.model import QatModel, preparation_of, without_quantizers
from eightfold.frontends.keras.qat.prepare import prepare
from eightfold.frontends.keras.qat.quantizers.weights import default_layer_mapping
from eightfold.frontends.keras.signature import Signature
from eightfold.graph.editing import Editor
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.plain_forms import make_plain
from eightfold.graph.session import Run


class KerasFrontend(TrainingFrontend):
    def open(self, model: Any, trust: bool = False) -> Any:
        if isinstance(model, str | os.PathLike):
            return _load(Path(model), None, False, not trust)
        if isinstance(model, keras.Model):
            return model
        if isinstance(model, keras.Layer):
            raise ModelError(f"{model.name!r} is a single layer. Wrap it in keras.Sequential.")
        raise ModelError(
            f"This {type(model).__name__} comes from {type(model).__module__.partition('.')[0]}, "
            f"which is Keras 2, but Eightfold needs Keras 3 (found {keras.__version__}). Build the "
            "model with `import keras`, or export it as a SavedModel and pass that folder."
        )

    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        """A QAT model gives its trained weights, unquantized."""
        signature = _signature_of(model, data)
        if not self.is_qat(model):
            return _with_plain_products(lower(model, signature).graph)
        clone = without_quantizers(model)
        return lower(clone, signature, lambda traced: preparation_of(traced).wiring).graph

    def run(self, model: Any, data: Source | None) -> Run:
        return partial(run_in_keras, model, _signature_of(model, data))

    def describe(self, item: Any) -> Selector | None:
        if not isinstance(item, type):
            return Selector(item.name, item) if isinstance(item, keras.Operation) else None
        module = "keras.layers" if internals.is_built_in(item) else item.__module__
        is_layer = issubclass(item, keras.Layer)
        return Selector(f"{module}:{item.__qualname__}", item) if is_layer else None

    def is_qat(self, model: Any) -> bool:
        return isinstance(model, QatModel)

    prepare_qat = staticmethod(prepare)
    read_back = staticmethod(read_quantizers)
    qat_layer_mapping = staticmethod(default_layer_mapping)

    def load_qat(self, path: PathLike, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(
                f"load_qat takes the path of a .keras file, not a {type(path).__name__}."
            )
        model = _load(Path(path), custom_objects, compile, safe_mode)
        preparation_of(model)
        return model


def _with_plain_products(graph: FloatGraph) -> FloatGraph:
    """Training cannot take this step, since its quantizers sit on the weights as Keras has them."""
    editor = Editor(graph.graph)
    for node in [node for node in graph.graph if node.op_type == "MatMul"]:
        make_plain(node, editor)
    editor.finish()
    return graph


def _signature_of(model: Any, source: Source | None) -> Signature:
    is_qat = isinstance(model, QatModel)
    return preparation_of(model).signature if is_qat else Signature.of(model, source)


def _load(path: Path, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
    if read_head(path, ModelError).startswith(b"\x89HDF"):
        raise ModelError(
            f"{path} is an HDF5 file, as Keras 2 wrote. Name it .h5, load it with "
            "keras.saving.load_model, and save it as .keras."
        )
    if not zipfile.is_zipfile(path):
        raise ModelError(
            f"{path} is not a Keras 3 file, or is cut off. Save the model again with "
            'model.save("name.keras").'
        )
    try:
        return keras.saving.load_model(path, custom_objects, compile=compile, safe_mode=safe_mode)
    except Exception as cause:  # Keras raises many types, and buries the cause in the whole config.
        root: BaseException = cause
        while not isinstance(root, EightfoldError) and (root.__cause__ or root.__context__):
            root = root.__cause__ or root.__context__ or root
        text = str(root).partition("Full object config")[0].strip()
        if "safe_mode" in text or "unsafe_deserialization" in text:
            text = (
                "it holds Python code, such as a Lambda. If you trust it, pass safe_mode=False to "
                "load_qat or keras.saving.load_model, or --trust on the command line"
            )
        raise ModelError(f"Cannot load {path}: {text[:600]}") from cause
