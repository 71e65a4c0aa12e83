"""Quanters say how a tensor is quantized: its bit width, its symmetry, and how its range is chosen.

To write your own, subclass `QuanterFactory` and override `choose_range`.
"""

from eightfold.quanters.base import QuanterFactory
from eightfold.quanters.observers import (
    AUTO,
    MSE,
    AbsmaxObserver,
    Auto,
    AverageMinMax,
    Dynamic,
    Entropy,
    Equalized,
    FakeQuanterWithAbsMaxObserver,
    FixedRange,
    LearnedStep,
    MinMax,
    MovingAverage,
    Percentile,
    PerToken,
)

__all__ = [
    "AUTO",
    "MSE",
    "AbsmaxObserver",
    "Auto",
    "AverageMinMax",
    "Dynamic",
    "Entropy",
    "Equalized",
    "FakeQuanterWithAbsMaxObserver",
    "FixedRange",
    "LearnedStep",
    "MinMax",
    "MovingAverage",
    "PerToken",
    "Percentile",
    "QuanterFactory",
]
