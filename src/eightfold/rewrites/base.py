"""`Rewrite`, the `Rewriter` that applies one, and the record of rewrites that a file carries."""

from __future__ import annotations

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import ModelError, check_version
from eightfold.graph.editing import Editor, name_of
from eightfold.graph.float_graph import Edit, FloatGraph, Fold
from eightfold.graph.weights import Weights
from eightfold.statistics import Statistics

FORMAT_VERSION = 3
METADATA_KEY = "eightfold.rewrites"
MISFITS = (AssertionError, LookupError, RecursionError, TypeError, ValueError)
"""What applying a stored rewrite can raise on a graph that it was not made for."""

_AXES_AS_INPUT = 18  # The opset from which ReduceMax takes its axes as an input.
_SIZES = "ef"  # Such nodes are many, so a longer name would show in the size of a small file.
_BY_NAME: dict[str, type[Rewrite]] = {}


@dataclass(frozen=True, eq=False)
class Rewrite(ABC):
    """One change to a float graph and its statistics. Its fields are names, numbers and arrays.

    It keeps the names of the nodes that stay, and the model's function up to quantization error.

    Attributes:
        name: What the record calls it, which must never change, nor may the names of its fields.
            The debugger and QAT replay every rewrite that has a name. One without a name makes up
            for rounding, so it is a part of the error that the debugger measures.
    """

    name: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if cls.name:
            _BY_NAME[cls.name] = cls

    @property
    def needs_placement(self) -> bool:
        """Whether placement must run again, as it must after nodes are added or removed."""
        return True

    @abstractmethod
    def apply(self, rewriter: Rewriter) -> None:
        """Edit the rewriter's graph, and bring its statistics up to date."""


class Rewriter(Editor):
    """A graph editor that also records each new node's role, for placement."""

    def __init__(self, graph: FloatGraph, statistics: Statistics | None = None) -> None:
        super().__init__(graph.graph)
        self.float_graph, self.statistics = graph, statistics or Statistics("")
        self.nodes = {name_of(node): node for node in graph.graph}

    def node(self, *arguments: Any, **attributes: Any) -> ir.Node:
        node = super().node(*arguments, **attributes)
        self.nodes[name_of(node)] = node
        return node

    def weights(self, layer: str) -> Weights:
        weights = Weights.of(self.nodes[layer])
        assert weights is not None
        return weights

    def mark(self, item: ir.Node | ir.Value, edit: Edit) -> None:
        """Note the role of a node, or of the node that makes a tensor."""
        node = item if isinstance(item, ir.Node) else item.producer()
        assert node is not None
        graph = self.float_graph
        graph.edits[name_of(node)] = edit
        if edit.host in graph.scopes:
            # A part inherits its host node's rules, except those that target one of the inputs.
            scopes = graph.scopes[edit.host]
            graph.scopes[name_of(node)] = tuple(replace(x, entries={}) for x in scopes)

    def add_float(
        self, edit: Edit, op_type: str, inputs: Sequence[ir.Value], name: str, **attributes: Any
    ) -> ir.Value:
        """Add a node with this role and a float result, and return that result."""
        result = self.add(op_type, inputs, name, **attributes)
        result.dtype = ir.DataType.FLOAT
        self.mark(result, edit)
        return result

    def add_extreme(
        self, edit: Edit, op_type: str, value: ir.Value, axis: int, name: str
    ) -> ir.Value:
        """Add a ReduceMax or a ReduceMin along one axis, which stays as an axis of one."""
        if self.graph.opset_imports[""] < _AXES_AS_INPUT:
            return self.add_float(edit, op_type, [value], name, axes=[axis])
        return self.add_float(edit, op_type, [value, self.sizes(axis)], name)

    def sizes(self, *numbers: int, is_scalar: bool = False) -> ir.Value:
        """A constant of whole numbers, such as a shape or axes, which all its readers share."""
        array = np.array(numbers[0] if is_scalar else numbers, np.int64)
        name = f"{_SIZES}/{array.tolist()}".replace(" ", "")
        return self.graph.initializers.get(name) or self.constant(name, array)

    def add_sizes(self, op_type: str, *inputs: ir.Value | list[Any], **attributes: Any) -> ir.Value:
        """Add a node on sizes or indices, which a plan does not list. A list is a constant."""
        values = [self.sizes(*x) if isinstance(x, list) else x for x in inputs]
        result = self.add(op_type, values, _SIZES, **attributes)
        result.dtype = ir.DataType.INT64
        return result

    def mark_folded(self, nodes: Iterable[ir.Node], host: ir.Node) -> None:
        """Note that `host` now does the work of these nodes, which are about to be removed."""
        self.float_graph.folds |= {name_of(x): Fold(name_of(host), x.op_type) for x in nodes}

    def note_smoothing(self, kind: str, items: Iterable[ir.Node | ir.Value], scales: Array) -> None:
        smoothing = self.float_graph.smoothing
        for name in map(name_of, items):
            smoothing[kind, name] = smoothing.get((kind, name), 1) * scales


def replay(graph: FloatGraph, rewrites: Iterable[Rewrite]) -> None:
    rewriter = Rewriter(graph)
    for rewrite in rewrites:
        rewrite.apply(rewriter)
    rewriter.finish()


def dump_rewrites(rewrites: Iterable[Rewrite]) -> str:
    """The record of the rewrites that have a name, as JSON. Arrays are stored as float16."""
    steps = [(rewrite.name, vars(rewrite)) for rewrite in rewrites if rewrite.name]
    document = {"version": FORMAT_VERSION, "steps": steps}
    return json.dumps(document, separators=(",", ":"), default=_encode_float16_base64)


def load_rewrites(text: str) -> list[Rewrite]:
    document = json.loads(text, object_hook=_decode_float16_base64)
    check_version(document["version"], FORMAT_VERSION, "The record of rewrites", ModelError)
    return [_BY_NAME[name](**fields) for name, fields in document["steps"]]


def rewrites_of(model: ir.Model) -> list[Rewrite]:
    """The rewrites that a quantized file records in its metadata."""
    record = model.metadata_props.get(METADATA_KEY)
    return load_rewrites(record) if record else []


def recordable(array: Array) -> Array:
    """Round an array to float16, so that the record of rewrites stores it exactly."""
    largest = float(np.finfo(np.float16).max)
    return np.clip(array, -largest, largest).astype(np.float16).astype(np.float32)


def derive(value: ir.Value, change: Callable[[Array], Array]) -> None:
    """Change a constant for all its readers. It is computed when read, so no copy is kept."""
    old = value.const_value
    assert old is not None
    value.const_value = ir.LazyTensor(
        lambda: ir.tensor(change(old.numpy())),
        old.dtype,
        ir.Shape(old.shape.numpy()),
        name=value.name,
    )


def _encode_float16_base64(array: Array) -> dict[str, str]:
    return {"float16": base64.b64encode(array.astype("<f2").tobytes()).decode()}


def _decode_float16_base64(entry: dict[str, Any]) -> Any:
    if "float16" not in entry:
        return entry
    return np.frombuffer(base64.b64decode(entry["float16"]), "<f2").astype(np.float32)
