"""Adds size guards: nodes that fail at input sizes for which the trace took the wrong branch.

Each condition of the trace is tried beside Keras at sizes that break it. One that turns out not to
matter, as when padding by zero is skipped, leaves nothing in the file.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from eightfold.errors import ModelError
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.conditions import Condition
from eightfold.frontends.keras.reference import Feeds
from eightfold.frontends.keras.signature import Shapes
from eightfold.frontends.keras.tracer import export_advice
from eightfold.graph.agreement import agree
from eightfold.graph.editing import Editor, Names, name_of, rank_of
from eightfold.graph.session import Run, Session

GUARD = "was exported only for sizes at which"
"""Text in the name of a guard's node, which runtimes quote in their error."""

_PROBE_SIZES = frozenset(2**power + extra for power in range(9) for extra in (0, 1))
# Larger inputs would take too long to try. A branch beyond them keeps its guard.
_MAX_LENGTH, _MAX_ELEMENTS = 8200, 4_000_000
_MAX_LIMITS_TRIED = 4


def guard_sizes(lowered: Lowered, reference: Run) -> None:
    """Turn the outputs that count broken conditions into guards, or drop them."""
    if not lowered.conditions:
        return
    graph = lowered.graph.graph
    counts = [graph.outputs.pop() for _ in lowered.conditions][::-1]
    if not lowered.tracer.opaque:
        probe = _SizeProbe(lowered, counts, reference)
        needed = {
            count: condition
            for at, (count, condition) in enumerate(zip(counts, lowered.conditions, strict=True))
            if probe.needs_guard(at, condition)
        }
        if needed:
            _add_guards(lowered, needed)
    Editor(graph).finish()
    lowered.conditions = []


class _SizeProbe:
    def __init__(self, lowered: Lowered, counts: Sequence[ir.Value], reference: Run) -> None:
        self._signature, self._reference = lowered.signature, reference
        self._session = Session(lowered.graph.model)
        self._first = {name: x.stored_shapes[0] for name, x in lowered.tracer.inputs.items()}
        limits = {limit for condition in lowered.conditions for limit in condition.limits}
        sizes = _PROBE_SIZES | {size for n in limits for size in (n - 1 or 1, n, n + 1, 2 * n + 1)}
        counter = _session_for_values(lowered.graph.model, counts)
        self._broken: list[tuple[Shapes, list[bool]]] = []
        for shapes in sorted(self._candidate_input_shapes(sorted(sizes)), key=_count_elements):
            with suppress(ModelError):  # A size at which the file fails needs no guard.
                found = counter(self._signature.random_feeds(shapes))
                self._broken.append((shapes, [bool(count.any()) for count in found]))
        self._verdicts: dict[str, str] = {}

    def needs_guard(self, at: int, condition: Condition) -> bool:
        """Whether the condition needs a guard. Raises if the file would suit one size only."""
        breaking = [shapes for shapes, broken in self._broken if broken[at]]
        tried = [breaking[at] for at in (0, len(breaking) // 2, -1) if breaking]
        if condition.kind == "number":  # Code may compare the number with a limit, untraced.
            at_limits = (x for x in breaking if condition.limits & self._changed_sizes(x))
            tried += list(at_limits)[-_MAX_LIMITS_TRIED:]
        verdicts = set(map(self._comparison_at_shapes, tried))
        if condition.kind == "fixed axis":
            return "differs" in verdicts
        if condition.kind == "branch":
            return verdicts - {"Keras fails"} != {"agrees"}
        is_untried = max(condition.limits, default=0) >= _MAX_LENGTH
        matters = is_untried or bool(verdicts & {"differs", "file fails"})
        if len(set(condition.left.samples)) == 1:
            return matters or "agrees" not in verdicts
        if matters:
            reason = f"it loops over a dynamic size, or reads it as a number, in `{condition.code}`"
            raise ModelError(export_advice(condition.call, reason))
        return False

    def _changed_sizes(self, shapes: Shapes) -> set[int]:
        return {n for name, shape in shapes.items() for n in shape if n not in self._first[name]}

    def _candidate_input_shapes(self, sizes: Sequence[int]) -> Iterator[Shapes]:
        """The traced shapes with another batch size, other lengths, or one other length."""
        specs = self._signature.inputs
        free = [(x.name, axis) for x in specs for axis, n in enumerate(x.shape or ()) if not n]
        batches, lengths = [x for x in free if not x[1]], [x for x in free if x[1]]
        groups = dict.fromkeys([tuple(batches), tuple(lengths), *((x,) for x in lengths)])
        for group in filter(None, groups):
            for size in sizes:
                shapes = {
                    name: tuple(size if (name, axis) in group else n for axis, n in enumerate(old))
                    for name, old in self._first.items()
                }
                if size <= _MAX_LENGTH and _count_elements(shapes) <= self._element_budget:
                    yield shapes

    @property
    def _element_budget(self) -> int:
        return max(_MAX_ELEMENTS, 4 * _count_elements(self._first))

    def _comparison_at_shapes(self, shapes: Shapes) -> str:
        if str(shapes) not in self._verdicts:
            self._verdicts[str(shapes)] = self._compared(self._signature.random_feeds(shapes))
        return self._verdicts[str(shapes)]

    def _compared(self, feeds: Feeds) -> str:
        try:
            theirs = self._reference(feeds)
        except ModelError:
            return "Keras fails"
        if not all(np.isfinite(output).any() for output in theirs):
            return "Keras fails"
        try:
            ours = self._session(feeds)
        except ModelError:
            return "file fails"
        return "agrees" if len(ours) == len(theirs) and all(map(agree, ours, theirs)) else "differs"


def _count_elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _session_for_values(model: ir.Model, values: Sequence[ir.Value]) -> Session:
    """A session that computes only what `values` need."""
    model.graph.outputs.extend(values)
    part = model.clone()
    for _ in values:
        model.graph.outputs.pop()
    kept = list(part.graph.outputs)[-len(values) :]
    part.graph.outputs.clear()
    part.graph.outputs.extend(kept)
    Editor(part.graph).finish()
    return Session(part)


def _add_guards(lowered: Lowered, conditions: dict[ir.Value, Condition]) -> None:
    """Make the model fail at run time when any of the violation counts is not 0.

    ONNX has no assertion, and runtimes prune a check that no output depends on. So each output
    is reshaped to its own shape plus the count.
    """
    graph, scopes = lowered.graph.graph, lowered.graph.scopes
    editor, names = Editor(graph), Names(node.name for node in graph)
    root = next(iter(scopes.values()))[:1]

    def add(op_type: str, *inputs: ir.Value, name: str = "") -> ir.Value:
        node = ir.node(op_type, inputs, name=names.fresh(name or f"size_guard/{op_type}"))
        node.outputs[0].name = names.fresh(f"size_guard/{op_type}_output")
        dtype = ir.DataType.INT64 if op_type == "Shape" else inputs[0].dtype
        assert dtype is not None
        node.outputs[0].dtype = dtype
        graph.append(node)
        scopes[name_of(node)] = root
        return node.outputs[0]

    total = functools.reduce(functools.partial(add, "Add"), conditions)
    message = "; ".join(
        f"{x.call.path or x.call.operation.name} {GUARD} {x.summary}" for x in conditions.values()
    )
    for at, output in enumerate(list(graph.outputs)):
        if rank_of(output):
            guarded = add("Reshape", output, add("Add", add("Shape", output), total), name=message)
        else:
            one = editor.constant("size_guard/one", np.array([1], np.int64))
            vector = add("Reshape", output, add("Add", one, total), name=message)
            guarded = add("Gather", vector, editor.constant("size_guard/first", np.int64(0)))
        guarded.shape = output.shape
        guarded.name, output.name = output.name, guarded.name
        graph.outputs[at] = guarded
