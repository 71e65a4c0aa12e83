"""The QAT model for Keras 2: a copy of the user's model, routed for good to its QAT twin."""

import functools
import json
import uuid
import weakref
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from eightfold.config.settings import Settings
from eightfold.errors import ConfigError, ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.keras2 import QAT_CLASS, internals as keras2, sources
from eightfold.frontends.keras.keras2.twins import Block, Hook, routed, twin_of, twins_in
from eightfold.frontends.keras.qat.model import (
    preparation_of,
    quantizers_in,
    refresh,
    refresh_after_restore,
    restored,
    stored_form,
)

LIVE_MODELS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The twins that this process has saved, by the `id` in their config."""

_PREFIX = "quantizers_"  # The start of the names of the variables that a QAT model gains.
_STANDARD_MODELS = {"Functional": tf_keras.Model, "Sequential": tf_keras.Sequential}


def opened(model: Any) -> Any:
    """The twin that the front end works on, for a float model or a QAT model."""
    if isinstance(model, Keras2QatModel):
        refresh(model._hook.twin)  # Keras restores a SavedModel without telling the model.
        return model._hook.twin
    if type(model).__name__.endswith(QAT_CLASS):
        raise ModelError(
            f"The QAT model {model.name!r} was loaded as a plain TensorFlow graph, since Keras did "
            "not know all of its classes. Load it with eightfold.load_qat(folder, custom_objects)."
        )
    return twin_of(model)


def require_trainable(config: Settings | None = None) -> None:
    if keras.backend.backend() != "tensorflow":
        raise ModelError(
            "A Keras 2 model trains in TensorFlow, but Keras 3, which holds its quantizers, is on "
            f"{keras.backend.backend()}. Set KERAS_BACKEND=tensorflow before Python starts."
        )
    if config and config.mappings:
        raise ConfigError("add_qat_layer_mapping takes the layers of Keras 3, and not of Keras 2.")


def as_keras2_model(twin: Any) -> Any:
    """Turn the private Keras 2 copy behind a QAT twin into a QAT model, in place."""
    model = sources.source_of(twin)
    for each in twins_in(twin):
        vars(sources.source_of(each))["call"] = Hook(each).as_call()
    hook = _ModelHook(twin)
    vars(model).update(call=hook.as_call(), _hook=hook)
    shared = {id(keras2.in_full_precision(weight)) for weight in model.weights}
    of_quantizers = {id(x) for quantizer in quantizers_in(twin) for x in quantizer.variables}
    own = [x for x in twin.variables if id(x.value) not in shared]
    for number, variable in enumerate(own):
        # An .h5 file keys the weights by name, so each needs its own.
        name, value = f"{_PREFIX}{number}_{variable.name}", variable.value
        options = {"trainable": value.trainable, "aggregation": value.aggregation}
        internals.share_storage(variable, tf.Variable(value.numpy(), name=name, **options))
        keras2.add_weight(model, name, variable.value, is_listed=id(variable) in of_quantizers)
    keras2.add_weight(model, f"{_PREFIX}layout", hook.layout, is_listed=True)
    object.__setattr__(model, "__class__", _qat_class(model.__class__))
    return model


class _ModelHook(Hook):
    """The hook on the whole model, which brings the twins up to date before each call.

    Attributes:
        layout: A checksum of where the quantizers are, which is saved with the weights.
    """

    def __init__(self, twin: Any) -> None:
        super().__init__(twin)
        self.id = uuid.uuid4().hex
        places = [each["at"] for each in preparation_of(twin).describe(twin)["quantizers"]]
        self.checksum = float(zlib.crc32(json.dumps(places).encode()) % 2**16)
        self.layout = tf.Variable(self.checksum, trainable=False, name=f"{_PREFIX}layout")

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with tf.init_scope():
            refresh(self.twin)
        for twin in twins_in(self.twin):
            for layer in [twin] if isinstance(twin, Block) else internals.layers_in(twin):
                internals.set_trainable_flag(layer, sources.source_of(twin).trainable)
        # While it writes a SavedModel, Keras puts traced functions in place of our hooks.
        with routed(self.twin):
            return super().run(*args, **kwargs)


@tf_keras.saving.register_keras_serializable("eightfold", QAT_CLASS)
class Keras2QatModel(keras2.OpaqueInSavedModels):
    """The mixin that makes a copy of the user's Keras 2 model a QAT model."""

    _hook: _ModelHook

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Load the weights of a QAT model, or of the float one, which leaves the ranges alone."""
        load = functools.partial(super().load_weights, *args, **kwargs)  # type: ignore[misc]
        try:
            with self._restoring():
                return load()
        except ValueError as error:
            if not isinstance(error, ModelError):
                with suppress(ValueError), self._restoring(), keras2.weights_hidden(self, _PREFIX):
                    return load()
            raise

    def set_weights(self, weights: Any) -> None:
        with self._restoring():
            super().set_weights(weights)  # type: ignore[misc]

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        """Undo a restore that fails, or that gave the ranges of other quantizers to these."""
        hook, before = self._hook, self.get_weights()  # type: ignore[attr-defined]
        with refresh_after_restore(hook.twin):
            try:
                yield
                if round(float(hook.layout.numpy())) != hook.checksum:
                    raise ModelError(
                        "These weights were trained with quantizers in other places. Prepare this "
                        "model as that one was, with the same config and data; or save the whole "
                        "model, and open it with eightfold.load_qat."
                    )
            except Exception:
                super().set_weights(before)  # type: ignore[misc]
                raise

    def get_config(self) -> dict[str, Any]:
        cls = type(self).__bases__[1]
        source = {"class_name": tf_keras.saving.get_registered_name(cls), "config": None}
        with suppress(NotImplementedError):  # A SavedModel can do without a config.
            source["config"] = internals.stand_in_for(self, {}, cls).get_config()
        LIVE_MODELS[self._hook.id] = self._hook.twin
        stored = stored_form(self._hook.twin, None)
        # As text, our description is safe from Keras 2, which would deserialize parts of it.
        return {"name": self.name, "source": source, "id": self._hook.id, "qat": json.dumps(stored)}  # type: ignore[attr-defined]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        require_trainable()
        stored = json.loads(config["qat"])
        with tf_keras.saving.custom_object_scope(custom_objects or {}):
            twin = restored(stored, lambda _: twin_of(_built(config["source"], stored)))
        return as_keras2_model(twin)

    def get_build_config(self) -> None:
        """Nothing, since `from_config` builds the model."""


# An .h5 file names the class without its package.
tf_keras.saving.get_custom_objects()[QAT_CLASS] = Keras2QatModel


def _built(source: Mapping[str, Any], stored: Mapping[str, Any]) -> Any:
    name = source["class_name"]
    cls = tf_keras.saving.get_registered_object(name) or _STANDARD_MODELS.get(name)
    if cls is None or source["config"] is None:
        raise ModelError(
            f"The QAT model is a {name}. Give that class a get_config, and pass it in the "
            "`custom_objects` of eightfold.load_qat."
        )
    model = cls.from_config(source["config"])
    if not model.built:
        signature = stored["signature"]
        zeros = {
            name: tf.zeros(signature["seen"].get(name) or [n or 1 for n in shape], dtype)
            for name, dtype, shape in signature["inputs"]
        }
        model(keras.tree.map_structure(zeros.get, signature["structure"]), training=False)
    return model


@functools.cache
def _qat_class(source: type) -> type:
    cls = type(source)(QAT_CLASS, (Keras2QatModel, source), {"__module__": __name__})
    registered: type = tf_keras.saving.register_keras_serializable("eightfold", QAT_CLASS)(cls)
    return registered
