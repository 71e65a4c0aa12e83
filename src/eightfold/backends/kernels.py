"""Which layers a runtime runs on integer kernels, by the names that they have in the file."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import stored_source
from eightfold.graph.session import Session

LAYER_OPERATORS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN")

FLOAT_LAYERS = {
    *LAYER_OPERATORS,
    *("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits"),
}


_PROBE = """<ir_version: 9, opset_import: ["": 17]>
probe (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"""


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


def has_weights(node: ir.Node) -> bool:
    return "Conv" in node.op_type or any(stored_source(v) is not None for v in node.inputs[:2])


def tally(operators: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(operators).items()))


class Originals:
    """Fusion renames nodes, but keeps their old name inside the new one, or keeps their tensors."""

    def __init__(self, model: ir.Model) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYER_OPERATORS]
        self._names = [name_of(node) for node in layers]
        self._by_clue = {clue: name_of(node) for node in layers for clue in clues_of(node)}
        self._by_clue |= {name: name for name in self._names}

    def find(self, clues: list[str]) -> str:
        """The layer's own name, given a fused node's name and then any others that it carries."""
        if known := next((clue for clue in clues if clue in self._by_clue), None):
            return self._by_clue[known]
        return max((name for name in self._names if name in clues[0]), key=len, default=clues[0])


def clues_of(node: ir.Node) -> list[str]:
    return [value.name for value in (node.outputs[0], *node.inputs[1:2]) if value and value.name]


@functools.cache
def cpu_saturates() -> bool:
    """Whether this CPU adds pairs of uint8 x int8 products in 16 bits, as x86 without VNNI does.

    Multiplying the largest codes is surer than reading the CPU's flags.
    """
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    (sums,) = Session(ir.from_onnx_text(_PROBE), threads=1).run(feeds)
    return bool((sums != 64 * 255 * 127).any())
