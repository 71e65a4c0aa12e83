"""What it costs to leave a layer in float, by the target's cost model."""

from collections import defaultdict
from collections.abc import Iterable

from eightfold.backends import backend_named
from eightfold.data import Batch
from eightfold.evaluate.findings import Finding
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.shapes import Shapes
from eightfold.placement.costs import products_of

_LEAST_COST = 1000.0  # No layer is free to leave in float, if only for the call of a conversion.


class Costs:
    """The nanoseconds that each layer loses in float, on one batch."""

    def __init__(self, graph: FloatGraph, batch: Batch, target: str) -> None:
        graph, costs = graph.flat(), backend_named(target).target.costs
        shapes = Shapes.measured(graph.model, batch.feeds)
        self._savings: dict[str, float] = defaultdict(float)
        self._conversions: dict[str, float] = defaultdict(float)
        for node in (x for x in graph.graph if products_of(x, shapes)):
            as_float, as_integer = (costs.kernel(node, shapes, x) for x in (False, True))
            ends = (node.inputs[0], False), (node.outputs[0], True)
            conversions = [costs.conversion(shapes.of(x), to_integers) for x, to_integers in ends]
            for scope in graph.scopes.get(name_of(node), ())[-1:]:
                self._savings[scope.path] += costs.mean_time(as_float) - costs.mean_time(as_integer)
                self._conversions[scope.path] += sum(map(costs.mean_time, conversions))

    def of(self, layers: Iterable[str]) -> float:
        """The cost of leaving these layers in float, with a conversion on both sides of each."""
        return sum(max(self._savings[x] + self._conversions[x], _LEAST_COST) for x in layers) + 1e-9

    def saved_alone(self, layer: str) -> float:
        """What the layer saves in integers between float neighbours, which takes conversions."""
        return self._savings[layer] - self._conversions[layer]

    def by_harm_for_cost(self, findings: Iterable[Finding]) -> list[Finding]:
        """Sort findings by noise share over the cost of their layers in float, best first."""
        return sorted(findings, key=lambda finding: -finding.score / self.of(finding.float_layers))
