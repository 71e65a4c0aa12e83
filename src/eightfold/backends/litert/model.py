"""A LiteRT model as plain dataclasses: NHWC, with the schema's names, and no LiteRT import."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eightfold.arithmetic import Array, Format
from eightfold.backends.litert.archive import PackedFiles

DEFAULT_SIGNATURE = "serving_default"
LAYERS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
"""The convolutions and products, each with the indices of its input, its weights and its bias."""

SUBGRAPH_OPTIONS = ("condSubgraphIndex", "bodySubgraphIndex")
"""The options of a WHILE that give its subgraphs' places in the file."""

DYNAMIC_RANGE = "asymmetricQuantizeInputs"
"""The option of a FULLY_CONNECTED that quantizes each row of a float input as it runs."""

FUSED_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
"""Its inputs 18 and 19 are its states: variables, which nothing in the graph makes."""

CUSTOM_OPTIONS = "custom"
"""The option that holds a custom operator's options, as the file's own bytes."""

INT32_TYPE = 2
"""The schema's `TensorType` value for int32, for the options that name a type."""

Shape = tuple[int | None, ...]
"""A tensor's shape, with `None` for a dynamic axis."""


@dataclass(frozen=True, eq=False)
class Quantization:
    """Scales and zero points, per tensor or along `axis`: `real = (code - zero_point) * scale`.

    `bits` is 16 for int16 codes, and otherwise 8.
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    bits: int = 8

    @classmethod
    def of(cls, scale: Any, zero_point: Any = 0, axis: int = 0, bits: int = 8) -> Quantization:
        scale = np.asarray(scale, np.float32).ravel()
        zero_point = np.broadcast_to(np.ravel(zero_point), scale.shape).astype(np.int64)
        return cls(scale, zero_point, axis if scale.size > 1 else 0, bits)

    @property
    def format(self) -> Format:
        """That of an activation's codes: int8, or symmetric int16."""
        return Format(self.bits, signed=True, symmetric=self.bits > 8)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[bytes, bytes, int, int]:
        return self.scale.tobytes(), self.zero_point.tobytes(), self.axis, self.bits

    def dequantize(self, codes: Array) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(codes.ndim)]
        steps = codes.astype(np.float32) - self.zero_point.astype(np.float32).reshape(shape)
        return np.asarray(steps * self.scale.reshape(shape))


@dataclass(eq=False)
class Tensor:
    """A LiteRT tensor. A constant has `data`; `is_packed` marks int8 codes stored as int4.

    `first_shape` is a dynamic tensor's shape until it is resized. By default, dynamic axes are 1.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    data: Array | None = field(default=None, repr=False)
    quantization: Quantization | None = field(default=None, repr=False)
    is_packed: bool = False
    first_shape: tuple[int, ...] = ()
    is_variable: bool = False


@dataclass(eq=False)
class Operator:
    """One operator of a LiteRT graph.

    Attributes:
        kind: A builtin's name, such as `CONV_2D`, or a custom operator's own code.
        options: The fields of its builtin options, as the schema's Python classes name them.
            `padding` and `fusedActivationFunction` hold names, such as `SAME` and `RELU6`.
        name: The name of the source layer, if known, and otherwise that of the first output.
        subgraphs: The condition and the body of a WHILE.
        version: A custom operator's. A builtin is written with the lowest that fits.
    """

    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    subgraphs: tuple[Model, ...] = ()
    version: int = 0

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None


@dataclass(frozen=True)
class Envelope:
    """The parts of a .tflite file that apps read but LiteRT does not run, such as metadata.

    Attributes:
        entries: The metadata that is not Eightfold's, by name.
        packed: The files of the zip archive at the file's end, if it has one.
        graph_index: Where the signature's subgraph is among the file's.
        listed: The inputs and the outputs that the signature lists, in its own order.
        tail: The operators from the custom ones on, if `custom.head_of` has cut them off.
    """

    description: str = "Eightfold"
    entries: tuple[tuple[str, bytes], ...] = ()
    packed: PackedFiles | None = None
    graph_name: str = "main"
    graph_index: int = 0
    listed: tuple[tuple[str, ...], ...] | None = None
    tail: Model | None = None


@dataclass
class Model:
    """One signature: its inputs and outputs by name, and its operators in execution order."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    operators: list[Operator]
    metadata: dict[str, bytes] = field(default_factory=dict)
    signature: str = DEFAULT_SIGNATURE
    envelope: Envelope = field(default=Envelope(), repr=False)
    file: str = "the model"  # The model's name in error messages.

    def tensors(self) -> list[Tensor]:
        used = (x for each in self.operators for x in (*each.inputs, *each.outputs) if x)
        return list(dict.fromkeys([*self.inputs.values(), *used, *self.outputs.values()]))

    def with_subgraphs(self) -> list[Model]:
        """This model, and then the subgraphs of its loops, at any depth."""
        inner = (part for each in self.operators for part in each.subgraphs)
        return [self, *(each for part in inner for each in part.with_subgraphs())]
