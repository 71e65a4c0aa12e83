"""The interface of TFLite's quantization debugger, from `tf.lite.experimental`."""

from eightfold.compat.tf_lite.debugger import QuantizationDebugger
from eightfold.debugging.options import QuantizationDebugOptions

__all__ = ["QuantizationDebugOptions", "QuantizationDebugger"]
