"""Finds the layer that quantization hurts, shows why, and says what mends it.

Everything is read from the quantized file, so all tools' files go one way:

    canonical > roundings > pairing > anatomy    what is rounded, and which layer answers for it
    twin > probes > tallies > survey             one pass over the data: each layer's error
    switchboard > effects > diagnosis            each layer's effect on the output, and its cause
    table, charts, report                        CSV and HTML
"""

from eightfold.debugging.debugger import QuantizationDebugger
from eightfold.debugging.options import QuantizationDebugOptions

__all__ = ["QuantizationDebugOptions", "QuantizationDebugger"]
