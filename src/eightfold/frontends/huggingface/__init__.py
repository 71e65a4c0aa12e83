"""The front end for Hugging Face models. This module recognizes them without importing PyTorch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from eightfold.data.paths import holds_arrays
from eightfold.errors import ModelError, listing
from eightfold.frontends.huggingface.folder import PARTS, quantized_files

_HUB_NAME = re.compile(r"hf:[/\\]+(.*)")  # A `Path` keeps only one of the two slashes.
_RAW_KEYS = {"audio", "image", "messages", "prompt", "role", "sentence", "text"}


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
        is_ours = _is_transformers_model(model) and _is_raw(data)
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


def _is_raw(data: Any) -> bool:
    """Whether the data needs a tokenizer or a processor first."""
    if isinstance(data, str | os.PathLike):
        return not holds_arrays(Path(data))
    if isinstance(data, list | tuple):
        return bool(data) and _is_raw(data[0])
    keys = data if isinstance(data, Mapping) else getattr(data, "column_names", None) or ()
    is_tokenized = "input_ids" in keys or "pixel_values" in keys
    has_raw_key = not is_tokenized and not {*_RAW_KEYS, *PARTS}.isdisjoint(keys)
    return data is None or isinstance(data, Image.Image) or has_raw_key
