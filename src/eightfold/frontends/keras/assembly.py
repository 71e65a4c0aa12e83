"""Assembles a finished Keras trace into an ONNX graph with named nodes and layer scopes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import onnx_ir as ir

from eightfold import __version__
from eightfold.config.rules import INNER, Scope
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.conditions import Condition
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.lowering.elementwise import cast
from eightfold.frontends.keras.registry import OPERATIONS
from eightfold.frontends.keras.signature import Signature, names_for
from eightfold.frontends.keras.tensor import OPSET, RELATIONS, Tensor
from eightfold.frontends.keras.tracer import Call, Tracer
from eightfold.frontends.keras.unknowns import sources_of
from eightfold.graph.editing import Editor, Names, Use, constant_of, input_of, name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights

_IR_VERSION = 10
_LAYOUT_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_AUXILIARY_OPS = (*_LAYOUT_OPS, "Cast", "Shape", "Quantizer")


@dataclass
class Lowered:
    """A Keras model traced to a float graph, with the layer call that made each node.

    `owners` maps each node to its innermost call; `call_named` does the same by node name.
    Until `guard_sizes` has run, the graph's last outputs count how often `conditions` are broken.
    """

    graph: FloatGraph
    tracer: Tracer
    signature: Signature
    owners: dict[ir.Node, Call]
    originals: Mapping[int, Any]
    call_named: dict[str, Call]
    conditions: list[Condition]

    def original(self, call: Call) -> Any:
        """The user's own operation for `call`, which was traced on a copy of the model."""
        return self.originals.get(id(call.operation), call.operation)

    def is_inner_layout(self, node: ir.Node) -> bool:
        """Whether `node` only transposes, reshapes or zero-pads a tensor inside a layer."""
        call = self.owners.get(node)
        is_main = call is not None and name_of(node).rpartition("/")[2].startswith(
            sources.users_name(call.operation).rpartition("/")[2]
        )
        if node.op_type == "Pad":
            fill = constant_of(input_of(node, 2))
            return not is_main and (fill is None or not fill.any())
        return node.op_type == "Transpose" or (node.op_type in _LAYOUT_OPS and not is_main)

    def edges_from(self, value: ir.Value, call: Call | None = None) -> Iterator[Use]:
        """The edges that read `value`, past layout nodes, and within `call` if one is given."""
        for node, index in value.uses():
            owner = self.owners.get(node)
            is_inside = call is None or call.parent is None or (owner and call in owner.chain())
            if index == 0 and self.is_inner_layout(node) and not node.outputs[0].is_graph_output():
                yield from self.edges_from(node.outputs[0], call)
            elif is_inside and node.op_type != "Shape":
                yield node, index


def assemble(tracer: Tracer, signature: Signature, originals: Mapping[int, Any]) -> Lowered:
    """Build the trace's ONNX graph. `originals` maps each traced op's id to the user's op."""
    builder = tracer.builder
    outputs = _named_graph_outputs(tracer)
    cut_outputs = [x.onnx("Identity").value for opaque in tracer.opaque for x in opaque.inputs]
    cut_inputs = [x.value for opaque in tracer.opaque for x in opaque.outputs]
    counts = _broken_condition_counts(tracer)
    owners = {node: call for call in tracer.calls for node in builder.nodes[call.start : call.stop]}
    for spec, (name, tensor) in zip(signature.inputs, tracer.inputs.items(), strict=True):
        tensor.value.name = name
        sizes = enumerate(spec.shape or ())
        tensor.value.shape = ir.Shape([n or (f"{name}_{i}" if i else "batch") for i, n in sizes])
    names = Names(tracer.inputs)
    for name, value in outputs.items():
        value.name = names.fresh(name)
    for index, value in enumerate(cut_inputs):
        value.name = names.fresh(f"opaque_{index}")
    for count, _ in counts:
        count.name = names.fresh("broken_conditions")
    for index, value in enumerate(builder.constants):
        value.name = f"constant:{index}"
    graph = ir.Graph(
        [*(tensor.value for tensor in tracer.inputs.values()), *cut_inputs],
        [*outputs.values(), *cut_outputs, *(count for count, _ in counts)],
        nodes=builder.nodes,
        initializers=builder.constants,
        opset_imports={"": OPSET},
        name=tracer.model.name,
    )
    Editor(graph).finish()
    _name_nodes(graph, owners, names)
    model = ir.Model(
        graph, ir_version=_IR_VERSION, producer_name="eightfold", producer_version=__version__
    )
    call_named = {name_of(node): owners[node] for node in graph if node in owners}
    conditions = [condition for _, condition in counts]
    lowered = Lowered(
        FloatGraph(model, {}, []), tracer, signature, owners, originals, call_named, conditions
    )
    _assign_layer_scopes(lowered)
    ids = [x.value.name for x in tracer.token_ids if isinstance(x, Tensor) and x.ndim == 2]
    lowered.graph.token_ids = ids[0] if len(set(ids)) == 1 else None
    return lowered


def _broken_condition_counts(tracer: Tracer) -> list[tuple[ir.Value, Condition]]:
    """For each source line that read a dynamic size, a count of its violated conditions."""
    builder, inputs = tracer.builder, {x.value for x in tracer.inputs.values()}
    by_line: dict[tuple[str, tuple[str, int]], tuple[Tensor, Condition]] = {}
    for condition in list(builder.conditions):
        condition.call = condition.call or tracer.calls[0]
        sides = (cast(builder.tensor(x), "float32") for x in (condition.left, condition.right))
        holds = OPERATIONS[RELATIONS[condition.relation]](*sides)
        count = cast(holds.onnx("Not") if condition.outcome else holds, "int64")
        leaves = (x for x in sources_of(count, ()) if not x.producer() and x.const_value is None)
        if not inputs.issuperset(leaves):  # The size depends on a tensor that the graph lacks.
            continue
        key = condition.kind, condition.line
        if key in by_line:
            total, first = by_line[key]
            count = total.onnx("Add", count)
            condition = replace(first, limits=first.limits | condition.limits)
        by_line[key] = count, condition
    return [(count.value, condition) for count, condition in by_line.values()]


def _named_graph_outputs(tracer: Tracer) -> dict[str, ir.Value]:
    graph = internals.graph_of(tracer.model)
    has_names = graph is not None and not isinstance(tracer.outputs, Mapping)
    preferred = graph.output_names if has_names else names_for(tracer.outputs, "output")
    preferred = [name.replace(sources.SLASH, "/") for name in preferred]
    names, outputs = Names(), dict[str, ir.Value]()
    batch: Any = tracer.builder.batch
    named = zip(preferred, keras.tree.flatten(tracer.outputs), strict=True)
    for name, given in (*named, *tracer.states.items()):
        if given is None:
            continue
        tensor = tracer.builder.tensor(given).plain()
        if tensor.value.producer() is None or tensor.value in outputs.values():
            tensor = tensor.onnx("Identity")
        if tensor.ndim and tensor.shape[0] is batch and tensor.value.shape:
            tensor.value.shape = ir.Shape(["batch", *tensor.value.shape[1:]])
        outputs[names.fresh(name)] = tensor.value
    return outputs


def _name_nodes(graph: ir.Graph, owners: dict[ir.Node, Call], value_names: Names) -> None:
    """Name each call's main node by the layer's path, and its other nodes under that path."""
    by_call: dict[Call | None, list[ir.Node]] = {}
    for node in graph:
        by_call.setdefault(owners.get(node), []).append(node)
    paths = {call.path for call in by_call if call}
    names, named = Names(paths), set[str]()
    for call, nodes in by_call.items():
        path = call.path if call else ""
        if path in named:
            path = names.fresh(path)
        named |= {path} - {""}
        main = max(reversed(nodes), key=_main_node_priority)
        for node in nodes:
            is_main = path and node is main and node.op_type not in ("Quantizer", "Transpose")
            node.name = path if is_main else names.fresh(f"{path}/{node.op_type}".lstrip("/"))
    constants = list(graph.initializers.values())
    graph.initializers.clear()
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.name = value_names.fresh(name_of(node))
    for value in constants:
        node, index = next(iter(value.uses()))
        value.name = value_names.fresh(f"{node.name}/{index}")
        graph.register_initializer(value)


def _main_node_priority(node: ir.Node) -> int:
    if Weights.of(node) or node.op_type in ("Conv", "GRU", "LSTM", "RNN"):
        return 3
    if node.op_type in ("Quantizer", "Transpose"):
        return 0
    return 1 if node.op_type in _AUXILIARY_OPS else 2


def _assign_layer_scopes(lowered: Lowered) -> None:
    entries: dict[tuple[Call, ir.Node], dict[int, int]] = {}
    for call in lowered.tracer.calls:
        for point, tensor in call.taps.items():
            if point.startswith("input:") and call.parent:
                for node, index in lowered.edges_from(tensor.value, call):
                    entries.setdefault((call, node), {})[index] = int(point.partition(":")[2])

    def scope(call: Call, node: ir.Node | None = None) -> Scope:
        operation = sources.source_of(call.operation)
        types = [cls.__name__ for cls in type(operation).__mro__[:-1]]
        name = sources.users_name(operation)
        names, found = [call.path or name, name], {}
        if node is not None:
            found = entries.get((call, node), {})
        if node is not None and lowered.owners[node] is call:
            names.append(name_of(node))
            types.append(node.op_type)
            if node.op_type == "MatMul" and Weights.of(node):
                types.append("Gemm")
            elif node.op_type == "MatMul":  # A rule for an attention layer covers its MatMuls.
                found = {0: INNER, 1: INNER} | found
        return Scope(tuple(names), tuple(types), sources.source_of(lowered.original(call)), found)

    root = lowered.tracer.calls[0]
    for node in lowered.graph.graph:
        chain = [root, *lowered.owners[node].chain()] if node in lowered.owners else [root]
        lowered.graph.scopes[name_of(node)] = tuple(
            scope(call, node if node in lowered.owners else None) for call in chain
        )
    lowered.graph.layers += [
        tuple(map(scope, [root, *call.chain()])) for call in lowered.tracer.calls[1:]
    ]
    lowered.graph.layers += lowered.graph.scopes.values()
