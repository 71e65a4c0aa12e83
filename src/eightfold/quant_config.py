"""`QuantConfig`: the settings, with the methods that need to know frameworks, models and files."""

import os
from typing import Any, Self

from eightfold.backends import backend_named
from eightfold.config import toml
from eightfold.config.resolution import Resolver
from eightfold.config.rules import Rule, Selector
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError
from eightfold.files import PathLike, atomic_write
from eightfold.frontends import frontend_for, keras_frontend, open_model
from eightfold.frontends.eager.frontend import EagerFrontend
from eightfold.placement.operators import OPERATORS


class QuantConfig(Settings):
    """The quantization settings and target runtime. `None` is float, `AUTO` the target's choice.

    A layer's `activation` quanter is for its inputs. A rule for a layer beats one for its name,
    then its type, then the rule of the block around it, then the global setting. Within a rank the
    later call wins.

    Args:
        activation: The global quanter of activations.
        weight: The global quanter of weights.
        target: `onnxruntime`, `onnxruntime-avx2`, `openvino`, `tensorrt`, `litert` or
            `litert-micro`.
        effort: `fast`, `default` or `high`: how much work goes into accuracy.
        integer_io: Whether the file takes and gives integer codes instead of floats.
        float16: Whether what stays float is written as float16, as TensorRT 11 needs.
        min_weight_elements: Layers with fewer weights stay float, unless a rule names them.
        calibration_share: The share of the samples, evenly spread, that calibrate. `tune` sets it,
            so that its config reproduces its result from the same data.
        repair: Whether `quantize` tries to fix a result that its check finds poor.
        contrib_ops: Whether the file may hold ONNX Runtime's own integer LSTM.
        channels_last: Whether a .tflite file takes and gives NHWC images where its source has NCHW.
    """

    @property
    def default_qat_layer_mapping(self) -> dict[type, type]:
        """The built-in layer classes whose weights train quantized, and the quantizer they get."""
        return keras_frontend().qat_layer_mapping()

    @property
    def qat_layer_mappings(self) -> dict[type, type]:
        return self.default_qat_layer_mapping | self.mappings

    def details(self, model: Any = None) -> str:
        """The settings and rules; with a model, each layer's setting and the rule that chose it."""
        if model is None:
            return str(self)
        frontend, opened = open_model(model)
        layers, resolver, lines = frontend.layers(opened), Resolver(self, {}), {}
        scopes = [scope for chain in layers for scope in chain]
        checked = self.replace()
        if isinstance(frontend, EagerFrontend):  # Only a trace shows a module's operations.
            checked.rules = [rule for rule in self.rules if not _is_operation_level_rule(rule)]
        Resolver(checked, {}).check_all_rules_match(scopes)
        for chain in layers:
            layer, resolution = chain[-1], resolver.resolve(chain)
            lines[layer.path] = (
                f"{layer.path} ({layer.types[0]}): {resolution.setting}  [{resolution.rule}]"
            )
        return "\n".join(lines.values())

    def to_toml(self) -> str:
        pairs = (map(self._describe, pair) for pair in self.mappings.items())
        return toml.dumps(self, mappings=[[x.label for x in pair if x] for pair in pairs])

    def save(self, path: PathLike) -> None:
        """Write the config as TOML."""
        with atomic_write(path, ".toml") as temporary:
            temporary.write_text(self.to_toml(), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a TOML config."""
        return toml.load(path, cls)

    def _describe(self, item: object) -> Selector | None:
        return frontend.describe(item) if (frontend := frontend_for(item)) else None


def _is_operation_level_rule(rule: Rule) -> bool:
    label = rule.selector.label
    return "/" in label or label in OPERATORS or rule.setting.inputs is not None


def resolve_config(config: QuantConfig | PathLike | None, **overrides: Any) -> QuantConfig:
    """A private copy of the config, with the keywords that override it."""
    where = ""
    if isinstance(config, str | os.PathLike):
        where = "" if overrides.get("target") else f"{config}: "
        config = QuantConfig.load(config)
    if not isinstance(config, QuantConfig | None):
        hint = " Pass QuantConfig(**settings)." if isinstance(config, dict) else ""
        raise ConfigError(f"`config` takes a QuantConfig or a path, not {config!r}.{hint}")
    chosen = (config or QuantConfig()).replace(**overrides)
    try:
        backend_named(chosen.target).check_installed()
    except ConfigError as cause:
        raise ConfigError(f"{where}{cause}") from None
    return chosen


def check_suffix(path: PathLike, config: QuantConfig) -> None:
    """Refuse, before any long work, a name that the config's target will not write to."""
    backend_named(config.target).check_suffix(path)
