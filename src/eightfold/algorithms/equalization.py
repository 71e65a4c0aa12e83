"""Cross-layer equalization (Nagel et al., 2019), over whole groups of tensors around convolutions.

The paper evens out the weights of two layers. This evens out the activations too, through residual
sums and gates. `rewrites/groups.py` finds the tensors that must share their smoothing scales, and
`group_noise` has the formula that chooses them. This decides where they are allowed, and pay.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.caution import Caution
from eightfold.algorithms.group_noise import GroupChoice, GroupProblem, GroupSearch, Rounded
from eightfold.algorithms.noise_model import FEWEST_VALUES, Channels, Consumer, floored
from eightfold.algorithms.patch_embedding import has_float_result
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.graph.curves import floor_of
from eightfold.graph.editing import name_of, operand, operator_of
from eightfold.graph.storage import weight_bytes
from eightfold.graph.weights import Weights
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Site
from eightfold.quanters import Auto
from eightfold.rewrites.constants import SetRange
from eightfold.rewrites.groups import GATES, Group, carried, groups_of
from eightfold.rewrites.smoothing import ScaleGroup

_BYTES_A_CHANNEL = 16  # The bytes that an added affine or Mul stores for each channel.


@dataclass(frozen=True)
class Equalize(Pass):
    """Smooths each group whose noise falls by enough to pay for the operators that it needs.

    A limit is the share of a group's noise that may remain. A price is noise, as a share of the
    signal, that must be removed as well. They were set on the models of `benchmarks/`.

    Attributes:
        limit_if_folded: Where the weights take the scales, at no cost in time.
        limit_with_operators: Where smoothing adds operators.
        time_price: For each nanosecond a value that the added operators take.
        size_price: For each 1% that the file grows by.
        smallest_file: In bytes. Below this, a percent is too few of them to matter.
    """

    limit_if_folded: float = 0.8
    limit_with_operators: float = 0.5
    time_price: float = 5e-4
    size_price: float = 2e-3
    smallest_file: float = 1e6
    search: GroupSearch = field(default_factory=GroupSearch)

    def needs(self, draft: Draft) -> Watchlist:
        equalizer = _Equalizer(draft, self)
        rounded = (x for group in equalizer.groups() for x in equalizer.rounded(group))
        return Watchlist(layers=draft.plan.weighted_layers, planes=frozenset(map(name_of, rounded)))

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        if not Caution.of(draft.statistics).fits_channels:
            return
        equalizer = _Equalizer(draft, self)
        # Choose every group's scales before applying any, which would make the statistics stale.
        chosen = [(x, equalizer.rounded(x), equalizer.best(x)) for x in equalizer.groups()]
        for group, rounded, choice in chosen:
            if choice is None:
                continue
            yield ScaleGroup.of(group, choice.scales)
            for value, (low, high) in zip(rounded, choice.ranges, strict=True):
                # A group entry now feeds only its smoothing Mul, whose result gets the range.
                scaled = value.consumers()[0].outputs[0] if value in group.entries else value
                yield SetRange(name_of(scaled), low, high)

    def groups(self, draft: Draft) -> list[Group]:
        """The equalization groups that may be smoothed."""
        return list(_Equalizer(draft, self).groups())


class _Equalizer:
    def __init__(self, draft: Draft, settings: Equalize) -> None:
        self._draft, self._plan, self._settings = draft, draft.plan, settings
        self._integer = {x.name for x in draft.plan.layers if x.status in ("integer", "folded")}
        self._file_bytes = max(weight_bytes(draft.graph.model) / 4, settings.smallest_file)
        self._sites: dict[str | None, list[Site]] = {}
        self._sharing: dict[str | None, set[str]] = {}  # The tensors that share one range.
        for site in draft.plan.sites:
            self._sites.setdefault(site.tensor, []).append(site)
            self._sharing.setdefault(site.group, set()).add(site.tensor)

    def groups(self) -> Iterator[Group]:
        """Yield the equalization groups that have a quantized tensor and may be rescaled."""
        graph = self._draft.graph.graph
        gates = {x.name for x in graph if operator_of(x) in GATES and x.name in self._integer}
        for tensors in groups_of(graph, self._can_scales_cross):
            group = Group.of(tensors, gates)
            if self.rounded(group) and self._has_auto_sites(group) and self._is_closed(group):
                yield group

    def rounded(self, group: Group) -> dict[ir.Value, Site]:
        """The group's sites that choose their own range rather than copy one, by tensor."""
        return {v: s for v in group.tensors for s in self._sites.get(v.name, ()) if s.quanter}

    def best(self, group: Group) -> GroupChoice | None:
        sites, statistics, settings = self.rounded(group), self._draft.statistics, self._settings
        seen = statistics.channels
        if not all(x.name in seen and seen[name_of(x)].count >= FEWEST_VALUES for x in sites):
            return None
        channels = {value: Channels.of(seen[name_of(value)]) for value in sites}
        energies, consumers = self._channel_noise_gains(group, channels)
        tensors = [Rounded(channels[x], sites[x].format, energies[x], floor_of(x)) for x in sites]
        problem = GroupProblem(tensors, consumers, Caution.of(statistics), settings.search)
        before, price = problem.unchanged().noise, self._price(group, len(tensors[0].energy))
        limit = settings.limit_with_operators if price else settings.limit_if_folded
        enough = min(before * limit, before - price)
        if enough <= 0:
            return None
        best = problem.best()
        return best if best.noise < enough else None

    def _price(self, group: Group, channels: int) -> float:
        muls, settings = len(group.entries) + len(group.exits), self._settings
        costs = self._draft.target.costs
        gate, mul = (
            costs.mean_time(costs.smoothing["gate"]),
            costs.mean_time(costs.smoothing["Mul"]),
        )
        price = settings.time_price * (gate * sum(map(self._gate_size, group.gates)) + mul * muls)
        added = _BYTES_A_CHANNEL * (len(group.gates) + muls) * channels
        return price + settings.size_price * 100 * added / self._file_bytes

    def _gate_size(self, gate: ir.Node) -> float:
        """How many times a usual gate's time its smoothing takes."""
        if gate.op_type != "Sigmoid":
            return 1
        # A hard gate has an affine to change, while a sigmoid needs a whole new operator before it.
        return 2 * max(1, self._relative_sizes.get(name_of(operand(gate)), 0))

    @cached_property
    def _relative_sizes(self) -> dict[str, float]:
        """Each tensor's number of calibrated values, relative to the mean over all tensors."""
        channels = self._draft.statistics.channels
        sizes = {name: x.count * x.total.size for name, x in channels.items()}
        mean = fmean(sizes.values())
        return {name: size / mean for name, size in sizes.items()}

    def _channel_noise_gains(
        self, group: Group, channels: dict[ir.Value, Channels]
    ) -> tuple[dict[ir.Value, Array], list[Consumer]]:
        """The gain from each tensor channel's noise to the group's readers, and those readers."""
        known = dict(channels)
        for value in group.tensors:  # An unquantized tensor takes its input's statistics.
            node = value.producer()
            before = [known[x] for x in (carried(node) if node else ()) if x in known]
            known.setdefault(value, [*before, *channels.values()][0])
        energies: dict[ir.Value, Array] = {}
        consumers = []
        for value in reversed(group.tensors):
            variance = floored(known[value].variance)
            # For a reader without weights, noise is measured relative to its channel's variance.
            plain = 1 / (variance + np.median(variance)) / len(variance)
            energy = plain * (value in group.exits)
            for node in value.consumers():
                if node in group.readers:
                    consumer = self._reader_noise_model(node, known[value])
                    consumers += [consumer] if consumer else []
                    energy = energy + (consumer.energy if consumer else plain)
                elif value in carried(node) and (result := node.outputs[0]) in energies:
                    # Noise passes a Relu, a gate or a pooling about as well as the signal does.
                    share = 1 if node.op_type == "Add" else known[result].variance / variance
                    energy = energy + energies[result] * np.minimum(share, 1)
            energies[value] = energy
        return energies, consumers

    def _reader_noise_model(self, node: ir.Node, channels: Channels) -> Consumer | None:
        """The noise model of a reader, averaged over outputs so that wide layers count no more."""
        weights, site = Weights.of(node), self._plan.weight_site(name_of(node))
        if not (weights and site):
            return None
        whole, outputs = (
            Consumer.of(weights, site.format, channels, True),
            weights.shape[weights.axis],
        )
        return replace(whole, shares=whole.shares / outputs, energy=whole.energy / outputs)

    def _can_scales_cross(self, node: ir.Node) -> bool:
        """Whether scales may cross the node. A float gate's Mul would lose its compiler fusion."""
        is_fused = self._draft.target.fuses(node) and node.op_type not in ("HardSwish", "Mul")
        return node.name in self._integer or is_fused

    def _has_auto_sites(self, group: Group) -> bool:
        """Whether smoothing would touch no range that the user chose."""
        made, read = (
            [site for node in nodes if (site := self._plan.weight_site(name_of(node)))]
            for nodes in (group.makers, group.readers)
        )
        sites = [site for value in group.tensors for site in self._sites.get(value.name, ())]
        are_auto = all(isinstance(site.quanter, Auto | None) for site in (*sites, *made, *read))
        # Scaling outputs adds noise to per-tensor weights, which only SmoothQuant's model counts.
        return are_auto and all(site.format.per_channel for site in made)

    def _is_closed(self, group: Group) -> bool:
        """Whether smoothing can be undone for all outside readers, with no integer kernel lost."""
        names, plan = {name_of(value) for value in group.tensors}, self._plan
        shared = {site.group for name in names for site in self._sites.get(name, ())} - {None}
        exits = [use for uses in group.exits.values() for use in uses]
        gates = [node.outputs[0] for node in group.gates]
        results = (plan.output_site(node.outputs[0].name) for node, _ in exits)
        obstacles = (
            any(x.is_graph_output() for x in (*group.tensors, *gates)),
            any(not self._sharing[each] <= names for each in shared),
            any(plan.output_site(x.name) or x in group.exits for x in group.entries),
            any(node.graph is not self._draft.graph.graph for node, _ in exits),
            any(x.name in self._integer or plan.site_for((name_of(x), i), None) for x, i in exits),
            # Where nothing is float, the tensor on the far side of a Mul is rounded too.
            self._draft.target.integers_only and bool(group.entries or exits),
            # A 16-bit reader counts as float, but a Mul before it would cut its region in two.
            any(site and site.format.bits > 8 for site in results),
            any(has_float_result(self._draft, node) for node in group.makers),
        )
        return not any(obstacles)
