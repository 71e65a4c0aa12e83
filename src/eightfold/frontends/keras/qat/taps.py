"""Finds the tap (a hook in a layer's call), if any, for each quantized tensor and weight."""

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import IN_ATTENTION, is_time_distributed
from eightfold.frontends.keras.qat.kernels import origin_of_kernel
from eightfold.frontends.keras.registry import lowering_for
from eightfold.frontends.keras.tracer import Call
from eightfold.graph.editing import clamp_bounds, name_of, operand, sole_consumer
from eightfold.plan import Edge


@dataclass(frozen=True)
class Point:
    """A tap's location. With `clamp`, it precedes a ReLU with those limits."""

    call: Call
    name: str
    clamp: tuple[float, float] | None = None
    channel_axes: tuple[int, ...] = ()

    @property
    def weight(self) -> str:
        """The attribute path of the tapped weight."""
        return self.name.partition(":")[2]


class Taps:
    """The taps of a traced model, keyed by node and tensor names, which survive folding.

    Version 1 of the QAT model tapped no computed kernel, and nothing inside TimeDistributed.
    `as_first_released` keeps to those taps; `goes_further` says whether this model has others.
    """

    def __init__(self, lowered: Lowered, as_first_released: bool = False) -> None:
        self.outputs: dict[str, Point] = {}
        self.edges: dict[Edge, Point] = {}
        self.weights: dict[str, Point] = {}
        self.logits: dict[str, Point] = {}  # The tap on each sigmoid's input, by node name.
        self.products: dict[str, Call] = {}  # The attention layer's call, by a MatMul's name.
        self.goes_further = False
        self._lowered, self._as_first_released = lowered, as_first_released
        taps = [
            (Point(call, name), tensor.value)
            for call, name, tensor in lowered.tracer.taps
            if tensor.value.graph is not None and self._is_tappable(call)
        ]
        for point, value in taps:
            if point.name == "logit":
                readers = (x for x in value.consumers() if lowered.owners.get(x) is point.call)
                self.logits |= {name_of(x): point for x in readers}
        attending = {
            point.call
            for point, _ in taps
            if point.name == f"{IN_ATTENTION}result" and len(point.call.taps[point.name].shape) == 4
        }
        for node, call in lowered.owners.items():
            if call in attending and node.op_type == "MatMul" and node.graph is not None:
                self.products[name_of(node)] = call
        taps = [tap for tap in taps if not tap[0].name.startswith(("logit", IN_ATTENTION))]
        # Later entries overwrite earlier ones, so inner calls and the most direct taps win.
        for point, value in reversed(taps):
            if not _is_input_tap(point) and (clamp := sole_consumer(value)) and clamp_bounds(clamp):
                self.outputs[name_of(clamp.outputs[0])] = replace(point, clamp=clamp_bounds(clamp))
        for point, value in sorted(
            taps, key=lambda tap: (_is_input_tap(tap[0]), len(tap[0].call.chain()))
        ):
            self._add_edge_taps(point, value)
        # The first tap that sees a tensor serves all its readers.
        for point, value in reversed(taps):
            if not _is_input_tap(point) and not _is_passed_through_input(point, value):
                self._add_output_tap(point, value)
        for node, (kernel, axes) in lowered.tracer.builder.kernels.items():
            if node.graph is not None:
                self._add_weight_tap(node, kernel, axes)

    def _add_edge_taps(self, point: Point, value: ir.Value) -> None:
        within = None if point.name.startswith("output") else point.call
        edges = list(self._lowered.edges_from(value, within))
        if _is_input_tap(point):
            has_all_readers = len(edges) == len(list(self._lowered.edges_from(value)))
            if has_all_readers and not value.is_graph_output():
                self._add_output_tap(point, value)
        elif len(edges) > 1 and point.name.startswith("output"):
            return
        self.edges |= {(name_of(node), index): point for node, index in edges}

    def _add_output_tap(self, point: Point, value: ir.Value) -> None:
        self.outputs[name_of(value)] = point
        self.outputs[name_of(origin_of(value, self._lowered))] = point

    def _add_weight_tap(self, node: ir.Node, kernel: Any, axes: tuple[int, ...]) -> None:
        call = self._lowered.owners.get(node)
        if call and self._is_tappable(call) and not lowering_for(call.operation):
            origin = origin_of_kernel(call.operation, kernel, axes)
            if origin and (origin.is_plain or self._request_post_v1_tap()):
                point = Point(call, f"weight:{origin.path}", channel_axes=origin.channel_axes)
                self.weights[name_of(node)] = point

    def _is_tappable(self, call: Call) -> bool:
        is_wrapped = any(is_time_distributed(outer.operation) for outer in call.chain()[:-1])
        return not call.sealed and (not is_wrapped or self._request_post_v1_tap())

    def _request_post_v1_tap(self) -> bool:
        self.goes_further = True
        return not self._as_first_released


def origin_of(value: ir.Value, lowered: Lowered) -> ir.Value:
    """The tensor before the layout nodes that made `value`, as long as it has one reader."""
    while (node := value.producer()) and node.op_type != "Pad" and lowered.is_inner_layout(node):
        if sole_consumer(operand(node)) is not node:
            break
        value = operand(node)
    return value


def _is_passed_through_input(point: Point, value: ir.Value) -> bool:
    """Whether `value` is one of the call's own inputs, which other layers may read too."""
    inputs = (tensor for name, tensor in point.call.taps.items() if name.startswith("input"))
    return any(tensor.value is value for tensor in inputs)


def _is_input_tap(point: Point) -> bool:
    return point.name.startswith("input")
