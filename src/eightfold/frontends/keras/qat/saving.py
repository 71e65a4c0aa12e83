"""Opens Keras models and files, with errors that say what to do."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from eightfold.errors import EightfoldError, ModelError
from eightfold.files import PathLike, read_head
from eightfold.frontends.keras.qat.model import preparation_of


def open_keras(model: Any, safe_mode: bool = True) -> Any:
    if isinstance(model, str | os.PathLike):
        return _load(Path(model), None, False, safe_mode)
    if isinstance(model, keras.Model):
        return model
    if isinstance(model, keras.Layer):
        raise ModelError(f"{model.name!r} is a single layer. Wrap it in keras.Sequential.")
    raise ModelError(
        f"This {type(model).__name__} comes from {type(model).__module__.partition('.')[0]}, which "
        f"is Keras 2, but Eightfold needs Keras 3 (found {keras.__version__}). Build the model "
        "with `import keras`, or export it as a SavedModel and pass that folder."
    )


def load_qat(
    path: PathLike, custom_objects: Mapping[str, Any] | None, compile: bool, safe_mode: bool
) -> Any:
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"load_qat takes the path of a .keras file, not a {type(path).__name__}.")
    model = _load(Path(path), custom_objects, compile, safe_mode)
    preparation_of(model)
    return model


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
