"""Turns raw texts, chats, photos and sounds into a model's inputs, by its own processor."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from importlib import resources
from itertools import islice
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
    """

    noun: str
    keys: tuple[str, ...]

    def __init__(self, model: Any, processor: Any) -> None:
        self._config, self._processor = model.config, processor

    def read(self, data: Any) -> Iterator[Sample]:
        """The first `MOST_SAMPLES` of a stream, or as many from all over a list or a file."""
        if isinstance(data, str | os.PathLike):
            data = self._items_at(Path(data))
        if isinstance(data, Mapping | Image.Image) or not isinstance(data, Iterable):
            raise DataError(f"The model takes a list of {self.noun}, not a {type(data).__name__}.")
        step = -(-len(data) // MOST_SAMPLES) if isinstance(data, Sized) else 1
        count = 0
        for count, item in enumerate(islice(data, 0, step * MOST_SAMPLES, step or 1), 1):
            where = f"Sample {(count - 1) * step + 1}"
            yield self.prepared(self._field_of(item, where), where)
        if not count:
            raise DataError(f"The data is empty. Pass some real {self.noun}.")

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
        items = [item for file in files for item in self._items_in(file)]
        if not items:
            raise DataError(f"{path} holds no {self.noun}, which is what this model takes.")
        return items

    def _items_in(self, file: Path) -> list[Any]:
        raise NotImplementedError

    def _process(self, item: Any) -> Mapping[str, Any]:
        raise NotImplementedError

    def _made_up(self, random: np.random.Generator) -> list[Any]:
        raise NotImplementedError


class Texts(Reader):
    noun = "texts or chats (a .txt file has a text on each line, and a .jsonl file a record)"
    keys = ("messages", "text", "prompt", "sentence")

    def built_in(self) -> list[Sample]:
        """Our own short texts: prose in many languages, code, figures and chats."""
        lines = resources.files(__package__).joinpath("texts.jsonl").read_text("utf-8")
        items = [json.loads(line) for line in lines.splitlines()]
        if not self._processor.chat_template:
            items = [x if isinstance(x, str) else "\n".join(y["content"] for y in x) for x in items]
        return list(self.read(items))

    def _items_in(self, file: Path) -> list[Any]:
        suffix = file.suffix.lower()
        lines = lines_of(file) if suffix in (".txt", ".jsonl") else []
        try:
            return [*map(json.loads, lines)] if suffix == ".jsonl" else lines
        except json.JSONDecodeError as cause:
            raise DataError(
                f"{file} must have one JSON value on each line, but {cause.doc[:60]!r} is none."
            ) from cause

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
    noun, keys = "photos", ("image", "img")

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
    noun, keys = "sounds", ("audio",)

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
