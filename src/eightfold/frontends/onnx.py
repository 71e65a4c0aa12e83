"""The front end for ONNX files and protos."""

import logging
import os
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from eightfold.config.rules import Selector
from eightfold.data import Source
from eightfold.errors import ModelError
from eightfold.files import PathLike
from eightfold.frontends.base import Frontend
from eightfold.frontends.huggingface import file_in
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.opset import use_lowest_opset
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Run, Session
from eightfold.graph.simplify import normalized
from eightfold.graph.storage import (
    LARGEST_SINGLE_FILE,
    SOURCE_FILES,
    WHOLE_FILE,
    read_onnx,
    to_proto,
    weight_bytes,
    write_onnx,
)

_log = logging.getLogger(__name__)


class OnnxFrontend(Frontend):
    def open(self, model: Any, trust: bool = False) -> ir.Model:
        if not isinstance(model, ir.Model | onnx.ModelProto | str | os.PathLike):
            raise ModelError(f"Expected a whole onnx.ModelProto, not a {type(model).__name__}.")
        return model if isinstance(model, ir.Model) else read_onnx(file_in(model))

    def to_onnx(self, model: ir.Model, data: Source | None) -> ir.Model:
        return model

    def to_graph(self, model: ir.Model, data: Source | None) -> FloatGraph:
        before, graph = FloatGraph.from_onnx(model), FloatGraph.from_onnx(normalized(model))
        graph.model.meta.update(model.meta)
        # A rule may name a node that normalization has dropped, such as a Dropout.
        graph.layers += [chain for name, chain in before.scopes.items() if name not in graph.scopes]
        return graph

    def run(self, model: ir.Model, data: Source | None) -> Run:
        """Run the model in ONNX Runtime; from its file if possible, to save a weight copy."""
        steady = repeatable(model)
        file = model.meta.get(WHOLE_FILE) if steady is model else None
        return Session(steady, lean=True, file=file)

    def describe(self, item: Any) -> Selector | None:
        return Selector(item.name or "") if isinstance(item, ir.Node | onnx.NodeProto) else None


def files_of(path: Path) -> list[Path]:
    """The paths of an ONNX file and of its external data files."""
    return list(read_onnx(path).meta[SOURCE_FILES])


def write_in_opset(model: ir.Model, path: PathLike, opset: int) -> None:
    lowest = model.clone()
    use_lowest_opset(lowest)  # ONNX's converter can raise most operators, but lower only a few.
    write_onnx(_convert_to_opset(lowest, opset), path)


def _convert_to_opset(model: ir.Model, opset: int) -> ir.Model:
    """The model converted to `opset`, or unchanged if its operators cannot be converted."""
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
