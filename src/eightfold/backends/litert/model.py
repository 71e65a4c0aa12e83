"""A LiteRT model as plain data, which needs no LiteRT: channels last, and in the schema's words."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.archive import PackedFiles

DEFAULT_SIGNATURE = "serving_default"
LAYERS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
"""The convolutions and products, each with the indices of its input, its weights and its bias."""

DYNAMIC_RANGE = "asymmetricQuantizeInputs"
"""The option of a FULLY_CONNECTED that quantizes each row of a float input as it runs."""

INT32_TYPE = 2
"""The schema's number for int32, in the options that name a type."""

Shape = tuple[int | None, ...]
"""`None` stands for a dynamic axis."""


@dataclass(frozen=True, eq=False)
class Quantization:
    """`real = (code - zero_point) * scale`. Both are vectors: of one value, or along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0

    @classmethod
    def of(cls, scale: Any, zero_point: Any = 0, axis: int = 0) -> Quantization:
        scale = np.asarray(scale, np.float32).ravel()
        zero_point = np.broadcast_to(np.ravel(zero_point), scale.shape).astype(np.int64)
        return cls(scale, zero_point, axis if scale.size > 1 else 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[bytes, bytes, int]:
        return self.scale.tobytes(), self.zero_point.tobytes(), self.axis

    def dequantize(self, codes: Array) -> Array:
        shape = [-1 if axis == self.axis else 1 for axis in range(codes.ndim)]
        steps = codes.astype(np.float32) - self.zero_point.astype(np.float32).reshape(shape)
        return np.asarray(steps * self.scale.reshape(shape))


@dataclass(eq=False)
class Tensor:
    """A constant has `data`. `is_packed` marks int8 codes that the file holds as int4.

    `first_shape` is that of a dynamic tensor until it is resized. By default its free axes are 1.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    data: Array | None = field(default=None, repr=False)
    quantization: Quantization | None = field(default=None, repr=False)
    is_packed: bool = False
    first_shape: tuple[int, ...] = ()


@dataclass(eq=False)
class Operator:
    """One node.

    Attributes:
        kind: A builtin's name, such as `CONV_2D`, or a custom operator's own code.
        options: The fields of its builtin options, as the schema's Python classes name them.
            `padding` and `fusedActivationFunction` hold names, such as `SAME` and `RELU6`.
        name: That of the layer it comes from, if known. Otherwise that of its first output.
    """

    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    name: str = ""

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None


@dataclass(frozen=True)
class Envelope:
    """What a file holds around a signature's operators, which apps read and LiteRT does not run.

    Attributes:
        entries: The metadata that is not Eightfold's, by name.
        packed: The files of the zip archive at the file's end, if it has one.
        graph_index: Where the signature's subgraph is among the file's.
        listed: The inputs and the outputs that the signature lists, in its own order.
    """

    description: str = "Eightfold"
    entries: tuple[tuple[str, bytes], ...] = ()
    packed: PackedFiles | None = None
    graph_name: str = "main"
    graph_index: int = 0
    listed: tuple[tuple[str, ...], ...] | None = None


@dataclass
class Model:
    """One signature: its ends by their names, and its operators in the order in which they run."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    operators: list[Operator]
    metadata: dict[str, bytes] = field(default_factory=dict)
    signature: str = DEFAULT_SIGNATURE
    envelope: Envelope = field(default=Envelope(), repr=False)
    file: str = "the model"  # What messages call it.

    def tensors(self) -> list[Tensor]:
        used = (x for each in self.operators for x in (*each.inputs, *each.outputs) if x)
        return list(dict.fromkeys([*self.inputs.values(), *used, *self.outputs.values()]))
