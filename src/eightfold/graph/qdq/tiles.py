"""Writes long attention as a loop over tiles, whose scores stay in the cache.

A tile is some of the queries of one head of one sample. Short sequences would only pay for the
loop, so an If chooses by the length. Its other branch holds the same arithmetic on whole tensors,
and that is the form which the debugger reads.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import constant_of, name_of, operand, operator_of, sole_consumer
from eightfold.graph.qdq.writer import Writer

TILED_FROM = "eightfold.tiled_from"
"""A key in the metadata of the last node to tile. It names the first, which makes the scores."""
HEAD_SCALES = "by_head"
"""How the name ends of the Mul that gives each head's integer scores their scale."""

TILE_SCORES = 1 << 19  # Two megabytes. A quarter or four times as many took longer.
FEWEST_SCORES = 1 << 15  # In a head with fewer, a turn of the loop costs more than it saves.
_FEWEST_ROWS = 64  # Each tile packs all the keys again, which fewer rows would not pay for.
_ALL = 1 << 62
_IF = "/in_tiles"  # How the name of the If ends. Files hold it, so it never changes.


def tile_attention(writer: Writer) -> None:
    for last in [node for node in writer.graph if TILED_FROM in node.metadata_props]:
        first = writer.nodes[last.metadata_props[TILED_FROM]]
        nodes, result = _nodes_between(first, last), last.outputs[0]
        readers, outer = list(result.uses()), _Block(writer)
        tiles = _Tiles(writer, nodes, first)
        area = outer("Mul", *(outer.size(tiles.sources[at], axis) for at, axis in ((0, 2), (1, 3))))
        is_long = outer("Greater", area, [FEWEST_SCORES])
        choice = writer.node("If", [is_long], f"{first.name}{_IF}")
        writer.reroute(result, choice.outputs[0], readers)
        for name, (own, output) in {"then": tiles.branch(), "else": (nodes, result)}.items():
            output.dtype, output.shape = ir.DataType.FLOAT, ir.Shape([None] * 4)
            branch = _subgraph(writer, own, [], [output])
            choice.attributes.add(ir.AttrGraph(f"{name}_branch", branch))


def untile_attention(graph: ir.Graph) -> None:
    """Put the branch for whole tensors in the place of each If that `tile_attention` wrote."""
    for choice in [x for x in graph if x.op_type == "If" and name_of(x).endswith(_IF)]:
        tiled, whole = (choice.attributes.pop(f"{x}_branch").as_graph() for x in ("then", "else"))
        for node in tiled.all_nodes():
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        result, nodes = whole.outputs.pop(), list(whole)
        whole.remove(nodes)
        graph.insert_before(choice, nodes)
        choice.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        graph.remove(choice, safe=True)


def _nodes_between(first: ir.Node, last: ir.Node) -> list[ir.Node]:
    """The nodes from `first` to `last` in order, after the DQs that only they read."""
    inside = [first]
    for node in inside:
        if node is not last:
            inside += [x for x in node.successors() if x not in inside]
    before = (x for node in inside if node.op_type == "MatMul" for x in node.predecessors())
    decoders = [x for x in before if x.op_type == "DequantizeLinear" and x not in inside]
    waiting, ordered = [*(x for x in decoders if sole_consumer(x.outputs[0])), *inside], []
    while waiting:
        ordered.append(next(x for x in waiting if set(waiting).isdisjoint(x.predecessors())))
        waiting.remove(ordered[-1])
    return ordered


def _subgraph(
    writer: Writer, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> ir.Graph:
    writer.graph.remove(nodes)
    return ir.Graph(inputs, outputs, nodes=nodes, name=name_of(outputs[-1]))


class _Block:
    """Adds nodes, and lists them for a subgraph. Python's numbers become int64 constants."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self.nodes = writer, list[ir.Node]()

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        store = self._writer.store
        values = [
            store("ef", np.array(x, np.int64)) if isinstance(x, int | list) else x for x in inputs
        ]
        # Short names keep the file small, since each attention adds a hundred of these nodes.
        self.nodes.append(self._writer.node(op_type, values, "tile", **attributes))
        return self.nodes[-1].outputs[0]

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self("Gather", self("Shape", value), [axis])

    def joined(self, *parts: Any) -> ir.Value:
        return self("Concat", *parts, axis=0)

    def ceiling(self, numerator: Any, denominator: Any) -> ir.Value:
        return self("Add", self("Div", self("Sub", numerator, [1]), denominator), [1])


class _Tiles:
    """Builds the branch that runs copies of `nodes` on one tile after another.

    Attributes:
        sources: The queries, the transposed keys and the values, as they enter the nodes.
    """

    def __init__(self, writer: Writer, nodes: list[ir.Node], scores: ir.Node) -> None:
        self._writer, self._nodes, self._scores = writer, nodes, scores
        mixes = [node for node in nodes if node.op_type == "MatMul"][-1]
        self.sources = [self._source(*x) for x in ((scores, 0), (scores, 1), (mixes, 1))]
        self._setup, self._body = _Block(writer), _Block(writer)

    def branch(self) -> tuple[list[ir.Node], ir.Value]:
        setup, body = self._setup, self._body
        operands = {x: self._with_four_axes(x) for x in self._operands()}
        shapes = {x: setup("Slice", setup("Shape", y), [0], [3]) for x, y in operands.items()}
        # Any operand may be broadcast over the batch or the heads.
        leading = setup("Slice", setup("Max", *shapes.values()), [0], [2])
        queries, keys = setup.size(self.sources[0], 2), setup.size(self.sources[1], 3)
        most_rows = setup("Max", setup("Div", [TILE_SCORES], keys), [_FEWEST_ROWS])
        count = setup.ceiling(queries, most_rows)
        rows = setup.ceiling(queries, count)
        # A loop's results need one shape, so the last tile overlaps the one before it.
        last_start = setup("Sub", queries, rows)

        grid, extent = setup.joined(leading, count), setup.joined([1, 1], rows)
        strides = setup.joined(setup("Mul", setup("Gather", grid, [1]), count), count, [1])
        turn, goes_on = (self._input(x) for x in (ir.DataType.INT64, ir.DataType.BOOL))
        place = body("Mul", body("Mod", body("Div", turn, strides), grid), extent)
        place = body("Min", place, setup.joined(leading, last_start))
        tiles = {}
        for value, whole in operands.items():
            limits, sizes = shapes[value], extent
            if value in self.sources[1:]:
                limits, sizes = setup("Min", limits, [_ALL, _ALL, 1]), setup.joined([1, 1, _ALL])
            starts = body("Mod", place, limits)  # This is 0 along an axis that is broadcast.
            tiles[value] = body("Slice", whole, starts, body("Add", starts, sizes))
        results = [body("Identity", goes_on), self._copy_nodes(tiles, place)]
        results[0].type, results[0].shape = goes_on.type, goes_on.shape
        results[1].dtype = ir.DataType.FLOAT
        turns = setup("ReduceProd", grid, keepdims=0)
        graph = _subgraph(self._writer, body.nodes, [turn, goes_on], results)
        stacked = setup("Loop", turns, self._writer.store("tiles/go", True), body=graph)

        by_head = setup.joined(leading, [-1], setup.size(self.sources[2], 3))
        overlap = setup("Sub", setup("Mul", count, rows), queries)
        positions = setup("Range", 0, setup("Squeeze", queries), 1)
        is_in_last = setup(
            "Cast", setup("Greater", positions, setup("Sub", last_start, [1])), to=ir.DataType.INT64
        )
        positions = setup("Add", positions, setup("Mul", is_in_last, overlap))
        result = setup("Gather", setup("Reshape", stacked, by_head), positions, axis=2)
        return setup.nodes, result

    def _source(self, product: ir.Node, index: int) -> ir.Value:
        decoder = operand(product, index).producer()
        return operand(decoder) if decoder and decoder in self._nodes else operand(product, index)

    def _operands(self) -> list[ir.Value]:
        """The tensors from outside that differ from tile to tile."""
        own = (x for node in self._nodes if not _scales_heads(node) for x in node.inputs)
        outer = (x for x in dict.fromkeys(own) if x and x.producer() not in self._nodes)
        return [x for x in outer if not (x.const_value is not None and x.const_value.size == 1)]

    def _with_four_axes(self, value: ir.Value) -> ir.Value:
        setup = self._setup
        if value in self.sources:
            return value
        padded = setup.joined([1, 1, 1, 1], setup("Shape", value))
        return setup("Reshape", value, setup("Slice", padded, [-4], [_ALL]))

    def _input(self, kind: ir.DataType) -> ir.Value:
        return ir.val(self._writer.value_names.fresh("tiles"), kind, [])

    def _copy_nodes(self, tiles: dict[ir.Value, ir.Value], place: ir.Value) -> ir.Value:
        """Copy the nodes into the body, less two passes over the scores that Q and DQ can do."""
        body, copies = self._body, dict[ir.Value | None, ir.Value | None](tiles.items())
        after = sole_consumer(self._scores.outputs[0])
        by_head = constant_of(after.inputs[1]) if after and _scales_heads(after) else None
        for node in self._nodes:
            inputs, result = [copies.get(x, x) for x in node.inputs], node.outputs[0]
            before = operand(node).producer()
            if _scales_heads(node) or _scales_rows(node):
                copies[result] = inputs[0]
            elif by_head is not None and result is self._scores.inputs[1]:
                scales = self._writer.store(
                    "tiles/scales", by_head.ravel() * constant_of(node.inputs[1])
                )
                inputs[1] = body("Gather", scales, body("Gather", place, 1))
                copies[result] = body(node.op_type, *inputs)
            elif before and before in self._nodes and _scales_rows(before):
                steps = body("Mul", copies[before.inputs[1]], inputs[1])
                copies[result] = body(node.op_type, inputs[0], body("Reshape", steps, [-1]), axis=2)
            else:
                copies[result] = body(node.op_type, *inputs, **node.attributes)
        last = copies[self._nodes[-1].outputs[0]]
        assert last is not None
        return last


def _scales_heads(node: ir.Node) -> bool:
    return node.op_type == "Mul" and name_of(node).endswith(HEAD_SCALES)


def _scales_rows(node: ir.Node) -> bool:
    """Whether it divides the probabilities by each row's largest, for a Q."""
    return node.op_type == "Div" and operator_of(sole_consumer(node.outputs[0])) == "QuantizeLinear"
