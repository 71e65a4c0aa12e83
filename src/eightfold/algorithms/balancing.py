"""Evens out the channels of the tensors around convolutions, a whole stream at a time.

`streams` finds the tensors that must share their gains and writes them, and `stream_noise` chooses
them. This decides where they are allowed and worth their cost, and keeps the plan in step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.caution import Caution
from eightfold.algorithms.noise_model import FEWEST_VALUES, Channels, Consumer, floored
from eightfold.algorithms.patch_embedding import has_float_result
from eightfold.algorithms.stream_noise import Gains, Rounded, StreamProblem
from eightfold.algorithms.streams import GATES, Stream, carried, regain, streams_of
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.graph.curves import floor_of, largest_logit
from eightfold.graph.editing import name_of, operand, operator_of, values_by_name
from eightfold.graph.storage import weight_bytes
from eightfold.graph.weights import Weights
from eightfold.passes import Draft, Rewriter
from eightfold.plan import Layer, Plan, Site
from eightfold.quanters import Auto, FixedRange
from eightfold.statistics import Statistics

# The share of a stream's noise that may remain, for a change that is free or that costs time.
_WORTH_FOLDING = 0.8
_WORTH_AN_OPERATOR = 0.5
# The noise, as a share of the signal, that each must also remove. They are in the ratio of their
# times: a slope for each channel adds 0.2 ns a value to a gate, and a float Mul takes 0.6.
# A sigmoid had no line before, so it pays twice, and more on a tensor larger than the mean.
_GATE_PRICE = 1e-4
_MUL_PRICE = 3e-4
# They also store about 16 bytes a channel, which count in a small file: 1% of it is worth this.
_BYTES_A_CHANNEL, _PRICE_OF_A_PERCENT = 16, 2e-3
_SMALLEST_FILE = 1e6  # Below this, a percent is too few bytes to matter.


def tensors_to_balance(draft: Draft) -> frozenset[str]:
    """The tensors whose channels calibration should tell apart."""
    balancer = _Balancer(draft)
    return frozenset(name_of(x) for stream in balancer.streams() for x in balancer.rounded(stream))


def trim_ranges(draft: Draft, calibration: Calibration) -> Draft:
    """Spend no codes on the values that an activation flattens, such as hard-swish below -3."""
    statistics, values = draft.statistics.copy(), values_by_name(draft.graph.graph)
    for site in draft.plan.sites:
        if site.kind == "output" and not site.group and isinstance(site.quanter, Auto):
            seen = statistics[site.tensor]
            if seen.low < (floor := floor_of(values[site.tensor])):
                statistics.set_range(site.tensor, floor, max(seen.high, floor))
    return replace(draft, statistics=statistics)


def balance_streams(draft: Draft, calibration: Calibration) -> Draft:
    if not Caution.of(draft.statistics).fits_channels:
        return draft
    balancer = _Balancer(draft)
    # All are chosen first, since the statistics describe the weights as they are now.
    chosen = [(stream, gains) for stream in balancer.streams() if (gains := balancer.best(stream))]
    rounded = [list(map(name_of, balancer.rounded(stream))) for stream, _ in chosen]
    draft = apply_gains(draft, [(stream, gains.gain) for stream, gains in chosen])
    for (stream, gains), names in zip(chosen, rounded, strict=True):
        moved = _moved_entries(stream)
        for name, ends in zip(names, gains.ranges, strict=True):
            draft.statistics.set_range(moved.get(name, name), *ends)
    return draft


def streams_to_balance(draft: Draft) -> list[Stream]:
    return list(_Balancer(draft).streams())


def apply_gains(draft: Draft, chosen: Sequence[tuple[Stream, Array]]) -> Draft:
    """Rewrite each stream for its gains, and keep the plan and the moments in step."""
    rewriter, plan, statistics = Rewriter(draft.graph), draft.plan, draft.statistics.copy()
    for stream, gain in chosen:
        tensors, gates = list(map(name_of, stream.tensors)), list(map(name_of, stream.gates))
        added, moved = regain(rewriter, tensors, gates, gain), _moved_entries(stream)
        for name in statistics.moments.keys() & set(map(name_of, stream.readers)):
            statistics.moments[name] = statistics.moments[name].mapped(gain)
        plan = plan.updated(
            replace(s, tensor=moved[s.tensor]) for s in plan.sites if s.tensor in moved
        )
        plan = _with_nodes(plan, statistics, [*stream.gates, *added])
    rewriter.finish()
    return replace(draft, plan=plan, statistics=statistics)


def _moved_entries(stream: Stream) -> dict[str, str]:
    """After the rewrite an entry's only reader is its Mul, whose result is what gets rounded."""
    return {name_of(x): name_of(x.consumers()[0].outputs[0]) for x in stream.entries}


def _with_nodes(plan: Plan, statistics: Statistics, nodes: list[ir.Node]) -> Plan:
    """The plan with the nodes that `regain` has made, and a site for each gate that lacks one."""
    layers, sites = {layer.name: layer for layer in plan.layers}, list(plan.sites)

    def add_site(value: ir.Value, layer: str, like: Site, low: float, high: float) -> None:
        quanter = FixedRange(low, high)
        sites.append(Site("output", name_of(value), like.format, layer, quanter=quanter))
        statistics.set_range(name_of(value), low, high)

    for node in nodes:
        name, result = name_of(node), node.outputs[0]
        if node.op_type == "Mul" and name not in layers:
            why = "evens out the channels while they are rounded"
            layers[name] = Layer(name, node.op_type, "float", why)
        elif node.op_type == "Clip":
            host, product = name_of(node.predecessors()[0]), next(iter(result.consumers()), node)
            layers[name] = Layer(name, node.op_type, "folded", f"absorbed into {host}")
            like = plan.site_for((name_of(product), 0), operand(product).name)
            if like and not plan.output_site(result.name):
                add_site(result, host, like, 0, 1)
        else:
            layers[name] = Layer(name, node.op_type, "integer")
            is_logit = {"Sigmoid"} == {reader.op_type for reader in result.consumers()}
            if is_logit and (like := plan.output_site(result.consumers()[0].outputs[0].name)):
                limit = largest_logit(like.format.bits)
                add_site(result, name, like, -limit, limit)
    return replace(plan, sites=tuple(sites), layers=tuple(layers.values()))


class _Balancer:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._plan = draft, draft.plan
        self._integer = {x.name for x in draft.plan.layers if x.status in ("integer", "folded")}
        self._file_bytes = max(weight_bytes(draft.graph.model) / 4, _SMALLEST_FILE)
        self._sites: dict[str | None, list[Site]] = {}
        self._groups: dict[str | None, set[str]] = {}
        for site in draft.plan.sites:
            self._sites.setdefault(site.tensor, []).append(site)
            self._groups.setdefault(site.group, set()).add(site.tensor)

    def streams(self) -> Iterator[Stream]:
        """Those that have something to gain, and that may change."""
        graph = self._draft.graph.graph
        gates = {x.name for x in graph if operator_of(x) in GATES and x.name in self._integer}
        for tensors in streams_of(graph, self._may_cross):
            stream = Stream.of(tensors, gates)
            if self.rounded(stream) and self._is_ours(stream) and self._is_closed(stream):
                yield stream

    def rounded(self, stream: Stream) -> dict[ir.Value, Site]:
        """The sites that choose a range, rather than copy one."""
        return {v: s for v in stream.tensors for s in self._sites.get(v.name, ()) if s.quanter}

    def best(self, stream: Stream) -> Gains | None:
        sites, seen = self.rounded(stream), self._draft.statistics.channels
        if not all(x.name in seen and seen[name_of(x)].count >= FEWEST_VALUES for x in sites):
            return None
        channels = {value: Channels.of(seen[name_of(value)]) for value in sites}
        energies, consumers = self._energies(stream, channels)
        tensors = [Rounded(channels[x], sites[x].format, energies[x], floor_of(x)) for x in sites]
        problem = StreamProblem(tensors, consumers, Caution.of(self._draft.statistics))
        muls = len(stream.entries) + len(stream.exits)
        price = sum(map(self._gate_price, stream.gates)) + _MUL_PRICE * muls
        added = _BYTES_A_CHANNEL * (len(stream.gates) + muls) * len(energies[stream.tensors[0]])
        price += _PRICE_OF_A_PERCENT * 100 * added / self._file_bytes
        before = problem.unchanged().noise
        enough = min(before * (_WORTH_AN_OPERATOR if price else _WORTH_FOLDING), before - price)
        return best if enough > 0 and (best := problem.best()).noise < enough else None

    def _gate_price(self, gate: ir.Node) -> float:
        if gate.op_type != "Sigmoid":
            return _GATE_PRICE
        return 2 * _GATE_PRICE * max(1, self._relative_sizes.get(name_of(operand(gate)), 0))

    @cached_property
    def _relative_sizes(self) -> dict[str, float]:
        """How many values of each tensor calibration saw, over the mean of all tensors."""
        channels = self._draft.statistics.channels
        sizes = {name: x.count * x.total.size for name, x in channels.items()}
        mean = fmean(sizes.values())
        return {name: size / mean for name, size in sizes.items()}

    def _energies(
        self, stream: Stream, channels: dict[ir.Value, Channels]
    ) -> tuple[dict[ir.Value, Array], list[Consumer]]:
        """How much of each channel's noise reaches the readers, from the last tensor back."""
        known = dict(channels)
        for value in stream.tensors:  # A tensor that is not rounded is like the one before it.
            node = value.producer()
            before = [known[x] for x in (carried(node) if node else ()) if x in known]
            known.setdefault(value, [*before, *channels.values()][0])
        energies: dict[ir.Value, Array] = {}
        consumers = []
        for value in reversed(stream.tensors):
            variance = floored(known[value].variance)
            # Where no weights say otherwise, noise counts against its channel's own size.
            plain = 1 / (variance + np.median(variance)) / len(variance)
            energy = plain * (value in stream.exits)
            for node in value.consumers():
                if node in stream.readers:
                    consumer = self._consumer(node, known[value])
                    consumers += [consumer] if consumer else []
                    energy = energy + (consumer.energy if consumer else plain)
                elif value in carried(node) and (result := node.outputs[0]) in energies:
                    # Noise passes a Relu, a gate or a pooling about as well as the signal does.
                    share = 1 if node.op_type == "Add" else known[result].variance / variance
                    energy = energy + energies[result] * np.minimum(share, 1)
            energies[value] = energy
        return energies, consumers

    def _consumer(self, node: ir.Node, channels: Channels) -> Consumer | None:
        """Its noise is the mean over its outputs, so that a wide layer counts no more."""
        weights, site = Weights.of(node), self._plan.weight_site(name_of(node))
        if not (weights and site):
            return None
        whole, outputs = (
            Consumer.of(weights, site.format, channels, True),
            weights.shape[weights.axis],
        )
        return replace(whole, shares=whole.shares / outputs, energy=whole.energy / outputs)

    def _may_cross(self, node: ir.Node) -> bool:
        """A gate's product is crossed only in integers, or a compiler would miss its pattern."""
        is_fused = self._draft.target.fuses(node) and node.op_type not in ("HardSwish", "Mul")
        return node.name in self._integer or is_fused

    def _is_ours(self, stream: Stream) -> bool:
        """Whether the gains would touch no range that the user chose."""
        made, read = (
            [site for node in nodes if (site := self._plan.weight_site(name_of(node)))]
            for nodes in (stream.makers, stream.readers)
        )
        sites = [site for value in stream.tensors for site in self._sites.get(value.name, ())]
        are_auto = all(isinstance(site.quanter, Auto | None) for site in (*sites, *made, *read))
        # Weights with one scale would pay for their outputs' gains, which `equalize` weighs.
        return are_auto and all(site.format.per_channel for site in made)

    def _is_closed(self, stream: Stream) -> bool:
        """Whether the gains can be kept from all other readers, with no kernel lost to a Mul."""
        names, plan = {name_of(value) for value in stream.tensors}, self._plan
        groups = {site.group for name in names for site in self._sites.get(name, ())} - {None}
        exits = [use for uses in stream.exits.values() for use in uses]
        gates = [node.outputs[0] for node in stream.gates]
        obstacles = (
            any(x.is_graph_output() for x in (*stream.tensors, *gates)),
            any(not self._groups[group] <= names for group in groups),
            any(plan.output_site(x.name) or x in stream.exits for x in stream.entries),
            any(node.graph is not self._draft.graph.graph for node, _ in exits),
            any(x.name in self._integer or plan.site_for((name_of(x), i), None) for x, i in exits),
            any(has_float_result(self._draft, node) for node in stream.makers),
        )
        return not any(obstacles)
