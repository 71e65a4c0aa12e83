"""TensorFlow's representative datasets: one TFRecord file of samples for each signature."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eightfold.arithmetic import Array
from eightfold.data.streams import CopyLimit, at_most
from eightfold.data.tensor_proto import decode_sample, encode_sample
from eightfold.data.tfrecord import read_records, write_record
from eightfold.errors import DataError, listing
from eightfold.files import PathLike, atomic_write


class _WrongKeysError(DataError, KeyError):
    """A sample or map has the wrong keys. Also a `KeyError`, which TensorFlow scripts catch."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


@dataclass(slots=True)
class RepresentativeDatasetFile:
    """The TFRecord file of one signature's samples. It is path-like, so it works as data."""

    tfrecord_file_path: PathLike = ""

    def __fspath__(self) -> str:
        return os.fspath(self.tfrecord_file_path)


class TfRecordRepresentativeDatasetSaver:
    """Writes samples as TensorFlow's saver does.

    Args:
        path_map: The file to write for each signature.
        expected_input_key_map: For each signature, the input names that every sample must have.
    """

    def __init__(
        self,
        path_map: Mapping[str, PathLike],
        expected_input_key_map: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        self.path_map = _checked_signature_dict(path_map, "path_map", "path")
        self.expected_input_key_map = dict(expected_input_key_map or {})
        if self.expected_input_key_map and set(self.expected_input_key_map) != set(self.path_map):
            raise _WrongKeysError(
                f"path_map has the signatures {listing(self.path_map)}, but expected_input_key_map "
                f"has {listing(self.expected_input_key_map)}. Give both the same."
            )

    def save(
        self, representative_dataset: Mapping[str, Iterable[Mapping[str, Any]]]
    ) -> dict[str, RepresentativeDatasetFile]:
        """Write `{signature: samples}`, a sample being a dict of tensors by input name.

        No file is replaced until all of them have been written.
        """
        datasets = _checked_signature_dict(representative_dataset, "The dataset", "samples")
        if missing := [key for key in datasets if key not in self.path_map]:
            raise DataError(
                f"The signature {listing(missing)} is not in path_map, which has "
                f"{listing(self.path_map)}. Give each signature a path."
            )
        paths = {key: path_of(self.path_map[key]) for key in datasets}
        if len({Path(path).resolve() for path in paths.values()}) < len(paths):
            raise DataError(f"Two signatures share a file in {paths}. Give each its own.")
        with ExitStack() as writes:
            drafts = {
                key: writes.enter_context(atomic_write(path, ".tfrecord"))
                for key, path in paths.items()
            }
            for key, draft in drafts.items():
                self._write_tfrecord(key, datasets[key], draft)
        return {key: RepresentativeDatasetFile(path) for key, path in paths.items()}

    def _write_tfrecord(self, key: str, samples: Any, path: Path) -> None:
        samples = samples() if callable(samples) and not isinstance(samples, Iterable) else samples
        if isinstance(samples, Mapping) or not isinstance(samples, Iterable):
            raise DataError(f"The samples of {key!r} must be a list or a generator of dicts.")
        may_be_endless = not isinstance(samples, Sized)
        payloads, limit = self._encode_samples(key, samples), CopyLimit(path.parent, "pass a list")
        with path.open("wb") as file:
            for payload in at_most(payloads) if may_be_endless else payloads:
                write_record(file, payload)
                if may_be_endless:
                    limit.check(file.tell())

    def _encode_samples(self, key: str, samples: Any) -> Iterator[bytes]:
        expected = self.expected_input_key_map.get(key)
        for number, sample in enumerate(_iter_wrapping_os_errors(samples, key)):
            place = f"Sample {number} of {key!r}"
            if not (isinstance(sample, Mapping) and all(isinstance(name, str) for name in sample)):
                raise DataError(f"{place} must be a dict of tensors by input name.")
            if expected is not None and set(sample) != set(expected):
                raise _WrongKeysError(
                    f"{place} has the inputs {listing(sample)}, but {listing(sorted(expected))} "
                    "are expected."
                )
            yield encode_sample(sample, place)


class TfRecordRepresentativeDatasetLoader:
    """Reads the files of `{signature: file}`, a file being a path or what the saver returned."""

    def __init__(self, file_map: Mapping[str, PathLike]) -> None:
        self.file_map = _checked_signature_dict(file_map, "file_map", "file")

    def load(self) -> dict[str, "StoredSamples"]:
        """The samples of each signature. They are read as they are needed, any number of times."""
        return {key: StoredSamples(Path(path_of(file))) for key, file in self.file_map.items()}


@dataclass(frozen=True)
class StoredSamples:
    """A file's samples, each a dict of arrays by input name. Indexing reads up to that sample."""

    path: Path

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise DataError(f"{self.path} does not exist, or is not a file. Check the path.")

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return (decode_sample(record.payload, record.place) for record in read_records(self.path))

    def __len__(self) -> int:
        return sum(1 for _ in read_records(self.path, skim=True))

    def __getitem__(self, index: int | slice) -> Any:
        wanted = range(len(self))[index]
        numbers = wanted if isinstance(wanted, range) else [wanted]
        records = zip(range(max(numbers, default=-1) + 1), read_records(self.path), strict=False)
        found = {n: decode_sample(r.payload, r.place) for n, r in records if n in numbers}
        return [found[n] for n in wanted] if isinstance(wanted, range) else found[wanted]

    def __fspath__(self) -> str:
        return str(self.path)


def _iter_wrapping_os_errors(samples: Iterable[Any], key: str) -> Iterator[Any]:
    """Yield the samples, wrapping an OSError so that it is not reported as a write error."""
    try:
        yield from samples
    except OSError as cause:
        raise DataError(f"The samples of {key!r} cannot be read: {cause}") from cause


def path_of(file: Any) -> str:
    """The path of a path-like object, or of our or TensorFlow's `RepresentativeDatasetFile`."""
    path = getattr(file, "tfrecord_file_path", file)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise DataError(f"Expected the path of a file of samples, not {file!r}.")
    return os.fsdecode(path)


def _checked_signature_dict(given: Any, what: str, value: str) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise DataError(f"{what} must be a dict by signature: {{'serving_default': {value}}}.")
    return dict(given)
