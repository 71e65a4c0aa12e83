"""Per-channel affines: written as one BatchNormalization, or folded into the next convolution."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from eightfold.graph.curves import layout_of
from eightfold.graph.editing import name_of, recast
from eightfold.graph.float_graph import Edit
from eightfold.graph.folding import affine_of
from eightfold.graph.weights import BIAS
from eightfold.rewrites.base import Rewrite, Rewriter


@dataclass(frozen=True, eq=False)
class FoldForward(Rewrite):
    """Folds the BatchNormalization `norm` into the convolution after it.

    W * (a x + b) = (W a) * x + W * b.
    """

    name = "fold_forward"
    norm: str

    def apply(self, rewriter: Rewriter) -> None:
        node, moments = rewriter.nodes[self.norm], rewriter.statistics.moments
        (reader,), affine = node.successors(), affine_of(node)
        assert affine is not None
        conv, (scale, shift) = rewriter.weights(layer := name_of(reader)), affine
        added = (conv.array * conv.per_input(shift)).reshape(conv.shape[0], -1).sum(axis=1)
        rewriter.set_constant(reader, BIAS, added + (0 if conv.bias is None else conv.bias), "bias")
        rewriter.set_constant(reader, conv.index, conv.array * conv.per_input(scale), "weight")
        reader.replace_input_with(0, node.inputs[0])
        rewriter.mark_folded([node], reader)
        rewriter.graph.remove(node, safe=True)
        if layer in moments:
            moments[layer] = moments[layer].mapped(1 / scale, -shift / scale)


def make_affine(
    rewriter: Rewriter, node: ir.Node, x: ir.Value, scale: ArrayLike, shift: ArrayLike
) -> None:
    """Have `node` give `scale * x + shift`, as a BatchNormalization."""
    layout = layout_of(x)
    assert layout is not None
    parts = {"gain": scale, "shift": shift, "mean": 0, "variance": 1}
    constants = [
        rewriter.constant(f"{node.name}/{role}", np.full(layout[1], part, np.float32))
        for role, part in parts.items()
    ]
    recast(node, "BatchNormalization", [x, *constants], epsilon=0.0)
    for value in (x, node.outputs[0]):  # Emitting the file needs these tensors' ranks.
        value.dtype = ir.DataType.FLOAT
        if value.shape is None:
            value.shape = ir.Shape([None, layout[1], *[None] * (layout[0] - 2)])


def add_affine(
    rewriter: Rewriter, host: ir.Node, role: str, x: ir.Value, scale: ArrayLike, shift: float = 0
) -> ir.Value:
    """`scale * x + shift`, from a new node that is a part of `host`."""
    node = rewriter.node("Identity", [x], f"{host.name}/{role}")
    make_affine(rewriter, node, x, scale, shift)
    rewriter.mark(node, Edit("part", host=name_of(host)))
    return node.outputs[0]
