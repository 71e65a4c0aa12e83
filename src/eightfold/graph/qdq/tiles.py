"""Writes long attention as a loop over tiles, whose scores stay in the cache.

A tile is some of the queries of one head of one sample. Short sequences would only pay for the
loop, so an If chooses by the length. Its other branch holds the same arithmetic on whole tensors,
and that is the form which the debugger reads.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import Use, name_of, operand, operator_of, sole_consumer
from eightfold.graph.qdq.reader import stored_array, stored_tensor
from eightfold.graph.qdq.writer import Writer

TILED_FROM = "eightfold.tiled_from"
"""A key in the metadata of the last node to tile. It names the first, which makes the scores."""
HEAD_SCALES = "eightfold.head_scales"
"""A key in the metadata of the Mul that gives each head's integer scores their scale."""

TILE_SCORES = 1 << 19  # Two megabytes. A quarter or four times as many took longer.
FEWEST_SCORES = 1 << 15  # In a head with fewer, a turn of the loop costs more than it saves.
_FEWEST_ROWS = 64  # Each tile packs all the keys again, which fewer rows would not pay for.
_ALL = 1 << 62
_IF = "/in_tiles"  # How the name of the If ends. Files hold it, so it never changes.


def tile_attention(writer: Writer) -> None:
    for last in [node for node in writer.graph if TILED_FROM in node.metadata_props]:
        first = writer.nodes[last.metadata_props[TILED_FROM]]
        nodes, result = _nodes_between(first, last), last.outputs[0]
        readers, outer, tiles = list(result.uses()), _Block(writer), _Tiles(writer, nodes, first)
        area = outer("Mul", outer.size(tiles.queries, 2), outer.size(tiles.keys, 3))
        # An empty batch has no tile.
        is_long = outer(
            "Greater",
            outer("Mul", area, outer("Sign", outer.size(tiles.queries, 0))),
            [FEWEST_SCORES],
        )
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
        queries, keys, values: The operands as they enter the nodes. The keys are transposed.
    """

    def __init__(self, writer: Writer, nodes: list[ir.Node], scores: ir.Node) -> None:
        self._writer, self._nodes, self._scores = writer, nodes, scores
        mixes = [node for node in nodes if node.op_type == "MatMul"][-1]
        entries = [self._entry(*x) for x in ((scores, 0), (scores, 1), (mixes, 1))]
        self.queries, self.keys, self.values = (operand(*x) for x in entries)
        self._entries, self._setup, self._body = entries, _Block(writer), _Block(writer)

    def branch(self) -> tuple[list[ir.Node], ir.Value]:
        setup, body = self._setup, self._body
        operands = {use: self._with_four_axes(use) for use in self._outer_uses()}
        shapes = {use: setup("Slice", setup("Shape", x), [0], [3]) for use, x in operands.items()}
        # Any operand may be broadcast over the batch or the heads.
        leading = setup("Slice", setup("Max", *shapes.values()), [0], [2])
        queries, keys = setup.size(self.queries, 2), setup.size(self.keys, 3)
        most_rows = setup("Max", setup("Div", [TILE_SCORES], keys), [_FEWEST_ROWS])
        count = setup.ceiling(queries, most_rows)
        rows = setup.ceiling(queries, count)
        # A loop's results need one shape, so the last tile overlaps the one before it.
        last_start = setup("Sub", queries, rows)

        # A tile's place is its sample, its head and its first row.
        grid, extent = setup.joined(leading, count), setup.joined([1, 1], rows)
        strides = setup.joined(setup("Mul", setup("Gather", grid, [1]), count), count, [1])
        turn, goes_on = (self._input(x) for x in (ir.DataType.INT64, ir.DataType.BOOL))
        place = body("Mul", body("Mod", body("Div", turn, strides), grid), extent)
        place = body("Min", place, setup.joined(leading, last_start))
        tiles = {}
        for use, whole in operands.items():
            is_cut = use not in self._entries[1:]  # Every tile reads all the keys and values.
            limits = shapes[use] if is_cut else setup("Min", shapes[use], [_ALL, _ALL, 1])
            starts = body("Mod", place, limits)  # This is 0 along an axis that is broadcast.
            ends = body("Add", starts, extent if is_cut else [1, 1, _ALL])
            tiles[use] = body("Slice", whole, starts, ends)
        results = [body("Identity", goes_on), self._copy_nodes(tiles, place)]
        results[0].type, results[0].shape = goes_on.type, goes_on.shape
        results[1].dtype = ir.DataType.FLOAT
        turns = setup("ReduceProd", grid, keepdims=0)
        graph = _subgraph(self._writer, body.nodes, [turn, goes_on], results)
        stacked = setup("Loop", turns, self._writer.store("tiles/go", True), body=graph)

        by_head = setup("Reshape", stacked, setup.joined(leading, [-1], setup.size(self.values, 3)))
        overlap = setup("Sub", setup("Mul", count, rows), queries)
        positions = setup("Range", 0, setup("Squeeze", queries), 1)
        is_in_last = setup("Greater", setup("Add", positions, [1]), last_start)
        skipped = setup("Mul", setup("Cast", is_in_last, to=ir.DataType.INT64), overlap)
        result = setup("Gather", by_head, setup("Add", positions, skipped), axis=2)
        return setup.nodes, result

    def _entry(self, product: ir.Node, index: int) -> Use:
        """Where a product's operand enters the nodes, which is at its DQ if it has one."""
        decoder = operand(product, index).producer()
        return (decoder, 0) if decoder and decoder in self._nodes else (product, index)

    def _outer_uses(self) -> Iterator[Use]:
        """The inputs from outside that differ from tile to tile."""
        for node in (x for x in self._nodes if HEAD_SCALES not in x.metadata_props):
            for index, value in enumerate(node.inputs):
                is_scalar = (stored := stored_tensor(value)) is not None and stored.size == 1
                is_outer = value is not None and value.producer() not in self._nodes
                if (node, index) in self._entries or (is_outer and not is_scalar):
                    yield node, index

    def _with_four_axes(self, use: Use) -> ir.Value:
        setup, value = self._setup, operand(*use)
        if use in self._entries:
            return value
        padded = setup.joined([1, 1, 1, 1], setup("Shape", value))
        return setup("Reshape", value, setup("Slice", padded, [-4], [_ALL]))

    def _input(self, kind: ir.DataType) -> ir.Value:
        return ir.val(self._writer.value_names.fresh("tile"), kind, [])

    def _copy_nodes(self, tiles: dict[Use, ir.Value], place: ir.Value) -> ir.Value:
        """Copy the nodes into the body, less two passes over the scores that Q and DQ can do."""
        body, copies = self._body, dict[ir.Value | None, Any]()
        after = sole_consumer(self._scores.outputs[0])
        is_scaled = after is not None and HEAD_SCALES in after.metadata_props
        for node in self._nodes:
            inputs = [tiles.get((node, i)) or copies.get(x, x) for i, x in enumerate(node.inputs)]
            result, before = node.outputs[0], operand(node).producer()
            if HEAD_SCALES in node.metadata_props or _scales_rows(node):
                copies[result] = inputs[0]
            elif after and is_scaled and result is self._scores.inputs[1]:
                # The keys' DQ takes the scale of this tile's head.
                by_head, step = (
                    np.asarray(stored_array(x.inputs[1])).ravel() for x in (after, node)
                )
                scales = self._writer.store("tiles/scales", by_head * step)
                inputs[1] = body("Gather", scales, body("Gather", place, 1))
                copies[result] = body(node.op_type, *inputs)
            elif before and before in self._nodes and _scales_rows(before):
                # The probabilities' Q takes a scale for each row.
                steps = body("Mul", copies[before.inputs[1]], inputs[1])
                copies[result] = body(node.op_type, inputs[0], body("Reshape", steps, [-1]), axis=2)
            else:
                copies[result] = body(node.op_type, *inputs, **node.attributes)
        last: ir.Value = copies[self._nodes[-1].outputs[0]]
        return last


def _scales_rows(node: ir.Node) -> bool:
    """Whether it divides the probabilities by each row's largest, for a Q."""
    return node.op_type == "Div" and operator_of(sole_consumer(node.outputs[0])) == "QuantizeLinear"
