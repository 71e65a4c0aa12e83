"""Reads the `.h5` and `.keras` files of Keras 2: their config, and their weights."""

import importlib.util
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.keras2 import QAT_CLASS, sources
from eightfold.frontends.keras.keras2.functions import FUNCTIONS, ON_SIZES, short_name
from eightfold.frontends.keras.keras2.graphs import OP_LAYERS, Entry, ModelBuilder
from eightfold.frontends.keras.keras2.layers import NeedsKeras2, TimeMajor, weights_in_order

_TRUST = (
    "If you trust it, pass --trust on the command line, or load it with tf_keras and pass the model"
)
# TensorFlow 2.12 and 2.13 keep a Functional model's layers under the second of these names.
_LAYER_GROUPS = ("layers", "_layer_checkpoint_dependencies")


def stored_config(path: Path) -> Entry | None:
    """The model's config if Keras 2 wrote this file, and otherwise `None`."""
    if zipfile.is_zipfile(path) and not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            version = json.loads(archive.read("metadata.json")).get("keras_version")
            text = archive.read("config.json")
    else:
        with h5py.File(path, "r") as file:
            version, text = file.attrs.get("keras_version"), file.attrs.get("model_config")
        if text is None:
            raise ModelError(
                "it holds only weights. Build the model, call its `load_weights`, and pass that"
            )
    return decoded(text) if _as_text(version).startswith("2.") else None


def decoded(text: str | bytes) -> Any:
    """A config from JSON, with lists for the tuples, shapes and arrays that Keras 2 has tagged."""

    def untagged(item: dict[str, Any]) -> Any:
        kind = item.get("class_name")
        if kind in ("__tuple__", "TensorShape"):
            return item["items"] if "items" in item else item["config"]
        if kind in ("__tensor__", "__numpy__", "__slice__"):
            return item["config"].get("value", item["config"])
        return ... if kind == "__ellipsis__" else item

    return json.loads(text, object_hook=untagged)


def config_in_folder(folder: Path) -> Entry:
    """The config of the QAT model in a SavedModel folder."""
    return dict(_tf_keras_saving().metadata_in(folder))


def load_keras2(
    path: Path, config: Entry, custom_objects: Any, compile: bool, safe_mode: bool
) -> Any:
    """The file's model in Keras 3, or in `tf_keras` if it has a part that only that can run."""
    if config["class_name"].endswith(QAT_CLASS):
        return _tf_keras_saving().load_qat(path, config, custom_objects, compile, safe_mode)
    has_lambda = any(map(_is_lambda, _entries_in(config)))
    if has_lambda and safe_mode:
        refuse_code(config)
    has_tf_keras = importlib.util.find_spec("tf_keras") is not None
    if has_tf_keras and has_lambda:  # Its code was written for Keras 2.
        return _tf_keras_saving().load_float(path, config, custom_objects, safe_mode)
    try:
        with keras.saving.custom_object_scope(custom_objects) if custom_objects else nullcontext():
            model = _in_keras_3(path, config)
    except NeedsKeras2 as cause:
        if has_tf_keras:
            return _tf_keras_saving().load_float(path, config, custom_objects, safe_mode)
        raise ModelError(
            f"{cause}. Install tf_keras, load the file with it and your custom_objects, and pass "
            "the model"
        ) from None
    return _tf_keras_saving().confirmed(model, path, config) if has_tf_keras else model


def _tf_keras_saving() -> Any:
    if importlib.util.find_spec("tf_keras") is None:
        raise ModelError("it holds a QAT model of Keras 2, which needs: pip install tf_keras")
    return importlib.import_module("eightfold.frontends.keras.keras2.saving")


def refuse_code(config: Entry, is_registered: Callable[[str], Any] = lambda name: True) -> None:
    """Raise if `tf_keras` would run or import anything for this config but layers that it knows."""
    for entry in _entries_in(config):
        kind, module = entry["class_name"], str(entry.get("module") or "keras").partition(".")[0]
        if _is_lambda(entry):
            raise ModelError(f"it holds Python code, such as a Lambda. {_TRUST}")
        if kind in ("TensorFlowOpLayer", "InstanceMethod", "ClassMethod"):
            raise ModelError(f"its {kind} could run any operation. {_TRUST}")
        if (
            kind in OP_LAYERS
            and short_name(entry["config"]["function"]) not in FUNCTIONS | ON_SIZES
        ):
            raise ModelError(
                f"it calls tf.{entry['config']['function']}, which is not among the functions that "
                f"are known to be safe. {_TRUST}"
            )
        if isinstance(own := entry.get("config"), Mapping) and isinstance(
            own.get("vocabulary"), str
        ):
            raise ModelError(f"its {kind} would read another file. {_TRUST}")
        name = entry["config"] if kind == "function" else entry.get("registered_name") or kind
        if module not in ("keras", "tf_keras") and not is_registered(name):
            raise ModelError(
                f"it uses your own {name!r}. Load it with tf_keras and your custom_objects, and "
                "pass the model"
            )


def _is_lambda(entry: Entry) -> bool:
    return entry["class_name"] in ("Lambda", "__lambda__")


def _entries_in(part: Any) -> Iterator[Entry]:
    if isinstance(part, Mapping) and "class_name" in part:
        yield part
    if isinstance(part, list | Mapping):
        for each in part.values() if isinstance(part, Mapping) else part:
            yield from _entries_in(each)


def _in_keras_3(path: Path, config: Entry) -> Any:
    builder = ModelBuilder()
    model = builder.make(config)
    if model not in builder.parts:
        raise NeedsKeras2(f"it is a {config['class_name']}, a model class of your own")
    weights = _Weights(builder.parts)
    if h5py.is_hdf5(path):
        with h5py.File(path, "r") as file:
            weights.load_by_name(model, _inside_the_file(file)["model_weights"])
    else:
        with zipfile.ZipFile(path) as archive:
            stored = io.BytesIO(archive.read("model.weights.h5"))
        with h5py.File(stored, "r") as file:
            weights.load_by_path(model, _datasets_in(_inside_the_file(file)), "")
    for layer in internals.layers_in(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return model


def _inside_the_file(file: Any) -> Any:
    """The HDF5 file, if none of its links and datasets lead to other files on this machine."""

    def is_outside(name: str, link: Any) -> bool | None:
        if isinstance(link, h5py.ExternalLink):
            return True
        item = file[name] if isinstance(link, h5py.HardLink) else None
        return (isinstance(item, h5py.Dataset) and bool(item.external or item.is_virtual)) or None

    if file.visititems_links(is_outside):
        raise ModelError("its weights refer to other files, which Keras never writes")
    return file


def _datasets_in(file: Any) -> dict[str, Any]:
    """Each dataset by its path, in one spelling for all versions and for files from Windows."""
    names: list[str] = []
    file.visit(names.append)
    return {
        re.sub("|".join(_LAYER_GROUPS), "layers", name.replace("\\", "/")): file[name]
        for name in names
        if isinstance(file[name], h5py.Dataset)
    }


class _Weights:
    def __init__(self, parts: Mapping[Any, list[tuple[Entry, Any]]]) -> None:
        self._parts, self._loaded = parts, set[Any]()

    def load_by_name(self, model: Any, groups: Any) -> None:
        """Load an `.h5` file: a group for each layer, which lists its weights in order."""
        for entry, layer in self._parts[model]:
            if layer is not None and (variables := self._in_order(layer)):
                group = groups[entry["config"]["name"]]
                # A long list is split over the attributes weight_names0, weight_names1 and so on.
                keys = sorted(group.attrs, key=lambda key: (len(key), key))
                names = [x for key in keys if "weight_names" in key for x in group.attrs[key]]
                _assign(layer, variables, [group[_as_text(name)] for name in names])

    def _in_order(self, layer: Any) -> list[Any]:
        if isinstance(layer, keras.layers.TimeDistributed):
            return self._in_order(layer.layer)
        if layer not in self._parts:
            return weights_in_order(layer)
        inner = [each for _, each in self._parts[layer] if each is not None]
        found = {id(x): x for each in inner for x in self._in_order(each)}
        trainable = {id(x) for each in inner for x in each.trainable_weights}
        return sorted(found.values(), key=lambda x: id(x) not in trainable)

    def load_by_path(self, layer: Any, datasets: Mapping[str, Any], path: str) -> None:
        """Load a `.keras` file: it nests layers by attribute, and in lists by class and count."""
        self._loaded.add(layer)
        layer = layer.layer if isinstance(layer, TimeMajor) else layer
        count = sum(name.startswith(f"{path}vars/") for name in datasets)
        if own := internals.own_weights(layer):
            _assign(layer, own, [datasets[f"{path}vars/{index}"] for index in range(count)])
        if layer in self._parts:
            listed = [("layers", x["class_name"], each) for x, each in self._parts[layer]]
        else:
            listed = [("cells", type(x).__name__, x) for x in getattr(layer, "cells", ())]
        taken = Counter[str]()
        for group, kind, each in listed:
            if each is not None and each.weights and each not in self._loaded:
                stem = f"{path}{group}/{internals.snake_case(kind.rpartition('>')[2])}"
                self.load_by_path(each, datasets, _numbered(stem, taken[stem], datasets))
                taken[stem] += 1
        for name, each in internals.attributes_of(layer).items() if not listed else ():
            if isinstance(each, keras.Layer) and each not in self._loaded:
                self.load_by_path(each, datasets, f"{path}{name}/")


def _numbered(stem: str, position: int, datasets: Mapping[str, Any]) -> str:
    """The path of a class's layer at this position. TensorFlow 2.13 leaves gaps in the numbers."""
    found = {m[0] for name in datasets if (m := re.match(rf"{re.escape(stem)}(_\d+)?/", name))}
    in_order = sorted(found, key=lambda path: (len(path), path))
    return in_order[position] if position < len(in_order) else f"{stem}/missing/"


def _assign(layer: Any, variables: Sequence[Any], stored: Sequence[Array]) -> None:
    if [tuple(x.shape) for x in variables] != [x.shape for x in stored]:
        raise NeedsKeras2(
            f"its layer {sources.users_name(layer)!r} has weights of the shapes "
            f"{[x.shape for x in stored][:8]}, and its config asks for "
            f"{[tuple(x.shape) for x in variables][:8]}"
        )
    for variable, array in zip(variables, stored, strict=True):
        variable.assign(np.asarray(array))


def _as_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
