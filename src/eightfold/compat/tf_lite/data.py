"""Adapts TFLite's representative datasets to Eightfold's data, dequantizing integer inputs."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import Model, Tensor
from eightfold.data import Dataset, InputSpec, Source, to_numpy
from eightfold.data.binding import split_item
from eightfold.data.sources import yields_samples
from eightfold.data.spec import Inputs
from eightfold.errors import DataError, listing
from eightfold.evaluate.ends import Ends

_SMALLEST_PIXEL_SCALE = 0.5  # Raw pixels get a scale near 1, and normalized ones 0.02 or less.


class TfliteData:
    """A dataset in any of our forms, or in TFLite's own: `(signature, inputs)`, or raw codes."""

    def __init__(self, data: Any) -> None:
        self._source, self._yields_samples = Source.of(data), yields_samples(data)

    def source(self, model: Model, keys: Collection[str] = ()) -> Source:
        """The samples for `model`. With several signature `keys`, each sample must name one."""
        if len(keys) > 1 and not any(
            _has_signature_key(x) and x[0] == model.signature for x in self._source.read(None)
        ):
            raise DataError(
                f"The model has the signatures {listing(keys, len(keys))}, and there is no data "
                f"for {model.signature!r}. Yield (key, inputs by name) for each of them."
            )

        def read(inputs: Inputs) -> Iterator[Any]:
            for number, item in enumerate(self._source.read(inputs)):
                if _has_signature_key(item) and item[0] != model.signature:
                    continue
                item = item[1] if _has_signature_key(item) else item
                given, labels = split_item(item, list(model.inputs), f"Sample {number}")
                feeds = {name: _dequantized(given[name], x) for name, x in model.inputs.items()}
                yield feeds if labels is None else (feeds, labels)

        return replace(self._source, items_for=read) if self._yields_samples else self._source

    def samples(self, model: Model, ends: Ends | None) -> Iterator[list[Array]]:
        """Yield each sample's inputs: one per generator item, as in TFLite, or per array row."""
        dataset = self._dataset(model, _float_names(model, ends))
        for batch in dataset.tracked("Debugging"):
            for sample in [batch] if self._yields_samples else dataset.rows_of(batch):
                yield [sample.feeds[spec.name] for spec in dataset.inputs]

    def for_float_model(self, model: Model, ends: Ends | None) -> Source:
        """The samples for the quantized `model`, under the float model's names for its inputs."""
        if (names := _float_names(model, ends)) == [*model.inputs]:
            return self.source(model)
        dataset = self._dataset(model, names)
        pairs = list(zip(names, dataset.inputs, strict=True))
        return Source.of(
            lambda: (({k: x.real_feeds[spec.name] for k, spec in pairs}, x.labels) for x in dataset)
        )

    def _dataset(self, model: Model, float_names: list[str]) -> Dataset:
        """The data in the order of `model`'s inputs. It may name them as either file does."""
        if float_names != [*model.inputs]:
            inputs = dict(zip(float_names, model.inputs.values(), strict=True))
            with suppress(DataError):
                dataset = self._dataset(replace(model, inputs=inputs), float_names)
                next(iter(dataset))
                return dataset
        specs = [
            InputSpec(
                name,
                np.dtype(np.float32) if x.quantization else x.dtype,
                x.shape,
                needs_scaled_pixels=_needs_scaled_pixels(x, model),
            )
            for name, x in model.inputs.items()
        ]
        return Dataset(self.source(model), specs)


def _float_names(model: Model, ends: Ends | None) -> list[str]:
    names = {theirs: ours for ours, theirs in ends.inputs.items()} if ends else {}
    return [names.get(name, name) for name in model.inputs]


def _needs_scaled_pixels(x: Tensor, model: Model) -> bool:
    """Whether the input takes real values, and was not calibrated on pixels from 0 to 255."""
    readers = [each for each in model.operators if each.kind == "QUANTIZE" and x in each.inputs]
    coding = x.quantization or (readers[0].outputs[0].quantization if readers else None)
    if coding is None:
        return x.dtype.kind == "f"
    return bool(coding.scale.max() < _SMALLEST_PIXEL_SCALE)


def _has_signature_key(item: Any) -> bool:
    is_pair = isinstance(item, tuple) and len(item) == 2
    return is_pair and isinstance(item[0], str) and isinstance(item[1], Mapping)


def _dequantized(given: Any, tensor: Tensor) -> Any:
    if tensor.quantization and (array := to_numpy(given)).dtype == tensor.dtype:
        return tensor.quantization.dequantize(array)
    return given
