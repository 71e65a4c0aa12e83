"""Makes a model's random operators deterministic, so that two runs can be compared.

A seed would not do: a runtime's generator moves on with every run. So each random node becomes a
lookup in a table of draws, at positions that depend only on the node's name and its output's shape.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from eightfold.arithmetic import Array
from eightfold.errors import listing
from eightfold.graph.editing import Editor, input_of, name_of, operand, operator_of, subgraphs_of
from eightfold.graph.simplify import require_opset
from eightfold.graph.storage import name_everything

_OPSET = 14  # Opset 14 is the first in which Reshape can make an empty tensor.
_PERIOD = 65521  # The table length (256 KB) is a prime, so that no tensor stride shares its period.
_FLOAT = ir.DataType.FLOAT

_TABLES: dict[str, Callable[[np.random.Generator], Array]] = {
    "starts": lambda random: random.permutation(_PERIOD).astype(np.int64),
    "normal": lambda random: random.standard_normal(_PERIOD, np.float32),
    "uniform": lambda random: random.random(_PERIOD, np.float32),
    "gumbel": lambda random: random.gumbel(size=_PERIOD).astype(np.float32),
}


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes that generate random numbers, including those in subgraphs and functions."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes() if _is_random_node(node)]


def randomness_notes(model: ir.Model) -> list[str]:
    """A note for the user that metrics were measured with fixed random numbers, if any were."""
    if not (nodes := random_nodes(model)):
        return []
    return [
        f"The model draws random noise, in {listing((n.name or n.op_type for n in nodes), 3)}. "
        "The random draws were fixed for these figures, the same in both models. The file itself "
        "still draws anew on each run."
    ]


def repeatable(model: ir.Model) -> ir.Model:
    """A copy whose random operators are deterministic; the model itself if it has none.

    Nodes of the same name draw alike in any model. Every tensor keeps its name.
    """
    if not random_nodes(model):
        return model
    model = model.clone()
    passes.InlinePass()(model)
    name_everything(model)
    require_opset(model, _OPSET)
    passes.ShapeInferencePass(strict_mode=False)(model)
    editor, tables = Editor(model.graph), dict[str, ir.Value]()
    for node, counters in list(_random_nodes_and_counters(model.graph, ())):
        lookup = _Lookup(node, counters, editor, tables)
        results = _RECIPES[node.op_type](lookup, node)[: len(node.outputs)]
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], lookup.nodes, node.outputs, results
        )
    return model


def _is_random_node(node: ir.Node) -> bool:
    if operator_of(node) != "Dropout":
        return operator_of(node) in _RECIPES
    if (training := input_of(node, 2)) is None:
        return False
    known = ir.convenience.get_const_tensor(training)
    return known is None or bool(known.numpy())


def _random_nodes_and_counters(
    graph: ir.Graph, counters: tuple[ir.Value, ...]
) -> Iterator[tuple[ir.Node, tuple[ir.Value, ...]]]:
    """Each random node, with the iteration numbers of the loops around it."""
    for node in graph:
        if _is_random_node(node):
            yield node, counters
        for body in subgraphs_of(node):
            own = body.inputs[:1] if operator_of(node) == "Loop" else ()
            yield from _random_nodes_and_counters(body, (*counters, *own))


class _Lookup:
    """Builds the nodes that stand in for one random node."""

    def __init__(
        self,
        node: ir.Node,
        counters: Sequence[ir.Value],
        editor: Editor,
        tables: dict[str, ir.Value],
    ) -> None:
        self._name, self._counters = name_of(node), counters
        self._editor, self._tables = editor, tables
        self.nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node. Python's numbers become constants of float32 or int64."""
        name = f"{self._name}/fixed"
        operands = [
            x if isinstance(x, ir.Value) else self._editor.constant(name, _array(x)) for x in inputs
        ]
        node = ir.node(op_type, operands, attributes, name=self._editor.node_names.fresh(name))
        node.outputs[0].name = self._editor.value_names.fresh(name)
        self.nodes.append(node)
        return node.outputs[0]

    def draw(self, kind: str, shape: ir.Value) -> ir.Value:
        """Look up random values of `shape`. A row's first values do not depend on its length."""
        axes = self("Concat", [1, 1], shape, axis=0)
        height = self("ReduceProd", self("Slice", axes, [0], [-1]), keepdims=0)
        first = self("Identity", zlib.crc32(self._name.encode()) % _PERIOD)
        for counter in self._counters:
            first = self._gather_from_table("starts", self("Add", first, counter))
        starts = self._gather_from_table("starts", self("Add", self("Range", 0, height, 1), first))
        columns = self("Range", 0, self("Gather", axes, -1), 1)
        draws = self._gather_from_table(kind, self("Add", self("Unsqueeze", starts, [1]), columns))
        return self("Reshape", draws, shape, allowzero=1)

    def _gather_from_table(self, kind: str, positions: ir.Value) -> ir.Value:
        return self("Gather", self._random_number_table(kind), self("Mod", positions, _PERIOD))

    def _random_number_table(self, kind: str) -> ir.Value:
        if kind not in self._tables:
            draws = _TABLES[kind](np.random.default_rng(zlib.crc32(kind.encode())))
            self._tables[kind] = self._editor.constant(f"{kind}_draws", draws)
        return self._tables[kind]


def _array(given: Any) -> Array:
    return np.array(given, np.float32 if isinstance(given, float) else np.int64)


def _shape(op: _Lookup, node: ir.Node) -> ir.Value:
    if node.inputs:
        return op("Shape", operand(node))
    return op("Identity", list(node.attributes.get_ints("shape", ())))


def _typed(op: _Lookup, node: ir.Node, draws: ir.Value) -> list[ir.Value]:
    dtype = node.attributes.get_int("dtype") or node.outputs[0].dtype or _FLOAT
    return [op("Cast", draws, to=int(dtype))]


def _deterministic_normal(op: _Lookup, node: ir.Node) -> list[ir.Value]:
    mean, scale = node.attributes.get_float("mean", 0.0), node.attributes.get_float("scale", 1.0)
    return _typed(op, node, op("Add", op("Mul", op.draw("normal", _shape(op, node)), scale), mean))


def _deterministic_uniform(op: _Lookup, node: ir.Node) -> list[ir.Value]:
    low, high = node.attributes.get_float("low", 0.0), node.attributes.get_float("high", 1.0)
    draws = op.draw("uniform", _shape(op, node))
    return _typed(op, node, op("Add", op("Mul", draws, high - low), low))


def _deterministic_bernoulli(op: _Lookup, node: ir.Node) -> list[ir.Value]:
    chances = op("Cast", operand(node), to=_FLOAT)
    return _typed(op, node, op("Less", op.draw("uniform", _shape(op, node)), chances))


def _deterministic_multinomial(op: _Lookup, node: ir.Node) -> list[ir.Value]:
    """The Gumbel-max trick: argmax(logits + Gumbel noise) is a draw from softmax(logits)."""
    logits = op("Unsqueeze", op("Cast", operand(node), to=_FLOAT), [1])
    shape = op("Mul", op("Shape", logits), [1, node.attributes.get_int("sample_size", 1), 1])
    chosen = op("ArgMax", op("Add", logits, op.draw("gumbel", shape)), axis=2, keepdims=0)
    return [op("Cast", chosen, to=node.attributes.get_int("dtype", ir.DataType.INT32))]


def _deterministic_dropout(op: _Lookup, node: ir.Node) -> list[ir.Value]:
    given = op("Cast", input_of(node, 1) or 0.5, to=_FLOAT)
    ratio = op("Mul", given, op("Cast", operand(node, 2), to=_FLOAT))
    kept = op("GreaterOrEqual", op.draw("uniform", _shape(op, node)), ratio)
    (factor,) = _typed(op, node, op("Div", op("Cast", kept, to=_FLOAT), op("Sub", 1.0, ratio)))
    return [op("Mul", operand(node), factor), op("Identity", kept)]


_RECIPES: dict[str, Callable[[_Lookup, ir.Node], list[ir.Value]]] = {
    "Bernoulli": _deterministic_bernoulli,
    "Dropout": _deterministic_dropout,
    "Multinomial": _deterministic_multinomial,
    "RandomNormal": _deterministic_normal,
    "RandomNormalLike": _deterministic_normal,
    "RandomUniform": _deterministic_uniform,
    "RandomUniformLike": _deterministic_uniform,
}
