"""The shapes of a graph's tensors for one call: those that it states, or those of a real run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.attention import Attention
from eightfold.graph.control_flow import is_marker
from eightfold.graph.editing import (
    Editor,
    input_of,
    is_constant,
    is_float,
    name_of,
    operator_of,
    rank_of,
    values_by_name,
)
from eightfold.graph.session import Session
from eightfold.graph.weights import PRODUCTS, Weights


def planar_convolutions(graph: ir.Graph) -> list[ir.Node]:
    """The two-dimensional convolutions that have constant weights."""
    convolutions = (x for x in graph if operator_of(x) == "Conv" and Weights.of(x))
    return [node for node in convolutions if rank_of(node.inputs[1]) == 4]


@dataclass(frozen=True)
class Shapes:
    """The shapes of a graph's float tensors, by name."""

    known: Mapping[str, tuple[int, ...]]

    @classmethod
    def stated(cls, graph: ir.Graph) -> Shapes | None:
        """The shapes at a batch of one, if the graph fixes the other sizes of its products."""
        known = {}
        for name, value in values_by_name(graph).items():
            sizes = [n if isinstance(n, int) and n > 0 else None for n in value.shape or ()]
            if value.shape is not None and all(sizes[1:]):
                known[name] = tuple(n or 1 for n in sizes)
        for value in (x for each in Attention.all_in(graph) for x in each.operands):
            if value.shape and len(value.shape) == 3 and not value.shape.is_static():
                return None  # Its first axis holds the heads too.
        products = [node for node in graph if operator_of(node) in PRODUCTS]
        products += [node for x in Attention.all_in(graph) for node in x.steps]
        tensors = (x for node in products for x in (*node.inputs[:2], node.outputs[0]))
        are_known = all(x.name in known for x in tensors if is_float(x) and x)
        return cls(known) if are_known else None

    @classmethod
    def measured(cls, model: ir.Model, feeds: Mapping[str, Array]) -> Shapes:
        model = model.clone()
        values = [x for x in values_by_name(model.graph).values() if is_float(x)]
        marked = {x for node in model.graph if is_marker(node) for x in node.outputs}
        values = [x for x in values if not (is_constant(x) or x in marked)]
        editor = Editor(model.graph)
        probes = [editor.add("Shape", [x], f"{x.name}/shape") for x in values]
        for probe in probes:
            probe.dtype = ir.DataType.INT64
        found = Session(model, [name_of(x) for x in probes], threads=1, lean=True)(feeds)
        return cls({name_of(x): tuple(y.tolist()) for x, y in zip(values, found, strict=True)})

    def of(self, value: ir.Value | None) -> tuple[int, ...]:
        """A tensor's shape. One that is not known, such as a rewrite's, has its input's."""
        while value is not None and value.name not in self.known:
            if value.const_value is not None:
                return tuple(value.const_value.shape.numpy())
            node = value.producer()
            value = input_of(node, 0) if node else None
        return () if value is None else self.known[name_of(value)]
