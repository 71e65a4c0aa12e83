"""The front end for .tflite files, and for their bytes."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.backends.litert.lifting import LITERT_FILE, lift
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.schema import IDENTIFIER
from eightfold.data import Source
from eightfold.errors import ModelError
from eightfold.files import read_head
from eightfold.frontends.onnx import OnnxFrontend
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
        lifted = lift(parsed := parse(content, name))
        lifted.meta[SOURCE_FILES], lifted.meta[GIVEN_BYTES] = [path], len(content)
        lifted.meta[LITERT_FILE] = content, parsed
        return lifted

    def run(self, model: ir.Model, data: Source | None) -> Run:
        return LiteRtSession(*model.meta[LITERT_FILE])
