"""Runs a file on the simulator of Qualcomm's NPU that `onnxruntime-qnn` has for x86 Linux."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import onnxruntime as ort

from eightfold.backends.base import FLOAT_LAYERS, Kernels, has_weights
from eightfold.backends.onnx_file import OnnxArtifact
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.reader import QdqNode, quantized_node
from eightfold.graph.session import UNFUSED, Run, Session

_PROVIDER = "QNNExecutionProvider"
# Without a chip's number, the simulator compiles for one that lacks several kernels.
_SNAPDRAGON_8_GEN_3 = "57"


def has_simulator() -> bool:
    is_x86_linux = sys.platform == "linux" and platform.machine() == "x86_64"
    return is_x86_linux and importlib.util.find_spec("onnxruntime_qnn") is not None


@functools.cache
def _library() -> str:
    """Register the provider, and give the path of the NPU's library."""
    package = importlib.import_module("onnxruntime_qnn")
    if not any(device.ep_name == _PROVIDER for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(_PROVIDER, package.get_library_path())
    return str(package.get_qnn_htp_path())


def add_npu(options: ort.SessionOptions) -> None:
    settings = {
        "backend_path": _library(),
        "soc_model": _SNAPDRAGON_8_GEN_3,
        "offload_graph_io_quantization": "0",
    }
    devices = [device for device in ort.get_ep_devices() if device.ep_name == _PROVIDER]
    options.add_provider_for_devices(devices, settings)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """The simulator prints a notice as it starts, which would spoil a command's JSON."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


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
    def _compiled(self) -> Session:
        """Compiling takes seconds, so the check's runs and its count of nodes share a session."""
        with _output_to_stderr():
            return Session(self.model, add_provider=add_npu)

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name != "_compiled"}

    def on_cpu(self) -> dict[str, str] | None:
        if not has_simulator():
            return None
        parts = self._compiled.partitions()
        return {
            name: kind for provider, nodes in parts if provider != _PROVIDER for name, kind in nodes
        }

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
