"""Rules, and the description of a layer that they are matched against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal

from eightfold.quanters import QuanterFactory

Kind = Literal["layer", "name", "type"]
PRIORITY: tuple[Kind, ...] = ("layer", "name", "type")
INNER = -1
"""The input position given to a tensor that a layer's rule covers but that is inside the layer."""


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


@dataclass(eq=False)
class Selector:
    """What a rule picks: the user's own layer or class `item`, or else whatever `label` names.

    A module has no name of its own, so its label is empty until a model gives it a path.
    """

    label: str
    item: Any = None

    def __eq__(self, other: object) -> bool:
        """Compare by label where either side has no object, as a saved config has only labels."""
        if not isinstance(other, Selector) or self.label != other.label:
            return False
        return self.item is other.item or self.item is None or other.item is None


@dataclass(frozen=True)
class Scope:
    """A layer, block or node that encloses a graph node, as rules see it.

    Attributes:
        names: The path first, then any other names that it answers to.
        types: Class names or operator names, most specific first.
        layer: The user's own layer object, if it is one.
        entries: For each input of the node that is also an input of this scope, its position there.
    """

    names: tuple[str, ...]
    types: tuple[str, ...] = ()
    layer: Any = None
    entries: Mapping[int, int] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.names[0]

    def is_a(self, kind: Selector) -> bool:
        if kind.item is None:
            return kind.label in self.types
        in_full = f"{kind.item.__module__}.{kind.item.__qualname__}"  # As in a file's metadata.
        return isinstance(self.layer, kind.item) or in_full in self.types


@dataclass(frozen=True)
class Rule:
    """A setting for the layers that `selector` picks: a layer, a name or glob, or a type."""

    kind: Kind
    selector: Selector
    setting: SingleLayerConfig

    def matches(self, scope: Scope) -> bool:
        if self.kind == "type":
            return scope.is_a(self.selector)
        label = self.selector.label
        if self.selector.item is not None:
            return self.selector.item is scope.layer
        is_glob = self.kind == "name" and any(fnmatchcase(name, label) for name in scope.names)
        return is_glob or label in scope.names

    def singles_out(self, scope: Scope) -> bool:
        """Whether the rule names this layer exactly, rather than matching it by a glob."""
        return self.kind != "name" or self.selector.label in scope.names

    def __str__(self) -> str:
        return f"{self.kind} {self.selector.label or type(self.selector.item).__name__!r}"
