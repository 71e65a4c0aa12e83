"""Functions that enable, freeze and inspect a Keras QAT model's quantizers."""

from typing import Any

import keras

from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.qat.model import (
    preparation_of,
    quantizers_in,
    retrace,
    switch,
    switches,
)


def set_enabled(model: Any, enabled: bool) -> None:
    """Turn a QAT model's quantizers on or off. Off, it gives the float model's outputs."""
    switch(model, enabled, *switches(model)[1:])
    retrace(model)


def freeze(model: Any, *, ranges: bool = True, batch_normalization: bool = True) -> None:
    """Freeze the quantizers' ranges and BatchNormalization's statistics. Weights still train."""
    switch(model, preparation_of(model).wiring.enabled, ranges, batch_normalization)
    retrace(model)


def float_layers(model: Any) -> dict[str, str]:
    """Map each layer that a QAT model trains in float, or could not trace, to the reason."""
    preparation = preparation_of(model)
    return preparation.opaque | preparation.reasons


def is_calibrated(model: Any) -> bool:
    return all(getattr(quantizer, "is_calibrated", True) for quantizer in quantizers_in(model))


def calibrated_on_noise(model: Any) -> Any:
    """A copy of a QAT model, with its unset ranges set by one batch of random inputs."""
    clone, signature = copy_model(model), preparation_of(model).signature
    switch(clone, enabled=True, ranges_frozen=True, statistics_frozen=True)
    shapes = next(signature.sample_sizes())[0]
    signature.call(clone, signature.random_feeds(shapes), training=True)
    return clone


class Freeze(keras.callbacks.Callback, sources.CallbackOfKeras2):
    """Calls `freeze` when `fit` reaches `epoch`, counted from 0, so that the weights can settle."""

    def __init__(
        self, epoch: int, *, ranges: bool = True, batch_normalization: bool = True
    ) -> None:
        super().__init__()
        self._epoch, self._done = epoch, False
        self._options = {"ranges": ranges, "batch_normalization": batch_normalization}

    def on_train_begin(self, logs: Any = None) -> None:
        self._done = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch >= self._epoch and not self._done:
            freeze(sources.twin_behind(self.model), **self._options)
            self._done = True
