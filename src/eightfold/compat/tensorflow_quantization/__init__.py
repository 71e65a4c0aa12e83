"""The interface of NVIDIA's `tensorflow_quantization`, for Keras 2 and 3 and the `tensorrt` target.

The `G_*` settings are read when `quantize_model` is called.
"""

from typing import TYPE_CHECKING

from eightfold.frontends import keras_frontend

if not TYPE_CHECKING:
    keras_frontend()  # Chooses a Keras backend, or raises an error naming the missing extra.

from eightfold.compat.tensorflow_quantization import custom_qdq_cases, quantizers
from eightfold.compat.tensorflow_quantization.custom_qdq_case_base import CustomQDQInsertionCase
from eightfold.compat.tensorflow_quantization.quantize import QuantizationSpec, quantize_model
from eightfold.compat.tensorflow_quantization.quantize_wrapper_base import BaseQuantizeWrapper
from eightfold.compat.tensorflow_quantization.quantize_wrappers import (
    NonWeightedBaseQuantizeWrapper,
    WeightedBaseQuantizeWrapper,
)
from eightfold.compat.tensorflow_quantization.utils import (
    CreateAssetsFolders,
    convert_keras_model_to_onnx,
    convert_saved_model_to_onnx,
)

__all__ = [
    "G_NARROW_RANGE",
    "G_NUM_BITS",
    "G_SYMMETRIC",
    "BaseQuantizeWrapper",
    "CreateAssetsFolders",
    "CustomQDQInsertionCase",
    "NonWeightedBaseQuantizeWrapper",
    "QuantizationSpec",
    "WeightedBaseQuantizeWrapper",
    "convert_keras_model_to_onnx",
    "convert_saved_model_to_onnx",
    "custom_qdq_cases",
    "quantize_model",
    "quantizers",
]

__version__ = "0.2.0"  # The version of NVIDIA's toolkit that this package mirrors.

G_NUM_BITS = 8
G_NARROW_RANGE = True
G_SYMMETRIC = True
