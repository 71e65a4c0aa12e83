"""The front end for Hugging Face models. This module recognizes them without importing PyTorch."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

from eightfold.data.paths import holds_arrays
from eightfold.errors import ModelError, listing
from eightfold.frontends.huggingface.folder import PARTS, quantized_files

_HUB_NAME = re.compile(r"hf:[/\\]+(.*)")  # A `Path` keeps only one of the two slashes.
_OTHER_FRAMEWORKS = ("saved_model.pb*", "*.pdmodel", "*.pdiparams")  # Their exports keep a config.
_RAW_KEYS = {"audio", "image", "messages", "prompt", "role", "sentence", "sentence1", "text"}
_PREPARED_KEYS = {"input_features", "input_ids", "input_values", "pixel_values"}


@dataclass(frozen=True)
class Request:
    """A Hugging Face model as the user gave it, and which of its graphs is meant, if one is."""

    model: Any
    part: str | None = None


def hub_name(given: object) -> str | None:
    """The `org/name` in `hf://org/name`."""
    found = _HUB_NAME.fullmatch(os.fspath(given)) if isinstance(given, str | os.PathLike) else None
    return found[1].replace("\\", "/") if found else None


def is_float_model(path: Path) -> bool:
    """Whether the path is an `hf://` name, or a folder that `save_pretrained` wrote."""
    if hub_name(path) is not None:
        return True
    if any(any(path.glob(pattern)) for pattern in _OTHER_FRAMEWORKS):
        return False
    has_weights = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))
    if has_weights or not (path / "config.json").is_file():
        return has_weights
    # Keras writes a config.json too.
    return not quantized_files(path) and b'"model_type"' in (path / "config.json").read_bytes()


def requested(model: Any, data: Any) -> tuple[Any, Any]:
    """The model as a `Request` if it is for this front end, and its data.

    A model object with tensors for data is left to PyTorch's front end. Data such as
    `{"encoder_model": texts}` chooses one graph.
    """
    if isinstance(model, str | os.PathLike):
        is_ours = is_float_model(Path(model))
    elif isinstance(model, tuple):
        is_ours = len(model) == 2 and _is_transformers_model(model[0])
    else:
        is_ours = _is_transformers_model(model)
        if is_ours:
            first, data = first_item(data)
            is_ours = _is_raw(first)
    if not (is_ours or isinstance(model, Request)):
        return model, data
    request = model if isinstance(model, Request) else Request(model)
    if isinstance(data, Mapping) and len(data) == 1 and next(iter(data)) in PARTS:
        ((part, data),) = data.items()
        request = Request(request.model, part)
    return request, data


def file_in(folder: Any, part: str | None = None) -> Any:
    """One graph of a quantized folder, by default its decoder. Anything else is returned as is."""
    files = quantized_files(Path(folder)) if isinstance(folder, str | os.PathLike) else {}
    if part and files and part not in files:
        raise ModelError(f"{folder} has no graph {part!r}, only {listing(files)}.")
    return files[part or [*files][-1]] if files else folder


def _is_transformers_model(model: object) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def first_item(data: Any) -> tuple[Any, Any]:
    """The innermost first item of the data, and the data, of which an iterator has lost nothing."""
    first = data
    if isinstance(data, Iterator):
        first = list(islice(data, 1))
        data = chain(first, data)
    while _is_sequence(first) and len(first):
        # A text in a list is no path to look into, unless it is named like a file of arrays.
        is_text = isinstance(first[0], str) and not first[0].endswith((".npy", ".npz", ".tfrecord"))
        first = {"text": first[0]} if is_text else first[0]
    return first, data


def _is_sequence(data: Any) -> bool:
    is_one_item = isinstance(data, str | bytes | Mapping) or hasattr(data, "ndim")
    return hasattr(data, "__getitem__") and hasattr(data, "__len__") and not is_one_item


def is_prepared(first: Any) -> bool:
    """Whether data that starts with this item surely needs no tokenizer or processor."""
    if isinstance(first, str | os.PathLike):
        return holds_arrays(Path(first))
    return isinstance(first, Mapping) and not _PREPARED_KEYS.isdisjoint(first)


def _is_raw(first: Any) -> bool:
    """Whether data that starts with this item surely needs one."""
    # A model of the user's own may take a tensor by a name such as `image`.
    fields = first.items() if isinstance(first, Mapping) else ()
    has_raw_key = any(key in (*_RAW_KEYS, *PARTS) and not hasattr(x, "ndim") for key, x in fields)
    is_raw_kind = first is None or isinstance(first, str | os.PathLike | Image.Image)
    return (has_raw_key or is_raw_kind) and not is_prepared(first)
