"""The interface of `paddle.quantization`. `eightfold.convert` then writes the file."""

from eightfold.compat.paddle_quantization import observers, quanters
from eightfold.compat.paddle_quantization.flows import PTQ, QAT, QuantConfig

__all__ = ["PTQ", "QAT", "QuantConfig", "observers", "quanters"]
