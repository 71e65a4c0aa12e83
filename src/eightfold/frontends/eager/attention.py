"""Simulates attention's integer products, from the rewrites that `convert` will replay.

Their ranges stay where calibration put them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from eightfold.arithmetic import SMALLEST_SCALE, Array
from eightfold.frontends.eager.framework import Framework
from eightfold.placement.completion import ATTENTION_FORMATS
from eightfold.rewrites.attention import NormalizeProbabilities, NormalizeScores
from eightfold.rewrites.base import load_rewrites

Product = NormalizeScores | NormalizeProbabilities


def integer_products(record: str | None) -> Iterator[tuple[str, Product]]:
    """Each product that the record of rewrites makes integer, after its node's name."""
    for rewrite in load_rewrites(record) if record else ():
        if isinstance(rewrite, NormalizeScores):
            yield rewrite.scores, rewrite
        elif isinstance(rewrite, NormalizeProbabilities):
            yield rewrite.mixes, rewrite


class SimulatedProduct:
    """Multiplies two tensors of the framework as the file will. `constant` makes such a tensor."""

    def __init__(
        self, rewrite: Product, framework: Framework, constant: Callable[[Array], Any]
    ) -> None:
        self._framework = framework
        self.role = "scores" if isinstance(rewrite, NormalizeScores) else "probabilities"
        if isinstance(rewrite, NormalizeScores):
            peaks = np.array(rewrite.peaks, np.float32).reshape(-1, 1, 1)
            ranges, mean = (x.reshape(len(peaks), -1, 1) for x in (rewrite.ranges, rewrite.mean))
            self._left, right = constant(ranges.swapaxes(1, 2).copy()), peaks / ranges
        else:
            right, mean = (x.reshape(rewrite.heads, 1, -1) for x in (rewrite.ranges, rewrite.mean))
        self._right, self._mean, self._heads = constant(right), constant(mean), len(mean)

    def __call__(self, multiply: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        xp, is_joined = self._framework.xp, left.ndim == 3
        left, right = (xp.reshape(x, [-1, self._heads, *x.shape[-2:]]) for x in (left, right))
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
        format = ATTENTION_FORMATS[self.role][index]
        zero = (format.lowest + format.highest + 1) // 2 if format.symmetric else 0
        lowest, highest = format.lowest - zero, format.highest - zero
        return self._framework.fake_quantize(x, limit / highest, lowest, highest)
