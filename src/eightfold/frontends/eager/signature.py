"""Infers a module's inputs from its data and its `forward`, and names its outputs."""

from __future__ import annotations

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import InputSpec, Source, is_structure, to_numpy
from eightfold.data.array_files import LABEL_NAMES
from eightfold.data.paths import open_path
from eightfold.data.photos import PhotoFolder
from eightfold.data.sources import Feeds as Calls
from eightfold.errors import DataError, listing
from eightfold.frontends.eager.conditions import Condition
from eightfold.frontends.eager.detectors import IMAGES, OneImage, images_in, one_by_one
from eightfold.frontends.eager.nesting import filled, flattened, is_nested, named_outputs
from eightfold.frontends.eager.samples import Batching, Feeds, Shapes, inputs_and_samples, made_up
from eightfold.frontends.eager.states import call_with_states

_LABELS = LABEL_NAMES[:2]
_EMPTY_CACHE = "Give an empty cache as tensors of length 0."
_LIST = re.compile(r"[\w.]*\b(list|tuple|sequence)\b", re.IGNORECASE)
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
    """The parameters of a module's `forward`. Binds data items to them.

    Args:
        states: The names of the inputs that stand for buffers, which `forward` does not take.
    """

    def __init__(self, forward: Callable[..., Any], states: Collection[str] = ()) -> None:
        every = inspect.signature(forward).parameters.values()
        named = [x for x in every if x.kind not in (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)]
        self.names = [x.name for x in named]
        self.positional = [x.name for x in named if x.kind is not _Kind.KEYWORD_ONLY]
        self.required = [x.name for x in named if x.default is _Kind.empty]
        self._takes_more = any(x.kind is _Kind.VAR_POSITIONAL for x in every)
        self._lists = {x.name for x in named if _LIST.match(_annotation(x))}
        self._states = set(states) - set(self.names)

    def bind(self, item: Any) -> tuple[dict[str, Any], type | None]:
        """An item's arguments by name, and their container if `forward` takes them packed."""
        takes_one = len(self.required) == 1
        if isinstance(item, OneImage):
            return item, OneImage
        if isinstance(item, Mapping):
            arrays = self._arrays(item)
            given = {k: x for k, x in arrays.items() if k not in _LABELS or k in self.required}
            given = {k: x for k, x in given.items() if k not in self._states}
            is_packed = takes_one and self.required[0] not in given
            if not is_packed and (missing := [x for x in self.required if x not in item]):
                raise DataError(f"The data lacks {listing(missing)}, which `forward` needs.")
            order = sorted(given, key=lambda k: [*self.names, k].index(k))
            # A lone array is the single argument whatever its key, as in a .npz file.
            return {k: given[k] for k in order}, dict if is_packed and order[1:] else None
        parts = list(item) if is_structure(item) else [item]
        is_pair = self._is_inputs_and_labels(parts)
        if is_pair and isinstance(parts[0], Mapping):
            return self.bind(parts[0])
        if takes_one and len(self.positional) == 1 and is_structure(item):
            is_list = len(parts) > 2 or self.names[0] in self._lists
            if is_pair or is_list:
                packed = enumerate(parts[0] if is_pair else parts)
                return {f"{self.names[0]}_{at}": x for at, x in packed}, list
        parts = list(parts[0]) if is_pair else self.without_labels(parts)
        more = [f"input_{at}" for at in range(len(self.positional), len(parts))]
        names = self.positional + more if self._takes_more else self.positional
        if not len(self.required) <= len(parts) <= len(names):
            raise DataError(
                f"The data has {len(parts)} arrays in each batch, but `forward` takes "
                f"{listing(self.names)}. Give a dict by name, or the inputs in order."
            )
        return dict(zip(names, parts, strict=False)), None

    def _is_inputs_and_labels(self, parts: list[Any]) -> bool:
        """Whether the first part holds all the inputs, and is not just a nested first argument."""
        first = parts[0]
        if isinstance(first, Mapping):
            return len(self.required) < 2 or set(self.required) <= set(first) or len(parts) < 2
        if not is_structure(first):
            return False
        if len(self.positional) == 1:  # A list of pairs is one argument, such as a cache.
            return len(parts) == 1 or not all(map(is_structure, parts)) or not self._lists
        fits = len(self.required) <= len(first) <= len(self.positional) or self._takes_more
        return fits and self._lists.isdisjoint(self.positional[:1])

    def settings(self, item: Any) -> dict[str, Any]:
        """The item's non-tensor keyword arguments, which become constants in the export."""
        if not isinstance(item, Mapping):
            is_pair = is_structure(item) and self._is_inputs_and_labels(list(item))
            return self.settings(item[0]) if is_pair else {}
        given = {k: x for k, x in item.items() if _is_setting(x) and k not in _LABELS}
        kept = {k: x for k, x in given.items() if k in self.names or not _is_text(x)}
        return {k: x.value if isinstance(x, Fixed) else x for k, x in kept.items()}

    def _arrays(self, item: Any) -> Any:
        """The item without non-tensor arguments, and without unused text such as file names."""
        if isinstance(item, Mapping):
            rest = {k: x for k, x in item.items() if k in self.names or not _is_text(x)}
            rest = {k: x for k, x in rest.items() if not _is_setting(x)}
            return rest if len(rest) < len(item) else item
        return item

    def _flat(self, item: Any) -> Any:
        """The item as the graph takes it: only tensors, with the nested ones under their names."""
        if isinstance(item, Mapping):
            arrays = self._arrays(item)
            nested = {k: x for k, x in arrays.items() if is_nested(x) and k not in _LABELS}
            rest = {k: x for k, x in arrays.items() if k not in nested}
            return flattened(nested)[0] | rest if nested else arrays
        if not is_structure(item):
            return item
        if isinstance(item[0], Mapping) and self._is_inputs_and_labels(list(item)):
            return item if (first := self._flat(item[0])) is item[0] else (first, *item[1:])
        with suppress(DataError):  # The item may list the file's inputs, and not the arguments.
            given, packing = self.bind(item)
            if packing or any(map(is_nested, given.values())):
                is_labelled = len(item) > 1 and not any(item[-1] is x for x in given.values())
                feeds = flattened(given)[0]
                return (feeds, item[-1]) if is_labelled else feeds
        return item

    def without_labels(self, parts: list[Any]) -> list[Any]:
        """Drop the last part if it holds class labels, or `forward` has no parameter for it."""
        if len(parts) <= max(len(self.required), 1):
            return parts
        name = self.positional[len(parts) - 1 : len(parts)]
        has_place = name[0] not in LABEL_NAMES if name else self._takes_more
        if is_nested(parts[-1]):
            return parts if has_place else parts[:-1]
        last = to_numpy(parts[-1][:1] if getattr(parts[-1], "shape", ()) else parts[-1])
        are_classes = last.dtype.kind in "iu" and last.size == 1
        return parts if has_place and not are_classes else parts[:-1]

    def adapted(self, data: Any, is_detector: bool = False) -> Any:
        """Convert a module's data, such as a Dataset or a DataLoader, to feeds for its graph."""
        photos = open_path(Path(data)) if isinstance(data, str | os.PathLike) else data
        is_stream = isinstance(data, Iterator) or _is_a(data, "DataLoader")
        if isinstance(photos, PhotoFolder):
            data = Source(lambda inputs: photos.read(inputs or _CHANNELS_FIRST), len(photos))
        elif is_stream:
            data = Source.of(data)
        if is_detector or self._is_for_a_detector(data):
            return one_by_one(Source.of(data))
        if isinstance(data, Calls):
            return Calls(self._for_the_graph(data.calls))
        if _is_a(data, "Dataset") and not is_stream:
            samples = Source.of(data)
            batches = Source(lambda inputs: map(_as_batch, samples.read(inputs)), samples.length)
            return self._for_the_graph(batches)
        if isinstance(data, tuple) and all(hasattr(part, "shape") for part in data):
            inputs = self.bind(data)[0]
            return (inputs, data[-1]) if len(inputs) < len(data) else inputs
        if isinstance(data, Mapping) and self._flat(data) is not data:
            return self._from_table(data)
        if is_stream or (isinstance(data, list) and any(self._flat(x) is not x for x in data)):
            return self._for_the_graph(Source.of(data))
        return data

    def _is_for_a_detector(self, data: Any) -> bool:
        # A Dataset's pair of an image and its mask looks like a list of two images.
        if self.required != [IMAGES] or (_is_a(data, "Dataset") and IMAGES not in self._lists):
            return False
        first = next(iter(Source.of(data).read(None)), None)
        return len(images_in(first, IMAGES in self._lists)) > 0

    def _from_table(self, table: Mapping[str, Any]) -> Source:
        """The batches of a dict that also holds settings, or nested arguments."""
        arrays, settings = self._arrays(table), {k: x for k, x in table.items() if _is_setting(x)}
        lengths = {len(x) for x in arrays.values() if getattr(x, "shape", ())}

        def is_column(name: str, x: Any) -> bool:
            """Whether `x` has a row for each sample, as a list of equal arrays may."""
            if not is_nested(x) or name in _LABELS:
                return True
            is_even = isinstance(x, list) and len({getattr(row, "shape", id(row)) for row in x}) < 2
            return is_even and lengths <= {len(x)} and name not in self._lists

        def read(inputs: Any) -> Iterator[Any]:
            if inputs:
                names = {*(spec.name for spec in inputs), *_LABELS}
                columns = {k: x for k, x in arrays.items() if k in names}
            else:
                columns = {k: x for k, x in arrays.items() if is_column(k, x)}
            tensors, nesting = flattened({k: x for k, x in arrays.items() if k not in columns})
            for part in Source.of(columns | tensors).read(inputs):
                own = {k: x for k, x in part.items() if k not in tensors}
                yield part if inputs else own | filled(nesting, part) | settings

        return Source(read)

    def _for_the_graph(self, source: Source) -> Source:
        """Flatten the items, except while the inputs are inferred."""

        def read(inputs: Any) -> Any:
            items = source.items_for(inputs)
            return map(self._flat, items) if inputs else items

        return Source(read, source.length)


def _annotation(parameter: inspect.Parameter) -> str:
    given = parameter.annotation
    return given.__name__ if given in (list, tuple) else str(given)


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
        positional: How many of the arguments go to `forward` by position.
        packing: `dict` or `list` if they all go to it as one argument, or a detector's `OneImage`.
        settings: The other keywords, which are no tensors.
        shapes: Each set of shapes that the data has, at the samples' batch size.
        limits: The conditions that the file enforces, once a trace on real data has found them.
        nesting: The arguments with a `Slot` for each input, if any is a list, a tuple or a dict.
        states: The paths of the buffers that the last inputs stand for.
        has_only_single_samples: Whether every batch of the data is a batch of one.
    """

    inputs: tuple[InputSpec, ...]
    samples: tuple[Feeds, ...]
    positional: int
    packing: type | None
    settings: dict[str, Any]
    shapes: tuple[Shapes, ...] = ()
    limits: tuple[Condition, ...] | None = None
    nesting: dict[str, Any] | None = None
    states: tuple[str, ...] = ()
    has_only_single_samples: bool = False

    @classmethod
    def of(
        cls, parameters: Parameters, source: Source, batching: Batching = Batching.ANY
    ) -> Signature:
        """Infer the inputs from data. Axes that vary become dynamic, and so may the batch axis."""
        first: list[Any] = []
        sizes = set()

        def calls() -> Iterator[Feeds]:
            for item in source.read(None):
                given, packing = parameters.bind(item)
                tensors, nesting = flattened(given)
                first.extend([] if first else [parameters.settings(item), nesting, packing])
                _require_same(first[0], parameters.settings(item), "arguments that are no tensors")
                _require_same(first[1], nesting, "their inputs")
                feeds = {name: _array(name, x) for name, x in tensors.items()}
                sizes.update([len(x) for x in feeds.values() if x.ndim][:1])
                yield feeds

        inputs, samples, shapes = inputs_and_samples(calls(), batching)
        settings, nesting, packing = first
        # Arguments go by position until the first name that is not the next positional parameter.
        expected = [*parameters.positional, *(f"input_{at}" for at in range(len(nesting)))]
        leading = zip(nesting, expected, strict=False)
        count = next((at for at, (a, b) in enumerate(leading) if a != b), len(nesting))
        # A lone argument whose name `forward` does not know is passed as the first.
        is_lone = len(nesting) == 1 and next(iter(nesting)) not in parameters.names
        count = max(count, is_lone and bool(parameters.positional))
        nesting = None if list(nesting) == [spec.name for spec in inputs] else nesting
        found = cls(inputs, samples, count, packing, settings, shapes, nesting=nesting)
        are_single = sizes == {1} and batching is Batching.ANY
        return dataclasses.replace(found, has_only_single_samples=are_single)

    @property
    def is_plain(self) -> bool:
        """Whether each input of the file is one argument of `forward`."""
        return not (self.packing or self.nesting or self.states)

    def for_one_sample(self) -> Signature:
        """This signature with its batch fixed at one."""
        batched = Batching.ONE.axes(self.samples[0])
        inputs = tuple(
            dataclasses.replace(x, shape=(1, *x.shape[1:])) if x.name in batched and x.shape else x
            for x in self.inputs
        )
        samples = tuple(Batching.ONE.rows(each, 1) for each in self.samples)
        return dataclasses.replace(
            self, inputs=inputs, samples=samples, has_only_single_samples=False
        )

    def without_data(self) -> Signature:
        """A copy with synthetic samples, so that a saved model holds none of the user's data."""
        return dataclasses.replace(self, samples=tuple(map(made_up, self.samples)))

    def call(self, model: Any, tensors: Mapping[str, Any], is_tensor: Any) -> dict[str, Any]:
        """Call the model and return its output tensors by name, and then its new states."""
        forward = partial(self._forward, model, tensors)
        result, states = call_with_states(model, self.states, tensors, forward)
        outputs = named_outputs(result, is_tensor)
        return {f"{name}_out" if name in tensors else name: x for name, x in outputs} | states

    def _forward(self, model: Any, tensors: Mapping[str, Any]) -> Any:
        own = self.inputs[: len(self.inputs) - len(self.states)]
        given = filled(self.nesting, tensors) or {x.name: tensors[x.name] for x in own}
        if self.packing is OneImage:
            result = model([given[IMAGES][0]])
            return result[0] if isinstance(result, list) and len(result) == 1 else result
        if self.packing:
            return model(given | self.settings if self.packing is dict else [*given.values()])
        keywords = dict([*given.items()][self.positional :])
        return model(*[*given.values()][: self.positional], **keywords, **self.settings)


def _require_same(first: dict[str, Any], later: dict[str, Any], what: str) -> None:
    if names := [k for k in first | later if first.get(k, ...) != later.get(k, ...)]:
        shown = ({k: each[k] for k in names if k in each} for each in (first, later))
        raise DataError(
            "The batches differ in {}, which a file must fix: {} and {}. ".format(what, *shown)
            + f"Give every batch the same. {_EMPTY_CACHE}"
        )


def _array(name: str, given: Any) -> Array:
    array = to_numpy(given)
    if array.dtype.kind not in "biuf":
        raise DataError(f"The input {name!r} holds {array.dtype.name}, where a file takes numbers.")
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
