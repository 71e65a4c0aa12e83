"""Keras's activation functions."""

from __future__ import annotations

from typing import Any

from keras import ops

from eightfold.frontends.keras.lowering.elementwise import clip, unary
from eightfold.frontends.keras.registry import OPERATIONS, lowers
from eightfold.frontends.keras.tensor import Tensor


def _along(op_type: str, x: Tensor, axis: Any = -1) -> Any:
    if isinstance(axis, int):
        return unary(op_type, x, axis=x.stored_axis(axis))
    logarithms = x - ops.logsumexp(x, axis=axis, keepdims=True)
    return ops.exp(logarithms) if op_type == "Softmax" else logarithms


@lowers("glu")
def glu(x: Tensor, axis: int = -1) -> Any:
    values, gates = ops.split(x, 2, axis)
    return values * ops.sigmoid(gates)


@lowers("sparsemax")
def sparsemax(x: Tensor, axis: int = -1) -> Any:
    """The threshold is the largest of (sum of the k largest - 1) / k."""
    last = ops.moveaxis(x, axis, -1)
    descending, _ = ops.top_k(last, last.shape[-1])
    candidates = (ops.cumsum(descending, axis=-1) - 1) / ops.arange(1, last.shape[-1] + 1)
    return ops.moveaxis(ops.relu(last - ops.max(candidates, axis=-1, keepdims=True)), -1, axis)


_ACTIVATIONS: dict[str, Any] = {
    "celu": lambda x, alpha=1.0: unary("Celu", x, alpha=float(alpha)),
    "elu": lambda x, alpha=1.0: unary("Elu", x, alpha=float(alpha)),
    "gelu": lambda x, approximate=True: unary(
        "Gelu", x, approximate="tanh" if approximate else "none"
    ),
    "hard_shrink": lambda x, threshold=0.5: unary("Shrink", x, lambd=float(threshold)),
    "hard_sigmoid": lambda x: unary("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "hard_silu": lambda x: x * ops.hard_sigmoid(x),
    "hard_tanh": lambda x: clip(x, -1.0, 1.0),
    "leaky_relu": lambda x, negative_slope=0.2: unary("LeakyRelu", x, alpha=float(negative_slope)),
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "log_softmax": lambda x, axis=-1: _along("LogSoftmax", x, axis),
    "relu": lambda x: unary("Relu", x),
    "relu6": lambda x: clip(x, 0.0, 6.0),
    "selu": lambda x: unary("Selu", x),
    "sigmoid": lambda x: unary("Sigmoid", x),
    "silu": lambda x: x * ops.sigmoid(x),
    "soft_shrink": lambda x, threshold=0.5: unary(
        "Shrink", x, lambd=float(threshold), bias=float(threshold)
    ),
    "softmax": lambda x, axis=-1: _along("Softmax", x, axis),
    "softplus": lambda x: unary("Softplus", x),
    "softsign": lambda x: unary("Softsign", x),
    "sparse_plus": lambda x: ops.where(x < 1, ops.square(ops.maximum(x, -1) + 1) / 4, x),
    "sparse_sigmoid": lambda x: unary("HardSigmoid", x, alpha=0.5, beta=0.5),
    "squareplus": lambda x, b=4: (x + ops.sqrt(x * x + b)) / 2,
    "tanh_shrink": lambda x: x - ops.tanh(x),
    "threshold": lambda x, threshold, default_value: ops.where(x > threshold, x, default_value),
}
OPERATIONS.update(_ACTIVATIONS)
