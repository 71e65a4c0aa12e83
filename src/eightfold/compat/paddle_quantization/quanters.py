"""The fake quantizers of `paddle.quantization.quanters`."""

from eightfold.quanters import FakeQuanterWithAbsMaxObserver

__all__ = ["FakeQuanterWithAbsMaxObserver"]
