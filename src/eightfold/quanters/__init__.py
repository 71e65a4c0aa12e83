"""Quanters say how a tensor is quantized: its bit width, its symmetry, and how its range is chosen.

To write your own, subclass `QuanterFactory` and override `choose_range`.
"""

from eightfold.quanters.base import QuanterFactory
from eightfold.quanters.extremes import (
    AUTO,
    AbsmaxObserver,
    Auto,
    AverageMinMax,
    Dynamic,
    FakeQuanterWithAbsMaxObserver,
    FixedRange,
    MinMax,
    MovingAverage,
)
from eightfold.quanters.histograms import MSE, Entropy, LearnedStep, Percentile

__all__ = [
    "AUTO",
    "MSE",
    "AbsmaxObserver",
    "Auto",
    "AverageMinMax",
    "Dynamic",
    "Entropy",
    "FakeQuanterWithAbsMaxObserver",
    "FixedRange",
    "LearnedStep",
    "MinMax",
    "MovingAverage",
    "Percentile",
    "QuanterFactory",
]
