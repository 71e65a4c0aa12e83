import csv
import io

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.quanters import Auto, FixedRange
from tests.calibration.networks import REAL, attention, tokens
from tests.debugging.cases import IMAGES, chain, debugged, encoder, planted, sentences
from tests.support import Graph, model_from, normal, run, run_all, sqnr

TFLITE_METRICS = ["num_elements", "stddev", "mean_error", "max_abs_error", "mean_squared_error"]


def exposed(model, *names):
    proto = onnx.ModelProto.FromString(model.SerializeToString())
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return proto


def rows_of(debugger):
    text = io.StringIO()
    debugger.layer_statistics_dump(text)
    return list(csv.reader(io.StringIO(text.getvalue())))


@pytest.fixture(scope="module")
def result():
    return ef.quantize(chain(), IMAGES, effort="fast")


@pytest.fixture(scope="module")
def c2_error(result):
    """Dequantized minus float, for c2 alone, after its Relu."""
    graph = Graph(result)
    ends = exposed(graph.proto, graph.nodes["c2"].input[0], graph.nodes["c3"].input[0])
    before, after = run_all(ends, IMAGES, fuse=False)
    alone = model_from(
        "m (float[N, 16, 8, 8] x) => (y) { c = Conv<pads = [1, 1, 1, 1]>(x, w) y = Relu(c) }",
        w=Graph(chain()).constants["w2"],
    )
    return after - run(alone, before)


def test_default_metrics_are_means_over_samples_of_the_layers_own_error(result, c2_error):
    found = debugged(quantized_model=result).layer_statistics["c2"]
    each = c2_error.reshape(len(IMAGES), -1)
    assert found["num_elements"] == 16 * 8 * 8
    assert found["stddev"] == pytest.approx(each.std(axis=1).mean(), rel=0.01)
    assert found["mean_error"] == pytest.approx(each.mean(), abs=2e-5)
    assert found["max_abs_error"] == pytest.approx(np.abs(each).max(axis=1).mean(), rel=0.02)
    assert found["mean_squared_error"] == pytest.approx(np.square(each).mean(), rel=0.01)
    scale = Graph(result).scale("c3")
    assert found["rmse_over_scale"] == pytest.approx(np.square(each).mean() ** 0.5 / scale, 0.01)


@pytest.mark.parametrize("metrics", [None, {"size": np.size}])
def test_what_a_callable_yields_is_one_sample_as_in_tflite(result, c2_error, metrics):
    options = ef.QuantizationDebugOptions(metrics)
    data = lambda: ([IMAGES[at : at + 4]] for at in range(0, 24, 4))  # noqa: E731
    found = debugged(data=data, options=options, quantized_model=result).layer_statistics["c2"]
    peaks = np.abs(c2_error).reshape(6, -1).max(axis=1)
    assert found["num_elements"] == found.get("size", 4096) == 4096
    assert found["max_abs_error"] == pytest.approx(peaks.mean(), rel=0.02)


def test_the_first_layer_includes_input_rounding_and_moving_data_is_exact(result):
    layers = debugged(quantized_model=result).layer_statistics
    assert list(layers) == ["c1", "c2", "c3", "flat", "head"]
    assert layers["c1"]["sqnr"] == pytest.approx(layers["c1"]["accumulated_sqnr"])
    assert layers["flat"]["max_abs_error"] == 0
    assert layers["c3"]["accumulated_sqnr"] < layers["c3"]["sqnr"] - 2


def test_weights_and_activations_are_measured_apart():
    """At fast effort, since the gains of the default one depend on the weights' width."""
    result, faulty = (planted("c2", weight=Auto(bits=bits), effort="fast") for bits in (8, 4))
    healthy, coarse = (debugged(quantized_model=x).layer_statistics["c2"] for x in (result, faulty))
    graph = Graph(result)
    stored = graph.codes("c2") * graph.scale("c2", 1).reshape(-1, 1, 1, 1)
    assert healthy["weight_sqnr"] == pytest.approx(
        sqnr(Graph(chain()).constants["w2"], stored), 1e-3
    )
    assert coarse["weight_sqnr"] < healthy["weight_sqnr"] - 15
    assert coarse["activation_sqnr"] == pytest.approx(healthy["activation_sqnr"], abs=1)


def test_the_share_clipped_and_the_codes_used():
    narrow = debugged(quantized_model=planted("c1", activation=FixedRange(-1, 1)))
    outside = np.mean((IMAGES < -1.004) | (IMAGES > 1.004))
    assert narrow.layer_statistics["c1"]["clipped_share"] == pytest.approx(outside, abs=0.003)
    wide = debugged(quantized_model=planted("c1", activation=FixedRange(-128, 127)))
    assert wide.layer_statistics["c1"]["codes_used"] == len(np.unique(np.rint(IMAGES))) / 256


def test_the_worst_channel_is_the_one_that_its_range_starves():
    assert debugged(chain(outlier=0.01)).layer_statistics["c2"]["worst_channel"] == 5


@pytest.mark.parametrize("activation", [ef.AUTO, Auto(symmetric=True), Auto(bits=6)])
@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_a_relu_is_never_taken_for_error(activation, target):
    config = ef.QuantConfig(activation, target=target)
    layers = debugged(config=config).layer_statistics
    assert not {"r1", "r2", "r3"} & set(layers)
    assert min(layer["sqnr"] for layer in layers.values()) > 22
    assert max(layer.get("clipped_share", 0) for layer in layers.values()) < 0.001


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_direct_compare_metrics_get_raw_int8_that_gives_the_same_error(target):
    def error(floats, codes, scale, zero_point):
        assert (floats.dtype, codes.dtype) == (np.float32, np.int8)
        return np.mean((codes.astype(np.float32) - zero_point) * scale - floats)

    options = ef.QuantizationDebugOptions({"signed": np.mean}, None, {"direct": error})
    model = chain()
    layers = debugged(model, options=options, config=ef.QuantConfig(target=target, integer_io=True))
    compared = [layer for layer in layers.layer_statistics.values() if "direct" in layer]
    assert len(compared) >= 3
    for layer in compared:
        assert layer["direct"] == pytest.approx(layer["mean_error"], abs=1e-6)
        assert layer["signed"] == pytest.approx(layer["mean_error"], abs=1e-6)


def test_model_metrics_get_both_models_outputs(result):
    options = ef.QuantizationDebugOptions(None, {"gap": lambda a, b: np.abs(b[0] - a[0]).max()})
    labels = run(chain(), IMAGES).argmax(axis=1)
    found = debugged(data=(IMAGES, labels), options=options, quantized_model=result)
    expected, actual = run(chain(), IMAGES), run(result, IMAGES)
    statistics = found.model_statistics
    assert statistics["gap"] == pytest.approx(np.abs(actual - expected).max(axis=1).mean(), 1e-3)
    assert statistics["sqnr"] == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert statistics["quantized_accuracy"] == np.mean(actual.argmax(axis=1) == labels)


def test_layer_metrics_skip_nan_and_replace_a_default_of_their_name():
    values = iter([np.nan, 3.0] * 1000)
    options = ef.QuantizationDebugOptions({"stddev": lambda error: next(values)})
    debugger = debugged(options=options)
    assert debugger.layer_statistics["c1"]["stddev"] == 3
    assert rows_of(debugger)[0].count("stddev") == 1


def test_the_csv_starts_with_tflites_columns(result):
    options = ef.QuantizationDebugOptions({"mine": np.max}, None, {"direct": lambda *_: 1})
    debugger = ef.QuantizationDebugger(chain(), IMAGES, options, quantized_model=result)
    assert debugger.layer_statistics is debugger.model_statistics is None
    assert len(rows_of(debugger)) == 1
    debugger.run()
    head, *rows = rows_of(debugger)
    assert head[:12] == [
        *("op_name", "tensor_idx", *TFLITE_METRICS, "mine", "direct"),
        *("scale", "zero_point", "tensor_name"),
    ]
    c2 = dict(zip(head, rows[1], strict=True))
    assert (c2["op_name"], c2["tensor_name"], c2["layer"], c2["zero_point"]) == (
        *("Conv", "r2", "c2", "-128"),
    )
    assert float(c2["scale"]) == Graph(result).scale("c3")


@pytest.mark.parametrize("name", ["=SUM(A1)", "+1", "-1", "@x", " =1", "\t=1", "a\r\n=1"])
def test_no_cell_of_the_csv_becomes_a_formula(name):
    model = chain()
    model.graph.node[2].name = name
    _, *rows = rows_of(debugged(model, IMAGES[:2]))
    cell = rows[1][10]
    assert len(rows) == 5
    assert cell.endswith(name[-1]) and cell.isprintable() and cell.lstrip()[0] not in "=+-@"


def test_an_encoders_embedding_and_padded_tokens():
    layers = debugged(encoder(), sentences()).layer_statistics
    assert list(layers) == ["embed", "up", "down"]
    assert all(30 < layer["sqnr"] < 60 for layer in layers.values())
    assert layers["up"]["clipped_share"] == 0


def test_padding_is_passed_over_whatever_its_mask_is_called():
    model = attention("bool[N, T] m", "r = Unsqueeze(m, middle) masked = Where(r, low, s)")
    layers = debugged(model, {"x": tokens(REAL), "m": ~REAL}).layer_statistics
    assert layers["v"]["clipped_share"] == 0 and layers["v"]["sqnr"] > 35


def test_a_fixed_batch_size_and_varying_shapes():
    text = "m (float[{}] x) => (y) {{ c = Conv(x, w) r = Relu(c) y = Conv(r, v) }}"
    weights = {"w": (8, 3, 3, 3), "v": (8, 8, 1, 1)}
    fixed = debugged(model_from(text.format("5, 3, 8, 8"), **weights), IMAGES[:7])
    batches = [normal(2, 3, size, size) for size in (5, 9, 40)]
    free = debugged(model_from(text.format("N, 3, H, W"), **weights), batches)
    for debugger in (fixed, free):
        assert debugger.model_statistics["sqnr"] > 30
        assert debugger.verdict().healthy


def test_the_users_models_are_left_as_they_were(result):
    model, quantized = chain(), result.model
    before = model.SerializeToString(), quantized.SerializeToString()
    debugged(model, quantized_model=quantized).ranking()
    debugged(model, quantized_model=result).ranking()
    assert (model.SerializeToString(), quantized.SerializeToString()) == before
    assert result.model == quantized
