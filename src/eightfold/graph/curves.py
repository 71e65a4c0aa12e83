"""Identifies the function that a chain of elementwise nodes computes, in any exporter's form.

The nodes are evaluated on a grid, so that no form needs a pattern of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import constant_of, is_float, operand, operator_of, rank_of
from eightfold.graph.folding import SMALLEST_SENTINEL, affine_of
from eightfold.graph.weights import Weights

# The grid is dense where activations bend, and wide enough to reach any realistic clamp.
_POSITIVE = np.r_[0.01, 0.1, np.arange(1, 33) / 4, 2 ** (np.arange(13, 41) / 4), 1e6, 1e12]
GRID = np.sort(np.concatenate([-_POSITIVE, [0], _POSITIVE]))[:, None]
_ZERO = len(_POSITIVE)
_MOST_NODES = 10  # The tanh approximation of GELU takes nine nodes.
_TOLERANCE = 1e-5  # The tolerance allows for constants such as 1/6 being stored as float32.
_FLAT = 1e-3  # A change below this is flat: it is far less than such a tensor's quantization scale.

_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def _hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.asarray(np.clip(alpha * x + beta, 0, 1))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Div": np.divide,
    "Erf": _erf,
    # The tanh and erf forms of GELU differ by under 0.001, and only the flat tail matters here.
    "Gelu": lambda x, approximate="": x * (1 + _erf(x / 2**0.5)) / 2,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": _sigmoid,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


@dataclass(frozen=True)
class Curve:
    """A self-contained chain of elementwise `nodes` that computes `result` from `source` alone.

    `values` has the result for each point of `GRID`: in one column, or in one for each channel.
    """

    source: ir.Value
    nodes: tuple[ir.Node, ...]
    values: Array

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def is_hard_swish(self) -> bool:
        return self.equals(_FUNCTIONS["HardSwish"](GRID))

    def is_gelu(self) -> bool:
        """Whether the function is GELU, or its tanh approximation."""
        return bool(np.allclose(self.values, _FUNCTIONS["Gelu"](GRID), _TOLERANCE, _FLAT))

    def affine(self) -> tuple[Array, Array] | None:
        """The scale and the shift, if the function is `scale * x + shift`."""
        shift = self.values[_ZERO]
        scale = self.values[-1] / GRID[-1] - shift / GRID[-1]
        return (scale, shift) if self.equals(scale * GRID + shift) else None

    def slopes(self) -> Array | None:
        """The negative-side slopes, if the function is a PReLU."""
        slopes: Array = self.values[0] / GRID[0]
        return slopes if self.equals(_FUNCTIONS["PRelu"](GRID, slopes)) else None

    def floors(self, tolerance: float) -> Array:
        """For each channel, the largest input up to zero below which the function is flat."""
        is_flat = np.abs(self.values[: _ZERO + 1] - self.values[0]) <= tolerance
        last = np.logical_and.accumulate(is_flat).sum(axis=0) - 1
        return np.where(last > 0, GRID[last, 0], -np.inf)

    def equals(self, expected: Array) -> bool:
        return bool(np.allclose(self.values, expected, rtol=_TOLERANCE, atol=_TOLERANCE / 10))


def curves_from(source: ir.Value) -> Iterator[Curve]:
    """Yield the elementwise chains that start at `source`, from the shortest to the longest."""
    known: dict[ir.Value | None, Array] = {source: GRID}
    nodes: list[ir.Node] = []
    while is_float(source) and len(nodes) < _MOST_NODES:
        readers = (n for value in known if value for n in value.consumers() if n not in nodes)
        steps = ((n, evaluated(n, known, source)) for n in readers if n.graph is source.graph)
        node, values = next((step for step in steps if step[1] is not None), (None, None))
        if node is None or values is None:
            return
        inner = [each.outputs[0] for each in nodes]
        nodes.append(node)
        known[node.outputs[0]] = values
        if all(
            v.uses() and not v.is_graph_output() and {*v.consumers()} <= {*nodes} for v in inner
        ):
            yield Curve(source, tuple(nodes), values)


def floor_of(source: ir.Value) -> float:
    """The value below which the tensor's consumers give a constant, like -3 for hard-swish."""
    return float(floors_of(source).min())


def floors_of(source: ir.Value) -> Array:
    """The values below which the tensor's consumers give a constant, per channel if they differ."""
    for curve in () if source.is_graph_output() else curves_from(source):
        # Skip saturating functions such as sigmoid, whose tiny outputs may still matter.
        slope = np.abs(curve.values[-1] / GRID[-1]).min()
        if {*source.consumers()} <= {*curve.nodes} and slope > _TOLERANCE:
            return curve.floors(_FLAT * slope)
    return np.array([-np.inf])


def largest_logit(bits: int) -> float:
    """The logit beyond which a sigmoid that is quantized to `bits` saturates."""
    return (bits + 1) * math.log(2)


def layout_of(value: ir.Value) -> tuple[int, int] | None:
    """A tensor's rank and its channel count (the length of axis 1), if they are known."""
    if value.shape is not None and len(value.shape) > 1 and isinstance(value.shape[1], int):
        return len(value.shape), value.shape[1]
    node = value.producer()
    if node and operator_of(node) == "Conv" and (weights := Weights.of(node)):
        return len(weights.shape), weights.shape[0]
    return layout_of(operand(node)) if node and operator_of(node) == "Relu" else None


def evaluated(node: ir.Node, known: dict[ir.Value | None, Array], source: ir.Value) -> Array | None:
    """Evaluate a node on the grid, if its inputs are `known` or are per-channel constants."""
    operator = operator_of(node)
    if operator == "BatchNormalization" and node.inputs[0] in known and len(node.outputs) == 1:
        affine = affine_of(node)
        return affine and known[node.inputs[0]] * affine[0] + affine[1]
    if operator not in _FUNCTIONS:
        return None
    operands = [known[v] if v in known else v and _by_channel(v, source) for v in node.inputs]
    if any(given is not None and x is None for given, x in zip(node.inputs, operands, strict=True)):
        return None
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    with np.errstate(all="ignore"):
        values = np.asarray(_FUNCTIONS[operator](*operands, **settings), float)
    return values if np.isfinite(values).all() else None


def _by_channel(value: ir.Value, source: ir.Value) -> Array | None:
    """A constant as a scalar or a per-channel vector; `None` if it broadcasts any other way."""
    tensor, (rank, channels) = value.const_value, layout_of(source) or (rank_of(source) or 0, 0)
    if tensor is None or not is_float(value) or len(tensor.shape) > rank:
        return None
    shape = (1,) * (rank - len(tensor.shape)) + tuple(tensor.shape.numpy())
    if tensor.size != 1 and not (rank > 1 and tensor.size == shape[1] == channels):
        return None
    constant = np.asarray(constant_of(value), float).ravel()
    return constant if np.abs(constant).max() < SMALLEST_SENTINEL else None
