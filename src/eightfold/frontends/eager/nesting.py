"""Names the tensors inside nested lists, tuples and dicts, and puts them back in their places."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eightfold.data import is_structure


@dataclass(frozen=True)
class Slot:
    """The place of one of the file's inputs, in an argument of `forward`."""

    name: str


def is_nested(item: Any) -> bool:
    """Whether `item` holds tensors, and is not itself one that is written out in numbers."""
    if not is_structure(item):
        return isinstance(item, Mapping)
    return any(part is None or hasattr(part, "shape") or is_nested(part) for part in item)


def flattened(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments' tensors by input name, and the arguments with a `Slot` for each tensor."""
    tensors = {}

    def slotted(item: Any, name: str) -> Any:
        if isinstance(item, Mapping):
            return {key: slotted(part, f"{name}.{key}") for key, part in item.items()}
        if is_nested(item):
            return _like(item, [slotted(part, f"{name}_{at}") for at, part in enumerate(item)])
        if item is None or isinstance(item, bool | str):
            return item
        tensors[name] = item
        return Slot(name)

    return tensors, {name: slotted(item, name) for name, item in arguments.items()}


def filled(item: Any, tensors: Mapping[str, Any]) -> Any:
    """The inverse of `flattened`. Its containers are new, since `forward` may write to them."""
    if isinstance(item, Slot):
        return tensors[item.name]
    if isinstance(item, dict):
        return {key: filled(part, tensors) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return _like(item, [filled(part, tensors) for part in item])
    return item


def _like(sequence: Any, parts: list[Any]) -> Any:
    return sequence._make(parts) if hasattr(sequence, "_make") else type(sequence)(parts)


def named_outputs(
    item: Any, is_tensor: Callable[[Any], bool], name: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield each tensor of a module's result, with its name in the file."""
    if hasattr(item, "_asdict") or dataclasses.is_dataclass(item):
        item = item._asdict() if isinstance(item, tuple) else vars(item)  # type: ignore[attr-defined]
    if is_tensor(item):
        yield name or "output", item
    elif isinstance(item, Mapping):
        for key, part in item.items():
            yield from named_outputs(part, is_tensor, f"{name}.{key}" if name else str(key))
    elif isinstance(item, Sequence) and not isinstance(item, str):
        for at, part in enumerate(item):
            yield from named_outputs(part, is_tensor, f"{name or 'output'}_{at}")
