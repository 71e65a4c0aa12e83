"""Handles a model's preprocessor that runs in `predict` and not in `call`, as in keras-hub.

A numeric preprocessor is exported. ONNX has no tokenizers, so a tokenizer is applied to the data.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from eightfold.data import Source, to_numpy
from eightfold.data.paths import lines_of
from eightfold.data.spec import as_text
from eightfold.errors import DataError, ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.failures import first_line
from eightfold.frontends.keras.tensor import builder_of

_TEXT_BATCH_SIZE = 16


def preprocessor_of(model: Any) -> Any:
    """The model's `preprocessor`, if it has a `predict` of its own that may apply it."""
    preprocessor = getattr(model, "preprocessor", None)
    own = [cls for cls in type(model).__mro__ if not internals.is_built_in(cls)]
    methods = [(name, x) for cls in own for name, x in vars(cls).items() if inspect.isfunction(x)]
    predicts = any(name in ("predict", "predict_step") for name, _ in methods)
    reads = any(
        "preprocessor" in inspect.unwrap(method).__code__.co_names
        for name, method in methods
        if name not in ("__init__", "build", "get_config")
    )
    return preprocessor if callable(preprocessor) and predicts and reads else None


def is_run_by_call(model: Any, inputs: Any) -> bool:
    """Whether the model's `call` applies its preprocessor, found by calling a copy once."""
    if hasattr(model, "preprocess_samples"):  # keras-hub's tasks preprocess outside `call`.
        return False
    clone, seen = copy_model(model, share_weights=True), []
    is_layer = isinstance(clone.preprocessor, keras.Layer)
    holder, name = (clone.preprocessor, "call") if is_layer else (clone, "preprocessor")
    inner = getattr(holder, name)

    @functools.wraps(inner)
    def noted(*args: Any, **kwargs: Any) -> Any:
        seen.append(True)
        return inner(*args, **kwargs)

    vars(holder)[name] = noted
    # Only the user's code runs here, and it may raise anything on inputs that are not preprocessed.
    with keras.StatelessScope(), suppress(Exception):
        clone(inputs, training=False)
    return bool(seen)


def has_tokenizer(model: Any) -> bool:
    """Whether the model's preprocessor takes text, and so cannot be exported."""
    preprocessor = preprocessor_of(model)
    waiting = [preprocessor]
    for layer in waiting:
        waiting += internals.children_of(layer)
    return any(
        isinstance(x, layers.TextVectorization | layers.StringLookup) or hasattr(x, "tokenize")
        for x in (*waiting, getattr(preprocessor, "tokenizer", None))
    )


def image_size_of(preprocessor: Any) -> tuple[int, int] | None:
    size = getattr(getattr(preprocessor, "image_converter", preprocessor), "image_size", None)
    return tuple(size) if size else None


def preprocessed(model: Any, x: Any) -> Any:
    """Apply the model's preprocessor to `x`, as `predict` does before `call`."""
    if builder_of(x):
        return _traced(model.preprocessor, x)
    if hasattr(model, "preprocess_samples"):
        return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))[0]
    return model.preprocessor(x)


def _traced(preprocessor: Any, x: Any) -> Any:
    """Trace a preprocessor. keras-hub's ImageConverter needs real tensors, so it is redone."""
    converter = getattr(preprocessor, "image_converter", preprocessor)
    try:
        if not hasattr(converter, "resizing"):
            return x if converter is None else converter(x)
        x = converter.resizing(x) if converter.image_size else x
        shape = (-1, 1, 1) if converter.data_format == "channels_first" else (-1,)
        if converter.scale is not None:
            x = x * np.float32(converter.scale).reshape(shape)
        return x if converter.offset is None else x + np.float32(converter.offset).reshape(shape)
    except Exception as cause:  # The user's code may raise anything on a stand-in.
        raise ModelError(
            f"Cannot put the model's preprocessor in the file: {first_line(cause)}. Set "
            "`model.preprocessor = None`, and preprocess the data yourself."
        ) from cause


def tokenized(model: Any, data: Any) -> Any:
    """The data with any text in it preprocessed. A `.txt` file has a text on each line."""
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".txt":
        data = lines_of(Path(data))
    texts, labels = _split_labels(data)
    if _is_text(texts) and not _are_files(texts):
        return Source.of([_tokenized_item(model, item) for item in _text_batches(texts, labels)])
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        return data
    source = Source.of(data)
    return Source(
        lambda specs: (_tokenized_item(model, x) for x in source.items_for(specs)), source.length
    )


def _split_labels(item: Any) -> tuple[Any, Any]:
    """Split an item into inputs and labels. Two lists of texts are text pairs, unlabelled."""
    is_labelled = isinstance(item, tuple) and len(item) in (2, 3) and not _is_text(item)
    return (item[0], item[1]) if is_labelled and _is_text(item[0]) else (item, None)


def _is_text(x: Any) -> bool:
    """Whether `x` is a string, a list or array of strings, or a tuple or dict of those."""
    if isinstance(x, tuple | Mapping):
        parts = x.values() if isinstance(x, Mapping) else x
        return bool(parts) and all(map(_is_text, parts))
    if hasattr(x, "dtype"):
        x = to_numpy(x).ravel()[:1].tolist()
    first = x[0] if isinstance(x, list) and x else x
    return isinstance(first, str | bytes)


def _are_files(texts: Any) -> bool:
    paths = texts if isinstance(texts, list) else [texts]
    is_one_path = isinstance(texts, str)
    return is_one_path or all(isinstance(x, str) and os.path.isfile(x) for x in paths)  # noqa: PTH113


def _text_batches(texts: Any, labels: Any) -> Iterator[Any]:
    if isinstance(texts, tuple) and isinstance(texts[0], str):
        texts = list(texts)
    columns = _each_column(lambda column: np.asarray(column, object), texts)
    count = len(keras.tree.flatten(columns)[0])
    if labels is not None and len(labels) != count:
        raise DataError(f"The data has {count} texts, but {len(labels)} labels.")
    for start in range(0, count, _TEXT_BATCH_SIZE):
        rows = slice(start, start + _TEXT_BATCH_SIZE)
        part = _each_column(lambda column, rows=rows: column[rows], columns)
        yield part if labels is None else (part, to_numpy(labels)[rows])


def _each_column(change: Callable[..., Any], texts: Any) -> Any:
    if isinstance(texts, Mapping):
        return {name: change(column) for name, column in texts.items()}
    return tuple(map(change, texts)) if isinstance(texts, tuple) else change(texts)


def _tokenized_item(model: Any, item: Any) -> Any:
    texts, labels = _split_labels(item)
    if not _is_text(texts):
        return item
    try:
        lists = _each_column(
            lambda column: as_text(np.atleast_1d(np.asarray(column, object))).tolist(), texts
        )
        feeds = keras.tree.map_structure(to_numpy, preprocessed(model, lists))
    except Exception as cause:  # The user's code may raise anything.
        raise DataError(
            f"The model's preprocessor fails on the data: {first_line(cause)}."
        ) from cause
    return feeds if labels is None else (feeds, labels)
