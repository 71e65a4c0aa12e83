"""The float tensors that stand for a `Model`'s tensors in a TensorFlow graph."""

import hashlib
import math
from typing import Any

import numpy as np
import tensorflow as tf

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import Quantization, Tensor

LARGEST_FOLDED = (10 << 20) // 4
"""TensorFlow constant-folds up to this many floats, and recomputes more at every call."""

_MAX_FOLDED_CAST = 25_000
"""Grappler folds no result above 100 kB that is larger than its inputs."""

Grid = tuple[float, float, int]
"""The lowest and highest values of a quantizer, and its bits."""


class Values:
    """Makes the constants and the fake-quants of one graph, which may hold several signatures."""

    def __init__(self) -> None:
        self._computed: dict[Tensor, Any] = {}
        self._sources: dict[Tensor, Tensor] = {}
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Any] = {}
        self._grids: dict[str, Grid] = {}

    def __getitem__(self, tensor: Tensor) -> Any:
        """A tensor's real values. A constant is written when it is first read."""
        if tensor not in self._computed:
            source = self.source(tensor)
            assert source.data is not None, f"Nothing computes {tensor.name}."
            value = self.real(source.data, source.quantization)
            is_rounded = tensor.quantization is not None and tensor.quantization.scale.size == 1
            self[tensor] = self.rounded(value, tensor) if is_rounded else value
        return self._computed[tensor]

    def __setitem__(self, tensor: Tensor, value: Any) -> None:
        self._computed[tensor] = value

    @property
    def has_rounded(self) -> bool:
        """Whether the graph has an activation's fake-quant so far."""
        return bool(self._grids)

    def defer(self, tensor: Tensor, source: Tensor) -> None:
        """Record `tensor` as the dequantized constant `source`, for each consumer to write."""
        self._sources[tensor] = source

    def source(self, tensor: Tensor) -> Tensor:
        return self._sources.get(tensor, tensor)

    def constant(self, array: Array) -> Any:
        """A `tf.constant` of `array`. Equal arrays share one, across all the signatures."""
        key = array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._constants[key] = tf.constant(array)
        return self._constants[key]

    def real(self, array: Array, quantization: Quantization | None) -> Any:
        """The ops that dequantize a stored constant. 32-bit codes are stored as floats instead."""
        if quantization is None:
            return self.constant(array)
        if array.itemsize >= 4:
            return self.constant(quantization.dequantize(array))
        trailing = array.ndim - 1 - quantization.axis
        shape = (-1, *[1] * trailing) if quantization.scale.size > 1 else ()
        steps = self._cast_codes_to_float(array)
        if quantization.zero_point.any():
            steps -= self.constant(quantization.zero_point.astype(np.float32).reshape(shape))
        return steps * self.constant(quantization.scale.reshape(shape))

    def _cast_codes_to_float(self, codes: Array) -> Any:
        """Cast codes to float in pieces that Grappler folds, or oneDNN reorders them each call."""
        count = math.ceil(codes.size / _MAX_FOLDED_CAST)
        if count < 2 or codes.size > LARGEST_FOLDED:
            return tf.cast(self.constant(codes), tf.float32)
        parts = np.array_split(codes.ravel(), count)
        pieces = [tf.cast(self.constant(part), tf.float32) for part in parts]
        return tf.reshape(tf.concat(pieces, 0), codes.shape)

    def marked(self, weights: Any, scale: Array) -> Any:
        """Add a lossless fake-quant to weights, from which TFLiteConverter reads their scales."""
        is_single = scale.size == 1
        highest = self.constant(scale.reshape(() if is_single else -1)) * 127
        fake_quant = (
            tf.quantization.fake_quant_with_min_max_vars
            if is_single
            else tf.quantization.fake_quant_with_min_max_vars_per_channel
        )
        return fake_quant(weights, -highest, highest, narrow_range=True)

    def rounded(self, value: Any, tensor: Tensor) -> Any:
        """Fake-quantize `value` to the range of `tensor`, if that tensor is quantized."""
        if tensor.quantization is None:
            return value
        codes = np.iinfo(tensor.dtype)
        ends = tensor.quantization.dequantize(np.array([codes.min, codes.max]))
        low, high = map(float, ends)
        if before := self._grids.get(value.name):
            # TFLiteConverter mishandles two fake-quants in a row. So the codes stay as they are
            # where the new range holds them, and the converter requantizes if it has to.
            slack = float(tensor.quantization.scale[0])
            cuts_low, cuts_high = before[0] < low - slack, before[1] > high + slack
            if not (cuts_low or cuts_high):
                return value
            if cuts_low:
                value = tf.maximum(value, low) if low else tf.nn.relu(value)
            if cuts_high:
                value = tf.minimum(value, high)
        value = tf.quantization.fake_quant_with_min_max_vars(value, low, high, codes.bits)
        self._grids[value.name] = low, high, codes.bits
        return value

    def moved(self, value: Any, *sources: Any) -> Any:
        """Record that `value`, made of elements of `sources`, has their range if they share one."""
        first, *others = (self._grids.get(source.name) for source in sources)
        if first and all(grid == first for grid in others):
            self._grids[value.name] = first
        return value
