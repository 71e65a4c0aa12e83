"""OpenVINO computes our files as ONNX Runtime does: on known hazards, and on random graphs.

`EIGHTFOLD_RANDOM_GRAPHS=1000` searches further than the default does.
"""

import os

import numpy as np
import pytest
from numpy.linalg import norm

import eightfold as ef
from eightfold.quanters import MinMax
from tests.support import Graph, model_from, normal, run, run_all, sqnr
from tests.support.random_graphs import BATCH, random_graph

# OpenVINO has no integer kernel for most transposed convolutions.
pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:OpenVINO .* in float, though")]

CONFIGS = [
    ef.QuantConfig(target="openvino", effort="fast", repair=False),
    ef.QuantConfig(target="openvino", repair=False),
    ef.QuantConfig(
        MinMax(symmetric=True), MinMax(per_channel=False), target="openvino", effort="fast"
    ),
]
# The runtimes round ties and sums differently, so OpenVINO may be 3 dB worse. Above 46 dB, where
# such roundings are all of the error, the two are not compared.
LEEWAY, SMALLEST_ERROR = 2**0.5, 0.005


def assert_same_in_both_runtimes(model, result, x):
    outputs = run_all(model, x), run_all(result, x, fuse=False), result.predict(x)
    for wanted, as_written, in_openvino in zip(*outputs, strict=True):
        expected_error = max(norm(as_written - wanted), SMALLEST_ERROR * norm(wanted))
        assert norm(in_openvino - wanted) <= LEEWAY * expected_error


def gains(*shape):
    return np.random.default_rng(0).uniform(0.4, 1.6, shape).astype("f")


NORM = "BatchNormalization({}, g6, g6, g6, g6)"
CONSTANTS = {
    "w": (6, 6),
    "wide": (6, 16),
    "tall": (12, 6),
    "point": (6, 6, 1),
    "narrow": (3, 6, 1),
    "image": (6, 6, 1, 1),
    "merge": (6, 12, 1, 1),
    "three": (3, 6),
    "plane": (3, 1, 3, 3, 3),
    "bias": (6,),
    "g6": gains(6),
    "g12": gains(12),
    "negative": -gains(12),
    "rows": gains(6, 1),
    "planes": gains(1, 6, 1, 1),
    "appended": np.array([0, 6, 6, 6, 1]),
    "doubled": np.float32([1, 1, 1, 2]),
    "first": np.array(0),
    "longer": np.array([1, 6, 3]),
}
HAZARDS = {
    "normalized rows": ("N, 6, 6", "r = Relu(x) a = MatMul(r, wide) y = " + NORM.format("a")),
    "scaled rows": ("N, 6, 6", "r = Relu(x) a = MatMul(r, wide) y = Mul(a, rows)"),
    "shifted rows": ("4, 6, 6", "a = MatMul(x, w) y = Add(a, rows)"),
    "shifted columns": ("4, 6, 6", "a = MatMul(x, w) b = Mul(a, rows) y = Add(b, bias)"),
    "first token": ("N, 4, 4, 6", "a = MatMul(x, wide) y = Gather<axis = 1>(a, first)"),
    "appended axis": ("4, 6, 6, 6", "a = MatMul(x, w) y = Reshape(a, appended)"),
    "normalized maximum": (
        "4, 6, 6",
        "a = Conv(x, point, bias) b = GlobalMaxPool(a) y = " + NORM.format("b"),
    ),
    "gated maximum": (
        "4, 6, 4, 4",
        "a = ReduceMax<axes = [2, 3], keepdims = 0>(x) s = Sigmoid(a) b = Mul(a, s) y = Gemm(b, w)",
    ),
    "centred sequence": (
        "4, 6, 6",
        "a = MatMul(x, wide) m = ReduceMean<axes = [1]>(a) y = Sub(a, m)",
    ),
    "centred channels": (
        "4, 6, 8",
        "a = Conv(x, point) m = ReduceMean<axes = [2]>(a) y = Sub(a, m)",
    ),
    "small average": (
        "4, 6, 8",
        "a = Conv(x, narrow) b = Tanh(a) c = GlobalAveragePool(b) d = Flatten(c) "
        "y = Gemm(d, three)",
    ),
    "average into an activation": (
        "4, 6, 16, 16",
        "a = Conv(x, image) b = AveragePool<kernel_shape = [8, 8]>(a) c = LeakyRelu(b) "
        "y = Conv(c, image)",
    ),
    "mlp without biases": ("4, 6", "a = Gemm(x, w) r = Relu(a) y = Gemm(r, wide)"),
    "forked convolution": ("N, 6, 4, 4", "a = Conv(x, image) y = Mul(a, a)"),
    "normalized convolution": ("N, 6, 4, 6", "a = Conv(x, image) y = LayerNormalization(a, g6)"),
    "joined rows": ("N, 4, 6", "a = Concat<axis = 1>(x, x) y = MatMul(a, w)"),
    "negated join": ("N, 6", "a = Concat<axis = 1>(x, x) b = Mul(a, negative) y = Gemm(b, tall)"),
    "normalized join": (
        "4, 6",
        "a = Gemm(x, w) b = Concat<axis = 1>(a, x) c = BatchNormalization(b, g12, g12, g12, g12) "
        "y = Gemm(c, tall)",
    ),
    "dense block": (
        "4, 6, 4, 4",
        "a = Conv(x, image, bias) b = Concat<axis = 1>(a, x) "
        "c = BatchNormalization(b, g12, g12, g12, g12) r = Relu(c) y = Conv(r, merge)",
    ),
    "negated features": ("N, 12", "a = Mul(x, negative) y = Gemm(a, tall)"),
    "resized columns": ("N, 6, 6, 6", 'a = MatMul(x, wide) y = Resize(a, "", doubled)'),
    "shifted planes": (
        "N, 4, 6, 4",
        "a = Transpose<perm = [0, 2, 1, 3]>(x) b = Add(planes, a) y = Conv(b, image)",
    ),
    "shared product": (
        "N, 6, 16",
        "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t) a = Mul(p, g6) b = MatMul(a, w) "
        "y = Mul(b, p)",
    ),
    "repeated step": (
        "4, 6, 1",
        "r = Relu(x) a = ConvTranspose(r, point, bias) y = Expand(a, longer)",
    ),
    "single plane": ("N, 1, 1, 4, 4", "y = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, plane)"),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_known_hazard(hazard):
    shape, body = HAZARDS[hazard]
    model = model_from(f"m (float[{shape}] x) => (y) {{ {body} }}", **CONSTANTS)
    x = normal(*map(int, shape.replace("N", "4").split(",")))
    result = ef.quantize(model, x, config=CONFIGS[0])
    assert_same_in_both_runtimes(model, result, x)
    assert sqnr(run(model, x), result.predict(x)[0]) > 30
    assert not result.artifact.kernels().float_layers or hazard in ("single plane", "repeated step")


def test_a_plain_transformer_block_gets_no_barrier():
    text = """m (float[N, 6, 16] x) => (y) {
        n = LayerNormalization(x, gamma, bias)  a = MatMul(n, w0)  b = Add(bias, a)
        heads = Reshape(b, split)  q = Transpose<perm = [0, 2, 1, 3]>(heads)
        k = Transpose<perm = [0, 2, 3, 1]>(heads)  s = MatMul(q, k)  p = Softmax(s)
        c = MatMul(p, q)  t = Transpose<perm = [0, 2, 1, 3]>(c)  whole = Reshape(t, merged)
        o = MatMul(whole, w1)  d = Add(o, bias)  y = Add(d, x) }"""
    shapes = {"split": np.array([0, 6, 2, 8]), "merged": np.array([0, 6, 16])}
    model = model_from(text, gamma=gains(16), bias=(16,), w0=(16, 16), w1=(16, 16), **shapes)
    result = ef.quantize(model, x := normal(8, 6, 16), target="openvino")
    assert "Max" not in {node.op_type for node in Graph(result).nodes.values()}
    assert_same_in_both_runtimes(model, result, x)


def test_a_trained_linear_layer_on_sequences_before_a_batch_normalization():
    import torch
    from torch import nn

    torch.manual_seed(0)
    last, x = nn.BatchNorm1d(5), normal(16, 5, 8)
    last.weight.data.uniform_(0.4, 1.6)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 24), last).eval()
    qat = ef.prepare_qat(model, x, target="openvino").eval()
    trained = qat(torch.from_numpy(x)).detach().numpy()
    assert sqnr(trained, ef.convert(qat).predict(x)[0]) > 50


@pytest.mark.parametrize("seed", range(int(os.environ.get("EIGHTFOLD_RANDOM_GRAPHS", 40))))
def test_a_random_graph(seed):
    model, x = random_graph(seed)
    try:
        result = ef.quantize(model, x, config=CONFIGS[seed % len(CONFIGS)])
    except ef.ModelError as error:
        assert "even in float" in str(error)
        pytest.skip("OpenVINO cannot run this graph in float either.")
    assert_same_in_both_runtimes(model, result, x[:BATCH])
