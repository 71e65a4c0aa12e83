"""Rewrites that prepare attention for integer products, and for running in tiles.

Each brings a product's operands within ±1, so that placement can give them fixed ranges. What it
takes out of an operand comes back in float, on a tensor that is no larger.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.attention import RESHAPES, Attention
from eightfold.graph.editing import is_constant, operand, rank_of
from eightfold.graph.float_graph import Edit
from eightfold.graph.qdq.tiles import HEAD_SCALES, TILED_FROM
from eightfold.rewrites.base import Rewrite, Rewriter

_ALL_ROWS = 1 << 62
_HEADS = Edit("helper", "gives attention's heads an axis of their own")
_GUARDS = Edit("helper", "gives zeros to a query that sees no key")
_MASKS = Edit("helper", "finds out whether one row of a mask serves all queries")
_NORMALIZES = Edit("helper", "brings an operand of attention within ±1, or its result back")


def _attention(rewriter: Rewriter, scores: str) -> Attention:
    attention = Attention.of(rewriter.nodes[scores])
    assert attention is not None
    return attention


@dataclass(frozen=True, eq=False)
class MoveNanGuard(Rewrite):
    """Zeroes the NaN rows of attention's result, in place of those of its larger probabilities."""

    name = "move_nan_guard"
    scores: str

    def apply(self, rewriter: Rewriter) -> None:
        attention = _attention(rewriter, self.scores)
        assert attention.nan_guard is not None
        (test, choice), result = attention.nan_guard, attention.mixes.outputs[0]
        readers = list(result.uses())
        choice.outputs[0].replace_all_uses_with(operand(test))
        test.replace_input_with(0, result)
        choice.replace_input_with(2, result)
        rewriter.set_constant(choice, 1, np.zeros((), np.float32), "zero")
        test.outputs[0].shape = choice.outputs[0].shape = result.shape
        rewriter.reroute(result, choice.outputs[0], readers)
        rewriter.mark(choice, _GUARDS)


@dataclass(frozen=True, eq=False)
class ShortenMask(Rewrite):
    """Gives the `readers` only the first row of an additive `mask` whenever its rows are equal.

    Exporters repeat a padding mask for each query, and each head's tile would copy all of that.
    """

    name = "shorten_mask"
    mask: str
    readers: list[str]

    def apply(self, rewriter: Rewriter) -> None:
        nodes, name = [rewriter.nodes[x] for x in self.readers], f"{self.mask}/rows"
        uses = [
            (x, i)
            for x in nodes
            for i, value in enumerate(x.inputs)
            if value and value.name == self.mask
        ]
        mask, add, sizes = operand(*uses[0]), rewriter.add_sizes, rewriter.sizes
        ends = [rewriter.add_extreme(_MASKS, x, mask, -2, name) for x in ("ReduceMax", "ReduceMin")]
        differs = rewriter.add("Greater", ends, name)
        differs.dtype = ir.DataType.BOOL
        rewriter.mark(differs, _MASKS)
        unlike_keys = add("ReduceSum", add("Cast", differs, to=ir.DataType.INT64), keepdims=0)
        end = add("Add", add("Mul", add("Sign", unlike_keys), [_ALL_ROWS]), [1])
        short = rewriter.add_float(_MASKS, "Slice", [mask, sizes(0), end, sizes(-2)], name)
        for node, index in uses:
            node.replace_input_with(index, short)


@dataclass(frozen=True, eq=False)
class TileAttention(Rewrite):
    """Gives every step the axes (batch, heads, queries, keys), and marks them to be tiled.

    The `joined` nodes had the batch and the heads in one axis.
    """

    name = "tile_attention"
    scores: str
    heads: int
    joined: list[str]

    def apply(self, rewriter: Rewriter) -> None:
        attention = _attention(rewriter, self.scores)
        nodes, mixes = (attention.scores, *attention.steps, attention.mixes), attention.mixes
        for node in nodes:
            if node.op_type in RESHAPES:
                node.outputs[0].replace_all_uses_with(operand(node))
                rewriter.mark_folded([node], attention.softmax)
            elif node.name in self.joined:
                for index, value in enumerate(node.inputs):
                    is_inner = value is None or value.producer() in nodes
                    if value and not is_inner and rank_of(value) not in (0, 1, 2):
                        node.replace_input_with(index, self._with_heads(rewriter, value))
        for node in reversed(attention.steps):
            if node.op_type in RESHAPES:
                _remove_with_its_shape(node, attention)
            elif node.name in self.joined:
                node.outputs[0].shape = None
        attention.softmax.attributes["axis"] = ir.AttrInt64("axis", -1)
        if self.scores in self.joined:
            attention.scores.outputs[0].shape = None
        if mixes.name in self.joined:
            _join_heads(rewriter, mixes.outputs[0])
        mixes.metadata_props[TILED_FROM] = self.scores

    def _with_heads(self, rewriter: Rewriter, value: ir.Value) -> ir.Value:
        """Split the first of three axes. A mask that has one row there keeps one for the heads."""
        add = rewriter.add_sizes
        shape = add("Concat", [1, 1, 1], add("Shape", value), axis=0)
        first, last = add("Gather", shape, [-3]), add("Gather", shape, [-2, -1])
        heads = add("Max", add("Min", first, [self.heads]), [1])
        shape = add("Concat", add("Div", first, heads), heads, last, axis=0)
        result = rewriter.add("Reshape", [value, shape], f"{value.name}/heads")
        result.type = value.type
        rewriter.mark(result, _HEADS)
        return result


def _remove_with_its_shape(reshape: ir.Node, attention: Attention) -> None:
    graph, source = reshape.graph, reshape.inputs[-1]
    shape = source.producer() if source and not is_constant(source) else None
    assert graph is not None
    graph.remove(reshape, safe=True)
    reads_scores = shape and operand(shape).producer() in (attention.scores, *attention.steps)
    if shape and shape.op_type == "Shape" and reads_scores and not shape.outputs[0].uses():
        graph.remove(shape, safe=True)


def _join_heads(rewriter: Rewriter, result: ir.Value) -> None:
    name, readers, add = f"{result.name}/joined", list(result.uses()), rewriter.add_sizes
    shape = add("Concat", [-1], add("Gather", add("Shape", result), [2, 3]), axis=0)
    joined = rewriter.add_float(_HEADS, "Reshape", [result, shape], name)
    joined.shape, result.shape = result.shape, None
    rewriter.reroute(result, joined, readers)


@dataclass(frozen=True, eq=False)
class NormalizeScores(Rewrite):
    """q @ k becomes ((q / r) @ ((k - mean) * r / p)) * p, which Softmax cannot tell from it.

    The queries' `ranges` r and the keys' `mean` are by channel, and the `peaks` p by head.
    """

    name = "normalize_scores"
    scores: str
    ranges: Array
    mean: Array
    peaks: list[float]

    def apply(self, rewriter: Rewriter) -> None:
        attention = _attention(rewriter, self.scores)
        node, add = attention.scores, partial(_with_constant, rewriter)
        peaks = np.array(self.peaks, np.float32).reshape(-1, 1, 1)
        ranges, mean = (x.reshape(len(peaks), -1, 1) for x in (self.ranges, self.mean))
        keys = add("Sub", operand(node, 1), mean, f"{self.scores}/centered")
        node.replace_input_with(1, add("Mul", keys, ranges / peaks, f"{self.scores}/keys"))
        queries = add("Mul", operand(node), 1 / ranges.swapaxes(1, 2), f"{self.scores}/queries")
        node.replace_input_with(0, queries)
        # A float product takes a scalar factor for free, but an integer one would not.
        for step, factor in attention.scalings:
            peaks = peaks * np.float32(factor)
            rewriter.mark_folded([step], node)
            step.outputs[0].replace_all_uses_with(node.outputs[0])
            rewriter.graph.remove(step, safe=True)
        readers = list(node.outputs[0].uses())
        scaled = add("Mul", node.outputs[0], peaks, f"{self.scores}/by_head")
        rewriter.reroute(node.outputs[0], scaled, readers)
        rewriter.mark(node, Edit("scores"))
        node.outputs[0].consumers()[0].metadata_props[HEAD_SCALES] = ""


@dataclass(frozen=True, eq=False)
class NormalizeProbabilities(Rewrite):
    """P @ v becomes ((P / p) @ ((v - mean) / r)) * p * r + mean, where p is each row's largest.

    The `ranges` r and the `mean` are by channel. Probabilities that round to zero then count for
    the mean of the values, which loses far less than normalizing the rest again.
    """

    name = "normalize_probabilities"
    mixes: str
    heads: int
    ranges: Array
    mean: Array

    def apply(self, rewriter: Rewriter) -> None:
        node, name, add = rewriter.nodes[self.mixes], self.mixes, partial(_with_constant, rewriter)
        ranges, mean = (x.reshape(self.heads, 1, -1) for x in (self.ranges, self.mean))
        product, readers = node.outputs[0], list(node.outputs[0].uses())
        values = add("Sub", operand(node, 1), mean, f"{name}/centered")
        node.replace_input_with(1, add("Mul", values, 1 / ranges, f"{name}/values"))
        peaks = rewriter.add_extreme(_NORMALIZES, "ReduceMax", operand(node), -1, f"{name}/peaks")
        units = rewriter.add_float(_NORMALIZES, "Div", [operand(node), peaks], f"{name}/units")
        node.replace_input_with(0, units)
        rows = rewriter.add_float(_NORMALIZES, "Mul", [product, peaks], f"{name}/rows")
        result = add("Add", add("Mul", rows, ranges, f"{name}/channels"), mean, f"{name}/mean")
        result.shape = product.shape
        rewriter.reroute(product, result, readers)
        rewriter.mark(node, Edit("probabilities"))
        product.consumers()[0].metadata_props[TILED_FROM] = node.metadata_props.pop(TILED_FROM)


def _with_constant(
    rewriter: Rewriter, op_type: str, value: ir.Value, constant: Array, name: str
) -> ir.Value:
    by = rewriter.constant(f"{name}/by", constant.astype(np.float32))
    return rewriter.add_float(_NORMALIZES, op_type, [value, by], name)
