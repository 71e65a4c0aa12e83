"""Traces a copy of the user's Keras model, and attaches quantizers to it for QAT."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras

from eightfold.algorithms.qparams import activation_ranges
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source
from eightfold.errors import ConfigError, EightfoldWarning, ModelError
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import OutputRecorder, counterparts, walk
from eightfold.frontends.keras.checking import check_against_keras, samples_of
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.qat.convert import Found, in_float, trace_quantized
from eightfold.frontends.keras.qat.layers import QuantizerLayers, TappedModel
from eightfold.frontends.keras.qat.model import Preparation, QatModel, adopt, refuse_parts
from eightfold.frontends.keras.qat.sharing import refuse_shared_variables
from eightfold.frontends.keras.qat.taps import Taps
from eightfold.frontends.keras.qat.wiring import Wiring, make_replacement
from eightfold.frontends.keras.reference import Reference, built
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.tensor import as_array
from eightfold.frontends.keras.tracer import export_advice
from eightfold.graph.editing import name_of
from eightfold.graph.inputs import inputs_of
from eightfold.graph.weights import Weights
from eightfold.migrations.targets import as_in_keras_version_1
from eightfold.passes import Draft
from eightfold.placement.place import NothingToQuantizeError
from eightfold.placement.regions import Reach
from eightfold.plan import Plan, Site
from eightfold.recipe import PLAIN
from eightfold.training.connector import Connector, InitialState
from eightfold.training.trainee import LayerTap, Trainee


class KerasTrainee(Trainee):
    def __init__(self, source_model: Any, source: Source | None, config: Settings) -> None:
        if isinstance(source_model, QatModel):
            raise ModelError("The model is already a QAT model. Train it as it is.")
        refuse_parts(source_model)
        if sources.is_twin(source_model):
            from eightfold.frontends.keras.keras2.qat import require_trainable

            require_trainable(config)
        signature = Signature.of(source_model, source)
        original = built(source_model, signature)
        self._model = model = copy_model(original)
        refuse_shared_variables(model, original, signature)
        users = _users_layers(model, source_model)
        self._preparation = Preparation(Wiring(), config, signature)
        self._preparation.samples = samples_of(source, signature)
        vars(model)["_preparation"] = self._preparation
        self._found = _trace(model, users, in_float(original, signature))
        if config.mappings:
            _replace_mapped_layers(model, self._found.lowered, self._preparation)
            self._found = _trace(model, users, None)  # A replacement may compute something else.
        lowered = self._found.lowered
        _warn_of_opaque_layers(lowered, self._preparation)
        self.graph, self.is_whole = lowered.graph, not lowered.tracer.opaque
        if self.is_whole:
            check_against_keras(lowered, self._found.reference, self._preparation.samples)
        dataset = _data_with_opaque_outputs(source, lowered) if source else None
        self.calibration = Calibration(dataset)
        self._use_taps(Taps(lowered))

    def _use_taps(self, taps: Taps) -> None:
        found = self._found
        self._tapped = TappedModel(found.lowered, taps, self._preparation.wiring.replacements)
        self.reach = Reach(
            trains=True,
            output=lambda value: value.name in taps.outputs,
            edge=lambda node, index: (node.name, index) in taps.edges,
            weight=lambda node: node.name in taps.weights or node.name in found.weights,
            attention=lambda node: node.name in taps.products,
        )

    def layer_tap(self, weights: Weights) -> LayerTap | None:
        return self._tapped.layer_tap(weights)

    def taps_normalization(self, node: str) -> bool:
        return self._tapped.normalization(node) is not None

    def taps_logits(self, sigmoid: str) -> bool:
        return sigmoid in self._tapped.taps.logits

    def unsmoothable(self, connector: Connector) -> set[str]:
        return self._tapped.unsmoothable(connector)

    def attach(self, connector: Connector, state: InitialState) -> Any:
        preparation = self._build_preparation(connector, state)
        if self.calibration.dataset is not None:
            self._calibrate_users_quantizers(connector.draft)
        is_newer = preparation.repairs or self._tapped.taps.goes_further or connector.is_rewritten
        if is_newer and not sources.is_twin(self._model):
            preparation.first_release = self._describe_v1_quantizers()
        adopt(self._model, preparation)
        if not sources.is_twin(self._model):
            return self._model
        from eightfold.frontends.keras.keras2.qat import as_keras2_model

        return as_keras2_model(self._model)

    def _build_preparation(self, connector: Connector, state: InitialState) -> Preparation:
        decided = {
            x: getattr(state.quantizers, x) for x in ("reasons", "pinned", "repairs", "rewrites")
        }
        wiring = QuantizerLayers(self._tapped, connector, state).wiring
        return replace(self._preparation, wiring=wiring, config=connector.draft.config, **decided)

    def _describe_v1_quantizers(self) -> dict[str, Any] | None:
        """Describe the quantizers as version 1 placed them, since its weights files do not."""
        self._use_taps(Taps(self._found.lowered, as_first_released=True))
        config = self._preparation.config.replace(effort=PLAIN.effort)
        try:
            connector = Connector.of(self, config, as_in_keras_version_1)
        except NothingToQuantizeError:
            return None
        return self._build_preparation(connector, connector.connect(None)).describe(self._model)

    def _calibrate_users_quantizers(self, draft: Draft) -> None:
        """Calibrate the quantizers in the user's own layers, via clones that share variables."""
        markers = self._found.activations
        sites = tuple(
            Site("output", m.tensor, m.quantizer.format, m.layer, quanter=m.quantizer.quanter)
            for m in markers
        )
        if sites:
            plan = Plan(draft.plan.target, sites, ())
            watch = Watchlist.for_plan(plan)
            statistics = collect(self.graph, self.calibration, watch).whole
            for site, marker in zip(sites, markers, strict=True):
                ranges = activation_ranges(replace(plan, sites=(site,)), statistics)
                marker.quantizer.start_at(*ranges[site.name])


def _users_layers(clone: Any, model: Any) -> dict[int, Any]:
    """Map the id of each layer that rules see in `clone` to that layer of the user's model."""
    users, source_of = counterparts(clone, model), sources.source_of
    return {id(source_of(x)): source_of(users[id(x)]) for _, x in walk(clone) if id(x) in users}


def _trace(model: Any, users: dict[int, Any], reference: Reference | None) -> Found:
    found = trace_quantized(model, model._preparation.signature, reference)
    # Rules point at the layers of the user's model, not at those of our copy.
    graph = found.lowered.graph

    def as_users(chain: Any) -> Any:
        return tuple(replace(s, layer=users.get(id(s.layer), s.layer)) for s in chain)

    graph.scopes = {name: as_users(chain) for name, chain in graph.scopes.items()}
    graph.layers = [as_users(chain) for chain in graph.layers]
    return found


def _replace_mapped_layers(model: Any, lowered: Lowered, preparation: Preparation) -> None:
    config, wiring = preparation.config, preparation.wiring
    resolver = Resolver(config, lowered.graph.scopes)
    for call, chain in zip(lowered.tracer.calls[1:], lowered.graph.layers, strict=False):
        layer, setting = lowered.original(call), resolver.resolve(chain).setting
        mapped = next(
            (config.mappings[c] for c in type(layer).__mro__ if c in config.mappings), None
        )
        if mapped and layer not in wiring.replacements and (setting.activation or setting.weight):
            wiring.replacements[layer] = make_replacement(mapped, layer, setting, config)
    for mapped in config.mappings:
        if not any(isinstance(layer, mapped) for _, layer in walk(model)):
            raise ConfigError(f"The mapping for {mapped.__name__} matches no layer of the model.")
    # Keras builds the replacement layers on their first call, so call the model once.
    signature = preparation.signature
    wiring.install(model)
    signature.call(model, signature.random_feeds(next(signature.sample_sizes())[0]))


def _warn_of_opaque_layers(lowered: Lowered, preparation: Preparation) -> None:
    for opaque in lowered.tracer.opaque:
        if opaque.call.path not in preparation.opaque:
            preparation.opaque[opaque.call.path] = opaque.reason
            advice = export_advice(opaque.call, opaque.reason)
            message = f"A layer trains in float, and `convert` will fail on it. {advice}"
            warnings.warn(message, EightfoldWarning, stacklevel=5)


def _data_with_opaque_outputs(source: Source, lowered: Lowered) -> Dataset:
    """The dataset, plus the outputs of untraced layers, which the graph takes as inputs."""
    tracer, inputs = lowered.tracer, inputs_of(lowered.graph.model)
    if not tracer.opaque:
        return Dataset(source, inputs)
    unscaled = {spec.name for spec in inputs if spec.needs_scaled_pixels}
    own = [replace(x, needs_scaled_pixels=x.name in unscaled) for x in lowered.signature.inputs]
    recorder = OutputRecorder(
        {(opaque.call.operation, opaque.call.number) for opaque in tracer.opaque}
    )

    def batches() -> Iterator[dict[str, Any]]:
        for batch in Dataset(source, own):
            with recorder.on(tracer.model), keras.StatelessScope():
                lowered.signature.call(tracer.model, batch.feeds)
            yield batch.feeds | {
                name_of(tensor.value): as_array(output)
                for opaque in tracer.opaque
                for tensor, output in zip(
                    opaque.outputs,
                    recorder.outputs[opaque.call.operation, opaque.call.number],
                    strict=True,
                )
            }

    return Dataset(batches, inputs)
