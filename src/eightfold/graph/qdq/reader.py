"""The one reader of quantized ONNX files, whichever tool wrote them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.graph.editing import input_of, name_of, operand, operator_of
from eightfold.graph.storage import origin_of
from eightfold.plan import METADATA_KEY, Plan, readable_plan

INTEGER_LAYERS = {
    **dict.fromkeys(("QGemm", "QLinearConv", "QLinearMatMul"), 3),
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QAttention"), 1),
}
"""The operators that compute on integer codes, each with the input index of its weights."""

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_REARRANGING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def quantized_kind(node: ir.Node) -> Literal["integer", "weights", "quantizer"] | None:
    """Classify a node as an integer kernel, a weight-only kernel, a Q or DQ, or none."""
    if node.op_type in INTEGER_LAYERS or node.op_type.startswith("QLinear"):
        return "integer"
    if "NBits" in node.op_type:
        return "weights"
    return "quantizer" if "uantize" in node.op_type or "FakeQuant" in node.op_type else None


def quantized_node(model: ir.Model) -> ir.Node | None:
    return next(filter(quantized_kind, model.graph.all_nodes()), None)


@dataclass(frozen=True)
class QParams:
    """Per-tensor quantization parameters: a scale, a zero point and the range of integer codes."""

    scale: float
    zero_point: int
    lowest: int
    highest: int
    dtype: np.dtype[Any]

    @property
    def low(self) -> float:
        return (self.lowest - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (self.highest - self.zero_point) * self.scale

    @property
    def levels(self) -> int:
        return self.highest - self.lowest + 1

    @property
    def bits(self) -> int:
        return (self.levels - 1).bit_length()

    def steps(self, x: Array) -> Array:
        """Quantize `x`, and return the codes minus the zero point."""
        ends = self.lowest - self.zero_point, self.highest - self.zero_point
        return np.asarray(np.rint(x / np.float32(self.scale)).clip(*ends))

    def narrowed(self, steps: Array) -> QParams:
        """A copy whose codes are limited to `steps`, two offsets from the zero point."""
        lowest, highest = np.clip(np.rint(steps) + self.zero_point, self.lowest, self.highest)
        return replace(self, lowest=int(lowest), highest=int(highest))


@dataclass(frozen=True)
class QdqNode:
    """A QuantizeLinear or DequantizeLinear node."""

    node: ir.Node

    @staticmethod
    def of(node: ir.Node | None) -> QdqNode | None:
        is_whole = node is not None and node.op_type in _QDQ and input_of(node, 1) is not None
        return QdqNode(node) if node and is_whole else None

    @staticmethod
    def feeding(value: ir.Value | None) -> QdqNode | None:
        """The DQ that produces `value`, looking through reshapes and transposes."""
        node = value.producer() if value else None
        while node and node.op_type in _REARRANGING:
            node = operand(node).producer()
        return QdqNode.of(node) if node and node.op_type == "DequantizeLinear" else None

    @property
    def scale(self) -> Array | None:
        """The constant scale, or `None` if the scale is computed at run time."""
        scale = operand(self.node, 1)
        if (cast := scale.producer()) and cast.op_type == "Cast":
            stored = stored_array(cast.inputs[0])
            return None if stored is None else stored.astype(np.float32)
        return stored_array(scale)

    @property
    def zero_point(self) -> Array | None:
        given = input_of(self.node, 2)
        return np.zeros((), np.uint8) if given is None else stored_array(given)

    @property
    def axis(self) -> int:
        return self.node.attributes.get_int("axis", 1)

    @property
    def block_size(self) -> int:
        return self.node.attributes.get_int("block_size", 0)

    @property
    def has_many_scales(self) -> bool:
        return self.scale is not None and self.scale.size > 1

    @property
    def source(self) -> ir.TensorProtocol | None:
        """The stored weights or bias that this node quantizes; `None` for an activation."""
        return stored_source(self.node.inputs[0])

    @property
    def code_type(self) -> ir.DataType | None:
        if (zero_point := stored_tensor(input_of(self.node, 2))) is not None:
            return zero_point.dtype
        if self.node.op_type == "QuantizeLinear":
            return ir.DataType(self.node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
        codes = operand(self.node)
        if producer := QdqNode.of(codes.producer()):
            return producer.code_type
        stored = stored_tensor(codes)
        return codes.dtype if stored is None else stored.dtype

    @property
    def qparams(self) -> QParams | None:
        """The node's `QParams`, if it has one constant scale and whole-byte integer codes."""
        scale, zero_point, kind = self.scale, self.zero_point, self.code_type or ir.DataType.UINT8
        if scale is None or zero_point is None or scale.size != 1 or kind.numpy().kind not in "iu":
            return None
        codes = int(kind.min), int(kind.max), kind.numpy()
        return QParams(float(scale.item()), int(zero_point.item()), *codes)


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant node; `None` for any other value."""
    return None if value is None else ir.convenience.get_const_tensor(value)


def stored_array(value: ir.Value | None) -> Array | None:
    tensor = stored_tensor(value)
    return None if tensor is None else tensor.numpy()


def stored_source(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The stored tensor that `value` only quantizes, casts or rearranges."""
    while value is not None and (node := value.producer()) and node.op_type != "Constant":
        if node.op_type not in ("Cast", *_QDQ, *_REARRANGING):
            return None
        value = node.inputs[0]
    return stored_tensor(value)


def unquantized(value: ir.Value) -> ir.Value:
    """The tensor that `value` is the Q/DQ of, or else `value` itself."""
    if (dq := QdqNode.of(value.producer())) and dq.node.op_type == "DequantizeLinear":
        value = operand(dq.node)
        if q := _quantizer_of(value):
            return operand(q.node)
    return value


def _quantizer_of(codes: ir.Value) -> QdqNode | None:
    """The Q that makes `codes`, also through the Clip that narrows them."""
    node = codes.producer()
    if node and operator_of(node) == "Clip":
        return _quantizer_of(operand(node))
    return QdqNode.of(node) if node and node.op_type == "QuantizeLinear" else None


def _dequantizer_of(codes: ir.Value) -> QdqNode | None:
    for node in codes.consumers():
        if operator_of(node) == "Clip":
            return _dequantizer_of(node.outputs[0])
        if node.op_type == "DequantizeLinear":
            return QdqNode.of(node)
    return None


class IntegerIO:
    """Quantizes a model's integer inputs and dequantizes its integer outputs. Floats pass."""

    def __init__(self, model: ir.Model) -> None:
        ends = {name_of(value): _dequantizer_of(value) for value in model.graph.inputs}
        self.inputs = {name: dq.qparams for name, dq in ends.items() if dq and dq.qparams}
        self.outputs = [q.qparams if q else None for q in map(_quantizer_of, model.graph.outputs)]

    def encode(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Quantize the float feeds of integer inputs, clipping what is out of range."""
        return dict(feeds) | {
            name: (qparams.steps(feeds[name]) + qparams.zero_point).astype(qparams.dtype)
            for name, qparams in self.inputs.items()
            if feeds[name].dtype.kind == "f"
        }

    def decode(self, outputs: Sequence[Array]) -> list[Array]:
        return [
            (x.astype(np.float32) - qparams.zero_point) * qparams.scale if qparams else x
            for x, qparams in zip(outputs, self.outputs, strict=True)
        ]


def stored_plan(model: ir.Model) -> Plan | None:
    stored = (item for graph in model.graphs() for item in graph.initializers.items())
    tensors = {name: value.const_value for name, value in stored}
    return readable_plan(model.metadata_props.get(METADATA_KEY), tensors, origin_of(model))
