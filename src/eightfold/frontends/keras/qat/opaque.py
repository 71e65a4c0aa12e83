"""Carries on past the layers that could not be traced."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import keras

from eightfold.data import Dataset
from eightfold.errors import EightfoldWarning
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import Interceptor, own_call
from eightfold.frontends.keras.qat.model import Preparation
from eightfold.frontends.keras.tensor import as_array
from eightfold.frontends.keras.tracer import export_advice
from eightfold.graph.editing import name_of
from eightfold.graph.storage import inputs_of


def warn_of_opaque_layers(lowered: Lowered, preparation: Preparation) -> None:
    for opaque in lowered.tracer.opaque:
        if opaque.call.path not in preparation.opaque:
            preparation.opaque[opaque.call.path] = opaque.reason
            advice = export_advice(opaque.call, opaque.reason)
            message = f"A layer trains in float, and `convert` will fail on it. {advice}"
            warnings.warn(message, EightfoldWarning, stacklevel=4)


def with_opaque_outputs(dataset: Dataset, lowered: Lowered) -> Dataset:
    """The graph lacks the layers that could not be traced, so Keras supplies what they return."""
    tracer = lowered.tracer
    if not tracer.opaque:
        return dataset
    recorder = _Recorder({(opaque.call.operation, opaque.call.number) for opaque in tracer.opaque})
    recorder.install(tracer.model)

    def batches() -> Iterator[dict[str, Any]]:
        for batch in dataset:
            tracer.model(lowered.signature.packed(batch.feeds), training=False)
            yield batch.feeds | {
                name_of(tensor.value): as_array(output)
                for opaque in tracer.opaque
                for tensor, output in zip(
                    opaque.outputs,
                    recorder.outputs[opaque.call.operation, opaque.call.number],
                    strict=True,
                )
            }

    return Dataset(batches, inputs_of(lowered.graph.model))


class _Recorder(Interceptor):
    def __init__(self, calls: set[tuple[Any, int]]) -> None:
        self.outputs: dict[tuple[Any, int], list[Any]] = {call: [] for call in calls}

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        outputs = own_call(operation)(*args, **kwargs)
        if (operation, number) in self.outputs:
            self.outputs[operation, number] = keras.tree.flatten(outputs)
        return outputs
