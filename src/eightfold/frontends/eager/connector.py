"""Gives a copy of a module the quantizers of a plan, and reads them back after training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from eightfold import arithmetic
from eightfold.algorithms.patch_embedding import patch_embeddings
from eightfold.algorithms.streams import streams_of
from eightfold.algorithms.tied_weights import may_share
from eightfold.arithmetic import Array
from eightfold.backends import backend_named
from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.data import to_numpy
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.quantizers import (
    RANGES,
    STEPS,
    ActivationQuantizer,
    Quantizers,
    Range,
    WeightQuantizer,
)
from eightfold.frontends.eager.taps import Tap, Taps
from eightfold.frontends.eager.weights import WeightRounding
from eightfold.graph.editing import clamp_bounds, name_of, operand, sole_consumer, values_by_name
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft
from eightfold.plan import Site
from eightfold.quanters import AUTO, QuanterFactory
from eightfold.training.ranges import calibrated_state
from eightfold.training.readback import TrainedActivation, TrainedWeights, read_back
from eightfold.training.start import Start, WeightStart

_SAME_SCALE = 1e-5


class _Arrays:
    """A model's weights in NumPy. The graph, not folded, has those that are computed too."""

    def __init__(self, framework: Framework, model: Any, graph: FloatGraph, taps: Taps) -> None:
        self.tensors, self._taps = framework.tensors(model), taps
        self._nodes = {node.name: node for node in graph.graph}

    def stored(self, path: str) -> Array:
        return to_numpy(self.tensors[path]).astype(np.float32)

    def rounding(self, quantizer: WeightQuantizer) -> WeightRounding:
        return WeightRounding(quantizer, self._taps, np, np.asarray, self.stored)

    def of(self, node: str) -> tuple[Array, Array | None]:
        """Its weights in the framework's layout, and its bias."""
        weights = Weights.of(self._nodes[node])
        assert weights is not None
        is_alike = weights.axis == self._taps.weights[node].axis
        return weights.array if is_alike else weights.array.T, weights.bias


class Connector:
    """Works out the quantizers of one draft."""

    def __init__(self, framework: Framework, model: Any, taps: Taps, draft: Draft) -> None:
        self._framework, self._arrays = framework, _Arrays(framework, model, draft.source, taps)
        self._taps, self._draft, self._plan = taps, draft, draft.plan
        self._has_passes = draft.config.effort != "fast"
        self._patches = list(patch_embeddings(draft)) if self._has_passes else []
        self._statuses = {layer.name: layer.status for layer in draft.plan.layers}
        self._layers = list(weighted_layers(draft.graph, draft.plan))
        spared = {result.name for *_, result in self._patches}
        own = (x for x in draft.plan.sites if x.kind != "weight" and x.quanter)
        self._sites = [site for site in own if site.name not in spared]
        keys = dict.fromkeys(site.group or site.name for site in self._sites)
        self._range_of = {key: at for at, key in enumerate(keys)}
        self._steps: list[float] = []

    def without_gains(self) -> set[str]:
        """The sites whose tensors lie otherwise in the framework, or which it cannot reach."""
        taps = {site.name: self._taps_of(site) for site in self._sites}
        plain = {name for name, own in taps.items() if not all(x and x.is_direct for x in own)}
        return plain | {source.name for _, source, _ in self._patches}

    def _taps_of(self, site: Site) -> list[Tap | None]:
        on_edges: list[Tap | None] = [self._taps.edges[edge] for edge in site.edges]
        return on_edges or [self._taps.outputs.get(site.tensor)]

    def _range_index(self, site: Site | None) -> int | None:
        return self._range_of.get(site.group or site.name) if site else None

    def connect(self, start: Start) -> tuple[Quantizers, Array, Array]:
        """The quantizers, their ranges and their learned steps. GPTQ moves the model's weights."""
        ranges, states = self._ranges(start)
        weights = [self._weights(*layer) for layer in self._layers]
        if self._has_passes:
            steps = np.array(self._steps, np.float32)
            scales = [_qparams(*each, steps)[0] for each in zip(ranges, states.T, strict=True)]
            weights = [self._started(x, start.weights[x.node], scales, steps) for x in weights]
        quantizers = Quantizers(
            toml.dumps(self._draft.config, portable=True),
            ranges,
            self._activations(start),
            self._tied(weights, start),
            self._plan.float_layers,
            [layer.name for layer in self._plan.layers if layer.pinned],
            list(start.repairs),
        )
        return quantizers, states, np.array(self._steps, np.float32)

    def _ranges(self, start: Start) -> tuple[list[Range], Array]:
        served: dict[int | None, list[str]] = {}
        for weights, site, source in self._layers:
            clamp = sole_consumer(output := weights.node.outputs[0])
            result = clamp.outputs[0] if clamp and clamp_bounds(clamp) else output
            for each in (source, self._plan.output_site(result.name)):
                served.setdefault(self._range_index(each), []).append(site.layer)
        groups: dict[int | None, list[Site]] = {}
        for site in self._sites:
            groups.setdefault(self._range_index(site), []).append(site)
        ranges, states = [], []
        for at, sites in groups.items():
            # A gate's fixed range cannot hold a group whose other members move.
            first = min(sites, key=lambda x: bool(x.quanter and x.quanter.tracking == "fixed"))
            quanter = first.quanter or AUTO
            step = self._learned([0])[0] if quanter.tracking == "learned" else None
            rate, starts = quanter.moving_rate, [start.activations[x.name] for x in sites]
            ranges.append(Range(first.format, quanter.tracking, rate, served.get(at, []), step))
            ends = min(x.low for x in starts), max(x.high for x in starts)
            states.append(calibrated_state(*ends, rate))
        return ranges, np.array(states, np.float32).reshape(-1, 3).T.copy()

    def _learned(self, values: Any) -> tuple[int, int]:
        self._steps += list(values)
        return len(self._steps) - len(values), len(self._steps)

    def _activations(self, start: Start) -> list[ActivationQuantizer]:
        graph, found = self._draft.graph.graph, []
        nodes, logits = {node.name: node for node in graph}, dict[str, list[tuple[str, int]]]()
        in_images = {x.name for stream in streams_of(graph, bool) for x in stream}
        for node in graph:
            name, gate = name_of(node), self._plan.output_site(node.outputs[0].name)
            if node.op_type == "Sigmoid" and gate and (name, 0) in self._taps.edges:
                site = self._plan.site_for((name, 0), operand(node).name)
                logits.setdefault(site.name if site else "", []).append((name, gate.format.bits))
        for site in self._sites:
            # Convolutions have their channels on the second axis, and products on the last.
            is_product = site.edges and all(nodes[x].op_type == "MatMul" for x, _ in site.edges)
            own, at = start.activations[site.name], self._range_index(site)
            assert site.kind != "weight" and at is not None
            where = site.kind, site.tensor, site.layer, list(site.edges), site.group
            axis = 1 if site.tensor in in_images and not is_product else -1
            parts = _vectors(gain=own.gain, ceiling=own.ceiling)
            found.append(ActivationQuantizer(*where, at, axis, parts, logits.get(site.name, [])))
        return found

    def _weights(self, weights: Weights, site: Site, source: Site | None) -> WeightQuantizer:
        name, quanter, draft, arrays = site.layer, site.quanter, self._draft, self._arrays
        assert quanter is not None
        tap, (array, bias) = self._taps.weights[name], arrays.of(name)
        as_product = any(conv.name == name for conv, *_ in self._patches)
        is_integer = self._statuses[name] == "integer" and not as_product
        rounds_bias = (
            draft.target.integer_bias and is_integer and weights.takes_bias and tap.has_bias
        )
        folded = (x for x, fold in draft.graph.folds.items() if fold.host == name)
        quantizer = WeightQuantizer(
            name,
            site.format,
            quanter.tracking == "fixed",
            weights.input_channels,
            self._range_index(source) if rounds_bias else None,
            next((x for x in folded if x in self._taps.normalizations), None),
        )
        clips = type(quanter).choose_range is not QuanterFactory.choose_range
        if quanter.tracking == "learned" or (clips and quanter.tracking != "paddle"):
            adjustment = arrays.rounding(quantizer).first_adjustment(array, bias, quanter)
            if quanter.tracking == "learned":
                quantizer = replace(quantizer, steps=self._learned(adjustment))
            else:
                quantizer.parts["adjustment"] = adjustment
        return quantizer

    def _started(
        self, quantizer: WeightQuantizer, own: WeightStart, scales: list[Array], steps: Array
    ) -> WeightQuantizer:
        """Take over a post-training result. `scales` are those of the ranges."""
        name, arrays, framework = quantizer.node, self._arrays, self._framework
        tap, (array, bias) = self._taps.weights[name], arrays.of(name)
        shift = own.bias_shift if tap.has_bias else None
        if own.rows is not None and self._may_change(name):
            moved = arrays.rounding(quantizer).from_columns(own.rows.T, array)
            array, target = np.where(np.isnan(moved), array, moved), arrays.tensors[tap.path or ""]
            framework.assign(target, framework.tensor(array.astype(np.float32), target))
        elif own.rows is not None:
            shift = None  # It made up for GPTQ's codes.
        shift = shift if np.any(shift) else None
        gains = {"input_gain": own.input_gain, "output_gain": own.output_gain}
        quantizer.parts.update(_vectors(**gains, bias_shift=shift))
        if not quantizer.is_fixed:
            before = None if quantizer.source is None else scales[quantizer.source]
            scale, _, gain, _ = arrays.rounding(quantizer).qparams(array, bias, before, steps)
            ratio = np.nan_to_num(own.scale * np.abs(gain) / scale, nan=1)
            if (np.abs(ratio - 1) > _SAME_SCALE).any():
                widening = ratio if quantizer.format.per_channel else np.median(ratio)
                quantizer.parts.update(_vectors(widening=widening))
        return quantizer

    def _may_change(self, node: str) -> bool:
        readers = Counter(tap.path for tap in self._taps.weights.values())
        path = self._taps.weights[node].path
        if not path or readers[path] > 1:
            return False
        # The graph's weights are others if the layer merges an adapter into them in `eval()`.
        is_stored = np.array_equal(self._arrays.of(node)[0], self._arrays.stored(path))
        return is_stored and self._framework.is_trained(self._arrays.tensors[path])

    def _tied(self, weights: list[WeightQuantizer], start: Start) -> list[WeightQuantizer]:
        """A table reads the codes of the head that shares its parameter, so one copy serves."""
        heads = {
            tap.path: site.layer
            for own, site, _ in self._layers
            if (tap := self._taps.weights[site.layer]).path and tap.axis == 0
            if may_share(site) and own.node.op_type in ("Gemm", "MatMul")
        }
        return [
            replace(x, head=heads.get(self._taps.weights[x.node].path or ""))
            if self._has_passes and start.weights[x.node].is_tied
            else x
            for x in weights
        ]


def _vectors(**parts: Any) -> dict[str, Array]:
    return {k: np.ravel(x).astype(np.float32) for k, x in parts.items() if x is not None}


def _qparams(own: Range, state: Array, steps: Array) -> tuple[Array, Array]:
    scale, zero_point = arithmetic.qparams(state[0], state[1], own.format)
    return scale if own.step is None else scale * np.exp(steps[own.step]), zero_point


def trained_draft(
    framework: Framework, model: Any, graph: FloatGraph, taps: Taps, quantizers: Quantizers
) -> Draft:
    """`graph` is a new trace of the QAT model, without its quantizers."""
    arrays, config = _Arrays(framework, model, graph, taps), toml.loads(quantizers.config, Settings)
    steps = arrays.stored(STEPS) if STEPS in arrays.tensors else np.zeros(0, np.float32)
    states = arrays.stored(RANGES).T
    qparams = [_qparams(*each, steps) for each in zip(quantizers.ranges, states, strict=False)]
    activations, values = [], values_by_name(graph.graph)
    for x in quantizers.activations:
        assert x.edges or x.tensor in values
        format = quantizers.ranges[x.range].format
        site = Site(x.kind, x.tensor, format, x.layer, tuple(x.edges), x.group)
        gains = map(x.parts.get, ("gain", "ceiling"))
        activations.append(TrainedActivation(site.with_qparams(*qparams[x.range]), *gains))
    weights: dict[str, TrainedWeights] = {}
    for each in quantizers.weights:
        before = None if each.source is None else qparams[each.source][0]
        found = arrays.rounding(each).qparams(*arrays.of(each.node), before, steps)[:3]
        parts = map(each.parts.get, ("input_gain", "output_gain", "bias_shift"))
        weights[each.node] = TrainedWeights(each.format, *found, *parts)
    weights |= _tables(quantizers, weights)
    target, notes = backend_named(config.target).target, (quantizers.reasons, quantizers.pinned)
    return read_back(graph, config, target, activations, weights, *notes)


def _tables(
    quantizers: Quantizers, weights: Mapping[str, TrainedWeights]
) -> dict[str, TrainedWeights]:
    tied = (each for each in quantizers.weights if each.head)
    return {x.node: replace(weights[x.head or ""], output_gain=None, bias_shift=None) for x in tied}
