"""Runs a file on the simulator of Qualcomm's NPU that `onnxruntime-qnn` has for x86 Linux."""

import importlib.metadata
import importlib.util
import pickle
import platform
import select
import subprocess
import sys
import weakref
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from eightfold.arithmetic import Array
from eightfold.backends.base import FLOAT_LAYERS, Kernels, has_weights
from eightfold.backends.onnx_file import OnnxArtifact
from eightfold.backends.qnn import worker
from eightfold.errors import ModelError
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import QdqNode, quantized_node
from eightfold.graph.session import UNFUSED, Run, Session, serialized
from eightfold.graph.storage import weight_bytes

_PATIENCE_SECONDS = 60  # It grows by five seconds for each megabyte of weights.


def has_simulator() -> bool:
    is_x86_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    return is_x86_linux and importlib.util.find_spec("onnxruntime_qnn") is not None


class Simulator:
    """A compiled model, in a process of its own, since on some graphs the simulator never ends.

    Attributes:
        partitions: Each one's provider, and the op types of its nodes by name.
    """

    def __init__(self, model: ir.Model) -> None:
        self._seconds = _PATIENCE_SECONDS + 5 * (weight_bytes(model) >> 20)
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, _end, process)
        self.partitions: list[tuple[str, dict[str, str]]]
        self.partitions = self._ask(serialized(model, self), "compile the model")

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        return list(self._ask(dict(feeds), "run the model on this data"))

    def _ask(self, request: object, task: str) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        answer: Any = f"it has crashed, or did not finish in {self._seconds} seconds"
        with suppress(EOFError, OSError):
            pickle.dump(request, requests)
            requests.flush()
            if select.select([answers], [], [], self._seconds)[0]:
                answer = pickle.load(answers)
            else:
                self._process.kill()
        if isinstance(answer, str):
            raise ModelError(f"The NPU's simulator cannot {task}: {answer}")
        return answer


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


class QnnArtifact(OnnxArtifact):
    is_timed = False

    @property
    def caveat(self) -> str:  # type: ignore[override]
        if has_simulator():
            return "No NPU was run. Its simulator shows accuracy and partitions, but not speed."
        return (
            "No NPU was run, and nor was its simulator, which needs the 'qnn' extra on x86 Linux. "
            "ONNX Runtime's CPU stood in, so nodes that would fall back to the CPU are not counted."
        )

    def runtime(self) -> str:
        if has_simulator():
            return (
                f"the simulator of onnxruntime-qnn {importlib.metadata.version('onnxruntime-qnn')}"
            )
        return f"ONNX Runtime {ort.__version__} with Q/DQ unfused, not QNN"

    def session(self, threads: int = 0, lean: bool = False) -> Run:
        if has_simulator() and quantized_node(self.model):
            return self._compiled
        return Session(self.model, threads=threads, settings=UNFUSED, lean=lean)

    @cached_property
    def _compiled(self) -> Simulator:
        """Compiling takes seconds, so the check's runs and its count of nodes share one."""
        return Simulator(self.model)

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_compiled"}

    def on_cpu(self) -> dict[str, str] | None:
        if not (has_simulator() and quantized_node(self.model)):
            return None
        on_cpu = (nodes for name, nodes in self._compiled.partitions if name != worker.PROVIDER)
        return {name: kind for nodes in on_cpu for name, kind in nodes.items()}

    def may_saturate(self) -> bool:
        return False

    def kernels(self) -> Kernels:
        """The NPU runs a layer in integers if DQs feed both operands, and otherwise in float16."""
        nodes, on_cpu = list(self.model.graph.all_nodes()), self.on_cpu() or {}
        layers = [node for node in nodes if node.op_type in FLOAT_LAYERS]
        floats = [
            x for x in layers if x.name in on_cpu or not all(map(QdqNode.feeding, x.inputs[:2]))
        ]
        names = tuple(name_of(node) for node in floats if has_weights(node))
        operators = Counter(node.op_type for node in nodes)
        return Kernels(len(layers) - len(floats), names, len(floats) - len(names), operators)
