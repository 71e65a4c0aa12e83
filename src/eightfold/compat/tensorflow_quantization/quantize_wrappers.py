"""The wrappers of the layer classes that are quantizable by default, and bases for new ones."""

from eightfold.compat.tensorflow_quantization.quantize_wrapper_base import BaseQuantizeWrapper

DISABLED_LAYER_QUANTIZATION_DEFAULT = [
    "Add",
    "BatchNormalization",
    "Concatenate",
    "MaxPooling2D",
    "Multiply",
]
"""The classes that stay float in full mode, unless a spec or a case picks them."""


class WeightedBaseQuantizeWrapper(BaseQuantizeWrapper):
    """Quantizes a layer's input, and its kernel with a scale for each output channel."""


class NonWeightedBaseQuantizeWrapper(BaseQuantizeWrapper):
    """Quantizes a layer's input."""


class NonWeightedBaseQuantizeWrapperForMultipleInputs(BaseQuantizeWrapper):
    """Quantizes a layer's inputs, or those in its entry's `quantization_index`."""


class Conv2DQuantizeWrapper(WeightedBaseQuantizeWrapper): ...


class DenseQuantizeWrapper(WeightedBaseQuantizeWrapper): ...


class DepthwiseConv2DQuantizeWrapper(WeightedBaseQuantizeWrapper): ...


class AveragePooling2DQuantizeWrapper(NonWeightedBaseQuantizeWrapper): ...


class GlobalAveragePooling2DQuantizeWrapper(NonWeightedBaseQuantizeWrapper): ...


class MaxPooling2DQuantizeWrapper(NonWeightedBaseQuantizeWrapper): ...


class BatchNormalizationQuantizeWrapper(NonWeightedBaseQuantizeWrapper): ...


class AddQuantizeWrapper(NonWeightedBaseQuantizeWrapperForMultipleInputs): ...


class MultiplyQuantizeWrapper(NonWeightedBaseQuantizeWrapperForMultipleInputs): ...


class ConcatenateQuantizeWrapper(NonWeightedBaseQuantizeWrapperForMultipleInputs): ...
