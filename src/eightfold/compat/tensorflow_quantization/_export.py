"""Writes float and QAT models as ONNX files."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from eightfold.errors import EightfoldWarning, ModelError
from eightfold.files import PathLike
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.qat.model import QatModel, preparation_of, quantizers_in, switch
from eightfold.frontends.saved_model import SavedModel
from eightfold.graph.session import Session
from eightfold.graph.storage import LARGEST_SINGLE_FILE, to_proto, weight_bytes, write_onnx
from eightfold.models import open_onnx
from eightfold.pipeline import open_quantized

_log = logging.getLogger(__name__)


def export(model: Any, path: PathLike, opset: int) -> None:
    """`model` is a Keras model, or the path of a SavedModel folder."""
    if isinstance(model, Path):
        exported = _from_saved_model(model)
    elif isinstance(model, QatModel):
        exported = open_quantized(_with_ranges(model))
    else:
        exported = open_onnx(model)
    write_onnx(_in_opset(exported, opset), path)


def _from_saved_model(folder: Path) -> ir.Model:
    model = SavedModel(folder).convert().model
    if any(node.op_type == "Round" for node in model.graph):
        _warn(
            f"{folder} rounds in float. If it holds a QAT model, its quantizers are lost: save "
            "that as a .keras file, and convert the file."
        )
    return model


def _with_ranges(model: Any) -> Any:
    """Scripts convert untrained models to look at their Q/DQ, so noise stands in for data."""
    if all(getattr(quantizer, "is_calibrated", True) for quantizer in quantizers_in(model)):
        return model
    _warn(
        f"The model {model.name!r} has not been trained since `quantize_model`, so the file's "
        "activation ranges come from random noise. It shows placement and speed, but will not be "
        "accurate: call `fit` first."
    )
    clone, signature = copy_model(model), preparation_of(model).signature
    switch(clone, enabled=True, ranges_frozen=True, statistics_frozen=True)
    shapes = next(signature.sample_sizes())[0]
    clone(signature.packed(signature.random_feeds(shapes)), training=True)
    return clone


def _in_opset(model: ir.Model, opset: int) -> ir.Model:
    """The model in that opset, or as it is if its operators cannot be written there."""
    if model.opset_imports[""] == opset or weight_bytes(model) > LARGEST_SINGLE_FILE:
        return model
    try:
        proto = onnx.version_converter.convert_version(to_proto(model), opset)
        proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, True)
        onnx.checker.check_model(proto)
        converted: ir.Model = ir.from_proto(proto)
        Session(converted)
    except (ModelError, RuntimeError, ValueError, onnx.checker.ValidationError) as cause:
        _log.warning("The file has opset %d, not %d: %s", model.opset_imports[""], opset, cause)
        return model
    converted.metadata_props.update(model.metadata_props)
    return converted


def _warn(message: str) -> None:
    warnings.warn(message, EightfoldWarning, stacklevel=4)
