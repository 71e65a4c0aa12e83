"""Where each weighted operator keeps its weights, and how they line up with its channels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import constant_of, input_of, is_float, operand, operator_of, rank_of

BIAS = 2


@dataclass(frozen=True)
class Weights:
    """A node's constant weights: its input at `index`, with one channel for each step of `axis`."""

    node: ir.Node
    index: int
    axis: int

    @staticmethod
    def of(node: ir.Node) -> Weights | None:
        locate = LAYOUTS.get(operator_of(node))
        weights = locate(node) if locate else None
        if weights is None or not is_float(weights.value) or weights.value.const_value is None:
            return None
        return weights if weights.value.const_value.size else None

    @property
    def value(self) -> ir.Value:
        return operand(self.node, self.index)

    @property
    def array(self) -> Array:
        assert self.value.const_value is not None
        return self.value.const_value.numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.value.const_value is not None
        return tuple(self.value.const_value.shape.numpy())

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def input_channels(self) -> int:
        """How many inputs of one tap each output reads."""
        return self.shape[1 - self.axis]

    @property
    def takes_bias(self) -> bool:
        """Whether the node adds, or can be given, one constant for each channel."""
        if self.node.op_type not in ("Conv", "ConvTranspose", "Gemm"):
            return False
        bias = input_of(self.node, BIAS)
        return bias is None or (bias.const_value is not None and rank_of(bias) == 1)

    @property
    def bias(self) -> Array | None:
        return constant_of(input_of(self.node, BIAS)) if self.takes_bias else None

    def rows(self) -> Array:
        """A row for each channel, in the order that integer kernels read: inputs innermost."""
        return self.array.transpose(self._row_order).reshape(self.shape[self.axis], -1)

    def from_rows(self, rows: Array) -> Array:
        ordered = rows.reshape([self.shape[axis] for axis in self._row_order])
        return np.ascontiguousarray(ordered.transpose(np.argsort(self._row_order)))

    def per_channel(self, vector: Array) -> Array:
        """`vector`, shaped to multiply the weights."""
        return vector.reshape([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])

    @property
    def _row_order(self) -> list[int]:
        return [self.axis, *range(2, len(self.shape)), 1 - self.axis]


def _gemm(node: ir.Node) -> Weights:
    return Weights(node, 1, 0 if node.attributes.get_int("transB", 0) else 1)


def _matmul(node: ir.Node) -> Weights | None:
    return Weights(node, 1, 1) if rank_of(node.inputs[1]) == 2 else None


def _embedding(node: ir.Node) -> Weights | None:
    is_lookup = rank_of(node.inputs[0]) == 2 and node.attributes.get_int("axis", 0) == 0
    weights = Weights(node, 0, 0)
    # Narrow rows would cost as much in scales as they save.
    is_wide = is_lookup and weights.value.const_value is not None and weights.input_channels >= 8
    return weights if is_wide else None


LAYOUTS: dict[str, Callable[[ir.Node], Weights | None]] = {
    "Conv": lambda node: Weights(node, 1, 0),
    "ConvTranspose": lambda node: Weights(node, 1, 1),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Gather": _embedding,
}
