"""Rules, and the description of a layer that they are matched against."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from eightfold.quanters import QuanterFactory

Kind = Literal["layer", "name", "type"]
PRIORITY: tuple[Kind, ...] = ("layer", "name", "type")
INNER = -1
"""The position of a tensor that a rule for a layer covers, though it is no input of the layer."""


@dataclass(frozen=True)
class SingleLayerConfig:
    """The quanters of a layer's inputs and weights. `None` means float.

    `inputs` limits the activation quanter to the inputs at those positions.
    """

    activation: QuanterFactory | None
    weight: QuanterFactory | None
    inputs: tuple[int, ...] | None = None

    def __str__(self) -> str:
        picked = "" if self.inputs is None else f", inputs: {list(self.inputs)}"
        return f"activation: {self.activation or 'float'}, weight: {self.weight or 'float'}{picked}"


@dataclass(frozen=True)
class Scope:
    """A layer, block or node that encloses a graph node, as rules see it.

    Attributes:
        names: The path first, then any other names that it answers to.
        types: Class names or operator names, most specific first.
        layer: The user's own Keras layer, if it is one.
        entries: For each input of the node that is also an input of this scope, its position there.
    """

    names: tuple[str, ...]
    types: tuple[str, ...] = ()
    layer: Any = None
    entries: Mapping[int, int] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.names[0]

    def is_a(self, layer_type: type | str) -> bool:
        if isinstance(layer_type, str):
            return layer_type in self.types
        return isinstance(self.layer, layer_type)


@dataclass(frozen=True, eq=False)
class Rule:
    """A setting for the layers that `selector` picks: a layer, a name or glob, or a type."""

    kind: Kind
    selector: Any
    setting: SingleLayerConfig

    @property
    def label(self) -> str:
        return label_of(self.selector)

    def matches(self, scope: Scope) -> bool:
        if self.kind == "type":
            return scope.is_a(self.selector)
        if not isinstance(self.selector, str):
            return self.selector is scope.layer
        if self.kind == "layer":
            return self.selector in scope.names
        return self.selector in scope.names or any(
            fnmatchcase(name, self.selector) for name in scope.names
        )

    def singles_out(self, scope: Scope) -> bool:
        """Whether the rule means this very layer, rather than sweeping it up in a glob."""
        return self.kind != "name" or self.selector in scope.names

    def __str__(self) -> str:
        return f"{self.kind} {self.label!r}"


def label_of(selector: Any) -> str:
    """The name of a layer or class, or the text that stands for one."""
    if isinstance(selector, str):
        return selector
    return str(selector.__name__ if isinstance(selector, type) else selector.name)
