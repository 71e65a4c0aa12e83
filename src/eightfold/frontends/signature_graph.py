"""What a SavedModel's graph shows about one of its signatures, without loading it."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# These operations modify the variable or table that is their first input.
_UPDATE = re.compile(
    r"Assign.*|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)|(Sparse)?Apply.+|CountUpTo)"
    r"|(Resource)?StridedSliceAssign|LookupTable(Insert|Remove|Import)(V2)?|Rng(ReadAnd)?Skip"
    r"|Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial).*"
)
# Keras updates this RNG state even when it uses no random number, as in an RNN's dropout.
_SEED = "seed_generator_state"


class SignatureGraph:
    """The nodes that a signature's outputs depend on, in the MetaGraphDef `meta`.

    Attributes:
        updated: The variables and tables that a call changes.
        digest: Equal for two keys of one function, such as Keras's `serve` and `serving_default`.
    """

    def __init__(self, meta: Any, key: str) -> None:
        self._functions = {f.signature.name: f for f in meta.graph_def.library.function}
        signature, nodes = meta.signature_def[key], {n.name: n for n in meta.graph_def.node}
        needed = _ancestor_nodes(nodes, [end.name for end in signature.outputs.values()])
        self._seen: set[tuple[str, ...]] = set()
        self.updated = sorted({name for name in self._writes(needed, {}) if _SEED not in name})
        parts = [repr((sorted(signature.inputs), sorted(signature.outputs)))]
        inputs = {_node_name(end.name): name for name, end in signature.inputs.items()}
        for _, end in sorted(signature.outputs.items()):
            parts += self._output_digest_parts(nodes.get(_node_name(end.name)), end.name, inputs)
        self.digest = hashlib.sha256("\n".join(parts).encode()).digest()

    def _writes(self, nodes: Sequence[Any], arguments: Mapping[str, str]) -> Iterator[str]:
        """Yield the variables that `nodes` modify. `arguments` maps local names to outer ones."""
        for node in nodes:
            inputs = [_node_name(name) for name in node.input if not name.startswith("^")]
            inputs = [arguments.get(name, name) for name in inputs]
            if _UPDATE.fullmatch(node.op):
                yield from inputs[:1]
            for function in self._callees(node):
                if (call := (function.signature.name, *inputs)) not in self._seen:
                    self._seen.add(call)
                    # An If's condition precedes the branch's arguments, so pair them from the end.
                    names = [argument.name for argument in function.signature.input_arg]
                    bound = dict(zip(names[::-1], inputs[::-1], strict=False))
                    yield from self._writes(function.node_def, bound)

    def _callees(self, node: Any) -> list[Any]:
        names = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        return [self._functions[name] for name in (node.op, *names) if name in self._functions]

    def _output_digest_parts(self, node: Any, tensor: str, inputs: Mapping[str, str]) -> list[str]:
        """Strings that identify an output's computation, seen through TF2's per-key wrapper."""
        if node is None or node.op not in ("PartitionedCall", "StatefulPartitionedCall"):
            return [tensor]
        parts = [tensor.rpartition(":")[2], *(inputs.get(name, name) for name in node.input)]
        for wrapper in self._callees(node):
            for inner in wrapper.node_def:
                parts += [inner.op, *inner.input, *(f.signature.name for f in self._callees(inner))]
                if inner.op not in ("Identity", "NoOp") and not self._callees(inner):
                    parts.append(wrapper.signature.name)  # The wrapper does more than forward.
        return parts


def _ancestor_nodes(nodes: Mapping[str, Any], tensors: list[str]) -> list[Any]:
    found: dict[str, Any] = {}
    while tensors:
        name = _node_name(tensors.pop())
        if name in nodes and name not in found:
            found[name] = nodes[name]
            tensors += nodes[name].input
    return list(found.values())


def _node_name(tensor: str) -> str:
    return tensor.removeprefix("^").partition(":")[0]
