"""Runs a step along a sequence, in LiteRT's WHILE."""

from collections.abc import Callable

import numpy as np

from eightfold.backends.litert.lowering.builder import Builder, Free, Size, View, product
from eightfold.backends.litert.lowering.elementwise import apply
from eightfold.backends.litert.lowering.kernels import choose_kernels
from eightfold.backends.litert.lowering.shapes import expanded, joined
from eightfold.backends.litert.lowering.sizes import combined
from eightfold.backends.litert.model import Envelope, Model, Operator

Step = Callable[[Builder, View, list[View]], list[View]]
"""Gives the next states, from one row of the sequence and the states before."""
_Body = Callable[[Builder, View, list[View], list[View]], list[View]]
"""Gives a loop's next variables, from its counter, its variables and its invariants."""

# A WHILE copies all its variables in each turn, the results so far among them. A long sequence is
# therefore run in chunks, so that a step copies only the results of its own chunk.
_CHUNK = 64


def last_states(
    b: Builder, step: Step, sequence: View, states: list[View], is_reversed: bool
) -> list[View]:
    def body(b: Builder, now: View, states: list[View], invariants: list[View]) -> list[View]:
        return step(b, _row(b, invariants[0], now), states)

    return _while(b, body, b.vector(sequence.sizes[:1]), is_reversed, states, [sequence])


def scanned(
    b: Builder, step: Step, sequence: View, states: list[View], is_reversed: bool
) -> list[View]:
    """The first state after each step, as one tensor, and then the last states."""
    steps = sequence.sizes[0]
    total = b.vector([steps])
    if isinstance(steps, int) and steps <= _CHUNK:
        return _scanned_whole(b, step, sequence, total, states, is_reversed)

    def body(b: Builder, now: View, variables: list[View], invariants: list[View]) -> list[View]:
        (results, *states), (sequence, total) = variables, invariants
        start = apply(b, "MUL", now, _CHUNK)
        rows = apply(b, "ADD", start, b.vector(range(_CHUNK)))
        rows = apply(b, "MINIMUM", rows, apply(b, "SUB", total, 1))  # The last chunk is padded.
        chunk = b.emit("GATHER", [sequence, rows], [_CHUNK, *sequence.sizes[1:]], axis=0)
        count = apply(b, "MINIMUM", apply(b, "SUB", total, start), _CHUNK)
        own, *states = _scanned_whole(b, step, chunk, count, states, is_reversed)
        return [_with_row(b, results, now, own), *states]

    chunks, sizes = (
        combined(b, "DIV", combined(b, "ADD", steps, _CHUNK - 1), _CHUNK),
        states[0].sizes,
    )
    variables = [_zeros(b, chunks, _CHUNK, *sizes), *states]
    results, *states = _while(
        b, body, b.vector([chunks]), is_reversed, variables, [sequence, total]
    )
    padded = b.reshaped(results, [product([chunks, _CHUNK]), *sizes])
    bounds = b.vector([0] * padded.rank), b.vector([steps, *sizes])
    return [b.emit("SLICE", [padded, *bounds], [steps, *sizes]), *states]


def _scanned_whole(
    b: Builder, step: Step, sequence: View, count: View, states: list[View], is_reversed: bool
) -> list[View]:
    """As `scanned`, in one loop over the first `count` rows."""

    def body(b: Builder, now: View, variables: list[View], invariants: list[View]) -> list[View]:
        results, *states = variables
        states = step(b, _row(b, invariants[0], now), states)
        return [_with_row(b, results, now, states[0]), *states]

    results = _zeros(b, sequence.sizes[0], *states[0].sizes)
    return _while(b, body, count, is_reversed, [results, *states], [sequence])


def _zeros(b: Builder, *sizes: Size) -> View:
    return expanded(b, b.constant(np.float32(0)), sizes)


def _row(b: Builder, x: View, at: View) -> View:
    return b.emit("GATHER", [x, b.reshaped(at, [])], x.sizes[1:], axis=0)


def _with_row(b: Builder, x: View, at: View, row: View) -> View:
    place = joined(b, [at, b.vector([0] * row.rank)], 0)
    return b.emit("DYNAMIC_UPDATE_SLICE", [x, b.reshaped(row, [1, *row.sizes]), place])


def _while(
    b: Builder,
    body: _Body,
    count: View,
    is_reversed: bool,
    variables: list[View],
    invariants: list[View],
) -> list[View]:
    """Run `body` for each number below `count`. Returns the variables after the last turn."""
    first, end = b.vector([0]), count
    if is_reversed:
        first, end = apply(b, "SUB", count, 1), b.vector([-1])
    operands = [first, *map(b.arranged, variables), end, *invariants]
    changing = 1 + len(variables)

    test, inputs = _subgraph_inputs(b, operands)
    condition = _subgraph(test, inputs, [apply(test, "NOT_EQUAL", inputs[0], inputs[changing])])

    inner, inputs = _subgraph_inputs(b, operands)
    now = inputs[0]
    after = body(inner, now, inputs[1:changing], inputs[changing + 1 :])
    turn = _subgraph(inner, inputs, [apply(inner, "ADD", now, -1 if is_reversed else 1), *after])
    # What does not change is passed on as it is, which takes no copy.
    turn.outputs |= {f"fixed {at}": each.tensor for at, each in enumerate(inputs[changing:])}

    ends = [b.view(each.sizes, each.dtype) for each in operands]
    before, last = ([each.tensor for each in views] for views in (operands, ends))
    b.operators.append(Operator("WHILE", [*before], last, {}, b.layer, (condition, turn)))
    return ends[1:changing]


def _subgraph_inputs(b: Builder, views: list[View]) -> tuple[Builder, list[View]]:
    """A builder for a subgraph, and inputs that are shaped as `views`."""
    inner = Builder()
    inner.layer = b.layer
    free = (x for view in views for x in view.sizes if isinstance(x, Free))
    own: dict[Size, Size] = {x: inner.fresh() for x in free}
    shapes = [[own.get(x, x) for x in view.sizes] for view in views]
    return inner, [inner.view(x, view.dtype) for x, view in zip(shapes, views, strict=True)]


def _subgraph(b: Builder, inputs: list[View], outputs: list[View]) -> Model:
    ends = ({str(at): x.tensor for at, x in enumerate(views)} for views in (inputs, outputs))
    model = Model(next(ends), next(ends), b.operators, envelope=Envelope(graph_name=b.layer))
    return choose_kernels(model, micro=False, pinned=())
