"""Reads which kernels run in integers from the graph that ONNX Runtime has optimised."""

from __future__ import annotations

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from eightfold.graph.editing import is_constant, name_of
from eightfold.runtime.session import Session

LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "GRU", "LSTM", "RNN")

_INTEGER_LAYERS = {
    *("ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger"),
    *("MatMulIntegerToFloat", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul"),
}
_FLOAT_LAYERS = {
    *LAYER_OPERATORS,
    "Attention",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "MatMulNBits",
}


@dataclass(frozen=True)
class Kernels:
    """How the convolutions and matrix products run.

    Attributes:
        integer: How many run on integer kernels.
        float_layers: The names of those with weights that run in float.
        float_products: How many products of two activations, as in attention, run in float.
        operators: A count of every operator in the runtime's graph.
    """

    integer: int
    float_layers: tuple[str, ...]
    float_products: int
    operators: dict[str, int]


def onnxruntime_kernels(model: ir.Model) -> Kernels:
    with tempfile.TemporaryDirectory(prefix="eightfold-") as folder:
        path = Path(folder, "optimized.onnx")
        Session(model, save_optimized=path)
        nodes = list(ir.load(path).graph.all_nodes())
    originals = _Originals(model)
    floats = [node for node in nodes if node.op_type in _FLOAT_LAYERS]
    names = [originals.name_for(node) for node in floats if has_weights(node)]
    operators = Counter(node.op_type for node in nodes)
    integer = sum(operators[op_type] for op_type in _INTEGER_LAYERS)
    return Kernels(integer, tuple(names), len(floats) - len(names), dict(sorted(operators.items())))


def has_weights(node: ir.Node) -> bool:
    return "Conv" in node.op_type or any(_is_stored(value) for value in node.inputs[:2])


def _is_stored(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()):
        if node.op_type == "Constant":
            return True
        if node.op_type not in (
            "Cast",
            "DequantizeLinear",
            "QuantizeLinear",
            "Reshape",
            "Transpose",
        ):
            return False
        value = node.inputs[0]
    return is_constant(value)


class _Originals:
    """Fusion renames nodes, but keeps their old name inside the new one, or keeps their weights."""

    def __init__(self, model: ir.Model) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYER_OPERATORS]
        self._names = {name_of(node) for node in layers}
        self._by_value = {
            value.name: name_of(node)
            for node in layers
            for value in (node.inputs[1], node.outputs[0])
            if value is not None
        }

    def name_for(self, node: ir.Node) -> str:
        name = node.name or node.op_type
        if name in self._names:
            return name
        inside = max((known for known in self._names if known in name), key=len, default=None)
        values = (value.name for value in (node.outputs[0], node.inputs[1]) if value is not None)
        return next((self._by_value[v] for v in values if v in self._by_value), inside or name)
