"""Prepares a copy of the user's PyTorch or Paddle module for QAT."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.config.rules import Scope
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source, to_numpy
from eightfold.errors import ConfigError, ModelError
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import run, unfollow
from eightfold.frontends.eager.copying import kept_apart
from eightfold.frontends.eager.export import chain_of, module_scopes, trace
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.quantizers import QUANTIZERS, RANGES, STEPS, to_bytes
from eightfold.frontends.eager.simulation import SIMULATOR, Simulator
from eightfold.frontends.eager.taps import Taps, rehearse
from eightfold.frontends.eager.weights import from_rows
from eightfold.graph.editing import name_of
from eightfold.graph.inputs import inputs_of
from eightfold.graph.weights import Weights
from eightfold.plan import Site
from eightfold.training.arithmetic import calibrated_state
from eightfold.training.connector import Connector, InitialState
from eightfold.training.trained import GraphLayers
from eightfold.training.trainee import LayerTap, Trainee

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
    """The `Trainee` of a PyTorch or Paddle module. It adds the quantizers to `model` in place."""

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
                with suppress(ModelError):  # A forward pass in training mode may need labels.
                    run(self._framework, model, signature, signature.samples[0])
        traced = trace(self._framework, model, signature, scopes, opens_gates=True)
        self._signature = replace(signature, limits=traced.limits)
        self._taps = Taps(traced, rehearse(self._framework, model, signature))
        self.graph, self.reach, self._layers = (
            traced.graph,
            self._taps.reach(),
            GraphLayers(traced.graph),
        )
        self._tensors = self._framework.tensors(model)
        self.calibration = Calibration(Dataset(data, inputs_of(self.graph.model)))

    def untrained_normalizations(self) -> int:
        """How many batch normalizations have no statistics, and so scale otherwise in training."""
        variances = {each.paths[1] or "" for each in self._taps.normalizations.values()}
        return sum(bool((to_numpy(self._tensors[path]) == 1).all()) for path in variances)

    def layer_tap(self, weights: Weights) -> LayerTap:
        name = name_of(weights.node)
        tap = self._taps.weights[name]
        is_assignable = tap.path is not None and self._framework.is_trained(self._tensors[tap.path])
        if is_assignable:
            # The traced weights differ from the variable if `eval()` merges an adapter into them.
            stored = to_numpy(self._tensors[tap.path or ""])
            traced = from_rows(self._layers.weights(name).rows(), stored, tap.axis)
            is_assignable = np.array_equal(traced, stored)
        return LayerTap(tap.path, is_assignable, tap.axis == 0, tap.has_bias, tap.has_bias)

    def taps_normalization(self, node: str) -> bool:
        return node in self._taps.normalizations

    def taps_logits(self, sigmoid: str) -> bool:
        return (sigmoid, 0) in self._taps.edges

    def unsmoothable(self, connector: Connector) -> list[str]:
        """The sites whose tensors have no tap, or have another layout in the framework."""

        def is_direct(site: Site) -> bool:
            taps = [*map(self._taps.edges.get, site.edges)] or [self._taps.outputs.get(site.tensor)]
            return all(tap and tap.is_direct for tap in taps)

        return [site.name for site in connector.sites if not is_direct(site)]

    def attach(self, connector: Connector, state: InitialState) -> Any:
        with self._framework.merged(self._model):
            self._attach(state)
        vars(self._model)[SIMULATOR].catch_up()
        return self._model

    def _attach(self, state: InitialState) -> None:
        framework, model, quantizers = self._framework, self._model, state.quantizers
        for node, rows in state.rows.items():
            tap = self._taps.weights[node]
            target = self._tensors[tap.path or ""]
            old = to_numpy(target)
            new = from_rows(rows, old, tap.axis)
            chosen = np.where(np.isnan(new), old, new).astype(np.float32)
            framework.assign(target, framework.tensor(chosen, target))
        pairs = zip(quantizers.ranges, state.bounds_by_range(), strict=True)
        states = [
            calibrated_state(low, high, own.tracking, own.moving_rate, share)
            for own, (low, high, share) in pairs
        ]
        ranges = np.array(states, np.float32).reshape(-1, 3).T.copy()
        vars(model)[SIMULATOR] = own = Simulator(framework, model, self._signature, self._taps)
        own.load({QUANTIZERS: to_bytes(quantizers), RANGES: ranges, STEPS: state.steps})
        framework.before_loading(model, _load)
        # A moving average of the model's state would corrupt the quantizers' JSON bytes.
        framework.guard(model, QUANTIZERS, _as_bytes)


def _as_bytes(model: Any) -> Any:
    return vars(model)[SIMULATOR].as_bytes


def _load(model: Any, state: Mapping[str, Any]) -> None:
    if QUANTIZERS in state and RANGES in state:
        vars(model)[SIMULATOR].load(state)
