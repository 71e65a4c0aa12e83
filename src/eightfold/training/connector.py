"""Turns a draft's sites into quantizers, and the post-training result into their initial state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from eightfold.algorithms.qparams import activation_ranges
from eightfold.algorithms.tied_weights import may_share
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.graph.editing import (
    clamped_output,
    name_of,
    operand,
    values_by_name,
)
from eightfold.graph.weights import Weights, bias_slot, weighted_layers
from eightfold.passes import Draft, run_passes
from eightfold.pipeline import Pipeline
from eightfold.placement.target import Target
from eightfold.plan import Site
from eightfold.quanters import AUTO, QuanterFactory
from eightfold.recipe import recipe_of
from eightfold.rewrites.base import dump_rewrites
from eightfold.rewrites.constants import RoundWeights, ShareWeights, ShiftBias
from eightfold.rewrites.groups import groups_of
from eightfold.statistics import Statistics
from eightfold.training.arithmetic import SMALLEST_FACTOR
from eightfold.training.quantizers import ActivationQuantizer, Quantizers, Range, WeightQuantizer
from eightfold.training.trained import GraphLayers, by_row
from eightfold.training.trainee import LayerTap, Trainee, require_trainable

_SAME_SCALE = 1e-5  # Scales that differ by less than this share differ by float32's rounding.


class TappedLayer(NamedTuple):
    """A layer's weights in the folded graph, their site, the site of its input, and its tap."""

    weights: Weights
    site: Site
    source: Site | None
    tap: LayerTap


@dataclass(frozen=True)
class InitialState:
    """The initial quantizer state of a QAT model, from post-training quantization.

    Attributes:
        steps: The logarithm of each learned step's share of its min-max step.
        bounds: The low and the high of each activation quantizer, and the share of the observed
            extremes that they cover. Empty if there was no data.
        rows: The weights that GPTQ chose for the framework's variables, by node: a row for each
            channel, and NaN where the old weights stay.
    """

    quantizers: Quantizers
    steps: Array
    bounds: list[tuple[float, float, float]] = field(default_factory=list)
    rows: dict[str, Array] = field(default_factory=dict)

    def bounds_by_range(self) -> Array:
        """A row for each `Range`, which covers the bounds of all its quantizers."""
        found = np.tile(np.array([np.inf, -np.inf, 1], "f"), (len(self.quantizers.ranges), 1))
        for each, (low, high, share) in zip(self.quantizers.activations, self.bounds, strict=True):
            row = found[each.range]
            row[:] = min(row[0], low), max(row[1], high), min(row[2], share)
        return found


class Connector:
    """Derives QAT's quantizers from a placed draft. The set of quantizers depends on no data.

    Attributes:
        sites: The activations' sites that get a quantizer, in the order of the quantizers.
        layers: The layers whose weights get one, likewise.
        has_passes: Whether the recipe can smooth, correct or tie anything.
    """

    def __init__(self, trainee: Trainee, draft: Draft) -> None:
        self.draft, self._trainee, recipe = draft, trainee, recipe_of(draft.config)
        self.has_passes = not recipe.is_plain
        for site in draft.plan.sites:
            require_trainable(site.format)
        later = [x for x in recipe.passes if x.trains and not (x.uses_data or x.before_calibration)]
        self._outline = run_passes(later, draft, Calibration())
        values = values_by_name(draft.graph.graph)

        def needs_quantizer(site: Site) -> bool:
            """Whether QAT simulates the site. One inside a canonical form gets its range later."""
            is_inner = (
                not site.edges and draft.graph.role_of(values[site.tensor].producer()) == "part"
            )
            return not is_inner and _matching_site_in_draft(self._outline, site) is not None

        own = (x for x in draft.plan.sites if x.kind != "weight" and x.quanter)
        self.sites = list(filter(needs_quantizer, own))
        self.layers = [
            TappedLayer(weights, site, source, tap)
            for weights, site, source in weighted_layers(draft.graph, draft.plan)
            if (tap := trainee.layer_tap(weights))
        ]
        keys = dict.fromkeys(site.group or site.name for site in self.sites)
        self._ranges = {key: at for at, key in enumerate(keys)}
        self._nodes = {name_of(node): node for node in draft.graph.graph}
        self._source = GraphLayers(draft.source)
        self._planar = {x.name for group in groups_of(draft.graph.graph, bool) for x in group}

    @classmethod
    def of(
        cls, trainee: Trainee, config: Settings, adapt: Callable[[Target], Target] = lambda x: x
    ) -> Connector:
        pipeline = Pipeline(trainee.graph, reach=trainee.reach, adapt_target=adapt)
        return cls(trainee, pipeline.placed(config))

    @property
    def is_rewritten(self) -> bool:
        """Whether rewrites have given the model other quantizers than placement alone would."""
        return any(rewrite.name for rewrite in self._outline.rewrites)

    def unsmoothable(self) -> set[str]:
        """The names of the sites that the passes must leave at min-max."""
        found = {*self._trainee.unsmoothable(self)}
        found |= {x.name for name, x, _ in self._sigmoids() if not self._trainee.taps_logits(name)}
        # A site that a later rewrite moves has another channel layout than its tap in training.
        moved = ((site, _matching_site_in_draft(self._outline, site)) for site in self.sites)
        return found | {site.name for site, later in moved if later and later.tensor != site.tensor}

    def channel_axis(self, site: Site) -> int:
        """A site's channel axis: 1 around convolutions, and the last for matrix products."""
        is_product = site.edges and all(self._nodes[x].op_type == "MatMul" for x, _ in site.edges)
        return 1 if site.tensor in self._planar and not is_product else -1

    def heads(self) -> dict[str, str]:
        """For each embedding table, the output head that shares its variable and could be tied."""
        layers = [x for x in self.layers if may_share(x.site) and x.tap.has_channels_first]
        products = (x for x in layers if x.weights.node.op_type in ("Gemm", "MatMul"))
        heads = {x.tap.variable: x.site.layer for x in products if x.tap.variable is not None}
        tables = (x for x in layers if x.weights.node.op_type == "Gather")
        return {x.site.layer: heads[x.tap.variable] for x in tables if x.tap.variable in heads}

    def connect(self, final: Draft | None, repairs: Sequence[str] = ()) -> InitialState:
        """The initial quantizer state, from the draft after the passes, if there was data."""
        steps: list[float] = []
        plan, config = self.draft.plan, toml.dumps(self.draft.config, portable=True)
        quantizers = Quantizers(
            config,
            self._make_shared_ranges(steps),
            self._activation_quantizers(),
            [self._weights(layer, steps) for layer in self.layers],
            plan.float_layers,
            [layer.name for layer in plan.layers if layer.pinned],
            list(repairs),
            dump_rewrites((final or self._outline).rewrites),
        )
        state = InitialState(quantizers, np.array(steps, np.float32))
        if final is None:
            return state
        ranges = activation_ranges(final.plan, final.statistics)
        for quantizer, placed in zip(quantizers.activations, self.sites, strict=True):
            site = _matching_site_in_draft(final, placed)
            assert site is not None, f"A pass that uses data has removed the site {placed.name!r}."
            state.bounds.append(_with_share(*ranges[site.name], final.statistics, site.tensor))
            found = (final.graph.smoothing.get((x, site.tensor)) for x in ("tensor", "ceiling"))
            quantizer.parts.update(_vectors(**dict(zip(("gain", "ceiling"), found, strict=True))))
        if self.has_passes:
            self._init_weight_quantizers(state, final)
        return state

    def _shared_range_index(self, site: Site | None) -> int | None:
        return self._ranges.get(site.group or site.name) if site else None

    def _make_shared_ranges(self, steps: list[float]) -> list[Range]:
        served: dict[int | None, list[str]] = {}
        for weights, site, source, _ in self.layers:
            result = clamped_output(weights.node)
            for each in (source, self.draft.plan.output_site(result.name)):
                served.setdefault(self._shared_range_index(each), []).append(site.layer)
        groups: dict[int | None, list[Site]] = {}
        for site in self.sites:
            groups.setdefault(self._shared_range_index(site), []).append(site)
        ranges = []
        for at, sites in groups.items():
            # A group tracks its range like a moving member, since a gate's fixed range would clip.
            first = min(sites, key=lambda x: bool(x.quanter and x.quanter.tracking == "fixed"))
            quanter, step = first.quanter or AUTO, None
            if quanter.tracking == "learned":
                step = len(steps)
                steps.append(0)
            serves = served.get(at, [])
            ranges.append(Range(first.format, quanter.tracking, quanter.moving_rate, serves, step))
        return ranges

    def _sigmoids(self) -> list[tuple[str, Site, Site]]:
        """Each integer sigmoid, with the sites of its input and of its result."""
        plan, found = self.draft.plan, []
        for name in (
            x.name for x in plan.layers if (x.op_type, x.status) == ("Sigmoid", "integer")
        ):
            source = plan.site_for((name, 0), operand(self._nodes[name]).name)
            gate = plan.output_site(self._nodes[name].outputs[0].name)
            if source and gate:
                found.append((name, source, gate))
        return found

    def _activation_quantizers(self) -> list[ActivationQuantizer]:
        found: dict[str, ActivationQuantizer] = {}
        for site in self.sites:
            at = self._shared_range_index(site)
            assert site.kind != "weight" and at is not None
            where = site.kind, site.tensor, site.layer, list(site.edges), site.group
            found[site.name] = ActivationQuantizer(*where, at, self.channel_axis(site))
        firsts: dict[int | None, ActivationQuantizer] = {
            x.range: x for x in reversed(found.values())
        }
        for name, source, gate in self._sigmoids():
            # A site that only repeats another's codes has no quantizer, but shares its range.
            quantizer = found.get(source.name) or firsts.get(self._shared_range_index(source))
            if quantizer and self._trainee.taps_logits(name):
                quantizer.logits.append((name, gate.format.bits))
        return list(found.values())

    def _weights(self, layer: TappedLayer, steps: list[float]) -> WeightQuantizer:
        site, draft, name = layer.site, self.draft, layer.site.layer
        quanter = site.quanter or AUTO
        # A rewrite may have moved the bias out of the layer's kernel.
        has_own_bias = layer.weights.takes_bias and name not in self._outline.graph.edits
        has_integer_values = draft.target.integer_bias or draft.target.rounds_trained_bias
        is_integer = has_integer_values and name in draft.plan.integer_layers
        rounds_bias = is_integer and has_own_bias and layer.tap.rounds_bias
        folded = (x for x, fold in draft.graph.folds.items() if fold.host == name)
        quantizer = WeightQuantizer(
            name,
            site.format,
            quanter.tracking == "fixed",
            layer.weights.input_channels,
            self._shared_range_index(layer.source) if rounds_bias else None,
            next(filter(self._trainee.taps_normalization, folded), None),
        )
        clips = type(quanter).choose_range is not QuanterFactory.choose_range
        if quanter.tracking == "learned" or (clips and quanter.tracking != "paddle"):
            adjustment = self._source.first_adjustment(quantizer, quanter)
            if quanter.tracking == "learned":
                steps += list(adjustment)
                return replace(quantizer, steps=(len(steps) - len(adjustment), len(steps)))
            quantizer.parts["adjustment"] = adjustment
        return quantizer

    def _init_weight_quantizers(self, state: InitialState, final: Draft) -> None:
        """Express the final draft's rewrites and scales in each layer's unfolded units."""
        shifts: dict[str, Array] = {}
        for each in final.rewrites:
            if isinstance(each, ShiftBias):
                shifts[each.layer] = shifts.get(each.layer, 0) + each.shift
        rounded = {x.site.tensor: x for x in final.rewrites if isinstance(x, RoundWeights)}
        tied, heads = {x.table for x in final.rewrites if isinstance(x, ShareWeights)}, self.heads()
        readers = Counter(layer.tap.variable for layer in self.layers)
        factors = self.draft.graph.fold_factors()
        for at, (weights, _, source, tap) in enumerate(self.layers):
            quantizer = state.quantizers.weights[at]
            name, site = quantizer.node, final.plan.weight_site(quantizer.node)
            assert site is not None
            inputs, outputs = (final.graph.smoothing.get((x, name)) for x in ("input", "output"))
            smoothing = 1 if outputs is None else outputs
            factor = np.broadcast_to(factors.get(name, 1), weights.shape[weights.axis])
            unfold = 1 / np.where(np.abs(factor) < SMALLEST_FACTOR, np.nan, factor)
            shift = shifts.get(name) if tap.shifts_bias and bias_slot(weights) else None
            if site.tensor in rounded and tap.is_assignable and readers[tap.variable] == 1:
                rows = rounded[site.tensor].rows(weights) * np.reshape(unfold / smoothing, (-1, 1))
                state.rows[name] = rows if inputs is None else rows * by_row(inputs, weights)
            elif site.tensor in rounded:
                shift = None  # The shift corrects GPTQ's codes, which this layer cannot take.
            if shift is not None and shift.any():
                quantizer.parts.update(
                    _vectors(bias_shift=np.nan_to_num(shift / smoothing * unfold))
                )
            quantizer.parts.update(_vectors(input_gain=inputs, output_gain=outputs))
            if not quantizer.is_fixed:
                feeding = source and _matching_site_in_draft(final, source)
                input_scale = feeding.scale if feeding and quantizer.source is not None else None
                own = self._source.trained(
                    quantizer, input_scale, state.steps, state.rows.get(name)
                )
                wanted = site.qparams[0] * np.abs(unfold) / smoothing * np.abs(own.factor)
                ratio = np.nan_to_num(wanted / own.scale, nan=1)
                if (np.abs(ratio - 1) > _SAME_SCALE).any():
                    widening = ratio if quantizer.format.per_channel else np.median(ratio)
                    quantizer.parts.update(_vectors(widening=widening))
            if name in tied:
                state.quantizers.weights[at] = replace(quantizer, head=heads.get(name))


def _with_share(
    low: float, high: float, statistics: Statistics, tensor: str
) -> tuple[float, float, float]:
    """A range, and the least share that it covers of either observed extreme."""
    seen = statistics.extremes[tensor].overall if tensor in statistics.extremes else (0, 0)
    ends = ((-low, -seen[0]), (high, seen[1]))
    return low, high, min([1, *(float(end / peak) for end, peak in ends if 0 < end < peak)])


def _matching_site_in_draft(later: Draft, site: Site) -> Site | None:
    """The site of a `later` draft that corresponds to `site`, if there still is one."""
    if not site.edges:
        return later.plan.output_site(site.tensor)
    first = site.edges[0]
    edges = later.graph.moved_edges.get(first, [first])
    return later.plan.site_for(edges[0], site.tensor) if edges else None


def _vectors(**parts: ArrayLike | None) -> dict[str, Array]:
    return {name: np.ravel(x).astype(np.float32) for name, x in parts.items() if x is not None}
