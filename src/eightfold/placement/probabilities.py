"""Ranges around a model's final Sigmoid or Softmax, which calibration alone would make too narrow.

A wake word that is calibrated on clips without the word shows only low logits, and probabilities
near zero. Ranges that fit those would keep it from ever firing. So the probabilities get the whole
range of their function, and the logits at least the span in which that function still moves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mode
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Format
from eightfold.graph.curves import largest_logit
from eightfold.graph.editing import (
    clamp_bounds,
    constant_of,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.folding import SMALLEST_SENTINEL
from eightfold.graph.weights import Weights
from eightfold.placement.operators import OPERATORS, Role, activations, data_inputs, operator_for
from eightfold.placement.target import Target
from eightfold.plan import Plan, Site
from eightfold.quanters import Auto, FixedRange, QuanterFactory
from eightfold.quanters.base import Range
from eightfold.statistics import Observation

_UNLIMITED = (-np.inf, np.inf)
_ARITHMETIC: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
}
# The operators whose results lie within the range of their inputs.
_KEEPING_RANGE = {
    *(name for name, x in OPERATORS.items() if x.role in (Role.PASSES, Role.JOINS, Role.CLAMPS)),
    *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Identity", "ReduceMax", "ReduceMean"),
}


class _Span(NamedTuple):
    """What a range must cover: `low..high`, and `margin` beyond a typical sample's extremes."""

    low: float = 0
    high: float = 0
    margin: float = 0


class _Head(NamedTuple):
    """A final activation function, such as Sigmoid, with the ranges that it needs.

    Attributes:
        logits: The span of inputs over which it is not saturated, in units of `largest_logit`.
        result: The range of its result, if that is bounded.
        kernel: The operator whose kernel has the same fixed grid, where a target has one.
    """

    logits: _Span
    result: Range | None = None
    kernel: str = ""


# Softmax ignores a shift, so no fixed span suits it. A class takes over by rising above the usual
# winner, or because the others fall below the usual loser. The more that the logits varied in
# calibration, the less this adds to their range.
_HEADS = {
    "Sigmoid": _Head(_Span(-1, 1), (0, 1), "Sigmoid"),
    "HardSigmoid": _Head(_Span(-0.5, 0.5), (0, 1), "HardSigmoid"),
    "Softmax": _Head(_Span(margin=1), (0, 1), "Sigmoid"),
    "LogSoftmax": _Head(_Span(margin=1)),
}
# A final Tanh often gives a small signal, such as audio, and its whole span would cost that many
# codes. So it counts only where the model's outputs are rounded anyway.
_HEADS_WITH_INTEGER_IO = {**_HEADS, "Tanh": _Head(_Span(-0.5, 0.5), (-1, 1), "Tanh")}


@dataclass(frozen=True, repr=False, eq=False)
class Covering(QuanterFactory):
    """Min-max, widened to `span`, but not past the `limits` of a clamp before the tensor.

    It is not an `Auto`, so no pass rescales the tensor. Training only ever widens the range.
    """

    span: _Span
    limits: Range
    needs_histogram = False
    tracking = "maximum"

    def choose_range(self, seen: Observation, format: Format) -> Range:
        usual_low, usual_high = seen.extremes.total / seen.extremes.samples
        low = max(min(self.span.low, usual_low - self.span.margin), self.limits[0])
        high = min(max(self.span.high, usual_high + self.span.margin), self.limits[1])
        return min(seen.low, low), max(seen.high, high)


def uncapped(
    sites: Sequence[Site], graph: ir.Graph, target: Target, has_integer_io: bool
) -> Iterator[Site]:
    """Yield the sites, with wider ranges on the `Auto` ones around a final Sigmoid or Softmax."""
    if not sites:
        return
    heads = _HEADS_WITH_INTEGER_IO if has_integer_io else _HEADS
    # A rule may give a few sites another width.
    bits = mode([site.format.bits for site in sites])
    results, on_grid = _probability_ranges(graph, heads, target, bits)
    tail = _tensors_after_last_layer(graph, heads, results)
    spans = _required_logit_ranges(graph, heads, tail, largest_logit(bits))
    spans |= {value: _Span(*results[value]) for value in tail if value in results}
    values = {name_of(value): value for value in spans}
    # An input site matters only if its reader is on the way from the logits to an output.
    readers = {
        name_of(node) for node in graph if any(x in spans or x in tail for x in node.outputs)
    }
    for site in sites:
        value, auto = values.get(site.tensor), site.quanter
        is_on_the_way = not site.edges or any(name in readers for name, _ in site.edges)
        if value is None or not is_on_the_way or not isinstance(auto, Auto) or site.format.dynamic:
            yield site
        elif value in on_grid:
            yield replace(site, quanter=FixedRange(*results[value], **auto.settings()))
        else:
            yield replace(site, quanter=Covering(spans[value], _limits(value), **auto.settings()))


def has_uncapped_logits(plan: Plan | None) -> bool:
    """Whether the plan widened any logit range, which a new global quanter would undo."""
    return plan is not None and any(isinstance(site.quanter, Covering) for site in plan.sites)


def _probability_ranges(
    graph: ir.Graph, heads: Mapping[str, _Head], target: Target, bits: int
) -> tuple[dict[ir.Value, Range], set[ir.Value]]:
    """The ranges that final activations imply downstream, and the tensors on their fixed grid."""
    ranges: dict[ir.Value, Range] = {}
    on_grid: set[ir.Value] = set()
    for node in graph:
        name, inputs = operator_of(node), list(activations(node).values())
        known = [ranges[value] for value in inputs if value in ranges]
        if (head := heads.get(name)) and head.result:
            kernel = target.kernels.get(head.kernel)
            ranges[node.outputs[0]] = (kernel and kernel.fixed_range(bits)) or head.result
            on_grid.add(node.outputs[0])
        elif known and name in _KEEPING_RANGE:
            ranges |= dict.fromkeys(node.outputs, (np.min(known).item(), np.max(known).item()))
            if on_grid.issuperset(data_inputs(node).values()) and not clamp_bounds(node):
                on_grid.update(node.outputs)
        elif known and name in _ARITHMETIC:
            operands = operand(node, 0), operand(node, 1)
            first, second = (ranges.get(x) or _range_of_constant(x) for x in operands)
            if first and second and (name != "Div" or second[0] * second[1] > 0):
                ends = _ARITHMETIC[name].outer(first, second)
                ranges[node.outputs[0]] = float(ends.min()), float(ends.max())
    return ranges, on_grid


def _tensors_after_last_layer(
    graph: ir.Graph, heads: Mapping[str, _Head], results: Mapping[ir.Value, Range]
) -> set[ir.Value]:
    """The tensors that reach an output with no layer, no head and no gating on the way."""
    tail = set(graph.outputs)
    for node in reversed(graph):
        name, inputs = operator_of(node), list(activations(node).values())
        is_layer = operator_for(node).role is Role.WEIGHTED or Weights.all_of(node)
        are_probabilities = all(x in results and results[x][0] >= 0 for x in inputs)
        is_gating = name == "Mul" and len(inputs) == 2 and not are_probabilities
        is_end = is_layer or is_gating or name in (*heads, "Einsum", "Shape")
        if not is_end and not tail.isdisjoint(node.outputs):
            tail.update(inputs)
    return tail


def _required_logit_ranges(
    graph: ir.Graph, heads: Mapping[str, _Head], tail: set[ir.Value], unit: float
) -> dict[ir.Value, _Span]:
    """The span that each logit tensor must cover, from the final activations back to the layers."""
    spans: dict[ir.Value, _Span] = {}
    for node in reversed(graph):
        needs = [need for x in node.outputs if x in spans for need in _input_spans(node, spans[x])]
        if (head := heads.get(operator_of(node))) and node.outputs[0] in tail:
            needs.append((operand(node), _Span(*(unit * x for x in head.logits))))
        for value, (low, high, margin) in needs:
            if value.producer():
                old = spans.get(value, _Span())
                spans[value] = _Span(
                    min(old.low, low), max(old.high, high), max(old.margin, margin)
                )
    return spans


def _input_spans(node: ir.Node, span: _Span) -> list[tuple[ir.Value, _Span]]:
    """What the node's inputs must cover, so that its result can cover `span`."""
    name, inputs = operator_of(node), list(activations(node).values())
    if name in _KEEPING_RANGE:
        return [(value, span) for value in inputs]
    if name in ("Add", "Sub") and len(inputs) == 2:  # A branch with other readers is no logit.
        return [(value, span) for value in inputs if sole_consumer(value)]
    if name not in _ARITHMETIC or len(inputs) != 1 or (line := _as_affine(node)) is None:
        return []
    gain, (least, most) = line
    low = high = margin = 0.0
    if span.low < span.high:
        low, high = sorted([(span.low - most) / gain, (span.high - least) / gain])
    if span.margin:  # Softmax ignores a common shift, so only the biases' spread counts.
        margin = (span.margin + most - least) / abs(gain)
    return [(inputs[0], _Span(low, high, margin))]


def _as_affine(node: ir.Node) -> tuple[float, Range] | None:
    """The slope and range of shifts of a node that is affine: a scalar multiply, or a bias."""
    ((index, _),) = activations(node).items()
    if (constant := _range_of_constant(operand(node, 1 - index))) is None:
        return None
    least, most = constant
    # The affines are keyed by the operator, and by which of its inputs is the activation.
    lines = {
        ("Add", index): (1.0, constant),
        ("Sub", 0): (1.0, (-most, -least)),
        ("Sub", 1): (-1.0, constant),
    }
    if least == most != 0:
        lines |= {("Mul", index): (most, (0, 0)), ("Div", 0): (1 / most, (0, 0))}
    return lines.get((node.op_type, index))


def _range_of_constant(value: ir.Value) -> Range | None:
    constant = constant_of(value)
    if constant is None or not constant.size or not np.abs(constant).max() < SMALLEST_SENTINEL:
        return None
    return float(constant.min()), float(constant.max())


def _limits(value: ir.Value) -> Range:
    """The bounds of the Relu or Clip that all of the tensor's values come from, if there is one."""
    node = value.producer()
    if node is None or operator_of(node) not in _KEEPING_RANGE or node.op_type == "Concat":
        return _UNLIMITED
    return clamp_bounds(node) or _limits(operand(node))
