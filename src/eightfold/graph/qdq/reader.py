"""Reads a finished file: its Q/DQ, whichever tool wrote it, and its plan if it has one."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.graph.editing import input_of, operand
from eightfold.plan import METADATA_KEY, Plan

_log = logging.getLogger(__name__)

_ROUNDING = ("QuantizeLinear", "DequantizeLinear")
_REARRANGING = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class QdqNode:
    """A QuantizeLinear or DequantizeLinear node."""

    node: ir.Node

    @staticmethod
    def of(node: ir.Node | None) -> QdqNode | None:
        is_whole = node is not None and node.op_type in _ROUNDING and input_of(node, 1) is not None
        return QdqNode(node) if node and is_whole else None

    @staticmethod
    def feeding(value: ir.Value | None) -> QdqNode | None:
        """The DQ that makes `value`, give or take a rearrangement."""
        node = value.producer() if value else None
        while node and node.op_type in _REARRANGING:
            node = operand(node).producer()
        return QdqNode.of(node) if node and node.op_type == "DequantizeLinear" else None

    @property
    def scale(self) -> Array | None:
        """`None` if it is computed at run time."""
        return stored_array(self.node.inputs[1])

    @property
    def zero_point(self) -> Array | None:
        given = input_of(self.node, 2)
        return np.zeros(()) if given is None else stored_array(given)

    @property
    def axis(self) -> int:
        return self.node.attributes.get_int("axis", 1)

    @property
    def is_blockwise(self) -> bool:
        return bool(self.node.attributes.get_int("block_size", 0))

    @property
    def has_many_scales(self) -> bool:
        return self.scale is not None and self.scale.size > 1

    @property
    def source(self) -> ir.TensorProtocol | None:
        """The weights or the bias that it rounds; `None` for an activation."""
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


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """That of an initializer or a Constant node."""
    return None if value is None else ir.convenience.get_const_tensor(value)


def stored_array(value: ir.Value | None) -> Array | None:
    tensor = stored_tensor(value)
    return None if tensor is None else tensor.numpy()


def stored_source(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The stored tensor that `value` only rounds, casts or rearranges."""
    while value is not None and (node := value.producer()) and node.op_type != "Constant":
        if node.op_type not in ("Cast", *_ROUNDING, *_REARRANGING):
            return None
        value = node.inputs[0]
    return stored_tensor(value)


def stored_plan(model: ir.Model) -> Plan | None:
    """The plan in a file's metadata, if Eightfold wrote the file and it still fits."""
    if METADATA_KEY not in model.metadata_props:
        return None
    tensors = {name: value.const_value for name, value in model.graph.initializers.items()}
    try:
        return Plan.from_json(model.metadata_props[METADATA_KEY], tensors, "The file's plan")
    except ModelError as error:
        if not isinstance(error.__cause__, KeyError):
            raise
        _log.warning("Another tool has rewritten this file, so its plan no longer describes it.")
        return None
