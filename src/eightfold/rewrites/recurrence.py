"""Unrolls a recurrent layer into matrix products and gates, for a runtime that has no loops."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import constant_of, input_of, name_of, operand, recast
from eightfold.rewrites.base import Rewrite, Rewriter
from eightfold.rewrites.steps import Steps

_USUAL_ACTIVATIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}
_COPIES = ("Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Tile", "Unsqueeze")
_LENGTHS, _STATES, _PEEPHOLES = 4, 5, 7  # The positions of these among the layer's inputs.

State = list[ir.Value | None]
"""The hidden state, and an LSTM's cell. `None` stands for zeros."""


def can_unroll(node: ir.Node) -> bool:
    """Whether the layer has constant weights, and none of the settings that few models use."""
    weights = (x for x in node.inputs[1:_LENGTHS] if x)
    settings = ("clip", "input_forget")
    is_plain = not any(each.value for name, each in node.attributes.items() if name in settings)
    activations = node.attributes.get_strings("activations", [])
    return (
        is_plain
        and all(x.const_value is not None for x in weights)
        and not (input_of(node, _LENGTHS) or input_of(node, _PEEPHOLES))
        and {*activations} <= {"Relu", "Sigmoid", "Tanh"}
    )


@dataclass(frozen=True, eq=False)
class UnrollRecurrence(Rewrite):
    """Writes out each of the `steps` of an LSTM, a GRU or an RNN. They share its weights."""

    name = "unroll_recurrence"
    node: str
    steps: int

    def apply(self, rewriter: Rewriter) -> None:
        node = rewriter.nodes[self.node]
        step, x = Steps(rewriter, node), operand(node)
        is_batch_first = node.attributes.get_int("layout", 0)
        time, direction = int(is_batch_first), node.attributes.get_string("direction", "forward")
        are_reversed = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
        sequences, finals = [], []
        for at, is_reversed in enumerate(are_reversed):
            cell = _Cell(step, at)
            state = [_row(step, input_of(node, _STATES + i), at, time) for i in range(2)]
            projected, hidden = cell.projected(x), {}
            for moment in sorted(range(self.steps), reverse=is_reversed):
                state = cell(_row(step, projected, moment, time), state)
                hidden[moment] = state[0]
            finals.append(state)
            sequences.append([hidden[moment] for moment in range(self.steps)])
        results: list[ir.Value] = []
        for index, output in enumerate(node.outputs):
            if not (output.uses() or output.is_graph_output()):
                continue
            if index:
                result = _stacked(step, [state[index - 1] for state in finals], time)
            else:
                result = _stacked(step, [_stacked(step, x, time) for x in sequences], time + 1)
            result.shape = output.shape
            rewriter.reroute(output, result, list(output.uses()))
            results.append(result)
        # The layer's name stays on a node that nothing reads, until the rewriter drops it.
        recast(node, "Identity", results[:1])


def _row(step: Steps, x: ir.Value | None, index: int, axis: int) -> ir.Value | None:
    """One entry along an axis, as a matrix. `None` if `x` is absent, or all zeros."""
    if x is None or _is_zeros(x):
        return None
    row = step("Gather", x, step.rewriter.sizes(index, is_scalar=True), axis=axis)
    row.shape = ir.Shape([None, None])
    return row


def _is_zeros(x: ir.Value) -> bool:
    """Exporters write a default state as zeros that are spread to the batch's size at run time."""
    constant, node = constant_of(x), x.producer()
    if constant is not None or node is None:
        return constant is not None and not constant.any()
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return fill is None or not fill.numpy().any()
    return node.op_type in _COPIES and _is_zeros(operand(node))


def _stacked(step: Steps, parts: list[ir.Value | None], axis: int) -> ir.Value:
    rows = [step("Unsqueeze", part, [axis]) for part in parts]
    return step("Concat", *rows, axis=axis) if len(rows) > 1 else rows[0]


class _Cell:
    """One direction of the host layer. ONNX orders an LSTM's gates iofc, and a GRU's zrh."""

    def __init__(self, step: Steps, direction: int) -> None:
        node, self._step = step.host, step
        self._kind, self._constants = node.op_type, dict[str, ir.Value]()
        weights, recurrent, bias = (constant_of(input_of(node, i)) for i in (1, 2, 3))
        assert weights is not None and recurrent is not None
        self._weights: Array = weights[direction]
        self._loop: Array = recurrent[direction]
        rows, self._size = self._loop.shape
        self._biases = np.zeros((2, rows), "f") if bias is None else bias[direction].reshape(2, -1)
        usual = _USUAL_ACTIVATIONS[self._kind]
        given = node.attributes.get_strings("activations", usual * 2)
        self._functions = given[direction * len(usual) :]
        self._resets_late = bool(node.attributes.get_int("linear_before_reset"))

    def projected(self, x: ir.Value) -> ir.Value:
        """The inputs' share of every step's gates, with all the biases that can go there."""
        bias = self._biases.sum(axis=0)
        if self._resets_late:
            bias[2 * self._size :] = self._biases[0, 2 * self._size :]
        step = self._step
        return step("Add", step("MatMul", x, self._weights.T.copy()), bias)

    def __call__(self, gates: ir.Value | None, state: State) -> State:
        assert gates is not None
        step, (hidden, cell), functions = self._step, state, self._functions
        if self._kind == "GRU":
            return [self._gated_unit(gates, hidden), None]
        gates = step("Add", gates, self._product(hidden, 0, None)) if hidden else gates
        if self._kind == "RNN":
            return [step(functions[0], gates), None]
        opened = step(functions[0], self._part(gates, 0, 3))
        fresh = step("Mul", self._part(opened, 0, 1), step(functions[1], self._part(gates, 3, 4)))
        cell = step("Add", step("Mul", self._part(opened, 2, 3), cell), fresh) if cell else fresh
        return [step("Mul", self._part(opened, 1, 2), step(functions[2], cell)), cell]

    def _gated_unit(self, gates: ir.Value, hidden: ir.Value | None) -> ir.Value:
        step, (gate, curve, *_) = self._step, self._functions
        first, fresh = self._part(gates, 0, 2), self._part(gates, 2, 3)
        opened = step(gate, step("Add", first, self._product(hidden, 0, 2)) if hidden else first)
        update, reset = self._part(opened, 0, 1), self._part(opened, 1, 2)
        if self._resets_late:
            bias = self._biases[1, 2 * self._size :]
            late = step("Add", self._product(hidden, 2, 3), bias) if hidden else bias
            fresh = step("Add", fresh, step("Mul", reset, late))
        elif hidden:
            fresh = step("Add", fresh, self._product(step("Mul", reset, hidden), 2, 3))
        fresh = step(curve, fresh)
        if hidden is None:
            return step("Sub", fresh, step("Mul", update, fresh))
        return step("Add", fresh, step("Mul", update, step("Sub", hidden, fresh)))

    def _part(self, gates: ir.Value, first: int, last: int) -> ir.Value:
        return self._step("Slice", gates, [first * self._size], [last * self._size], [1])

    def _product(self, hidden: ir.Value, first: int, last: int | None) -> ir.Value:
        """The state times the recurrent weights of some gates, which all the steps share."""
        name = f"{name_of(self._step.host)}/recurrent{first}"
        if name not in self._constants:
            rows = self._loop[first * self._size : last and last * self._size]
            self._constants[name] = self._step.rewriter.constant(name, rows.T.copy())
        return self._step("MatMul", hidden, self._constants[name])
