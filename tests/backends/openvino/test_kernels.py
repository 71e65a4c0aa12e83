"""`verify` in real OpenVINO."""

import os
import subprocess
import sys

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.openvino import OpenVinoSession
from tests.placement import networks
from tests.support import model_from, normal, residual_network, run, sqnr
from tests.support.packages import need

X = normal(16, 3, 16, 16)


def test_a_missing_extra_is_named_and_telemetry_is_off_before_the_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT", raising=False)
    result = ef.quantize(residual_network(), X, target="openvino")
    with pytest.raises(ef.EightfoldError, match=r"eightfold\[openvino\]"):
        result.verify(X)
    assert os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"


@pytest.mark.extras
@pytest.mark.parametrize("make", networks.ALL)
def test_every_layer_runs_in_integers(make):
    model = make()
    report = ef.quantize(model, networks.X, target="openvino").verify(networks.X)
    layers = sum(node.op_type in ("Conv", "ConvTranspose", "Gemm") for node in model.graph.node)
    assert report.runtime.startswith("OpenVINO") and "Convolution" in report.operators
    # Whether a transposed convolution has an integer kernel depends on its shape and on the CPU.
    assert set(report.float_layers) <= {"up"}
    assert report.integer_kernels + report.float_kernels == layers
    assert report.sqnr > 24 and report.saturation_db < 1 and not report.violations


@pytest.mark.extras
def test_layers_kept_float_are_named():
    config = ef.QuantConfig(target="openvino")
    config.add_name_config(["conv1", "logits"])
    report = ef.quantize(residual_network(), X, config=config).verify(X)
    assert report.integer_kernels == 2 and set(report.float_layers) == {"conv1", "logits"}
    assert "name 'conv1'" in report.float_layers["conv1"]


@pytest.mark.extras
def test_several_outputs_and_an_unread_input():
    text = """net (float[N, 32] x, float[N, 1] unread) => (float[N, 32] y, float[N, 8] z) {
        y = MatMul(x, w0) z = MatMul(y, w1) }"""
    data = {"x": normal(16, 32), "unread": np.zeros((16, 1), np.float32)}
    result = ef.quantize(model_from(text, w0=(32, 32), w1=(32, 8)), data, target="openvino")
    assert min(result.verify(data).output_sqnr.values()) > 30


@pytest.mark.extras
def test_nncfs_file_is_measured_in_both_runtimes():
    import nncf

    quantized = nncf.quantize(residual_network(), nncf.Dataset([{"x": X}]), subset_size=1)
    for target in ("openvino", "onnxruntime"):
        report = ef.verify(residual_network(), quantized, X, target=target)
        assert report.sqnr > 20 and report.integer_kernels + report.float_kernels == 4
        assert target == "onnxruntime" or (report.integer_kernels, report.violations) == (4, ())


@pytest.mark.extras
def test_tune_predict_and_the_debugger_run_the_file_in_openvino(monkeypatch):
    """OpenVINO is made to give half of each output, which is 6 dB from float."""
    own = OpenVinoSession.__call__
    monkeypatch.setattr(OpenVinoSession, "__call__", lambda *given: [y / 2 for y in own(*given)])
    model = residual_network()
    tuned = ef.tune(model, X, min_sqnr=20, target="openvino", max_evaluations=1)
    debugger = ef.QuantizationDebugger(model, X, quantized_model=tuned.model)
    debugger.run()
    assert not tuned.met_budget
    for measured in (
        tuned.sqnr,
        debugger.model_statistics["sqnr"],
        sqnr(run(model, X), tuned.predict(X)[0]),
    ):
        assert measured == pytest.approx(6, abs=0.3)
    assert debugger.model_statistics["probed_sqnr"] > 30


def test_without_openvino_onnx_runtime_stands_in_and_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert ef.tune(residual_network(), X, min_sqnr=25, target="openvino").met_budget
    assert "ONNX Runtime stands in" in caplog.text


@pytest.mark.extras
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_layer_keeps_the_float_weights_that_it_needs(kind):
    text = f"""m (float[T, N, 32] x) => (y) {{
        a = MatMul(x, u)  y = {kind}<hidden_size = 16>(a, w, r) }}"""
    gates = {"LSTM": 64, "GRU": 48}[kind]
    model, x = model_from(text, u=(32, 32), w=(1, gates, 32), r=(1, gates, 16)), normal(9, 8, 32)
    result = ef.quantize(model, x, target="openvino")
    assert sqnr(run(model, x), result.predict(x)[0]) > 25


@pytest.mark.extras
@pytest.mark.parametrize(("inputs", "bits"), [(64, 4), (50, 8)])
def test_only_whole_blocks_get_4_bits(inputs, bits):
    model = model_from(f"m (float[N, 7, {inputs}] x) => (y) {{ y = MatMul(x, w) }}", w=(inputs, 32))
    weight, x = ef.quanters.Auto(bits=4, block_size=32), normal(4, 7, inputs)
    result = ef.quantize(model, config=ef.QuantConfig(None, weight, target="openvino"))
    assert result.plan.weight_site("y").format.bits == bits
    assert sqnr(run(model, x), result.predict(x)[0]) > 20


def between_layers(middle, first="Conv(x, w, b)", opset=17):
    text = f"""m (float[N, 8, 6, 6] x) => (float[N, 8, H, W] y) {{
        a = {first}  middle = {middle}  y = Conv(middle, last) }}"""
    return model_from(text, opset, w=(8, 8, 1, 1), b=(8,), last=(8, 8, 1, 1), columns=(6, 6))


@pytest.mark.extras
@pytest.mark.parametrize(
    ("middle", "first"),
    [
        ("GlobalMaxPool(a)", "Conv(x, w, b)"),
        ("ReduceMax<axes = [3]>(a)", "Conv(x, w)"),
        ("ReduceMin<axes = [2, 3]>(a)", "Conv(x, w, b)"),
        (
            "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(a)",
            "Conv(x, w)",
        ),
        ("AveragePool<kernel_shape = [2, 2]>(a)", "MatMul(x, columns)"),
        ("MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)", "MatMul(x, columns)"),
    ],
)
def test_poolings_that_openvino_fuses_wrongly_keep_their_values(middle, first):
    model, x = between_layers(middle, first), normal(8, 8, 6, 6)
    result = ef.quantize(model, x, target="openvino", effort="fast")
    assert sqnr(run(model, x), result.predict(x)[0]) > 30
    assert result.verify(x).integer_kernels == 2
    debugger = ef.QuantizationDebugger(model, x, quantized_model=result.model)
    debugger.run()
    assert debugger.model_statistics["sqnr"] > 30


@pytest.mark.extras
@pytest.mark.parametrize("reduction", ["GlobalAveragePool", "ReduceMax<axes = [2]>"])
@pytest.mark.parametrize("layer", ["Conv(x, w)", "Conv(x, w, zeros)"])
def test_a_reduction_of_sequences_keeps_each_channels_scale(reduction, layer):
    text = f"m (float[2, 4, 10] x) => (y) {{ a = {layer} y = {reduction}(a) }}"
    w = normal(4, 4, 1) * np.float32([1, 2, 4, 8])[:, None, None]
    model, x = model_from(text, w=w, zeros=np.zeros(4, "f")), normal(2, 4, 10)
    result = ef.quantize(model, x, target="openvino", effort="fast")
    assert sqnr(run(model, x), result.predict(x)[0]) > 28


@pytest.mark.extras
def test_an_average_with_few_results_is_rescaled_once():
    text = """m (float[1, 1, 4, 4] x) => (y) { a = Conv(x, w)
        b = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(a)  y = Conv(b, last) }"""
    model, x = model_from(text, w=(1, 1, 1, 1), last=(4, 1, 1, 1)), normal(1, 1, 4, 4)
    result = ef.quantize(model, normal(8, 1, 4, 4), target="openvino", effort="fast")
    assert sqnr(run(model, x), result.predict(x)[0]) > 28


@pytest.mark.extras
def test_a_random_operator_that_openvino_lacks_is_not_hidden_by_fixing_its_draws():
    text = "m (float[N, 4] x) => (y) { a = MatMul(x, w) y = Dropout(a, half, yes) }"
    model = model_from(text, w=(4, 4), half=np.float32(0.5), yes=np.True_)
    with pytest.raises(ef.ModelError, match="(?s)even in float.*Dropout"):
        ef.quantize(model, normal(8, 4), target="openvino")


@pytest.mark.extras
def test_an_operator_that_openvino_lacks_is_refused_by_name():
    text = "m (float[N, 4, 4] x) => (y) { a = MatMul(x, w) y = Det(a) }"
    with pytest.raises(ef.ModelError, match="(?s)'openvino' cannot run.*even in float.*Det"):
        ef.quantize(model_from(text, w=(4, 4)), normal(8, 4, 4), target="openvino")


@pytest.mark.extras
@pytest.mark.parametrize("misread", [lambda y: 0.9 * y, lambda y: y[..., 1:]])
def test_a_model_that_openvino_computes_otherwise_in_float_is_refused(misread, monkeypatch):
    own = OpenVinoSession.__call__
    monkeypatch.setattr(OpenVinoSession, "__call__", lambda *given: [*map(misread, own(*given))])
    with pytest.raises(ef.ModelError, match="otherwise than ONNX Runtime.*'Tanh'"):
        ef.quantize(between_layers("Tanh(a)"), normal(8, 8, 6, 6), target="openvino")


@pytest.mark.extras
def test_a_transposed_convolution_on_a_float_kernel_is_counted_as_float():
    model = between_layers("ConvTranspose<strides = [2, 2]>(a, w)")
    result = ef.quantize(model, normal(8, 8, 6, 6), target="openvino")
    (node,) = (x for x in result.artifact.session().runtime_graph() if "Deconv" in x["layerType"])
    assert ("middle" in result.plan.float_layers) == ("f32" in node["primitiveType"])


@pytest.mark.extras
def test_no_version_of_the_telemetry_package_is_started(tmp_path):
    """Older versions ignore the variable, so a stand-in that notes its own import goes first."""
    need("openvino")
    (tmp_path / "openvino_telemetry.py").write_text("print('started')")
    code = """
from eightfold.backends.openvino import _openvino
_openvino().Core()
print("loaded")
import openvino_telemetry
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["loaded", "started"]


@pytest.mark.extras
@pytest.mark.parametrize(("channels", "floats"), [(24, {"coarse"}), (32, set())])
def test_a_strided_pointwise_convolution_is_right_on_several_threads(channels, floats):
    text = f"""g (float[N, {channels}, 16, 16] x) => (y) {{
        coarse = Conv<strides = [2, 2]>(x, w0)  up = Resize<mode = "nearest">(coarse, , scales)
        lateral = Conv(x, w1)  merged = Add(up, lateral)  y = Conv(merged, w2) }}"""
    kernels = dict.fromkeys(("w0", "w1", "w2"), (channels, channels, 1, 1))
    model = model_from(text, **kernels, scales=np.float32([1, 1, 2, 2]))
    x = normal(8, channels, 16, 16)
    result = ef.quantize(model, x, target="openvino")
    assert set(result.artifact.kernels().float_layers) == floats
    alone, together = (result.artifact.session(threads) for threads in (1, 2))
    for batch in [x, -x] * 10:
        np.testing.assert_allclose(together({"x": batch})[0], alone({"x": batch})[0], atol=1e-4)
