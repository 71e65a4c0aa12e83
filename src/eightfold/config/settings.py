"""`Settings`: the global settings of a quantization, and its rules, with Paddle's interface."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from eightfold.config.rules import PRIORITY, Kind, Rule, Selector, SingleLayerConfig
from eightfold.errors import ConfigError, nearest
from eightfold.quanters import AUTO, QuanterFactory

EFFORTS = ("fast", "default", "high")
_LISTS = ("rules", "leaves", "mappings")
_SHOWN_IF_CHANGED = (("repair", True), ("contrib_ops", False), ("channels_last", False))

Quanter = QuanterFactory | None


class Settings:
    """The data of a `QuantConfig`, which is all that the pipeline reads."""

    def __init__(
        self,
        activation: Quanter = AUTO,
        weight: Quanter = AUTO,
        *,
        target: str = "onnxruntime",
        effort: str = "default",
        integer_io: bool = False,
        float16: bool = False,
        min_weight_elements: int = 0,
        calibration_share: float = 1.0,
        repair: bool = True,
        contrib_ops: bool = False,
        channels_last: bool = False,
    ) -> None:
        self.activation = _checked_quanter(activation, "activation")
        self.weight = _checked_quanter(weight, "weight")
        self.target = str(target).strip().lower()
        self.effort = _checked_effort(effort)
        self.integer_io = integer_io
        self.float16 = float16
        if not isinstance(min_weight_elements, int | np.integer):
            raise ConfigError(
                f"min_weight_elements must be a whole number, not {min_weight_elements!r}."
            )
        if not (isinstance(calibration_share, int | float) and 0 < calibration_share <= 1):
            raise ConfigError(
                f"calibration_share must be above 0 and at most 1, not {calibration_share}."
            )
        self.min_weight_elements: int = int(min_weight_elements)
        self.calibration_share: float = float(calibration_share)
        self.repair, self.contrib_ops = repair, contrib_ops
        self.channels_last = channels_last
        self.rules: list[Rule] = []
        self.leaves: list[Selector] = []
        self.mappings: dict[type, type] = {}

    def add_layer_config(
        self,
        layer: Any,
        activation: Quanter = None,
        weight: Quanter = None,
        *,
        inputs: int | Sequence[int] | None = None,
    ) -> None:
        """Set the quanters of a layer, a module or an ONNX node, or of a list of them."""
        for item in _as_list(layer):
            selector = Selector(item) if isinstance(item, str) else self._describe(item)
            if selector is None or isinstance(item, type):
                raise ConfigError(
                    f"add_layer_config takes layers, modules or ONNX nodes, not {item!r}. "
                    "For a class, use add_type_config."
                )
            self._add("layer", selector, activation, weight, inputs)

    def add_name_config(
        self,
        layer_name: str | Iterable[str],
        activation: Quanter = None,
        weight: Quanter = None,
        *,
        inputs: int | Sequence[int] | None = None,
    ) -> None:
        """Set the quanters of the layers with a path or name, or that match a glob."""
        for item in _as_list(layer_name):
            if not isinstance(item, str):
                raise ConfigError(f"add_name_config takes names or globs, not {item!r}.")
            self._add("name", Selector(item), activation, weight, inputs)

    def add_type_config(
        self,
        layer_type: type | str | Iterable[type | str],
        activation: Quanter = None,
        weight: Quanter = None,
        *,
        inputs: int | Sequence[int] | None = None,
    ) -> None:
        """Set the quanters of a class of layer and its subclasses, or of an ONNX operator."""
        for item in _as_list(layer_type):
            self._add("type", _type_selector(item, "add_type_config"), activation, weight, inputs)

    def add_qat_layer_mapping(self, source: type, target: type) -> None:
        """Have `prepare_qat` run `target(layer, single_layer_config)` for each `source` layer."""
        for given in (source, target):
            if not (isinstance(given, type) and self._describe(given)):
                raise ConfigError(f"add_qat_layer_mapping takes layer classes, not {given!r}.")
        self.mappings[source] = target

    def add_customized_leaf(self, layer_type: type | str) -> None:
        """Quantize blocks of this type as one layer: their inputs, and nothing inside them."""
        for item in _as_list(layer_type):
            self.leaves.append(_type_selector(item, "add_customized_leaf"))

    @property
    def customized_leaves(self) -> list[type | str]:
        return [leaf.item or leaf.label for leaf in self.leaves]

    @property
    def global_config(self) -> SingleLayerConfig:
        return SingleLayerConfig(self.activation, self.weight)

    def replace(self, **settings: Any) -> Self:
        """A copy with other global settings. `None` for `target` or `effort` keeps the old one."""
        return self.copy_of(self, **settings)

    @classmethod
    def copy_of(cls, other: Settings, **settings: Any) -> Self:
        given = {
            k: v for k, v in settings.items() if v is not None or k not in ("target", "effort")
        }
        changed = cls(**other.globals() | given)
        for part in _LISTS:
            setattr(changed, part, copy.copy(getattr(other, part)))
        return changed

    def __str__(self) -> str:
        lines = ["Global config:"]
        for name, value in self.globals().items():
            if (name, value) not in _SHOWN_IF_CHANGED:
                lines.append(f"  {name}: {'float' if value is None else value}")
        for kind in PRIORITY:
            if rules := [rule for rule in self.rules if rule.kind == kind]:
                lines.append(f"{kind.capitalize()} rules:")
                lines += [f"  {rule.selector.label or rule}: {rule.setting}" for rule in rules]
        if self.leaves:
            lines.append(f"Customized leaves: {', '.join(leaf.label for leaf in self.leaves)}")
        lines += [f"QAT mapping: {a.__name__} -> {b.__name__}" for a, b in self.mappings.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.globals().items())
        return f"<QuantConfig {settings}, {len(self.rules)} rules>"

    def __eq__(self, other: object) -> bool:
        def parts(config: Settings) -> tuple[object, ...]:
            rules = sorted(config.rules, key=lambda rule: rule.kind)
            return config.globals(), rules, config.leaves, config.mappings

        return isinstance(other, Settings) and parts(self) == parts(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Rules point at the user's layers, which a copy must still recognise.
        return self.replace()

    def globals(self) -> dict[str, Any]:
        """The global settings, as the constructor's keyword arguments."""
        return {name: value for name, value in vars(self).items() if name not in _LISTS}

    def _describe(self, item: object) -> Selector | None:
        """A selector for a framework's layer or class. Only `QuantConfig` knows frameworks."""
        return None

    def _add(
        self,
        kind: Kind,
        selector: Selector,
        activation: Quanter,
        weight: Quanter,
        inputs: int | Sequence[int] | None,
    ) -> None:
        positions = None if inputs is None else tuple(_as_list(inputs))
        if not all(type(position) is int and position >= 0 for position in positions or ()):
            raise ConfigError(f"`inputs` takes positions from 0 up, not {inputs!r}.")
        setting = SingleLayerConfig(
            _checked_quanter(activation, "activation"),
            _checked_quanter(weight, "weight"),
            positions,
        )
        self.rules.append(Rule(kind, selector, setting))


def _as_list(items: Any) -> list[Any]:
    is_many = isinstance(items, Iterable) and not isinstance(items, str | type)
    return list(items) if is_many and not {"name", "forward"} & {*dir(items)} else [items]


def _checked_quanter(quanter: Any, role: str) -> Quanter:
    if quanter is None or isinstance(quanter, QuanterFactory):
        return quanter
    hint = " Call the class to make one." if isinstance(quanter, type) else ""
    raise ConfigError(
        f"`{role}` takes a quanter from eightfold.quanters, AUTO or None, not {quanter!r}.{hint}"
    )


def _checked_effort(effort: str) -> str:
    word = str(effort).strip().lower()
    if word not in EFFORTS:
        raise ConfigError(f"There is no effort {effort!r}. {nearest(word, EFFORTS)}")
    return word


def _type_selector(layer_type: Any, method: str) -> Selector:
    if isinstance(layer_type, type):
        return Selector(layer_type.__name__, layer_type)
    if isinstance(layer_type, str):
        return Selector(layer_type)
    raise ConfigError(f"{method} takes layer classes or their names, not {layer_type!r}.")
