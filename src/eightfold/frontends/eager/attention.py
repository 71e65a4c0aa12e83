"""Simulates attention's integer products on a framework's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from eightfold.arithmetic import SMALLEST_SCALE, Array
from eightfold.frontends.eager.framework import Framework
from eightfold.training.attention import Operands, Product


class SimulatedProduct:
    """Multiplies two tensors of the framework as the file will. `constant` makes such a tensor."""

    def __init__(
        self, rewrite: Product, framework: Framework, constant: Callable[[Array], Any]
    ) -> None:
        self._framework, self._operands = framework, Operands.of(rewrite)
        self.role, left, right, mean = self._operands
        if left is not None:
            self._left = constant(left[:, None].copy())
        tokens = 2 if self.role == "scores" else 1  # The keys come transposed.
        self._right, self._mean = (constant(np.expand_dims(x, tokens)) for x in (right, mean))

    def __call__(self, multiply: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        xp, is_joined, heads = self._framework.xp, left.ndim == 3, len(self._operands.mean)
        left, right = (xp.reshape(x, [-1, heads, *x.shape[-2:]]) for x in (left, right))
        mean = xp.cast_like(self._mean, right)
        right = self._rounded(right - mean, self._right, 1)
        if self.role == "scores":
            result = multiply(self._rounded(left, self._left, 0), right)
        else:
            peaks = xp.max(xp.as_float(xp.stop_gradient(left)), axis=-1, keepdims=True)
            result = (
                multiply(self._rounded(left, xp.maximum(peaks, SMALLEST_SCALE), 0), right) + mean
            )
        return xp.reshape(result, [-1, *result.shape[-2:]]) if is_joined else result

    def _rounded(self, x: Any, limit: Any, index: int) -> Any:
        """Fake-quantize the operand at `index`, whose highest code stands for `limit`."""
        lowest, highest = self._operands.codes(index)
        return self._framework.fake_quantize(x, limit / highest, lowest, highest)
