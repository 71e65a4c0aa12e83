"""Checks whether an exported graph's outputs match those of its source framework."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import is_float
from eightfold.graph.session import Session

_TOLERANCE = 1e-3  # The allowed error, as a fraction of an output's range.
# A deep network can magnify rounding without bound, and a tie can tip an argmax. So an output may
# also differ by a few times as much as it moves when the weights change by a GPU's rounding.
_NUDGE, _NUDGES, _MARGIN = 1e-4, 3, 4
# Frameworks round to 16 bits after every op, while ONNX Runtime's CPU kernels compute in 32.
_HALF_TOLERANCE = 5e-2
_CUBIC_TOLERANCE = 1e-2  # TensorFlow looks up bicubic weights in a table of 1024 entries.


class Comparison:
    def __init__(self, model: ir.Model, tolerance: float = _TOLERANCE) -> None:
        self._model, self._tolerance, self.session = model, tolerance, Session(model)

    def agrees(self, feeds: Mapping[str, Array], output: int, ours: Array, theirs: Array) -> bool:
        """Whether `ours`, the session's output at index `output`, matches the framework's."""
        if agree(ours, theirs, 0, self._tolerance):
            return True
        return agree(ours, theirs, self._leeway(feeds, output, ours, theirs), self._tolerance)

    def _leeway(self, feeds: Mapping[str, Array], output: int, ours: Array, theirs: Array) -> Any:
        if ours.shape != theirs.shape or ours.dtype.kind == "O":
            return 0
        moves: list[Array] = []
        for session in self._nudged:
            other = session({name: _nudge(x, len(moves)) for name, x in feeds.items()})[output]
            same_shape = other.shape == ours.shape
            moves.append(np.abs(other.astype(float) - ours) if same_shape else 0 * ours)
        largest = np.nan_to_num(np.max(moves, axis=0), posinf=0)
        # Some elements stay put by chance, so allow each at least the RMS relative change.
        peaks = np.maximum(_channel_absmax(ours), _channel_absmax(theirs))
        return _MARGIN * np.maximum(largest, np.sqrt(np.mean(np.square(largest / peaks))) * peaks)

    @cached_property
    def _nudged(self) -> list[Session]:
        return [Session(_with_perturbed_weights(self._model, seed)) for seed in range(_NUDGES)]


def tolerance_of(model: ir.Model) -> float:
    """The fraction of an output's range by which a correct translation of the model may differ."""
    nodes = list(model.graph.all_nodes())
    types = {x.dtype for node in nodes for x in node.inputs if x is not None}
    types |= {node.attributes["to"].value for node in nodes if node.op_type == "Cast"}
    if types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}:
        return _HALF_TOLERANCE
    modes = {node.attributes.get_string("mode") for node in nodes if node.op_type == "Resize"}
    return _CUBIC_TOLERANCE if "cubic" in modes else _TOLERANCE


def agree(ours: Array, theirs: Array, leeway: Any = 0, tolerance: float = _TOLERANCE) -> bool:
    if ours.shape != theirs.shape:
        return False
    if theirs.dtype.kind == "O":
        return bool((ours == theirs).all())
    finite, theirs = np.isfinite(theirs), theirs.astype(float)
    if not finite.any():
        return True
    largest = np.abs(theirs[finite]).max()
    limit = tolerance * np.minimum(np.ptp(theirs[finite]), 2 * _channel_absmax(theirs))
    with np.errstate(invalid="ignore"):
        is_close = np.abs(ours - theirs) <= limit + 4e-6 * largest + 1e-7 + leeway
    return bool(is_close[finite].all())


def _channel_absmax(x: Array) -> Array:
    """The absmax of each channel, since one output may hold both boxes and scores."""
    values = np.abs(np.nan_to_num(x.astype(float), posinf=0, neginf=0))
    peaks = values.max(axis=tuple(range(x.ndim - 1)), initial=0)
    return np.asarray(np.maximum(peaks, 1e-3 * values.max(initial=0) + 1e-30))


def _nudge(array: Array, seed: int) -> Array:
    """Perturb float32 values slightly, except whole numbers, which may be sizes or ids."""
    if array.dtype != np.float32:
        return array
    noise = np.random.default_rng(seed).uniform(-_NUDGE, _NUDGE, array.shape).astype(np.float32)
    return np.asarray(np.where(array == np.round(array), array, array * (1 + noise)))


def _with_perturbed_weights(model: ir.Model, seed: int) -> ir.Model:
    model = model.clone()
    for value in model.graph.initializers.values():
        if is_float(value) and value.const_value is not None:
            value.const_value = ir.tensor(_nudge(value.const_value.numpy(), seed))
    return model
