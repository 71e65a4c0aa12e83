"""Reads a quantized file's activation Q/DQ pairs and its stored constants."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import (
    clamp_bounds,
    constant_of,
    input_of,
    is_constant,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.qdq.reader import QdqNode, QParams

_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True, eq=False)
class QdqPair:
    """The quantizer of an activation: `source` becomes `codes`, which `results` dequantize.

    A dynamic one has no `qparams`.
    """

    source: ir.Value
    codes: ir.Value
    results: tuple[ir.Value, ...]
    qparams: QParams | None

    @property
    def readers(self) -> list[ir.Node]:
        return [node for value in self.results for node in value.consumers()]


def pairs_of(graph: ir.Graph, float_nodes: Collection[str | None]) -> Iterator[QdqPair]:
    """Yield the activation Q/DQ pairs. A Clip that is not in `float_nodes` narrows the range."""
    for node in graph:
        if node.op_type not in _QUANTIZERS or is_constant(node.inputs[0]):
            continue
        source, codes, q = operand(node), node.outputs[0], QdqNode.of(node)
        qparams = q.qparams if q else None
        if qparams and (after := sole_consumer(codes)) and (bounds := clamp_bounds(after)):
            codes = after.outputs[0]
            qparams = qparams.narrowed(np.array(bounds) - qparams.zero_point)
        before = source.producer()
        is_added = before and before.op_type == "Clip" and before.name not in float_nodes
        if qparams and before and is_added and (bounds := clamp_bounds(before)):
            source, qparams = operand(before), qparams.narrowed(np.array(bounds) / qparams.scale)
        results = [n.outputs[0] for n in codes.consumers() if n.op_type == "DequantizeLinear"]
        if results and (qparams or node.op_type == "DynamicQuantizeLinear"):
            yield QdqPair(source, codes, tuple(results), qparams)


@dataclass(frozen=True)
class StoredConstant:
    """A constant as the file holds it: plain floats, or codes with a `scale` along `axis`.

    `is_raw` marks floats that the file quantizes only when it is loaded.
    """

    value: ir.Value
    scale: Array | None = None
    zero_point: Array | None = None
    axis: int = 0
    block_size: int = 0
    is_raw: bool = False

    @staticmethod
    def of(value: ir.Value | None) -> StoredConstant | None:
        if value is None or value.const_value is not None:
            is_real = value and value.const_value and value.const_value.dtype == ir.DataType.FLOAT
            return StoredConstant(value) if value and is_real else None
        dq = QdqNode.of(value.producer())
        if dq is None or dq.node.op_type != "DequantizeLinear" or dq.scale is None:
            return None
        codes, before = operand(dq.node), operand(dq.node).producer()
        if before and before.op_type in ("Cast", "QuantizeLinear"):
            codes = operand(before)
        is_raw = operator_of(before).endswith("QuantizeLinear")
        stored = StoredConstant(codes, dq.scale, dq.zero_point, dq.axis, dq.block_size, is_raw)
        return stored if is_constant(codes) else None

    @property
    def tensor(self) -> ir.TensorProtocol:
        assert self.value.const_value is not None
        return self.value.const_value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    def steps(self) -> Array:
        """A fresh array of the codes less their zero point, as floats."""
        steps = self.tensor.numpy().astype(np.float32)
        zero = self._spread(self.zero_point) if self.zero_point is not None else np.float32(0)
        if self.is_raw and self.scale is not None:
            limits = np.iinfo(np.uint8 if self.zero_point is None else self.zero_point.dtype)
            steps = (np.rint(steps / self._spread(self.scale)) + zero).clip(limits.min, limits.max)
        steps -= zero
        return steps

    def values(self) -> Array:
        """The dequantized values that the runtime computes with."""
        values = self.steps()
        if self.scale is not None:
            values *= self._spread(self.scale)
        return np.asarray(values)

    def _spread(self, parameter: Array) -> Array:
        parameter, rank = parameter.astype(np.float32), len(self.shape)
        if parameter.size == 1:
            return parameter.reshape(())
        if self.block_size:
            return parameter.repeat(self.block_size, self.axis)[tuple(map(slice, self.shape))]
        return parameter.reshape([-1 if i == self.axis % rank else 1 for i in range(rank)])


def looked_up(node: ir.Node) -> tuple[StoredConstant, ir.Value] | None:
    """For a Gather on quantized embeddings: the stored table, and the dequantized rows."""
    table = input_of(node, 0)
    if node.op_type != "Gather" or table is None:
        return None
    if (cast := table.producer()) and cast.op_type == "Cast":
        table = operand(cast)
    after = sole_consumer(node.outputs[0])
    if after is None or not is_constant(table):
        return None
    if (dq := QdqNode.of(after)) and after.op_type == "DequantizeLinear" and dq.scale is not None:
        return StoredConstant(table, dq.scale, dq.zero_point), after.outputs[0]
    if dq and dq.block_size and operand(after) is node.outputs[0]:
        lookups = [value.producer() for value in after.inputs[1:] if value]
        found = [constant_of(x.inputs[0]) if x and x.op_type == "Gather" else None for x in lookups]
        if any(each is None for each in found):
            return None
        zero_point = found[1] if len(found) > 1 else None
        return StoredConstant(table, found[0], zero_point, 1, dq.block_size), after.outputs[0]
    product = sole_consumer(after.outputs[0]) if after.op_type == "Cast" else None
    if product is None or product.op_type != "Mul":
        return None
    scales = operand(product, 1)
    while (step := scales.producer()) and step.op_type in ("Gather", "Unsqueeze"):
        scales = operand(step)
    scale = constant_of(scales)
    if scale is None or scales is product.inputs[1]:
        return None
    return StoredConstant(table, scale), product.outputs[0]
