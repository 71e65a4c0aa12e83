"""Front ends: each turns one kind of model into a float graph. The first that accepts it wins."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from eightfold.data import Source
from eightfold.errors import ModelError, import_extra
from eightfold.frontends.base import Frontend, TrainingFrontend
from eightfold.frontends.eager.frontend import EagerFrontend
from eightfold.frontends.huggingface import Request, is_float_model
from eightfold.frontends.huggingface.folder import quantized_files
from eightfold.frontends.keras.keras2 import is_qat_folder
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.frontends.paddle import import_paddle
from eightfold.frontends.paddle.saved import SavedPaddleFrontend, is_paddle_model
from eightfold.frontends.saved_model import SavedModelFrontend, is_saved_model
from eightfold.frontends.tflite import Signature, TfliteFrontend, is_tflite
from eightfold.graph.float_graph import FloatGraph
from eightfold.progress import step

if TYPE_CHECKING:
    from eightfold.frontends.huggingface.frontend import HuggingFaceFrontend
    from eightfold.frontends.keras.frontend import KerasFrontend


_KERAS_FILES = (".keras", ".h5", ".hdf5")
_ADVICE_BY_CLASS = {
    "InferenceSession": "Pass the path of the .onnx file that the session runs.",
    "QuantizedModel": "That is already quantized: `save` writes it. Pass the float model here.",
}


def keras_frontend(purpose: str = "A Keras model") -> KerasFrontend:
    """Choose a backend and import Keras, or name the missing extra."""
    if "keras" not in sys.modules and not importlib.util.find_spec("tensorflow"):
        # Keras defaults to TensorFlow, while our extra installs JAX.
        backend = "jax" if importlib.util.find_spec("jax") else "torch"
        os.environ.setdefault("KERAS_BACKEND", backend)
    import_extra("keras", "keras", purpose)
    from eightfold.frontends.keras.versions import checked_frontend

    frontend = checked_frontend()
    if sys.modules.get("tf_keras"):  # This registers the class that its saved QAT models name.
        importlib.import_module("eightfold.frontends.keras.keras2.qat")
    return frontend


def _torch_frontend() -> Frontend:
    import_extra("torch.export", "torch", "A PyTorch module")
    from eightfold.frontends.torch.framework import Torch

    return EagerFrontend(Torch())


@step("Importing Transformers")
def huggingface_frontend() -> HuggingFaceFrontend:
    for module in ("torch", "transformers.exporters"):
        import_extra(module, "huggingface", "A Hugging Face model")
    from eightfold.frontends.huggingface.frontend import HuggingFaceFrontend

    return HuggingFaceFrontend()


def _paddle_frontend() -> Frontend:
    import_paddle()
    from eightfold.frontends.paddle.framework import Paddle

    return EagerFrontend(Paddle())


@dataclass(frozen=True)
class Registration:
    """Which models a front end accepts, decided without importing its framework.

    It takes the objects and classes that derive from its `packages`, the instances of its `types`,
    and the `paths` it knows.
    """

    load: Callable[[], Frontend]
    packages: tuple[str, ...] = ()
    paths: Callable[[Path], bool] = lambda path: False
    types: tuple[type, ...] = ()

    def accepts(self, item: object) -> bool:
        if isinstance(item, str | os.PathLike):
            return self.paths(Path(item))
        if isinstance(item, self.types):
            return True
        bases = (item if isinstance(item, type) else type(item)).__mro__
        return any(base.__module__.partition(".")[0] in self.packages for base in bases)


REGISTRY = (
    Registration(huggingface_frontend, paths=is_float_model, types=(Request,)),
    Registration(OnnxFrontend, paths=lambda path: bool(quantized_files(path))),
    Registration(SavedPaddleFrontend, paths=is_paddle_model),
    Registration(keras_frontend, paths=is_qat_folder),
    # Any other folder counts as a SavedModel, whatever its suffix.
    Registration(SavedModelFrontend, paths=is_saved_model),
    Registration(TfliteFrontend, paths=is_tflite, types=(bytes, bytearray, memoryview, Signature)),
    Registration(keras_frontend, ("keras", "tf_keras"), lambda x: x.suffix.lower() in _KERAS_FILES),
    # PyTorch comes after Keras, whose layers are PyTorch modules on the torch backend.
    Registration(_torch_frontend, ("torch",)),
    Registration(_paddle_frontend, ("paddle",)),
    # ONNX comes last: its reader recognizes other file formats and names them in its error.
    Registration(OnnxFrontend, ("onnx", "onnx_ir"), lambda path: True),
)


def frontend_for(item: object) -> Frontend | None:
    """The front end of a model, a path, a layer or a class."""
    return next((each.load() for each in REGISTRY if each.accepts(item)), None)


@step("Opening the model")
def open_model(model: Any, trust: bool = False) -> tuple[Frontend, Any]:
    """The front end that accepts `model`, and the model as loaded by that front end."""
    if frontend := frontend_for(model):
        return frontend, frontend.open(model, trust)
    raise ModelError(
        "Expected a model of PyTorch, Keras or Paddle, an onnx.ModelProto or a path, not "
        f"{_describe_model_argument(model)}. {_advice_for(model)}".rstrip()
    )


def open_float(model: Any, data: Source | None = None) -> FloatGraph:
    frontend, opened = open_model(model)
    return frontend.to_graph(opened, data)


@step("Opening the model")
def open_onnx(model: Any, data: Source | None = None) -> ir.Model:
    frontend, opened = open_model(model)
    return frontend.to_onnx(opened, data)


def training_frontend(model: Any) -> TrainingFrontend | None:
    """The front end that accepts `model`, if it supports quantization-aware training."""
    frontend = frontend_for(model)
    return frontend if isinstance(frontend, TrainingFrontend) else None


@step("Opening the model")
def open_trainable(model: Any) -> tuple[TrainingFrontend, Any]:
    if frontend := training_frontend(model):
        return frontend, frontend.open(model)
    if isinstance(model, str | os.PathLike) and not Path(model).is_dir():
        open_model(model)  # For an unsupported file, this raises an error naming its format.
    raise ModelError(
        "This needs a module of PyTorch or Paddle, a Keras model or a .keras file, not "
        f"{_describe_model_argument(model)}. "
        + (_advice_for(model) or "Use `quantize` for an ONNX model.")
    )


def is_qat(model: Any) -> bool:
    """Whether an open model was trained with quantization."""
    frontend = training_frontend(model)
    return frontend is not None and frontend.is_qat(model)


def _describe_model_argument(model: Any) -> str:
    return repr(str(model)) if isinstance(model, str | os.PathLike) else f"a {type(model).__name__}"


def _advice_for(given: Any) -> str:
    """What to pass in place of an object that is often mistaken for a model, if `given` is one."""
    if isinstance(given, Mapping):
        return "If it is a state dict, build the model, load it into that, and pass the model."
    if hasattr(given, "shape"):
        return "That looks like data: check the order of the arguments."
    return _ADVICE_BY_CLASS.get(type(given).__name__, "")
