"""Layers inside If, Loop and Scan are quantized, and run on integer kernels there."""

import warnings
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.graph.control_flow import flatten, nested
from eightfold.graph.session import Session
from eightfold.graph.storage import read_onnx
from eightfold.quanters import Dynamic, MinMax
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, run_all, sqnr

WIDTH = 96


def decoder():
    """Both branches read the same weights, and call their tensors the same."""
    return model_from(
        f"""m (int64[N, T] ids, float[1, {WIDTH}] past, bool cached) => (float[N, T, 300] y) {{
            y = If(cached) <
                then_branch = later () => (float[N, T, 300] out) {{
                    [e1] e = Gather(table, ids)  [up1] h = MatMul(e, w)  s = Add(h, past)
                    t = Tanh(s)  [head1] out = MatMul(t, head)
                }},
                else_branch = first () => (float[N, T, 300] out) {{
                    [e2] e = Gather(table, ids)  [up2] h = MatMul(e, w)
                    t = Tanh(h)  [head2] out = MatMul(t, head)
                }}>
        }}""",
        table=normal(300, WIDTH),
        w=(WIDTH, WIDTH),
        head=(WIDTH, 300),
    )


def calls(*flags):
    random = np.random.default_rng(0)
    return [
        {
            "ids": random.integers(300, size=(2, 20)),
            "past": normal(1, WIDTH, seed=seed),
            "cached": np.array(flag),
        }
        for seed, flag in enumerate(flags * 4)
    ]


def loop():
    return model_from(
        f"""m (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y, float[3, N, {WIDTH}] steps) {{
            start = Gemm(x, w0)
            y, steps = Loop(three, yes, start) <body = b (int64 i, bool go, float[N, {WIDTH}] h)
                    => (bool on, float[N, {WIDTH}] next, float[N, {WIDTH}] step) {{
                on = Identity(go)  [inner] p = Gemm(h, w, b)  q = Add(p, x)  next = Tanh(q)
                step = Identity(h)
            }}>
        }}""",
        three=np.int64(3),
        yes=np.array(True),
        w0=(WIDTH, WIDTH),
        w=(WIDTH, WIDTH),
        b=(WIDTH,),
    )


def scan():
    return model_from(
        f"""m (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
            start = ReduceMean<axes = [0], keepdims = 0>(x)
            last, y = Scan<num_scan_inputs = 1, body = b (float[{WIDTH}] h, float[{WIDTH}] row)
                    => (float[{WIDTH}] next, float[{WIDTH}] out) {{
                sum = Add(h, row)  [inner] p = MatMul(sum, w)  next = Tanh(p)  out = Neg(next)
            }}>(start, x)
        }}""",
        w=normal(WIDTH, WIDTH, scale=0.05),
    )


def two_deep():
    """A branch of convolutions inside another, beside branches that only pass a tensor on."""
    return model_from(
        """m (float[N, 16, 8, 8] x, bool a, bool b) => (float[N, 16, 8, 8] y) {
            y = If(a) <
                then_branch = outer () => (float[N, 16, 8, 8] z) {
                    z = If(b) <
                        then_branch = inner () => (float[N, 16, 8, 8] out) {
                            [c1] c = Conv<pads = [1, 1, 1, 1]>(x, w1)  r = Relu(c)
                            [c2] out = Conv<pads = [1, 1, 1, 1]>(r, w2)
                        },
                        else_branch = same () => (float[N, 16, 8, 8] kept) { kept = Identity(x) }>
                },
                else_branch = other () => (float[N, 16, 8, 8] minus) { minus = Neg(x) }>
        }""",
        w1=(16, 16, 3, 3),
        w2=(16, 16, 3, 3),
    )


def images(*flags):
    return [
        {"x": normal(2, 16, 8, 8, seed=seed), "a": np.array(a), "b": np.array(b)}
        for seed, (a, b) in enumerate(flags * 3)
    ]


X = normal(16, WIDTH)
EVERY_WAY = images((True, True), (True, False), (False, True))
MODELS = {
    "If": (decoder, calls(True, False)),
    "Loop": (loop, [{"x": X}]),
    "Scan": (scan, [{"x": X}]),
    "two deep": (two_deep, EVERY_WAY),
}


def worst_sqnr(model, result, feeds):
    onnx.checker.check_model(result.model, full_check=True)
    pairs = (zip(run_all(model, x), run_all(result, x), strict=True) for x in feeds)
    return min(sqnr(*pair) for outputs in pairs for pair in outputs)


@pytest.mark.parametrize("name", MODELS)
def test_flattening_and_nesting_keep_the_function(name):
    make, feeds = MODELS[name]
    model = read_onnx(make())
    flatten(model)
    assert not list(model.graph.subgraphs())
    again = ir.to_proto(nested(model))
    onnx.checker.check_model(again, full_check=True)
    for each in feeds:
        assert all(map(np.array_equal, run_all(make(), each, False), run_all(again, each, False)))


def test_an_inner_tensor_is_seen_only_when_its_branch_is_taken():
    model = read_onnx(two_deep())
    flatten(model)
    session = Session(model, ["r"])
    assert [session(feeds)[0].shape for feeds in EVERY_WAY[:3]] == [(2, 16, 8, 8), (0,), (0,)]


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_branches_get_static_ranges_and_share_their_weights(effort):
    model, feeds = decoder(), calls(True, False)
    result = ef.quantize(model, ef.Feeds(feeds), effort=effort)
    assert kernels(result)["MatMulIntegerToFloat"] == kernels(result)["QuantizeLinear"] == 4
    assert not float_kernels(result) and not result.check.warnings
    assert worst_sqnr(model, result, feeds) > 30
    assert result.model.ByteSize() < 0.33 * model.ByteSize()


def test_convolutions_two_branches_deep_run_in_integers():
    result = ef.quantize(two_deep(), ef.Feeds(EVERY_WAY))
    assert kernels(result)["QLinearConv"] == 2 and not float_kernels(result)
    assert worst_sqnr(two_deep(), result, EVERY_WAY) > 30


def test_a_branch_that_the_data_never_took_is_dynamic_and_says_so():
    with pytest.warns(ef.EightfoldWarning, match="never took 'y/then_branch'"):
        result = ef.quantize(decoder(), ef.Feeds(calls(False)))
    layers = {layer.name: layer for layer in result.plan.layers}
    assert layers["up1"].status == "integer" and "never took" in layers["up1"].reason
    assert not layers["up2"].reason
    assert kernels(result)["DynamicQuantizeMatMul"] == 2 and not float_kernels(result)
    assert worst_sqnr(decoder(), result, calls(True, False)) > 30
    assert result.model.ByteSize() < 0.33 * decoder().ByteSize()


def test_the_layers_after_such_a_branch_are_dynamic_too():
    model = model_from(
        """m (float[N, 64] x, bool flag) => (float[N, 64] y) {
            v = If(flag) <
                then_branch = a () => (float[N, 64] u) { p = MatMul(x, w1)  u = Relu(p) },
                else_branch = b () => (float[N, 64] u) { u = MatMul(x, w2) }>
            y = MatMul(v, w3)
        }""",
        **dict.fromkeys(("w1", "w2", "w3"), (64, 64)),
    )
    taken, other = ({"x": normal(16, 64), "flag": np.array(flag)} for flag in (True, False))
    with pytest.warns(ef.EightfoldWarning, match="never took"):
        result = ef.quantize(model, taken)
    assert worst_sqnr(model, result, [taken, other]) > 30 and not float_kernels(result)


@pytest.mark.parametrize("make", [loop, scan])
def test_the_debugger_runs_beside_a_loop(make):
    debugger = ef.QuantizationDebugger(make(), X, quantized_model=ef.quantize(make(), X))
    assert debugger.verdict().healthy


@pytest.mark.parametrize("make", [loop, scan])
def test_a_layer_that_cannot_be_probed_shows_no_false_sqnr(make):
    debugger = ef.QuantizationDebugger(make(), X, quantized_model=ef.quantize(make(), X))
    debugger.run()
    inner = [x for x in debugger.layer_statistics.values() if "num_elements" not in x]
    assert inner and all(list(figures) == ["weight_sqnr"] for figures in inner)
    assert "own 0.0 dB" not in debugger.report()


def test_nor_does_a_branch_that_only_calibration_took():
    quantized = ef.quantize(two_deep(), ef.Feeds(EVERY_WAY))
    debugger = ef.QuantizationDebugger(
        two_deep(), ef.Feeds(EVERY_WAY[1:3]), quantized_model=quantized
    )
    assert debugger.verdict().healthy
    figures = debugger.layer_statistics.values()
    assert [list(x) for x in figures] == [["weight_sqnr"]] * 2


def test_convolutions_that_the_data_never_reached_get_integer_weights():
    with pytest.warns(ef.EightfoldWarning, match="never took"):
        result = ef.quantize(two_deep(), ef.Feeds(images((False, True))))
    assert "never took" in result.plan.float_layers["c1"]
    assert worst_sqnr(two_deep(), result, EVERY_WAY) > 35
    assert result.model.ByteSize() < 0.45 * two_deep().ByteSize()


@pytest.mark.parametrize("make", [loop, scan])
def test_a_loops_products_are_dynamic(make):
    with warnings.catch_warnings(action="error"):
        result = ef.quantize(make(), ef.Feeds([{"x": X}, {"x": -X}]))
    assert kernels(result)["DynamicQuantizeMatMul"] == 1 and not float_kernels(result)
    assert worst_sqnr(make(), result, [{"x": X}]) > 25


@pytest.mark.parametrize("activation", [None, Dynamic()])
@pytest.mark.parametrize("name", MODELS)
def test_without_data(name, activation):
    make, feeds = MODELS[name]
    result = ef.quantize(make(), config=ef.QuantConfig(activation))
    assert worst_sqnr(make(), result, feeds) > 25
    assert result.model.ByteSize() < 0.45 * make().ByteSize()


@pytest.mark.parametrize("weight", [ef.AUTO, MinMax(bits=4, block_size=32)], ids=repr)
def test_shared_weights_reach_the_weight_only_kernel_in_both_branches(weight):
    result = ef.quantize(decoder(), config=ef.QuantConfig(None, weight))
    assert kernels(result)["MatMulNBits"] == 4
    assert sum(x.size == WIDTH * WIDTH for x in Graph(result).constants.values()) == 1
    data = ef.Feeds(calls(True, False))
    assert len(ef.QuantizationDebugger(decoder(), data, quantized_model=result).ranking()) >= 4


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
@pytest.mark.parametrize("name", MODELS)
def test_a_target_without_dynamic_ranges_gets_none(name, target):
    make, feeds = MODELS[name]
    result = ef.quantize(make(), ef.Feeds(feeds * 2), target=target)
    assert not result.artifact.violations()
    assert worst_sqnr(make(), result, feeds) > 25


def test_saved_statistics_and_the_stored_plan_cover_the_branches(tmp_path):
    model, data = decoder(), ef.Feeds(calls(True, False))
    result = ef.quantize(model, statistics=ef.collect_statistics(model, data))
    assert kernels(result)["QuantizeLinear"] == 4
    result.save(tmp_path / "m.onnx")
    report = ef.verify(model, tmp_path / "m.onnx", data)
    assert report.integer_kernels == 4 and report.sqnr > 30


def test_the_debugger_and_rules_reach_into_a_branch():
    config = ef.QuantConfig(repair=False)
    config.add_name_config("c2", activation=ef.AUTO, weight=MinMax(bits=2))
    ranking = ef.QuantizationDebugger(two_deep(), ef.Feeds(EVERY_WAY), config=config).ranking()
    assert [finding.name for finding in ranking] == ["c2", "c1"] and ranking[0].alarm
    mended = ef.quantize(two_deep(), ef.Feeds(EVERY_WAY), config=ranking[0].config)
    assert sqnr(run(two_deep(), EVERY_WAY[0]), run(mended, EVERY_WAY[0])) > 30


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_branches_may_use_the_same_tensor_names(effort):
    """Each name has another type, shape or value in the other branch."""
    text = """g (float[N, 32] x, bool[1] flag) => (float[N, 32] y) { y = If(flag) <
        then_branch = a () => (float[N, 32] out) {
            size = Shape(x)  ones = ConstantOfShape<value = float[1] {1}>(size)
            h = Add(x, ones)  out = MatMul(h, w)
        },
        else_branch = b () => (float[N, 32] out) {
            dims = Shape(x)  size = Shape(dims)
            ones = ConstantOfShape<value = int64[1] {1}>(size)
            wanted = Mul(dims, ones)  e = Expand(x, wanted)  h = Mul(e, nine)  out = MatMul(h, u)
        }>
    }"""
    model = model_from(text, w=(32, 32), u=(32, 32), nine=np.float32(9))
    calls = [{"x": normal(8, 32, seed=i), "flag": np.array([i % 2 == 0])} for i in range(12)]
    result = ef.quantize(model, ef.Feeds(calls[:10]), effort=effort)
    for call in calls[10:]:
        assert sqnr(run(model, call), run(result, call)) > 25


def test_statistics_tell_models_apart_by_the_weights_in_their_branches():
    data, other = calls(True, False), decoder()
    other.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(normal(WIDTH, WIDTH), "w"))
    statistics = ef.collect_statistics(decoder(), data)
    with pytest.raises(ef.DataError, match="another model"):
        ef.quantize(other, statistics=statistics)
    released = replace(statistics, fingerprint=statistics.fingerprint[:16])
    assert float_kernels(ef.quantize(decoder(), statistics=released.merge(statistics))) == 0
