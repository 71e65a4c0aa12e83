"""Warns of calibration data that fits the model, but that will give it the wrong ranges."""

import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.mask_tracing import trace
from eightfold.data import Batch
from eightfold.errors import EightfoldWarning, listing
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.input_uses import SHAPE_READERS, is_additive_mask, rescales_pixels
from eightfold.statistics import Extremes, Statistics

# An input this small is a setting, such as Piper's three scales. A state has dozens of values.
_LARGEST_SETTING = 8


@dataclass
class _Variation:
    """Whether an input has held one value only, and whether all its samples have been the same."""

    first: Array
    is_uniform: bool = True
    is_repeated: bool = True

    def add(self, array: Array, axis: int | None) -> None:
        self.is_uniform = self.is_uniform and bool((array == self.first.flat[0]).all())
        samples = None if axis is None else np.moveaxis(array, axis, 0)
        self.is_repeated = (
            self.is_repeated
            and samples is not None
            and all(np.array_equal(sample, self.first) for sample in samples)
        )


class DataChecks:
    """Checks the batches of a calibration pass. `ranged` names the tensors with static ranges."""

    def __init__(self, graph: FloatGraph, ranged: Collection[str]) -> None:
        self._graph, self._ranged = graph.graph, ranged
        self._variations: dict[str, _Variation] = {}
        self._pixels: set[str] = set()
        self._samples = 0

    def add(self, batch: Batch) -> None:
        self._samples += batch.size
        # Zeros and ones in uint8 are a mask, or pixels that need no scaling.
        self._pixels.update(n for n in batch.from_uint8 if batch.feeds[n].max(initial=0) > 1)
        for name, array in batch.feeds.items():
            if array.size:
                axis = batch.axes.inputs.get(name)
                if name not in self._variations:
                    first = array if axis is None else array.take(0, axis)
                    self._variations[name] = _Variation(np.array(first))
                self._variations[name].add(array, axis)

    def uniform_inputs(self) -> dict[str, Extremes]:
        """The float inputs that held one value only, for `placeholders` to find."""
        return {
            name: Extremes.of(seen.first)
            for name, seen in self._variations.items()
            if seen.is_uniform and seen.first.dtype.kind == "f" and np.isfinite(seen.first).all()
        }

    def warn(self, too_alike: str | None) -> None:
        """Warn of faults in the data. The `too_alike` message is used only if there is no other."""
        if not self._ranged:
            return
        messages = list(self._data_warnings())
        if too_alike and not messages:
            messages.append(too_alike)
        for message in messages:
            warnings.warn(message, EightfoldWarning, stacklevel=2)

    def _data_warnings(self) -> Iterator[str]:
        inputs = [value for value in self._graph.inputs if value.name in self._variations]
        if self._samples == 1:
            yield (
                f"The calibration data holds a single sample of {listing(map(name_of, inputs))}, "
                "so whatever exceeds its ranges will be clipped. Pass about 100 real inputs."
            )
        is_blank = all(seen.is_uniform for seen in self._variations.values())
        if still := [name_of(value) for value in inputs if is_blank or self._never_varied(value)]:
            is_uniform = all(self._variations[name].is_uniform for name in still)
            what = "one value only" if is_uniform else "the same values in every sample"
            noun, each = ("inputs", "each") if len(still) > 1 else ("input", "it")
            yield (
                f"The {noun} {listing(still)} never varied in the calibration data: {each} "
                f"holds {what}, which gives no range for what follows. Pass real inputs. "
                "For a state or a cache, record real calls with ef.Recorder(session, folder)."
            )
        if raw := [name_of(v) for v in inputs if v.name in self._pixels and not rescales_pixels(v)]:
            yield (
                f"The float input {listing(raw)} was given uint8 values, and the model does not "
                "rescale them. Preprocess pixels as for the float model, such as x / 255. If it "
                "does take 0 to 255, pass them as float32."
            )

    def _never_varied(self, value: ir.Value) -> bool:
        """Whether an input that should vary, being no mask and no setting, never varied."""
        seen = self._variations[name_of(value)]
        is_still = seen.is_uniform or (seen.is_repeated and self._samples > 1)
        if not is_still or seen.first.dtype.kind != "f":
            return False
        return _would_distort_ranges(self._graph, value, seen.first, self._ranged)


def placeholders(
    graph: ir.Graph, statistics: Statistics, ranged: Collection[str]
) -> list[ir.Value]:
    """The inputs that held one value, such as an all-zero state, while others had real data."""
    uniform = {}
    for value in graph.inputs:
        seen = statistics.extremes.get(name_of(value))
        if seen and seen.overall[0] == seen.overall[1]:
            known_size = math.prod(x for x in value.shape or () if isinstance(x, int))
            uniform[value] = np.broadcast_to(seen.overall[0], known_size)
    if len(uniform) == len(graph.inputs):
        return []
    return [x for x, sample in uniform.items() if _would_distort_ranges(graph, x, sample, ranged)]


def _would_distort_ranges(
    graph: ir.Graph, value: ir.Value, sample: Array, ranged: Collection[str]
) -> bool:
    """Whether a float input that always equals `sample` gives wrong calibration ranges."""
    if value.name in ranged and not sample.any():
        return True
    is_setting = sample.size <= _LARGEST_SETTING
    return not (is_setting or _is_mask(graph, value, sample)) and _sets_range(graph, value, ranged)


def _is_mask(graph: ir.Graph, value: ir.Value, sample: Array) -> bool:
    use = trace(graph, value, (0, 1))
    is_open_gate = bool(use.zeroed) and bool(sample.any()) and np.isin(sample, (0, 1)).all()
    is_named = "mask" in name_of(value).lower()
    return bool(is_named or use.hidden or is_open_gate or is_additive_mask(value))


def _sets_range(graph: ir.Graph, value: ir.Value, ranged: Collection[str]) -> bool:
    """Whether a tensor with a static range depends on the values of this input."""
    reached = {value}
    for node in graph:
        if node.op_type not in SHAPE_READERS and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return any(tensor.name in ranged for tensor in reached)
