"""Small ONNX models, and ways to look at a file that do not rely on Eightfold."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper

FLOAT_KERNELS = ("Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "ConvTranspose")


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def model_from(text, opset=17, **weights):
    """A model from ONNX text. Each node is named after its output.

    A weight is an array, or a shape to fill at random.
    """
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(header + text)
    for seed, (name, value) in enumerate(weights.items(), 1):
        if isinstance(value, tuple):
            fan_in = np.prod(value[1:]) if len(value) > 2 else value[0]
            value = normal(*value, seed=seed, scale=(2 / fan_in) ** 0.5)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def residual_network():
    """Takes `x` of shape (N, 3, 16, 16). Its layers: stem, conv1, conv2, add, pool and logits."""
    return model_from(
        """net (float[N, 3, 16, 16] x) => (float[N, 10] logits) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
            bn = BatchNormalization(stem, gamma, beta, mean, variance)
            relu0 = Relu(bn)
            down = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(relu0)
            conv1 = Conv<pads = [1, 1, 1, 1]>(down, w1, b1)
            relu1 = Relu(conv1)
            conv2 = Conv<pads = [1, 1, 1, 1]>(relu1, w2)
            add = Add(conv2, down)
            relu2 = Relu(add)
            pool = GlobalAveragePool(relu2)
            flat = Flatten(pool)
            logits = Gemm(flat, w3, b3)
        }""",
        w0=(16, 3, 3, 3),
        b0=(16,),
        gamma=1 + normal(16, scale=0.2),
        beta=(16,),
        mean=(16,),
        variance=np.linspace(0.5, 2, 16, dtype=np.float32),
        w1=(16, 16, 3, 3),
        b1=(16,),
        w2=(16, 16, 3, 3),
        w3=(16, 10),
        b3=(10,),
    )


def as_proto(model):
    """From a result, a path or a proto."""
    return onnx.load(model) if isinstance(model, str | Path) else getattr(model, "model", model)


def session(model, options=None):
    options = options or ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return ort.InferenceSession(as_proto(model).SerializeToString(), options)


def run(model, feeds):
    """The first output. `feeds` is a dict, or the array for the only input."""
    return run_all(model, feeds)[0]


def run_all(model, feeds, fuse=True):
    """Without `fuse`, the file runs operator by operator, as the standard defines it."""
    options = ort.SessionOptions()
    if not fuse:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    loaded = session(model, options)
    return loaded.run(
        None, feeds if isinstance(feeds, dict) else {loaded.get_inputs()[0].name: feeds}
    )


def kernels(model):
    """A count of the operators that ONNX Runtime really runs."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        session(model, options)
        return Counter(_operators(onnx.load(options.optimized_model_filepath).graph))


def _operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _operators(attribute.g)


def float_kernels(model):
    counts = kernels(model)
    return sum(counts[op_type] for op_type in FLOAT_KERNELS)


def sqnr(expected, actual):
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    return 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-30))


class Graph:
    """Looks up nodes and constants by name."""

    def __init__(self, model):
        self.proto = as_proto(model)
        self.nodes = {node.name: node for node in self.proto.graph.node}
        self.constants = {t.name: numpy_helper.to_array(t) for t in self.proto.graph.initializer}
        self.producers = {name: node for node in self.proto.graph.node for name in node.output}

    def feeder(self, layer, index=0):
        """The node that makes an input of `layer`, or None."""
        return self.producers.get(self.nodes[layer].input[index])

    def is_quantized(self, layer, index=0):
        feeder = self.feeder(layer, index)
        return feeder is not None and feeder.op_type == "DequantizeLinear"

    def scale(self, layer, index=0):
        return self.constants[self.feeder(layer, index).input[1]]

    def zero_point(self, layer, index=0):
        return self.constants[self.feeder(layer, index).input[2]]

    def codes(self, layer, index=1):
        """The stored integers of a weight or bias."""
        name = self.feeder(layer, index).input[0]
        return self.constants[name if name in self.constants else self.producers[name].input[0]]
