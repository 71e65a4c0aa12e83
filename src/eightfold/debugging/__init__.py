"""The debugger: TFLite's interface to `analysis`, and its verdict, CSV and report."""

from eightfold.debugging.debugger import QuantizationDebugger
from eightfold.debugging.options import QuantizationDebugOptions

__all__ = ["QuantizationDebugOptions", "QuantizationDebugger"]
