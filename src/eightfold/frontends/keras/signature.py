"""A Keras model's inputs: their names, types and nesting, and sizes to trace them at."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Dataset, InputSpec, Source, is_structure, to_numpy
from eightfold.errors import DataError, ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.preprocessing import (
    has_tokenizer,
    image_size_of,
    is_run_by_call,
    preprocessed,
    preprocessor_of,
)
from eightfold.frontends.keras.states import states_of, with_states
from eightfold.frontends.keras.tensor import Tensor

Shapes = dict[str, tuple[int, ...]]

_LENGTH_SAMPLES = ((8, 16), (64, 128), (2, 4), (256, 512), (4096, 8192))
_LENGTH_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda n: n * 2,
    lambda n: n // 2 or 3,
    lambda n: n - 1 or 4,
)


@dataclass(frozen=True)
class Signature:
    """The inputs of the exported model, and how they map to the Keras model's argument.

    Attributes:
        structure: The input names, nested as the model takes them.
        seen: Input shapes from the user's data, which the model is known to accept.
        preprocesses: Whether the inputs go through the model's preprocessor first.
        states: The names of the last inputs, which are the states of stateful layers.
    """

    inputs: tuple[InputSpec, ...]
    structure: Any
    seen: Shapes = field(default_factory=dict)
    preprocesses: bool = False
    states: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: Any, source: Source | None) -> Signature:
        signature = cls._infer_without_states(model, source).with_states_of(model)
        if source is None or not signature.has_lengths:
            return signature
        feeds = next(iter(Dataset(source, signature.inputs))).feeds
        return replace(signature, seen={name: array.shape for name, array in feeds.items()})

    @classmethod
    def _infer_without_states(cls, model: Any, source: Source | None) -> Signature:
        plain, preprocessor = cls._infer_from_call_inputs(model, source), preprocessor_of(model)
        if preprocessor is None or has_tokenizer(model):
            return plain
        feeds = plain.random_feeds(next(plain.sample_sizes())[0])
        if is_run_by_call(model, keras.tree.map_structure(_tensors(feeds).get, plain.structure)):
            return plain
        return replace(cls._of_preprocessor_input(plain, model, source), preprocesses=True)

    @classmethod
    def _of_preprocessor_input(
        cls, signature: Signature, model: Any, source: Source | None
    ) -> Signature:
        """The signature of the preprocessor's input, preferring the data's shape to the model's."""
        size = image_size_of(model.preprocessor)
        spec, *others = signature.inputs
        if others or not spec.shape:
            return signature
        if size and len(spec.shape) == 4:
            is_last = keras.config.image_data_format() == "channels_last"
            shape = (None, *size, spec.shape[3]) if is_last else (None, spec.shape[1], *size)
            spec = replace(spec, shape=shape)
        with suppress(DataError):  # An image folder has no size of its own.
            seen = cls._infer_from_data(source, model).inputs[0].shape if source else None
            sizes = tuple(n or 0 for n in seen or ())
            if seen and len(seen) == len(spec.shape or ()) and not spec.fits(sizes, 0):
                spec = replace(spec, shape=seen)
        return replace(signature, inputs=(spec,))

    def with_states_of(self, model: Any) -> Signature:
        states = tuple(_spec(name, variable) for name, _, variable in states_of(model))
        return replace(self, inputs=self.inputs + states, states=tuple(x.name for x in states))

    @classmethod
    def _infer_from_call_inputs(cls, model: Any, source: Source | None) -> Signature:
        if (graph := internals.graph_of(model)) is not None:
            return cls._from_declared_inputs(internals.declared_inputs(graph))
        if source is not None:
            return cls._infer_from_data(source, model).batched_as_states(model)
        if (shapes := internals.built_shapes(model)) is not None:
            tensors = keras.tree.map_shape_structure(
                lambda s: keras.KerasTensor((None, *s[1:])), shapes
            )
            return cls._from_tensor_structure(tensors).batched_as_states(model)
        raise ModelError(
            f"The model {model.name!r} does not know its input shapes. Pass `data`, or call the "
            "model once on a batch."
        )

    def batched_as_states(self, model: Any) -> Signature:
        for *_, state in states_of(model):
            specs = (replace(x, shape=(state.shape[0], *(x.shape or ())[1:])) for x in self.inputs)
            return replace(self, inputs=tuple(specs))
        return self

    @classmethod
    def _from_declared_inputs(cls, tensors: Any) -> Signature:
        if isinstance(tensors, Mapping):
            return cls._from_tensor_structure(tensors)
        names = keras.tree.map_structure(internals.input_name, tensors)
        return cls(tuple(map(_spec, keras.tree.flatten(names), keras.tree.flatten(tensors))), names)

    @classmethod
    def _from_tensor_structure(cls, tensors: Any) -> Signature:
        names = names_for(tensors, "input")
        specs = tuple(map(_spec, names, keras.tree.flatten(tensors)))
        return cls(specs, keras.tree.pack_sequence_as(tensors, names))

    @classmethod
    def _infer_from_data(cls, source: Source, model: Any) -> Signature:
        """Infer a signature from data. The batch axis and any axis that varies are dynamic."""
        shapes: list[list[int | None]] = []
        built, states = internals.built_shapes(model), {name for name, *_ in states_of(model)}
        for item in source.read(None):
            inputs = _inputs_without_labels(item, built)
            if isinstance(inputs, Mapping):
                inputs = {name: x for name, x in inputs.items() if name not in states}
            arrays = keras.tree.flatten(inputs)
            shapes = shapes or [[None, *array.shape[1:]] for array in arrays]
            for shape, array in zip(shapes, arrays, strict=False):
                shape[:] = [a if a == b else None for a, b in zip(shape, array.shape, strict=False)]
        if not shapes:
            raise DataError("The data holds no samples. Pass about 100 real inputs.")
        tensors = [keras.KerasTensor(s, x.dtype) for s, x in zip(shapes, arrays, strict=False)]
        signature = cls._from_tensor_structure(keras.tree.pack_sequence_as(inputs, tensors))
        if not isinstance(inputs, Mapping) or built is None or isinstance(built, Mapping):
            return signature
        # The model takes one tensor or a list, and the dict only names them, in that order.
        specs = {spec.name: spec for spec in signature.inputs}
        structure = list(inputs) if _is_list_of_shapes(built) else next(iter(inputs))
        return cls(tuple(specs[name] for name in inputs), structure)

    def call(
        self, model: Any, by_name: Mapping[str, Any], training: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """Call the model as the file runs it. Returns its outputs, and its new states by name."""
        tensors = _tensors(by_name)
        inputs = keras.tree.map_structure(tensors.__getitem__, self.structure)
        inputs = preprocessed(model, inputs) if self.preprocesses else inputs
        if not self.states or training:
            return model(inputs, training=training), {}
        states = {name: tensors[name] for name in self.states}
        return with_states(model, states, lambda: model(inputs, training=False))

    @property
    def has_lengths(self) -> bool:
        """Whether any axis but the batch is dynamic."""
        return any(None in (spec.shape or ())[1:] for spec in self.inputs)

    def sample_sizes(self) -> Iterator[tuple[Shapes, Shapes]]:
        """Pairs of input shapes that differ on every dynamic axis, the likeliest to work first."""
        if self.seen:
            for change in _LENGTH_CHANGES:
                other = {name: tuple(map(change, shape)) for name, shape in self.seen.items()}
                yield self._concrete_shapes(2, self.seen), self._concrete_shapes(3, other)
        for lengths in _LENGTH_SAMPLES[1:4] if self._has_image_input else _LENGTH_SAMPLES:
            first, second = (
                {s.name: (n,) * len(s.shape or ()) for s in self.inputs} for n in lengths
            )
            yield self._concrete_shapes(2, first), self._concrete_shapes(3, second)
            if not self.has_lengths:
                return
        if self.seen:  # The model may declare a dynamic length, yet accept only one.
            yield self._concrete_shapes(2, self.seen), self._concrete_shapes(3, self.seen)

    def unseen_sizes(self, traced: Shapes) -> Shapes:
        """Larger, odd and unequal lengths, which may take branches that the trace did not."""
        factor = 1 if self._has_image_input else 4
        grown = {
            name: tuple((factor * n + 2 * axis) | 1 for axis, n in enumerate(shape))
            for name, shape in traced.items()
        }
        return self._concrete_shapes(1, grown)

    @property
    def _has_image_input(self) -> bool:
        return any(len(spec.shape or ()) > 3 for spec in self.inputs)

    def _concrete_shapes(self, batch: int, lengths: Shapes) -> Shapes:
        return {
            spec.name: tuple(
                size or (lengths[spec.name][axis] if axis else batch)
                for axis, size in enumerate(spec.shape or ())
            )
            for spec in self.inputs
        }

    def random_feeds(self, shapes: Shapes, spread: tuple[int, int] = (-1, 1)) -> dict[str, Array]:
        """Random inputs. Integers are 0 or 1, valid as any index or mask, or uint8 pixels."""
        random = np.random.default_rng(0)
        return {
            spec.name: (
                random.uniform(*spread, shapes[spec.name])
                if spec.dtype.kind == "f" or (spec.dtype == np.uint8 and spread == (0, 255))
                else random.uniform(0, 1, shapes[spec.name]) < 0.8
            ).astype(spec.dtype)
            for spec in self.inputs
        }

    def to_config(self) -> dict[str, Any]:
        inputs = [
            [spec.name, str(spec.dtype), list(spec.shape or ())]
            for spec in self.inputs
            if spec.name not in self.states
        ]
        seen = {name: list(shape) for name, shape in self.seen.items()}
        return {
            "inputs": inputs,
            "structure": self.structure,
            "seen": seen,
            "preprocesses": self.preprocesses,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], model: Any) -> Signature:
        specs = (InputSpec(n, np.dtype(t), tuple(shape)) for n, t, shape in config["inputs"])
        seen = {name: tuple(shape) for name, shape in config["seen"].items()}
        signature = cls(tuple(specs), config["structure"], seen, config.get("preprocesses", False))
        return signature.with_states_of(model)


def names_for(structure: Any, stem: str) -> list[str]:
    """A name for each leaf: its keys in a dict, or else `stem` and its position."""
    paths = [list(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
    if isinstance(structure, Mapping):
        return ["_".join(path) for path in paths]
    return [stem] if len(paths) == 1 else ["_".join([stem, *path]) for path in paths]


def _tensors(by_name: Mapping[str, Any]) -> dict[str, Any]:
    convert = keras.ops.convert_to_tensor
    return {name: x if isinstance(x, Tensor) else convert(x) for name, x in by_name.items()}


def _spec(name: str, tensor: Any) -> InputSpec:
    dtype = "float32" if tensor.dtype in ("float64", "bfloat16") else tensor.dtype
    if dtype == "string":
        raise ModelError(
            f"The input {name!r} takes strings, which a quantized file cannot. Make a model of the "
            "layers after the TextVectorization or StringLookup, and feed that numbers."
        )
    return InputSpec(name, np.dtype(dtype), tuple(tensor.shape))


def _is_list_of_shapes(built: Any) -> bool:
    return isinstance(built, Sequence) and any(isinstance(shape, Sequence) for shape in built)


def _inputs_without_labels(item: Any, built: Any) -> Any:
    """A data item's inputs without labels. The `built` shapes say how many inputs there are."""
    if isinstance(item, Mapping):
        return {name: to_numpy(x) for name, x in item.items() if name not in ("label", "labels")}
    if not is_structure(item):
        return to_numpy(item)
    if isinstance(item[0], Mapping):
        return _inputs_without_labels(item[0], built)
    parts: Sequence[Any] = item[0] if is_structure(item[0]) else item
    if parts is item:
        if not _is_list_of_shapes(built):
            return to_numpy(item[0])
        parts = item[: len(built)]
    return [to_numpy(part) for part in parts]
