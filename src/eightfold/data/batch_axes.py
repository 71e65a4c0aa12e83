"""Finds the axis along which each input and output of a model holds its samples, if it has one."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from eightfold.data.spec import Dims, InputSpec
from eightfold.errors import listing

Shapes = Mapping[str, tuple[int, ...]]

# Usual names of batch and time axes. "N" is left out: it also counts points, boxes or frames.
_BATCH = re.compile(r"batch|^bs?z?$", re.IGNORECASE)
_TIME = re.compile(r"seq|time|len|step|token|^t$", re.IGNORECASE)


@dataclass(frozen=True)
class BatchAxes:
    """The batch axes of a model's inputs and outputs. With none, each call is one sample.

    Attributes:
        inputs: The batch axis of each input that has one.
        outputs: For each output, the axes that may be its batch axis, the likeliest first.
        fixed_size: The batch size, if the model takes only one.
        is_divisible: Whether the evidence is good enough to cut batches and to join them.
        is_named: Whether the model gives all these axes one name, so that their lengths must agree.
    """

    inputs: Mapping[str, int] = field(default_factory=dict)
    outputs: tuple[tuple[int, ...], ...] = ()
    fixed_size: int | None = None
    is_divisible: bool = False
    is_named: bool = False

    @classmethod
    def of(cls, inputs: Sequence[InputSpec]) -> BatchAxes:
        """Infer the batch axes from the model's declared inputs alone, without data."""
        arrays = [spec for spec in inputs if spec.shape != ()]
        if not arrays:
            return cls()
        if name := _batch_axis_name(arrays):
            found = {spec.name: _batch_axis_by_name(spec, name) for spec in arrays}
        elif any(spec.recurrent_axis for spec in arrays):
            found = {spec.name: spec.recurrent_axis for spec in arrays}
        elif any(spec.size(0) is None for spec in arrays):
            found = {spec.name: _guess_dynamic_batch_axis(spec) for spec in arrays}
        else:
            return _fixed_size_batch_axes(arrays)
        axes = {key: axis for key, axis in found.items() if axis is not None}
        # Beside a state that has no batch axis, a free axis is more likely to be time.
        has_state = any(spec.name not in axes and not _is_setting(spec) for spec in arrays)
        is_sure = bool(_BATCH.search(name or ""))
        if not axes or (not is_sure and (has_state or arrays[0].mixes_rows((*axes.items(),)))):
            return cls()
        return _along(arrays, axes)

    def for_shapes(self, inputs: Sequence[InputSpec], shapes: Shapes) -> BatchAxes:
        """These batch axes, or other axes if only those make arrays of `shapes` fit the model."""
        arrays = [spec for spec in inputs if spec.shape != () and spec.name in shapes]
        free = self.inputs if self.is_divisible else {}
        misfits = [x for x in arrays if not x.fits(shapes[x.name], free.get(x.name))]
        if not misfits or any(free.values()):
            return self
        # Try axis 0 for every input; then, for fixed shapes, the axis whose size does not fit.
        guesses = [{spec.name: 0 for spec in arrays}]
        if all(spec in misfits or _is_setting(spec) for spec in arrays):
            guesses.append({x.name: 0 if x.fits(shapes[x.name], 0) else 1 for x in misfits})
        for axes in guesses:
            found = _along(arrays, axes)
            is_even = len(set(found.lengths(shapes).values())) == 1 and 0 in axes.values()
            if is_even and all(x.fits(shapes[x.name], axes.get(x.name)) for x in arrays):
                return found
        return self

    def lengths(self, shapes: Shapes) -> dict[str, int]:
        """The number of samples in each input that has a batch axis."""
        known = ((name, shapes.get(name, ()), axis) for name, axis in self.inputs.items())
        return {name: shape[axis] for name, shape, axis in known if axis < len(shape)}

    def whole(self) -> BatchAxes:
        return replace(self, is_divisible=False)

    def describe(self, inputs: Sequence[InputSpec]) -> str:
        names: dict[int | str, list[str]] = {}
        for spec in inputs:
            names.setdefault(self.inputs.get(spec.name, "none"), []).append(spec.name)
        axes = "; ".join(f"{axis} for {listing(each)}" for axis, each in names.items())
        if self.is_divisible:
            return f"Batch axes: {axes}. If that is wrong, pass ef.Feeds(data)."
        return f"Batch axes: {axes}. Each item is run as one whole call."


def _along(arrays: Sequence[InputSpec], axes: Mapping[str, int]) -> BatchAxes:
    batched = [(spec, axes[spec.name]) for spec in arrays if spec.name in axes]
    sizes = {spec.size(axis) for spec, axis in batched} - {None}
    names = {spec.axis_name(axis) for spec, axis in batched}
    if len(sizes) > 1:
        return BatchAxes()
    size = sizes.pop() if sizes else None
    states = {spec.shape: axis for spec, axis in batched if axis}
    outputs = tuple(_output_batch_axes(dims, names, size, states) for dims in arrays[0].outputs)
    return BatchAxes(axes, outputs, size, True, len(names) == 1 and None not in names)


def _batch_axis_name(arrays: Sequence[InputSpec]) -> str | None:
    """The symbolic size that the model's inputs and outputs show to be the batch."""
    names = [name for spec in arrays for name in spec.axis_names if name]
    first = [name for spec in arrays if (name := spec.axis_name(0))]
    if called := [name for name in (*first, *names) if _BATCH.search(name)]:
        return called[0]
    if recurrent := [s.axis_name(s.recurrent_axis) for s in arrays if s.recurrent_axis]:
        return recurrent[0]
    outputs = [dims for dims in arrays[0].outputs if dims]
    kept = {dim for dims in outputs for dim in dims}
    second = [name for spec in arrays if spec.axis_name(0) and (name := spec.axis_name(1))]
    # The batch is axis 1 if axis 0 is named like time, or if the outputs keep only axis 1.
    later = [
        name
        for name in second
        if all(map(_TIME.search, first))
        or (kept.isdisjoint(first) and any(dims[0] == name for dims in outputs))
    ]
    likely = [name for name in (*later, *first) if not _TIME.search(name)]
    return max(likely, key=lambda name: (name in later, names.count(name)), default=None)


def _batch_axis_by_name(spec: InputSpec, name: str) -> int | None:
    if name not in spec.axis_names:
        # A float vector whose axis has another name may hold settings, not samples.
        is_list = len(spec.shape or ()) == 1 and spec.dtype.kind == "f" and spec.axis_name(0)
        return None if is_list else _guess_dynamic_batch_axis(spec)
    # An input with the batch axis twice is pairwise between samples, so it cannot be split.
    return spec.axis_names.index(name) if spec.axis_names.count(name) == 1 else None


def _guess_dynamic_batch_axis(spec: InputSpec) -> int | None:
    """Guess the batch axis: a dynamic first axis, or a dynamic second as in (2, batch, 128)."""
    axes = (0, 1) if len(spec.shape or ()) > 2 and spec.size(0) not in (None, 1) else (0,)
    free = (a for a in axes if spec.size(a) is None and not _TIME.search(spec.axis_name(a) or ""))
    return next(free, None)


def _is_setting(spec: InputSpec) -> bool:
    return spec.shape is not None and len(spec.shape) == 1 and spec.size(0) is not None


def _fixed_size_batch_axes(arrays: Sequence[InputSpec]) -> BatchAxes:
    """The batch axes of a model with fixed first axes, from a size that all inputs share."""
    main = [spec for spec in arrays if not _is_setting(spec)] or arrays
    shared = (x.size(0) for x in main if all(x.size(0) in (s.shape or ())[:2] for s in main))
    if (size := next(shared, None)) is None:
        return BatchAxes()
    starts = {spec.name: (spec.shape or ())[:2] for spec in arrays}
    found = _along(arrays, {name: two.index(size) for name, two in starts.items() if size in two})
    doubts = (
        any(found.inputs.values()),
        bool(found.outputs) and not any(axes[:1] == (0,) for axes in found.outputs),
        any(len(s.shape or ()) == 3 and s.size(1) == 1 for s in arrays),  # (time, 1, features)
        len(arrays) > 1 and any(len(s.shape or ()) > 2 and s.size(1) == size for s in arrays),
        any(_is_setting(s) and s.dtype.kind == "f" and s.name in found.inputs for s in arrays),
    )
    return found.whole() if size > 1 and any(doubts) else found


def _output_batch_axes(
    dims: Dims | None,
    names: set[str | None],
    size: int | None,
    states: Mapping[tuple[int | None, ...] | None, int],
) -> tuple[int, ...]:
    if dims is None:
        return (0,)
    if named := [axis for axis, dim in enumerate(dims) if dim and dim in names]:
        return (named[0],)
    sizes = tuple(dim if isinstance(dim, int) else None for dim in dims)
    if sizes in states:  # A state output has the batch axis of the state input of its shape.
        return (states[sizes],)
    first = next((axis for axis, length in enumerate(sizes) if length in (size, None)), None)
    if first is None:
        return ()
    return (first, *(a for a in range(first + 1, len(sizes)) if size and sizes[a] == size))
