"""Writes float and QAT models as ONNX files."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.errors import EightfoldWarning
from eightfold.files import PathLike
from eightfold.frontends import is_qat, open_onnx
from eightfold.frontends.keras.qat.controls import calibrated_on_noise, is_calibrated
from eightfold.frontends.onnx import write_in_opset
from eightfold.pipeline import open_quantized


def export(model: Any, path: PathLike, opset: int) -> None:
    """`model` is a Keras model, or the path of a SavedModel folder."""
    if isinstance(model, Path):
        exported = _from_saved_model(model)
    elif is_qat(model):
        exported = open_quantized(_with_ranges(model)).as_qdq()
    else:
        exported = open_onnx(model)
    write_in_opset(exported, path, opset)


def _from_saved_model(folder: Path) -> ir.Model:
    model = open_onnx(folder)
    if any(node.op_type == "Round" for node in model.graph):
        _warn(
            f"{folder} rounds in float. If it holds a QAT model, its quantizers are lost: save "
            "that as a .keras file, and convert the file."
        )
    return model


def _with_ranges(model: Any) -> Any:
    """Scripts convert untrained models to look at their Q/DQ, so noise stands in for data."""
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
