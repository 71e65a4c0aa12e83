"""Makes a quantizer layer for each of a connector's quantizers, and puts it on its taps."""

from collections import Counter
from typing import Any

import keras
import numpy as np

from eightfold.arithmetic import Format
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
from eightfold.frontends.keras.qat.quantizers.attention import AttentionQuantizer
from eightfold.frontends.keras.qat.quantizers.weights import (
    Surroundings,
    WeightQuantizer,
    default_layer_mapping,
)
from eightfold.frontends.keras.qat.taps import Point, Taps
from eightfold.frontends.keras.qat.wiring import Replacement, Wiring
from eightfold.frontends.keras.tensor import as_array
from eightfold.frontends.keras.tracer import Call
from eightfold.graph.editing import name_of, operand, values_by_name
from eightfold.graph.weights import Weights
from eightfold.plan import Site
from eightfold.quanters import AUTO
from eightfold.rewrites.base import dump_rewrites
from eightfold.training import quantizers as described
from eightfold.training.attention import integer_products
from eightfold.training.connector import Connector, InitialState, TappedLayer
from eightfold.training.trainee import LayerTap

_AS_UNDERSCORES = str.maketrans("/:.", "___")  # Some Keras backends refuse these in a name.


class TappedModel:
    """A traced model and its taps, with the user's `replacements` for some of its layers."""

    def __init__(self, lowered: Lowered, taps: Taps, replacements: dict[Any, Replacement]) -> None:
        self.lowered, self.taps, self.replacements = lowered, taps, replacements
        # The taps know the nodes and tensors from before folding.
        self._nodes = {node.name: node for node in lowered.graph.graph}
        self._values = values_by_name(lowered.graph.graph)

    def layer_tap(self, weights: Weights) -> LayerTap | None:
        point = self.taps.weights.get(name_of(weights.node))
        if point is None or self._has_user_quantizers(point.call):
            return None
        layer, channels = self.lowered.original(point.call), weights.shape[weights.axis]
        # Only a built-in layer's bias may be changed, since a custom layer may use it in any way.
        is_known = (
            point.name != "weight:depthwise_kernel"
            and isinstance(layer, tuple(default_layer_mapping()))
            and internals.has_built_in_call(layer)
            and layer not in self.replacements
        )
        owns_bias = is_known and weights.takes_bias and hasattr(layer, "use_bias")
        has_bias = is_known and np.prod(getattr(vars(layer).get("bias"), "shape", 0)) == channels
        variable, trains = id(variable_at(layer, point.weight)), point.call.operation.trainable
        is_first = point.channel_axes == (0,)
        return LayerTap(variable, trains, is_first, bool(owns_bias or has_bias), owns_bias)

    def normalization(self, node: str | None) -> Any:
        """The BatchNormalization layer that made this node, if one did."""
        if node is None or self._nodes[node].op_type != "BatchNormalization":
            return None
        layer = self.lowered.original(self.lowered.call_named[node])
        return layer if isinstance(layer, keras.layers.BatchNormalization) else None

    def points_of(self, site: Site) -> list[Point]:
        if site.kind == "output":
            return [self.taps.outputs[site.tensor]] if site.tensor in self.taps.outputs else []
        points = dict.fromkeys(self.taps.edges[edge] for edge in site.edges)
        calls = {point.call for point in points if point.name.startswith("input")}
        # A tap on a block's input serves the layers inside the block too.
        outermost = [point for point in points if calls.isdisjoint(point.call.chain()[:-1])]
        return [point for point in outermost if not self._has_user_quantizers(point.call)]

    def channels(self, site: Site, point: Point, axis: int) -> tuple[int, ...] | None:
        """The shape that broadcasts one value per channel of the site's `axis` at the tap."""
        edges = [edge for edge in site.edges if self.taps.edges[edge] == point]
        value = (
            operand(self._nodes[edges[0][0]], edges[0][1]) if edges else self._values[site.tensor]
        )
        if point.clamp and (clamp := value.producer()):
            value = operand(clamp)
        return channel_shape(self.lowered, point.call.taps[point.name], value, axis)

    def unsmoothable(self, connector: Connector) -> set[str]:
        """The sites that share or lack a quantizer layer, or whose channel axis is unknown."""
        points = {site: self.points_of(site) for site in connector.sites}
        points |= {x.site: [self.taps.weights[x.site.layer]] for x in connector.layers}
        uses = Counter((point.call, point.name) for own in points.values() for point in own)

        def can_smooth(site: Site, point: Point) -> bool:
            axis = connector.channel_axis(site)
            has_channels = site.kind == "weight" or self.channels(site, point, axis)
            return uses[point.call, point.name] == 1 and bool(has_channels)

        able = {
            site for site, own in points.items() if own and all(can_smooth(site, x) for x in own)
        }
        weights = (site for site in connector.draft.plan.sites if site.kind == "weight")
        return {site.name for site in (*connector.sites, *weights) if site not in able}

    def _has_user_quantizers(self, call: Call) -> bool:
        """Whether the call is inside a user's replacement layer that has its own quantizers."""
        found = (self.replacements.get(self.lowered.original(c)) for c in call.chain())
        return any(any(quantizers_in(replacement.layer)) for replacement in found if replacement)


class QuantizerLayers:
    """Creates the quantizer layers in `wiring`. Their variables depend on the config, not on data.

    So weights that were trained from one initial state load into a model prepared without data.
    """

    def __init__(self, model: TappedModel, connector: Connector, state: InitialState) -> None:
        self._model, self._lowered, self._state = model, model.lowered, state
        self._has_passes, self.wiring = (
            connector.has_passes,
            Wiring(replacements=model.replacements),
        )
        self._by_point: dict[tuple[Call, str], ActivationQuantizer] = {}
        self._by_range: dict[int | None, Group] = {}
        for call in self._lowered.tracer.calls:
            if call.number:
                self.wiring.reserve(self._lowered.original(call), call.number)
        for at, site in enumerate(connector.sites):
            for point in model.points_of(site):
                self._add_activation_quantizer(at, site, point)
        pairs = zip(connector.layers, state.quantizers.weights, strict=True)
        by_node = {each.node: self._add_weight_quantizer(layer, each) for layer, each in pairs}
        if self._has_passes:
            tied = {each.node for each in state.quantizers.weights if each.head}
            for table, head in connector.heads().items():
                by_node[table].surroundings.head = by_node[head]
                by_node[table].set_start(is_tied=table in tied or not state.bounds)
            for each in state.quantizers.activations:
                self._add_logit_quantizers(each)
        for node, product in integer_products(state.quantizers.rewrites):
            point = Point(model.taps.products[node], product.name)
            quantizer = AttentionQuantizer(dump_rewrites([product]), _quantizer_name_at(point))
            self._connect_quantizer(point, quantizer)

    def _add_activation_quantizer(self, at: int, site: Site, point: Point) -> None:
        description = self._state.quantizers.activations[at]
        if (point.call, point.name) not in self._by_point:
            channels = (
                self._model.channels(site, point, description.axis) if self._has_passes else None
            )
            self._by_point[point.call, point.name] = new = ActivationQuantizer(
                site.quanter or AUTO,
                format=site.format,
                serves_output=site.kind == "output",
                clamp=point.clamp and [None if x == np.inf else x for x in point.clamp],
                channels=channels,
                name=_quantizer_name_at(point),
            )
            self._connect_quantizer(point, new)
        quantizer = self._by_point[point.call, point.name]
        group = self._by_range.setdefault(description.range, Group([]))
        group.members.append(quantizer)
        if site.group:
            quantizer.group = group
        for node in self._state.quantizers.ranges[description.range].serves:
            quantizer.served.members.append(
                self._lowered.original(self._model.taps.weights[node].call)
            )
        if self._state.bounds:
            quantizer.start_at(*self._state.bounds[at])
            quantizer.set_start(**description.parts)

    def _add_weight_quantizer(
        self, tapped: TappedLayer, description: described.WeightQuantizer
    ) -> WeightQuantizer:
        point, weights = self._model.taps.weights[description.node], tapped.weights
        layer, channels = self._lowered.original(point.call), weights.shape[weights.axis]
        parts, learned = dict(description.parts), description.steps
        adjustment = (
            self._state.steps[slice(*learned)] if learned else parts.pop("adjustment", None)
        )
        sizes = {
            "input_gain": weights.input_channels * weights.groups,
            **dict.fromkeys(("output_gain", "widening"), channels),
            "bias_shift": channels if tapped.tap.shifts_bias else 0,
            "is_tied": 1,
        }
        scales = channels if description.format.per_channel else 1
        quantizer = WeightQuantizer(
            tapped.site.quanter or AUTO,
            point.channel_axes,
            format=description.format,
            input_channels=description.input_channels,
            scales=0 if adjustment is None else scales,
            start=sizes if self._has_passes else None,
            name=_quantizer_name_at(point),
        )
        norm = self._model.normalization(description.normalization)
        quantizer.surroundings = Surroundings(normalization=norm)
        if feeding := self._by_range.get(description.source):
            quantizer.surroundings.layer, quantizer.surroundings.source = layer, feeding.members[0]
        if quantizer.adjustment is not None:
            quantizer.adjustment.assign(adjustment)
        quantizer.set_start(**parts)
        if description.node in self._state.rows:
            # The variable is only a part of the weights if the layer has a LoRA adapter.
            old, variable = (
                as_array(internals.weight_at(layer, point.weight)),
                variable_at(layer, point.weight),
            )
            new = quantizer.from_columns(self._state.rows[description.node].T, old, np)
            variable.assign(as_array(variable) + np.nan_to_num(new - old))
        self._connect_quantizer(point, quantizer)
        return quantizer

    def _add_logit_quantizers(self, description: described.ActivationQuantizer) -> None:
        for sigmoid, bits in description.logits:
            if source := self._by_range.get(description.range):
                point, format = self._model.taps.logits[sigmoid], source.members[0].format
                quantizer = LogitQuantizer(
                    Format(bits, format.signed, format.symmetric), name=_quantizer_name_at(point)
                )
                quantizer.source = Group(source.members[:1])
                self._connect_quantizer(point, quantizer)

    def _connect_quantizer(self, point: Point, quantizer: keras.Layer) -> None:
        layer = self._lowered.original(point.call)
        self.wiring.connect(layer, point.call.number, point.name, quantizer)


def _quantizer_name_at(point: Point) -> str:
    repeat = f"_{point.call.number}" if point.call.number else ""
    return f"{point.call.path or 'model'}{repeat}_{point.name}".translate(_AS_UNDERSCORES)
