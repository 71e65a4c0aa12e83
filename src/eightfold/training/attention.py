"""How training rounds the operands of attention's integer products, in any framework.

It reads the rewrites that `convert` will replay, so the ranges stay where calibration put them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from eightfold.arithmetic import Array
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


class Operands(NamedTuple):
    """The ranges of one product's operands, each with the shape (heads, channels).

    Attributes:
        left: The value of the queries' highest code. Probabilities have one for each row instead.
        right: The same for the keys or the values, after they have lost their `mean`.
    """

    role: str
    left: Array | None
    right: Array
    mean: Array

    @classmethod
    def of(cls, product: Product) -> "Operands":
        if isinstance(product, NormalizeProbabilities):
            ranges, mean = (x.reshape(product.heads, -1) for x in (product.ranges, product.mean))
            return cls("probabilities", None, ranges, mean)
        peaks = np.array(product.peaks, np.float32)[:, None]
        ranges, mean = (x.reshape(len(peaks), -1) for x in (product.ranges, product.mean))
        return cls("scores", ranges, peaks / ranges, mean)

    def codes(self, index: int) -> tuple[int, int]:
        """The lowest and the highest code of the operand at `index`, counted from zero's."""
        format = ATTENTION_FORMATS[self.role][index]
        zero = (format.lowest + format.highest + 1) // 2 if format.symmetric else 0
        return format.lowest - zero, format.highest - zero
