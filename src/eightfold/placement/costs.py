"""The cost model: predicts a plan's time, and finds the convolutions that are faster in float.

A graph's time is the sum of its kernels' times, plus a conversion wherever a tensor passes between
a float kernel and an integer one. The labels that minimize that sum are a minimum cut.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import onnx_ir as ir

from eightfold.graph.attention import AttentionSize
from eightfold.graph.editing import name_of, operator_of
from eightfold.graph.shapes import Shapes, planar_convolutions
from eightfold.graph.weights import PRODUCTS, Weights
from eightfold.placement.operators import activations
from eightfold.plan import Plan

Work = Mapping[str, float]
"""How many of each unit something takes: calls, products or values, by kind of kernel."""
Prices = Mapping[str, float]
"""The nanoseconds of each unit of work, on one thread of one kind of CPU."""

# Integer kernels are priced this much higher, which is a little over the fitted table's median
# error, so that a predicted tie does not turn out as a loss.
_MARGIN = 1.08
# A model that takes fewer nanoseconds stays whole. It can lose about as much again, and
# much of its time is the overhead of calls, which the table predicts least well.
_SMALLEST_TIME = 100_000
# A predicted gain below this share of float's time is too near the table's error to act on.
_SMALLEST_GAIN = 0.1
_INTEGER, _FLOAT = "integer", "float"


class AttentionForm(NamedTuple):
    """Whether attention runs in tiles, and which of its two products run in integers."""

    tiled: bool = False
    scores: bool = False
    probabilities: bool = False

    @property
    def has_integers(self) -> bool:
        return self.scores or self.probabilities


@dataclass(frozen=True)
class CostModel:
    """What a runtime's kernels cost.

    Attributes:
        kernel: The work of a node, in integers or else in float.
        conversion: The work to make a tensor of this shape integers, or else floats.
        cpus: The prices on each kind of CPU that a file must suit, the fitted one first.
        smoothing: The work for each value that a smoothing scale adds: to a `gate`, or as a `Mul`.
        attention: The work of attention in one form. Without it, attention stays as it is.
        is_fitted: Whether the prices are good enough to leave a layer in float by.
        must_gain_everywhere: Whether a layer goes to float only if that is faster on every CPU.
    """

    kernel: Callable[[ir.Node, Shapes, bool], Work]
    conversion: Callable[[tuple[int, ...], bool], Work]
    cpus: tuple[Prices, ...]
    smoothing: Mapping[Literal["gate", "Mul"], Work]
    attention: Callable[[AttentionSize, AttentionForm], Work] | None = None
    is_fitted: bool = False
    must_gain_everywhere: bool = False

    def mean_time(self, work: Work) -> float:
        return fmean(time_of(work, prices) for prices in self.cpus)


def time_of(work: Work, prices: Prices) -> float:
    return sum(prices[unit] * count for unit, count in work.items())


def products_of(node: ir.Node, shapes: Shapes) -> int:
    """How many multiplications a layer or a product of two activations takes."""
    if operator_of(node) not in PRODUCTS:
        return 0
    read, written = shapes.of(node.inputs[0]), shapes.of(node.outputs[0])
    if not (weights := Weights.of(node)):
        return math.prod(written + read[-1:])
    # A transposed convolution multiplies each input by its weights, and the others each output.
    values, axis = (read, 0) if node.op_type == "ConvTranspose" else (written, weights.axis)
    return math.prod(values) * math.prod(weights.shape) // weights.shape[axis]


BY_PRODUCTS = CostModel(
    lambda node, shapes, is_integer: {
        _INTEGER if is_integer else _FLOAT: products_of(node, shapes)
    },
    lambda shape, to_integers: {"pass": math.prod(shape)},
    ({_FLOAT: 0.02, _INTEGER: 0.01, "pass": 0.2},),
    {"gate": {"pass": 1}, "Mul": {"pass": 3}},
)
"""The costs of a target that states none: an integer product takes half of a float one's time."""


def fastest_attention(
    size: AttentionSize, forms: Iterable[AttentionForm], costs: CostModel
) -> AttentionForm:
    """Of the `forms` that gain on every CPU, the fastest on average. Otherwise the plain one."""
    assert costs.attention is not None
    plain, best, least = costs.attention(size, AttentionForm()), AttentionForm(), 1.0
    for form in forms:
        work = costs.attention(size, form)
        shares = [time_of(work, prices) / time_of(plain, prices) for prices in costs.cpus]
        if max(shares) * _MARGIN < 1 and fmean(shares) < least:
            best, least = form, fmean(shares)
    return best


class Estimate:
    """The work of one graph at given shapes, for any choice of the nodes that run in integers."""

    def __init__(self, graph: ir.Graph, shapes: Shapes, costs: CostModel) -> None:
        self.graph, self._shapes, self.costs = graph, shapes, costs
        self._readers: dict[ir.Value, list[ir.Node]] = {}
        for node in graph:
            if node.op_type != "Shape":
                for value in activations(node).values():
                    self._readers.setdefault(value, []).append(node)

    def integer_nodes(self, plan: Plan) -> set[ir.Node]:
        """The nodes that the plan runs in integers, with the clamps that they absorb."""
        names = {x.name for x in plan.layers if x.status in ("integer", "folded")}
        return {node for node in self.graph if node.name in names}

    def work(self, integer: Collection[ir.Node]) -> Work:
        total: dict[str, float] = defaultdict(float)
        parts = [self.costs.kernel(node, self._shapes, node in integer) for node in self.graph]
        for value, readers in self._readers.items():
            is_codes = value.producer() in integer
            if any((node in integer) != is_codes for node in readers):
                parts.append(self._conversion(value, not is_codes))
        parts += [self._conversion(x, False) for x in self.graph.outputs if x.producer() in integer]
        for part in parts:
            for unit, count in part.items():
                total[unit] += count
        return total

    def fastest(
        self, whole: Collection[ir.Node], free: Collection[ir.Node], prices: Prices
    ) -> set[ir.Node]:
        """The nodes of `whole` to run in integers, where only the `free` layers have a choice."""
        network = _Network()

        def vertex(node: ir.Node | None) -> Hashable:
            if node is None or node not in whole:
                return _FLOAT
            return node if node in free or not Weights.of(node) else _INTEGER

        for node in self.graph:
            as_float, as_integer = (self.costs.kernel(node, self._shapes, x) for x in (False, True))
            network.link(_INTEGER, vertex(node), time_of(as_float, prices))
            network.link(vertex(node), _FLOAT, _MARGIN * time_of(as_integer, prices))
        for value, readers in self._readers.items():
            maker = vertex(value.producer())
            # A tensor is converted once for all its readers, so they share a vertex each way.
            codes, floats = (value, _INTEGER), (value, _FLOAT)
            network.link(codes, maker, time_of(self._conversion(value, True), prices))
            network.link(maker, floats, time_of(self._conversion(value, False), prices))
            for node in readers:
                network.link(vertex(node), codes, math.inf)
                network.link(floats, vertex(node), math.inf)
            # Placement gives an operator without weights the precision of the layer before it.
            for node in readers:
                is_follower = node in whole and not Weights.of(node) and len(activations(node)) == 1
                if is_follower and maker != _FLOAT:
                    network.link(maker, node, math.inf)
                    network.link(node, maker, math.inf)
        integer = network.source_side(_INTEGER, _FLOAT)
        return {node for node in whole if vertex(node) in integer}

    def _conversion(self, value: ir.Value, to_integers: bool) -> Work:
        return self.costs.conversion(self._shapes.of(value), to_integers)


def faster_in_float(
    estimate: Estimate,
    float_work: Work,
    plan: Plan,
    place: Callable[[frozenset[str]], Plan],
    is_free: Callable[[str], bool],
) -> frozenset[str]:
    """The convolutions to leave in float: none, unless the file could be slower than float.

    A choice is judged on the CPU where it does worst, as a share of the float model's time.

    Args:
        float_work: That of the graph before any rewrite, which is what the user has now.
        plan: The plan with every layer in integers that can be.
        place: Gives the plan that leaves these layers in float.
        is_free: Whether no rule governs a layer.
    """
    costs, whole = estimate.costs, estimate.integer_nodes(plan)
    if time_of(float_work, costs.cpus[0]) < _SMALLEST_TIME:
        return frozenset()
    layers = {x for x in planar_convolutions(estimate.graph) if x in whole and is_free(name_of(x))}
    all_float = Counter(estimate.work(()))

    def share(integer: Collection[ir.Node]) -> float:
        work = estimate.work(integer)
        times = [time_of(work, prices) for prices in costs.cpus]
        # The margin covers only the work that differs from float's, on the CPU that was fitted.
        times[0] += (_MARGIN - 1) * time_of(Counter(work) - all_float, costs.cpus[0])
        return max(x / time_of(float_work, cpu) for x, cpu in zip(times, costs.cpus, strict=True))

    before = share(whole)
    if before <= 1 or not layers:
        return frozenset()
    dearest = {unit: max(x[unit] for x in costs.cpus) for unit in costs.cpus[0]}
    cuts = [estimate.fastest(whole, layers, prices) for prices in (*costs.cpus, dearest)]
    cuts = [set().union(*cuts)] if costs.must_gain_everywhere else [*cuts, set()]
    choices = dict.fromkeys(frozenset(map(name_of, layers - cut)) for cut in cuts)
    shares = {names: share(estimate.integer_nodes(place(names))) for names in choices}
    best = min(shares, key=shares.__getitem__)
    return best if shares[best] < before - _SMALLEST_GAIN else frozenset()


class _Network:
    """A flow network. Its capacities are whole numbers, so no rounding can change the cut."""

    def __init__(self) -> None:
        self._spare: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def link(self, start: Hashable, end: Hashable, capacity: float) -> None:
        if start != end:
            whole = capacity if math.isinf(capacity) else round(capacity)
            self._spare[start][end] = self._spare[start].get(end, 0) + whole
            self._spare[end].setdefault(start, 0)

    def source_side(self, source: Hashable, sink: Hashable) -> Collection[Hashable]:
        """The source's side of a minimum cut, by shortest augmenting paths (Edmonds and Karp)."""
        spare = self._spare
        while True:
            parents, waiting = {source: source}, [source]
            for start in waiting:
                for end, capacity in spare[start].items():
                    if capacity and end not in parents and end != sink:
                        parents[end] = start
                        waiting.append(end)
            last_steps = [start for start in waiting if spare[start].get(sink)]
            if not last_steps:
                return parents
            # One search serves every path that it found, as far as each still has capacity.
            for last in last_steps:
                path = [(last, sink)]
                while (end := path[-1][0]) != source:
                    path.append((parents[end], end))
                flow = min(spare[start][end] for start, end in path)
                for start, end in path:
                    spare[start][end] -= flow
                    spare[end][start] += flow
