"""The backend for OpenVINO's CPU plugin."""

import math
import os
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from eightfold.algorithms.transformer_speed import TRANSFORMER_SPEEDUPS
from eightfold.arithmetic import Array, Format
from eightfold.backends.base import Kernels, Originals
from eightfold.backends.onnx_file import COMPILER_KERNELS, FileRules, OnnxArtifact, OnnxBackend
from eightfold.backends.openvino.barriers import add_barriers
from eightfold.backends.openvino.costs import COSTS
from eightfold.errors import import_extra
from eightfold.graph.editing import is_padded, name_of, operand
from eightfold.graph.qdq.layers import store_weights
from eightfold.graph.qdq.writer import Encoding, quantize_activations
from eightfold.graph.session import PROFILED_RUNS, Run, runtime_errors, serialized
from eightfold.graph.weights import Weights
from eightfold.placement.operators import is_light, is_pooling
from eightfold.placement.target import Kernel, Target, kernels_for

_WITH_WEIGHTS = (
    *("Convolution", "Deconvolution", "DeformableConvolution"),
    *("FullyConnected", "RNNCell", "RNNSeq"),
)
_INTEGERS = ("i8", "u8")
_VECTOR = 16
_TELEMETRY = "openvino_telemetry"


def _openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, or the import sends a usage report.

    Only that package's later versions read the opt-out variable, so setting it is not enough.
    """
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    modules: dict[str, Any] = sys.modules
    imported = modules.get(_TELEMETRY)
    modules[_TELEMETRY] = None
    try:
        return import_extra("openvino", "openvino", "Running a file in OpenVINO")
    finally:
        del modules[_TELEMETRY]
        if imported:
            modules[_TELEMETRY] = imported


class OpenVinoSession:
    """A model compiled for the CPU. `threads` of 0 means all the cores."""

    def __init__(self, model: ir.Model, threads: int = 0, profile: bool = False) -> None:
        core = _openvino().Core()
        # Without the precision hint, some CPUs would run the float parts in 16 bits.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        settings["PERF_COUNT"] = profile
        source = serialized(model, self)
        with runtime_errors("OpenVINO cannot load the model"):
            self._compiled = core.compile_model(core.read_model(source), "CPU", settings)
        self._request = self._compiled.create_infer_request()
        # OpenVINO drops the inputs that nothing reads, so those must not be fed.
        known = {name for port in self._compiled.inputs for name in port.get_names()}
        self._inputs = [name_of(value) for value in model.graph.inputs if value.name in known]

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        with runtime_errors("OpenVINO cannot run the model on this data"):
            results = self._request.infer({name: feeds[name] for name in self._inputs})
        return [results[port] for port in self._compiled.outputs]

    def runtime_graph(self) -> list[dict[str, str]]:
        """What OpenVINO records of each node that it runs."""
        nodes = self._compiled.get_runtime_model().get_ordered_ops()
        return [{key: value.astype(str) for key, value in n.get_rt_info().items()} for n in nodes]

    def operator_times(self) -> Counter[str]:
        """With `profile`, the mean microseconds of each operator in the runs so far."""
        times = Counter[str]()
        for node in self._request.profiling_info:
            times[node.node_type] += round(node.real_time.total_seconds() * 1e6)
        return times


class OpenVinoArtifact(OnnxArtifact):
    may_misread = True

    def runtime(self) -> str:
        return f"OpenVINO {_openvino().__version__.partition('-')[0]}"

    def session(self, threads: int = 0, lean: bool = False) -> Run:
        return OpenVinoSession(self.model, threads)

    def kernels(self) -> Kernels:
        nodes, originals = OpenVinoSession(self.model).runtime_graph(), Originals(self.model)
        layers = [node for node in nodes if node["layerType"] in (*_WITH_WEIGHTS, "MatMul")]
        floats = list(filter(_runs_in_float, layers))
        names = tuple(
            originals.find(node["originalLayersNames"].replace("/WithoutBiases", "").split(","))
            for node in floats
            if node["layerType"] in _WITH_WEIGHTS
        )
        operators = Counter(node["layerType"] for node in nodes if node["layerType"] != "Const")
        return Kernels(len(layers) - len(floats), names, len(floats) - len(names), operators)

    def operator_times(self, feeds: Mapping[str, Array]) -> Counter[str]:
        session = OpenVinoSession(self.model, threads=1, profile=True)
        for _ in range(PROFILED_RUNS):
            session(feeds)
        return session.operator_times()


def _runs_in_float(node: Mapping[str, str]) -> bool:
    """Whether a node has a float kernel, as a transposed convolution of int8 precision may."""
    return node["runtimePrecision"] not in _INTEGERS or node["primitiveType"].endswith("f32")


def _is_plain_average(pool: ir.Node) -> bool:
    """Whether OpenVINO's integer pooling is correct here. It pads with code 0, not the zero point.

    A result smaller than a vector goes to kernels that rescale it twice, or misapply its zero
    point.
    """
    counts_padding = pool.attributes.get_int("count_include_pad", 0)
    sizes = [x if isinstance(x, int) else _VECTOR for x in pool.outputs[0].shape or ()][1:]
    is_tiny = bool(sizes) and math.prod(sizes) < _VECTOR
    return not (counts_padding or is_tiny) and "dilations" not in pool.attributes


def _is_int8_safe_conv(conv: ir.Node) -> bool:
    """Whether the convolution avoids two faults of OpenVINO's integer kernels.

    The 3-D kernel for one input channel is wrong on a single plane that it has to pad. With AVX2,
    the threads of a strided 1x1 kernel spoil each other's samples at 8, 24, 40... input channels.
    """
    shape, weights = operand(conv).shape, Weights.of(conv)
    is_one_plane = shape is not None and len(shape) == 5 and shape[1] == shape[2] == 1
    is_strided = max(conv.attributes.get_ints("strides", [1])) > 1
    is_pointwise = weights is not None and set(weights.shape[2:]) == {1}
    has_half_vector = weights is not None and weights.input_channels % _VECTOR == _VECTOR // 2
    races = is_strided and is_pointwise and has_half_vector
    return not (races or (is_one_plane and is_padded(conv)))


OPENVINO = OnnxBackend(
    Target(
        "openvino",
        {
            **COMPILER_KERNELS,
            **kernels_for("AveragePool GlobalAveragePool", Kernel("none", takes=_is_plain_average)),
            "ReduceMean": Kernel("none", takes=lambda x: is_pooling(x) and _is_plain_average(x)),
            "Conv": Kernel("none", takes=_is_int8_safe_conv),
        },
        activations=(Format(),),
        weights=Format(signed=True, symmetric=True, narrow=True, pair_safe=True),
        fuses=is_light,
        folds_weights=False,
        partial_blocks=False,
        costs=COSTS,
    ),
    TRANSFORMER_SPEEDUPS,
    Encoding((quantize_activations, store_weights, add_barriers)),
    FileRules(("INT8", "UINT8"), ("INT4", "UINT4", "INT8", "UINT8", "INT32")),
    OpenVinoArtifact,
)
