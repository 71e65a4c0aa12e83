"""The backend for TensorRT. Its files are checked against its rules, and run in ONNX Runtime."""

from collections import Counter

import onnx_ir as ir
import onnxruntime as ort

from eightfold.algorithms.transformer_speed import TRANSFORMER_SPEEDUPS
from eightfold.arithmetic import Format
from eightfold.backends.base import FLOAT_LAYERS, Kernels, has_weights
from eightfold.backends.onnx_file import COMPILER_KERNELS, FileRules, OnnxArtifact, OnnxBackend
from eightfold.graph.editing import name_of
from eightfold.graph.half_precision import as_written
from eightfold.graph.qdq.layers import state_kernel_shapes, store_weights, with_rounded_bias
from eightfold.graph.qdq.reader import QdqNode, quantized_kind
from eightfold.graph.qdq.writer import Encoding, quantize_activations
from eightfold.graph.session import UNFUSED, Run, Session
from eightfold.placement.operators import is_light
from eightfold.placement.target import Target

_FLOATS = ("FLOAT8E4M3FN", "FLOAT4E2M1")


class TensorRtArtifact(OnnxArtifact):
    is_simulated = True
    caveat = (
        "TensorRT was not run. The latency is ONNX Runtime's on this CPU, not TensorRT's, "
        "and the integer kernels are those that the file's Q/DQ ask for. Time the file with "
        "`trtexec --onnx=FILE` on your GPU."
    )

    def runtime(self) -> str:
        return f"ONNX Runtime {ort.__version__} with Q/DQ unfused, not TensorRT"

    def session(self, threads: int = 0, lean: bool = False) -> Run:
        return Session(as_written(self.model), threads=threads, settings=UNFUSED, lean=lean)

    def kernels(self) -> Kernels:
        """Predict the kernels: TensorRT runs a layer in integers if DQs feed both operands."""
        nodes = list(self.model.graph.all_nodes())
        layers = [node for node in nodes if node.op_type in FLOAT_LAYERS]
        floats = [node for node in layers if not all(map(QdqNode.feeding, node.inputs[:2]))]
        names = tuple(name_of(node) for node in floats if has_weights(node))
        operators = Counter(node.op_type for node in nodes)
        return Kernels(len(layers) - len(floats), names, len(floats) - len(names), operators)


def _is_unsupported_node(node: ir.Node) -> bool:
    attributes = node.attributes
    is_dilated = node.op_type.endswith("Pool") and max(attributes.get_ints("dilations", [1])) > 1
    is_antialiased = node.op_type == "Resize" and attributes.get_int("antialias") == 1
    is_integer = node.op_type == "DynamicQuantizeLinear" or quantized_kind(node) == "integer"
    return is_dilated or is_antialiased or is_integer or node.domain == "com.microsoft"


TENSORRT = OnnxBackend(
    Target(
        "tensorrt",
        COMPILER_KERNELS,
        activations=(Format(signed=True, symmetric=True),),
        weights=Format(signed=True, symmetric=True, narrow=True),
        fuses=is_light,
        float_types=("float32", "float16"),
        asymmetric_weights=False,
        attention=True,
        grouped_transposes=False,
        embeddings=False,
        folds_weights=False,
        partial_blocks=False,
        # People try these files in ONNX Runtime, whose optimizer rounds float biases to int32.
        rounds_trained_bias=True,
    ),
    TRANSFORMER_SPEEDUPS,
    Encoding((state_kernel_shapes, quantize_activations, store_weights), (with_rounded_bias,)),
    FileRules(("INT8", *_FLOATS), ("INT4", "INT8", *_FLOATS), refuses=_is_unsupported_node),
    TensorRtArtifact,
)
