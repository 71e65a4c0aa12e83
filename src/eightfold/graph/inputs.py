"""Describes a model's inputs to the data pipeline."""

from functools import cache, partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import InputSpec
from eightfold.errors import ModelError
from eightfold.graph.editing import name_of
from eightfold.graph.footprint import footprint_of
from eightfold.graph.input_uses import (
    dims_of,
    is_additive_mask,
    may_mix_rows,
    needs_scaled_pixels,
    recurrent_axis,
)
from eightfold.graph.qdq.reader import quantized_node
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Session

_ROWS, _FREE_LENGTH = 3, 32
_TOLERANCE = 1e-4  # The tolerance, relative to an output's absmax, for kernels that reorder sums.


def inputs_of(model: ir.Model) -> list[InputSpec]:
    """The model's inputs, with what its graph shows about how data must be fed to them."""
    specs, footprint, mixes = [], footprint_of(model), cache(partial(_mixes_batch_samples, model))
    outputs = tuple(map(dims_of, model.graph.outputs))
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            raise ModelError(f"The input {value.name!r} is not a tensor, so data cannot feed it.")
        dims = dims_of(value)
        spec = InputSpec(
            name_of(value),
            value.type.dtype.numpy(),
            None if dims is None else tuple(d if isinstance(d, int) else None for d in dims),
            axis_names=tuple(d if isinstance(d, str) else None for d in dims or ()),
            outputs=outputs,
            recurrent_axis=recurrent_axis(value),
            is_additive_mask=is_additive_mask(value),
            needs_scaled_pixels=needs_scaled_pixels(value),
            footprint=footprint,
            mixes_rows=mixes,
        )
        specs.append(spec)
    return specs


def _mixes_batch_samples(model: ir.Model, batch_axes: tuple[tuple[str, int], ...]) -> bool:
    """Whether samples in a batch affect each other, tested by changing the middle one of three."""
    if quantized_node(model) or not any(map(may_mix_rows, model.graph.all_nodes())):
        return False
    specs, axes, random = inputs_of(model), dict(batch_axes), np.random.default_rng(0)
    if any(spec.shape is None or spec.dtype.kind not in "biuf" for spec in specs):
        return False
    feeds: dict[str, Array] = {}
    for spec in specs:
        sizes = enumerate(spec.shape or ())
        shape = [_ROWS if axis == axes.get(spec.name) else n or _FREE_LENGTH for axis, n in sizes]
        values = random.standard_normal(shape) if spec.dtype.kind == "f" else np.ones(shape)
        feeds[spec.name] = np.asarray(values, spec.dtype)
    name, axis = batch_axes[0]
    changed = feeds[name].copy()
    changed.swapaxes(0, axis)[1] = 0
    try:
        run = Session(repeatable(model), lean=True)
        outputs = zip(run(feeds), run(feeds | {name: changed}), strict=True)
    except ModelError:  # The model may reject synthetic inputs.
        return False
    return any(_did_other_samples_change(a, b) for a, b in outputs if isinstance(a, np.ndarray))


def _did_other_samples_change(before: Array, after: Array) -> bool:
    """Whether the first and last samples' outputs changed, on every possible batch axis."""
    if before.dtype.kind != "f" or before.shape != after.shape or not np.isfinite(before).all():
        return False
    differs = np.abs(after - before) > _TOLERANCE * np.abs(before).max(initial=0)
    axes = [axis for axis, length in enumerate(before.shape) if length == _ROWS]
    return bool(axes) and all(differs.take([0, -1], axis).any() for axis in axes)
