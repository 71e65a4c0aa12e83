"""Exports a module to a float graph whose nodes carry their modules' names and scopes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from eightfold.config.rules import INNER, Scope
from eightfold.errors import ModelError
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import Call, Record, Recorder, Step, first_paths, run, unfollow
from eightfold.frontends.eager.checking import ExportCheck, outputs_of_samples
from eightfold.frontends.eager.conditions import PURPOSE, Condition, enforce
from eightfold.frontends.eager.framework import RECORD, Framework
from eightfold.frontends.eager.signature import Signature
from eightfold.graph.editing import Names, Use, is_constant, name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.simplify import normalized
from eightfold.graph.weights import Weights

Chain = tuple[Scope, ...]

_MODEL = "(model)"


@dataclass(frozen=True)
class Traced:
    """An exported module. `makers` maps each exported node to the call or op that made it."""

    graph: FloatGraph
    records: list[Record]
    makers: dict[ir.Node, Record]
    limits: tuple[Condition, ...]


def trace(
    framework: Framework,
    module: Any,
    signature: Signature,
    scopes: Mapping[str, Scope],
    opens_gates: bool = False,
) -> Traced:
    """Export a module in float, and check the export against the module. `scopes` is by path."""
    loan = Loan(framework, module)
    expected = outputs_of_samples(framework, module, signature)
    if not expected[0]:
        raise ModelError("The model returns no tensor. Return one, or a tuple or a dict of them.")

    def exported(is_warm: bool) -> tuple[list[Record], ir.Model, list[Condition]]:
        with loan.evaluating(), framework.caching_weights():
            unfollow(framework, module)
            if is_warm:
                run(framework, module, signature, signature.samples[0])
            recorder = Recorder(framework, module, opens_gates)
            forward = partial(signature.call, module, is_tensor=framework.is_tensor)
            return recorder.records, *framework.export(module, forward, signature)

    try:
        records, model, conditions = exported(is_warm=False)
    except ModelError:
        try:  # A module's first call may set things up, or compute weights, in untraceable ways.
            records, model, conditions = exported(is_warm=True)
        except ModelError:  # Its code may also fix the batch size, as a loop over the samples does.
            if not signature.has_only_single_samples:
                raise
            return trace(framework, module, signature.for_one_sample(), scopes, opens_gates)
    model = normalized(model)
    makers = {
        node: records[int(node.metadata_props[RECORD])]
        for node in model.graph.all_nodes()
        if RECORD in node.metadata_props
    }
    passes.ClearMetadataAndDocStringPass()(model)  # Metadata holds the user's file paths.
    limits = ExportCheck(framework, module, signature, model, makers).limits(expected, conditions)
    enforce(model, limits)
    return Traced(_NodeNamer(model, makers, scopes, records).named(), records, makers, limits)


def module_scopes(framework: Framework, model: Any) -> dict[str, Scope]:
    """Each module's scope for rule matching, by first path. A shared module has all its paths."""
    paths = defaultdict(list)
    for path, module in framework.modules(model):
        paths[id(module)].append(path)
    return {
        path: Scope(
            (*(each or _MODEL for each in paths[id(module)]), *framework.aliases(module)),
            tuple(base.__name__ for base in type(module).__mro__[:-1]),
            module,
        )
        for path, module in first_paths(framework, model).items()
    }


def chain_of(path: str, scopes: Mapping[str, Scope]) -> Chain:
    """The scopes from the root module down to the module at `path`."""
    holders = [path[:at] for at, letter in enumerate(path) if letter == "."]
    return tuple(scopes[each] for each in dict.fromkeys(("", *holders, path)) if each in scopes)


def slot_of(step: Step, use: Use) -> int | None:
    """The index of the op's operand that a node input corresponds to, if that can be told."""
    node, index = use
    if len(step.slots) == 1:
        return next(iter(step.slots))
    return index if index in step.slots and len(node.inputs) == len(step.slots) else None


class _NodeNamer:
    """Names and scopes nodes. A simple leaf module is one layer; elsewhere each node is one."""

    def __init__(
        self,
        model: ir.Model,
        makers: Mapping[ir.Node, Record],
        scopes: Mapping[str, Scope],
        records: list[Record],
    ) -> None:
        self._model, self._makers, self._scopes = model, makers, scopes
        self._called = {record.name for record in records}
        self._calls: dict[ir.Node | None, list[Call]] = {}
        self._nodes: dict[Call | None, list[ir.Node]] = defaultdict(list)
        for node in model.graph.all_nodes():
            neighbours = (node, *node.predecessors(), *node.successors())
            neighbours = () if PURPOSE in node.meta else neighbours
            record = next((makers[each] for each in neighbours if each in makers), records[0])
            self._calls[node] = [*record.calls(), *([record] if isinstance(record, Call) else [])]
            self._nodes[self._calls[node][-1]].append(node)
        self._blocks = {call for calls in self._calls.values() for call in calls[:-1]}

    def named(self) -> FloatGraph:
        graph, names, scopes = self._model.graph, Names(self._scopes), {}
        unused, layers = set(self._scopes), [chain_of(x, self._scopes) for x in self._scopes]
        for node in graph.all_nodes():
            call, owner = self._calls[node][-1], self._weight_owner(node)
            is_layer = bool(owner) or self._is_single_layer(call)
            path = owner or call.name
            is_main = is_layer and (node is self._main_node(call) or (owner and Weights.of(node)))
            wish = node.meta.get(PURPOSE) or (path if is_main else f"{path}/{node.op_type}")
            node.name = wish if wish in unused else names.fresh(wish)
            unused.discard(wish)
            chain = self._scope_chain(node, owner)
            if is_layer:
                own = chain.pop()
                chain.append(
                    replace(own, names=(*own.names, node.name), types=(*own.types, node.op_type))
                )
            else:
                entries = {at: at for at, value in enumerate(node.inputs) if value is not None}
                chain.append(Scope((node.name,), (node.op_type,), entries=entries))
            scopes[node.name] = tuple(chain)
        _name_values(graph)
        return FloatGraph(self._model, scopes, [*layers, *scopes.values()])

    def _is_single_layer(self, call: Call) -> bool:
        weighted = sum(bool(Weights.all_of(node)) for node in self._nodes[call])
        return bool(call.name) and call not in self._blocks and weighted < 2

    def _main_node(self, call: Call) -> ir.Node:
        nodes = self._nodes[call]
        return next((node for node in nodes if Weights.all_of(node)), nodes[-1])

    def _weight_owner(self, node: ir.Node) -> str:
        """The path of an uncalled module whose weights the node uses, like `out_proj`."""
        step = self._makers.get(node)
        if not isinstance(step, Step) or step.operation.weight is None:
            return ""
        path = step.stored.get(step.operation.weight, "").rpartition(".")[0]
        return path if path in self._scopes and path not in self._called else ""

    def _scope_chain(self, node: ir.Node, owner: str) -> list[Scope]:
        chain: dict[str, Scope] = {}
        for call in self._calls[node]:
            for scope in chain_of(call.name, self._scopes):
                is_called = scope is self._scopes.get(call.name)
                own = replace(scope, entries=self._entries(node, call)) if is_called else scope
                chain[scope.path] = own if is_called else chain.get(scope.path, scope)
        if owner:
            entries = {0: 0} if Weights.of(node) else {}
            chain[owner] = replace(self._scopes[owner], entries=entries)
        return list(chain.values())

    def _entries(self, node: ir.Node, call: Call) -> dict[int, int]:
        step, entries = self._makers.get(node), {}
        for index, value in enumerate(node.inputs):
            if not value or is_constant(value):
                continue
            if call not in self._calls.get(value.producer(), ()):
                slot = slot_of(step, (node, index)) if isinstance(step, Step) else None
                known = step.slots[slot] if isinstance(step, Step) and slot is not None else {}
                entries[index] = known.get(call, INNER)
        return entries


def _name_values(graph: ir.Graph) -> None:
    """Name tensors after their producer nodes, so that a plan's sites match its layer names."""
    stored = (value for each in (graph, *graph.subgraphs()) for value in each.initializers.values())
    names = Names(map(name_of, (*graph.inputs, *graph.outputs, *stored)))
    for node in graph:
        for value in node.outputs:
            if value.name and not value.is_graph_output():
                value.name = names.fresh(name_of(node))
