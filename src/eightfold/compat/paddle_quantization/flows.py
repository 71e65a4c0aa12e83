"""`QAT` and `PTQ`, which take their data from the model's forward passes, as Paddle's do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import eightfold.quant_config as ours
from eightfold.data import Source, is_structure, to_numpy
from eightfold.errors import ConfigError, DataError, ModelError
from eightfold.frontends import frontend_for
from eightfold.frontends.eager.calls import follow, forward_of
from eightfold.frontends.eager.frontend import WAITING, EagerFrontend, simulator_of
from eightfold.frontends.eager.signature import Fixed, Parameters
from eightfold.frontends.eager.trainee import ModuleTrainee, with_mapped_layers
from eightfold.frontends.paddle import import_paddle
from eightfold.search.training import start_training


class QuantConfig(ours.QuantConfig):
    """Eightfold's `QuantConfig`, with Paddle's default QAT layer mapping."""

    @property
    def default_qat_layer_mapping(self) -> dict[type, type]:
        """Map each quantizable Paddle layer class to itself, since QAT needs no wrapper class."""
        names = ["Linear", "Embedding"]
        names += [f"Conv{rank}D{suffix}" for rank in (1, 2, 3) for suffix in ("", "Transpose")]
        return {kind: kind for kind in (getattr(import_paddle().nn, name) for name in names)}

    def add_qat_layer_mapping(self, source: type, target: type) -> None:
        """Record a mapping. `target` may be any class, since Paddle's docs use a non-layer."""
        super().add_qat_layer_mapping(source, source if isinstance(target, type) else target)
        self.mappings[source] = target


class _Flow:
    observes: bool

    def __init__(self, config: ours.QuantConfig) -> None:
        self._config = ours.resolve_config(config)

    def quantize(self, model: Any, inplace: bool = False) -> Any:
        """Prepare the model, or a copy, so that its next forward passes train or calibrate it."""
        frontend = _frontend_of(model)
        if frontend.is_qat(model) or WAITING in vars(model):
            raise ModelError("The model has been through `quantize` already.")
        self._config.details(model)  # A rule that matches nothing is an error now, not later.
        ready = model if inplace else frontend.copy(model)
        scopes = with_mapped_layers(frontend.framework, ready, model, self._config)
        _Waiting(frontend, ready, scopes, self._config, self.observes)
        return ready

    def convert(self, model: Any, inplace: bool = False, remain_weight: bool = False) -> Any:
        """The model, or a copy, in evaluation mode with its ranges frozen.

        The result computes what the exported file will. `remain_weight` has no effect.
        """
        frontend = _frontend_of(model)
        ready = model if inplace else frontend.copy(model)
        waiting = vars(ready).get(WAITING)
        if waiting and waiting.batches:
            waiting.prepare()
        if WAITING not in vars(ready):
            frontend.freeze(ready, ranges=True, batch_normalization=True)
        ready.eval()
        return ready

    def __str__(self) -> str:
        return self._config.details()

    __repr__ = __str__


class QAT(_Flow):
    """Quantization-aware training. Quantizers are inserted at the first forward pass."""

    observes = False


class PTQ(_Flow):
    """Post-training quantization, on all the batches that the model has run before `convert`."""

    observes = True


def _frontend_of(model: Any) -> EagerFrontend:
    frontend = None if isinstance(model, str | type) else frontend_for(model)
    if not isinstance(frontend, EagerFrontend):
        raise ModelError(f"Expected a paddle.nn.Layer, not a {type(model).__name__}.")
    return frontend


class _Waiting:
    """Hooks a model until it has quantizers. If it `observes`, it only records the batches."""

    def __init__(
        self, frontend: EagerFrontend, model: Any, scopes: Any, config: Any, observes: bool
    ) -> None:
        quanters = [config.activation, config.weight]
        quanters += [
            x for rule in config.rules for x in (rule.setting.activation, rule.setting.weight)
        ]
        if not observes and any(x and x.tracking == "learned" for x in quanters):
            raise ConfigError(
                "Learned steps must exist before the optimizer does. Use eightfold.prepare_qat, "
                "which takes the data first."
            )
        self._frontend, self._model, self._scopes = frontend, model, scopes
        self._config, self._observes, self.batches = config, observes, list[Any]()
        self._is_untrained = False
        vars(model)[WAITING] = self
        follow(frontend.framework, model, self)
        frontend.framework.before_loading(model, _keep_for_later)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Waiting:
        """Copy the hook, but share its config and scopes, which refer to the user's own layers."""
        memo[id(self)] = other = object.__new__(_Waiting)
        vars(other).update(vars(self), _model=memo[id(self._model)], batches=[*self.batches])
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the recorded batches, so a loaded model must see data again."""
        return vars(self) | {"batches": []}

    def call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if not path:
            self._frontend.framework.refuse_export()
            self.batches.append(self._batch_from_call_args(args, kwargs))
        if path or self._observes:
            return forward(*args, **kwargs)
        model, framework = self.prepare(), self._frontend.framework
        if self._is_untrained and model.training:
            # Calibration ran in evaluation mode. Its ranges would clip this pass so hard that the
            # normalizations made the gradients explode.
            with framework.keeping_random_state(), framework.no_grad():
                model.forward(*args, **kwargs)
            simulator_of(model).forget_batches()
        return model.forward(*args, **kwargs)

    def _batch_from_call_args(self, args: Any, kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return {name: to_numpy(x).copy() for name, x in args[0].items()}
        if len(args) == 1 and is_structure(args[0]):
            return ([to_numpy(x).copy() for x in args[0]],)
        names = Parameters(forward_of(self._model)).names
        is_tensor = self._frontend.framework.is_tensor
        names += [f"input_{at}" for at in range(len(names), len(args))]
        given = dict(zip(names, args, strict=False)) | kwargs
        settings = {k: Fixed(x) for k, x in given.items() if isinstance(x, int | float | str)}
        return {name: to_numpy(x).copy() for name, x in given.items() if is_tensor(x)} | settings

    def prepared(self) -> Any:
        """A copy of the model with its quantizers inserted."""
        return vars(self._frontend.copy(self._model))[WAITING].prepare()

    def prepare(self) -> Any:
        if not self.batches:
            raise DataError("The model has not run yet. Train it, or run it on some real batches.")
        model = self._model
        data = Source.of(self._frontend.adapted(model, self.batches))
        config = self._config if self._observes else self._config.replace(effort="fast")
        loaded, self.batches = vars(model).get(_LOADED), []
        with import_paddle().amp.auto_cast(False):
            trainee = ModuleTrainee(self._frontend, model, self._scopes, data)
            self._is_untrained = not loaded and trainee.untrained_normalizations() > 0
            start_training(trainee, config)
        del vars(model)[WAITING]
        if loaded:
            simulator_of(model).load(vars(model).pop(_LOADED))
        elif not self._observes:
            simulator_of(model).forget_batches()
        return model


_LOADED = "_eightfold_loaded"


# Pickled models refer to this function by its name.
def _keep_for_later(model: Any, state: Mapping[str, Any]) -> None:
    """Stash a checkpoint's quantizer state until the first forward pass creates the quantizers."""
    names = [name for name in state if name.startswith("eightfold_")]
    vars(model)[_LOADED] = {name: to_numpy(state[name]) for name in names}
    for name, array in vars(model)[_LOADED].items():
        _frontend_of(model).framework.keep(model, name, array, trains=False)
