"""Compares a QAT model's own outputs with those of its file."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.backends.engines import ENGINES
from eightfold.backends.prediction import predictor, shared_inputs, with_outputs_of
from eightfold.data import Dataset, Source
from eightfold.frontends.keras.export import run_in_keras
from eightfold.frontends.keras.qat.model import preparation_of
from eightfold.placement.targets import Target

_BATCHES = 4  # Keras runs them uncompiled, which is slow.
_STEPS = 255


def steps_apart(
    model: Any, reference: ir.Model, quantized: ir.Model, source: Source, target: Target
) -> float:
    """The root mean square difference in the worst output, in 8-bit steps of its range.

    `reference` is the model's float export, whose outputs are in the order that Keras gives them.
    """
    quantized = with_outputs_of(reference, quantized)
    file = predictor(quantized, ENGINES[target.engine].load(quantized, 0))
    batches = Dataset(source, shared_inputs(reference, quantized))
    signature, worst = preparation_of(model).signature, 0.0
    for batch in islice(batches, _BATCHES):
        trained = batch.real_rows(run_in_keras(model, signature, batch.feeds))
        for ours, theirs in zip(trained, file(batch), strict=True):
            if ours.dtype.kind == "f" and (finite := np.isfinite(ours)).any():
                step = np.ptp(np.append(ours[finite], 0)) / _STEPS or 1.0
                difference = np.sqrt(np.mean(np.square(ours[finite] - theirs[finite], dtype=float)))
                worst = max(worst, float(difference / step) if np.isfinite(difference) else np.inf)
    return worst
