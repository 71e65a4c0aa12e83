"""A copy of the user's module on its way to becoming a QAT model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from eightfold.backends import backend_named
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.config.rules import Scope
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source, to_numpy
from eightfold.errors import ConfigError, ModelError
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import run, unfollow
from eightfold.frontends.eager.connector import Connector
from eightfold.frontends.eager.copying import kept_apart
from eightfold.frontends.eager.export import chain_of, module_scopes, trace
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.quantizers import QUANTIZERS, RANGES, STEPS
from eightfold.frontends.eager.simulation import SIMULATOR, Simulator
from eightfold.frontends.eager.taps import Taps, rehearse
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.graph.inputs import inputs_of
from eightfold.passes import Draft
from eightfold.placement.place import place
from eightfold.training.start import Start, Trainee

if TYPE_CHECKING:
    from eightfold.frontends.eager.frontend import EagerFrontend


def with_mapped_layers(
    framework: Framework, model: Any, source: Any, config: Settings
) -> dict[str, Scope]:
    """Swap the user's own layers into a copy of `source`. Returns the scopes that rules see."""
    scopes, resolver = module_scopes(framework, source), Resolver(config, {})
    modules, replacements = dict(framework.modules(model)), {}
    for kind, mapped in config.mappings.items():
        if not any(isinstance(module, kind) for path, module in modules.items() if path):
            raise ConfigError(f"The mapping for {kind.__name__} matches no layer of the model.")
        if not issubclass(mapped, framework.module_type):
            raise ConfigError(f"{mapped.__name__} must derive from {framework.name}'s own layers.")
    for path in filter(None, scopes):
        module, setting = modules[path], resolver.resolve(chain_of(path, scopes)).setting
        found = next(filter(None, map(config.mappings.get, type(module).__mro__)), None)
        if found and (setting.activation or setting.weight):
            replacements[id(module)] = found(module, setting)
            (replacements[id(module)].train if module.training else replacements[id(module)].eval)()
    for path, module in modules.items():
        if id(module) in replacements:
            holder, _, name = path.rpartition(".")
            setattr(modules[holder], name, replacements[id(module)])
    # Rules point at the source's modules, not at those of the copy.
    users = {id(modules[path]): scope.layer for path, scope in scopes.items()}
    return {
        path: scopes.get(path) or replace(scope, layer=users.get(id(scope.layer), scope.layer))
        for path, scope in module_scopes(framework, model).items()
    }


class ModuleTrainee(Trainee):
    """`model` itself gets the quantizers."""

    is_whole = True

    def __init__(
        self, frontend: EagerFrontend, model: Any, scopes: Mapping[str, Scope], data: Source | None
    ) -> None:
        self._framework, self._model = frontend.framework, model
        signature = frontend.signature(model, data)
        if (source := scopes[""].layer) is not model:
            with kept_apart(self._framework, source), Loan(self._framework, model).evaluating():
                unfollow(self._framework, model)
                run(self._framework, model, signature, signature.samples[0])
                model.train()
                with suppress(ModelError):  # It may need labels to train.
                    run(self._framework, model, signature, signature.samples[0])
        traced = trace(self._framework, model, signature, scopes, opens_gates=True)
        self._signature = replace(signature, limits=traced.limits)
        self._taps = Taps(traced, rehearse(self._framework, model, signature))
        self.graph = traced.graph
        self.calibration = Calibration(Dataset(data, inputs_of(self.graph.model)))

    def untrained_normalizations(self) -> int:
        """How many batch normalizations have no statistics, and so scale otherwise in training."""
        tensors = self._framework.tensors(self._model)
        variances = {each.paths[1] or "" for each in self._taps.normalizations.values()}
        return sum(bool((to_numpy(tensors[path]) == 1).all()) for path in variances)

    def place(self, config: Settings) -> Draft:
        graph, target, taps = self.graph.copy(), backend_named(config.target).target, self._taps
        resolver = Resolver(config, graph.scopes)
        fold(graph, lambda *x: rules_allow_merge(resolver, *x) and not taps.is_lost_by_folding(*x))
        plan = place(graph, resolver, target, taps.reach())
        return Draft(self.graph, graph, plan, config, target)

    def without_gains(self, draft: Draft) -> set[str]:
        return Connector(self._framework, self._model, self._taps, draft).without_gains()

    def attach(self, draft: Draft, start: Start | None) -> Any:
        assert start is not None
        framework, model = self._framework, self._model
        quantizers, ranges, steps = Connector(framework, model, self._taps, draft).connect(start)
        vars(model)[SIMULATOR] = own = Simulator(framework, model, self._signature, self._taps)
        own.load({QUANTIZERS: quantizers.to_bytes(), RANGES: ranges, STEPS: steps})
        framework.before_loading(model, _load)
        # A moving average of the model's state would truncate these bytes.
        framework.guard(model, QUANTIZERS, _as_bytes)
        return model


def _as_bytes(model: Any) -> Any:
    return vars(model)[SIMULATOR].as_bytes


def _load(model: Any, state: Mapping[str, Any]) -> None:
    if QUANTIZERS in state and RANGES in state:
        vars(model)[SIMULATOR].load(state)
