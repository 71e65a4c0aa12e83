"""What it costs to leave a layer in float."""

import math
from collections import Counter
from collections.abc import Iterable

from eightfold.data import Batch
from eightfold.evaluate.findings import Finding
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Session
from eightfold.graph.weights import Weights


class Costs:
    """What it costs to run each layer in float, counted in multiplications on one batch."""

    def __init__(self, graph: FloatGraph, batch: Batch) -> None:
        graph = graph.flat()
        layers = [x for node in graph.graph if (x := Weights.of(node)) and node.op_type != "Gather"]
        # A transposed convolution multiplies each input by its weights, and the others each output.
        tensors = [
            name_of(operand(x.node) if x.node.op_type == "ConvTranspose" else x.node.outputs[0])
            for x in layers
        ]
        values = Session(graph.model, tensors, lean=True)(batch.feeds) if layers else []
        self.by_layer: Counter[str] = Counter()
        for weights, value in zip(layers, values, strict=True):
            channels = weights.shape[0 if weights.node.op_type == "ConvTranspose" else weights.axis]
            for scope in graph.scopes.get(name_of(weights.node), ())[-1:]:
                self.by_layer[scope.path] += value.size * math.prod(weights.shape) // channels

    def of(self, layers: Iterable[str]) -> float:
        """The cost of leaving these layers in float, with a conversion on both sides of each."""
        toll = self.by_layer.total() / max(len(self.by_layer), 1) / 4
        return sum(self.by_layer[layer] + toll for layer in layers) + 1e-9

    def by_harm_for_cost(self, findings: Iterable[Finding]) -> list[Finding]:
        """Sort findings by noise share over the cost of their layers in float, best first."""
        return sorted(findings, key=lambda finding: -finding.score / self.of(finding.float_layers))
