"""Unrolls each WHILE of a known length, as the converter writes for a recurrent layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from eightfold.backends.litert.lifting.operands import activation_of
from eightfold.backends.litert.model import Model, Operator, Tensor
from eightfold.errors import ModelError

_MOST_OPERATORS = 20_000
# What a loop does with its counter.
_ON_COUNTERS: dict[str, Any] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "LESS": np.less,
    "LOGICAL_AND": np.logical_and,
    "RESHAPE": np.reshape,
    "CONCATENATION": lambda *parts: np.concatenate(parts),
    "PACK": lambda *parts: np.stack(parts),
}


def unrolled(model: Model) -> Model:
    if not any(each.subgraphs for each in model.operators):
        return model
    unroller = _Unroller()
    ends = unroller.run(model, [*model.inputs.values()], "")
    outputs = dict(zip(model.outputs, map(unroller.joined, ends), strict=True))
    return replace(model, outputs=outputs, operators=unroller.operators)


def _reads_zeros(layer: Operator, operands: list[Tensor | None]) -> bool:
    x, _, *bias = operands
    are_stored = all(each.data is not None and not each.quantization for each in (x, *bias) if each)
    return bool(
        x and are_stored and not np.asarray(x.data).any() and activation_of(layer) == "NONE"
    )


class _Unroller:
    """Copies operators step by step, and computes those on the counter as it goes.

    A loop gathers its results by cutting a tensor around one row and joining it again. Such a
    tensor is kept as a list of `_rows`, and joined once, when something else reads it.
    """

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._rows: dict[Tensor | None, list[Tensor]] = {}
        self._copied = 0

    def run(self, model: Model, inputs: list[Tensor], prefix: str) -> list[Tensor]:
        own: dict[Tensor | None, Tensor] = dict(zip(model.inputs.values(), inputs, strict=True))
        for each in model.operators:
            operands = [own.get(x, x) for x in each.inputs]
            if each.subgraphs:
                results = self._loop(each, [x for x in operands if x])
            else:
                results = self._step(each, operands, prefix)
            own.update(zip(each.outputs, results, strict=True))
        return [own.get(x, x) for x in model.outputs.values()]

    def joined(self, x: Tensor) -> Tensor:
        if rows := self._rows.pop(x, None):
            self.operators.append(Operator("CONCATENATION", [*rows], [x], {"axis": 0}, x.name))
        return x

    def _loop(self, loop: Operator, state: list[Tensor]) -> list[Tensor]:
        (condition, body), step = loop.subgraphs, 0
        while (goes_on := self.run(condition, state, "condition/")[0].data) is not None:
            self._copied += 1 + len(body.operators)
            if not goes_on:
                return state
            if self._copied > _MOST_OPERATORS:
                break
            state, step = self.run(body, state, f"{loop.name}/{step}/"), step + 1
        raise ModelError(
            f"The loop {loop.name!r} has no fixed length, or unrolls to over {_MOST_OPERATORS:,} "
            "operators. Pass the Keras model, SavedModel or ONNX file that it was converted from."
        )

    def _step(self, each: Operator, operands: list[Tensor | None], prefix: str) -> list[Tensor]:
        results = [replace(x, name=prefix + x.name) if prefix else x for x in each.outputs]
        result, data = results[0], [x and x.data for x in operands]
        is_counting = result.dtype.kind != "f" and all(x is not None for x in data)
        if prefix and is_counting and each.kind in _ON_COUNTERS:
            result.data = np.asarray(_ON_COUNTERS[each.kind](*data), result.dtype)
            result.shape = result.data.shape
        elif prefix and each.kind == "FULLY_CONNECTED" and _reads_zeros(each, operands):
            # The first step's state is zeros, so its product is the bias.
            bias = operands[2].data if operands[2:] and operands[2] else np.float32(0)
            result.data = np.broadcast_to(np.asarray(bias), [size or 1 for size in result.shape])
        elif prefix and (rows := self._rows_after(each, operands)) is not None:
            row = rows[0].shape[1:] if rows else result.shape[1:]
            self._rows[result], result.shape = rows, (len(rows), *row)
        else:
            inputs = [x and self.joined(x) for x in operands]
            self.operators.append(
                replace(
                    each, inputs=inputs, outputs=results, name=result.name if prefix else each.name
                )
            )
        return results

    def _rows_after(self, each: Operator, operands: list[Tensor | None]) -> list[Tensor] | None:
        """The rows of the operator's result, if it only cuts or joins lists of them."""
        if (
            each.kind == "CONCATENATION"
            and not each.options.get("axis")
            and self._rows.keys() & operands
        ):
            rows = [row for x in operands if x for row in self._rows.get(x, [x])]
            return rows if all(row.shape[:1] == (1,) for row in rows) else None
        if each.kind != "SLICE":
            return None
        whole, starts, sizes = (x for x in operands if x)
        if (
            starts.data is None
            or sizes.data is None
            or starts.data[1:].any()
            or (sizes.data[1:] != -1).any()
        ):
            return None
        if whole.data is not None:
            listed = [replace(whole, shape=row[None].shape, data=row[None]) for row in whole.data]
        elif (listed := self._rows.get(whole, [])) == []:
            return None
        return listed[starts.data[0] :][: None if sizes.data[0] < 0 else sizes.data[0]]
