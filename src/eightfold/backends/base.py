"""`Backend` and `Artifact`: all that the rest of Eightfold knows about a runtime and its files."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import onnx_ir as ir

from eightfold.backends.kernels import Kernels
from eightfold.files import PathLike
from eightfold.graph.session import UNFUSED, Runner, Session
from eightfold.passes import Draft, Pass
from eightfold.placement.target import Target
from eightfold.plan import Plan

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend(ABC):
    """One runtime: its capabilities, and the passes that speed up a calibrated graph for it."""

    target: Target
    rewrites: tuple[Pass, ...]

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
        caveat: What measurements cannot say, if `session` only stands in for the runtime.
    """

    backend: Backend
    plan: Plan | None
    caveat: ClassVar[str] = ""

    @abstractmethod
    def save(self, path: PathLike) -> None: ...

    @abstractmethod
    def size(self) -> int:
        """The bytes that `save` writes."""

    @abstractmethod
    def as_qdq(self) -> ir.Model:
        """The same function as ONNX with Q/DQ, under the same names. Do not edit it."""

    @abstractmethod
    def runtime(self) -> str:
        """The name and version of what `session` runs in."""

    @abstractmethod
    def session(self, threads: int = 0, lean: bool = False) -> Runner:
        """Load it, for `threads` or for all the cores. `lean` gives up speed to save memory."""

    @abstractmethod
    def kernels(self) -> Kernels:
        """How the runtime runs its layers, once it has optimised the graph."""

    @abstractmethod
    def violations(self) -> tuple[str, ...]:
        """A sentence for each of the runtime's rules that it breaks."""

    def is_runtime_installed(self) -> bool:
        return True

    def simulate(self, model: ir.Model, lean: bool = False) -> Runner:
        """Load `as_qdq()`, or a copy with probes, in ONNX Runtime as a stand-in for this one."""
        # Fused, another runtime's file could saturate ONNX Runtime's kernels.
        return Session(model, settings=UNFUSED, lean=lean)

    def exact_session(self) -> Runner:
        """Load it on slower kernels, which cannot saturate."""
        return Session(self.as_qdq(), settings=UNFUSED)

    def session_or_simulation(self, lean: bool = False) -> Runner:
        if self.is_runtime_installed():
            return self.session(lean=lean)
        name = self.backend.target.name
        _log.warning("The runtime of %r is not installed, so ONNX Runtime stands in for it.", name)
        return self.simulate(self.as_qdq(), lean)
