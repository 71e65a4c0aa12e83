"""`Backend` and `Artifact`: what every runtime offers the pipeline and the evaluation."""

from __future__ import annotations

import functools
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.config.settings import Settings
from eightfold.data import InputSpec
from eightfold.errors import MissingExtraError, OutputError
from eightfold.files import PathLike, check_format
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import stored_source
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import UNFUSED, Run, Session
from eightfold.graph.storage import to_proto
from eightfold.graph.weights import PRODUCTS, ROTATION, WITHOUT_KERNEL
from eightfold.passes import Draft, Pass
from eightfold.placement.target import Target
from eightfold.plan import Plan

_log = logging.getLogger(__name__)
LAYER_OPERATORS = (*PRODUCTS, *WITHOUT_KERNEL, "Einsum")

FLOAT_LAYERS = {
    *LAYER_OPERATORS,
    *("Attention", "FusedConv", "FusedGemm", "FusedMatMul", "MatMulNBits"),
}


ARRAY_SUFFIXES = (".cc", ".cpp")
"""The suffixes of the C++ array that a target for microcontrollers writes."""
_ADVICE_BY_SUFFIX = {
    **dict.fromkeys((*ARRAY_SUFFIXES, ".c", ".h"), ".cc with the target 'litert-micro'"),
    ".onnx": "choose the target 'onnxruntime', 'openvino' or 'tensorrt'",
    ".tflite": "choose the target 'litert'",
    ".keras": "save the Keras model itself",
}
_SATURATION_TEST_MODEL = """<ir_version: 9, opset_import: ["": 17]>
probe (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"""


@dataclass(frozen=True)
class Backend(ABC):
    """One runtime: its capabilities, and the `passes` that speed up a calibrated graph.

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
        """Pickle a backend by its name, since its tables hold functions."""
        from eightfold.backends import backend_named

        return backend_named, (self.target.name,)

    def target_for(self, config: Settings) -> Target:
        """The capabilities that this config's file can use."""
        return self.target

    def carries_custom_operators(self, config: Settings) -> bool:
        """Whether its file can keep, in float, the custom operators of a source in its format."""
        return False

    def check_installed(self) -> None:  # noqa: B027
        """Raise early if the optional dependency that `write` needs is not installed."""

    def admit(self, draft: Draft) -> None:  # noqa: B027
        """Reject a draft that `write` would fail on, before it is calibrated or trained."""

    def inputs_for(self, inputs: Sequence[InputSpec]) -> list[InputSpec]:
        """A float model's inputs, with any dynamic size that this runtime needs made static."""
        is_fixed = self.target.fixed_sizes
        return [
            replace(x, shape=(x.shape[0] or 1, *x.shape[1:])) if is_fixed and x.shape else x
            for x in inputs
        ]

    @property
    def writes_arrays(self) -> bool:
        """Whether its files can be saved as C++ too."""
        return False

    def check_suffix(self, path: PathLike) -> None:
        """Reject an output path whose suffix, or existing file, is of another model format."""
        found = Path(path).suffix.lower()
        if found in _ADVICE_BY_SUFFIX and found != self.suffix:
            raise OutputError(
                f"Cannot write {path}: the target {self.target.name!r} writes {self.suffix} files. "
                f"Name it {self.suffix}, or {_ADVICE_BY_SUFFIX[found]}."
            )
        check_format(path, self.suffix)

    def join(self, signatures: Sequence[Artifact]) -> list[Artifact]:
        """Merge artifacts into one multi-signature file, and return each as a view of it."""
        raise NotImplementedError

    @abstractmethod
    def write(self, draft: Draft) -> Artifact:
        """Build the runtime's model file from a calibrated draft."""

    @abstractmethod
    def read(self, model: ir.Model) -> Artifact:
        """Wrap an ONNX model, float or quantized by any tool, as this runtime would run it."""


@dataclass(frozen=True, eq=False)
class Artifact(ABC):
    """A model in its runtime's format. It has a `plan` if Eightfold quantized it.

    Attributes:
        caveat: What measurements on this machine cannot say.
        is_simulated: Whether `session` only stands in for the runtime.
        is_timed: Whether the time that `session` takes says anything of the runtime's.
        may_misread: Whether the runtime loads some ONNX operators that it then computes otherwise.
    """

    backend: Backend
    plan: Plan | None
    caveat: ClassVar[str] = ""
    is_simulated: ClassVar[bool] = False
    is_timed: ClassVar[bool] = True
    may_misread: ClassVar[bool] = False

    @abstractmethod
    def save(self, path: PathLike) -> None: ...

    @abstractmethod
    def with_plan(self, plan: Plan) -> Artifact:
        """A copy of the artifact with `plan`, which may differ only in its layer records."""

    @abstractmethod
    def size(self) -> int:
        """The size in bytes of the files that were read, or else of those that `save` writes."""

    @abstractmethod
    def as_qdq(self) -> ir.Model:
        """The equivalent ONNX Q/DQ model, with the same names. Callers must not edit it."""

    @abstractmethod
    def runtime(self) -> str:
        """The name and version of the runtime that `session` uses."""

    @abstractmethod
    def session(self, threads: int = 0, lean: bool = False) -> Run:
        """Load the model on `threads` threads (0: all cores). `lean` trades speed for memory."""

    @abstractmethod
    def kernels(self) -> Kernels:
        """Which layers run on integer kernels and which in float, after graph optimization."""

    @abstractmethod
    def violations(self) -> tuple[str, ...]:
        """One message for each of the runtime's rules that the model breaks."""

    def to_bytes(self) -> bytes:
        """The serialized model, with its weights embedded."""
        return bytes(to_proto(self.as_qdq()).SerializeToString(deterministic=True))

    def undelegated(self) -> dict[str, str]:
        """The op type, by node name, of the nodes that the delegate (XNNPACK) does not take."""
        return {}

    def on_cpu(self) -> dict[str, str] | None:
        """For an NPU, the op type by name of each node that falls back to the CPU, if known."""
        return None

    def firmware(self) -> dict[str, int]:
        """For a microcontroller, the bytes of `flash` and, where measured, of the `arena`."""
        return {}

    def turned_ends(self) -> tuple[list[str], list[str]]:
        """The names of the inputs and outputs that are NHWC in the file but NCHW in `session`."""
        return [], []

    def may_saturate(self) -> bool:
        """Whether the runtime's int8 kernels can saturate their 16-bit sums on this CPU."""
        return not self.is_simulated and cpu_saturates()

    def simulate(self, model: ir.Model, lean: bool = False) -> Run:
        """Load `as_qdq()`, or a copy with probes, in ONNX Runtime to simulate the target."""
        # Q/DQ stay unfused, since another runtime's weights could saturate ONNX Runtime's kernels.
        return Session(model, settings=UNFUSED, lean=lean)

    def exact_session(self) -> Run:
        """Load the model on slower kernels that cannot saturate."""
        return Session(self.as_qdq(), settings=UNFUSED)

    def session_or_simulation(self, lean: bool = False) -> Run:
        try:
            return self.session(lean=lean)
        except MissingExtraError as error:
            _log.warning("ONNX Runtime stands in for the target's runtime. %s", error)
            return self.simulate(self.as_qdq(), lean)

    def repeatable(self) -> Artifact:
        """The artifact with any random ops made deterministic: to measure, never to save."""
        model = repeatable(self.as_qdq())
        return self if model is self.as_qdq() else self.backend.read(model)

    def operator_times(self, feeds: Mapping[str, Array]) -> Counter[str]:
        """Microseconds spent in each op type. Empty if the runtime has no profiler."""
        return Counter()


@dataclass(frozen=True)
class Kernels:
    """Which convolutions and matrix products run on integer kernels, and which in float.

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
    operands = (x for x in node.inputs[:2] if x and not (x.name or "").startswith(ROTATION))
    return "Conv" in node.op_type or any(stored_source(x) is not None for x in operands)


class Originals:
    """Maps the runtime's fused nodes back to the original layers, by node or tensor name."""

    def __init__(self, model: ir.Model) -> None:
        layers = [node for node in model.graph.all_nodes() if node.op_type in LAYER_OPERATORS]
        self._names = [name_of(node) for node in layers]
        self._by_clue = {clue: name_of(node) for node in layers for clue in clues_of(node)}
        self._by_clue |= {name: name for name in self._names}

    def find(self, clues: list[str]) -> str:
        """The original layer's name, given a fused node's name and then its tensors' names."""
        if known := next((clue for clue in clues if clue in self._by_clue), None):
            return self._by_clue[known]
        return max((name for name in self._names if name in clues[0]), key=len, default=clues[0])


def clues_of(node: ir.Node) -> list[str]:
    return [value.name for value in (node.outputs[0], *node.inputs[1:2]) if value and value.name]


@functools.cache
def cpu_saturates() -> bool:
    """Whether this CPU adds pairs of uint8 x int8 products in 16 bits, as x86 without VNNI does.

    Running a product of the largest codes is more reliable than reading the CPU's flags.
    """
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    (sums,) = Session(ir.from_onnx_text(_SATURATION_TEST_MODEL), threads=1)(feeds)
    return bool((sums != 64 * 255 * 127).any())
