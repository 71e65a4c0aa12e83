"""The front end for .tflite files, and for their bytes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.backends.litert.lifting import LITERT_FILE, lift
from eightfold.backends.litert.metadata import graph_in
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.schema import IDENTIFIER
from eightfold.config.rules import Scope
from eightfold.data import Source
from eightfold.errors import ModelError
from eightfold.files import read_head
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Run
from eightfold.graph.storage import GIVEN_BYTES, SOURCE_FILES


def is_tflite(path: Path) -> bool:
    """By its name, or by the mark at its start."""
    try:
        is_marked = path.is_file() and read_head(path, ModelError).startswith(IDENTIFIER, 4)
    except (ModelError, OSError):
        is_marked = False
    return is_marked or path.suffix.lower() == ".tflite"


class TfliteFrontend(OnnxFrontend):
    """Once lifted, the model is ONNX in all but how it runs."""

    def open(self, model: Any, trust: bool = False) -> ir.Model:
        if isinstance(model, bytes | bytearray | memoryview):
            content, name, path = bytes(model), "The model", None
        else:
            read_head(path := Path(model).absolute(), ModelError)
            content, name = path.read_bytes(), str(model)
        if (opened := graph_in(parsed := parse(content, name))) is None:
            opened = lift(parsed := replace(parsed, metadata={}))
        opened.meta[SOURCE_FILES], opened.meta[GIVEN_BYTES] = [path], len(content)
        opened.meta[LITERT_FILE] = content, parsed
        return opened

    def to_graph(self, model: ir.Model, data: Source | None) -> FloatGraph:
        """Rules go by the names that the file shows, and by its operators' as types."""
        graph, (_, parsed) = super().to_graph(model, data), model.meta[LITERT_FILE]
        kinds = {operator.name: operator.kind for operator in parsed.operators}
        dropped = [chain for chain in graph.layers if chain[-1].path not in graph.scopes]
        graph.scopes = {name: _named(chain, kinds) for name, chain in graph.scopes.items()}
        graph.layers = [*graph.scopes.values(), *(_named(chain, kinds) for chain in dropped)]
        known = {chain[-1].path for chain in graph.layers}
        # A reshape may leave no node, and nor do the steps of a layer that is whole again.
        graph.layers += [(Scope((x,), (kind,)),) for x, kind in kinds.items() if x not in known]
        return graph

    def run(self, model: ir.Model, data: Source | None) -> Run:
        return LiteRtSession(*model.meta[LITERT_FILE])


def _named(chain: tuple[Scope, ...], kinds: Mapping[str, str]) -> tuple[Scope, ...]:
    """An operator shares its name with its result, which a fused activation's node gives."""
    *blocks, own = chain
    names = (own.path, *(name for name in own.names[1:] if name not in kinds))
    types = (kinds[own.path], *own.types) if own.path in kinds else own.types
    return (*blocks, replace(own, names=names, types=types))
