"""Runs a streaming model on its own state, so that errors build up as they do in use."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.data.batch import joined_outputs
from eightfold.evaluate.prediction import Predict

STRETCH = 128
"""A stream takes the data's state again after this many samples, so it stays near real states."""


class Stream:
    """A `Predict` that feeds each call the states that the one before returned.

    It starts anew where the data's state is all zeros. Labels hold only for the data's own states,
    so a batch that has them runs as it is.

    Args:
        links: For each input that is a state, the position of the output that feeds it.
    """

    def __init__(self, predict: Predict, links: Mapping[str, int]) -> None:
        self._predict, self._links = predict, links
        self._states: dict[str, Array] = {}
        self._stretch = -1

    def __call__(self, batch: Batch) -> list[Array]:
        if not self._links or batch.labels is not None:
            return self._predict(batch)
        return joined_outputs([(call, self._step(call)) for call in _calls_in(batch)])

    def skip(self, batch: Batch, outputs: list[Array]) -> list[Array]:
        """Go on as if `batch` had just run and given `outputs`, which are returned."""
        if self._links:
            last, axes = _calls_in(batch)[-1], batch.output_axes(outputs)
            own = outputs if last is batch else [*map(_last_sample, outputs, axes)]
            self._remember(last, own)
        return outputs

    def _step(self, call: Batch) -> list[Array]:
        given = {name: call.feeds[name] for name in self._states}
        fits = all(x.shape == self._states[name].shape for name, x in given.items())
        goes_on = call.first_sample // STRETCH == self._stretch
        if fits and goes_on and any(map(np.any, given.values())):
            own = {name: self._states[name].astype(x.dtype) for name, x in given.items()}
            call = replace(call, feeds=call.feeds | own)
        outputs = self._predict(call)
        self._remember(call, outputs)
        return outputs

    def _remember(self, call: Batch, outputs: list[Array]) -> None:
        self._states = {name: outputs[at] for name, at in self._links.items()}
        self._stretch = call.first_sample // STRETCH


def _calls_in(batch: Batch) -> list[Batch]:
    if batch.size == 1 or batch.axes.fixed_size or not batch.axes.is_divisible:
        return [batch]
    return [batch.rows(at, at + 1) for at in range(batch.size)]


def _last_sample(output: Array, axis: int | None) -> Array:
    return output if axis is None else output.take([-1], axis)
