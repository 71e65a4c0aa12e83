"""What the two quantizer layers share."""

import importlib
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
from keras import ops

from eightfold import arithmetic
from eightfold.arithmetic import Format
from eightfold.backends import backend_named
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError
from eightfold.frontends.keras.internals import full_precision
from eightfold.frontends.keras.tensor import as_array
from eightfold.placement.target import Target

current_target: ContextVar[Target] = ContextVar(
    "target", default=backend_named(Settings().target).target
)
"""The target of the model being prepared, for quantizers that a user's own layer makes."""


class QuantizerLayer(keras.Layer):
    def __init__(self, format: Format, tracking: str, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs}, autocast=False)
        if format.dynamic or format.block_size:
            raise ConfigError(f"Training cannot simulate {format}. Use `quantize` for that format.")
        self.format, self.tracking = format, tracking
        self.enabled, self.frozen, self.tracing = True, False, False
        self.supports_masking = self.built = True

    def _state(self, name: str, shape: Sequence[int], value: Any, trainable: bool = False) -> Any:
        """A float32 variable that is the same on every replica."""
        initial = np.broadcast_to(np.float32(value), shape)
        return self.add_weight(
            name=name,
            shape=tuple(shape),
            initializer=lambda *_, **__: initial.copy(),
            dtype="float32",
            trainable=trainable,
            autocast=False,
            aggregation="mean" if trainable else "only_first_replica",
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, x: Any, *_: Any, **__: Any) -> Any:
        return keras.KerasTensor(x.shape, x.dtype)

    def get_config(self) -> dict[str, Any]:
        # The codes' type concerns the exported file only, so `convert` chooses it.
        format = {name: value for name, value in asdict(self.format).items() if name != "type"}
        return {"name": self.name, "format": format, "tracking": self.tracking}


def as_format(given: Format | dict[str, Any] | None) -> Format | None:
    return Format(**given) if isinstance(given, dict) else given


def read(variable: Any, xp: Any, differentiable: bool = False) -> Any:
    """A variable in float32, even under a mixed policy, which would hand out a rounded copy."""
    if xp is np:
        return as_array(variable)
    with full_precision():
        value = ops.cast(ops.convert_to_tensor(variable), "float32")
    return value if differentiable else ops.stop_gradient(value)


def fake_quant_straight_through(
    x: Any, scale: Any, zero_point: Any, format: Format, any_tie: bool = False
) -> Any:
    """Fake quantization that passes the gradient on. With `any_tie`, ties may round either way."""
    if keras.backend.backend() != "tensorflow":
        rounded = arithmetic.fake_quantize(x, scale, zero_point, format, ops)
        # The difference is exactly zero, so the result is exactly the quantized value.
        return (x - ops.stop_gradient(x)) + ops.stop_gradient(rounded)
    # TensorFlow fuses nothing by default. Its own kernel and a custom gradient save six passes.
    if any_tie:
        limits = ((code - zero_point) * scale for code in (format.lowest, format.highest))
        kernel = importlib.import_module("tensorflow").quantization.fake_quant_with_min_max_vars
        rounded = kernel(x, *limits, format.bits, format.narrow)
    else:
        rounded = arithmetic.fake_quantize(x, scale, zero_point, format, ops)
    return _with_gradient_of(x, ops.stop_gradient(rounded))


def fake_quant_learned_step(x: Any, scale: Any, zero_point: Any, format: Format) -> Any:
    """Fake quantization with the gradients of learned step sizes, for `x` and for `scale`."""
    steps = ops.clip(x / scale, format.lowest - zero_point, format.highest - zero_point)
    return (steps + ops.stop_gradient(ops.round(steps) - steps)) * scale


@ops.custom_gradient
def _with_gradient_of(x: Any, rounded: Any) -> Any:
    return rounded, lambda upstream: (upstream, None)
