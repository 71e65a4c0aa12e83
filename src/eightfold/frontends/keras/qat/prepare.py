"""Traces a copy of the user's model, and places and connects the sites that training reaches."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras

from eightfold.algorithms.qparams import activation_ranges
from eightfold.backends import backend_named
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source
from eightfold.errors import ConfigError, EightfoldWarning, ModelError
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import OutputRecorder, counterparts, walk
from eightfold.frontends.keras.checking import check_against_keras, samples_of
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.qat.connector import Connector
from eightfold.frontends.keras.qat.convert import Found, in_float, trace_quantized
from eightfold.frontends.keras.qat.model import Preparation, QatModel, adopt, refuse_parts
from eightfold.frontends.keras.qat.reach import Taps
from eightfold.frontends.keras.qat.sharing import refuse_shared_variables
from eightfold.frontends.keras.qat.wiring import Wiring, make_replacement
from eightfold.frontends.keras.reference import Reference, built
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.tensor import as_array
from eightfold.frontends.keras.tracer import export_advice
from eightfold.graph.editing import name_of
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.graph.inputs import inputs_of
from eightfold.passes import Draft
from eightfold.placement.place import NothingToQuantizeError, place
from eightfold.plan import Plan, Site
from eightfold.training.start import Start, Trainee


class KerasTrainee(Trainee):
    def __init__(self, source_model: Any, source: Source | None, config: Settings) -> None:
        if isinstance(source_model, QatModel):
            raise ModelError("The model is already a QAT model. Train it as it is.")
        refuse_parts(source_model)
        signature = Signature.of(source_model, source)
        original = built(source_model, signature)
        self._model = model = copy_model(original)
        refuse_shared_variables(model, original, signature)
        users = counterparts(model, source_model)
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
        dataset = _with_opaque_outputs(source, lowered) if source else None
        self.calibration, self._taps = Calibration(dataset), Taps(lowered)

    def place(self, config: Settings) -> Draft:
        return self._place(config, self._taps)

    def without_gains(self, draft: Draft) -> set[str]:
        return self._connector(draft, self._taps).without_gains()

    def attach(self, draft: Draft, start: Start | None) -> Any:
        connector = self._connector(draft, self._taps)
        preparation = self._connected(connector, draft)
        if start is not None:
            connector.start_at(start)
            self._calibrate_users_quantizers(draft)
            preparation.repairs = list(start.repairs)
        if preparation.repairs or self._taps.goes_further or connector.spares_sites:
            preparation.first_release = self._as_first_released()
        adopt(self._model, preparation)
        return self._model

    def _place(self, config: Settings, taps: Taps) -> Draft:
        graph, target = self.graph.copy(), backend_named(config.target).target
        resolver = Resolver(config, graph.scopes)
        fold(
            graph,
            lambda *pair: rules_allow_merge(resolver, *pair) and not taps.is_lost_by_folding(*pair),
        )
        reach = replace(
            taps.reach(), weight=lambda n: n.name in taps.weights or n.name in self._found.weights
        )
        return Draft(self.graph, graph, place(graph, resolver, target, reach), config, target)

    def _connector(self, draft: Draft, taps: Taps) -> Connector:
        wiring = Wiring(replacements=self._preparation.wiring.replacements)
        return Connector(self._found.lowered, taps, draft, wiring)

    def _connected(self, connector: Connector, draft: Draft) -> Preparation:
        connector.connect()
        return replace(
            self._preparation,
            wiring=connector.wiring,
            config=draft.config,
            reasons=draft.plan.float_layers,
            pinned=[layer.name for layer in draft.plan.layers if layer.pinned],
        )

    def _as_first_released(self) -> dict[str, Any] | None:
        """Weights files of version 1 do not say where their quantizers were, so this does."""
        taps = Taps(self._found.lowered, as_first_released=True)
        try:
            draft = self._place(self._preparation.config.replace(effort="fast"), taps)
        except NothingToQuantizeError:
            return None
        return self._connected(self._connector(draft, taps), draft).describe(self._model)

    def _calibrate_users_quantizers(self, draft: Draft) -> None:
        """Each is a clone of the user's, and shares its variables."""
        markers = self._found.activations
        sites = tuple(
            Site("output", m.tensor, m.quantizer.format, m.layer, quanter=m.quantizer.quanter)
            for m in markers
        )
        if sites:
            plan = Plan(draft.plan.target, sites, ())
            watch = Watchlist.for_plan(plan, False)
            statistics = collect(self.graph, self.calibration, watch).whole
            for site, marker in zip(sites, markers, strict=True):
                ranges = activation_ranges(replace(plan, sites=(site,)), statistics)
                marker.quantizer.start_at(*ranges[site.name])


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
    # One real call builds the replacements.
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


def _with_opaque_outputs(source: Source, lowered: Lowered) -> Dataset:
    """The graph lacks the layers that could not be traced, so Keras supplies what they return."""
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
