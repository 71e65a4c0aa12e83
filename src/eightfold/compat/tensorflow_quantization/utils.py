"""Folders for an experiment's files, conversion to ONNX, and inspection of a Keras model."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import onnx_ir as ir

from eightfold.api import open_quantized
from eightfold.compat.tensorflow_quantization._spec import UsageError
from eightfold.compat.tensorflow_quantization.custom_qdq_case_base import Neighbour
from eightfold.errors import EightfoldWarning, ModelError, OutputError
from eightfold.files import PathLike, check_writable
from eightfold.frontends import is_qat, open_onnx, open_trainable, training_frontend
from eightfold.frontends.keras.qat.controls import calibrated_on_noise, is_calibrated
from eightfold.frontends.keras.structure import (
    LayerUse,
    calls_in,
    class_of,
    is_model,
    layers_by_path,
    users_name,
)
from eightfold.frontends.onnx import write_in_opset
from eightfold.frontends.saved_model import files_in


class Folder:
    """The paths of one experiment's float and INT8 files. Existing files are kept."""

    def __init__(self, folder_name: PathLike) -> None:
        base = Path(folder_name)
        self.base = os.fspath(folder_name)
        self.fp32, self.int8 = str(base / "fp32"), str(base / "int8")
        # Keras 3 saves only to a .keras file, which Keras 2 can do too.
        is_keras_2 = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
        saved_model = "saved_model" if is_keras_2 else "saved_model.keras"
        self.fp32_saved_model = str(base / "fp32" / saved_model)
        self.int8_saved_model = str(base / "int8" / saved_model)
        self.fp32_onnx_model = str(base / "fp32" / "original.onnx")
        self.int8_onnx_model = str(base / "int8" / "quantized.onnx")
        for folder in (self.fp32, self.int8):
            ensure_and_clean_dir(folder, do_clean_dir=False)


class CreateAssetsFolders:
    """A folder of experiments. `add_folder("x")` makes the attribute `x`, a `Folder`."""

    def __init__(self, base_experiment_directory: PathLike) -> None:
        self.base = os.fspath(base_experiment_directory)
        ensure_and_clean_dir(self.base, do_clean_dir=False)

    def add_folder(self, folder_name: str) -> None:
        if folder_name in ("base", "add_folder"):
            raise UsageError(f"The name {folder_name!r} is taken. Give the folder another.")
        setattr(self, folder_name, Folder(Path(self.base, folder_name)))


def ensure_and_clean_dir(dir_path: PathLike, do_clean_dir: bool = True) -> None:
    """Make the folder, and empty it unless `do_clean_dir` is false."""
    folder = Path(dir_path)
    if do_clean_dir and Path.cwd().is_relative_to(folder.resolve()):
        raise OutputError(f"{folder.resolve()} holds the working directory, so it is not emptied.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not do_clean_dir:
            return
        for item in list(folder.iterdir()):
            if item.is_dir() and not item.is_symlink():
                shutil.rmtree(item)
            else:
                item.unlink()
    except OSError as cause:
        raise OutputError(f"Cannot prepare the folder {folder}: {cause.strerror}.") from cause


def convert_saved_model_to_onnx(
    saved_model_dir: PathLike, onnx_model_path: PathLike, opset: int = 13
) -> None:
    """Convert a SavedModel folder or a Keras file, float or QAT."""
    path = Path(saved_model_dir)
    check_writable(onnx_model_path, path, *files_in(path))
    if not path.exists():
        raise ModelError(f"{path} does not exist. Save the model there first.")
    is_plain_folder = path.is_dir() and training_frontend(path) is None
    _export_onnx(path if is_plain_folder else open_trainable(path)[1], onnx_model_path, opset)


def convert_keras_model_to_onnx(
    keras_model: Any, onnx_model_path: PathLike, opset: int = 13
) -> None:
    """Convert a Keras model, float or QAT."""
    check_writable(onnx_model_path)
    _export_onnx(open_trainable(keras_model)[1], onnx_model_path, opset)


def find_my_predecessors(model: Any, current_layer_name: str) -> list[Neighbour] | None:
    """The layers that feed this one, in input order. `None` if the name is unknown."""
    return _neighbour_layers(model, current_layer_name, lambda call: call.sources)


def find_my_successors(model: Any, current_layer_name: str) -> list[Neighbour] | None:
    """The layers that read this one. `None` if the name is unknown."""
    return _neighbour_layers(model, current_layer_name, lambda call: call.readers)


def _neighbour_layers(
    model: Any, path: str, side: Callable[[LayerUse], list[LayerUse]]
) -> list[Neighbour] | None:
    if not isinstance(path, str):
        raise UsageError(f"A layer's name is a string, not {path!r}.")
    if not calls_in(model):
        raise UsageError(
            "Only a Functional or a built Sequential model shows how its layers connect."
        )
    blocks = {"": model} | {f"{name}/": layer for name, layer in layers_by_path(model).items()}
    named = [
        call
        for prefix, block in blocks.items()
        if path.startswith(prefix)
        for call in calls_in(block)
        if prefix + users_name(call.operation) == path
    ]
    return [Neighbour(other) for call in named for other in side(call)] if named else None


class KerasModelTraveller:
    """Lists a model's layers, with those of nested models in place of the models themselves."""

    def __init__(self, print_layer_config: bool = False) -> None:
        self.print_layer_config = print_layer_config

    def get_layer_names(self, keras_model: Any, filter_by_class: Any = None) -> list[str]:
        """The layers' names. `filter_by_class` is a class or its name, or a list of either."""
        return [layer.name for layer in _leaf_layers(keras_model, filter_by_class)]

    def get_layer_information(self, keras_model: Any, filter_by_class: Any = None) -> None:
        """Print each layer's name and class."""
        for layer in _leaf_layers(keras_model, filter_by_class):
            config = f": {layer.get_config()}" if self.print_layer_config else ""
            sys.stdout.write(f"{layer.name} ({class_of(layer)}){config}\n")


def _leaf_layers(model: Any, classes: Any) -> Iterable[Any]:
    if not is_model(model):
        raise UsageError(f"KerasModelTraveller takes a Keras model, not {model!r}.")
    wanted = {getattr(kind, "__name__", kind) for kind in keras.tree.flatten(classes or [])}
    for layer in model.layers:
        if is_model(layer):
            yield from _leaf_layers(layer, classes)
        elif not wanted or class_of(layer) in wanted:
            yield layer


def _export_onnx(model: Any, path: PathLike, opset: int) -> None:
    """Write a Keras model, or the SavedModel folder at that path, as an ONNX file."""
    if isinstance(model, Path):
        exported = _saved_model_to_onnx(model)
    elif is_qat(model):
        exported = open_quantized(_ensure_calibrated(model)).as_qdq()
    else:
        exported = open_onnx(model)
    write_in_opset(exported, path, opset)


def _saved_model_to_onnx(folder: Path) -> ir.Model:
    model = open_onnx(folder)
    if any(node.op_type == "Round" for node in model.graph):
        _warn(
            f"{folder} rounds in float. If it holds a QAT model, its quantizers are lost: save "
            "that as a .keras file, and convert the file."
        )
    return model


def _ensure_calibrated(model: Any) -> Any:
    """The QAT model, calibrated on noise if untrained: scripts export those to inspect Q/DQ."""
    if is_calibrated(model):
        return model
    _warn(
        f"The model {model.name!r} has not been trained since `quantize_model`, so the file's "
        "activation ranges come from random noise. It shows placement and speed, but will not be "
        "accurate: call `fit` first."
    )
    return calibrated_on_noise(model)


def _warn(message: str) -> None:
    warnings.warn(message, EightfoldWarning, stacklevel=4)
