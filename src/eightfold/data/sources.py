"""Turns whatever the user passed as data into a re-iterable source of items."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.lib.npyio import NpzFile

from eightfold.data.array_files import inputs_and_labels
from eightfold.data.binding import split_item
from eightfold.data.paths import FromFile, ReadArrays, open_files, open_path
from eightfold.data.photos import PhotoFolder
from eightfold.data.representative import TfRecordRepresentativeDatasetLoader, path_of
from eightfold.data.spec import Inputs, WholeCall, is_structure
from eightfold.data.spool import Spool
from eightfold.data.streams import Stream
from eightfold.data.tables import read_call, read_table, require_one_input
from eightfold.errors import DataError, listing

_ENDLESS = -1  # What tf.data gives as the cardinality of a dataset that repeats.


@dataclass(frozen=True)
class Source:
    """Yields items: an array, a dict by input name, or a sequence, each perhaps with labels.

    Reading takes the model's inputs, or `None` while a subclassed Keras model's are still unknown.
    """

    items_for: Callable[[Inputs], Iterable[Any]]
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

    def read(self, inputs: Inputs) -> Iterator[Any]:
        return (item for item, _ in self.read_with_files(inputs))

    def read_with_files(self, inputs: Inputs) -> Iterator[tuple[Any, Path | None]]:
        for item in self.items_for(inputs):
            yield (item.item, item.path) if isinstance(item, FromFile) else (item, None)


class Feeds(Source):
    """Data in which each item is the inputs of one whole call, which is never cut or regrouped.

    Args:
        items_or_folder: Dicts of arrays by input name, from a list, a generator or a function that
            returns one; or a folder with a `.npz` file for each call.
    """

    def __init__(self, items_or_folder: Any) -> None:
        self.calls = _source_of_calls(items_or_folder)
        super().__init__(partial(_as_whole_calls, self.calls), self.calls.length)


def _source_of_calls(data: Any) -> Source:
    if _is_path_list(data):
        return Source(open_files([Path(path_of(file)) for file in data], read_call))
    if _is_path(data):
        return _from_path(data, read_call)
    if _is_table(data):
        raise DataError(
            f"Feeds takes many calls, not one {type(data).__name__}. Pass a list with a dict of "
            "inputs for each call, or a folder with a .npz file for each."
        )
    return Source.of(list(data) if isinstance(data, tuple) else data)


def _as_whole_calls(source: Source, inputs: Inputs) -> Iterator[Any]:
    if inputs is None:
        yield from source.items_for(None)
        return
    for number, (item, file) in enumerate(source.read_with_files(inputs)):
        where = str(file or f"Call {number}")
        by_name, labels = split_item(item, [spec.name for spec in inputs], where)
        feeds = WholeCall({spec.name: by_name[spec.name] for spec in inputs})
        call = feeds if labels is None else (feeds, labels)
        yield call if file is None else FromFile(call, file)


def _is_array(data: Any) -> bool:
    return hasattr(data, "shape") and hasattr(data, "__array__")


def _is_table(data: Any) -> bool:
    return _is_array(data) or isinstance(data, Mapping)


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) or hasattr(data, "tfrecord_file_path")


def _is_inputs_labels_pair(data: Any) -> bool:
    """Whether `data` is `(inputs, labels)`, rather than a tuple of two batches."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return False
    if all(isinstance(part, Mapping) for part in data):
        return set(data[0]) != set(data[1])
    return _is_table(data[0]) or (isinstance(data[0], list) and not is_structure(data[1]))


def _is_signature_map(data: Any) -> bool:
    """Whether `data` came from the TFRecord saver or loader."""
    files = data.values() if isinstance(data, dict) else ()
    return bool(files) and all(_is_path(file) and not isinstance(file, str) for file in files)


def _is_path_list(data: Any) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(map(_is_path, data))


def _needs_no_arguments(data: Any) -> bool:
    try:
        inspect.signature(data).bind()
    except (TypeError, ValueError):
        return False
    return not hasattr(data, "layers")  # A Keras model, given in the place of its data.


def _from_path(location: Any, cut: ReadArrays = read_table) -> Source:
    opened = open_path(Path(path_of(location)), cut)
    return Source.of(opened) if isinstance(opened, PhotoFolder) else Source(opened)


def _from_signature_map(files: Mapping[str, Any]) -> Source:
    if len(files) > 1:
        raise DataError(f"The data has the signatures {listing(files)}. Pass the samples of one.")
    return _from_path(*files.values())


def _from_list(items: Sequence[Any]) -> Source:
    def read(inputs: Inputs) -> Iterable[Any]:
        is_labelled_list = isinstance(items, tuple) and len(items) == 2 and _is_array(items[1])
        if items and (is_labelled_list or all(map(_is_array, items))):
            require_one_input(inputs, "A list of arrays")
        return items

    return Source(read, len(items))


def _from_iterator(items: Iterator[Any]) -> Source:
    spool = Spool(items)
    stream = Stream(lambda: spool)
    return Source(lambda _: stream)


def _from_callable(make: Callable[[], Any]) -> Source:
    stream = Stream(make)

    def read(inputs: Inputs) -> Iterable[Any]:
        made = make()
        if isinstance(made, Iterator):
            return stream.resumed(made)
        return Source.of(made).items_for(inputs)

    return Source(read)


def _from_calibration_reader(reader: Any) -> Source:
    def batches() -> Iterator[Any]:
        if hasattr(reader, "rewind"):
            reader.rewind()
        while _is_array(batch := reader.get_next()) or batch:
            yield batch

    return _from_iterator(batches())


def _without_sample_weights(items: Iterable[Any], inputs: Inputs) -> Iterator[Any]:
    """Drop the sample weights from Keras's `(x, y, weights)` items, for a model with one input."""
    has_one_input = len(inputs or ()) < 2
    return (i[:2] if has_one_input and isinstance(i, tuple) and len(i) == 3 else i for i in items)


def _from_py_dataset(dataset: Any) -> Source:
    try:
        count = dataset.num_batches
    except NotImplementedError:
        count = None
    if count is None:
        raise DataError("This PyDataset never ends. Give it a __len__: 100 samples are enough.")
    return Source(lambda inputs: _without_sample_weights(_indexed(dataset, count), inputs), count)


def _from_tf_data(dataset: Any) -> Source:
    if (count := int(dataset.cardinality())) == _ENDLESS:
        raise DataError("This tf.data dataset repeats for ever. Pass dataset.take(n).")
    length = count if count >= 0 else None
    stream = Stream(dataset.as_numpy_iterator)

    def read(inputs: Inputs) -> Iterator[Any]:
        items = stream if length is None else dataset.as_numpy_iterator()
        return _without_sample_weights(items, inputs)

    return Source(read, length)


def _from_iterable(items: Iterable[Any]) -> Source:
    try:
        length = len(items) if isinstance(items, Sized) else None
    except TypeError:  # A DataLoader over a stream has `__len__`, but no length.
        length = None
    bounded = Stream(lambda: items) if length is None else items
    return Source(lambda _: bounded, length)


def _indexed(items: Any, count: int) -> Iterator[Any]:
    return (items[index] for index in range(count))


def _is(kind: Any) -> Callable[[Any], bool]:
    return lambda data: isinstance(data, kind)


def _has(*attributes: str) -> Callable[[Any], bool]:
    return lambda data: set(attributes) <= set(dir(data))


# Pairs of a test and an opener for each kind of data. The first test that passes wins.
_KINDS: list[tuple[Callable[[Any], bool], Callable[[Any], Source]]] = [
    (_is(Source), lambda source: source),
    (_is_path, _from_path),
    (_is_path_list, lambda files: Source(open_files([Path(path_of(file)) for file in files]))),
    (_is(PhotoFolder), lambda photos: Source(photos.read, len(photos))),
    (_is(TfRecordRepresentativeDatasetLoader), lambda loader: _from_signature_map(loader.load())),
    (_is_signature_map, _from_signature_map),
    (_is(NpzFile), lambda npz: Source(lambda i: read_table(*inputs_and_labels(npz, i), i))),
    (_is_table, lambda table: Source(partial(read_table, table, None))),
    (_is_inputs_labels_pair, lambda pair: Source(partial(read_table, *pair))),
    (_is(list | tuple), _from_list),
    (_has("get_next_as_optional"), _from_iterator),  # A tf.data iterator also has `get_next`.
    (_has("get_next"), _from_calibration_reader),
    (_has("num_batches", "__getitem__"), _from_py_dataset),
    (_has("as_numpy_iterator"), _from_tf_data),
    (_is(Iterator), _from_iterator),
    (_is(Iterable), _from_iterable),
    (_has("__len__", "__getitem__"), lambda d: Source(lambda _: _indexed(d, len(d)), len(d))),
    (_needs_no_arguments, _from_callable),
]


def yields_samples(data: Any) -> bool:
    """Whether each item of `data` is one sample, as for TFLite's iterables, and not a table."""
    table = data[0] if isinstance(data, tuple) and len(data) == 2 else data
    is_table = hasattr(table, "shape") or isinstance(table, Mapping)
    is_stored = isinstance(data, str | os.PathLike | PhotoFolder | Source)
    return isinstance(data, Feeds) or not (is_table or is_stored)
