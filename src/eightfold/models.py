"""Opens whatever the user passed as a model, and hands it to the right front end."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx
import onnx_ir as ir

from eightfold.data import Source
from eightfold.errors import ModelError, import_extra
from eightfold.frontends.saved_model import SavedModel, is_saved_model
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.simplify import normalize
from eightfold.graph.storage import read_onnx


def keras_part(module: str) -> ModuleType:
    """One of our modules that import Keras. This is the only way in to them."""
    if "keras" not in sys.modules and not importlib.util.find_spec("tensorflow"):
        # Keras defaults to TensorFlow, while our extra installs JAX.
        os.environ.setdefault(
            "KERAS_BACKEND", "jax" if importlib.util.find_spec("jax") else "torch"
        )
    import_extra("keras", "keras", "A Keras model")
    return importlib.import_module(f"eightfold.{module}")


def is_keras(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return Path(model).suffix.lower() == ".keras"
    return any("keras" in cls.__module__.partition(".")[0] for cls in type(model).__mro__)


def is_qat(model: Any) -> bool:
    """Whether an open model was trained with quantization."""
    is_open = is_keras(model) and not isinstance(model, str | os.PathLike)
    return is_open and isinstance(model, keras_part("frontends.keras.qat.model").QatModel)


def open_keras(model: Any, safe_mode: bool = True) -> Any:
    """A Keras 3 model, from itself or from a path."""
    if not is_keras(model):
        if isinstance(model, str | os.PathLike) and not Path(model).is_dir():
            read_onnx(model)  # It names every other kind of file.
        raise ModelError(
            f"This needs a Keras 3 model or a .keras file, not {_describe(model)}. "
            "Use `quantize` for an ONNX model."
        )
    return keras_part("frontends.keras.qat.saving").open_model(model, safe_mode=safe_mode)


def open_onnx(model: Any, source: Source | None = None) -> ir.Model:
    """The model as ONNX. One that is ONNX already comes back as it is."""
    if isinstance(model, ir.Model):
        return model.clone()
    if is_keras(model):
        return open_float(model, source).model
    if isinstance(model, str | os.PathLike) and is_saved_model(Path(model)):
        return SavedModel(model).convert().model
    if isinstance(model, onnx.ModelProto | str | os.PathLike):
        return read_onnx(model)
    is_torch = any(cls.__module__.startswith("torch") for cls in type(model).__mro__)
    hint = " Export a PyTorch model with torch.onnx.export first." if is_torch else ""
    raise ModelError(
        f"Expected a Keras 3 model, an onnx.ModelProto or a path, not {_describe(model)}.{hint}"
    )


def open_float(model: Any, source: Source | None = None) -> FloatGraph:
    """The model as a normalized float graph. `source` gives a subclassed model its shapes."""
    if is_keras(model):
        graph: FloatGraph = keras_part("frontends.keras.qat.convert").float_graph(
            open_keras(model), source
        )
        return graph
    opened = open_onnx(model)
    before = FloatGraph.from_onnx(opened)
    normalize(opened)
    graph = FloatGraph.from_onnx(opened)
    # A rule may name a node that normalization has dropped, such as a Dropout.
    graph.layers += [chain for name, chain in before.scopes.items() if name not in graph.scopes]
    return graph


def _describe(model: Any) -> str:
    return repr(str(model)) if isinstance(model, str | os.PathLike) else f"a {type(model).__name__}"
