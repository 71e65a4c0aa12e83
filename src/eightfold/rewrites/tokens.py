"""Rewrites that let a matrix product round its input token by token, in standard operators."""

import zlib
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import SMALLEST_SCALE, Array
from eightfold.graph.editing import input_of, name_of, rank_of
from eightfold.graph.float_graph import Edit
from eightfold.graph.weights import BIAS, ROTATION, bias_slot
from eightfold.rewrites.base import Rewrite, Rewriter, derive
from eightfold.rewrites.constants import ShiftBias
from eightfold.rewrites.groups import by_input

_CENTERS = Edit("helper", "keeps the mean of the channels out of their rounding")
_ROTATES = Edit("helper", "spreads outliers over the channels before they are rounded")
_SCALES = Edit("helper", "gives each token a scale of its own")


def hadamard(size: int) -> Array:
    """An orthogonal matrix whose entries all have one magnitude. `size` is a power of two.

    It is Sylvester's, with the signs of the Rudin-Shapiro sequence on its columns. Without those,
    the mean of a block, which is large after a GELU, would all land in one channel.
    """
    index = np.arange(size)
    flips = np.bitwise_count(index[:, None] & index) + np.bitwise_count(index & index >> 1)
    return np.where(flips % 2, -1, 1).astype(np.float32) / np.float32(size**0.5)


def rotated(rows: Array, size: int) -> Array:
    """Rotate each group of `size` channels, which lie at equal steps along the last axis."""
    groups = rows.reshape(*rows.shape[:-1], size, -1)
    return np.asarray(hadamard(size) @ groups).reshape(rows.shape)


@dataclass(frozen=True, eq=False)
class CenterInputs(Rewrite):
    """Moves the `mean` of the input of `readers` to their biases: x @ W = (x - m) @ W + m @ W."""

    name = "center"
    readers: list[str]
    mean: Array

    def apply(self, rewriter: Rewriter) -> None:
        add, moments = partial(rewriter.add_float, _CENTERS), rewriter.statistics.moments
        mean = rewriter.constant(f"{self.readers[0]}/mean", self.mean)
        for value, siblings in by_input([*map(rewriter.weights, self.readers)]).items():
            centered = add("Sub", [value, mean], f"{siblings[0].node.name}/centered")
            centered.shape = value.shape
            for layer in siblings:
                name, product = name_of(layer.node), layer.node.outputs[0]
                layer.node.replace_input_with(0, centered)
                if not bias_slot(layer):
                    readers, zeros = list(product.uses()), np.zeros(layer.shape[layer.axis], "f")
                    bias = rewriter.constant(f"{name}/bias", zeros)
                    rewriter.reroute(product, add("Add", [product, bias], f"{name}/mean"), readers)
                ShiftBias(name, layer.rows() @ self.mean).apply(rewriter)
                if name in moments:
                    moments[name] = moments[name].mapped(np.ones_like(self.mean), -self.mean)


@dataclass(frozen=True, eq=False)
class RotateInputs(Rewrite):
    """Rotates the input of `readers` and their weights alike: x @ W = (x @ H') @ (H @ W)."""

    name = "rotate"
    readers: list[str]
    size: int

    def apply(self, rewriter: Rewriter) -> None:
        layers = [*map(rewriter.weights, self.readers)]
        for value, siblings in by_input(layers).items():
            name, channels = f"{siblings[0].node.name}/rotated", siblings[0].input_channels
            result = _add_rotation(rewriter, value, channels, hadamard(self.size), name)
            for layer in siblings:
                layer.node.replace_input_with(0, result)
        for layer in {x.value: x for x in layers}.values():
            derive(layer.value, partial(self._rotated_weights, layer.axis))
        moments = rewriter.statistics.moments
        # Only the means follow a rotation, and only bias correction still reads them.
        for name in moments.keys() & self.readers:
            moments[name] = replace(moments[name], total=rotated(moments[name].total, self.size))

    def _rotated_weights(self, axis: int, array: Array) -> Array:
        if axis == 0:
            return rotated(array, self.size)
        return np.asarray(hadamard(self.size) @ array.reshape(self.size, -1)).reshape(array.shape)


@dataclass(frozen=True, eq=False)
class RotateTable(Rewrite):
    """Rotates the table that `gather` reads, as its head was, and turns back the rows in use."""

    name = "rotate_table"
    gather: str
    size: int

    def apply(self, rewriter: Rewriter) -> None:
        table = rewriter.weights(self.gather)
        rows, readers = table.node.outputs[0], list(table.node.outputs[0].uses())
        rewriter.set_constant(table.node, table.index, table.array, "table")
        derive(table.value, partial(rotated, size=self.size))
        name, matrix = f"{self.gather}/unrotated", hadamard(self.size).T.copy()
        rewriter.reroute(rows, _add_rotation(rewriter, rows, table.shape[1], matrix, name), readers)


def _add_rotation(
    rewriter: Rewriter, value: ir.Value, channels: int, matrix: Array, name: str
) -> ir.Value:
    rank, size = rank_of(value), len(matrix)
    assert rank is not None
    grouped, whole = (
        rewriter.constant(f"{name}/shape", np.array([0] * (rank - 1) + sizes, np.int64))
        for sizes in ([size, channels // size], [channels])
    )
    shared = f"{ROTATION}{zlib.crc32(matrix.tobytes()):x}"
    constant = rewriter.graph.initializers.get(shared) or rewriter.constant(shared, matrix)
    groups = rewriter.add_float(_ROTATES, "Reshape", [value, grouped], f"{name}/groups")
    mixed = rewriter.add_float(_ROTATES, "MatMul", [constant, groups], f"{name}/mixed")
    result = rewriter.add_float(_ROTATES, "Reshape", [mixed, whole], name)
    result.shape = value.shape
    return result


@dataclass(frozen=True, eq=False)
class NormalizeTokens(Rewrite):
    """Brings each token that `readers` take to a peak of 1: x @ W = ((x / p) @ W) * p."""

    name = "normalize_tokens"
    readers: list[str]

    def apply(self, rewriter: Rewriter) -> None:
        least = rewriter.constant("tokens/least", np.float32(SMALLEST_SCALE))
        add = partial(rewriter.add_float, _SCALES)
        for value, siblings in by_input([*map(rewriter.weights, self.readers)]).items():
            name = f"{siblings[0].node.name}/tokens"
            magnitudes = add("Abs", [value], f"{name}/abs")
            largest = rewriter.add_extreme(_SCALES, "ReduceMax", magnitudes, -1, f"{name}/largest")
            peaks = add("Max", [largest, least], f"{name}/peaks")
            units = add("Div", [value, peaks], name)
            units.shape = value.shape
            for layer in siblings:
                layer.node.replace_input_with(0, units)
                _restore_peaks(rewriter, layer.node, peaks)


def _restore_peaks(rewriter: Rewriter, node: ir.Node, peaks: ir.Value) -> None:
    """Multiply a layer's result by `peaks`. Its bias is added after that."""
    product, bias = node.outputs[0], input_of(node, BIAS)
    readers, name = list(product.uses()), name_of(node)
    result = rewriter.add_float(_SCALES, "Mul", [product, peaks], f"{name}/rescaled")
    if bias:
        node.resize_inputs(BIAS)
        result = rewriter.add_float(_SCALES, "Add", [result, bias], f"{name}/biased")
    result.shape = product.shape
    rewriter.reroute(product, result, readers)
