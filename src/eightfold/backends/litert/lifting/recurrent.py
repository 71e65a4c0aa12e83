"""Lifts the fused LSTM that the converter writes for Keras 2."""

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.lifting.builder import Builder, Lift
from eightfold.backends.litert.lifting.layouts import View
from eightfold.backends.litert.lifting.operands import UnreadError, operand
from eightfold.backends.litert.model import FUSED_LSTM, Operator

_WEIGHTS, _RECURRENT, _BIASES = 1, 5, 12  # Where the four tensors of each kind start.
_GATES = (0, 3, 1, 2)  # LiteRT orders them input, forget, cell, output, and ONNX iofc.
_EXTRAS = (9, 10, 11, 16, 17, 20, 21, 22, 23)


def _lift_lstm(b: Builder, operator: Operator) -> View:
    def gates(first: int) -> Array:
        parts = [x and b.constant(x) for x in (operator.input(first + at) for at in _GATES)]
        arrays = [x.data for x in parts if x and x.data is not None and not x.quantization]
        if len(arrays) < len(parts):
            raise UnreadError("has quantized or computed weights, or coupled gates")
        return np.concatenate(arrays, dtype=np.float32)[None]

    options = operator.options
    if any(map(operator.input, _EXTRAS)) or options.get("fusedActivationFunction") != "TANH":
        raise UnreadError("has peepholes, a projection, normalization or a rare activation")
    order = (0, 1, 2) if options.get("timeMajor") else (1, 0, 2)
    recurrent, bias = gates(_RECURRENT), gates(_BIASES)
    inputs = b.get(operand(operator), order), gates(_WEIGHTS), recurrent, np.c_[bias, 0 * bias]
    sequence = b.add("LSTM", *inputs, hidden_size=recurrent.shape[2])
    return View(b.add("Squeeze", sequence, [1]), order)


LIFTS: dict[str, Lift] = {FUSED_LSTM: _lift_lstm}
