"""The QAT model, which is the user's own class plus quantizers, and its switches."""

import copy
import functools
import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import keras

from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.errors import ModelError, check_version
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import is_intercepted, training_step, walk
from eightfold.frontends.keras.copying import CopiedWithModel, copy_model
from eightfold.frontends.keras.qat.quantizers.activations import ActivationQuantizer
from eightfold.frontends.keras.qat.quantizers.weights import WeightQuantizer
from eightfold.frontends.keras.qat.wiring import Wiring, describe_wiring, rebuild_wiring
from eightfold.frontends.keras.signature import Signature

FORMAT_VERSION = 1


@dataclass
class Preparation(CopiedWithModel):
    """What `prepare_qat` decided.

    Attributes:
        reasons: Why each layer that was left out of integers was, by node name.
        pinned: Those of them that a rule left out.
        opaque: Why each layer that could not be traced could not, by path.
    """

    wiring: Wiring
    config: Settings
    signature: Signature
    reasons: dict[str, str]
    pinned: list[str]
    opaque: dict[str, str]


class _Quantizers(keras.Layer):
    """Holds the added layers, so that Keras trains and saves their variables."""

    def __init__(self, members: list[Any]) -> None:
        super().__init__(name="quantizers")
        self.members, self.built = members, True


@keras.saving.register_keras_serializable("eightfold", "QatModel")
class QatModel:
    """Mixed in before the class of the user's model, whose `call` and `train_step` stay."""

    _preparation: Preparation
    _quantizers: _Quantizers

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Only `keras.models.clone_model` comes here, and its clones have no quantizers."""
        source = type(self).__bases__[1]
        object.__setattr__(self, "__class__", source)
        source.__init__(self, *args, **kwargs)  # type: ignore[misc]

    @property
    def layers(self) -> list[Any]:
        return [x for x in super().layers if not isinstance(x, _Quantizers)]  # type: ignore[misc]

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        with training_step():
            return super().train_step(*args, **kwargs)  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        preparation, wiring = self._preparation, self._preparation.wiring
        source = keras.saving.serialize_keras_object(
            internals.without_sublayer(self, "_quantizers", type(self).__bases__[1])
        )
        source.pop("compile_config", None)
        return {
            "version": FORMAT_VERSION,
            "source": source,
            **describe_wiring(self, wiring),
            "config": toml.dumps(preparation.config, portable=True),
            "signature": preparation.signature.to_config(),
            "reasons": preparation.reasons,
            "pinned": preparation.pinned,
            "opaque": preparation.opaque,
            "enabled": wiring.enabled,
            "frozen": [any(q.frozen for q in quantizers_in(self)), wiring.statistics_frozen],
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        check_version(config.get("version"), FORMAT_VERSION, "The QAT model", ModelError)
        model = internals.deserialize_and_build(config["source"], custom_objects)
        settings = toml.loads(config["config"], Settings)
        wiring = rebuild_wiring(model, config, settings)
        signature = Signature.from_config(config["signature"])
        notes = dict(config["reasons"]), list(config["pinned"]), dict(config["opaque"])
        adopt(model, Preparation(wiring, settings, signature, *notes))
        switch(model, config["enabled"], *config["frozen"])
        return model

    def get_compile_config(self) -> Any:
        """On PyTorch, Keras names an optimizer class that no other backend can import."""
        config = copy.deepcopy(super().get_compile_config())  # type: ignore[misc]
        if config and internals.is_torch_optimizer(config.get("optimizer")):
            config["optimizer"].update(module="keras.optimizers", registered_name=None)
        return config

    def get_build_config(self) -> None:
        """The source's own is stored with it."""

    def __reduce__(self) -> tuple[Any, Any]:
        return internals.unpickler(), super().__reduce__()[1]


def adopt(model: Any, preparation: Preparation) -> None:
    """Turn `model`, which is ours to change, into a QAT model."""
    wiring = preparation.wiring
    wiring.install(model)
    # Weights are saved by position, so the order must not depend on how the model was made.
    wiring.taps = {op: wiring.taps[op] for _, op in walk(model) if op in wiring.taps}
    members = [quantizer for *_, quantizer in wiring.connections()]
    members += [replacement.layer for replacement in wiring.replacements.values()]
    internals.attach_sublayer(model, "_quantizers", _Quantizers(members))
    vars(model)["_preparation"] = preparation
    object.__setattr__(model, "__class__", _qat_class(model.__class__))


def preparation_of(model: Any) -> Preparation:
    if not isinstance(model, QatModel):
        refuse_parts(model)
        raise ModelError(
            f"The model {getattr(model, 'name', model)!r} is not a QAT model. Make one with "
            "`prepare_qat`, or use `quantize` to quantize this one without training."
        )
    return model._preparation


def refuse_parts(model: Any) -> None:
    """Taking such a model for a float one would silently drop the trained ranges."""
    for _, layer in walk(model):
        if isinstance(layer, QatModel) or is_intercepted(layer):
            raise ModelError(
                f"The model {model.name!r} holds a QAT model, or is a part of one. Pass the model "
                "that `prepare_qat` returned; put any other layers in before you call it."
            )


def quantizers_in(model: Any) -> Iterator[Any]:
    """All of a model's quantizers: those on its taps, and those inside the user's own layers."""
    for root in (model, model._quantizers) if isinstance(model, QatModel) else (model,):
        for _, layer in walk(root):
            if isinstance(layer, ActivationQuantizer | WeightQuantizer):
                yield layer


def switch(model: Any, enabled: bool, ranges_frozen: bool, statistics_frozen: bool) -> None:
    wiring = preparation_of(model).wiring
    wiring.enabled, wiring.statistics_frozen = enabled, statistics_frozen
    for quantizer in quantizers_in(model):
        quantizer.enabled, quantizer.frozen = enabled, ranges_frozen


def without_quantizers(model: Any) -> Any:
    """A clone that shares the weights of a QAT model, with its quantizers switched off."""
    clone = copy_model(model, share_weights=True)
    switch(clone, False, False, False)
    return clone


@functools.cache
def _qat_class(source: type) -> type:
    namespace: dict[str, Any] = {"__module__": "eightfold.qat"}
    if issubclass(source, keras.Sequential):
        namespace |= dict.fromkeys(("add", "pop"), _refuse_change)
    cls = type(source)("QatModel", (QatModel, source), namespace)
    registered: type = keras.saving.register_keras_serializable("eightfold", "QatModel")(cls)
    return registered


def _refuse_change(*_: Any, **__: Any) -> None:
    raise ModelError("A QAT model's layers are fixed. Change the model before `prepare_qat`.")


def set_enabled(model: Any, enabled: bool) -> None:
    """Turn a QAT model's quantizers on or off. Off, it gives the float model's outputs."""
    statistics_frozen = preparation_of(model).wiring.statistics_frozen
    switch(model, enabled, any(q.frozen for q in quantizers_in(model)), statistics_frozen)
    _retrace(model)


def freeze(model: Any, *, ranges: bool = True, batch_normalization: bool = True) -> None:
    """Stop the ranges and BatchNormalization's statistics from moving. The weights still train."""
    switch(model, preparation_of(model).wiring.enabled, ranges, batch_normalization)
    _retrace(model)


def float_layers(model: Any) -> dict[str, str]:
    """The reason for each layer that a QAT model trains in float, or could not open."""
    preparation = preparation_of(model)
    return preparation.opaque | preparation.reasons


def is_calibrated(model: Any) -> bool:
    return all(getattr(quantizer, "is_calibrated", True) for quantizer in quantizers_in(model))


def calibrated_on_noise(model: Any) -> Any:
    """A copy of a QAT model, with its unset ranges set by one batch of random inputs."""
    clone, signature = copy_model(model), preparation_of(model).signature
    switch(clone, enabled=True, ranges_frozen=True, statistics_frozen=True)
    shapes = next(signature.sample_sizes())[0]
    clone(signature.packed(signature.random_feeds(shapes)), training=True)
    return clone


class Freeze(keras.callbacks.Callback):
    """Calls `freeze` when `fit` reaches `epoch`, counted from 0, so that the weights can settle."""

    def __init__(
        self, epoch: int, *, ranges: bool = True, batch_normalization: bool = True
    ) -> None:
        super().__init__()
        self._epoch, self._done = epoch, False
        self._options = {"ranges": ranges, "batch_normalization": batch_normalization}

    def on_train_begin(self, logs: Any = None) -> None:
        self._done = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch >= self._epoch and not self._done:
            freeze(self.model, **self._options)
            self._done = True


def _retrace(model: Any) -> None:
    """The switches are Python values, which compiled steps have baked in."""
    if keras.backend.backend() == "jax":
        importlib.import_module("jax").clear_caches()
    for step in ("train", "test", "predict"):
        if getattr(model, f"{step}_function", None) is not None:
            getattr(model, f"make_{step}_function")(force=True)
