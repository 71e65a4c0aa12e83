"""Rewrites that keep a float graph's function, and the record that lets them be made again."""

from __future__ import annotations

import onnx_ir as ir

from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold


def replay(float_graph: FloatGraph, quantized: ir.Model) -> FloatGraph:
    """The folded and rewritten, but unrounded, graph whose names match the file's."""
    graph = float_graph.copy()
    kept = {node.name for node in quantized.graph}
    fold(graph, lambda host, guest: guest.name not in kept)
    return graph
