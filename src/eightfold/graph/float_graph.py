"""A float model, with what the rules need to know about where its nodes came from."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.config.rules import Scope
from eightfold.graph.control_flow import flatten
from eightfold.graph.editing import name_of, operator_of
from eightfold.plan import Edge

SmoothingKey = tuple[str, str]
"""A key of `smoothing`: (`tensor` or `ceiling`, tensor name), or (`input` or `output`, layer)."""
SHARED_LAYERS = "shared layers"
"""A key of `model.meta`: the layers whose weights another graph of the same file has too."""
MODULE_PATHS, _MODULE_CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
"""PyTorch's exporter lists a node's modules in its metadata, and then its operation."""


@dataclass(frozen=True)
class Fold:
    """A node that was merged into the weights of `host`, multiplying each channel by `factor`."""

    host: str
    op_type: str
    factor: Array | None = None


@dataclass(frozen=True)
class Edit:
    """What placement must know of a node that a rewrite has added or changed.

    Attributes:
        role: A `helper` stays in float, for `reason`. A `part` does some of the work of the node
            `host`, and runs in integers with it. A `mover` rearranges codes on their way to or from
            an integer layer. A `step` is one of those that spell out the operator `host`.
            A `recast` node has kept its name, with another operator. A product
            of `scores` or of `probabilities` is attention's, and its operands lie within ±1.
    """

    role: Literal["helper", "part", "mover", "step", "recast", "scores", "probabilities"]
    reason: str = ""
    host: str = ""


@dataclass
class FloatGraph:
    """A float ONNX model from a front end, with its nodes' layers, folds and rewrite edits.

    Attributes:
        scopes: For each node, the layers around it, from the outside in.
        layers: The scope chain of every layer, also of those that left no node.
        folds: The nodes that simplification removed, by name.
        token_ids: A tensor of shape (batch, tokens) that the model declares to be zero at padding.
        edits: The nodes that rewrites have added or changed, by name.
        moved_edges: For each edge that a rewrite has rewired, the edges that carry its tensor now.
        smoothing: The scales that rewrites have multiplied each channel by: of a tensor, and of
            what a layer reads and writes. A ceiling is the limit of a Clip that they cross.
        uncalibrated: The nodes for which the calibration data gave no usable range.
        long_names: For each node of a .tflite model that has a short name, its name in the file.
        states: The source's `state_links`, which rewrites could hide. Placement fills them in.
    """

    model: ir.Model
    scopes: dict[str, tuple[Scope, ...]]
    layers: list[tuple[Scope, ...]]
    folds: dict[str, Fold] = field(default_factory=dict)
    token_ids: str | None = None
    edits: dict[str, Edit] = field(default_factory=dict)
    moved_edges: dict[Edge, tuple[Edge, ...]] = field(default_factory=dict)
    smoothing: dict[SmoothingKey, Array] = field(default_factory=dict)
    uncalibrated: set[str] = field(default_factory=set)
    long_names: dict[str, str] = field(default_factory=dict)
    states: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_onnx(cls, model: ir.Model) -> FloatGraph:
        scopes = {name_of(node): _enclosing_scopes(node) for node in model.graph.all_nodes()}
        return cls(model, scopes, list(scopes.values()))

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def copy(self) -> FloatGraph:
        """A copy to edit. The weights' memory is shared, so replace arrays; never write to them."""
        tables = ("scopes", "folds", "edits", "moved_edges", "smoothing", "uncalibrated")
        copies = {name: getattr(self, name).copy() for name in tables}
        return replace(self, model=self.model.clone(), **copies)

    def role_of(self, node: ir.Node | None) -> str | None:
        """The node's `Edit.role`, if a rewrite has added or changed it."""
        edit = self.edits.get(name_of(node)) if node else None
        return edit.role if edit else None

    def fold_factors(self) -> dict[str, Array]:
        """What folding has multiplied each channel of a layer by."""
        factors: dict[str, Array] = {}
        for folded in self.folds.values():
            if folded.factor is not None:
                factors[folded.host] = factors.get(folded.host, 1) * folded.factor
        return factors

    def flat(self) -> FloatGraph:
        """A copy with the layers inside control flow in its main graph."""
        copy = self.copy()
        flatten(copy.model)
        return copy

    def fingerprint(self) -> str:
        """A hash that identifies the model: of the main graph, then of any branches and loops."""
        inner = [node for node in self.graph.all_nodes() if node.graph is not self.graph]
        return _digest(self.graph) + (_digest(inner) if inner else "")


def _digest(nodes: Iterable[ir.Node]) -> str:
    """A hash of the nodes' names and types, and a sample of their weights."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(f"{node.name} {node.op_type}".encode())
        for value in node.inputs:
            if value and value.const_value and value.dtype == ir.DataType.FLOAT:
                digest.update(value.const_value.numpy().flat[:16].tobytes())
    return digest.hexdigest()[:16]


def _enclosing_scopes(node: ir.Node) -> tuple[Scope, ...]:
    """The scopes around a node. Exporters name nodes by module path, so each prefix is a block."""
    name = name_of(node)
    prefixes = [name[:at] for at, letter in enumerate(name) if letter == "/" and at]
    blocks = [Scope((prefix, prefix.lstrip("/"))) for prefix in prefixes]
    blocks += _torch_module_scopes(node)
    names = (name, *(value.name for value in node.outputs if value.name))
    entries = {i: i for i, value in enumerate(node.inputs) if value is not None}
    return (*blocks, Scope(names, (node.op_type, operator_of(node)), entries=entries))


def _torch_module_scopes(node: ir.Node) -> list[Scope]:
    """The PyTorch modules around a node, including containers that the exporter does not list."""
    paths, classes = (
        re.findall(r"'([^']*)'", node.metadata_props.get(key, ""))[:-1]
        for key in (MODULE_PATHS, _MODULE_CLASSES)
    )
    scopes: dict[str, Scope] = {}
    for path, kind in zip(paths, classes, strict=False):
        for holder in (path[:at] for at, letter in enumerate(path) if letter == "."):
            scopes.setdefault(holder, Scope((holder,)))
        scopes[path] = Scope((path or "(model)",), (kind.rpartition(".")[2], kind))
    return list(scopes.values())
