"""Detects decomposed layer normalization numerically, since each release writes other ops."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.lifting.operands import CLAMPS, activation_of, operand
from eightfold.backends.litert.lifting.sizes import Sizes
from eightfold.backends.litert.model import Operator, Tensor

_MAX_OPERATORS = 20  # Keras writes a layer normalization as twelve operators.
_MAX_WIDTH = 1 << 16
_TOLERANCE = 1e-9
_ANY = -np.inf, np.inf
# Test rows at these scales rule out near matches, such as a clamped layer normalization.
_SCALES = np.array([0, 1, 1, 1e-3, 1e-2, 1e2])[:, None]

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "DIV": np.divide,
    "MAXIMUM": np.maximum,
    "MEAN": lambda x: x.mean(-1, keepdims=True),
    "MUL": np.multiply,
    "NEG": np.negative,
    "POW": np.power,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "SQUARED_DIFFERENCE": lambda x, y: np.square(x - y),
    "SUB": np.subtract,
}


def layer_normalization(
    mean: Operator, following: Sequence[Operator], sizes: Sizes, floats: Mapping[Tensor, Array]
) -> tuple[Operator, Operator] | None:
    """Match a layer normalization from `mean` on. Return its last operator and the fused one.

    `following` are the operators from `mean` on, and `floats` the model's float constants.
    """
    x = operand(mean)
    rank, width = len(sizes.of(x)), (1, *sizes.of(x))[-1]
    if x.dtype != np.float32 or not isinstance(width, int) or not 1 < width <= _MAX_WIDTH:
        return None
    rows = np.random.default_rng(0).standard_normal((len(_SCALES), width))
    rows[1] = np.where(np.arange(width) % 2, 1, -1)  # Far from the mean, so that gamma can be read.
    known, epsilons, found = {x: rows * _SCALES}, list[float](), None
    for operator in following:
        if len(known) > _MAX_OPERATORS:
            break
        inputs = _operands_for_test_rows(operator, known, floats, sizes, rank, width)
        if inputs is None:
            continue
        with np.errstate(all="ignore"):
            result = _FUNCTIONS[operator.kind](*inputs)
            known[operator.outputs[0]] = result.clip(*CLAMPS.get(activation_of(operator), _ANY))
            if operator.kind == "ADD" and result.shape[-1] == 1:
                epsilons += [each.item() for each in inputs if each.size == 1]
            fit = epsilons and _fit_gamma_beta(known[x], known[operator.outputs[0]], epsilons[0])
        if fit:
            gamma, beta = (
                Tensor(f"{operator.name}/{role}", x.dtype, (width,), part.astype(np.float32))
                for role, part in zip(("gain", "shift"), fit, strict=True)
            )
            options, ends = {"epsilon": epsilons[0]}, operator.outputs
            merged = Operator("layer normalization", [x, gamma, beta], ends, options, operator.name)
            found = operator, merged
    return found


def _operands_for_test_rows(
    operator: Operator,
    known: Mapping[Tensor, Array],
    floats: Mapping[Tensor, Array],
    sizes: Sizes,
    rank: int,
    width: int,
) -> list[Array] | None:
    """The operator's operands for the test rows, or `None` unless it works within each row."""
    tensors = [x for x in operator.inputs if x]
    if operator.kind not in _FUNCTIONS or not any(x in known for x in tensors):
        return None
    if activation_of(operator) not in ("NONE", *CLAMPS):
        return None
    if operator.kind == "MEAN":
        axes = sizes.constant(tensors.pop())
        if axes not in ([-1], [rank - 1]) or not operator.options.get("keepDims"):
            return None
    inputs = []
    for x in tensors:
        data = floats.get(x)
        fits = data is not None and data.ndim <= rank and data.size in (1, width)
        if data is not None and fits and data.size == (1, *data.shape)[-1]:
            inputs.append(data.ravel().astype(np.float64))
        elif x in known:
            inputs.append(known[x])
    return inputs if len(inputs) == len(tensors) else None


def _fit_gamma_beta(x: Array, y: Array, epsilon: float) -> tuple[Array, Array] | None:
    """Gamma and beta, if y = gamma * (x - mean) / sqrt(variance + epsilon) + beta."""
    if y.shape != x.shape:
        return None
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    gamma, beta = (y[1] - y[0]) / unit[1], y[0]
    error = np.abs(unit * gamma + beta - y).max()
    return (gamma, beta) if error <= _TOLERANCE * np.abs(y).max() and gamma.any() else None
