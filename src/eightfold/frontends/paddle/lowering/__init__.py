"""Turns a program in PIR, Paddle's graph format, into float ONNX, with one table of operators."""

# Importing these modules registers their lowerings in LOWERINGS.
from eightfold.frontends.paddle.lowering import (  # noqa: F401
    detection,
    elementwise,
    layers,
    reductions,
    shapes,
    spatial,
)
from eightfold.frontends.paddle.lowering.builder import LOWERINGS, POSITION, kind_of
from eightfold.frontends.paddle.lowering.program import CannotLower, lower, operators_of
from eightfold.frontends.paddle.lowering.suppression import SUPPRESSIONS

__all__ = [
    "LOWERINGS",
    "POSITION",
    "SUPPRESSIONS",
    "CannotLower",
    "kind_of",
    "lower",
    "operators_of",
]
