"""Infers a module's inputs from its data and its `forward`, and names its outputs."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import InputSpec, Source, is_structure, to_numpy
from eightfold.data.array_files import LABEL_NAMES
from eightfold.data.paths import open_path
from eightfold.data.photos import PhotoFolder
from eightfold.errors import DataError, listing
from eightfold.frontends.eager.conditions import Condition

Feeds = dict[str, Array]

_LABELS = LABEL_NAMES[:2]
_Kind = inspect.Parameter
_CHANNELS_FIRST = [InputSpec("photo", np.dtype(np.float32), (None, 3, None, None))]


@dataclass(frozen=True)
class Fixed:
    """Marks a number in a batch as a constant argument, so that it does not become an input."""

    value: Any


def _is_setting(given: Any) -> bool:
    return given is None or isinstance(given, bool | str | Fixed)


def _is_text(given: Any) -> bool:
    if isinstance(given, list | tuple) and given:
        return _is_text(given[0])
    return isinstance(given, str) or (isinstance(given, np.ndarray) and given.dtype.kind in "SU")


class Parameters:
    """The parameters of a module's `forward`. Binds data items to them."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        every = inspect.signature(forward).parameters.values()
        named = [x for x in every if x.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self.names = [x.name for x in named]
        self.positional = [x.name for x in named if x.kind is not _Kind.KEYWORD_ONLY]
        self.required = [x.name for x in named if x.default is _Kind.empty]
        self._takes_more = any(x.kind is _Kind.VAR_POSITIONAL for x in every)

    def bind(self, item: Any) -> tuple[dict[str, Any], type | None]:
        """An item's inputs by name, and `dict` or `list` if `forward` takes them packed."""
        takes_one = len(self.required) == 1
        if isinstance(item, Mapping):
            arrays = self._arrays(item)
            given = {k: x for k, x in arrays.items() if k not in _LABELS or k in self.required}
            is_packed = takes_one and self.required[0] not in given
            if not is_packed and (missing := [x for x in self.required if x not in item]):
                raise DataError(f"The data lacks {listing(missing)}, which `forward` needs.")
            order = sorted(given, key=lambda k: [*self.names, k].index(k))
            # A lone array is the single argument whatever its key, as in a .npz file.
            return {k: given[k] for k in order}, dict if is_packed and order[1:] else None
        parts = list(item) if is_structure(item) else [item]
        if isinstance(parts[0], Mapping):
            return self.bind(parts[0])
        if is_structure(parts[0]) and takes_one and len(self.positional) == 1:
            return {f"{self.names[0]}_{at}": x for at, x in enumerate(parts[0])}, list
        parts = list(parts[0]) if is_structure(parts[0]) else self.without_labels(parts)
        more = [f"input_{at}" for at in range(len(self.positional), len(parts))]
        names = self.positional + more if self._takes_more else self.positional
        if not len(self.required) <= len(parts) <= len(names):
            raise DataError(
                f"The data has {len(parts)} arrays in each batch, but `forward` takes "
                f"{listing(self.names)}. Give a dict by name, or the inputs in order."
            )
        return dict(zip(names, parts, strict=False)), None

    def settings(self, item: Any) -> dict[str, Any]:
        """The item's non-tensor keyword arguments, which become constants in the export."""
        if not isinstance(item, Mapping):
            return self.settings(item[0]) if is_structure(item) else {}
        given = {k: x for k, x in item.items() if _is_setting(x) and k not in _LABELS}
        kept = {k: x for k, x in given.items() if k in self.names or not _is_text(x)}
        return {k: x.value if isinstance(x, Fixed) else x for k, x in kept.items()}

    def _arrays(self, item: Any) -> Any:
        """The item without non-tensor arguments, and without unused text such as file names."""
        if isinstance(item, Mapping):
            rest = {k: x for k, x in item.items() if k in self.names or not _is_text(x)}
            rest = {k: x for k, x in rest.items() if not _is_setting(x)}
            return rest if len(rest) < len(item) else item
        is_nested = is_structure(item) and isinstance(item[0], Mapping)
        if is_nested and (first := self._arrays(item[0])) is not item[0]:
            return (first, *item[1:])
        return item

    def without_labels(self, parts: list[Any]) -> list[Any]:
        """Drop the last part if it holds class labels, or `forward` has no parameter for it."""
        if len(parts) <= max(len(self.required), 1):
            return parts
        name = self.positional[len(parts) - 1 : len(parts)]
        last = to_numpy(parts[-1][:1] if getattr(parts[-1], "shape", ()) else parts[-1])
        are_classes = last.dtype.kind in "iu" and last.size == 1
        has_place = name[0] not in LABEL_NAMES if name else self._takes_more
        return parts if has_place and not are_classes else parts[:-1]

    def adapted(self, data: Any) -> Any:
        """Convert a module's data, such as a Dataset or a DataLoader, to feeds for its graph."""
        photos = open_path(Path(data)) if isinstance(data, str | os.PathLike) else data
        if isinstance(photos, PhotoFolder):
            return Source(lambda inputs: photos.read(inputs or _CHANNELS_FIRST), len(photos))
        if _is_a(data, "Dataset"):
            samples = Source.of(data)
            batches = Source(lambda inputs: map(_as_batch, samples.read(inputs)), samples.length)
            return self._for_the_graph(batches)
        if isinstance(data, tuple) and all(hasattr(part, "shape") for part in data):
            inputs = self.bind(data)[0]
            return (inputs, data[-1]) if len(inputs) < len(data) else inputs
        if isinstance(data, Mapping) and (table := self._arrays(data)) is not data:
            parts, settings = Source.of(table), {k: x for k, x in data.items() if _is_setting(x)}
            return Source(
                lambda inputs: (x if inputs else x | settings for x in parts.read(inputs))
            )
        is_stream = isinstance(data, Iterator) or _is_a(data, "DataLoader")
        if is_stream or (isinstance(data, list) and any(self._arrays(x) is not x for x in data)):
            return self._for_the_graph(Source.of(data))
        return data

    def _for_the_graph(self, source: Source) -> Source:
        """Drop non-tensor arguments from the items, except while the inputs are inferred."""

        def read(inputs: Any) -> Any:
            items = source.items_for(inputs)
            return map(self._arrays, items) if inputs else items

        return Source(read, source.length)


def _is_a(data: Any, kind: str) -> bool:
    return any(base.__name__ == kind for base in type(data).__mro__)


def _as_batch(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return {name: _as_batch(part) for name, part in sample.items()}
    return list(map(_as_batch, sample)) if is_structure(sample) else to_numpy(sample)[None]


@dataclass(frozen=True)
class Signature:
    """The inputs of an exported module, and how to pass them to its `forward`.

    Attributes:
        samples: Small batches of the data that differ on each dynamic axis. The first is traced.
        positional: How many of the inputs go to `forward` by position.
        packing: `dict` or `list`, if they all go to it as one argument.
        settings: The other keywords, which are no tensors.
        shapes: Each set of shapes that the data has, at the samples' batch size.
        limits: The conditions that the file enforces, once a trace on real data has found them.
    """

    inputs: tuple[InputSpec, ...]
    samples: tuple[Feeds, ...]
    positional: int
    packing: type | None
    settings: dict[str, Any]
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
    limits: tuple[Condition, ...] | None = None

    @classmethod
    def of(cls, parameters: Parameters, source: Source) -> Signature:
        """Infer the inputs from data. The batch axis and axes that vary become dynamic."""
        seen: dict[tuple[Any, ...], Feeds] = {}
        settings, every = None, []
        for item in source.read(None):
            given, packing = parameters.bind(item)
            if settings not in (None, own := parameters.settings(item)):
                raise DataError(
                    f"The batches differ in arguments that are no tensors, which a file must fix: "
                    f"{settings} and {own}. Give every batch the same."
                )
            settings = own
            feeds = {name: _array(name, x) for name, x in given.items()}
            shapes = tuple((name, x.shape[1:]) for name, x in feeds.items())
            if shapes not in seen:
                rows = _rows(feeds, 2)
                every.append({name: x.shape for name, x in rows.items()})
                # Keep a later sample too if it has fewer axes of size 1, which suits tracing.
                fewest = min(map(_count_of_ones, filter(None, seen.values())), default=0)
                seen[shapes] = rows if len(seen) < 4 or _count_of_ones(rows) < fewest else {}
        if not seen:
            raise DataError("The data holds no samples. Pass about 100 real inputs.")
        if len({tuple((name, len(shape)) for name, shape in each) for each in seen}) > 1:
            raise DataError(f"The batches differ in their inputs or ranks: {listing(seen, 2)}.")
        # Trace the sample with the fewest axes of size 1, since exporters make those static.
        kept = sorted(filter(None, seen.values()), key=_count_of_ones)
        batched, inputs = _batched(feeds), []
        for at, (name, x) in enumerate(kept[0].items()):
            sizes = zip(*(each[at][1] for each in seen), strict=True)
            shape = [n[0] if len(set(n)) == 1 else None for n in sizes]
            first = [None if name in batched or None in shape else n for n in x.shape[:1]]
            inputs.append(InputSpec(name, x.dtype, (*first, *shape)))
        # Inputs go by position until the first name that is not the next positional parameter.
        expected = [*parameters.positional, *(f"input_{at}" for at in range(len(inputs)))]
        leading = zip(feeds, expected, strict=False)
        count = next((at for at, (a, b) in enumerate(leading) if a != b), len(inputs))
        # A lone array whose name `forward` does not know is passed as the first argument.
        is_lone = len(inputs) == 1 and inputs[0].name not in parameters.names
        count = max(count, is_lone and bool(parameters.positional))
        samples = kept[0], _rows(kept[-1], 3)
        return cls(tuple(inputs), samples, count, packing, settings or {}, tuple(every))

    def without_data(self) -> Signature:
        """A copy with synthetic samples, so that a saved model holds none of the user's data."""
        samples = tuple({name: _made_up(x) for name, x in each.items()} for each in self.samples)
        return dataclasses.replace(self, samples=samples)

    def call(self, model: Any, tensors: Mapping[str, Any], is_tensor: Any) -> dict[str, Any]:
        """Call the model and return its output tensors by name, dropping non-tensor outputs."""
        ordered = [(spec.name, tensors[spec.name]) for spec in self.inputs]
        if self.packing:
            is_dict = self.packing is dict
            result = model(dict(ordered) | self.settings if is_dict else [x for _, x in ordered])
        else:
            args = [x for _, x in ordered[: self.positional]]
            result = model(*args, **dict(ordered[self.positional :]), **self.settings)
        outputs = dict(_leaves(result, "", is_tensor))
        return {f"{name}_out" if name in tensors else name: x for name, x in outputs.items()}


def _array(name: str, given: Any) -> Array:
    array = to_numpy(given)
    if array.dtype.kind not in "biuf":
        raise DataError(f"The input {name!r} holds {array.dtype.name}, where a file takes numbers.")
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _made_up(array: Array) -> Array:
    """A synthetic array like `array`: positive, and valid as an index, a mask or a length."""
    if array.dtype.kind == "f":
        return np.random.default_rng(0).uniform(0.1, 0.9, array.shape).astype(array.dtype)
    # Fill a boolean mask with its first value, which means "unmasked" in either convention.
    deciding = array.flat[:1] if array.dtype.kind == "b" else array
    return np.full_like(array, deciding.any())


def _batched(feeds: Feeds) -> set[str]:
    """The names of the inputs that have a batch axis, unlike a causal mask."""
    size = next((x.shape[:1] for x in feeds.values() if x.ndim), None)
    return {name for name, x in feeds.items() if x.shape[:1] == size}


def _rows(feeds: Feeds, count: int) -> Feeds:
    batched = _batched(feeds)
    return {
        name: x.take(range(count), axis=0, mode="wrap") if name in batched else x.copy()
        for name, x in feeds.items()
    }


def _count_of_ones(feeds: Feeds) -> int:
    return sum(x.shape.count(1) for x in feeds.values())


def _leaves(item: Any, name: str, is_tensor: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(item, "_asdict") or dataclasses.is_dataclass(item):
        item = item._asdict() if isinstance(item, tuple) else vars(item)  # type: ignore[attr-defined]
    if is_tensor(item):
        yield name or "output", item
    elif isinstance(item, Mapping):
        for key, part in item.items():
            yield from _leaves(part, f"{name}.{key}" if name else str(key), is_tensor)
    elif isinstance(item, Sequence) and not isinstance(item, str):
        for at, part in enumerate(item):
            yield from _leaves(part, f"{name or 'output'}_{at}", is_tensor)
