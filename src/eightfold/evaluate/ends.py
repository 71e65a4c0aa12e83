"""Pairs the inputs and outputs of two models, whose converters may have named them differently."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import ModelError, listing
from eightfold.graph.editing import name_of
from eightfold.graph.input_uses import dims_of
from eightfold.graph.qdq.reader import IntegerIO

# What TensorFlow adds to a name: for a signature, for an integer input or output, and for a tensor.
_AFFIXES = re.compile(r"^serving_default_|(:0)?(_u?int8)?$")
_NUMBERED = re.compile(r"(?:Identity|output)(?:_(\d{1,9}))?")


@dataclass(frozen=True)
class End:
    """An input or output. It `is_real` if it holds floats, or their codes."""

    name: str
    shape: tuple[int | None, ...] | None
    is_real: bool

    def fits(self, other: End) -> bool:
        if self.shape is None or other.shape is None:
            return self.is_real == other.is_real
        sizes = zip(self.shape, other.shape, strict=False)
        is_alike = self.is_real == other.is_real and len(self.shape) == len(other.shape)
        return is_alike and all(a == b or None in (a, b) for a, b in sizes)


Sides = Sequence[Sequence[End]]
"""A model's inputs, and its outputs."""


@dataclass(frozen=True)
class Ends:
    """Which input and output of a quantized model stands for each of the float model's.

    Attributes:
        inputs: The quantized model's name for each float input.
        outputs: The position among the quantized model's outputs of each float output.
        notes: A warning, if outputs were paired by nothing but their order.
    """

    inputs: Mapping[str, str]
    outputs: Sequence[int]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, float_model: ir.Model, quantized: ir.Model) -> Ends:
        return cls.between(_sides_of(float_model), _sides_of(quantized))

    @classmethod
    def between(cls, ours: Sides, theirs: Sides) -> Ends:
        """Pair the float model's ends, `ours`, by name, or else by shape and type."""
        (inputs, outputs), (their_inputs, their_outputs) = ours, theirs
        places = _paired(inputs, their_inputs)
        if len(places) < len(inputs) or len(inputs) != len(their_inputs):
            raise _unpaired_error("inputs", inputs, their_inputs, places)
        names = {end.name: their_inputs[places[at]].name for at, end in enumerate(inputs)}
        places, is_renamed = _paired(outputs, their_outputs), [*names] != [*names.values()]
        if len(outputs) != len(their_outputs) or (is_renamed and len(places) < len(outputs)):
            raise _unpaired_error("outputs", outputs, their_outputs, places)
        # A tool that keeps the names of the inputs mostly keeps the order of the outputs.
        left = [at for at in _in_order(outputs) if at not in places]
        free = [at for at in _in_order(their_outputs) if at not in places.values()]
        places |= dict(zip(left, free, strict=True))
        note = (
            f"The outputs {listing(outputs[at].name for at in left)} were compared with "
            f"{listing(their_outputs[at].name for at in free)}, in that order, since neither names "
            "nor shapes tell them apart. If that is wrong, give them the same names in both models."
        )
        return cls(names, [places[at] for at in sorted(places)], (note,) if len(left) > 1 else ())

    def feeds(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The float model's feeds, under the quantized model's names."""
        return {self.inputs[name]: array for name, array in feeds.items()}


def _sides_of(model: ir.Model) -> Sides:
    def end(value: ir.Value, is_coded: object) -> End:
        dims, is_real = dims_of(value), value.dtype is None or value.dtype.is_floating_point()
        shape = None if dims is None else tuple(n if isinstance(n, int) else None for n in dims)
        return End(name_of(value), shape, is_real or bool(is_coded))

    codes, graph = IntegerIO(model), model.graph
    inputs = [end(value, value.name in codes.inputs) for value in graph.inputs]
    return inputs, list(map(end, graph.outputs, codes.outputs))


def _paired(ours: Sequence[End], theirs: Sequence[End]) -> dict[int, int]:
    """The position in `theirs` of each of `ours` that is beyond doubt.

    Names count only if all of them match: `input_2` may be one model's second input and the
    other's first. Position never counts, since TFLiteConverter reorders inputs and outputs.
    """
    wanted, given = ([end.name for end in ends] for ends in (ours, theirs))
    if sorted(wanted) == sorted(given):
        return dict(enumerate(map(given.index, wanted)))
    wanted, given = ([_AFFIXES.sub("", name) for name in names] for names in (wanted, given))
    options = {at: {i for i, x in enumerate(theirs) if end.fits(x)} for at, end in enumerate(ours)}
    if sorted(wanted) == sorted(set(given)):
        options = {at: fitting & {given.index(wanted[at])} for at, fitting in options.items()}
    places: dict[int, int] = {}
    while sure := [at for at, left in options.items() if len(left) == 1]:
        (place,) = options.pop(sure[0])
        places[sure[0]] = place
        options = {at: left - {place} for at, left in options.items()}
    return places


def _in_order(ends: Sequence[End]) -> list[int]:
    """The positions of the ends: by number if TensorFlow numbered them all, or else as they are."""
    numbers = [int(x[1] or 0) for end in ends if (x := _NUMBERED.fullmatch(end.name))]
    return sorted(range(len(ends)), key=numbers.__getitem__ if len(numbers) == len(ends) else None)


def _unpaired_error(
    side: str, ours: Sequence[End], theirs: Sequence[End], places: Mapping[int, int]
) -> ModelError:
    left = [end for at, end in enumerate(ours) if at not in places]
    free = [end for at, end in enumerate(theirs) if at not in places.values()]
    if len(ours) == len(theirs) and all(sum(map(end.fits, free)) > 1 for end in left):
        return ModelError(
            f"The float model's {side} {listing(end.name for end in left)} cannot be paired with "
            f"the quantized one's {listing(end.name for end in free)}: their names differ, their "
            "shapes are alike, and converters change their order. Give them the same names in "
            "both models, or pass a float file that the quantized one's converter wrote."
        )
    return ModelError(
        f"These are not the same model: the float one has the {side} {_described(ours)}, and the "
        f"quantized one {_described(theirs)}. Pass the model that was quantized."
    )


def _described(ends: Sequence[End]) -> str:
    return ", ".join(
        f"{x.name!r} {'' if x.is_real else 'of integers '}of shape {x.shape}" for x in ends
    )
