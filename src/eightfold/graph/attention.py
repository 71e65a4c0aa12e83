"""Finds attention in a graph: softmax(Q K^T + masks) V, in the forms that exporters give it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import (
    constant_of,
    is_constant,
    is_float,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.weights import Weights

HIDING_SCORE = -1000.0
"""Additive masks commonly use -10,000 or less, but softmax already gives exactly zero here."""

RESHAPES = ("Flatten", "Reshape")
_ELEMENTWISE = ("Add", "Div", "IsNaN", "Max", "Min", "Mul", "Sub", "Tanh", "Where")
_MOST_NODES_TO_LAYER = 24  # Enough to join the heads, and to smooth, rotate and scale each token.


class AttentionSize(NamedTuple):
    """The sizes of one sample's attention. `steps` counts the passes between its products."""

    heads: int
    queries: int
    keys: int
    key_channels: int
    value_channels: int
    steps: int


@dataclass(frozen=True)
class Attention:
    """The product that makes the `scores`, the one that `mixes` the values, and the steps between.

    Nothing else reads the scores, and each step treats every query's row by itself.
    """

    scores: ir.Node
    steps: tuple[ir.Node, ...]
    softmax: ir.Node
    mixes: ir.Node

    @classmethod
    def all_in(cls, graph: ir.Graph) -> Iterator[Attention]:
        return filter(None, (cls.of(node) for node in graph if _is_product_of_activations(node)))

    @classmethod
    def of(cls, scores: ir.Node) -> Attention | None:
        """The attention that starts with this product, if one does."""
        inside, ends = [scores], set[ir.Node]()
        for node in inside:
            if node.outputs[0].is_graph_output():
                return None
            for reader, index in node.outputs[0].uses():
                if reader.graph is not scores.graph:
                    return None
                if _is_product_of_activations(reader) and index == 0:
                    ends.add(reader)
                elif operator_of(reader) not in (*_ELEMENTWISE, *RESHAPES, "Shape", "Softmax"):
                    return None
                elif reader not in inside:
                    inside.append(reader)
        softmaxes = [node for node in inside if node.op_type == "Softmax"]
        sizes = [node.outputs[0] for node in inside if node.op_type == "Shape"]
        users = [node for size in sizes for node in size.consumers()]
        only_reshape = all(
            x.op_type == "Reshape" and operand(x).producer() in inside for x in users
        )
        if len(softmaxes) != 1 or len(ends) != 1 or not only_reshape:
            return None
        steps = _in_order([node for node in inside[1:] if node.op_type != "Shape"])
        return cls(scores, steps, softmaxes[0], ends.pop())

    @property
    def operands(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The queries, the transposed keys, and the values."""
        return operand(self.scores), operand(self.scores, 1), operand(self.mixes, 1)

    @property
    def operand_keys(self) -> list[str]:
        return [
            operand_key(self.scores, 0),
            operand_key(self.scores, 1),
            operand_key(self.mixes, 1),
        ]

    @property
    def before_softmax(self) -> list[ir.Node]:
        steps = self.steps[: self.steps.index(self.softmax)]
        return [node for node in steps if node.op_type not in RESHAPES]

    @property
    def after_softmax(self) -> list[ir.Node]:
        steps = self.steps[self.steps.index(self.softmax) + 1 :]
        return [node for node in steps if node.op_type not in RESHAPES]

    @property
    def nan_guard(self) -> tuple[ir.Node, ir.Node] | None:
        """The IsNaN and the Where with which PyTorch gives zeros to a query that sees no key."""
        if [node.op_type for node in self.after_softmax] != ["IsNaN", "Where"]:
            return None
        is_by_row = self.softmax.attributes.get_int("axis", -1) == -1
        if not is_by_row or any(node.op_type in RESHAPES for node in self.steps):
            return None
        test, choice = self.after_softmax
        fill = constant_of(choice.inputs[1])
        is_wired = choice.inputs[0] is test.outputs[0] and choice.inputs[2] is test.inputs[0]
        is_zero = fill is not None and fill.size == 1 and not fill.any()
        return (test, choice) if is_wired and is_zero else None

    @property
    def scalings(self) -> list[tuple[ir.Node, float]]:
        """The first steps that only scale the scores by a positive number, each with its factor."""
        found, value = [], self.scores.outputs[0]
        while (node := sole_consumer(value)) and node.op_type in ("Div", "Mul"):
            number = constant_of(node.inputs[node.inputs[0] is value])
            is_reciprocal = node.op_type == "Div" and node.inputs[0] is not value
            if number is None or number.size != 1 or not number.item() > 0 or is_reciprocal:
                break
            found.append((node, float(number.item()) ** (-1 if node.op_type == "Div" else 1)))
            value = node.outputs[0]
        return found

    @property
    def ignores_key_means(self) -> bool:
        """Whether a number that is added to all of a query's scores changes no probability."""
        return all(map(_keeps_differences, self.before_softmax))

    @property
    def width(self) -> int | None:
        """The channels of all the heads together, which the layer after them reads."""
        after = [self.mixes]
        for node in after:
            if (weights := Weights.of(node)) and node.op_type != "Gather":
                return weights.input_channels * weights.groups
            if len(after) < _MOST_NODES_TO_LAYER and node.op_type != "Shape":
                after += [x for x in node.successors() if x not in after]
        return None

    def heads(self, values: Sequence[int]) -> int | None:
        """The number of heads, from the shape of the values, which may join them with the batch."""
        if len(values) not in (3, 4) or not (self.width and all(values)):
            return None
        heads, spare = divmod(self.width, values[-1])
        fits = heads and (values[1] == heads if len(values) == 4 else values[0] % heads == 0)
        return heads if fits and not spare else None


def operand_key(product: ir.Node, index: int) -> str:
    """The name under which statistics hold the moments of one of attention's operands."""
    return f"{product.name}[input {index}]"


def by_token(x: Array, heads: int, is_transposed: bool) -> Array:
    """An operand of attention as (batch, tokens, the channels of all its heads)."""
    x = x.reshape(-1, heads, *x.shape[-2:])
    x = x.transpose((0, 3, 1, 2) if is_transposed else (0, 2, 1, 3))
    return x.reshape(*x.shape[:2], -1)


def _is_product_of_activations(node: ir.Node) -> bool:
    if operator_of(node) != "MatMul":
        return False
    is_other_type = any(x and x.dtype and not is_float(x) for x in node.inputs)
    return not (is_other_type or any(map(is_constant, node.inputs)))


def _in_order(nodes: list[ir.Node]) -> tuple[ir.Node, ...]:
    """The nodes, each after those among them that it reads."""
    ordered: list[ir.Node] = []
    while len(ordered) < len(nodes):
        waiting = [node for node in nodes if node not in ordered]
        ordered.append(next(x for x in waiting if set(waiting).isdisjoint(x.predecessors())))
    return tuple(ordered)


def _keeps_differences(step: ir.Node) -> bool:
    numbers = [x.item() for x in map(constant_of, step.inputs) if x is not None and x.size == 1]
    if step.op_type in ("Max", "Where"):
        return any(number <= HIDING_SCORE for number in numbers)
    if step.op_type in ("Div", "Mul"):
        return bool(numbers) and not (step.op_type == "Div" and is_constant(step.inputs[0]))
    return step.op_type in ("Add", "Sub")
