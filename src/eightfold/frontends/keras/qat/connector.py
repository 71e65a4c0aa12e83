"""Makes a quantizer for each site of a plan, connects it to its tap, and calibrates it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from eightfold.algorithms.qparams import activation_ranges
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.data import Dataset
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import Interceptor, own_call
from eightfold.frontends.keras.qat.convert import Found
from eightfold.frontends.keras.qat.model import quantizers_in
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer, Group
from eightfold.frontends.keras.qat.quantizers.weights import Surroundings, WeightQuantizer
from eightfold.frontends.keras.qat.reach import Point, Taps
from eightfold.frontends.keras.qat.wiring import Wiring
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.editing import clamp_bounds, name_of, sole_consumer
from eightfold.graph.inputs import inputs_of
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.placement.target import Target
from eightfold.plan import Plan, Site
from eightfold.quanters import QuanterFactory

_AS_UNDERSCORES = str.maketrans("/:.", "___")  # What some backend refuses in a name.


class Connector:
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
                has_integer_bias = self.target.integer_bias and statuses[site.layer] == "integer"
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
        statistics = collect(graph, Calibration(with_opaque_outputs(dataset, self.lowered)), watch)
        for name, bounds in activation_ranges(self.plan, statistics).items():
            for quantizer in self.by_site[name]:
                quantizer.start_at(*bounds)
        for marker in self.found.activations:
            quantizer = marker.quantizer  # A clone of the user's, which shares its variables.
            quantizer.start_at(
                *quantizer.quanter.choose_range(statistics[marker.tensor], quantizer.format)
            )

    def _is_users(self, call: Any) -> bool:
        """Whether a replacement layer does its own quantizing here."""
        found = (self.wiring.replacements.get(self.lowered.original(c)) for c in call.chain())
        return any(any(quantizers_in(replacement.layer)) for replacement in found if replacement)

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
            and internals.has_built_in_call(layer)
            and hasattr(layer, "use_bias")
            and layer not in self.wiring.replacements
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


def with_opaque_outputs(dataset: Dataset, lowered: Lowered) -> Dataset:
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
