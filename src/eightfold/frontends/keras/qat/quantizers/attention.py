"""The quantizer of one of attention's integer products."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from eightfold.arithmetic import SMALLEST_SCALE
from eightfold.frontends.keras.qat.quantizers.base import (
    QuantizerLayer,
    fake_quant_straight_through,
)
from eightfold.placement.completion import ATTENTION_FORMATS
from eightfold.training.attention import Operands, integer_products


@keras.saving.register_keras_serializable("eightfold", "AttentionQuantizer")
class AttentionQuantizer(QuantizerLayer):
    """Rounds a product's operands as its file will. It has no variables.

    `record` holds the one rewrite that gives their ranges.
    """

    def __init__(self, record: str, name: str) -> None:
        ((_, product),) = integer_products(record)
        operands = Operands.of(product)
        super().__init__(ATTENTION_FORMATS[operands.role][0], "fixed", name=name)
        self.record = record
        self._operands: Callable[[], Operands] = lambda: operands  # Keras would wrap a bare tuple.

    def apply(self, part: str, x: Any) -> Any:
        """Round one part of attention. Probabilities aside, it is (batch, tokens, heads, size)."""
        if self.tracing or not self.enabled:
            return x
        role, left, right, mean = self._operands()
        exact = ops.cast(x, "float32")
        match role, part:
            case "scores", "query":
                rounded = self._rounded(exact, left, 0)
            case ("scores", "key") | ("probabilities", "value"):
                rounded = self._rounded(ops.subtract(exact, mean), right, 1)
            case "probabilities", "probabilities":
                peaks = ops.max(ops.stop_gradient(exact), axis=-1, keepdims=True)
                rounded = self._rounded(exact, ops.maximum(peaks, SMALLEST_SCALE), 0)
            case "probabilities", "result":
                rounded = ops.add(exact, mean)
            case _:
                return x
        return ops.cast(rounded, x.dtype)

    def _rounded(self, x: Any, limit: Any, index: int) -> Any:
        operands = self._operands()
        format, (_, highest) = ATTENTION_FORMATS[operands.role][index], operands.codes(index)
        scale = ops.divide(limit, highest)
        return fake_quant_straight_through(x, scale, format.highest - highest, format)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "record": self.record}
