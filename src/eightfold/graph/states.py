"""Finds a streaming model's states: the outputs that feed an input on the next call."""

from collections.abc import Iterator
from itertools import pairwise

import onnx_ir as ir

from eightfold.graph.editing import is_float, name_of, operand, operator_of
from eightfold.graph.naming import words_of
from eightfold.graph.weights import RECURRENT

# The words that the exporters of Hugging Face, PyTorch, Keras, Silero, NeMo and k2 use.
_STATE_WORDS = {"c", "cache", "cached", "cell", "h", "hidden", "kv", "mem", "memory", "state"}
_TIME_WORDS = {
    *("final", "i", "in", "init", "initial", "input", "last", "n", "new", "next", "o", "old"),
    *("out", "output", "past", "present", "prev", "previous", "updated"),
}
_MOVERS = (
    "Concat",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_GATES = ("HardSigmoid", "Sigmoid")
_BEFORE_GATE = (*_GATES, "Add", "Slice", "Split")
_FIRST_STATE = 5  # The input of a recurrent layer that takes its initial state.


def state_outputs(model: ir.Model) -> list[str]:
    """The outputs that feed an input on the next call. Never all of the model's outputs."""
    outputs = model.graph.outputs
    states = [name_of(x) for x in outputs if _input_fed_by(x, model.graph) or _is_kv_cache(x)]
    return states[1:] if len(states) == len(outputs) else states


def state_links(model: ir.Model) -> dict[str, int]:
    """For each input that is a state, the position of the output that feeds it.

    A KV cache is none: it keeps the entries that it was given, so no error builds up in them.
    """
    outputs = [(at, x) for at, x in enumerate(model.graph.outputs) if not _is_kv_cache(x)]
    return {name_of(fed): at for at, x in outputs if (fed := _input_fed_by(x, model.graph))}


def is_cell_update(node: ir.Node) -> bool:
    """Whether the node makes the next state of a written-out LSTM or GRU."""
    return node.op_type == "Add" and any(_previous_states(node.outputs[0]))


def cell_tensors(graph: ir.Graph) -> set[str]:
    """The tensors that hold the cells of written-out LSTMs, alone or joined with other states."""
    found: list[ir.Value] = []
    for tanh in filter(_squashes_cell, graph):
        cell = operand(tanh)
        earlier = [x for x in _previous_states(cell) if operator_of(x.producer()) not in _GATES]
        kept = [
            y
            for x in earlier
            for node in x.consumers()
            if node.op_type == "Mul"
            for y in node.outputs
        ]
        moved = [cell]
        for each in moved:
            moved += [
                y for node in each.consumers() if node.op_type in _MOVERS for y in node.outputs
            ]
        found += [*moved, *kept, *(y for x in earlier for y in _moved_into(x))]
    # What is cut from a joined state has the whole one's scale.
    for each in found:
        cuts = (x for x in each.consumers() if x.op_type in _MOVERS)
        found += [y for node in cuts for y in node.outputs if y not in found]
    return {*map(name_of, found)}


def _input_fed_by(output: ir.Value, graph: ir.Graph) -> ir.Value | None:
    """The input that is named as the output is, or else the one that its cell starts from."""
    stem = _stem(output)
    named = [x for x in graph.inputs if _STATE_WORDS.intersection(stem) and _stem(x) == stem]
    earlier = (x for value in _moved_into(output) for x in _previous_states(value))
    by_cell = [x for value in earlier for x in _moved_into(value)]
    # If the data has the state's shape too, it is the earlier input.
    fitting = (x for x in reversed(graph.inputs) if x in by_cell and _sizes(x) == _sizes(output))
    return next((x for x in (*named, *fitting) if _can_feed(output, x)), None)


def _moved_into(value: ir.Value) -> list[ir.Value]:
    """The tensor, and those whose values were only moved or joined to make it."""
    found = [value]
    for each in found:
        if (node := each.producer()) and node.op_type in _MOVERS:
            found += [x for x in node.inputs if x and is_float(x) and x not in found]
    return found


def _previous_states(value: ir.Value) -> Iterator[ir.Value]:
    """If a recurrent cell makes the tensor, the tensors that may hold its value a step earlier.

    Written out, both an LSTM's cell and a GRU's state are `gate * earlier + gate * tanh(...)`.
    """
    node, index = value.producer(), value.index()
    if node and index and node.op_type in RECURRENT:
        yield from filter(None, node.inputs[_FIRST_STATE + index - 1 :][:1])
    elif node and node.op_type == "Add":
        terms = [x for x in node.predecessors() if x.op_type == "Mul"]
        fresh = [x for x in terms if any(y.op_type == "Tanh" for y in x.predecessors())]
        if len(terms) == 2 and len(fresh) == 1:
            yield from (x for term in terms if term not in fresh for x in term.inputs if x)
    elif node and node.op_type == "Mul" and any(map(_squashes_cell, node.predecessors())):
        # An LSTM's hidden state is `gate * tanh(cell)`, and the gate's products read the last one.
        before = [x for x in node.predecessors() if not _squashes_cell(x)]
        for each in before:
            before += each.predecessors() if each.op_type in _BEFORE_GATE else ()
        yield from (x.inputs[0] for x in before if x.op_type in ("Gemm", "MatMul") and x.inputs[0])


def _squashes_cell(node: ir.Node) -> bool:
    cell = node.inputs[0] if node.op_type == "Tanh" else None
    return bool(
        cell and (x := cell.producer()) and x.op_type == "Add" and any(_previous_states(cell))
    )


def _sizes(value: ir.Value) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def _stem(value: ir.Value) -> list[str]:
    return [word for word in words_of(name_of(value)) if word not in _TIME_WORDS]


def _is_kv_cache(output: ir.Value) -> bool:
    """Whether an output is a KV cache, even if only another file takes it as an input."""
    words = words_of(name_of(output))
    is_named = "present" in words[:2] or "past" in words[:2] or ("key", "value") in pairwise(words)
    is_named = is_named or ("cache" in words and words[-1] in ("key", "value"))
    return is_named and (output.shape is None or len(output.shape) > 2)


def _can_feed(output: ir.Value, value: ir.Value) -> bool:
    """Whether an output's shape fits an input's, allowing a cache to grow along one axis."""
    if output.shape is None or value.shape is None:
        return True
    sizes = zip(output.shape, value.shape, strict=False)
    unlike = sum(a != b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
    return len(output.shape) == len(value.shape) and unlike <= 1
