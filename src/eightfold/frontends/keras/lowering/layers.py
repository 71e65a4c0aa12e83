"""Built-in layers that export better as a whole than by opening their `call`."""

from __future__ import annotations

from typing import Any

import numpy as np
from keras import layers, ops

from eightfold.frontends.keras.calls import own_call
from eightfold.frontends.keras.lowering.shapes import move_axis, reshape
from eightfold.frontends.keras.registry import register_lowering
from eightfold.frontends.keras.tensor import Tensor, as_array


@register_lowering(layers.LayerNormalization)
def layer_normalization(layer: Any, inputs: Tensor) -> Any:
    axes = [axis % inputs.ndim for axis in np.atleast_1d(layer.axis)]
    if layer.rms_scaling or axes != list(range(axes[0], inputs.ndim)):
        return own_call(layer)(inputs)
    gamma = as_array(layer.gamma) if layer.scale else np.ones(inputs.shape[axes[0] :], "f")
    beta = as_array(layer.beta) if layer.center else np.zeros_like(gamma)
    options = {"axis": -len(axes), "epsilon": float(layer.epsilon)}
    return inputs.onnx("LayerNormalization", gamma, beta, **options)


@register_lowering(layers.UpSampling2D)
def upsampling(layer: Any, inputs: Tensor) -> Any:
    if layer.interpolation != "nearest":
        return own_call(layer)(inputs)
    axis = -1 if layer.data_format == "channels_last" else 1
    scales = np.array([1, 1, *layer.size], np.float32)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return move_axis(move_axis(inputs, axis, 1).onnx("Resize", None, scales, **options), 1, axis)


@register_lowering(layers.TimeDistributed)
def time_distributed(layer: Any, inputs: Tensor, **_: Any) -> Any:
    steps = layer.layer(reshape(inputs, (-1, *inputs.shape[2:])))
    return ops.reshape(steps, (*inputs.shape[:2], *steps.shape[1:]))


@register_lowering(layers.PReLU)
def prelu(layer: Any, inputs: Tensor) -> Any:
    slopes = as_array(layer.alpha)[None].transpose(inputs.order)
    return inputs.stored.onnx("PRelu", np.ascontiguousarray(slopes)).viewed(inputs.order)


def vanish(layer: Any, data: Any, **_: Any) -> Any:
    return data


# Augmentations do nothing at inference, but they ask the backend for random numbers all the same.
for _name in dir(layers):
    _is_augmentation = _name.startswith("Rand") or _name in ("AugMix", "CutMix", "MixUp", "Mosaic")
    if _is_augmentation and _name != "RandomCrop":
        register_lowering(getattr(layers, _name), vanish)
