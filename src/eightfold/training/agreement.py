"""Compares a QAT model's own outputs with those of its file."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from eightfold.data import Batch
from eightfold.keras_io.export import run_in_keras
from eightfold.runtime.prediction import Predict
from eightfold.training.model import preparation_of

_BATCHES = 4  # Keras runs them uncompiled, which is slow.
_STEPS = 255


def steps_apart(model: Any, file: Predict, batches: Iterable[Batch]) -> float:
    """The root mean square difference in the worst output, in 8-bit steps of its range."""
    signature, worst = preparation_of(model).signature, 0.0
    for batch in islice(batches, _BATCHES):
        trained = batch.real_rows(run_in_keras(model, signature, batch.feeds))
        for ours, theirs in zip(trained, file(batch), strict=True):
            if ours.dtype.kind == "f" and (finite := np.isfinite(ours)).any():
                step = np.ptp(np.append(ours[finite], 0)) / _STEPS or 1.0
                difference = np.sqrt(np.mean(np.square(ours[finite] - theirs[finite], dtype=float)))
                worst = max(worst, float(difference / step))
    return worst
