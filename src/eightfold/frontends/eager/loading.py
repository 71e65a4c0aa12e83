"""Checks the quantizers of a state dict against a QAT module, and stores them in it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import to_numpy
from eightfold.errors import ModelError, listing
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.quantizers import QUANTIZERS, RANGES, STEPS, from_bytes
from eightfold.frontends.eager.taps import Taps
from eightfold.training.quantizers import Quantizers


def load_state(
    framework: Framework, model: Any, taps: Taps, state: Mapping[str, Any]
) -> tuple[Quantizers, Array]:
    """Give `model` the state's quantizers, ranges and steps. Returns the first, also as bytes."""
    stored = to_numpy(state[QUANTIZERS])
    # Checkpoint averaging turns the stored bytes into floats that are slightly off.
    stored = (np.rint(stored) if stored.dtype.kind == "f" else stored).astype(np.uint8)
    quantizers = from_bytes(stored)
    _require_taps(quantizers, taps)
    framework.keep(model, QUANTIZERS, stored, trains=False)
    for name in (RANGES, STEPS):
        if name in state and (name != STEPS or math.prod(state[name].shape)):
            array = to_numpy(framework.whole(state[name])).astype(np.float32)
            framework.keep(model, name, array, trains=name == STEPS)
    return quantizers, stored


def first_replicas_state(framework: Framework, model: Any) -> Mapping[str, Any]:
    """The state of rank 0, which all adopt, since each may have calibrated on its own shard."""
    own = {name: to_numpy(framework.member(model, name)) for name in (QUANTIZERS, RANGES)}
    state: Mapping[str, Any] = framework.from_first_replica(own)
    return state


def _require_taps(quantizers: Quantizers, taps: Taps) -> None:
    edges = [edge for each in quantizers.activations for edge in each.edges]
    missing = [name for name, index in edges if (name, index) not in taps.edges]
    norms = (x.normalization for x in quantizers.weights)
    missing += [name for name in norms if name and name not in taps.normalizations]
    missing += [x.node for x in quantizers.weights if x.node not in taps.weights]
    if missing:
        raise ModelError(
            f"The state has quantizers for {listing(dict.fromkeys(missing), 3)}, which this "
            "model lacks. Load it into a model that was prepared from the same modules."
        )
