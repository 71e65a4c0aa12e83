"""ONNX files as exporters really write them."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import (
    Graph,
    float_kernels,
    kernels,
    model_from,
    normal,
    residual_network,
    run_all,
    sqnr,
)

IMAGES, ROWS = normal(16, 4, 8, 8), normal(32, 16)


def quantized(model, data, floor=25, **options):
    """The result, once it is known to be valid, close to float, and of the same interface."""
    before = model.SerializeToString()
    result = ef.quantize(model, data, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result.model, full_check=True)
    weights = {tensor.name for tensor in model.graph.initializer}
    assert list(result.model.graph.input) == [v for v in model.graph.input if v.name not in weights]
    assert list(result.model.graph.output) == list(model.graph.output)
    for expected, actual in zip(run_all(model, data), run_all(result, data), strict=True):
        assert sqnr(expected, actual) > floor
    return result


@pytest.mark.parametrize("opset", [11, 12, 13, 18, 21])
def test_every_opset_with_weights_listed_as_inputs(opset):
    model = model_from(
        """g (float[N, 4, H, W] x, float[8, 4, 3, 3] w) => (float[N, 5] y) {
            padded = Pad(x, amounts)
            conv = Conv(padded, w)
            clip = Clip(conv, low, high)
            pool = GlobalAveragePool(clip)
            flat = Flatten(pool)
            product = MatMul(flat, m)
            biased = Add(product, b)
            y = Softmax(biased)
        }""",
        opset,
        amounts=np.array([0, 0, 1, 0, 0, 0, 2, 1]),
        w=(8, 4, 3, 3),
        low=np.float32(0),
        high=np.float32(6),
        m=(8, 5),
        b=(5,),
    )
    model.ir_version = 10
    counts = kernels(quantized(model, IMAGES))
    assert (counts["QLinearConv"], counts["QGemm"], counts["Pad"], counts["Clip"]) == (1, 1, 0, 0)


@pytest.mark.parametrize("bits", [8, 4])
def test_node_names_survive_an_opset_upgrade(bits):
    model = residual_network()
    model.opset_import[0].version = 11
    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=bits))
    result = quantized(model, normal(8, 3, 16, 16), 10, config=config)
    assert {"stem", "conv1", "conv2", "add", "logits"} <= Graph(result).nodes.keys()
    assert float_kernels(result) == 0


@pytest.mark.parametrize("name", ["", "same"])
def test_unnamed_and_duplicate_named_nodes(name):
    model, x = residual_network(), normal(8, 3, 16, 16)
    for node in model.graph.node:
        node.name = name
    result = ef.quantize(model, x)
    assert sqnr(run_all(residual_network(), x), run_all(result, x)) > 25
    assert len(Graph(result).nodes) == len(result.model.graph.node)
    assert float_kernels(result) == 0


def test_float16_model_keeps_its_types():
    model = model_from(
        """g (float16[N, 4, 8, 8] x) => (float16[N, 4, 16, 16] y) {
            conv = Conv<pads = [1, 1, 1, 1]>(x, w)
            relu = Relu(conv)
            big = Resize(relu, , scales)
            y = Conv(big, v)
        }""",
        w=normal(4, 4, 3, 3).astype("e"),
        v=normal(4, 4, 1, 1).astype("e"),
        scales=np.float32([1, 1, 2, 2]),
    )
    assert kernels(quantized(model, IMAGES.astype("e")))["QLinearConv"] == 2


def test_weights_in_constant_nodes_behind_transposes_and_in_local_functions():
    model = model_from(
        """g (float[N, 16] x) => (float[N, 16] y) {
            hidden = local.Layer(x, w)
            y = local.Layer(hidden, w)
        }
        <domain: "local", opset_import: ["": 17]>
        Layer (x, w) => (y) {
            two = Constant<value = float {2}>()
            turned = Transpose(w)
            doubled = Mul(turned, two)
            product = MatMul(x, doubled)
            y = Relu(product)
        }""",
        w=(16, 16),
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    assert kernels(quantized(model, ROWS))["QGemm"] == 2


def test_a_mean_over_the_image_runs_in_integers_whatever_tensors_are_called():
    model = model_from(
        """g (float[N, 4, 8, 8] x) => (float[N, 3] y) {
            conv = Conv(x, w)
            mean = ReduceMean<keepdims = 0>(conv, axes)
            y = Gemm(mean, m)
        }""",
        18,
        w=(4, 4, 1, 1),
        axes=np.array([-1, -2]),
        m=(4, 3),
    )
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "conv:0"  # As TensorFlow does.
    counts = kernels(quantized(model, IMAGES + 1))
    assert (counts["QLinearConv"], counts["QLinearGlobalAveragePool"]) == (1, 1)


def test_verify_refuses_a_quantized_file_as_the_float_one():
    x = normal(2, 3, 16, 16)
    file = ef.quantize(residual_network(), x).model
    with pytest.raises(ef.EightfoldError, match="float one is quantized"):
        ef.verify(file, file, x)


def test_gemm_in_all_its_forms():
    model = model_from(
        """g (float[32, 16] x) => (float[32, 8] a, float[16, 8] b, float[32, 8] c,
            float[32, 8] d) {
            a = Gemm<alpha = 0.5, beta = 3.0, transB = 1>(x, wa, row)
            b = Gemm<transA = 1>(x, wb, one)
            c = Gemm(x, wc, whole)
            bare = Gemm<beta = 0.0>(x, wc)
            d = Add(bare, row)
        }""",
        wa=(8, 16),
        row=(1, 8),
        wb=(32, 8),
        one=np.float32(1),
        wc=(16, 8),
        whole=(32, 8),
    )
    assert kernels(quantized(model, ROWS))["QGemm"] >= 2


def test_a_weight_shared_by_operators_that_need_different_axes():
    model = model_from(
        """g (int64[N, T] ids) => (float[N, T, 50] y) {
            rows = Gather(table, ids)
            turned = Transpose(table)
            y = MatMul(rows, turned)
        }""",
        table=normal(50, 16) * np.geomspace(0.1, 10, 50, dtype="f")[:, None],
    )
    result = quantized(model, np.arange(50).reshape(10, 5))
    assert max(c.size for c in Graph(result).constants.values() if c.dtype == np.float32) == 50


def test_folding_into_a_shared_weight_leaves_its_other_reader_alone():
    model = model_from(
        """g (float[N, 4, 8, 8] x) => (float[N, 4, 6, 6] a, float[N, 4, 6, 6] b) {
            first = Conv(x, w, bias)
            a = Mul(first, gain)
            b = Conv(x, w, bias)
        }""",
        w=(4, 4, 3, 3),
        bias=(4,),
        gain=np.float32([1, -2, 3, 2]).reshape(4, 1, 1),
    )
    assert kernels(quantized(model, IMAGES))["QLinearConv"] == 2


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_batch_normalization_folds_into_transposed_convolutions(groups):
    model = model_from(
        f"""g (float[N, 4, 8, 8] x) => (float[N, 4, 17, 17] y) {{
            up = ConvTranspose<group = {groups}, strides = [2, 2]>(x, w)
            y = BatchNormalization(up, gamma, beta, beta, variance)
        }}""",
        w=(4, 4 // groups, 3, 3),
        gamma=np.float32([1, -2, 0.5, 3]),
        beta=(4,),
        variance=np.float32([1, 2, 3, 4]),
    )
    assert "BatchNormalization" not in kernels(quantized(model, IMAGES))


@pytest.mark.filterwarnings("ignore:The calibration data never took")
def test_if_and_loop_share_a_weight_with_the_main_graph():
    model = model_from(
        """g (float[N, 16] x) => (float[N, 16] y) {
            first = MatMul(x, w)
            relu = Relu(first)
            second = MatMul(relu, w)
            total = ReduceSum<keepdims = 0>(relu)
            positive = Greater(total, zero)
            chosen = If<
                then_branch = a () => (float[N, 16] p) { [inner_a] p = MatMul(relu, w) },
                else_branch = b () => (float[N, 16] q) { [inner_b] q = MatMul(second, w) }
            >(positive)
            y = Loop<body = c (int64 i, bool go, float[N, 16] s) => (bool on, float[N, 16] t) {
                on = Identity(go)
                [inner_c] step = MatMul(s, w)
                t = Add(step, second)
            }>(count, , chosen)
        }""",
        w=(16, 16),
        zero=np.float32(0),
        count=np.array(2),
    )
    result = quantized(model, ROWS)
    report = result.verify(ROWS)
    assert report.integer_kernels == 5 and not report.float_layers


def test_a_model_whose_layers_are_all_inside_control_flow():
    model = model_from(
        """g (float[N, 16] x, bool first) => (float[N, 16] y) {
            y = If<
                then_branch = a () => (float[N, 16] p) { [inner_a] p = MatMul(x, w) },
                else_branch = b () => (float[N, 16] q) { [inner_b] q = Gemm(x, w) }
            >(first)
        }""",
        w=(16, 16),
    )
    data = [{"x": ROWS, "first": np.array(flag)} for flag in (True, False)]
    assert ef.quantize(model, data).verify(data).integer_kernels == 2


def test_an_operator_of_another_domain_stays_float_and_the_plan_says_so():
    model = model_from(
        """g (float[N, 4, 8, 8] x) => (float[N, 4, 4, 4] y) {
            first = Conv(x, w)
            odd = com.microsoft.QuickGelu(first)
            second = Conv(odd, v)
            relu = Relu(second)
            y = Conv(relu, u)
        }""",
        w=(4, 4, 3, 3),
        v=(4, 4, 3, 3),
        u=(4, 4, 1, 1),
    )
    result = quantized(model, IMAGES)
    assert "unknown operator" in result.plan.float_layers["odd"]
    assert kernels(result)["QLinearConv"] == 3


def test_an_operator_that_the_runtime_lacks_is_named():
    model = model_from(
        "g (float[N, 16] x) => (float[N, 4] y) { z = mine.Special(x) y = MatMul(z, w) }", w=(16, 4)
    )
    model.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    with pytest.raises(ef.EightfoldError, match="Special.*standard operators"):
        ef.quantize(model, ROWS)
    assert Graph(ef.quantize(model, config=ef.QuantConfig(None))).is_quantized("y", 1)


def test_an_output_that_is_also_read_inside_and_an_input_that_is_an_output():
    model = model_from(
        """g (float[N, 4, 8, 8] x)
        => (float[N, 4, 8, 8] relu, float[N, 4, 8, 8] y, float[N, 4, 8, 8] x) {
            first = Conv(x, w)
            relu = Relu(first)
            y = Conv(relu, w)
        }""",
        w=(4, 4, 1, 1),
    )
    assert kernels(quantized(model, IMAGES))["QLinearConv"] == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ef.quantize(residual_network(), normal(2, 3, 16, 16)).model, "already quantized"),
        (
            lambda: model_from(
                "g (float[N, 3, 16, 16] x) => (float[N, 3, 16, 16] y) { y = Tanh(x) }"
            ),
            "nothing to quantize",
        ),
        (
            lambda: model_from(
                "g (float[N, 3, 16, 16] x) => (float[N, 1, 16, 16] y) { y = Conv(x, w) }",
                w=np.full((1, 3, 1, 1), np.nan, "f"),
            ),
            "NaN",
        ),
        (
            lambda: model_from(
                "g (float[N, 3, 16, 16] x) => (float[N, 1, 16, 16] y) { y = Conv(ghost, w) }",
                w=(1, 3, 1, 1),
            ),
            "ghost",
        ),
        (lambda: 42, "Expected a model of PyTorch, Keras or Paddle"),
    ],
    ids=["quantized", "no layers", "NaN weights", "dangling input", "no model"],
)
def test_models_that_cannot_be_quantized(make, message):
    with pytest.raises(ef.EightfoldError, match=message):
        ef.quantize(make(), normal(2, 3, 16, 16))
