"""Loads with `tf_keras` the saved models that only it can run: custom ones, and QAT ones."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tf_keras

from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.keras2 import internals as keras2, sources
from eightfold.frontends.keras.keras2.files import refuse_code
from eightfold.frontends.keras.keras2.qat import LIVE_MODELS, Keras2QatModel
from eightfold.frontends.keras.keras2.twins import twin_of
from eightfold.frontends.keras.qat.model import switch
from eightfold.frontends.keras.reference import Reference
from eightfold.frontends.keras.signature import Signature
from eightfold.graph.agreement import agree


def metadata_in(folder: Path) -> Any:
    return keras2.with_tuples(keras2.metadata_of_root((folder / "keras_metadata.pb").read_bytes()))


def load_float(path: Path, config: Mapping[str, Any], custom_objects: Any, safe_mode: bool) -> Any:
    return _loaded(path, config, custom_objects, False, safe_mode)


def confirmed(model: Any, path: Path, config: Mapping[str, Any]) -> Any:
    """Our Keras 3 `model` of a file, or `tf_keras`'s own if the two differ on random inputs."""
    try:
        own = load_float(path, config, None, safe_mode=True)
        twin, signature = twin_of(own), Signature.of(model, None)
        feeds = signature.random_feeds(next(signature.sample_sizes())[0])
        ours, theirs = (
            Reference(x, signature, internals.compute_in_float32)(feeds) for x in (model, twin)
        )
    except Exception:  # The file may hold classes that were ported to Keras 3, or need real inputs.
        return model
    return model if all(map(agree, ours, theirs)) else own


def load_qat(
    path: Path, config: Mapping[str, Any], custom_objects: Any, compile: bool, safe_mode: bool
) -> Any:
    """Load a QAT model. If this process saved it, its own layers and Lambdas need no declaring."""
    try:
        return _loaded(path, config, custom_objects, compile, safe_mode)
    except ModelError:
        if compile or (live := LIVE_MODELS.get(config["config"]["id"])) is None:
            raise
    twin, stored = copy_model(live), json.loads(config["config"]["qat"])
    switch(twin, stored["enabled"], *stored["frozen"])
    return _with_weights(sources.source_of(twin), path)


def _loaded(
    path: Path, config: Mapping[str, Any], custom_objects: Any, compile: bool, safe_mode: bool
) -> Any:
    with tf_keras.saving.custom_object_scope(custom_objects or {}):
        if safe_mode:
            loaded = {k: x for k, x in config.items() if compile or k != "compile_config"}
            refuse_code(loaded, tf_keras.saving.get_registered_object)
        try:
            if not path.is_dir():
                return tf_keras.saving.load_model(str(path), compile=compile, safe_mode=safe_mode)
            # This is much faster than Keras's own way, and fails where that would fall back.
            model = _with_weights(Keras2QatModel.from_config(config["config"]), path)
            return tf_keras.saving.load_model(str(path)) if compile else model
        except (ValueError, TypeError) as cause:
            if "custom_object_scope" not in str(cause) and "locate" not in str(cause):
                raise
            raise ModelError(
                f"it needs code of yours ({str(cause).partition('. ')[0]}). Load it with tf_keras "
                "or eightfold.load_qat and your custom_objects, and pass the model"
            ) from None


def _with_weights(model: Any, path: Path) -> Any:
    if status := model.load_weights(str(path)):
        status.expect_partial().assert_existing_objects_matched()  # The optimizer is left over.
    return model
