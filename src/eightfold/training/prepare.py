"""`prepare_qat`: places the sites that training can reach, and puts a quantizer on each."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from eightfold.calibration.collect import Watchlist, collect
from eightfold.calibration.scales import activation_ranges, weighted_layers
from eightfold.config import QuantConfig
from eightfold.config.resolution import Resolver
from eightfold.data import Dataset, Source
from eightfold.errors import EightfoldWarning, ModelError
from eightfold.graph.editing import clamp_bounds, name_of, sole_consumer
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.graph.storage import inputs_of
from eightfold.graph.weights import Weights
from eightfold.keras_io.assembly import Lowered
from eightfold.keras_io.calls import Interceptor, own_call, walk
from eightfold.keras_io.copying import copy_model
from eightfold.keras_io.export import build, check_against_keras, has_own_code
from eightfold.keras_io.signature import Signature
from eightfold.keras_io.tensor import as_array
from eightfold.keras_io.tracer import export_advice
from eightfold.placement.place import place
from eightfold.placement.targets import Target, target_named
from eightfold.plan import Plan, Site
from eightfold.quanters import QuanterFactory
from eightfold.training.markers import Found, trace_quantized
from eightfold.training.model import Preparation, QatModel, adopt, make_replacement
from eightfold.training.quantizers import ActivationQuantizer, Group, Surroundings, WeightQuantizer
from eightfold.training.reach import Point, Taps
from eightfold.training.wiring import Wiring

_AS_UNDERSCORES = str.maketrans("/:.", "___")  # What some backend refuses in a name.


def prepare(source_model: Any, source: Source | None, config: QuantConfig) -> Any:
    if isinstance(source_model, QatModel):
        raise ModelError("The model is already a QAT model. Train it as it is.")
    target, signature = target_named(config.target), Signature.of(source_model, source)
    model = copy_model(source_model)
    users = {
        id(ours): theirs
        for (_, ours), (_, theirs) in zip(walk(model), walk(source_model), strict=True)
    }
    build(model, signature, next(signature.sample_sizes(source))[0])
    preparation = Preparation(Wiring(), config, signature, {}, [], {})
    vars(model)["_preparation"] = preparation
    found = _trace(model, source, users, target)
    if config._mappings:
        _replace_mapped_layers(model, found.lowered, preparation, source)
        found = _trace(model, source, users, target)
    lowered = found.lowered
    _warn_of_opaque_layers(lowered, preparation)
    if has_own_code(lowered) and not lowered.tracer.opaque:
        check_against_keras(lowered, lowered.graph.model)

    taps, graph = Taps(lowered), lowered.graph
    resolver = Resolver(config, graph.scopes)
    fold(
        graph,
        lambda *pair: rules_allow_merge(resolver, *pair) and not taps.is_lost_by_folding(*pair),
    )
    reach = replace(
        taps.reach(), weight=lambda n: n.name in taps.weights or n.name in found.weights
    )
    plan = place(graph, resolver, target, reach)
    preparation.reasons = plan.float_layers
    preparation.pinned = [layer.name for layer in plan.layers if layer.pinned]

    placer = _Placer(found, taps, plan, target, preparation.wiring)
    placer.connect()
    if source is not None:
        placer.calibrate(Dataset(source, signature.inputs))
    adopt(model, preparation)
    return model


def _trace(model: Any, source: Source | None, users: dict[int, Any], target: Target) -> Found:
    found = trace_quantized(model, model._preparation.signature, source, target.owns_outputs)
    # Rules point at the layers of the user's model, not at those of our copy.
    graph = found.lowered.graph

    def as_users(chain: Any) -> Any:
        return tuple(replace(s, layer=users.get(id(s.layer), s.layer)) for s in chain)

    graph.scopes = {name: as_users(chain) for name, chain in graph.scopes.items()}
    graph.layers = [as_users(chain) for chain in graph.layers]
    return found


def _replace_mapped_layers(
    model: Any, lowered: Lowered, preparation: Preparation, source: Source | None
) -> None:
    config, wiring = preparation.config, preparation.wiring
    resolver = Resolver(config, lowered.graph.scopes)
    for call, chain in zip(lowered.tracer.calls[1:], lowered.graph.layers, strict=False):
        layer, setting = lowered.original(call), resolver.resolve(chain).setting
        mapped = next(
            (config._mappings[c] for c in type(layer).__mro__ if c in config._mappings), None
        )
        if mapped and layer not in wiring.replacements and (setting.activation or setting.weight):
            wiring.replacements[layer] = make_replacement(mapped, layer, setting, config)
    # One real call builds the replacements.
    signature = preparation.signature
    wiring.install(model)
    model(signature.packed(signature.random_feeds(next(signature.sample_sizes(source))[0])))


def _warn_of_opaque_layers(lowered: Lowered, preparation: Preparation) -> None:
    for opaque in lowered.tracer.opaque:
        if opaque.call.path not in preparation.opaque:
            preparation.opaque[opaque.call.path] = opaque.reason
            advice = export_advice(opaque.call, opaque.reason)
            message = f"A layer trains in float, and `convert` will fail on it. {advice}"
            warnings.warn(message, EightfoldWarning, stacklevel=4)


class _Placer:
    """Makes the quantizers of a plan's sites, and connects them."""

    def __init__(
        self, found: Found, taps: Taps, plan: Plan, target: Target, wiring: Wiring
    ) -> None:
        self.found, self.lowered, self.taps = found, found.lowered, taps
        self.plan, self.target, self.wiring = plan, target, wiring
        self.by_site: dict[str, list[ActivationQuantizer]] = {}
        self.by_point: dict[tuple[Any, str], ActivationQuantizer] = {}

    def connect(self) -> None:
        for call in self.lowered.tracer.calls:
            if call.number:
                self.wiring.reserve(self.lowered.original(call), call.number)
        groups: dict[str, Group] = {}
        for site in self.plan.sites:
            if site.kind != "weight" and site.quanter:
                self.by_site[site.name] = [self._activation(site, p) for p in self._points(site)]
                for quantizer in self.by_site[site.name] if site.group else ():
                    quantizer.group = groups.setdefault(site.group or "", Group([]))
                    quantizer.group.members.append(quantizer)
        statuses = {layer.name: layer.status for layer in self.plan.layers}
        for weights, site, source in weighted_layers(self.lowered.graph, self.plan):
            if (point := self.taps.weights.get(site.layer)) and not self._is_users(point.call):
                has_integer_bias = (
                    self.target.encoding.integer_bias and statuses[site.layer] == "integer"
                )
                feeding = self._quantizer_of(source, groups) if has_integer_bias else None
                self._weight(weights, site, point, feeding)
                self._serve(point, weights, source, groups)

    def calibrate(self, dataset: Dataset) -> None:
        own = [
            Site("output", m.tensor, m.quantizer.format, m.layer, quanter=m.quantizer.quanter)
            for m in self.found.activations
        ]
        graph = self.lowered.graph
        watch = Watchlist.for_plan(
            replace(self.plan, sites=(*self.plan.sites, *own)), moments=False
        )
        statistics = collect(graph, _with_opaque_outputs(dataset, self.lowered), watch)
        for name, bounds in activation_ranges(self.plan, statistics).items():
            for quantizer in self.by_site[name]:
                quantizer.start_at(*bounds)
        for marker in self.found.activations:
            quantizer = marker.quantizer  # A twin of the user's, which shares its variables.
            quantizer.start_at(
                *quantizer.quanter.choose_range(statistics[marker.tensor], quantizer.format)
            )

    def _is_users(self, call: Any) -> bool:
        """Whether a replacement layer does its own quantizing here."""
        return any(
            self.lowered.original(outer) in self.wiring.replacements for outer in call.chain()
        )

    def _points(self, site: Site) -> list[Point]:
        if site.kind == "output":
            return [self.taps.outputs[site.tensor]] if site.tensor in self.taps.outputs else []
        points = dict.fromkeys(self.taps.edges[edge] for edge in site.edges)
        calls = {point.call for point in points if point.name.startswith("input")}
        # A tap on a block's input serves the layers inside the block too.
        outermost = [point for point in points if calls.isdisjoint(point.call.chain()[:-1])]
        return [point for point in outermost if not self._is_users(point.call)]

    def _activation(self, site: Site, point: Point) -> ActivationQuantizer:
        assert site.quanter is not None
        if (point.call, point.name) not in self.by_point:
            clamp = point.clamp and (
                point.clamp[0],
                None if np.isinf(point.clamp[1]) else point.clamp[1],
            )
            quantizer = ActivationQuantizer(
                site.quanter,
                format=site.format,
                serves_output=site.kind == "output",
                clamp=clamp,
                name=self._name(point),
            )
            self.by_point[point.call, point.name] = quantizer
            self._connect(point, quantizer)
        return self.by_point[point.call, point.name]

    def _quantizer_of(
        self, site: Site | None, groups: dict[str, Group]
    ) -> ActivationQuantizer | None:
        if site is None:
            return None
        members = (
            groups[site.group].members if site.group in groups else self.by_site.get(site.name)
        )
        return members[0] if members else None

    def _weight(self, weights: Weights, site: Site, point: Point, source: Any) -> None:
        assert site.quanter is not None
        layer = self.lowered.original(point.call)
        clips = type(site.quanter).choose_range is not QuanterFactory.choose_range
        scales = weights.shape[weights.axis] if site.format.per_channel else 1
        quantizer = WeightQuantizer(
            site.quanter,
            point.channel_axes,
            format=site.format,
            input_channels=weights.input_channels,
            scales=scales if clips and site.quanter.tracking != "paddle" else 0,
            name=self._name(point),
        )
        # The bias is ours to round only in a built-in layer, where we know what is done with it.
        owns_bias = (
            source is not None
            and weights.takes_bias
            and point.name != "weight:depthwise_kernel"
            and type(layer).call.__module__.startswith("keras.")
            and hasattr(layer, "use_bias")
        )
        quantizer.surroundings = Surroundings(normalization=self._normalization(site.layer))
        if owns_bias:
            quantizer.surroundings.layer, quantizer.surroundings.source = layer, source
        if quantizer.adjustment is not None:
            quantizer.calibrate(as_array(vars(layer)[point.name.partition(":")[2]]), site.quanter)
        self._connect(point, quantizer)

    def _serve(
        self, point: Point, weights: Weights, source: Site | None, groups: dict[str, Group]
    ) -> None:
        """Tie the ranges on both sides of a layer to it, so that freezing it stills them."""
        layer, output = self.lowered.original(point.call), weights.node.outputs[0]
        clamp = sole_consumer(output)
        result = clamp.outputs[0] if clamp and clamp_bounds(clamp) else output
        for site in (source, self.plan.output_site(result.name)):
            if quantizer := self._quantizer_of(site, groups):
                for member in quantizer.group.members:
                    member.served.members.append(layer)

    def _normalization(self, host: str) -> Any:
        """The BatchNormalization layer that is folded into this node."""
        for name, folded in self.lowered.graph.folds.items():
            if folded.host == host and folded.op_type == "BatchNormalization":
                layer = self.lowered.original(self.lowered.call_named[name])
                return layer if isinstance(layer, keras.layers.BatchNormalization) else None
        return None

    def _connect(self, point: Point, quantizer: Any) -> None:
        self.wiring.connect(
            self.lowered.original(point.call), point.call.number, point.name, quantizer
        )

    def _name(self, point: Point) -> str:
        repeat = f"_{point.call.number}" if point.call.number else ""
        return f"{point.call.path or 'model'}{repeat}_{point.name}".translate(_AS_UNDERSCORES)


def _with_opaque_outputs(dataset: Dataset, lowered: Lowered) -> Dataset:
    """The graph lacks the layers that could not be traced, so Keras supplies what they return."""
    tracer = lowered.tracer
    if not tracer.opaque:
        return dataset
    recorder = _Recorder({(opaque.call.operation, opaque.call.number) for opaque in tracer.opaque})
    recorder.install(tracer.model)

    def batches() -> Iterator[dict[str, Any]]:
        for batch in dataset:
            tracer.model(lowered.signature.packed(batch.feeds), training=False)
            yield batch.feeds | {
                name_of(tensor.value): as_array(output)
                for opaque in tracer.opaque
                for tensor, output in zip(
                    opaque.outputs,
                    recorder.outputs[opaque.call.operation, opaque.call.number],
                    strict=True,
                )
            }

    return Dataset(batches, inputs_of(lowered.graph.model))


class _Recorder(Interceptor):
    def __init__(self, calls: set[tuple[Any, int]]) -> None:
        self.outputs: dict[tuple[Any, int], list[Any]] = {call: [] for call in calls}

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        outputs = own_call(operation)(*args, **kwargs)
        if (operation, number) in self.outputs:
            self.outputs[operation, number] = keras.tree.flatten(outputs)
        return outputs
