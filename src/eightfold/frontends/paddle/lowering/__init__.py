"""Turns a program in PIR, Paddle's graph format, into float ONNX, with one table of operators."""

# Importing these modules registers their lowerings in LOWERINGS.
from eightfold.frontends.paddle.lowering import (  # noqa: F401
    detection,
    elementwise,
    layers,
    reductions,
    shapes,
    spatial,
    suppression,
)
from eightfold.frontends.paddle.lowering.builder import LOWERINGS, POSITION
from eightfold.frontends.paddle.lowering.program import lower, operators_of

__all__ = ["LOWERINGS", "POSITION", "lower", "operators_of"]
