"""What it takes to run a whole model in integers: plainer operators, and ranges for masks.

These passes serve a target that allows no float, and 16-bit activations on one that has their
kernels.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.errors import ModelError
from eightfold.graph.attention import HIDING_SCORE, Attention
from eightfold.graph.curves import curves_from, layout_of
from eightfold.graph.editing import constant_of, input_of, is_constant, is_float, name_of, operand
from eightfold.graph.states import cell_tensors
from eightfold.graph.weights import PRODUCTS, RECURRENT
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.operators import NORMALIZATIONS
from eightfold.placement.probabilities import Covering
from eightfold.quanters import Auto, FixedRange
from eightfold.rewrites.activations import Canonicalize
from eightfold.rewrites.masks import DropNanGuard, LimitMasks
from eightfold.rewrites.recurrence import UnrollRecurrence, can_unroll
from eightfold.rewrites.steps import PadByConvolution, SpellGelu, SpellNormalization

MOST_UNROLLED_STEPS = 256
# A score that is this far below all the others gets less than a 16-bit step of probability.
_HIDING_MARGIN = 12.0
_BEFORE_SOFTMAX = (
    *("Add", "Cast", "Concat", "Div", "Expand", "Flatten", "Max", "Mul", "Reshape", "Slice"),
    *("Squeeze", "Sub", "Tile", "Transpose", "Unsqueeze", "Where"),
)


@dataclass(frozen=True)
class SimplifyForIntegers(Pass):
    """Limits masks, and joins each GELU into one operator where the target has its kernel."""

    before_calibration, uses_data = True, False

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        if not draft.target.integers_only:
            return
        graph = draft.graph.graph
        if filled := [name_of(x) for x in _nodes_before_softmaxes(graph) if _has_fill(x)]:
            yield LimitMasks(filled)
        for attention in list(Attention.all_in(graph)):
            if attention.nan_guard:
                yield DropNanGuard(name_of(attention.nan_guard[1]))
        if "Gelu" in draft.target.kernels:
            yield from (Canonicalize("gelu", x) for x in _gelus(graph) if len(x) > 1)


@dataclass(frozen=True)
class SpellOutOperators(Pass):
    """Spells out the normalizations, GELUs and recurrent layers that have no integer kernel.

    Training has no quantizers inside an operator, so it could not give the steps their ranges.
    """

    before_calibration, uses_data, trains = True, False, False

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        target, graph = draft.target, draft.graph.graph
        if not target.integers_only:
            return
        if "Gelu" not in target.kernels:
            yield from map(SpellGelu, _gelus(graph))
        for node in list(graph):
            if node.op_type in NORMALIZATIONS and node.op_type not in target.kernels:
                yield SpellNormalization(name_of(node))
            elif node.op_type in RECURRENT and can_unroll(node) and (count := _steps(node, draft)):
                yield UnrollRecurrence(name_of(node), count)
            elif node.op_type == "Pad" and "Pad" in target.kernels:
                yield from _channel_padding(node)


@dataclass(frozen=True)
class RangeMasks(Pass):
    """Sets the ranges around a Softmax's mask, which calibration cannot tell.

    The data may have no padding, and statistics leave out what it has. Masked scores saturate just
    below the real ones, so the fill costs those little precision.
    """

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        ranges = _mask_ranges(draft) if draft.target.integers_only else {}
        for site in draft.plan.sites:
            if site.tensor in ranges and isinstance(site.quanter, Auto):
                yield replace(site, quanter=FixedRange(*ranges[site.tensor], bits=site.format.bits))


@dataclass(frozen=True)
class LimitCells(Pass):
    """Lets an LSTM's cell saturate at `limit`, as TFLite's `cell_clip` does.

    A few cells count up without end, and a range for those would leave no bits for the others.
    """

    limit: float = 16

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        cells = cell_tensors(draft.graph.graph) if draft.target.integers_only else ()
        for site in draft.plan.sites:
            if site.tensor in cells and isinstance(site.quanter, Auto | Covering):
                seen = draft.statistics[site.tensor]
                if max(-seen.low, seen.high) > self.limit:
                    quanter = FixedRange(-self.limit, self.limit, bits=site.format.bits)
                    yield replace(site, quanter=quanter)


def refuse_rolled_recurrence(draft: Draft) -> None:
    """For a target that has no loops, say why a recurrent layer was not unrolled."""
    for node in (x for x in draft.graph.graph if x.op_type in RECURRENT):
        if draft.placement.reach.trains:
            why = "training has no quantizers inside it. Use `quantize`"
        elif not can_unroll(node):
            why = "it has sequence lengths, peepholes, a clip or a rare activation. Drop those"
        else:
            why = (
                f"its sequence has no fixed length of up to {MOST_UNROLLED_STEPS} steps. Export "
                "one step, with the state as inputs and outputs"
            )
        raise ModelError(
            f"{draft.target.name!r} runs a recurrent layer unrolled, but {node.name!r} cannot be: "
            f"{why}, or choose the target 'litert'."
        )


def _gelus(graph: ir.Graph) -> list[list[str]]:
    """The names of the nodes of each GELU, exact or approximate."""
    sources = (value for node in graph for value in node.outputs)
    curves = (curve for value in sources for curve in curves_from(value))
    return [[*map(name_of, curve.nodes)] for curve in curves if curve.is_gelu()]


def _steps(node: ir.Node, draft: Draft) -> int | None:
    """The length of a recurrent layer's sequence, if it is known and short enough to unroll."""
    axis, stated = node.attributes.get_int("layout", 0), operand(node).shape
    count = stated[axis] if stated else None
    if not isinstance(count, int) and (shapes := draft.shapes()):
        count = shapes.known.get(name_of(operand(node)), (None, None))[axis]
    return count if isinstance(count, int) and count <= MOST_UNROLLED_STEPS else None


def _channel_padding(pad: ir.Node) -> Choices:
    """A rewrite for the Pad, if all that it does is to give an image more channels of zeros."""
    amounts, fill, axes = (input_of(pad, index) for index in (1, 2, 3))
    sizes, layout = constant_of(amounts), layout_of(operand(pad))
    is_zero = fill is None or (is_constant(fill) and not np.asarray(constant_of(fill)).any())
    if sizes is None or layout is None or axes or not is_zero or sizes.size != 8:
        return
    before, after = sizes[1::4].tolist()
    is_constant_mode = pad.attributes.get_string("mode", "constant") == "constant"
    if is_constant_mode and abs(sizes).sum() == before + after:
        yield PadByConvolution(name_of(pad), layout[1], before, after)


def _has_fill(node: ir.Node) -> bool:
    constants = (constant_of(x) for x in node.inputs if is_float(x))
    return any(x is not None and abs(x).max(initial=0) >= -HIDING_SCORE for x in constants)


def _nodes_before_softmaxes(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that scale, mask and move scores on their way to a Softmax, in graph order."""
    found = {node for node in graph if node.op_type == "Softmax"}
    for node in reversed(graph):
        is_read = node.outputs and not found.isdisjoint(node.outputs[0].consumers())
        if is_read and node.op_type in _BEFORE_SOFTMAX and is_float(node.outputs[0]):
            found.add(node)
    return [node for node in graph if node in found and node.op_type != "Softmax"]


def _float_operands(node: ir.Node) -> Iterator[ir.Value]:
    return (x for x in node.inputs if x and is_float(x) and not is_constant(x))


def _mask_ranges(draft: Draft) -> dict[str, tuple[float, float]]:
    def seen(value: ir.Value) -> tuple[float, float]:
        extremes = draft.statistics.extremes.get(name_of(value))
        return (float(extremes.overall[0]), float(extremes.overall[1])) if extremes else (0, 0)

    nodes = _nodes_before_softmaxes(draft.graph.graph)
    scores = {x for node in draft.graph.graph if node.op_type in PRODUCTS for x in node.outputs}
    masked: dict[ir.Value, tuple[float, float]] = {}
    for node in nodes:
        operands, result = list(_float_operands(node)), node.outputs[0]
        own = [x for x in operands if x in scores]
        scores.update([result] if own else ())
        if _has_fill(node) or any(x in masked for x in operands):
            if own and own[0] in masked:
                low = masked[own[0]][0]
            else:
                low = seen(own[0])[0] - _HIDING_MARGIN if own else HIDING_SCORE
            masked[result] = low, max(seen(result)[1], 0)
    # What a fill is computed from is a flag: 0 or 1.
    flags = {x for node in nodes if _has_fill(node) for x in _float_operands(node)}
    for node in reversed(nodes):
        if node.outputs[0] in flags and node.outputs[0] not in scores:
            flags.update(_float_operands(node))
    for value in flags - scores - masked.keys():
        masked[value] = min(seen(value)[0], 0), max(seen(value)[1], 1)
    return {name_of(value): bounds for value, bounds in masked.items()}
