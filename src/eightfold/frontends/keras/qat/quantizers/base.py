"""The base class and the fake-quantization functions of the Keras quantizer layers."""

import importlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.backends import backend_named
from eightfold.config.settings import Settings
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.internals import full_precision
from eightfold.frontends.keras.tensor import as_array
from eightfold.placement.target import Target
from eightfold.training.arithmetic import round_with_learned_step
from eightfold.training.trainee import require_trainable

current_target: ContextVar[Target] = ContextVar(
    "target", default=backend_named(Settings().target).target
)
"""The target of the model being prepared, for quantizers that a user's own layer makes."""


skipping_mismatches = ContextVar("skipping mismatches", default=False)

# These parts of the initial state default to one. The other parts default to zero.
_SCALE_PARTS = ("gain", "input_gain", "output_gain", "widening")


@dataclass
class _InitialStateParts(CopiedWithModel):
    places: dict[str, slice]
    neutral: Array
    used: frozenset[str] = frozenset()


class QuantizerLayer(keras.Layer):
    """Base of the quantizer layers. The variable `start` packs their initial state from PTQ."""

    def __init__(self, format: Format, tracking: str, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs}, autocast=False)
        require_trainable(format)
        self.format, self.tracking = format, tracking
        self.enabled, self.frozen, self.tracing = True, False, False
        self.supports_masking = self.built = True
        self.start, self._parts = None, _InitialStateParts({}, np.empty(0))

    def part(self, name: str, xp: Any) -> Any:
        """A named part of the initial state, or `None` if the part has its neutral value."""
        is_used = name in self._parts.used
        return read(self.start, xp)[self._parts.places[name]] if is_used else None

    def set_start(self, **parts: Any) -> None:
        """Assign the named parts of the initial state, skipping any that are `None`."""
        given = {name: part for name, part in parts.items() if part is not None}
        if given and self.start is not None:
            values = as_array(self.start).copy()
            for name, part in given.items():
                values[self._parts.places[name]] = part
            self.start.assign(values)
            self.refresh()

    def refresh(self) -> None:
        """Record which parts of the initial state are not neutral, and so must be applied."""
        if self.start is not None:
            differs, places = as_array(self.start) != self._parts.neutral, self._parts.places
            self._parts.used = frozenset(name for name, at in places.items() if differs[at].any())

    @property
    def used_parts(self) -> frozenset[str]:
        return self._parts.used

    def load_own_variables(self, store: Any) -> None:
        """Load the variables. If none was saved for the initial state, reset it to neutral."""
        saved = {key: store[key] for key in list(store.keys())}
        if not saved and skipping_mismatches.get():
            return  # The weights file may be the float model's, which has no quantizers.
        if self.start is not None and len(saved) == len(self.variables) - 1:
            saved[str(len(saved))] = self.neutral_start
        super().load_own_variables(saved)
        self.refresh()

    @property
    def neutral_start(self) -> Array:
        return self._parts.neutral

    def _add_initial_state(self, sizes: Mapping[str, int]) -> None:
        """Add the initial-state variable. It must come last, since version 1 files lack it."""
        ends = np.cumsum(list(sizes.values())).tolist()
        places = {
            name: slice(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)
        }
        neutral = np.repeat(np.array([x in _SCALE_PARTS for x in sizes], "f"), list(sizes.values()))
        self._parts = _InitialStateParts(places, neutral)
        self.start = self._state("start", neutral.shape, neutral)

    def _state(self, name: str, shape: Sequence[int], value: Any, trainable: bool = False) -> Any:
        """Add a float32 variable that is the same on every replica."""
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
        # The integer type matters only in the exported file, so `convert` chooses it.
        format = {name: value for name, value in asdict(self.format).items() if name != "type"}
        return {"name": self.name, "format": format, "tracking": self.tracking}


def as_format(given: Format | dict[str, Any] | None) -> Format | None:
    return Format(**given) if isinstance(given, dict) else given


def read(variable: Any, xp: Any, differentiable: bool = False) -> Any:
    """Read a variable in float32, even under a mixed policy, which would round it."""
    if xp is np:
        return as_array(variable)
    with full_precision():
        value = ops.cast(ops.convert_to_tensor(variable), "float32")
    return value if differentiable else ops.stop_gradient(value)


def fake_quant_straight_through(
    x: Any, scale: Any, zero_point: Any, format: Format, any_tie: bool = False
) -> Any:
    """Fake-quantize with a straight-through gradient, except where the range clips.

    `any_tie` lets ties round either way.
    """
    ends = (format.lowest - 0.5, format.highest + 0.5)
    inside = ops.clip(
        x, *(ops.stop_gradient(ops.multiply(end - zero_point, scale)) for end in ends)
    )
    if keras.backend.backend() != "tensorflow":
        rounded = arithmetic.fake_quantize(x, scale, zero_point, format, ops)
        # The difference is exactly zero, so the result is exactly the quantized value.
        return (inside - ops.stop_gradient(inside)) + ops.stop_gradient(rounded)
    # TensorFlow fuses nothing by default. Its own kernel and a custom gradient save six passes.
    if any_tie:
        limits = ((code - zero_point) * scale for code in (format.lowest, format.highest))
        kernel = importlib.import_module("tensorflow").quantization.fake_quant_with_min_max_vars
        rounded = kernel(x, *limits, format.bits, format.narrow)
    else:
        rounded = arithmetic.fake_quantize(x, scale, zero_point, format, ops)
    return _with_gradient_of(inside, ops.stop_gradient(rounded))


def fake_quant_learned_step(
    x: Any, scale: Any, zero_point: Any, format: Format, served: Any
) -> Any:
    limits = format.lowest - zero_point, format.highest - zero_point
    return round_with_learned_step(x, scale, *limits, served, ops)


@ops.custom_gradient
def _with_gradient_of(x: Any, rounded: Any) -> Any:
    return rounded, lambda upstream: (upstream, None)
