"""What a file costs and what it runs, found without Eightfold's help."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort

PRODUCTS = set(
    "Attention Conv ConvTranspose FusedConv FusedGemm FusedMatMul GRU Gemm LSTM MatMul "
    "NhwcFusedConv RNN".split()
)


def size_of(path: Path) -> int:
    """Each file has a folder of its own, so whatever lies beside it is its external data."""
    return sum(file.stat().st_size for file in path.parent.iterdir())


def float_layers(path: Path) -> int:
    """The layers with weights that ONNX Runtime runs in float, once it has fused what it can."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry("session.disable_prepacking", "1")
        ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath, load_external_data=False)
    return _count(model.graph, set())


def _count(graph: onnx.GraphProto, outer: set[str]) -> int:
    constants, count = outer | {"", *(tensor.name for tensor in graph.initializer)}, 0
    for node in graph.node:
        inner = [each.g for each in node.attribute if each.HasField("g")]
        count += sum(_count(each, constants) for each in inner)
        if not inner and constants.issuperset(node.input):
            constants.update(node.output)  # Weights may come through a DQ, a Cast or a Transpose.
        elif node.op_type in PRODUCTS:
            count += not constants.isdisjoint(node.input[:2])
        elif node.op_type == "MatMulNBits":
            count += not any(x.name == "accuracy_level" and x.i == 4 for x in node.attribute)
    return count
