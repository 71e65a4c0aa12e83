"""Turns whatever the user passed as data into items that can be read again and again."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eightfold.data import array_files
from eightfold.data.photos import PhotoFolder
from eightfold.data.spec import InputSpec, to_numpy
from eightfold.data.spool import Spool
from eightfold.errors import DataError, listing
from eightfold.files import read_head

Inputs = Sequence[InputSpec] | None

# Arrays are cut into batches of about this many numbers, which bounds the activations' memory.
_BATCH_ELEMENTS = 200_000
_LARGEST_BATCH = 64
_ELEMENTS_PER_TOKEN = 256


@dataclass(frozen=True)
class Source:
    """Yields items: an array, a dict by input name, or a sequence, each perhaps with labels.

    `read` takes the model's inputs, or `None` while a subclassed Keras model's are still unknown.
    """

    read: Callable[[Inputs], Iterable[Any]]
    length: int | None = None

    @staticmethod
    def of(data: Any) -> Source:
        for recognises, opened in _KINDS:
            if recognises(data):
                return opened(data)
        raise DataError(
            f"A {type(data).__name__} is not data. Pass an array, a dict of arrays by input name, "
            "an iterable of batches, or the path of a file or folder of samples."
        )


def is_array(item: Any) -> bool:
    return hasattr(item, "shape") and hasattr(item, "__array__")


def _is_table(data: Any) -> bool:
    return is_array(data) or isinstance(data, Mapping)


def _from_table(table: Any, labels: Any = None) -> Source:
    """Arrays that hold all the samples along their first axis."""
    by_name = table if isinstance(table, Mapping) else {None: table}
    columns = {name: _sliceable(column) for name, column in by_name.items()}
    labels = None if labels is None else _sliceable(labels)

    def item(rows: Any) -> Any:
        part = {name: to_numpy(c[rows] if c.shape else c) for name, c in columns.items()}
        inputs = part.get(None, part)
        return inputs if labels is None else (inputs, to_numpy(labels[rows]))

    def read(inputs: Inputs) -> Iterator[Any]:
        specs = {None: inputs[0], **{spec.name: spec for spec in inputs}} if inputs else {}
        known = [(specs[name], tuple(c.shape)) for name, c in columns.items() if name in specs]
        lengths = {name or "inputs": c.shape[0] for name, c in columns.items() if c.shape}
        if not lengths or (known and all(spec.lacks_batch_axis(s) for spec, s in known)):
            yield item(...)
            return
        if labels is not None:
            lengths["labels"] = labels.shape[0] if labels.shape else 1
        if len(set(lengths.values())) > 1:
            raise DataError(f"The arrays hold different numbers of samples: {lengths}.")
        count = max(lengths.values())
        if known and all(spec.has_extra_axis(shape) for spec, shape in known):
            yield from map(item, range(count))
            return
        step = _batch_size(columns.values())
        yield from (item(slice(start, start + step)) for start in range(0, count, step))

    return Source(read)


def _sliceable(column: Any) -> Any:
    return column if isinstance(column, array_files.LazyArray) else to_numpy(column)


def _batch_size(columns: Iterable[Any]) -> int:
    cost = sum(
        math.prod(c.shape[1:]) * (_ELEMENTS_PER_TOKEN if c.dtype.kind == "i" else 1)
        for c in columns
    )
    return max(1, min(_LARGEST_BATCH, _BATCH_ELEMENTS // max(cost, 1)))


def _from_list(items: Sequence[Any]) -> Source:
    def read(inputs: Inputs) -> Iterable[Any]:
        if inputs and len(inputs) > 1 and items and _lists_inputs(items):
            raise DataError(
                "A list of arrays is ambiguous for a model with several inputs. Pass a dict of "
                f"arrays with the keys {listing(spec.name for spec in inputs)}."
            )
        return items

    return Source(read, len(items))


def _lists_inputs(items: Sequence[Any]) -> bool:
    is_labelled_list = isinstance(items, tuple) and len(items) == 2 and is_array(items[1])
    return is_labelled_list or all(map(is_array, items))


def _from_iterator(items: Iterable[Any]) -> Source:
    spool = Spool(iter(items))
    return Source(lambda inputs: spool)


def _from_callable(make: Callable[[], Any]) -> Source:
    def read(inputs: Inputs) -> Iterable[Any]:
        made = make()
        return made if isinstance(made, Iterator) else Source.of(made).read(inputs)

    return Source(read)


def _from_reader(reader: Any) -> Source:
    return _from_iterator(iter(reader.get_next, None))


def _without_sample_weights(item: Any) -> Any:
    return item[:2] if isinstance(item, tuple) and len(item) == 3 else item


def _from_py_dataset(dataset: Any) -> Source:
    count = dataset.num_batches
    if count is None:
        raise DataError("This PyDataset never ends. Pass a finite one: 100 samples are enough.")
    return Source(lambda _: (_without_sample_weights(dataset[i]) for i in range(count)), count)


def _from_tf_data(dataset: Any) -> Source:
    count = int(dataset.cardinality())
    if count == -1:
        raise DataError("This tf.data dataset repeats for ever. Pass dataset.take(n).")

    def read(inputs: Inputs) -> Iterable[Any]:
        items = dataset.as_numpy_iterator()
        return items if inputs and len(inputs) > 1 else map(_without_sample_weights, items)

    return Source(read, count if count >= 0 else None)


def _from_iterable(items: Iterable[Any]) -> Source:
    try:
        length = len(items) if isinstance(items, Sized) else None
    except TypeError:  # A DataLoader over a stream has `__len__`, but no length.
        length = None
    return Source(lambda inputs: items, length)


def _from_path(location: str | os.PathLike[str]) -> Source:
    path = Path(location)
    if not path.is_dir():
        return _from_file(path)
    files = [file for file in array_files.visible_files(path) if file.suffix.lower() in _FILE_TYPES]
    if not files:
        return Source.of(PhotoFolder(path))

    def read(inputs: Inputs) -> Iterator[Any]:
        for file in files:
            yield from _from_file(file).read(inputs)

    return Source(read)


def _from_file(path: Path) -> Source:
    opened = _FILE_TYPES.get(path.suffix.lower())
    if opened is None:
        read_head(path, DataError)
        raise DataError(
            f"{path} is not a kind of data that Eightfold reads. Use one of "
            f"{listing(_FILE_TYPES)}, a folder of those, or a folder of photos."
        )
    return opened(path)


def _from_npz(path: Path) -> Source:
    archive = array_files.Archive(path)
    return Source(lambda inputs: _from_table(*archive.columns(inputs)).read(inputs))


_FILE_TYPES: dict[str, Callable[[Path], Source]] = {
    ".npy": lambda path: _from_table(array_files.MappedArray(path)),
    ".npz": _from_npz,
}

_KINDS: list[tuple[Callable[[Any], bool], Callable[[Any], Source]]] = [
    (lambda data: isinstance(data, Source), lambda source: source),
    (lambda data: isinstance(data, str | os.PathLike), _from_path),
    (lambda data: isinstance(data, PhotoFolder), lambda photos: Source(photos.read, len(photos))),
    (_is_table, _from_table),
    (
        lambda data: isinstance(data, tuple) and len(data) == 2 and _is_table(data[0]),
        lambda pair: _from_table(*pair),
    ),
    (lambda data: isinstance(data, list | tuple), _from_list),
    (lambda data: hasattr(data, "get_next") and not hasattr(data, "element_spec"), _from_reader),
    (lambda data: hasattr(data, "num_batches") and hasattr(data, "__getitem__"), _from_py_dataset),
    (lambda data: hasattr(data, "as_numpy_iterator"), _from_tf_data),
    (lambda data: isinstance(data, Iterator), _from_iterator),
    (lambda data: isinstance(data, Iterable), _from_iterable),
    (callable, _from_callable),
    (
        lambda data: isinstance(data, Sized) and hasattr(data, "__getitem__"),
        lambda items: Source(lambda _: (items[i] for i in range(len(items))), len(items)),
    ),
]
