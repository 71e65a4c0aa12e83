"""Brings the fill of a Softmax's masks down to a size that a quantized tensor can hold."""

from dataclasses import dataclass

import numpy as np

from eightfold.graph.attention import HIDING_SCORE
from eightfold.graph.editing import constant_of, operand
from eightfold.rewrites.base import Rewrite, Rewriter


@dataclass(frozen=True, eq=False)
class LimitMasks(Rewrite):
    """Limits the constants of `nodes` to the size of `HIDING_SCORE`, which hides just as well."""

    name = "limit_masks"
    nodes: list[str]

    def apply(self, rewriter: Rewriter) -> None:
        for node in map(rewriter.nodes.__getitem__, self.nodes):
            for index, constant in enumerate(map(constant_of, node.inputs)):
                if constant is not None and constant.dtype == np.float32:
                    limited = np.asarray(constant.clip(HIDING_SCORE, -HIDING_SCORE))
                    rewriter.set_constant(node, index, limited, "fill")


@dataclass(frozen=True, eq=False)
class DropNanGuard(Rewrite):
    """Removes the Where that zeroes a Softmax's NaN rows, as limited masks give none."""

    name = "drop_nan_guard"
    choice: str

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.choice]
        node.outputs[0].replace_all_uses_with(operand(node, 2))
