"""Spells out the operators that an all-integer runtime lacks, in steps that it has kernels for.

Every step gets a calibrated range, and 16 bits where the target has them. The last step keeps the
operator's name and its result.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import constant_of, input_of, name_of, operand, rank_of, recast
from eightfold.graph.float_graph import Edit
from eightfold.rewrites.base import Rewrite, Rewriter

_AXES_AS_INPUT = 18  # The opset from which ReduceMean takes its axes as an input.
# GELU's tanh approximation is x * sigmoid(x * (a + b * x**2)).
_GELU = 2 * (2 / np.pi) ** 0.5 * np.array([1, 0.044715], np.float32)


class Steps:
    """Adds the steps of one `host` node. An operand that is no tensor becomes a constant."""

    def __init__(self, rewriter: Rewriter, host: ir.Node) -> None:
        self.rewriter, self.host, self._edit = rewriter, host, Edit("step", host=name_of(host))

    def __call__(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        name = f"{self.host.name}/{op_type.lower()}"
        inputs = [*map(self.tensor, operands)]
        return self.rewriter.add_float(self._edit, op_type, inputs, name, **attributes)

    def tensor(self, operand: Any) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, list):
            return self.rewriter.sizes(*operand)
        return self.rewriter.constant(f"{self.host.name}/constant", np.asarray(operand, np.float32))

    def mean(self, x: ir.Value, axes: list[int]) -> ir.Value:
        if self.rewriter.graph.opset_imports[""] < _AXES_AS_INPUT:
            return self("ReduceMean", x, axes=axes)
        return self("ReduceMean", x, axes)

    def last(self, op_type: str, *operands: Any) -> None:
        recast(self.host, op_type, [*map(self.tensor, operands)])
        self.rewriter.mark(self.host, self._edit)


@dataclass(frozen=True, eq=False)
class SpellNormalization(Rewrite):
    """Writes a LayerNormalization or an RMSNormalization with means, products and a root."""

    name = "spell_normalization"
    node: str

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.node]
        step, x, axis = Steps(rewriter, node), operand(node), node.attributes.get_int("axis", -1)
        axes = list(range(axis if axis < 0 else axis - (rank_of(x) or 0), 0))
        if node.op_type == "LayerNormalization":
            x = step("Sub", x, step.mean(x, axes))
        variance = step.mean(step("Mul", x, x), axes)
        variance = step("Add", variance, node.attributes.get_float("epsilon", 1e-5))
        unit = step("Mul", x, step("Pow", variance, -0.5))
        scale, bias = operand(node, 1), input_of(node, 2)
        shift = constant_of(bias)
        if bias is None or (shift is not None and not shift.any()):
            step.last("Mul", unit, scale)
        else:
            step.last("Add", step("Mul", unit, scale), bias)


@dataclass(frozen=True, eq=False)
class PadByConvolution(Rewrite):
    """Writes a Pad that adds channels of zeros as a 1x1 convolution, which can be equalized."""

    name = "pad_by_convolution"
    node: str
    channels: int
    before: int
    after: int

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.node]
        picks = np.eye(self.before + self.channels + self.after, self.channels, -self.before, "f")
        weights = rewriter.constant(f"{self.node}/weight", picks[:, :, None, None])
        recast(node, "Conv", [operand(node), weights])


@dataclass(frozen=True, eq=False)
class SpellGelu(Rewrite):
    """Writes the GELU that `nodes` compute with a sigmoid, which is within 0.0005 of it."""

    name = "spell_gelu"
    nodes: list[str]

    def apply(self, rewriter: Rewriter) -> None:
        *others, host = (rewriter.nodes[name] for name in self.nodes)
        first, step = (*others, host)[0], Steps(rewriter, host)
        x = next(value for value in first.inputs if value and value.const_value is None)
        slope = step("Add", step("Mul", step("Mul", x, x), _GELU[1]), _GELU[0])
        step.last("Mul", x, step("Sigmoid", step("Mul", x, slope)))
        rewriter.mark_folded(others, host)
        rewriter.graph.remove(others, safe=True)
