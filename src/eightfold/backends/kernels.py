"""Which layers run on integer kernels: in ONNX Runtime's optimised graph, or by the file's Q/DQ."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import QdqNode, stored_source
from eightfold.graph.session import Session

LAYER_OPERATORS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN")

_INTEGER_LAYERS = {
    *("ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger"),
    *("MatMulIntegerToFloat", "QAttention", "QGemm", "QLinearConv", "QLinearMatMul"),
}
_FLOAT_LAYERS = {
    *LAYER_OPERATORS,
    *("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits"),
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
    originals = Originals(model)
    floats = [node for node in nodes if node.op_type in _FLOAT_LAYERS]
    names = [
        originals.find([node.name or node.op_type, *_clues(node)])
        for node in floats
        if has_weights(node)
    ]
    integer = sum(node.op_type in _INTEGER_LAYERS for node in nodes)
    return Kernels(integer, tuple(names), len(floats) - len(names), tally(n.op_type for n in nodes))


def written_kernels(model: ir.Model) -> Kernels:
    """For a runtime that is not here: it runs a layer in integers if a DQ feeds both operands."""
    nodes = list(model.graph.all_nodes())
    layers = [node for node in nodes if node.op_type in _FLOAT_LAYERS]
    floats = [node for node in layers if not all(map(QdqNode.feeding, node.inputs[:2]))]
    names = tuple(name_of(node) for node in floats if has_weights(node))
    operators = tally(node.op_type for node in nodes)
    return Kernels(len(layers) - len(floats), names, len(floats) - len(names), operators)


def has_weights(node: ir.Node) -> bool:
    return "Conv" in node.op_type or any(stored_source(v) is not None for v in node.inputs[:2])


def tally(operators: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(operators).items()))


class Originals:
    """Fusion renames nodes, but keeps their old name inside the new one, or keeps their tensors."""

    def __init__(self, model: ir.Model) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYER_OPERATORS]
        self._names = [name_of(node) for node in layers]
        self._by_clue = {clue: name_of(node) for node in layers for clue in _clues(node)}
        self._by_clue |= {name: name for name in self._names}

    def find(self, clues: list[str]) -> str:
        """The layer's own name, given a fused node's name and then any others that it carries."""
        if known := next((clue for clue in clues if clue in self._by_clue), None):
            return self._by_clue[known]
        return max((name for name in self._names if name in clues[0]), key=len, default=clues[0])


def _clues(node: ir.Node) -> list[str]:
    return [value.name for value in (node.outputs[0], *node.inputs[1:2]) if value and value.name]
