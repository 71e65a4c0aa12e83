"""Pairs the nodes and constants of a quantized file with their originals in the float model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import EightfoldError, ModelError
from eightfold.graph.editing import (
    clamp_bounds,
    constant_of,
    input_of,
    name_of,
    operand,
    sole_consumer,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold
from eightfold.graph.qdq.pairs import QdqPair, StoredConstant, looked_up
from eightfold.graph.storage import SOURCE_CONSTANTS
from eightfold.graph.weights import BIAS, PRODUCTS, Weights, channel_axis
from eightfold.rewrites.base import MISFITS, replay, rewrites_of

# Rounding to 4 bits leaves a relative error near 0.15, and unrelated weights are 1.4 apart.
_MAX_WEIGHT_ERROR = 0.3
_COMPARED_VALUES = 1024
_FITTING_ROUNDS = 8  # Of alternating least squares.


def replayed(float_graph: FloatGraph, quantized: ir.Model) -> FloatGraph:
    """The float graph with the quantized file's folds and rewrites applied, so that names match."""
    graph = float_graph.flat()
    graph.model.meta.update(float_graph.model.meta)
    kept = {node.name for node in quantized.graph.all_nodes()}
    fold(graph, lambda host, guest: guest.name not in kept)
    try:
        replay(graph, rewrites_of(quantized))
    except EightfoldError:
        raise
    except MISFITS as cause:
        raise ModelError(
            f"The quantized file's record of rewrites does not fit this float model ({cause!r}). "
            "Pass the model that the file was made from."
        ) from cause
    return graph


@dataclass(frozen=True, eq=False)
class PairedConstant:
    """A node's constant input as the file stores it, and as it was before rounding, if known."""

    node: ir.Node
    index: int
    stored: StoredConstant
    exact: ir.TensorProtocol | None


class Pairing:
    """Finds the float original of a quantized node by a name, or else by its weights' values.

    Args:
        float_graph: The float graph, folded and rewritten as the file's was.
        trust_names: Whether node names are reliable. In other tools' files they may be missing,
            and those given at loading then depend on which nodes were dropped.
    """

    def __init__(
        self, float_graph: FloatGraph, pairs: Sequence[QdqPair], trust_names: bool
    ) -> None:
        self._trust_names = trust_names
        self._by_name = {node.name: node for node in float_graph.graph}
        self._by_output = {value.name: node for node in float_graph.graph for value in node.outputs}
        self._by_weight = {
            value.name: node
            for node in float_graph.graph
            for value in node.inputs[:2]
            if value and value.const_value is not None and len(value.uses()) == 1
        }
        self._layers = [x for x in map(Weights.of, float_graph.graph) if x]
        self._by_values: dict[ir.Node, ir.Node | None] = {}
        self._source_constants = float_graph.model.meta.get(SOURCE_CONSTANTS, {})
        self._quantized_as = {pair.source: pair.results for pair in pairs}
        self._pair_of = {value: pair for pair in pairs for value in pair.results}

    def original(self, node: ir.Node) -> ir.Node | None:
        return next((found for found in self._candidates(node) if _are_alike(found, node)), None)

    def absorbed_clamp(self, node: ir.Node) -> tuple[float, float] | None:
        """The limits of a Relu or Clip that was absorbed into the quantizer after `node`."""
        original = self.original(node)
        clamp = original and sole_consumer(original.outputs[0])
        output = node.outputs[0]
        if output not in self._quantized_as:
            return None
        readers = [n for value in self._quantized_as[output] for n in value.consumers()]
        is_kept = any(clamp_bounds(reader) == clamp_bounds(clamp) for reader in readers)
        return None if is_kept else clamp_bounds(clamp)

    def constants(self, node: ir.Node, host: ir.Node | None = None) -> Iterator[PairedConstant]:
        """The constants that quantization changed. `host` is the layer whose bias `node` adds."""
        table = looked_up(node)
        for index, value in enumerate(node.inputs):
            if stored := table[0] if table and index == 0 else StoredConstant.of(value):
                exact = self._unquantized_constant(node, index, stored, host)
                if stored.scale is not None or (exact and _differ(exact, stored.tensor)):
                    yield PairedConstant(node, index, stored, exact)

    def _candidates(self, node: ir.Node) -> Iterator[ir.Node | None]:
        if self._trust_names:
            yield self._by_name.get(node.name)
            return
        for value in (node.outputs[0], *self._quantized_as.get(node.outputs[0], ())):
            producer = self._by_output.get(value.name)
            yield producer
            if producer and clamp_bounds(producer):
                yield operand(producer).producer()
        for stored in filter(None, map(StoredConstant.of, node.inputs[:2])):
            yield self._by_weight.get(name_of(stored.value).partition("_quantized")[0])
        if node not in self._by_values:
            self._by_values[node] = self._layer_with_weights_of(node)
        yield self._by_values[node]
        yield self._by_name.get(node.name)

    def _layer_with_weights_of(self, node: ir.Node) -> ir.Node | None:
        """The float layer whose weights the node has, for files that share no names with it."""
        stored = StoredConstant.of(node.inputs[1]) if node.op_type in PRODUCTS else None
        if stored is None:
            return None
        rounded, ranks = stored.values().squeeze(), {}
        for layer in self._layers:
            sizes = sorted(size for size in layer.shape if size > 1)
            if _are_alike(layer.node, node) and sizes == sorted(rounded.shape):
                exact = layer.array if layer.axis == channel_axis(node) else layer.array.T
                error = relative_error(exact.squeeze(), rounded)
                # Of layers with tied weights, take the namesake, or else the next that is free.
                is_taken = layer.node in self._by_values.values()
                if error < _MAX_WEIGHT_ERROR:
                    ranks[layer.node] = error, layer.node.name != node.name, is_taken
        return min(ranks, key=ranks.__getitem__, default=None)

    def _unquantized_constant(
        self, node: ir.Node, index: int, stored: StoredConstant, host: ir.Node | None
    ) -> ir.TensorProtocol | None:
        original = self.original(node)
        if original is None and host and not input_of(host, BIAS):
            original, index = self.original(host), BIAS
        if original is None:
            return stored.tensor if stored.is_raw else self._source_constant(node, index, stored)
        value = input_of(original, index)
        if value is None and index == BIAS and original.op_type in PRODUCTS:
            return ir.tensor(np.zeros(stored.shape, np.float32))
        if value is None or (exact := value.const_value) is None:
            return None
        if node.op_type in PRODUCTS and index == 1:
            exact = self._align_float_weights(node, original, exact)
        if exact.shape == stored.tensor.shape or exact.size != stored.tensor.size:
            return exact if exact.shape == stored.tensor.shape else None
        return ir.tensor(exact.numpy().reshape(stored.shape))

    def _source_constant(
        self, node: ir.Node, index: int, stored: StoredConstant
    ) -> ir.TensorProtocol | None:
        """The float value of a .tflite normalization's vector, whose node was merged on import."""
        data = self._source_constants.get((node.name, index))
        if data is None or not data.size == stored.tensor.size == max(stored.shape, default=1):
            return None
        return ir.tensor(data.reshape(stored.shape)) if data.dtype == np.float32 else None

    def _align_float_weights(
        self, node: ir.Node, original: ir.Node, weights: ir.TensorProtocol
    ) -> ir.TensorProtocol:
        if channel_axis(node) != channel_axis(original):
            weights = ir.tensor(np.ascontiguousarray(weights.numpy().T))
        if (scales := self._added_smoothing_scales(node)) is None:
            return weights
        axis = 1 - channel_axis(node)
        shape = [-1 if i == axis else 1 for i in range(len(weights.shape))]
        fits = scales.size == weights.shape[axis]
        return ir.tensor(weights.numpy() / scales.reshape(shape)) if fits else weights

    def _added_smoothing_scales(self, node: ir.Node) -> Array | None:
        """The factors by which another tool's smoothing multiplies the layer's input channels."""
        pair = self._pair_of.get(operand(node))
        before = (pair.source if pair else operand(node)).producer()
        if before is None or before.op_type != "Mul" or self.original(before):
            return None
        return constant_of(before.inputs[1])


def _are_alike(original: ir.Node | None, node: ir.Node) -> bool:
    kinds = {original and original.op_type, node.op_type}
    # A microcontroller's file has its dense layers as 1x1 convolutions.
    is_dense = node.op_type == "Conv" and set(node.attributes.get_ints("kernel_shape", ())) == {1}
    return len(kinds) == 1 or kinds - {"Conv" if is_dense else ""} <= {"Gemm", "MatMul"}


def relative_error(exact: Array | None, rounded: Array) -> float:
    """The relative L2 error of `rounded` against `exact`, on a subsample of the values."""
    if exact is None or exact.shape != rounded.shape:
        return math.inf
    stride = rounded.size // _COMPARED_VALUES | 1
    exact, rounded = (x.flat[::stride].astype(float) for x in (exact, rounded))
    return float(np.linalg.norm(rounded - exact) / (np.linalg.norm(exact) or 1))


def scaled_like(weights: PairedConstant) -> ir.TensorProtocol | None:
    """The float weights, times the factors along their first two axes that best fit the file's."""
    if weights.exact is None or len(weights.exact.shape) < 2:
        return weights.exact
    fitted, stored = weights.exact.numpy(), weights.stored.values()
    for axis in (0, 1) * _FITTING_ROUNDS:
        others = tuple(at for at in range(fitted.ndim) if at != axis)
        energy = np.square(fitted).sum(others, keepdims=True)
        fitted = fitted * (fitted * stored).sum(others, keepdims=True) / np.maximum(energy, 1e-30)
    return ir.tensor(fitted)


def _differ(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    return a is not b and not np.array_equal(a.numpy(), b.numpy())


def alias(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same tensor data under a separate name, since renaming would alter the user's proto.

    External data gets a mapping of its own too, whose pages are freed with it.
    """
    if isinstance(tensor, ir.ExternalTensor):
        where = tensor.location, tensor.offset, tensor.length, tensor.dtype
        return ir.ExternalTensor(*where, shape=tensor.shape, name="", base_dir=tensor.base_dir)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()))
