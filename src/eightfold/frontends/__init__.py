"""Front ends: each turns one kind of model into a float graph. The first that accepts it wins."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.data import Source
from eightfold.errors import ModelError
from eightfold.frontends.base import Frontend, TrainingFrontend
from eightfold.frontends.keras import KerasFrontend
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.frontends.saved_model import SavedModelFrontend
from eightfold.graph.float_graph import FloatGraph

KERAS = KerasFrontend()
FRONTENDS: tuple[Frontend, ...] = (KERAS, SavedModelFrontend(), OnnxFrontend())


def open_model(model: Any, trust: bool = False) -> tuple[Frontend, Any]:
    """The front end that takes `model`, and the model as that has opened it."""
    if frontend := next((each for each in FRONTENDS if each.accepts(model)), None):
        return frontend, frontend.open(model, trust)
    is_torch = any(cls.__module__.startswith("torch") for cls in type(model).__mro__)
    hint = " Export a PyTorch model with torch.onnx.export first." if is_torch else ""
    raise ModelError(
        f"Expected a Keras 3 model, an onnx.ModelProto or a path, not {_shown(model)}.{hint}"
    )


def open_float(model: Any, data: Source | None = None) -> FloatGraph:
    frontend, opened = open_model(model)
    return frontend.to_graph(opened, data)


def open_onnx(model: Any, data: Source | None = None) -> ir.Model:
    frontend, opened = open_model(model)
    return frontend.to_onnx(opened, data)


def training_frontend(model: Any) -> TrainingFrontend | None:
    """The front end that takes `model`, if that can train it."""
    trainers = (each for each in FRONTENDS if isinstance(each, TrainingFrontend))
    return next((each for each in trainers if each.accepts(model)), None)


def open_trainable(model: Any) -> tuple[TrainingFrontend, Any]:
    if frontend := training_frontend(model):
        return frontend, frontend.open(model)
    if isinstance(model, str | os.PathLike) and not Path(model).is_dir():
        open_model(model)  # It names every other kind of file.
    raise ModelError(
        f"This needs a Keras 3 model or a .keras file, not {_shown(model)}. "
        "Use `quantize` for an ONNX model."
    )


def is_qat(model: Any) -> bool:
    """Whether an open model was trained with quantization."""
    frontend = training_frontend(model)
    return frontend is not None and frontend.is_qat(model)


def _shown(model: Any) -> str:
    return repr(str(model)) if isinstance(model, str | os.PathLike) else f"a {type(model).__name__}"
