"""The observers of `paddle.quantization.observers`."""

from eightfold.quanters import AbsmaxObserver

__all__ = ["AbsmaxObserver"]
