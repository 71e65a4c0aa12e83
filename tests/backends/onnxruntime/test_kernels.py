"""Placement for ONNX Runtime, judged by the kernels that it really runs."""

import sys
from functools import partial

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.frontends import open_float
from eightfold.pipeline import Pipeline
from eightfold.quanters import MinMax
from tests.placement import networks
from tests.placement.networks import X, network
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, run_all, sqnr

TARGETS = ["onnxruntime", "onnxruntime-avx2", "openvino", "tensorrt"]
THREE_LAYERS = "a = Conv(x, w0) ra = Relu(a) b = Conv(ra, w1) rb = Relu(b) y = Conv(rb, w2)"


@pytest.mark.parametrize("make", networks.ALL)
def test_every_layer_with_an_integer_kernel_runs_on_it(make):
    result = ef.quantize(make(), X)
    assert float_kernels(result) == kernels(result)["ConvTranspose"]
    assert sqnr(run(make(), X), run(result, X)) > 24


@pytest.mark.parametrize(
    ("make", "kernel", "count"),
    [
        (networks.residual, "QLinearAdd", 2),
        (networks.branches, "QLinearConcat", 1),
        (networks.pooling, "QLinearAveragePool", 1),
        (networks.squeeze_excite, "QLinearMul", 2),
        (partial(networks.squeeze_excite, gate="HardSigmoid"), "QLinearMul", 2),
        (networks.pyramid, "QLinearAdd", 1),
    ],
)
def test_codes_stay_codes_from_the_first_layer_to_the_last(make, kernel, count):
    counts = kernels(ef.quantize(make(), X))
    assert counts[kernel] == count
    assert counts["QuantizeLinear"] == 1 and counts["DequantizeLinear"] <= 1


@pytest.mark.parametrize(
    ("activation", "weight", "least"),
    [
        (MinMax(symmetric=True), ef.AUTO, 24),
        (ef.AUTO, MinMax(bits=4), 12),
        (MinMax(bits=4), ef.AUTO, 7),
        (MinMax(bits=4, symmetric=True), MinMax(bits=4), 3),
        (ef.AUTO, MinMax(symmetric=False), 24),
    ],
    ids=repr,
)
def test_other_encodings_reach_integer_kernels(activation, weight, least):
    model = network(THREE_LAYERS)
    result = ef.quantize(model, X, config=ef.QuantConfig(activation, weight))
    assert kernels(result)["QLinearConv"] == 3 and float_kernels(result) == 0
    assert sqnr(run(model, X), run(result, X)) > least
    assert len(np.unique(run(result, X))) <= 2**activation.bits


@pytest.mark.parametrize("target", TARGETS)
def test_a_relu_stays_where_symmetric_codes_do_not_clamp_at_zero(target):
    config = ef.QuantConfig(MinMax(symmetric=True), target=target)
    result = ef.quantize(network("a = Conv(x, w0) y = Relu(a)"), X, config=config)
    assert run(result, X).min() == 0


def test_16_bit_activations_are_shown_to_run_in_float():
    result = ef.quantize(network(THREE_LAYERS), X, config=ef.QuantConfig(MinMax(bits=16)))
    assert float_kernels(result) == 3
    reasons = result.verify(X).float_layers
    assert list(reasons) == ["a", "b", "y"] and all("16-bit" in why for why in reasons.values())


@pytest.mark.parametrize("layer", ["Conv", "Gemm", "MatMul"])
def test_a_layer_kept_float_runs_in_float_and_is_named(layer):
    shapes = {} if layer == "Conv" else dict.fromkeys(("w0", "w1", "w2"), (8, 8))
    x = X[:, 0, 0] if layer == "Gemm" else X
    size = ", ".join(["N", *["8"] * (x.ndim - 1)])
    text = f"net (float[{size}] x) => (float[{size}] y) {{ {THREE_LAYERS.replace('Conv', layer)} }}"
    model = model_from(text, **dict.fromkeys(("w0", "w1", "w2"), networks.POINTWISE) | shapes)
    config = ef.QuantConfig()
    config.add_name_config("b")
    result = ef.quantize(model, x, config=config)
    assert float_kernels(result) == 1
    report = result.verify(x)
    assert report.integer_kernels == 2
    assert list(report.float_layers) == ["b"] and "name 'b'" in report.float_layers["b"]


@pytest.mark.parametrize("layer", ["Gemm", "MatMul"])
@pytest.mark.parametrize("clamp", ["Relu(a)", "Clip(a, low, high)"])
@pytest.mark.parametrize("after", ["y = Softmax(r)", "t = Tanh(r) y = Add(t, r)"])
def test_a_product_stays_integer_before_a_clamp_that_float_layers_read(layer, clamp, after):
    x, size = (X[:, 0, 0], "N, 8") if layer == "Gemm" else (X[:, 0], "N, 8, 8")
    text = f"net (float[{size}] x) => (float[{size}] y) {{ a = {layer}(x, w) r = {clamp} {after} }}"
    model = model_from(text, w=(8, 8), low=np.float32(0), high=np.float32(6))
    result = ef.quantize(model, x)
    assert float_kernels(result) == 0 and sqnr(run(model, x), run(result, x)) > 28


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("sentinel", [-np.inf, -3.4e38, -1e9])
def test_an_attention_mask_stays_in_float(target, sentinel):
    text = """net (float[N, 8, 8] x, float[N, 1, 8] mask) => (float[N, 8, 8] y) {
        scores = MatMul(x, w0) masked = Add(scores, mask) p = Softmax(masked) y = MatMul(p, w1) }"""
    model = model_from(text, w0=(8, 8), w1=(8, 8))
    mask = np.where(np.arange(8) < 5, 0, sentinel) * np.ones((len(X), 1, 1))
    feeds = {"x": X[:, 0], "mask": mask.astype(np.float32)}
    batches = [feeds] if np.isfinite(sentinel) else [feeds | {"mask": np.zeros_like(feeds["mask"])}]
    result = ef.quantize(model, batches, target=target)
    assert not Graph(result).is_quantized("masked", 1) and not Graph(result).is_quantized("p")
    assert sqnr(run(model, feeds), run_all(result, feeds, fuse=False)[0]) > 25


@pytest.mark.parametrize("target", TARGETS)
def test_a_detectors_scores_do_not_share_a_scale_with_its_boxes(target):
    result = ef.quantize(networks.detector(), X, target=target)
    expected, actual = (run_all(m, X, fuse=False)[0] for m in (networks.detector(), result))
    assert sqnr(expected[:, 8:], actual[:, 8:]) > 30


@pytest.mark.filterwarnings("ignore:The calibration data never took")
def test_branches_that_read_an_integer_layers_result():
    branch = "= g{0} () => (float[N, 8, 8, 8] o{0}) {{ o{0} = MatMul(c, w1) }}"
    body = f"""c = Conv(x, w0) total = ReduceSum<keepdims = 0>(c) up = Greater(total, zero)
        y = If<then_branch {branch.format(1)}, else_branch {branch.format(2)}>(up)"""
    model = network(body, w1=(8, 8), zero=np.float32(0))
    result = ef.quantize(model, X)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.verify(X).integer_kernels == 3
    assert sqnr(run(model, X), run(result, X)) > 30


def test_an_unknown_operator_stays_float_with_a_reason():
    model = network("a = Conv(x, w0) odd = com.microsoft.QuickGelu(a) y = Conv(odd, w1)")
    result = ef.quantize(model, X)
    assert "unknown operator" in result.plan.float_layers["odd"]
    assert kernels(result)["QLinearConv"] == 2 and sqnr(run(model, X), run(result, X)) > 25


@pytest.mark.parametrize("channels", [5, 8])
def test_a_transposed_convolution_is_right_in_every_channel(channels):
    kernel = Graph(networks.upsampling(channels)).constants["w1"]
    model = network("y = ConvTranspose<strides = [2, 2]>(x, w1)", w1=kernel)
    expected = run(model, X)
    actual = run(ef.quantize(model, X, config=ef.QuantConfig(activation=None)), X)
    assert min(sqnr(expected[:, c], actual[:, c]) for c in range(channels)) > 38


def test_weights_feed_their_layer_directly_as_integers():
    graph = Graph(ef.quantize(network("y = Conv(x, w0)", w0=(16, 8, 3, 3)), X))
    assert graph.codes("y").shape == (16, 8, 3, 3) and graph.codes("y").dtype == np.int8
    assert graph.scale("y", 1).shape == (16,)


@pytest.mark.parametrize("target", ["onnxruntime", "onnxruntime-avx2"])
def test_the_largest_codes_cannot_saturate(target):
    model = model_from(
        "net (float[N, 64] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=np.ones((64, 16), "f")
    )
    x = np.ones((4, 64), np.float32)
    result = ef.quantize(model, x, target=target)
    assert Graph(result).codes("y").max() <= 64
    np.testing.assert_allclose(run(result, x), 64, rtol=0.01)


def test_the_avx2_target_keeps_every_weight_within_7_bits():
    model = network("y = Conv(x, w0)", w0=normal(8, 8, 3, 3))
    assert np.abs(Graph(ef.quantize(model, X, target="onnxruntime-avx2")).codes("y")).max() == 63


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_the_work_of_placement_is_linear_in_depth(target):
    def calls(depth):
        graph, config, count = open_float(networks.chain(depth)), ef.QuantConfig(target=target), [0]
        config.add_name_config("c[1-5]")
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            Pipeline(graph).placed(config)
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls(80) < 4.6 * calls(20)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ef.EightfoldError, match="'tensorrt'"):
        ef.quantize(networks.residual(), X, target="trt")
