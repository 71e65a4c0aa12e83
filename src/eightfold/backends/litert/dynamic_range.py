"""Turns a file with integer weights and float activations back into a float model."""

from dataclasses import replace

import numpy as np

from eightfold.backends.litert.model import Model, Tensor


def with_float_weights(model: Model) -> Model:
    """A copy with its weights dequantized; or the model itself, unless only they are integers."""
    coded = [x for part in model.with_subgraphs() for x in part.tensors() if x.quantization]
    if not coded or any(x.data is None for x in coded):
        return model
    floats: dict[Tensor | None, Tensor] = {
        x: Tensor(x.name, np.dtype(np.float32), x.shape, x.quantization.dequantize(x.data))
        for x in coded
        if x.quantization and x.data is not None
    }
    return _reading(model, floats)


def _reading(model: Model, floats: dict[Tensor | None, Tensor]) -> Model:
    operators = []
    for each in model.operators:
        inputs = [floats.get(x, x) for x in each.inputs]
        if each.kind == "DEQUANTIZE" and each.inputs[0] in floats:
            floats[each.outputs[0]] = floats[each.inputs[0]]
        else:
            subgraphs = tuple(_reading(part, floats) for part in each.subgraphs)
            operators.append(replace(each, inputs=inputs, subgraphs=subgraphs))
    return replace(model, operators=operators)
