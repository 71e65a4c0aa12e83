"""The targets `litert` and `litert-micro`, judged by running their files in the interpreters."""

import sys

import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters
from tests.placement import networks
from tests.placement.networks import X, network
from tests.support import model_from, normal, residual_network, run, sqnr
from tests.support.litert import (
    content_of,
    ends,
    float_layers,
    is_one_partition,
    operators,
    run_lite,
)
from tests.support.packages import need

IMAGES = normal(32, 3, 16, 16)
TOKENS = {"ids": np.random.default_rng(0).integers(0, 50, (16, 7))}


def encoder():
    """An embedding and one block of a transformer, with a free batch and a free length."""
    return model_from(
        """g (int64[N, T] ids) => (float[N, T, 32] y) {
            e = Gather(table, ids) n = LayerNormalization(e, ones)
            q = MatMul(n, wq) k = MatMul(n, wk) v = MatMul(n, wv)
            kt = Transpose<perm = [0, 2, 1]>(k) s = MatMul(q, kt) small = Mul(s, tenth)
            p = Softmax(small) mixed = MatMul(p, v) r = Add(mixed, e)
            m = LayerNormalization(r, ones) up = MatMul(m, wu) biased = Add(up, bias)
            scaled = Div(biased, root) erf = Erf(scaled) plus = Add(erf, one)
            times = Mul(biased, plus) gelu = Mul(times, half) down = MatMul(gelu, wd)
            y = Add(down, r)
        }""",
        table=normal(50, 32),
        ones=np.ones(32, "f"),
        **dict.fromkeys(("wq", "wk", "wv"), (32, 32)),
        wu=(32, 64),
        bias=(64,),
        wd=(64, 32),
        **{
            k: np.float32(x)
            for k, x in {"tenth": 0.1, "root": 2**0.5, "one": 1, "half": 0.5}.items()
        },
    )


def decoded(codes, end):
    scale, zero_point = end["quantization"]
    return (codes.astype("f") - zero_point) * scale


def encoded(values, end):
    scale, zero_point = end["quantization"]
    return np.rint(values / scale + zero_point).clip(-128, 127).astype("i1")


@pytest.mark.parametrize("make", networks.ALL)
def test_networks_run_whole_in_xnnpack_and_on_integers(make):
    content = content_of(ef.quantize(make(), X, target="litert"))
    for xnnpack in (True, False):
        assert sqnr(run(make(), X), run_lite(content, X, xnnpack)["y"]) > 22
    counts = operators(content)
    assert float_layers(content) == 0 and counts["DEQUANTIZE"] == 1 and counts["TRANSPOSE"] <= 2
    assert is_one_partition(content)


def test_the_file_keeps_names_layout_and_a_free_batch():
    result = ef.quantize(residual_network(), IMAGES, target="litert")
    inputs, outputs = ends(result)
    assert inputs["x"]["shape_signature"].tolist() == [-1, 3, 16, 16]
    assert outputs["logits"]["shape_signature"].tolist() == [-1, 10]
    for images in (IMAGES[:1], IMAGES[:5]):
        np.testing.assert_array_equal(result.predict(images)[0], run_lite(result, images)["logits"])
    assert content_of(result) == content_of(
        ef.quantize(residual_network(), IMAGES, target="litert")
    )


def test_verify_measures_the_saved_file_as_it_does_the_result(tmp_path):
    result = ef.quantize(residual_network(), IMAGES, target="litert")
    result.save(path := tmp_path / "m.tflite")
    own = sqnr(run(residual_network(), IMAGES), run_lite(path, IMAGES)["logits"])
    for found in (result.verify(IMAGES), ef.verify(residual_network(), path, IMAGES)):
        assert found.sqnr == pytest.approx(own, abs=0.01)
        assert (found.integer_kernels, found.float_kernels, found.outside_xnnpack) == (4, 0, {})
        assert (found.target, found.quantized_bytes) == ("litert", path.stat().st_size)
        assert found.runtime.startswith("LiteRT")


def test_nodes_outside_xnnpack_are_named():
    model = network("a = Conv(x, w0) wave = CumSum(a, axis) y = Conv(wave, w1)", axis=np.array(2))
    result = ef.quantize(model, X, target="litert")
    assert not is_one_partition(result)
    assert result.verify(X).outside_xnnpack == {"wave": "CUMSUM"}
    assert "'wave'" in str(result.verify(X))


def test_channels_last_turns_the_images_at_both_ends(tmp_path):
    model, pixels = networks.upsampling(), np.moveaxis(X, 1, -1).copy()
    result = ef.quantize(model, X, config=ef.QuantConfig(target="litert", channels_last=True))
    result.save(path := tmp_path / "m.tflite")
    assert operators(path)["TRANSPOSE"] == 0
    found = run_lite(path, pixels)["y"]
    assert sqnr(np.moveaxis(run(model, X), 1, -1), found) > 25
    assert ef.verify(model, path, X).sqnr > 25
    assert ef.QuantizationDebugger(model, X, quantized_model=path).verdict().healthy


def test_predict_takes_either_layout_of_a_turned_input():
    config = ef.QuantConfig(target="litert", channels_last=True)
    result, pixels = (
        ef.quantize(residual_network(), IMAGES, config=config),
        np.moveaxis(IMAGES, 1, -1),
    )
    expected = run_lite(result, pixels.copy())["logits"]
    for batch in (IMAGES, pixels):
        np.testing.assert_array_equal(result.predict(batch)[0], expected)


def test_channels_last_is_refused_where_the_file_is_onnx():
    with pytest.raises(ef.ConfigError, match="channels_last.*litert"):
        ef.quantize(residual_network(), IMAGES, config=ef.QuantConfig(channels_last=True))


def test_integer_io_gives_int8_ends():
    config = ef.QuantConfig(target="litert", integer_io=True)
    result = ef.quantize(residual_network(), IMAGES, config=config)
    inputs, outputs = ends(result)
    assert not {"QUANTIZE", "DEQUANTIZE"} & operators(result).keys()
    codes = run_lite(result, encoded(IMAGES, inputs["x"]))["logits"]
    assert sqnr(run(residual_network(), IMAGES), decoded(codes, outputs["logits"])) > 25
    np.testing.assert_array_equal(result.predict(IMAGES)[0], codes)


@pytest.mark.parametrize(
    ("effort", "data"), [("default", TOKENS), ("high", TOKENS), ("fast", None)]
)
def test_a_transformer_gets_dynamic_range_layers(effort, data):
    content = content_of(ef.quantize(encoder(), data, target="litert", effort=effort))
    counts = operators(content)
    assert (counts["FULLY_CONNECTED"], counts["GELU"], counts["QUANTIZE"]) == (5, 1, 0)
    assert float_layers(content) == 0
    for ids in (TOKENS["ids"], TOKENS["ids"][:2, :3].copy()):
        for xnnpack in (True, False):
            assert sqnr(run(encoder(), ids), run_lite(content, ids, xnnpack)["y"]) > 30


@pytest.mark.parametrize(
    ("activation", "weight", "in_float", "least"),
    [
        (quanters.Dynamic(), ef.AUTO, 0, 30),
        (None, ef.AUTO, 4, 30),
        (ef.AUTO, quanters.Auto(bits=4), 0, 15),
        (quanters.MinMax(bits=6), quanters.MinMax(per_channel=False), 0, 18),
    ],
    ids=str,
)
def test_other_quanters(activation, weight, in_float, least):
    config = ef.QuantConfig(activation, weight, target="litert")
    result = ef.quantize(residual_network(), IMAGES, config=config)
    assert sqnr(run(residual_network(), IMAGES), run_lite(result, IMAGES)["logits"]) > least
    assert float_layers(result) == result.verify(IMAGES).float_kernels == in_float
    assert len(content_of(result)) < 0.8 * residual_network().ByteSize()


@pytest.mark.parametrize(
    ("target", "name", "remedy"),
    [("onnxruntime", "m.tflite", "the target 'litert'"), ("litert", "m.onnx", "'onnxruntime'")],
)
def test_a_suffix_that_contradicts_the_target_is_refused(tmp_path, target, name, remedy):
    with pytest.raises(ef.OutputError, match=remedy):
        ef.quantize(residual_network(), IMAGES, target=target, effort="fast").save(tmp_path / name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_tune_leaves_layers_in_float_only_where_the_target_can(target):
    tuned = ef.tune(residual_network(), IMAGES, min_sqnr=70, target=target)
    assert bool(float_layers(tuned)) == bool(tuned.float_layers) == (target == "litert")


@pytest.mark.parametrize("make", networks.ALL)
def test_micro_has_integers_throughout(make):
    content = content_of(ef.quantize(make(), X, target="litert-micro"))
    (x,), (y,) = (side.values() for side in ends(content))
    assert x["shape_signature"].tolist() == [1, 8, 8, 8] and "DEQUANTIZE" not in operators(content)
    codes = [run_lite(content, encoded(row[None], x), xnnpack=False)["y"][0] for row in X]
    assert sqnr(run(make(), X), decoded(np.array(codes), y)) > 20


@pytest.mark.extras
@pytest.mark.parametrize("make", networks.ALL)
def test_micro_runs_in_tflite_micro(make):
    runtime = need("tflite_micro.python.tflite_micro.runtime")
    result = ef.quantize(make(), X, target="litert-micro")
    (x,), (y,) = (side.values() for side in ends(result))
    loaded, found = runtime.Interpreter.from_bytes(content_of(result), arena_size=1 << 17), []
    for row in X:
        loaded.set_input(encoded(row[None], x), 0)
        loaded.invoke()
        found.append(decoded(loaded.get_output(0)[0], y))
    assert sqnr(run(make(), X), found) > 20
    np.testing.assert_allclose(result.predict(X)[0], found, rtol=1e-5)
    assert result.verify(X).runtime.startswith("tflite-micro")


def test_micro_names_what_stands_in_the_way():
    with pytest.raises(ef.ModelError, match="fixed shapes.*'ids'"):
        ef.quantize(encoder(), TOKENS, target="litert-micro")
    with pytest.raises(ef.ModelError, match="the layer 'wave' would run in float: it needs SIN"):
        ef.quantize(
            network("a = Conv(x, w0) wave = Sin(a) y = Conv(wave, w1)"), X, target="litert-micro"
        )
    config = ef.QuantConfig(target="litert-micro")
    config.add_name_config("conv1")
    with pytest.raises(ef.ModelError, match="the layer 'conv1' would run in float"):
        ef.quantize(residual_network(), IMAGES, config=config)


def test_micro_transposes_six_axes_only_if_one_is_the_batch():
    def shuffling(*sizes):
        body = """a = Conv(x, w0) b = Reshape(a, six) c = Transpose<perm = [0, 1, 4, 2, 5, 3]>(b)
            d = Reshape(c, four) y = Conv(d, w1)"""
        text = f"g (float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {{ {body} }}"
        shapes = {"six": np.array(sizes), "four": np.array([1, 8, 4, 4])}
        return model_from(text, w0=(8, 8, 1, 1), w1=(8, 8, 1, 1), **shapes)

    model, x = shuffling(1, 2, 2, 2, 4, 4), normal(4, 8, 4, 4)
    result = ef.quantize(model, x, target="litert-micro")
    assert result.check.sqnr > 30
    transposes = [each for each in result.artifact.lite.operators if each.kind == "TRANSPOSE"]
    assert max(len(each.outputs[0].shape) for each in transposes) == 5
    with pytest.raises(ef.ModelError, match="transpose at most 5 axes"):
        ef.quantize(shuffling(2, 2, 2, 2, 2, 4), x, target="litert-micro")


def test_a_product_with_more_axes_than_xnnpack_has_runs_in_integers():
    model = model_from("g (float[N, 2, 2, 2, 2, 2, 8] x) => (y) { y = MatMul(x, w) }", w=(8, 8))
    x = normal(4, 2, 2, 2, 2, 2, 8)
    content = content_of(ef.quantize(model, x, target="litert"))
    assert sqnr(run(model, x), run_lite(content, x)["y"]) > 30 and not float_layers(content)


def test_paddles_size_of_minus_one_is_a_free_axis():
    model = residual_network()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    for target, size in {"litert": -1, "litert-micro": 1}.items():
        result = ef.quantize(model, IMAGES, target=target)
        assert ends(result)[0]["x"]["shape_signature"][0] == size and result.check.sqnr > 25


def test_a_file_that_litert_cannot_load_is_an_error(monkeypatch):
    monkeypatch.setattr("eightfold.backends.litert.serializing._version", lambda operator: 99)
    with pytest.raises(ef.ModelError, match="LiteRT cannot load"):
        ef.quantize(residual_network(), IMAGES, target="litert")


def test_a_constant_is_resized_ahead_of_time():
    body = 'a = Conv(x, w0) p = Resize<mode = "cubic">(table, , scales) y = Add(a, p)'
    model = network(body, table=normal(1, 8, 64, 64), scales=np.float32([1, 1, 1 / 8, 1 / 8]))
    content = content_of(ef.quantize(model, X, target="litert"))
    assert sqnr(run(model, X), run_lite(content, X)["y"]) > 30 and len(content) < 8000


def test_the_missing_extra_is_named_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    with pytest.raises(ef.MissingExtraError, match=r"eightfold\[litert\]"):
        ef.quantize("never opened.onnx", IMAGES, target="litert")


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_a_prelu_that_is_not_respelled_is_one_operator(target):
    slopes = np.linspace(-0.3, 0.6, 8, dtype="f").reshape(8, 1, 1)
    model = network("c = Conv(x, w0) a = PRelu(c, slopes) y = Conv(a, w1)", slopes=slopes)
    result = ef.quantize(model, X, target=target, effort="fast")
    assert sqnr(run(model, X), result.predict(X)[0]) > 30
    assert operators(result)["PRELU"] == 1
    assert target != "litert" or is_one_partition(result)
