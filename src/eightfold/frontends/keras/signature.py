"""A Keras model's inputs: their names, types and nesting, and sizes to trace them at."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Dataset, InputSpec, Source, is_structure, to_numpy
from eightfold.errors import DataError, ModelError
from eightfold.frontends.keras import internals

Shapes = dict[str, tuple[int, ...]]

_LENGTH_SAMPLES = ((8, 16), (64, 128), (2, 4), (256, 512), (4096, 8192))
_LENGTH_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda n: n * 2,
    lambda n: n // 2 or 3,
    lambda n: n - 1 or 4,
)


@dataclass(frozen=True)
class Signature:
    """`structure` nests the input names as the model takes them. `seen` has shapes known to fit."""

    inputs: tuple[InputSpec, ...]
    structure: Any
    seen: Shapes = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, source: Source | None) -> Signature:
        signature = cls._of(model, source)
        if source is None or not signature.has_lengths:
            return signature
        feeds = next(iter(Dataset(source, signature.inputs))).feeds
        return replace(signature, seen={name: array.shape for name, array in feeds.items()})

    @classmethod
    def _of(cls, model: Any, source: Source | None) -> Signature:
        if (graph := internals.graph_of(model)) is not None:
            return cls._declared(internals.declared_inputs(graph))
        if source is not None:
            return cls._from_data(source, internals.built_shapes(model))
        if (shapes := internals.built_shapes(model)) is not None:
            tensors = keras.tree.map_shape_structure(
                lambda s: keras.KerasTensor((None, *s[1:])), shapes
            )
            return cls._named(tensors)
        raise ModelError(
            f"The model {model.name!r} does not know its input shapes. Pass `data`, or call the "
            "model once on a batch."
        )

    @classmethod
    def _declared(cls, tensors: Any) -> Signature:
        if isinstance(tensors, Mapping):
            return cls._named(tensors)
        names = keras.tree.map_structure(internals.input_name, tensors)
        return cls(tuple(map(_spec, keras.tree.flatten(names), keras.tree.flatten(tensors))), names)

    @classmethod
    def _named(cls, tensors: Any) -> Signature:
        names = names_for(tensors, "input")
        specs = tuple(map(_spec, names, keras.tree.flatten(tensors)))
        return cls(specs, keras.tree.pack_sequence_as(tensors, names))

    @classmethod
    def _from_data(cls, source: Source, built: Any) -> Signature:
        """The batch axis is dynamic, and so is any axis on which the batches differ."""
        shapes: list[list[int | None]] = []
        for item in source.read(None):
            inputs = _inputs_in(item, built)
            arrays = keras.tree.flatten(inputs)
            shapes = shapes or [[None, *array.shape[1:]] for array in arrays]
            for shape, array in zip(shapes, arrays, strict=False):
                shape[:] = [a if a == b else None for a, b in zip(shape, array.shape, strict=False)]
        if not shapes:
            raise DataError("The data holds no samples. Pass about 100 real inputs.")
        tensors = [keras.KerasTensor(s, x.dtype) for s, x in zip(shapes, arrays, strict=False)]
        signature = cls._named(keras.tree.pack_sequence_as(inputs, tensors))
        if not isinstance(inputs, Mapping) or built is None or isinstance(built, Mapping):
            return signature
        # The model takes one tensor or a list, and the dict only names them, in that order.
        specs = {spec.name: spec for spec in signature.inputs}
        structure = list(inputs) if _lists_shapes(built) else next(iter(inputs))
        return cls(tuple(specs[name] for name in inputs), structure)

    def packed(self, by_name: Mapping[str, Any]) -> Any:
        return keras.tree.map_structure(by_name.__getitem__, self.structure)

    def call(self, model: Any, by_name: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Call the model as the file runs it. Returns its outputs, and its new states by name."""
        return model(self.packed(by_name), training=False), {}

    @property
    def has_lengths(self) -> bool:
        """Whether any axis but the batch is dynamic."""
        return any(None in (spec.shape or ())[1:] for spec in self.inputs)

    def sample_sizes(self) -> Iterator[tuple[Shapes, Shapes]]:
        """Pairs of input shapes that differ on every dynamic axis, the likeliest to work first."""
        for change in _LENGTH_CHANGES if self.seen else ():
            other = {name: tuple(map(change, shape)) for name, shape in self.seen.items()}
            yield self._filled(2, self.seen), self._filled(3, other)
        for lengths in _LENGTH_SAMPLES[1:4] if self._is_image else _LENGTH_SAMPLES:
            first, second = (
                {s.name: (n,) * len(s.shape or ()) for s in self.inputs} for n in lengths
            )
            yield self._filled(2, first), self._filled(3, second)
            if not self.has_lengths:
                return

    def unseen_sizes(self, traced: Shapes) -> Shapes:
        """Larger, odd and unequal lengths, which may take branches that the trace did not."""
        factor = 1 if self._is_image else 4
        grown = {
            name: tuple((factor * n + 2 * axis) | 1 for axis, n in enumerate(shape))
            for name, shape in traced.items()
        }
        return self._filled(1, grown)

    @property
    def _is_image(self) -> bool:
        return any(len(spec.shape or ()) > 3 for spec in self.inputs)

    def _filled(self, batch: int, lengths: Shapes) -> Shapes:
        return {
            spec.name: tuple(
                size or (lengths[spec.name][axis] if axis else batch)
                for axis, size in enumerate(spec.shape or ())
            )
            for spec in self.inputs
        }

    def random_feeds(self, shapes: Shapes, spread: tuple[int, int] = (-1, 1)) -> dict[str, Array]:
        """Whole-number inputs are 0 or 1, which any embedding table and any mask accepts."""
        random = np.random.default_rng(0)
        return {
            spec.name: (
                random.uniform(*spread, shapes[spec.name])
                if spec.dtype.kind == "f"
                else random.uniform(0, 1, shapes[spec.name]) < 0.8
            ).astype(spec.dtype)
            for spec in self.inputs
        }

    def to_config(self) -> dict[str, Any]:
        inputs = [[spec.name, str(spec.dtype), list(spec.shape or ())] for spec in self.inputs]
        seen = {name: list(shape) for name, shape in self.seen.items()}
        return {"inputs": inputs, "structure": self.structure, "seen": seen}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Signature:
        specs = (InputSpec(n, np.dtype(t), tuple(shape)) for n, t, shape in config["inputs"])
        seen = {name: tuple(shape) for name, shape in config["seen"].items()}
        return cls(tuple(specs), config["structure"], seen)


def names_for(structure: Any, stem: str) -> list[str]:
    """A name for each leaf: its keys in a dict, or else `stem` and its position."""
    paths = [list(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
    if isinstance(structure, Mapping):
        return ["_".join(path) for path in paths]
    return [stem] if len(paths) == 1 else ["_".join([stem, *path]) for path in paths]


def _spec(name: str, tensor: Any) -> InputSpec:
    dtype = "float32" if tensor.dtype in ("float64", "bfloat16") else tensor.dtype
    if dtype == "string":
        raise ModelError(
            f"The input {name!r} takes text. Export the model after its vectorization."
        )
    return InputSpec(name, np.dtype(dtype), tuple(tensor.shape))


def _lists_shapes(built: Any) -> bool:
    return isinstance(built, Sequence) and any(isinstance(shape, Sequence) for shape in built)


def _inputs_in(item: Any, built: Any) -> Any:
    """An item's inputs without its labels. `built` tells two inputs from an input and labels."""
    if isinstance(item, Mapping):
        return {name: to_numpy(x) for name, x in item.items() if name not in ("label", "labels")}
    if not is_structure(item):
        return to_numpy(item)
    if isinstance(item[0], Mapping):
        return _inputs_in(item[0], built)
    parts: Sequence[Any] = item[0] if is_structure(item[0]) else item
    if parts is item:
        if not _lists_shapes(built):
            return to_numpy(item[0])
        parts = item[: len(built)]
    return [to_numpy(part) for part in parts]
