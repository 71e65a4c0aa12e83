"""`Backend` and `Artifact`: all that the rest of Eightfold knows about a runtime and its files."""

from __future__ import annotations

import functools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import InputSpec
from eightfold.errors import MissingExtraError, OutputError
from eightfold.files import PathLike, check_format
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import stored_source
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import UNFUSED, Run, Session
from eightfold.graph.storage import to_proto
from eightfold.passes import Draft, Pass
from eightfold.placement.target import Target
from eightfold.plan import Plan

_log = logging.getLogger(__name__)
LAYER_OPERATORS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN")

FLOAT_LAYERS = {
    *LAYER_OPERATORS,
    *("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits"),
}


_MAKERS = {
    ".onnx": "choose the target 'onnxruntime', 'openvino' or 'tensorrt'",
    ".tflite": "choose the target 'litert'",
    ".keras": "save the Keras model itself",
}
_PROBE = """<ir_version: 9, opset_import: ["": 17]>
probe (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"""


@dataclass(frozen=True)
class Backend(ABC):
    """One runtime: its capabilities, and the `passes` that speed up a calibrated graph for it.

    Attributes:
        holds_signatures: Whether one of its files can hold several graphs.
        translates: Whether `read` turns ONNX into another format, so that a failure may be ours.
    """

    target: Target
    passes: tuple[Pass, ...]
    suffix: ClassVar[str] = ".onnx"
    holds_signatures: ClassVar[bool] = False
    translates: ClassVar[bool] = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled by name, since its tables hold functions."""
        from eightfold.backends import backend_named

        return backend_named, (self.target.name,)

    def check_installed(self) -> None:  # noqa: B027
        """Name the extra that writing needs, before any long work."""

    def admit(self, draft: Draft) -> None:  # noqa: B027
        """Refuse a placed draft that `write` would fail on, before it is calibrated or trained."""

    def inputs_for(self, inputs: Sequence[InputSpec]) -> list[InputSpec]:
        """A float model's inputs, with any size that the file will fix."""
        return list(inputs)

    def check_suffix(self, path: PathLike) -> None:
        """Refuse a name that promises another kind of file, or that would replace one."""
        found = Path(path).suffix.lower()
        if found in _MAKERS and found != self.suffix:
            raise OutputError(
                f"Cannot write {path}: the target {self.target.name!r} writes {self.suffix} files. "
                f"Name it {self.suffix}, or {_MAKERS[found]}."
            )
        check_format(path, self.suffix)

    def join(self, signatures: Sequence[Artifact]) -> list[Artifact]:
        """If it `holds_signatures`: the same artifacts, each now a view of one file of them all."""
        raise NotImplementedError

    @abstractmethod
    def write(self, draft: Draft) -> Artifact:
        """The file for a calibrated draft."""

    @abstractmethod
    def read(self, model: ir.Model) -> Artifact:
        """An ONNX model as this runtime would run it: float, or quantized by any tool."""


@dataclass(frozen=True, eq=False)
class Artifact(ABC):
    """A model in its runtime's format. It has a `plan` if Eightfold quantized it.

    Attributes:
        caveat: What measurements on this machine cannot say.
        is_simulated: Whether `session` only stands in for the runtime.
        may_misread: Whether the runtime loads some ONNX operators that it then computes otherwise.
    """

    backend: Backend
    plan: Plan | None
    caveat: ClassVar[str] = ""
    is_simulated: ClassVar[bool] = False
    may_misread: ClassVar[bool] = False

    @abstractmethod
    def save(self, path: PathLike) -> None: ...

    @abstractmethod
    def with_plan(self, plan: Plan) -> Artifact:
        """The same file, with a plan that differs only in what it says of the layers."""

    @abstractmethod
    def size(self) -> int:
        """The bytes of the files that it was read from, or else those that `save` writes."""

    @abstractmethod
    def as_qdq(self) -> ir.Model:
        """The same function as ONNX with Q/DQ, under the same names. Do not edit it."""

    @abstractmethod
    def runtime(self) -> str:
        """The name and version of what `session` runs in."""

    @abstractmethod
    def session(self, threads: int = 0, lean: bool = False) -> Run:
        """Load it, for `threads` or for all the cores. `lean` gives up speed to save memory."""

    @abstractmethod
    def kernels(self) -> Kernels:
        """How the runtime runs its layers, once it has optimised the graph."""

    @abstractmethod
    def violations(self) -> tuple[str, ...]:
        """A sentence for each of the runtime's rules that it breaks."""

    def to_bytes(self) -> bytes:
        """The file as one piece."""
        return bytes(to_proto(self.as_qdq()).SerializeToString(deterministic=True))

    def undelegated(self) -> dict[str, str]:
        """The operator of each node that the runtime's fast library leaves to slower kernels."""
        return {}

    def turned_ends(self) -> tuple[list[str], list[str]]:
        """The inputs and the outputs that are channels-last in the file alone, not in `session`."""
        return [], []

    def may_saturate(self) -> bool:
        """Whether the runtime's products can saturate 16 bits on this CPU."""
        return not self.is_simulated and cpu_saturates()

    def simulate(self, model: ir.Model, lean: bool = False) -> Run:
        """Load `as_qdq()`, or a copy with probes, in ONNX Runtime as a stand-in for this one."""
        # Fused, another runtime's file could saturate ONNX Runtime's kernels.
        return Session(model, settings=UNFUSED, lean=lean)

    def exact_session(self) -> Run:
        """Load it on slower kernels, which cannot saturate."""
        return Session(self.as_qdq(), settings=UNFUSED)

    def session_or_simulation(self, lean: bool = False) -> Run:
        try:
            return self.session(lean=lean)
        except MissingExtraError as error:
            _log.warning("ONNX Runtime stands in for the target's runtime. %s", error)
            return self.simulate(self.as_qdq(), lean)

    def repeatable(self) -> Artifact:
        """Itself, or if it draws noise, a copy with the draws fixed: to measure, never to save."""
        model = repeatable(self.as_qdq())
        return self if model is self.as_qdq() else self.backend.read(model)

    def operator_times(self, feeds: Mapping[str, Array]) -> Counter[str]:
        """The microseconds of each operator that the runtime runs. Empty without its profiler."""
        return Counter()


@dataclass(frozen=True)
class Kernels:
    """How the convolutions and matrix products run.

    Attributes:
        integer: How many run on integer kernels.
        float_layers: The names of those with weights that run in float.
        float_products: How many products of two activations, as in attention, run in float.
        operators: A count of every operator in the runtime's graph.
        dequantized: The names of any nodes that are known to compute in float on what a DQ gives.
    """

    integer: int
    float_layers: tuple[str, ...]
    float_products: int
    operators: Counter[str]
    dequantized: tuple[str, ...] = ()


def has_weights(node: ir.Node) -> bool:
    return "Conv" in node.op_type or any(stored_source(v) is not None for v in node.inputs[:2])


class Originals:
    """Finds the file's names for fused nodes, which keep a part of their name, or their tensors."""

    def __init__(self, model: ir.Model) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYER_OPERATORS]
        self._names = [name_of(node) for node in layers]
        self._by_clue = {clue: name_of(node) for node in layers for clue in clues_of(node)}
        self._by_clue |= {name: name for name in self._names}

    def find(self, clues: list[str]) -> str:
        """The layer's own name, given a fused node's name and then any others that it carries."""
        if known := next((clue for clue in clues if clue in self._by_clue), None):
            return self._by_clue[known]
        return max((name for name in self._names if name in clues[0]), key=len, default=clues[0])


def clues_of(node: ir.Node) -> list[str]:
    return [value.name for value in (node.outputs[0], *node.inputs[1:2]) if value and value.name]


@functools.cache
def cpu_saturates() -> bool:
    """Whether this CPU adds pairs of uint8 x int8 products in 16 bits, as x86 without VNNI does.

    Multiplying the largest codes is surer than reading the CPU's flags.
    """
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    (sums,) = Session(ir.from_onnx_text(_PROBE), threads=1)(feeds)
    return bool((sums != 64 * 255 * 127).any())
