"""The targets as they were when a Keras weights file did not describe its own quantizers."""

from dataclasses import replace

from eightfold.placement.costs import BY_PRODUCTS
from eightfold.placement.target import Target


def as_in_keras_version_1(target: Target) -> Target:
    """Then no layer was faster in float, and ONNX Runtime had no integer ConvTranspose."""
    kernels = dict(target.kernels)
    if target.name.startswith("onnxruntime"):
        del kernels["ConvTranspose"]
    return replace(target, kernels=kernels, costs=BY_PRODUCTS)
