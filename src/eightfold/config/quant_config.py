"""`QuantConfig`: every setting of a quantization, with Paddle's interface for rules."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from eightfold.config import toml
from eightfold.config.rules import PRIORITY, Kind, Rule, SingleLayerConfig, label_of
from eightfold.errors import ConfigError, nearest
from eightfold.files import PathLike
from eightfold.quanters import AUTO, QuanterFactory

EFFORTS = ("fast", "default", "high")

Quanter = QuanterFactory | None


class QuantConfig:
    """Says what is quantized, and for which runtime. `None` is float, `AUTO` the target's choice.

    A layer's `activation` quanter rounds its inputs. A rule for a layer beats one for its name,
    then its type, then the rule of the block around it, then the global setting. Within a rank the
    later call wins.

    Args:
        activation: The global quanter of activations.
        weight: The global quanter of weights.
        target: `onnxruntime`, `onnxruntime-avx2`, `openvino` or `tensorrt`.
        effort: `fast`, `default` or `high`: how much work goes into accuracy.
        integer_io: Whether the file takes and gives integer codes instead of floats.
        float16: Whether what stays float is written as float16, as TensorRT 11 needs.
        min_weight_elements: Layers with fewer weights stay float, unless a rule names them.
        calibration_share: The share of the samples, evenly spread, that calibrate. `tune` sets it,
            so that its config reproduces its result from the same data.
    """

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
        self._rules: list[Rule] = []
        self._leaves: list[type | str] = []
        self._mappings: dict[type, type] = {}

    def add_layer_config(
        self,
        layer: Any,
        activation: Quanter = None,
        weight: Quanter = None,
        *,
        inputs: int | Sequence[int] | None = None,
    ) -> None:
        """Set the quanters of a Keras layer or an ONNX node, or of a list of them."""
        for item in _listed(layer):
            if isinstance(item, type) or not (isinstance(item, str) or hasattr(item, "name")):
                raise ConfigError(
                    f"add_layer_config takes Keras layers or ONNX nodes, not {item!r}. "
                    "For a class, use add_type_config."
                )
            is_node = hasattr(item, "op_type")
            self._add("layer", item.name if is_node else item, activation, weight, inputs)

    def add_name_config(
        self,
        layer_name: str | Iterable[str],
        activation: Quanter = None,
        weight: Quanter = None,
        *,
        inputs: int | Sequence[int] | None = None,
    ) -> None:
        """Set the quanters of the layers with a path or name, or that match a glob."""
        for item in _listed(layer_name):
            if not isinstance(item, str):
                raise ConfigError(f"add_name_config takes names or globs, not {item!r}.")
            self._add("name", item, activation, weight, inputs)

    def add_type_config(
        self,
        layer_type: type | str | Iterable[type | str],
        activation: Quanter = None,
        weight: Quanter = None,
        *,
        inputs: int | Sequence[int] | None = None,
    ) -> None:
        """Set the quanters of a Keras class and its subclasses, or of an ONNX operator."""
        for item in _listed(layer_type):
            self._add("type", _checked_type(item, "add_type_config"), activation, weight, inputs)

    def add_qat_layer_mapping(self, source: type, target: type) -> None:
        """Have `prepare_qat` run `target(layer, single_layer_config)` for each `source` layer."""
        for given in (source, target):
            if not (isinstance(given, type) and hasattr(given, "add_weight")):
                raise ConfigError(
                    f"add_qat_layer_mapping takes Keras layer classes, not {given!r}."
                )
        self._mappings[source] = target

    def add_customized_leaf(self, layer_type: type | str) -> None:
        """Quantize blocks of this type as one layer: their inputs, and nothing inside them."""
        for item in _listed(layer_type):
            self._leaves.append(_checked_type(item, "add_customized_leaf"))

    @property
    def customized_leaves(self) -> list[type | str]:
        return list(self._leaves)

    @property
    def default_qat_layer_mapping(self) -> dict[type, type]:
        """The built-in layer classes whose weights train quantized, and the quantizer they get."""
        return dict(_upper_layer("frontends.keras.qat.quantizers").default_layer_mapping())

    @property
    def qat_layer_mappings(self) -> dict[type, type]:
        return self.default_qat_layer_mapping | self._mappings

    @property
    def global_config(self) -> SingleLayerConfig:
        return SingleLayerConfig(self.activation, self.weight)

    def replace(self, **settings: Any) -> Self:
        """A copy with other global settings. `None` for `target` or `effort` keeps the old one."""
        given = {
            k: v for k, v in settings.items() if v is not None or k not in ("target", "effort")
        }
        changed = type(self)(**self._settings() | given)
        for part in ("_rules", "_leaves", "_mappings"):
            setattr(changed, part, copy.copy(getattr(self, part)))
        return changed

    def details(self, model: Any = None) -> str:
        """The settings and rules; with a model, each layer's setting and the rule that chose it."""
        if model is not None:
            return str(_upper_layer("pipeline").describe_config(self, model))
        lines = ["Global config:"]
        for name, value in self._settings().items():
            lines.append(f"  {name}: {'float' if value is None else value}")
        for kind in PRIORITY:
            if rules := [rule for rule in self._rules if rule.kind == kind]:
                lines.append(f"{kind.capitalize()} rules:")
                lines += [f"  {rule.label}: {rule.setting}" for rule in rules]
        if self._leaves:
            lines.append(f"Customized leaves: {', '.join(map(label_of, self._leaves))}")
        lines += [f"QAT mapping: {a.__name__} -> {b.__name__}" for a, b in self._mappings.items()]
        return "\n".join(lines)

    def to_toml(self) -> str:
        return toml.dumps(self)

    def save(self, path: PathLike) -> None:
        """Write the config as TOML."""
        toml.save(self, path)

    @classmethod
    def load(cls, path: PathLike) -> QuantConfig:
        """Read a TOML config."""
        return toml.load(path, cls)

    def __str__(self) -> str:
        return self.details()

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"<QuantConfig {settings}, {len(self._rules)} rules>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantConfig) and self.details() == other.details()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Rules point at the user's layers, which a copy must still recognise.
        return self.replace()

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _add(
        self,
        kind: Kind,
        selector: Any,
        activation: Quanter,
        weight: Quanter,
        inputs: int | Sequence[int] | None,
    ) -> None:
        positions = None if inputs is None else tuple(_listed(inputs))
        if not all(type(position) is int and position >= 0 for position in positions or ()):
            raise ConfigError(f"`inputs` takes positions from 0 up, not {inputs!r}.")
        setting = SingleLayerConfig(
            _checked_quanter(activation, "activation"),
            _checked_quanter(weight, "weight"),
            positions,
        )
        self._rules.append(Rule(kind, selector, setting))


def _listed(items: Any) -> list[Any]:
    is_many = isinstance(items, Iterable) and not isinstance(items, str | type)
    return list(items) if is_many and not hasattr(items, "name") else [items]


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


def _checked_type(layer_type: Any, method: str) -> type | str:
    if isinstance(layer_type, type | str):
        return layer_type
    raise ConfigError(f"{method} takes layer classes or their names, not {layer_type!r}.")


def _upper_layer(module: str) -> Any:
    """Paddle's interface puts two questions about models on the config, which knows no models."""
    return importlib.import_module(f"eightfold.{module}")
