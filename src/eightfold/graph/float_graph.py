"""A float model, with what the rules need to know about where its nodes came from."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.config.rules import Scope
from eightfold.graph.control_flow import flatten
from eightfold.graph.editing import name_of, operator_of

GainKey = tuple[str, str]
"""`tensor` or `ceiling` with a tensor's name, or `input` or `output` with a layer's."""
MODULE_PATHS, _MODULE_CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
"""PyTorch's exporter lists a node's modules in its metadata, and then its operation."""


@dataclass(frozen=True)
class Fold:
    """A node that was merged into the weights of `host`, multiplying each channel by `gain`."""

    host: str
    op_type: str
    gain: Array | None = None


@dataclass
class FloatGraph:
    """What a front end hands to the stages.

    Attributes:
        scopes: For each node, the layers around it, from the outside in.
        layers: The scope chain of every layer, also of those that left no node.
        folds: The nodes that simplification removed, by name.
        token_ids: A tensor of shape (batch, tokens) that the model declares to be zero at padding.
        gains: What rewrites have multiplied each channel by: of a tensor, and of what a layer reads
            and writes. A ceiling is the limit of a Clip that a tensor's gain has moved across.
    """

    model: ir.Model
    scopes: dict[str, tuple[Scope, ...]]
    layers: list[tuple[Scope, ...]]
    folds: dict[str, Fold] = field(default_factory=dict)
    token_ids: str | None = None
    gains: dict[GainKey, Array] = field(default_factory=dict)

    @classmethod
    def from_onnx(cls, model: ir.Model) -> FloatGraph:
        scopes = {name_of(node): _scopes_of(node) for node in model.graph.all_nodes()}
        return cls(model, scopes, list(scopes.values()))

    @property
    def graph(self) -> ir.Graph:
        return self.model.graph

    def copy(self) -> FloatGraph:
        """A copy to edit. The weights' memory is shared, so replace arrays; never write to them."""
        model = self.model.clone()
        return replace(
            self,
            model=model,
            scopes=dict(self.scopes),
            folds=dict(self.folds),
            gains=dict(self.gains),
        )

    def folded_gains(self) -> dict[str, Array]:
        """What folding has multiplied each channel of a layer by."""
        gains: dict[str, Array] = {}
        for folded in self.folds.values():
            if folded.gain is not None:
                gains[folded.host] = gains.get(folded.host, 1) * folded.gain
        return gains

    def flat(self) -> FloatGraph:
        """A copy with the layers inside control flow in its main graph."""
        copy = self.copy()
        flatten(copy.model)
        return copy

    def fingerprint(self) -> str:
        """Tells models apart: a digest of the main graph, then one of any branches and loops."""
        inner = [node for node in self.graph.all_nodes() if node.graph is not self.graph]
        return _digest(self.graph) + (_digest(inner) if inner else "")


def _digest(nodes: Iterable[ir.Node]) -> str:
    """Of the nodes' names and types, and a sample of their weights."""
    digest = hashlib.sha256()
    for node in nodes:
        digest.update(f"{node.name} {node.op_type}".encode())
        for value in node.inputs:
            if value and value.const_value and value.dtype == ir.DataType.FLOAT:
                digest.update(value.const_value.numpy().flat[:16].tobytes())
    return digest.hexdigest()[:16]


def _scopes_of(node: ir.Node) -> tuple[Scope, ...]:
    """Exporters name nodes by module path, so each prefix of a name is a block."""
    name = name_of(node)
    prefixes = [name[:at] for at, letter in enumerate(name) if letter == "/" and at]
    blocks = [Scope((prefix, prefix.lstrip("/"))) for prefix in prefixes]
    blocks += _modules_of(node)
    names = (name, *(value.name for value in node.outputs if value.name))
    entries = {i: i for i, value in enumerate(node.inputs) if value is not None}
    return (*blocks, Scope(names, (node.op_type, operator_of(node)), entries=entries))


def _modules_of(node: ir.Node) -> list[Scope]:
    """With the containers, such as a ModuleList, which are never called and so not listed."""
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
