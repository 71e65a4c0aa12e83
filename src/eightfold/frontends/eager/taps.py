"""Maps each quantization site of a graph to the eager op where training can quantize it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import onnx_ir as ir

from eightfold.errors import ModelError
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import Call, Step, run
from eightfold.frontends.eager.export import Traced, slot_of
from eightfold.frontends.eager.framework import ATTENTION, NORMALIZATION, Framework
from eightfold.frontends.eager.routes import Rehearsal, Routes
from eightfold.frontends.eager.signature import Signature
from eightfold.graph.editing import Use, is_constant, is_float, name_of, operand
from eightfold.graph.weights import Weights
from eightfold.placement.regions import Reach
from eightfold.plan import Edge

MODEL, RESULT = 0, -1
"""MODEL is the record number of the model's own call. RESULT is the slot of an op's result."""
_LAYOUT = ("Flatten", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Route = tuple[int, bool, str, int]
"""Locates a call or an op: its parent's record, the training flag, its name and its ordinal."""


@dataclass(frozen=True)
class Tap:
    """An operand or the result of an op. If `is_direct`, it has the graph tensor's layout."""

    step: int
    slot: int
    is_direct: bool = True


@dataclass(frozen=True)
class WeightTap:
    """The op that uses a layer's weights. `path` is the parameter's, or `None` if computed."""

    step: int
    axis: int
    path: str | None
    has_bias: bool


@dataclass(frozen=True)
class Normalization:
    """A batch normalization op, with the paths of its mean, variance, gamma and beta."""

    step: int
    paths: tuple[str | None, ...]
    epsilon: float


class Taps:
    """Maps graph tensors and nodes to eager ops, by names that survive folding and retracing.

    Attributes:
        places: Finds a call or op in the trace by its place in the code. A model that an older
            release has pickled, or whose code has since been edited, has none.
        routes: Finds one by counting, in both modes, where places are not known.
        entrances: The record of each module's first call, for a pass that starts there.
        products: The op of each MatMul whose operands training sees as the graph has them.
    """

    places: Routes | None = None
    products: Mapping[str, int] = MappingProxyType({})

    def __init__(self, traced: Traced, rehearsals: dict[bool, Rehearsal]) -> None:
        passes = {training: each.records for training, each in rehearsals.items()}
        self.places = Routes.of(traced.records, rehearsals[False])
        known = {record.key: record.number for record in traced.records}
        self.routes: dict[Route, int] = {
            (known[x.parent.key], training, x.name, x.ordinal): known[x.key]
            for training, records in passes.items()
            for x in records
            if x.parent and x.key in known
        }
        calls = (x for x in reversed(traced.records) if isinstance(x, Call))
        self.entrances = {call.name: call.number for call in calls}
        self.outputs: dict[str, Tap] = {}
        self.edges: dict[Edge, Tap] = {}
        self.weights: dict[str, WeightTap] = {}
        self.normalizations: dict[str, Normalization] = {}
        taken, steps = {x.key: x for x in passes[False] if isinstance(x, Step)}, defaultdict(list)
        for node, maker in traced.makers.items():
            if isinstance(maker, Step) and maker.key in taken:
                steps[maker].append(node)
        self.products = {
            name_of(node): step.number
            for step, nodes in steps.items()
            for node in nodes
            if node.op_type == "MatMul" and (len(nodes) == 1 or step.operation.kind == ATTENTION)
        }
        for step, nodes in steps.items():
            self._add_operand_taps(step, nodes)
            self._add_result_tap(step, nodes)
            for node in nodes:
                # Only an eager pass, not the export, shows which arguments are parameters.
                self._add_stored(replace(taken[step.key], number=step.number), node, traced)
        for at, value in enumerate(traced.graph.graph.inputs):
            self.outputs[name_of(value)] = Tap(MODEL, at)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.places and not self.places.is_current():
            self.places = None

    def reach(self) -> Reach:
        return Reach(
            trains=True,
            output=lambda value: value.name in self.outputs,
            edge=lambda node, index: (node.name, index) in self.edges,
            weight=lambda node: node.name in self.weights,
            attention=lambda node: node.name in self.products,
        )

    def _add_operand_taps(self, step: Step, nodes: list[ir.Node]) -> None:
        for use in _incoming_activation_uses(nodes):
            if (slot := slot_of(step, use)) is not None:
                reached = [use]
                for node, index in reached:
                    self.edges[name_of(node), index] = Tap(step.number, slot, (node, index) == use)
                    if node.op_type in _LAYOUT and index == 0:
                        reached += [x for x in node.outputs[0].uses() if x.node in nodes]

    def _add_result_tap(self, step: Step, nodes: list[ir.Node]) -> None:
        results = [
            value
            for node in nodes
            for value in node.outputs
            if is_float(value) and (value.is_graph_output() or {*value.consumers()} - {*nodes})
        ]
        if len(results) != 1:
            return
        value = results[0]
        self.outputs[name_of(value)] = Tap(step.number, RESULT)
        while (node := value.producer()) in nodes and node and node.op_type in _LAYOUT:
            if (value := operand(node)).producer() in nodes:
                self.outputs[name_of(value)] = Tap(step.number, RESULT, is_direct=False)

    def _add_stored(self, step: Step, node: ir.Node, traced: Traced) -> None:
        operation, paths = step.operation, tuple(map(step.stored.get, range(1, 5)))
        if operation.kind == NORMALIZATION and paths[0] and paths[1]:
            self.normalizations[name_of(node)] = Normalization(step.number, paths, step.epsilon)
        if operation.weight is None or not (weights := Weights.of(node)):
            return
        shape = step.weight_shape if weights.axis == operation.axis else step.weight_shape[::-1]
        # Weights on the left of a MatMul were swapped to the right, by a Transpose that we added.
        before = operand(node).producer()
        is_moved = before and before.op_type == "Transpose" and before not in traced.makers
        is_spread = node.op_type == "ConvTranspose" and weights.groups > 1
        if shape == weights.shape and not (is_moved or is_spread):
            path, has_bias = step.stored.get(operation.weight), operation.bias is not None
            self.weights[name_of(node)] = WeightTap(step.number, operation.axis, path, has_bias)


def _incoming_activation_uses(nodes: list[ir.Node]) -> Iterator[Use]:
    for node in nodes:
        for index, value in enumerate(node.inputs):
            is_activation = is_float(value) and not is_constant(value)
            if value and is_activation and value.producer() not in nodes:
                yield node, index


def rehearse(framework: Framework, model: Any, signature: Signature) -> dict[bool, Rehearsal]:
    """Record a forward pass in eval mode and in training mode, which may run other ops."""
    passes = {}
    with Loan(framework, model).evaluating():
        passes[False] = passes[True] = Rehearsal(framework, model)
        run(framework, model, signature, signature.samples[0])
        model.train()
        with suppress(ModelError):  # In training mode, `forward` may fail for lack of labels.
            rehearsal = Rehearsal(framework, model)
            run(framework, model, signature, signature.samples[0])
            passes[True] = rehearsal
    return passes
