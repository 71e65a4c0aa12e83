"""The front end for Keras 3. Only the modules inside import Keras, so each method imports late."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.config.rules import Selector
from eightfold.config.settings import Settings
from eightfold.data import Source
from eightfold.errors import import_extra
from eightfold.files import PathLike
from eightfold.frontends.base import TrainingFrontend
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Runner
from eightfold.passes import Draft


def require_keras() -> None:
    """Choose a backend and import Keras, or name the missing extra."""
    if "keras" not in sys.modules and not importlib.util.find_spec("tensorflow"):
        # Keras defaults to TensorFlow, while our extra installs JAX.
        backend = "jax" if importlib.util.find_spec("jax") else "torch"
        os.environ.setdefault("KERAS_BACKEND", backend)
    import_extra("keras", "keras", "A Keras model")
    # This registers the classes that a saved QAT model names.
    from eightfold.frontends.keras.qat import model as model


def _is_keras_class(cls: type) -> bool:
    return any("keras" in base.__module__.partition(".")[0] for base in cls.__mro__)


class KerasFrontend(TrainingFrontend):
    def accepts(self, model: object) -> bool:
        if isinstance(model, str | os.PathLike):
            return Path(model).suffix.lower() == ".keras"
        return _is_keras_class(type(model))

    def open(self, model: Any, trust: bool = False) -> Any:
        require_keras()
        from eightfold.frontends.keras.qat.saving import open_keras

        return open_keras(model, safe_mode=not trust)

    def to_onnx(self, model: Any, data: Source | None) -> ir.Model:
        return self.to_graph(model, data).model

    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        from eightfold.frontends.keras.qat.convert import float_graph

        return float_graph(model, data)

    def run(self, model: Any, data: Source | None) -> Runner:
        from eightfold.frontends.keras.export import KerasRunner
        from eightfold.frontends.keras.qat.convert import signature_of

        return KerasRunner(model, signature_of(model, data))

    def describe(self, item: Any) -> Selector | None:
        if not isinstance(item, type):
            is_layer = _is_keras_class(type(item)) and hasattr(item, "name")
            return Selector(item.name, item) if is_layer else None
        module = "keras.layers" if item.__module__.startswith("keras.") else item.__module__
        is_layer = _is_keras_class(item) and hasattr(item, "add_weight")
        return Selector(f"{module}:{item.__qualname__}", item) if is_layer else None

    def prepare_qat(self, model: Any, data: Source | None, config: Settings) -> Any:
        from eightfold.frontends.keras.qat.prepare import prepare

        return prepare(model, data, config)

    def is_qat(self, model: Any) -> bool:
        from eightfold.frontends.keras.qat.model import QatModel

        return isinstance(model, QatModel)

    def read_back(self, model: Any) -> Draft:
        from eightfold.frontends.keras.qat.convert import convert

        return convert(model)

    def load_qat(self, path: PathLike, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
        require_keras()
        from eightfold.frontends.keras.qat.saving import load_qat

        return load_qat(path, custom_objects, compile, safe_mode)

    def qat_layer_mapping(self) -> dict[type, type]:
        require_keras()
        from eightfold.frontends.keras.qat.quantizers.weights import default_layer_mapping

        return default_layer_mapping()
