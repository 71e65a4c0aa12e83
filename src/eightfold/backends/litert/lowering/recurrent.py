"""Lowers LSTM, GRU and RNN: one product for all the inputs, and then a WHILE over the steps.

With quantized inputs, every product is a dynamic-range layer. The state stays float, so its errors
do not build up. A single step needs no loop.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.litert.lowering.builder import (
    FLOAT,
    Builder,
    Unsupported,
    View,
    lowers,
    setting,
)
from eightfold.backends.litert.lowering.elementwise import apply, is_dynamic
from eightfold.backends.litert.lowering.loops import last_states, scanned
from eightfold.backends.litert.lowering.products import emit_matmul
from eightfold.backends.litert.lowering.shapes import expanded, joined, sliced
from eightfold.backends.litert.model import Quantization

_FUNCTIONS = {"Relu": "RELU", "Sigmoid": "LOGISTIC", "Tanh": "TANH"}
_USUAL_FUNCTIONS = {
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "RNN": ["Tanh"],
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer.

    Attributes:
        weights: The recurrent weights of all directions, as (hidden, gates).
        first: Where this direction's gates start among those.
        bias: What is added to the product with the state, before a GRU's reset gate.
        resets_product: Whether that gate comes after the product, and not before it.
    """

    weights: View
    first: int
    bias: Array
    functions: list[str]
    is_dynamic: bool
    resets_product: bool

    def lstm(self, b: Builder, share: View, states: list[View]) -> list[View]:
        gate, cell, result = self.functions
        sums = apply(b, "ADD", share, self._product(b, states[0], 0, 4))
        gates = b.emit(gate, [self._part(b, sums, 0, 3)])
        takes, gives, keeps = (self._part(b, gates, at, at + 1) for at in range(3))
        taken = apply(b, "MUL", takes, b.emit(cell, [self._part(b, sums, 3, 4)]))
        memory = apply(b, "ADD", apply(b, "MUL", keeps, states[1]), taken)
        return [apply(b, "MUL", gives, b.emit(result, [memory])), memory]

    def gru(self, b: Builder, share: View, states: list[View]) -> list[View]:
        (state,), (gate, cell) = states, self.functions
        own = self._product(b, state, 0, 3)
        gates = b.emit(gate, [apply(b, "ADD", *(self._part(b, x, 0, 2) for x in (share, own)))])
        keeps, resets = (self._part(b, gates, at, at + 1) for at in range(2))
        if self.resets_product:
            recalled = apply(b, "MUL", resets, apply(b, "ADD", self._part(b, own, 2, 3), self.bias))
        else:
            recalled = self._product(b, apply(b, "MUL", resets, state), 2, 3)
        new = b.emit(cell, [apply(b, "ADD", self._part(b, share, 2, 3), recalled)])
        return [apply(b, "ADD", new, apply(b, "MUL", keeps, apply(b, "SUB", state, new)))]

    def rnn(self, b: Builder, share: View, states: list[View]) -> list[View]:
        return [
            b.emit(self.functions[0], [apply(b, "ADD", share, self._product(b, states[0], 0, 1))])
        ]

    def _product(self, b: Builder, state: View, start: int, end: int) -> View:
        """The state's share of some gates. All are computed, so the weights stay one tensor."""
        # Subgraphs share no tensors, so each product gets its own. The file stores the data once.
        weights = replace(self.weights, tensor=replace(self.weights.tensor))
        whole = emit_matmul(b, state, weights, self.is_dynamic)
        return self._part(b, whole, self.first + start, self.first + end)

    def _part(self, b: Builder, x: View, start: int, end: int) -> View:
        hidden = len(self.bias)
        return sliced(b, x, {1: (start * hidden, end * hidden, 1)})


@lowers("GRU LSTM RNN")
def _recurrent(
    b: Builder, node: ir.Node, x: View, w: View, r: View, *rest: View | None
) -> list[View]:
    biases, lengths, *initial, peepholes = (*rest, *[None] * 5)[:5]
    directions, rows, hidden = r.array.shape
    gates, is_batch_first = rows // hidden, setting(node, "layout", 0)
    if is_batch_first:
        x, initial = (
            x.transposed((1, 0, 2)),
            [each and each.transposed((1, 0, 2)) for each in initial],
        )
    steps, batch, _ = x.sizes
    functions = list(setting(node, "activations", _USUAL_FUNCTIONS[node.op_type] * directions))
    obstacles = {
        "it has a length for each sequence, as a Keras mask or a packed sequence gives": (
            lengths and not (lengths.is_constant and (lengths.array == steps).all())
        ),
        "it has peepholes": peepholes,
        "it clips or couples its gates": setting(node, "clip") or setting(node, "input_forget"),
        f"its activations are not among {', '.join(_FUNCTIONS)}": set(functions) - set(_FUNCTIONS),
    }
    if why := next((why for why, applies in obstacles.items() if applies), None):
        raise Unsupported(why)
    bias = biases.array if biases else np.zeros((directions, 2 * rows), FLOAT)
    outer, recalled = bias[:, :rows] + bias[:, rows:], np.zeros((directions, hidden), FLOAT)
    resets_product = bool(setting(node, "linear_before_reset", 0))
    if resets_product:
        outer[:, -hidden:], recalled = bias[:, rows - hidden : rows], bias[:, -hidden:]
    dynamic = is_dynamic(node.inputs[0])
    share = emit_matmul(b, b.arranged(x), _matrix(b, w), dynamic, b.constant(outer.ravel()))

    sequences, lasts, count = [], [], len(_USUAL_FUNCTIONS[node.op_type])
    for at in range(directions):
        own = [_FUNCTIONS[name] for name in functions[at * count : (at + 1) * count]]
        cell = _Cell(_matrix(b, r), at * gates, recalled[at], own, dynamic, resets_product)
        step = {"LSTM": cell.lstm, "GRU": cell.gru, "RNN": cell.rnn}[node.op_type]
        states = [
            b.reshaped(sliced(b, each, {0: (at, at + 1, 1)}), [batch, hidden])
            if each
            else expanded(b, b.constant(np.float32(0)), [batch, hidden])
            for each in initial[: 1 + (node.op_type == "LSTM")]
        ]
        part = sliced(b, share, {2: (at * rows, (at + 1) * rows, 1)})
        is_reversed = at == 1 or setting(node, "direction") == "reverse"
        if steps == 1:
            states = step(b, b.reshaped(part, [batch, rows]), states)
            sequence = states[0]
        elif node.outputs[0].uses() or node.outputs[0].is_graph_output():
            sequence, *states = scanned(b, step, b.arranged(part), states, is_reversed)
        else:
            states = last_states(b, step, b.arranged(part), states, is_reversed)
            sequence = expanded(b, states[0], [steps, batch, hidden])  # Unread, so it is pruned.
        sequences.append(b.reshaped(sequence, [steps, 1, batch, hidden]))
        lasts.append([b.reshaped(each, [1, batch, hidden]) for each in states])
    results = [joined(b, sequences, 1), *(joined(b, each, 0) for each in zip(*lasts, strict=True))]
    if is_batch_first:
        return [
            results[0].transposed((2, 0, 1, 3)),
            *(x.transposed((1, 0, 2)) for x in results[1:]),
        ]
    return results


def _matrix(b: Builder, weights: View) -> View:
    """Weights of (directions, gates, inputs), as a product's (inputs, all the gates)."""
    stored = b.arranged(weights).tensor
    data, codes = stored.data, stored.quantization
    if data is None:
        raise Unsupported("its weights are computed")
    if codes and codes.scale.size > 1:
        codes = Quantization.of(np.tile(codes.scale, len(data)))
    matrix = b.constant(data.reshape(-1, data.shape[-1]), codes)
    matrix.tensor.name = stored.name
    return matrix.transposed((1, 0))
