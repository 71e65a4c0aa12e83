"""Rewrites that remove a transformer's redundant work: unused tokens, and no-op Reshapes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import is_constant, operand
from eightfold.graph.float_graph import Edit
from eightfold.rewrites.base import Rewrite, Rewriter

TOKEN_AXIS = 1
END = np.iinfo(np.int64).max


@dataclass(frozen=True, eq=False)
class SelectToken(Rewrite):
    """Has `nodes` compute only the first `token` (0) or the last (-1)."""

    name = "select_token"
    nodes: list[str]
    token: int

    def apply(self, rewriter: Rewriter) -> None:
        region = [rewriter.nodes[name] for name in self.nodes]
        ends = {"start": self.token, "end": self.token + 1 or END, "axis": TOKEN_AXIS}
        bounds = [rewriter.constant(f"token/{x}", np.array([ends[x]], np.int64)) for x in ends]
        sliced: dict[ir.Value, ir.Value] = {}
        for node in region:
            for index, value in enumerate(node.inputs):
                if value is None or is_constant(value) or value.producer() in region:
                    continue
                if value not in sliced:
                    sliced[value] = rewriter.add("Slice", [value, *bounds], f"{value.name}/token")
                    sliced[value].type = value.type
                    rewriter.mark(sliced[value], Edit("helper", "picks the one token that is read"))
                node.replace_input_with(index, sliced[value])
            node.outputs[0].shape = None


@dataclass(frozen=True, eq=False)
class UnflattenSoftmax(Rewrite):
    """Removes the Flatten before a Softmax over the last axis, and the Reshape after it."""

    name = "unflatten_softmax"
    softmax: str

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.softmax]
        (flatten,), (reshape,) = node.predecessors(), node.successors()
        assert (flatten.op_type, reshape.op_type) == ("Flatten", "Reshape")
        rewriter.mark_folded([flatten, reshape], node)
        node.replace_input_with(0, operand(flatten))
        node.outputs[0].shape = None
        rewriter.absorb(node, reshape)
