"""Turns raw texts, chats, photos and sounds into a model's inputs, by its own processor."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from importlib import resources
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eightfold.arithmetic import Array
from eightfold.data import to_numpy
from eightfold.data.array_files import visible_files
from eightfold.data.paths import lines_of
from eightfold.data.photos import is_photo, open_photo
from eightfold.errors import DataError, ModelError, import_extra, listing
from eightfold.files import read_head

_log = logging.getLogger(__name__)

Sample = dict[str, Array]
"""A model's inputs by name, for a batch of one."""

MOST_SAMPLES = 256
_LONGEST_TEXT = 1024  # In tokens. Attention's memory grows as the square of this.
_LONGEST_SOUND = 30  # In seconds.
_SOUNDS = (".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav")


class Reader:
    """Reads one kind of raw data for one model.

    Attributes:
        noun: What the data is, for messages.
        keys: The fields of a record, such as a line of JSON, that may hold a sample.
        rank: That of an array that needs no processor.
    """

    noun: str
    keys: tuple[str, ...]
    rank: int

    def __init__(self, model: Any, processor: Any) -> None:
        self._config, self._processor = model.config, processor
        self._classifies = re.search("(?<!Token)Classification$", type(model).__name__)

    def read(self, data: Any) -> Iterator[Sample]:
        return (sample for sample, _ in self.labelled(data))

    def labelled(self, data: Any) -> Iterator[tuple[Sample, int | None]]:
        """The first `MOST_SAMPLES` of a stream, or as many from all over a list, with classes."""
        if isinstance(data, str | os.PathLike):
            data = self._items_at(Path(data))
        if isinstance(data, Mapping) and all(isinstance(x, list) for x in data.values()):
            data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=False)]
        if isinstance(data, Mapping | Image.Image) or not isinstance(data, Iterable):
            raise DataError(f"The model takes a list of {self.noun}, not a {type(data).__name__}.")
        step = -(-len(data) // MOST_SAMPLES) if isinstance(data, Sized) else 1
        is_empty, has_warned = True, False
        for at, item in enumerate(islice(data, 0, step * MOST_SAMPLES, step or 1)):
            where = f"Sample {at * step + 1}"
            if isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Integral):
                item = {self.keys[0]: item[0], "label": item[1]}
            given = item.get("label") if isinstance(item, Mapping) else None
            label = self._class_of(given)
            is_unknown = self._classifies and label is None and isinstance(given, str) and given
            if is_unknown and not has_warned:
                has_warned = True
                _log.warning(
                    "%s has the label %r, which is none of the model's, so it does not count for "
                    "accuracy. Give class numbers, or the names %s.",
                    where,
                    given,
                    listing(self._config.id2label.values()),
                )
            content = self._field_of(item, where)
            if not isinstance(content, str) or content.strip():  # A blank text may have no token.
                is_empty = False
                yield self.prepared(content, where), label
        if is_empty:
            raise DataError(f"The data is empty. Pass some real {self.noun}.")

    def is_input(self, item: Any) -> bool:
        """Whether the item is an array that the model takes as it is."""
        return getattr(item, "ndim", None) == self.rank

    def _class_of(self, label: Any) -> int | None:
        """The class that a label gives by its name in the model's config, or by its number."""
        if isinstance(label, float) and label.is_integer():
            label = int(label)  # Pandas writes a column that has gaps as floats.
        if not self._classifies or not isinstance(label, str | Integral):
            return None
        names = {name.lower(): int(at) for at, name in self._config.id2label.items()}
        text = str(label).strip().lower()
        return names.get(text, int(text) if text.isdecimal() else None)

    def prepared(self, item: Any, where: str = "The sample") -> Sample:
        try:
            return {name: to_numpy(x) for name, x in self._process(item).items()}
        except DataError:
            raise
        except Exception as cause:  # A processor or a chat template may raise anything.
            raise DataError(
                f"{where}, a {type(item).__name__}, is not one of the {self.noun} that the model "
                f"takes: {cause}"
            ) from cause

    def made_up(self) -> list[Sample]:
        """Two samples of unlike sizes. An axis on which they still differ is dynamic."""
        return [self.prepared(item) for item in self._made_up(np.random.default_rng(0))]

    def _field_of(self, item: Any, where: str) -> Any:
        if not isinstance(item, Mapping):
            return item
        if key := next((key for key in self.keys if key in item), None):
            return item[key]
        raise DataError(
            f"{where} has the fields {listing(item)}. Put its raw content in one of "
            f"{listing(self.keys)}: the model's own processor prepares it."
        )

    def _items_at(self, path: Path) -> list[Any]:
        files = visible_files(path) if path.is_dir() else [path]
        if not path.is_dir():
            read_head(path, DataError)
            if path.suffix.lower() == ".jsonl" and not isinstance(self, Texts):
                return self._files_in(path)
        items = [item for file in files for item in self._items_in(file)]
        if path.is_dir() and all(isinstance(x, Path) for x in items):
            classes = [self._class_of(x.relative_to(path).parts[0]) for x in items]
            if None not in classes:
                items = list(zip(items, classes, strict=True))
        if not items:
            raise DataError(f"{path} holds no {self.noun}, which is what this model takes.")
        return items

    def _items_in(self, file: Path) -> list[Any]:
        raise NotImplementedError

    def _files_in(self, listing: Path) -> list[Any]:
        """The records of a .jsonl file, whose paths start from its own folder."""
        records = [x if isinstance(x, dict) else {self.keys[0]: x} for x in _records_in(listing)]
        for record in records:
            for key in self.keys:
                if isinstance(record.get(key), str):
                    record[key] = listing.parent / record[key]
        return records

    def _process(self, item: Any) -> Mapping[str, Any]:
        raise NotImplementedError

    def _made_up(self, random: np.random.Generator) -> list[Any]:
        raise NotImplementedError


def _records_in(file: Path) -> list[Any]:
    try:
        return [*map(json.loads, lines_of(file))]
    except json.JSONDecodeError as cause:
        raise DataError(
            f"{file} must have one JSON value on each line, but {cause.doc[:60]!r} is none."
        ) from cause


class Texts(Reader):
    noun = "texts or chats (a .txt file has a text on each line, and a .jsonl file a record)"
    keys, rank = ("messages", "text", "prompt", "sentence"), 2

    def built_in(self) -> list[Sample]:
        """Our own short texts: prose in many languages, code, figures and chats."""
        lines = resources.files(__package__).joinpath("texts.jsonl").read_text("utf-8")
        samples = []
        for item in map(json.loads, lines.splitlines()):
            try:
                samples.append(self.prepared(item))
            except DataError:  # The model has no chat template, or one that refuses a role.
                samples.append(self.prepared("\n".join(message["content"] for message in item)))
        return samples

    def _items_in(self, file: Path) -> list[Any]:
        read = {".txt": lines_of, ".jsonl": _records_in}.get(file.suffix.lower())
        return read(file) if read else []

    def _field_of(self, item: Any, where: str) -> Any:
        if isinstance(item, Mapping) and {"sentence1", "sentence2"} <= item.keys():
            return item["sentence1"], item["sentence2"]
        if isinstance(item, Mapping) and {"prompt", "completion"} <= item.keys():
            return item["prompt"] + item["completion"]
        return super()._field_of(item, where)

    def _process(self, item: Any) -> Mapping[str, Any]:
        tokenizer, options = self._processor, {}
        positions = getattr(self._config, "max_position_embeddings", None) or _LONGEST_TEXT
        # RoBERTa's positions start at 2.
        longest = min(_LONGEST_TEXT, positions - 2, tokenizer.model_max_length)
        if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
            if not tokenizer.chat_template:
                raise DataError(
                    "The data has chats, but the model has no chat template. Pass texts."
                )
            asks = item[-1].get("role") == "user"
            item = tokenizer.apply_chat_template(item, tokenize=False, add_generation_prompt=asks)
            options["add_special_tokens"] = False
        texts = [item] if isinstance(item, str) else list(item)
        if len(texts) > 2 or not all(isinstance(text, str) for text in texts):
            raise TypeError("give a text, a pair of texts, or a list of messages.")
        return dict(
            tokenizer(*texts, truncation=True, max_length=longest, return_tensors="pt", **options)
        )

    def _made_up(self, random: np.random.Generator) -> list[Any]:
        return ["one two three four five six seven", "a b c"]


class Photos(Reader):
    noun, keys, rank = "photos", ("image", "img"), 4

    def _items_in(self, file: Path) -> list[Any]:
        return [file] if is_photo(file) else []

    def _process(self, item: Any) -> Mapping[str, Any]:
        if isinstance(item, str | os.PathLike):
            item = open_photo(Path(item))
        if isinstance(item, Image.Image):
            item = item.convert("L" if getattr(self._config, "num_channels", 3) == 1 else "RGB")
        processor = getattr(self._processor, "image_processor", self._processor)
        return dict(processor(images=item, return_tensors="pt"))

    def _made_up(self, random: np.random.Generator) -> list[Any]:
        shapes = ((240, 320, 3), (352, 256, 3))
        return [Image.fromarray(random.integers(0, 256, x, np.uint8)) for x in shapes]


class Sounds(Reader):
    noun, keys, rank = "sounds", ("audio",), 3

    @property
    def _extractor(self) -> Any:
        return getattr(self._processor, "feature_extractor", self._processor)

    def _items_in(self, file: Path) -> list[Any]:
        return [file] if file.suffix.lower() in _SOUNDS else []

    def _process(self, item: Any) -> Mapping[str, Any]:
        rate = given_rate = self._extractor.sampling_rate
        if isinstance(item, str | os.PathLike):
            item, given_rate = _read_sound(Path(item))
        elif isinstance(item, Mapping):
            item, given_rate = item["array"], item["sampling_rate"]
        sound = to_numpy(item)
        if sound.ndim != 1 or sound.dtype.kind != "f":
            raise TypeError("give one channel of floats from -1 to 1, or a sound file.")
        sound = sound[: _LONGEST_SOUND * given_rate]
        if given_rate != rate:
            sound = import_extra("soxr", "huggingface", "Sound").resample(sound, given_rate, rate)
        return dict(self._extractor(sound, sampling_rate=rate, return_tensors="pt"))

    def _made_up(self, random: np.random.Generator) -> list[Any]:
        rate = self._extractor.sampling_rate
        return [random.normal(0, 0.1, size).astype(np.float32) for size in (rate, rate * 3 // 2)]


def _read_sound(file: Path) -> tuple[Array, int]:
    soundfile = import_extra("soundfile", "huggingface", "Sound")
    read_head(file, DataError)
    try:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as cause:
        raise DataError(f"Cannot read the sound {file}: {cause} Remove it.") from cause
    return channels.mean(axis=1), rate


_READERS: dict[str, type[Reader]] = {
    "input_ids": Texts,
    "pixel_values": Photos,
    "input_features": Sounds,
    "input_values": Sounds,
}


def reader_for(model: Any, processor: Any) -> Reader:
    if model.main_input_name not in _READERS:
        raise ModelError(
            f"{type(model).__name__} is not supported: it takes {model.main_input_name!r}, and not "
            "text, photos or sound. Pass the model object with tensors for data."
        )
    return _READERS[model.main_input_name](model, processor)
