"""Integer attention: both products on integer kernels, in tiles that fit the cache.

One range for each operand would ruin it, so, much as in SageAttention (Zhang et al., 2025):

- the keys lose their mean, which Softmax ignores, and the values get theirs back afterwards;
- each channel of the queries and keys is balanced, by s = sqrt(range(k) / range(q)), and each head
  has its own scale;
- each channel of the values has its own scale, and so has each row of the probabilities.

The cost model chooses each attention's form here. `search/speed.py` then asks the judge.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.caution import Caution
from eightfold.algorithms.noise_model import Channels
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.config.resolution import Resolver
from eightfold.graph.attention import Attention, AttentionSize, operand_key
from eightfold.graph.editing import name_of, operand, operator_of
from eightfold.graph.qdq.tiles import FEWEST_SCORES
from eightfold.graph.shapes import Shapes
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.costs import AttentionForm, fastest_attention
from eightfold.placement.operators import activations, generates_tokens
from eightfold.quanters import AUTO, PerToken
from eightfold.rewrites.attention import (
    MoveNanGuard,
    NormalizeProbabilities,
    NormalizeScores,
    ShortenMask,
    TileAttention,
)
from eightfold.rewrites.base import recordable

_DEFAULTS = (AUTO, PerToken())  # The second is the default of a model that generates.
_SMALLEST_RANGE = float(np.finfo(np.float16).smallest_normal)  # The record holds float16.


@dataclass(frozen=True)
class SpeedUpAttention(Pass):
    """Gives each attention the form that the target's cost model finds fastest.

    Attributes:
        headroom: How much wider than in calibration each channel's range is.
        floor: No channel's range is less than this share of its head's median, since a channel
            that is quiet in calibration may not be on other data.
    """

    headroom: float = 1.15
    floor: float = 0.5

    def needs(self, draft: Draft) -> Watchlist:
        found = _with_forms(draft, lambda product: True)
        return Watchlist(attention={name_of(x.scores) for x, _, form in found if form.has_integers})

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        rules, reach = Resolver(draft.config, draft.graph.scopes), draft.placement.reach
        moments = draft.statistics.moments

        def may_be_integer(node: ir.Node) -> bool:
            is_reached = reach.attention(node) or not reach.trains
            has_ranges = (
                operand_key(node, 1) in moments and Caution.of(draft.statistics).fits_channels
            )
            return (
                has_ranges and is_reached and rules(name_of(node)).setting.activation in _DEFAULTS
            )

        found = list(_with_forms(draft, may_be_integer))
        for attention in _in_float(draft):
            if attention.nan_guard:
                yield MoveNanGuard(name_of(attention.scores))
        yield from _masks_to_shorten([(x, size) for x, size, _ in found], draft)
        for attention, size, form in found:
            shapes, scores = draft.shapes(), name_of(attention.scores)
            nodes = (attention.scores, *attention.steps, attention.mixes)
            joined = [name_of(x) for x in nodes if shapes and len(shapes.of(x.outputs[0])) == 3]
            is_centered = attention.ignores_key_means
            yield TileAttention(scores, size.heads, joined)
            if form.has_integers:
                queries, keys, values = (Channels.of(moments[x]) for x in attention.operand_keys)
            if form.scores:
                yield self._normalized_scores(scores, size.heads, queries, keys, is_centered)
            if form.probabilities:
                mean = recordable(values.mean)
                ranges = _storable(self._ranges(values, mean, size.heads))
                yield NormalizeProbabilities(name_of(attention.mixes), size.heads, ranges, mean)

    def _normalized_scores(
        self, scores: str, heads: int, queries: Channels, keys: Channels, is_centered: bool
    ) -> NormalizeScores:
        mean = recordable(keys.mean if is_centered else np.zeros_like(keys.mean))
        of_queries, of_keys = self._ranges(queries, 0, heads), self._ranges(keys, mean, heads)
        # A head's widest channel sets its scale. The others share what is spare between both sides.
        products = of_queries * of_keys
        ranges = _storable(of_queries * np.sqrt(products.max(axis=1, keepdims=True) / products))
        peaks = (ranges.reshape(heads, -1) * of_keys).max(axis=1).astype(np.float32)
        return NormalizeScores(scores, ranges, mean, peaks.tolist())

    def _ranges(self, seen: Channels, center: Array | float, heads: int) -> Array:
        """How far each channel may get from its `center`, with a row for each head."""
        ranges = np.maximum(seen.high - center, center - seen.low).reshape(heads, -1)
        floors = self.floor * np.median(ranges, axis=1, keepdims=True) + _SMALLEST_RANGE
        return np.asarray(self.headroom * np.maximum(ranges, floors))


def _masks_to_shorten(found: list[tuple[Attention, AttentionSize]], draft: Draft) -> Choices:
    """A rewrite for each computed mask that the heads share, and that has a row for each query."""
    readers: dict[str, list[str]] = {}
    for attention, size in found:
        shapes = draft.shapes()
        for step in (x for x in attention.before_softmax if x.op_type == "Add"):
            for value in activations(step).values():
                is_shared = shapes and shapes.of(value)[-3:] == (1, size.queries, size.keys)
                if is_shared and size.heads > 1:
                    readers.setdefault(name_of(value), []).append(name_of(step))
    return (ShortenMask(*each) for each in readers.items())


def _storable(ranges: Array) -> Array:
    return recordable(ranges.ravel().clip(_SMALLEST_RANGE))


def _in_float(draft: Draft) -> list[Attention]:
    """The attention that this pass may change: that of a default config, with no site inside."""
    graph, plan, config = draft.graph.graph, draft.plan, draft.config
    # A decoder's steps have one query each, and its cache would be rounded again in every one.
    if (
        draft.target.costs.attention is None
        or config.activation not in _DEFAULTS
        or generates_tokens(graph)
    ):
        return []
    floats = {layer.name for layer in plan.layers if layer.status == "float"}
    return [
        x
        for x in Attention.all_in(graph)
        if floats.issuperset(map(name_of, (x.scores, x.softmax, x.mixes)))
        and not any(plan.output_site(node.outputs[0].name) for node in (*x.steps, x.mixes))
    ]


def _with_forms(
    draft: Draft, may_be_integer: Callable[[ir.Node], bool]
) -> Iterator[tuple[Attention, AttentionSize, AttentionForm]]:
    """The attention that gains from tiles, each with its sizes and its fastest form."""
    found, costs = _in_float(draft), draft.target.costs
    if not (found and (shapes := draft.shapes())):
        return
    for attention in found:
        size = _size_of(attention, shapes)
        if size is None or size.queries * size.keys <= FEWEST_SCORES:
            continue
        # The mean of the values comes back whole, so the probabilities must sum to one.
        are_whole = not attention.after_softmax or attention.nan_guard is not None
        allowed = may_be_integer(attention.scores), are_whole and may_be_integer(attention.mixes)
        forms = [AttentionForm(True, *x) for x in product(*({False, each} for each in allowed))]
        if size.heads > 1 and not all(
            _has_heads_after_batch(x, shapes) for x in attention.operands
        ):
            forms = [AttentionForm(tiled=True)]
        if (form := fastest_attention(size, forms, costs)).tiled:
            yield attention, size, form


def _has_heads_after_batch(value: ir.Value, shapes: Shapes) -> bool:
    """Whether an operand surely has the heads of each sample side by side.

    One sample cannot show that where both share an axis, and the other order would give each head
    another's ranges.
    """
    if len(shapes.of(value)) == 4:
        return True
    node = value.producer()
    while node and operator_of(node) in ("Div", "Mul", "Transpose"):
        node = next(iter(activations(node).values())).producer()
    if node is None or operator_of(node) != "Reshape":
        return False
    # The heads come straight out of the channels, or from the axis that they were split into.
    if len(shapes.of(operand(node))) == 3:
        return shapes.of(operand(node))[-1] > shapes.of(node.outputs[0])[-1]
    turn = operand(node).producer()
    order = turn.attributes.get_ints("perm", ()) if turn else ()
    return tuple(order[:2]) == (0, 2)


def _size_of(attention: Attention, shapes: Shapes) -> AttentionSize | None:
    """Its sizes, unless a step does more to the scores' axes than join the heads with the batch."""
    queries, keys, values = map(shapes.of, attention.operands)
    heads = attention.heads(values)
    if heads is None or not queries[:-2] == keys[:-2] == values[:-2] or len(queries) != len(keys):
        return None
    batch, matrix = math.prod(values[:-2]) // heads, (queries[-2], keys[-1])
    layouts = [(batch, heads, *matrix), (batch * heads, *matrix)]
    flat = (batch * heads * matrix[0], matrix[1])  # Before opset 13, Softmax takes a matrix.
    for node in attention.steps:
        shape = shapes.of(node.outputs[0])
        if shape not in layouts and (shape != flat or node.op_type not in ("Flatten", "Softmax")):
            return None
    rank = len(shapes.of(attention.softmax.outputs[0]))
    if attention.softmax.attributes.get_int("axis", -1) not in (-1, rank - 1):
        return None
    steps = len(attention.before_softmax) - len(attention.scalings) + 2  # Softmax counts twice.
    return AttentionSize(heads, *matrix, queries[-1], values[-1], steps)
