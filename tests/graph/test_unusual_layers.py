"""Products, masks and control flow in their rarer forms, and float16 on every target."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import Graph, kernels, model_from, normal, run, run_all, sqnr

TARGETS = ["onnxruntime", "onnxruntime-avx2", "openvino", "tensorrt"]
X = normal(8, 16, 16)


def faithful(model, x, target="onnxruntime"):
    result = ef.quantize(model, x, target=target)
    onnx.checker.check_model(result.model, full_check=True)
    fuse = target.startswith("onnxruntime")
    assert sqnr(run(model, x), run_all(result, x, fuse=fuse)[0]) > 28
    return result


def network(body, dtype="float", **weights):
    return model_from(f"g ({dtype}[N, 16, 16] x) => ({dtype}[N, 16, 16] y) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("product", "shape"), [("MatMul(w, x)", (16, 16)), ("MatMul(x, w)", (1, 16, 16))]
)
def test_weights_on_the_left_or_with_a_spare_axis_run_in_integers(product, shape):
    model = network(f"odd = {product} relu = Relu(odd) y = MatMul(relu, v)", w=shape, v=(16, 16))
    report = faithful(model, X).verify(X)
    assert (report.integer_kernels, list(report.float_layers)) == (2, [])


def test_a_stack_of_matrices_is_reported_as_float():
    body = "u = Unsqueeze(x, one) odd = MatMul(u, w) m = ReduceMax<axes = [1], keepdims = 0>(odd)"
    model = network(f"{body} y = MatMul(m, v)", w=(2, 16, 16), v=(16, 16), one=np.array([1]))
    report = faithful(model, X).verify(X)
    assert (report.integer_kernels, list(report.float_layers)) == (1, ["odd"])


@pytest.mark.parametrize("sentinel", [-np.inf, -3.4e38, -1e9])
@pytest.mark.parametrize("masking", ["Add(scores, mask)", "Where(keep, scores, mask)"])
def test_a_constant_causal_mask_sets_no_range(masking, sentinel):
    keep = np.tri(16, dtype=bool)
    model = network(
        f"scores = MatMul(x, w) masked = {masking} p = Softmax(masked) y = MatMul(p, w)",
        w=(16, 16),
        keep=keep,
        mask=np.where(keep, 0, sentinel).astype("f"),
    )
    assert not Graph(faithful(model, X)).is_quantized("p")


def test_a_scan_along_another_axis():
    model = network(
        """first = MatMul(x, w)
        start = ReduceMean<axes = [1], keepdims = 0>(first)
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = b (float[N, 16] s, float[N, 16] row) => (float[N, 16] t, float[N, 16] out) {
                [inner] step = MatMul(s, w)
                t = Add(step, row)
                out = Identity(t)
            }>(start, first)""",
        w=normal(16, 16, scale=0.1),
    )
    assert faithful(model, X).verify(X).integer_kernels == 2


@pytest.mark.parametrize("target", TARGETS)
def test_a_float16_model_with_the_lowest_float16_as_its_mask(target):
    model = network(
        "scores = MatMul(x, w) masked = Add(scores, mask) p = Softmax(masked) y = MatMul(p, w)",
        "float16",
        w=normal(16, 16, scale=0.3).astype("e"),
        mask=np.where(np.tri(16), 0, -65504).astype("e"),
    )
    result = faithful(model, X.astype("e"), target)
    assert list(result.model.graph.output) == list(model.graph.output)
    assert Graph(result).codes("scores").dtype == np.int8


@pytest.mark.parametrize(
    ("settings", "is_integer"),
    [
        ("ceil_mode = 1, count_include_pad = 1", True),
        ("dilations = [1, 1]", True),
        ("count_include_pad = 1, pads = [1, 1, 1, 1]", True),
        ("ceil_mode = 1, count_include_pad = 1, pads = [1, 1, 1, 1]", False),
        ("dilations = [2, 2]", False),
    ],
)
def test_average_pooling_is_integer_only_where_that_kernel_is_right(settings, is_integer):
    model = model_from(
        f"""g (float[N, 3, 8, 8] x) => (float[N, 8, H, W] y) {{
            wide = Conv(x, w)
            pool = AveragePool<kernel_shape = [3, 3], strides = [2, 2], {settings}>(wide)
            y = Conv(pool, v)
        }}""",
        19,
        w=(8, 3, 1, 1),
        v=(8, 8, 1, 1),
    )
    counts = kernels(faithful(model, normal(8, 3, 8, 8) + 1))
    assert (counts["QLinearConv"], counts["QLinearAveragePool"]) == (2, is_integer)


@pytest.mark.parametrize("sentinel", [-np.inf, -3.4e38, -1e9, -1e4])
def test_a_mask_over_channels_is_not_taken_for_a_bias(sentinel):
    model = network(
        "scores = Conv(x, w) masked = Add(scores, mask) y = Softmax<axis = 1>(masked)",
        w=(16, 16, 1),
        mask=np.where(np.arange(16) < 9, 0, sentinel).astype("f")[:, None],
    )
    assert kernels(faithful(model, X))["QLinearConv"] == 1


@pytest.mark.parametrize(
    ("equation", "shape", "rank", "is_integer"),
    [
        ("abcd,de->abce", (8, 5), 4, True),
        ("abcd,ed->abce", (5, 8), 4, True),
        ("abcd,cde->abe", (4, 8, 5), 3, True),
        ("abcd,edc->abe", (5, 8, 4), 3, True),
        ("...d,dfe->...ef", (8, 2, 3), 5, True),
        ("de, abcd -> abce", (8, 5), 4, True),
        ("abcd,bcde->ae", (3, 4, 8, 5), 2, True),
        ("abcd,de->abce", (1, 5), 4, False),
        ("abcd,cde->abe", (1, 8, 5), 3, False),
        ("abcd,ce->abed", (4, 5), 4, False),
        ("abcd,cde->abce", (4, 8, 5), 4, False),
        ("abcd,de->baec", (8, 5), 4, False),
    ],
)
def test_an_einsum_that_is_a_dense_layer_runs_in_integers_and_others_are_reported(
    equation, shape, rank, is_integer
):
    operands = "w, first" if equation.startswith("de") else "first, w"
    model = model_from(
        f"""g (float[N, 3, 4, 8] x) => (float[{", ".join("ABCDE"[:rank])}] y) {{
            first = MatMul(x, v)
            y = Einsum<equation = "{equation}">({operands})
        }}""",
        v=(8, 8),
        w=normal(*shape),
    )
    x = normal(6, 3, 4, 8)
    report = faithful(model, x).verify(x)
    assert list(report.float_layers) == ([] if is_integer else ["y"])
    assert report.integer_kernels == 1 + is_integer


def test_a_float64_model_keeps_its_types():
    model = network("y = MatMul(x, w)", "double", w=normal(16, 16).astype(float))
    result = faithful(model, X.astype(float))
    assert run(result, X.astype(float)).dtype == float
    assert result.verify(X).integer_kernels == 1


def test_integer_io_refuses_ends_that_are_not_float32():
    model = network("y = MatMul(x, w)", "float16", w=normal(16, 16).astype("e"))
    with pytest.raises(ef.EightfoldError, match="float32 at the model's ends, but 'x' is float16"):
        ef.quantize(model, X, config=ef.QuantConfig(integer_io=True))


def with_sequence(outputs):
    return model_from(
        f"""g (float[N, 16, 16] x) => ({outputs}) {{
            y = MatMul(x, w)
            parts = SequenceConstruct(x, x)
        }}""",
        w=(16, 16),
        extra=(3,),
    )


def test_integer_io_leaves_constant_and_sequence_outputs_alone():
    model = with_sequence("float[N, 16, 16] y, seq(float[N, 16, 16]) parts, float[3] extra")
    result = ef.quantize(model, X, config=ef.QuantConfig(integer_io=True))
    y, parts, extra = result.predict(X)
    assert (y.dtype, parts[0].dtype, extra.dtype) == (np.uint8, np.float32, np.float32)
    half = ef.quantize(model, X, config=ef.QuantConfig(target="tensorrt", float16=True))
    onnx.checker.check_model(half.model, full_check=True)
    assert sqnr(parts[0], half.predict(X)[1][0]) > 25


def test_a_model_with_no_tensor_among_its_outputs_cannot_be_measured():
    model = with_sequence("seq(float[N, 16, 16]) parts")
    model.graph.node[1].input[0] = "y"
    for measure in (
        lambda: ef.quantize(model, X).verify(X),
        lambda: ef.QuantizationDebugger(model, X),
        lambda: ef.tune(model, X, min_sqnr=30),
    ):
        with pytest.raises(ef.EightfoldError, match="no tensor to compare among 'parts'"):
            measure()


def unfoldable(spatial, before="Relu(first)", after="Identity(norm)"):
    taps, sizes = (1,) * spatial, ", 4" * spatial
    return model_from(
        f"""g (float[N, 4{sizes}] x) => (float[N, 4{sizes}] y) {{
            first = Conv(x, w)
            before = {before}
            norm = BatchNormalization(before, gamma, beta, mean, variance)
            after = {after}
            y = Conv(after, v)
        }}""",
        w=(3 if "Concat" in before else 6, 4, *taps),
        gamma=np.float32([1, -2, 0, 1e-9, 0.5, 1.5]),
        beta=np.float32([0, 1, -1, 2, 0.5, 0]),
        mean=(6,),
        variance=np.linspace(0.5, 2, 6, dtype="f"),
        v=(4, 6, *taps),
    )


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("after", ["Identity(norm)", "Relu(norm)"])
@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_a_normalization_that_cannot_be_folded_stays_in_integers(spatial, after, target):
    model, x = unfoldable(spatial, after=after), normal(16, 4, *[4] * spatial)
    result = faithful(model, x, target)
    counts = kernels(result)
    assert (counts["QLinearConv"], counts["QuantizeLinear"], counts["Relu"]) == (3, 1, 0)
    assert result.verify(x).violations == ()
    debugger = ef.QuantizationDebugger(model, x, quantized_model=result.model)
    assert {finding.name for finding in debugger.ranking()} == {"first", "norm", "y"}
    assert debugger.verdict().notes == ()


@pytest.mark.parametrize(
    "step", ["Relu", "MaxPool<kernel_shape = [2, 2]>", "AveragePool<kernel_shape = [2, 2]>"]
)
def test_branches_of_unlike_sizes_reach_their_normalization_in_float(step):
    model = model_from(
        f"""g (float[N, 4, 6, 6] x) => (float[N, 4, H, W] y) {{
            large = Conv(x, w)
            small = Conv(x, tiny)
            joined = Concat<axis = 1>(large, small)
            moved = {step}(joined)
            norm = BatchNormalization(moved, gamma, zero, zero, one)
            y = Conv(norm, v)
        }}""",
        w=(2, 4, 1, 1),
        tiny=normal(2, 4, 1, 1, scale=0.01),
        gamma=np.float32([1, 1, 100, 100]),
        zero=np.zeros(4, "f"),
        one=np.ones(4, "f"),
        v=(4, 4, 1, 1),
    )
    assert kernels(faithful(model, normal(16, 4, 6, 6)))["BatchNormalization"] == 1


def test_a_normalization_after_a_concat_or_under_a_rule_stays_float():
    x = normal(16, 4, 4, 4)
    joined = faithful(unfoldable(2, "Concat<axis = 1>(first, first)"), x)
    config = ef.QuantConfig()
    config.add_name_config("norm", activation=None, weight=None)
    for result in (joined, ef.quantize(unfoldable(2), x, config=config)):
        assert (kernels(result)["QLinearConv"], kernels(result)["BatchNormalization"]) == (2, 1)
