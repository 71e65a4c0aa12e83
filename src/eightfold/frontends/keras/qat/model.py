"""The QAT model, which is the user's own class plus quantizers, and how it is stored."""

import copy
import functools
import importlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.errors import ModelError, check_version
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import interceptor_of, training_step, walk
from eightfold.frontends.keras.copying import CopiedWithModel, copy_model
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.qat.quantizers.activations import Group
from eightfold.frontends.keras.qat.quantizers.base import QuantizerLayer, skipping_mismatches
from eightfold.frontends.keras.qat.wiring import Wiring, describe_wiring, rebuild_wiring
from eightfold.frontends.keras.signature import Signature
from eightfold.recipe import recipe_of
from eightfold.rewrites.activations import Canonicalize
from eightfold.rewrites.base import dump_rewrites, load_rewrites

FORMAT_VERSION = 3
_NO_H5 = (
    "An .h5 file is in Keras 2's format, which cannot hold a QAT model of Keras 3. Save it with "
    'save("name.keras"), or its weights with save_weights("name.weights.h5").'
)
_DESCRIPTION = "preparation"  # The key of the quantizers' description in a weights file.


@dataclass
class Preparation(CopiedWithModel):
    """What `prepare_qat` decided.

    Attributes:
        reasons: For each layer that was left in float, the reason, by node name.
        pinned: The layers that a rule keeps in float.
        opaque: For each layer that could not be traced, the reason, by path.
        repairs: A sentence for each change that repair made. `config` holds them.
        rewrites: The record of the rewrites that `convert` replays. Older models lack one.
        first_release: The description that version 1 would have had, if it had other quantizers.
        samples: A little of the data, for the export check. It is not saved.
    """

    wiring: Wiring
    config: Settings
    signature: Signature
    reasons: dict[str, str] = field(default_factory=dict)
    pinned: list[str] = field(default_factory=list)
    opaque: dict[str, str] = field(default_factory=dict)
    repairs: list[str] = field(default_factory=list)
    rewrites: str | None = None
    first_release: dict[str, Any] | None = None
    samples: list[Any] = field(default_factory=list)

    def describe(self, model: Any) -> dict[str, Any]:
        """The quantizers, config and notes as plain data, for saving with the model."""
        self.wiring.put_in_order(model)
        return {
            "version": FORMAT_VERSION,
            **describe_wiring(model, self.wiring),
            "config": toml.dumps(self.config, portable=True),
            **{name: getattr(self, name) for name in _NOTES},
        }

    @classmethod
    def rebuilt(
        cls, model: Any, stored: Mapping[str, Any], before: "Preparation | None" = None
    ) -> "Preparation":
        """Rebuild a `Preparation` from its `stored` description, to replace any from `before`."""
        settings = toml.loads(stored["config"], Settings)
        notes = {name: copy.copy(stored[name]) for name in _NOTES if name in stored}
        wiring = rebuild_wiring(
            model, stored, settings, before.wiring.replacements if before else None
        )
        if before is not None:
            notes["rewrites"] = _rewrites_renamed_for(model, stored)
            return replace(before, wiring=wiring, config=settings, **notes)
        return cls(wiring, settings, Signature.from_config(stored["signature"], model), **notes)


_NOTES = ("reasons", "pinned", "opaque", "repairs", "rewrites")


def _rewrites_renamed_for(model: Any, stored: Mapping[str, Any]) -> str | None:
    """The stored rewrites, with their layer names mapped to those Keras gave this model."""
    if stored.get("rewrites") is None:
        return None
    layers = {tuple(address): layer.name for address, layer in walk(model)}
    names = {name: layers.get(tuple(at), name) for at, _, name, _ in stored["operations"]}

    def renamed(field: Any) -> Any:
        if isinstance(field, str):
            return re.sub("[^/:]+", lambda part: names.get(part[0], part[0]), field)
        return [*map(renamed, field)] if isinstance(field, list) else field

    rewrites = load_rewrites(stored["rewrites"])
    return dump_rewrites(
        replace(x, **{k: renamed(v) for k, v in vars(x).items()}) for x in rewrites
    )


class _Quantizers(keras.Layer):
    """Holds the added layers, so that Keras trains and saves their variables.

    Repair lets the data decide which quantizers a model has. So a weights file describes its own,
    and loading it gives the model those.
    """

    def __init__(self, model: Any, wiring: Wiring) -> None:
        super().__init__(name="quantizers")
        members = [quantizer for *_, quantizer in wiring.connections()]
        self.members = members + [each.layer for each in wiring.replacements.values()]
        self._owner, self.built = Group([model]), True

    def save_own_variables(self, store: Any) -> None:
        (model,) = self._owner.members
        text = json.dumps(model._preparation.describe(model))
        store[_DESCRIPTION] = np.frombuffer(zlib.compress(text.encode()), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        """Rebuild the quantizers that the file describes, before Keras loads their variables."""
        (model,) = self._owner.members
        ours: Preparation = model._preparation
        if _DESCRIPTION in list(store.keys()):
            stored = json.loads(zlib.decompress(np.asarray(store[_DESCRIPTION]).tobytes()))
            check_version(stored["version"], FORMAT_VERSION, "The weights file", ModelError)
            if not _needs_other_quantizers(stored, ours):
                if stored["config"] == toml.dumps(ours.config, portable=True):
                    ours.rewrites = _rewrites_renamed_for(model, stored)
                stored = None
        else:
            stored = None if skipping_mismatches.get() else ours.first_release
        if stored is not None:
            before = switches(model)
            theirs = Preparation.rebuilt(model, stored, ours)
            vars(model)["_preparation"] = theirs
            theirs.wiring.install(model)
            self.__dict__.clear()
            _Quantizers.__init__(self, model, theirs.wiring)
            switch(model, *before)


def _needs_other_quantizers(stored: Mapping[str, Any], ours: Preparation) -> bool:
    """Whether the stored weights need other quantizers. A mere change of bits does not."""
    theirs = toml.loads(stored["config"], Settings)
    was_plain, is_plain = recipe_of(theirs).is_plain, recipe_of(ours.config).is_plain
    # Up to version 2, no activation was trained in its canonical form.
    rewrites = load_rewrites(ours.rewrites) if ours.rewrites else []
    is_older = stored["version"] < FORMAT_VERSION and any(
        isinstance(x, Canonicalize) for x in rewrites
    )
    fits = was_plain == is_plain or (was_plain and ours.first_release is None)
    products = [entry["layer"]["config"].get("record") for entry in stored["quantizers"]]
    our_products = [getattr(each, "record", None) for *_, each in ours.wiring.connections()]
    is_alike = {*products, None} == {*our_products, None} and stored["repairs"] == ours.repairs
    if fits and not is_older and is_alike:
        return False
    names = ("activation", "weight", "target", "integer_io", "float16", "min_weight_elements")
    mine = toml.loads(toml.dumps(ours.config, portable=True), Settings)
    if changed := [name for name in names if getattr(theirs, name) != getattr(mine, name)]:
        raise ModelError(
            f"These weights were trained with another {changed[0]}, and with another effort or "
            "other repairs too. Prepare both models with the same effort and with repair=False."
        )
    return True


@keras.saving.register_keras_serializable("eightfold", "QatModel")
class QatModel:
    """The mixin that makes the user's model a QAT model, and keeps its `call` and `train_step`."""

    _preparation: Preparation
    _quantizers: _Quantizers

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Construct the user's plain class: only `clone_model` calls this, without quantizers."""
        source = type(self).__bases__[1]
        object.__setattr__(self, "__class__", source)
        source.__init__(self, *args, **kwargs)  # type: ignore[misc]

    @property
    def layers(self) -> list[Any]:
        return [x for x in super().layers if not isinstance(x, _Quantizers)]  # type: ignore[misc]

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        with training_step():
            return super().train_step(*args, **kwargs)  # type: ignore[misc]

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        token = skipping_mismatches.set(skip_mismatch)
        try:
            with refresh_after_restore(self):
                super().load_weights(filepath, skip_mismatch, **kwargs)  # type: ignore[misc]
        finally:
            skipping_mismatches.reset(token)

    def set_weights(self, weights: Any) -> None:
        """Set the weights. If the list lacks the quantizers' initial state, that is reset."""
        starts = {id(q.start): q.neutral_start for q in quantizers_in(self) if q.start is not None}
        own, given = self.weights, iter(weights)  # type: ignore[attr-defined]
        if starts and len(weights) == len(own) - len(starts):
            weights = [starts[id(x)] if id(x) in starts else next(given) for x in own]
        with refresh_after_restore(self):
            super().set_weights(weights)  # type: ignore[misc]

    def set_state_tree(self, state_tree: Any) -> None:
        with refresh_after_restore(self):
            super().set_state_tree(state_tree)  # type: ignore[misc]

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if str(filepath).endswith((".h5", ".hdf5")):  # Refuse before Keras truncates the file.
            raise ModelError(_NO_H5)
        return super().save(filepath, *args, **kwargs)  # type: ignore[misc]

    def get_config(self) -> dict[str, Any]:
        if internals.is_saving_as_h5():
            raise ModelError(_NO_H5)
        source = keras.saving.serialize_keras_object(
            internals.without_sublayer(self, "_quantizers", type(self).__bases__[1])
        )
        source.pop("compile_config", None)
        return stored_form(self, source)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        return restored(config, lambda x: internals.deserialize_and_build(x, custom_objects))

    def get_compile_config(self) -> Any:
        """The compile config, without the PyTorch optimizer class that other backends lack."""
        config = copy.deepcopy(super().get_compile_config())  # type: ignore[misc]
        if config and internals.is_torch_optimizer(config.get("optimizer")):
            config["optimizer"].update(module="keras.optimizers", registered_name=None)
        return config

    def get_build_config(self) -> None:
        """Nothing: the build config is stored with the source model's own config."""

    def __reduce__(self) -> tuple[Any, Any]:
        return internals.unpickler(), super().__reduce__()[1]


def stored_form(model: Any, source: Any) -> dict[str, Any]:
    """A QAT model's config. `source` is the config of the user's own model."""
    preparation, (enabled, *frozen) = preparation_of(model), switches(model)
    return preparation.describe(model) | {
        "source": source,
        "signature": preparation.signature.to_config(),
        "enabled": enabled,
        "frozen": frozen,
    }


def restored(config: Mapping[str, Any], build: Callable[[Any], Any]) -> Any:
    """The QAT model of a `stored_form`. `build` makes the user's own model from its config."""
    check_version(config.get("version"), FORMAT_VERSION, "The QAT model", ModelError)
    model = build(config["source"])
    adopt(model, Preparation.rebuilt(model, config))
    switch(model, config["enabled"], *config["frozen"])
    return model


def adopt(model: Any, preparation: Preparation) -> None:
    """Turn `model`, a private copy of the user's, into a QAT model in place."""
    wiring = preparation.wiring
    wiring.install(model)
    wiring.put_in_order(model)
    internals.attach_sublayer(model, "_quantizers", _Quantizers(model, wiring))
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
    """Refuse a model that holds or is part of a QAT model, or trained ranges would be lost."""
    for _, layer in walk(model):
        if isinstance(layer, QatModel) or interceptor_of(layer):
            raise ModelError(
                f"The model {model.name!r} holds a QAT model, or is a part of one. Pass the model "
                "that `prepare_qat` returned; put any other layers in before you call it."
            )


def quantizers_in(model: Any) -> Iterator[Any]:
    """All of a model's quantizers: those on its taps, and those inside the user's own layers."""
    for root in (model, model._quantizers) if isinstance(model, QatModel) else (model,):
        for _, layer in walk(root):
            if isinstance(layer, QuantizerLayer):
                yield layer


def switch(model: Any, enabled: bool, ranges_frozen: bool, statistics_frozen: bool) -> None:
    wiring = preparation_of(model).wiring
    wiring.enabled, wiring.statistics_frozen = enabled, statistics_frozen
    for quantizer in quantizers_in(model):
        quantizer.enabled, quantizer.frozen = enabled, ranges_frozen


def switches(model: Any) -> tuple[bool, bool, bool]:
    """The current (enabled, ranges frozen, statistics frozen) flags, as `switch` takes them."""
    wiring = preparation_of(model).wiring
    return wiring.enabled, any(q.frozen for q in quantizers_in(model)), wiring.statistics_frozen


def refresh(model: Any) -> bool:
    """Reload each quantizer's initial state. Returns whether the computation has changed."""
    before = [quantizer.used_parts for quantizer in quantizers_in(model)]
    for quantizer in quantizers_in(model):
        quantizer.refresh()
    return before != [quantizer.used_parts for quantizer in quantizers_in(model)]


@contextmanager
def refresh_after_restore(model: Any) -> Iterator[None]:
    """After weights are restored, retrace the model if the quantizers' initial state changed."""
    before = [(quantizer, quantizer.used_parts) for quantizer in quantizers_in(model)]
    yield
    refresh(model)
    if before != [(quantizer, quantizer.used_parts) for quantizer in quantizers_in(model)]:
        retrace(model)


def without_quantizers(model: Any) -> Any:
    """A clone that shares the weights of a QAT model, with its quantizers switched off."""
    clone = copy_model(model, share_weights=True)
    switch(clone, False, False, False)
    return clone


@functools.cache
def _qat_class(source: type) -> type:
    namespace: dict[str, Any] = {"__module__": "eightfold.qat"}
    if issubclass(source, keras.Sequential):
        namespace |= dict.fromkeys(("add", "pop"), _refuse_layer_change)
    cls = type(source)("QatModel", (QatModel, source), namespace)
    registered: type = keras.saving.register_keras_serializable("eightfold", "QatModel")(cls)
    return registered


def _refuse_layer_change(*_: Any, **__: Any) -> None:
    raise ModelError("A QAT model's layers are fixed. Change the model before `prepare_qat`.")


def retrace(model: Any) -> None:
    """Recompile the train, test and predict functions, which bake in the quantizers' flags."""
    if keras.backend.backend() == "jax":
        importlib.import_module("jax").clear_caches()
    model = sources.source_of(model)
    for step in ("train", "test", "predict"):
        if getattr(model, f"{step}_function", None) is not None:
            getattr(model, f"make_{step}_function")(force=True)
