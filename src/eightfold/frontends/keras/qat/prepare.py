"""`prepare_qat`: places the sites that training can reach, and puts a quantizer on each."""

import warnings
from dataclasses import replace
from typing import Any

from eightfold.backends import backend_named
from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source
from eightfold.errors import ConfigError, EightfoldWarning, ModelError
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.export import build, check_against_keras, has_own_code
from eightfold.frontends.keras.qat.connector import Connector
from eightfold.frontends.keras.qat.convert import Found, trace_quantized
from eightfold.frontends.keras.qat.model import Preparation, QatModel, adopt, refuse_parts
from eightfold.frontends.keras.qat.reach import Taps
from eightfold.frontends.keras.qat.wiring import Wiring, make_replacement
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.tracer import export_advice
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.placement.place import place


def prepare(source_model: Any, source: Source | None, config: Settings) -> Any:
    if isinstance(source_model, QatModel):
        raise ModelError("The model is already a QAT model. Train it as it is.")
    refuse_parts(source_model)
    target, signature = backend_named(config.target).target, Signature.of(source_model, source)
    model = copy_model(source_model)
    users = {
        id(ours): theirs
        for (_, ours), (_, theirs) in zip(walk(model), walk(source_model), strict=True)
    }
    build(model, signature, next(signature.sample_sizes())[0])
    preparation = Preparation(Wiring(), config, signature, {}, [], {})
    vars(model)["_preparation"] = preparation
    found = _trace(model, users)
    if config.mappings:
        _replace_mapped_layers(model, found.lowered, preparation)
        found = _trace(model, users)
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

    connector = Connector(found, taps, plan, target, preparation.wiring)
    connector.connect()
    if source is not None:
        connector.calibrate(Dataset(source, signature.inputs))
    adopt(model, preparation)
    return model


def _trace(model: Any, users: dict[int, Any]) -> Found:
    found = trace_quantized(model, model._preparation.signature)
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
    model(signature.packed(signature.random_feeds(next(signature.sample_sizes())[0])))


def _warn_of_opaque_layers(lowered: Lowered, preparation: Preparation) -> None:
    for opaque in lowered.tracer.opaque:
        if opaque.call.path not in preparation.opaque:
            preparation.opaque[opaque.call.path] = opaque.reason
            advice = export_advice(opaque.call, opaque.reason)
            message = f"A layer trains in float, and `convert` will fail on it. {advice}"
            warnings.warn(message, EightfoldWarning, stacklevel=5)
