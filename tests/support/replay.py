"""The float model that the debugger pairs with a file."""

import onnx_ir as ir

from eightfold.evaluate import pairing
from eightfold.frontends import open_float
from eightfold.graph.storage import to_proto


def replayed(model, result):
    """The float model that the debugger would pair with the result's file."""
    return to_proto(pairing.replayed(open_float(model), ir.from_proto(result.model)).model)
