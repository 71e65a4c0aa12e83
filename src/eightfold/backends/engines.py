"""The engines that `verify` can run a file in. Each target names one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir
import onnxruntime as ort

from eightfold.arithmetic import Array
from eightfold.backends.kernels import Kernels, onnxruntime_kernels, written_kernels
from eightfold.backends.openvino import OpenVinoSession, openvino_kernels, openvino_name
from eightfold.graph.session import UNFUSED, Session


class Runner(Protocol):
    def run(self, feeds: Mapping[str, Array]) -> list[Array]: ...


@dataclass(frozen=True)
class Engine:
    """One way to run a file.

    Attributes:
        load: Takes a model and a number of threads, where 0 means all the cores.
        caveat: What its figures cannot say, if it only stands in for the target's runtime.
    """

    name: Callable[[], str]
    load: Callable[[ir.Model, int], Runner]
    kernels: Callable[[ir.Model], Kernels]
    caveat: str = ""


ENGINES = {
    "onnxruntime": Engine(
        lambda: f"ONNX Runtime {ort.__version__}",
        lambda model, threads: Session(model, threads=threads),
        onnxruntime_kernels,
    ),
    "openvino": Engine(openvino_name, OpenVinoSession, openvino_kernels),
    "stand-in": Engine(
        lambda: f"ONNX Runtime {ort.__version__} with Q/DQ unfused, not TensorRT",
        lambda model, threads: Session(model, threads=threads, settings=UNFUSED),
        written_kernels,
        caveat="TensorRT was not run. The latency is ONNX Runtime's on this CPU, not TensorRT's, "
        "and the integer kernels are those that the file's Q/DQ ask for. Time the file with "
        "`trtexec --onnx=FILE` on your GPU.",
    ),
}
