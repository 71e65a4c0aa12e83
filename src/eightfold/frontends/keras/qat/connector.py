"""Makes a quantizer for each site of a plan, connects it to its tap, and gives it its start."""

from collections import Counter
from functools import cached_property
from typing import Any

import keras
import numpy as np
import onnx_ir as ir

from eightfold.algorithms.patch_embedding import patch_embeddings
from eightfold.algorithms.streams import streams_of
from eightfold.algorithms.tied_weights import may_share
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.qat.channels import channel_shape
from eightfold.frontends.keras.qat.kernels import variable_at
from eightfold.frontends.keras.qat.model import quantizers_in
from eightfold.frontends.keras.qat.quantizers.activations import (
    ActivationQuantizer,
    Group,
    LogitQuantizer,
)
from eightfold.frontends.keras.qat.quantizers.weights import (
    Surroundings,
    WeightQuantizer,
    default_layer_mapping,
)
from eightfold.frontends.keras.qat.reach import Point, Taps
from eightfold.frontends.keras.qat.wiring import Wiring
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.editing import clamp_bounds, name_of, operand, sole_consumer, values_by_name
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft
from eightfold.plan import Site
from eightfold.quanters import QuanterFactory
from eightfold.training.start import Start

_AS_UNDERSCORES = str.maketrans("/:.", "___")  # What some backend refuses in a name.


class Connector:
    """The quantizers of one draft. Their variables depend on its config, but not on any data.

    So weights that were trained from one start load into a model that was prepared without data.
    """

    def __init__(self, lowered: Lowered, taps: Taps, draft: Draft, wiring: Wiring) -> None:
        self.lowered, self.taps, self.wiring = lowered, taps, wiring
        self.graph, self.plan, self.target = draft.graph, draft.plan, draft.target
        self._has_passes = draft.config.effort != "fast"
        self._patches = list(patch_embeddings(draft)) if self._has_passes else []
        self._statuses = {layer.name: layer.status for layer in self.plan.layers}
        spared = {result.name for *_, result in self._patches}
        self._points = {
            site: self._points_of(site)
            for site in self.plan.sites
            if site.kind != "weight" and site.quanter and site.name not in spared
        }
        self._layers = [
            (weights, site, source, point)
            for weights, site, source in weighted_layers(self.graph, self.plan)
            if (point := taps.weights.get(site.layer)) and not self._is_users(point.call)
        ]
        self._groups: dict[str, Group] = {}
        self._by_site: dict[str, list[ActivationQuantizer]] = {}
        self._by_point: dict[tuple[Any, str], ActivationQuantizer] = {}
        self._by_layer: dict[str, WeightQuantizer] = {}

    @property
    def spares_sites(self) -> bool:
        return bool(self._patches)

    def without_gains(self) -> set[str]:
        """The sites that lack a quantizer of their own, or whose channels it cannot tell."""
        if not self._has_passes:
            return set()
        points = [p for each in self._points.values() for p in each]
        uses = Counter((p.call, p.name) for p in (*points, *(x[-1] for x in self._layers)))
        able = {result.name for *_, result in self._patches}
        able |= {site.name for _, site, _, p in self._layers if uses[p.call, p.name] == 1}
        able |= {
            site.name
            for site, own in self._points.items()
            if own and all(uses[p.call, p.name] == 1 and self._channels(site, p) for p in own)
        }
        able -= {source.name for _, source, _ in self._patches}
        able -= {site.name for node, site in self._sigmoids() if node.name not in self.taps.logits}
        return {site.name for site in self.plan.sites} - able

    def connect(self) -> None:
        for call in self.lowered.tracer.calls:
            if call.number:
                self.wiring.reserve(self.lowered.original(call), call.number)
        for site, points in self._points.items():
            self._by_site[site.name] = [self._activation(site, point) for point in points]
            for quantizer in self._by_site[site.name] if site.group else ():
                quantizer.group = self._groups.setdefault(site.group or "", Group([]))
                quantizer.group.members.append(quantizer)
        as_products = {conv.name for conv, *_ in self._patches}
        for weights, site, source, point in self._layers:
            is_integer = self._statuses[site.layer] == "integer" and site.layer not in as_products
            has_integer_bias = self.target.integer_bias and is_integer
            feeding = self._quantizer_of(source) if has_integer_bias else None
            self._by_layer[site.layer] = self._weight(weights, site, point, feeding)
            self._serve(point, weights, source)
        if self._has_passes:
            self._tie_tables()
            self._round_logits()

    def start_at(self, start: Start) -> None:
        for name, quantizers in self._by_site.items():
            own = start.activations[name]
            for quantizer in quantizers:
                quantizer.start_at(own.low, own.high)
                quantizer.set_start(gain=own.gain, ceiling=own.ceiling)
        readers = Counter(id(self._variable(point)) for *_, point in self._layers)
        for _, site, _, point in self._layers if self._has_passes else ():
            variable, quantizer = self._variable(point), self._by_layer[site.layer]
            may_change = readers[id(variable)] == 1 and point.call.operation.trainable
            quantizer.take_over(
                start.weights[site.layer],
                self._weights(point),
                variable if may_change else None,
            )

    def _is_users(self, call: Any) -> bool:
        """Whether a replacement layer does its own quantizing here."""
        found = (self.wiring.replacements.get(self.lowered.original(c)) for c in call.chain())
        return any(any(quantizers_in(replacement.layer)) for replacement in found if replacement)

    def _points_of(self, site: Site) -> list[Point]:
        if site.kind == "output":
            return [self.taps.outputs[site.tensor]] if site.tensor in self.taps.outputs else []
        points = dict.fromkeys(self.taps.edges[edge] for edge in site.edges)
        calls = {point.call for point in points if point.name.startswith("input")}
        # A tap on a block's input serves the layers inside the block too.
        outermost = [point for point in points if calls.isdisjoint(point.call.chain()[:-1])]
        return [point for point in outermost if not self._is_users(point.call)]

    @cached_property
    def _around_convolutions(self) -> set[str | None]:
        return {x.name for stream in streams_of(self.graph.graph, bool) for x in stream}

    @cached_property
    def _traced(self) -> tuple[dict[str | None, ir.Node], dict[str, ir.Value]]:
        """The nodes and tensors before folding, which are those that the taps know."""
        graph = self.lowered.graph.graph
        return {node.name: node for node in graph}, values_by_name(graph)

    def _channels(self, site: Site, point: Point) -> tuple[int, ...] | None:
        """Convolutions have their channels on the second axis, and products on the last."""
        nodes, values = self._traced
        edges = [edge for edge in site.edges if self.taps.edges[edge] == point]
        is_product = edges and all(nodes[name].op_type == "MatMul" for name, _ in edges)
        axis = 1 if site.tensor in self._around_convolutions and not is_product else -1
        value = operand(nodes[edges[0][0]], edges[0][1]) if edges else values[site.tensor]
        if point.clamp and (clamp := value.producer()):
            value = operand(clamp)
        return channel_shape(self.lowered, point.call.taps[point.name], value, axis)

    def _activation(self, site: Site, point: Point) -> ActivationQuantizer:
        assert site.quanter is not None
        if (point.call, point.name) not in self._by_point:
            clamp = point.clamp and (
                point.clamp[0],
                None if np.isinf(point.clamp[1]) else point.clamp[1],
            )
            quantizer = ActivationQuantizer(
                site.quanter,
                format=site.format,
                serves_output=site.kind == "output",
                clamp=clamp,
                channels=self._channels(site, point) if self._has_passes else None,
                name=self._name(point),
            )
            self._by_point[point.call, point.name] = quantizer
            self._connect(point, quantizer)
        return self._by_point[point.call, point.name]

    def _quantizer_of(self, site: Site | None) -> ActivationQuantizer | None:
        if site is None:
            return None
        group = self._groups.get(site.group or "")
        members = group.members if group else self._by_site.get(site.name)
        return members[0] if members else None

    def _weight(self, weights: Weights, site: Site, point: Point, source: Any) -> WeightQuantizer:
        assert site.quanter is not None
        layer, channels = self.lowered.original(point.call), weights.shape[weights.axis]
        clips = type(site.quanter).choose_range is not QuanterFactory.choose_range
        scales = channels if site.format.per_channel else 1
        # The bias is ours to change only in a built-in layer, where we know what is done with it.
        is_known = (
            point.name != "weight:depthwise_kernel"
            and isinstance(layer, tuple(default_layer_mapping()))
            and internals.has_built_in_call(layer)
            and layer not in self.wiring.replacements
        )
        owns_bias = is_known and weights.takes_bias and hasattr(layer, "use_bias")
        has_bias = is_known and np.prod(getattr(vars(layer).get("bias"), "shape", 0)) == channels
        sizes = {
            "input_gain": weights.input_channels * weights.groups,
            **dict.fromkeys(("output_gain", "widening"), channels),
            "bias_shift": channels if owns_bias or has_bias else 0,
            "is_tied": 1,
        }
        quantizer = WeightQuantizer(
            site.quanter,
            point.channel_axes,
            format=site.format,
            input_channels=weights.input_channels,
            scales=scales if clips and site.quanter.tracking != "paddle" else 0,
            start=sizes if self._has_passes else None,
            name=self._name(point),
        )
        quantizer.surroundings = Surroundings(normalization=self._normalization(site.layer))
        if owns_bias and source is not None:
            quantizer.surroundings.layer, quantizer.surroundings.source = layer, source
        if quantizer.adjustment is not None:
            quantizer.calibrate(self._weights(point), site.quanter)
        self._connect(point, quantizer)
        return quantizer

    def _tie_tables(self) -> None:
        """A table reads the codes of the head that shares its variable, so one copy serves both."""
        layers = [x for x in self._layers if may_share(x[1]) and x[-1].channel_axes == (0,)]
        heads = {
            id(self._variable(point)): self._by_layer[site.layer]
            for weights, site, _, point in layers
            if weights.node.op_type in ("Gemm", "MatMul")
        }
        for weights, site, _, point in layers:
            if weights.node.op_type == "Gather":
                table = self._by_layer[site.layer]
                table.surroundings.head = heads.get(id(self._variable(point)))
                table.set_start(is_tied=table.surroundings.head and 1)

    def _sigmoids(self) -> list[tuple[ir.Node, Site]]:
        """Each integer sigmoid, with the site of its input."""
        nodes = (x for x in self.graph.graph if x.op_type == "Sigmoid")
        return [
            (node, site)
            for node in nodes
            if self._statuses.get(name_of(node)) == "integer"
            and (site := self.plan.site_for((name_of(node), 0), operand(node).name))
        ]

    def _round_logits(self) -> None:
        for node, site in self._sigmoids():
            source, gate = self._quantizer_of(site), self.plan.output_site(node.outputs[0].name)
            if (point := self.taps.logits.get(name_of(node))) and source and gate:
                quantizer = LogitQuantizer(gate.format, name=self._name(point))
                quantizer.source = Group([source])
                self._connect(point, quantizer)

    def _serve(self, point: Point, weights: Weights, source: Site | None) -> None:
        """Tie the ranges on both sides of a layer to it, so that freezing it stills them."""
        layer, output = self.lowered.original(point.call), weights.node.outputs[0]
        clamp = sole_consumer(output)
        result = clamp.outputs[0] if clamp and clamp_bounds(clamp) else output
        for site in (source, self.plan.output_site(result.name)):
            if quantizer := self._quantizer_of(site):
                for member in quantizer.group.members:
                    member.served.members.append(layer)

    def _normalization(self, host: str) -> Any:
        """The BatchNormalization layer that is folded into this node."""
        for name, folded in self.graph.folds.items():
            if folded.host == host and folded.op_type == "BatchNormalization":
                layer = self.lowered.original(self.lowered.call_named[name])
                return layer if isinstance(layer, keras.layers.BatchNormalization) else None
        return None

    def _variable(self, point: Point) -> Any:
        return variable_at(self.lowered.original(point.call), point.weight)

    def _weights(self, point: Point) -> Any:
        return as_array(internals.weight_at(self.lowered.original(point.call), point.weight))

    def _connect(self, point: Point, quantizer: Any) -> None:
        self.wiring.connect(
            self.lowered.original(point.call), point.call.number, point.name, quantizer
        )

    def _name(self, point: Point) -> str:
        repeat = f"_{point.call.number}" if point.call.number else ""
        return f"{point.call.path or 'model'}{repeat}_{point.name}".translate(_AS_UNDERSCORES)
