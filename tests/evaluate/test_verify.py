"""`verify` on our own files, and on other tools' files."""

import json
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization as peer

import eightfold as ef
from eightfold.backends.base import cpu_saturates
from eightfold.evaluate import timing
from eightfold.graph import session
from tests.placement import networks
from tests.support import model_from, normal, residual_network, run, run_all, sqnr

X = normal(20, 3, 16, 16)


def by_onnxruntime(model, x, folder, **options):
    class Reader(peer.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, folder / "float.onnx")
    peer.quant_pre_process(folder / "float.onnx", folder / "ready.onnx", skip_symbolic_shape=True)
    settings = {"activation_type": peer.QuantType.QUInt8, "per_channel": True} | options
    peer.quantize_static(folder / "ready.onnx", folder / "int8.onnx", Reader(), **settings)
    return folder / "int8.onnx"


def test_the_figures_are_those_of_the_file(tmp_path):
    model, path = residual_network(), tmp_path / "int8.onnx"
    ef.quantize(model, X).save(path)
    expected, actual = run(model, X), run(path, X)
    labels = np.where(np.arange(len(X)) < 15, expected.argmax(1), (expected.argmax(1) + 1) % 10)
    report = ef.verify(model, path, (X, labels))
    assert report.sqnr == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert report.top1_agreement == np.mean(expected.argmax(1) == actual.argmax(1))
    assert report.float_accuracy == 0.75
    assert report.quantized_accuracy == np.mean(actual.argmax(1) == labels)
    assert report.quantized_bytes == path.stat().st_size
    assert (report.samples, report.integer_kernels, report.float_kernels) == (20, 4, 0)
    assert not report.violations and report.saturation_db < 0.5
    assert json.loads(json.dumps(report.to_dict()))["operators"]["QLinearConv"] == 3


@pytest.mark.parametrize("layout", [peer.QuantFormat.QDQ, peer.QuantFormat.QOperator])
def test_onnxruntimes_files_are_measured_and_checked_against_any_target(layout, tmp_path):
    path = by_onnxruntime(residual_network(), X, tmp_path, quant_format=layout, reduce_range=True)
    report = ef.verify(residual_network(), path, X, target="onnxruntime-avx2")
    assert report.integer_kernels == 4 and not report.violations and report.sqnr > 25
    found = ef.verify(residual_network(), path, X, target="tensorrt").violations
    rule = "Biases cannot be int32" if layout is peer.QuantFormat.QDQ else "QLinearConv is not"
    assert any(violation.startswith(rule) for violation in found)


def test_saturation_is_reported_exactly_where_this_cpu_saturates(tmp_path):
    text = "net (float[N, 64] x) => (float[N, 16] y) { y = MatMul(x, w) }"
    model = model_from(text, w=np.ones((64, 16), np.float32))
    x = np.random.default_rng(0).uniform(0.9, 1, (16, 64)).astype(np.float32)
    path = by_onnxruntime(model, x, tmp_path)
    saturates = sqnr(run(model, x), run(path, x)) < 20
    assert cpu_saturates() == saturates
    assert any("'onnxruntime-avx2'" in w for w in ef.verify(model, path, x).warnings) == saturates
    safe = ef.quantize(model, x, target="onnxruntime-avx2").verify(x)
    assert safe.sqnr > 35 and not any("saturate" in warning for warning in safe.warnings)


@pytest.mark.parametrize("float16", [False, True])
def test_tensorrts_figures_are_marked_as_a_stand_ins(float16):
    config = ef.QuantConfig(target="tensorrt", float16=float16)
    report = ef.verify(residual_network(), ef.quantize(residual_network(), X, config=config), X)
    assert report.target == "tensorrt" and "not TensorRT" in report.runtime
    assert len(report.warnings) == 1 and "not TensorRT's" in report.warnings[0]
    assert report.integer_kernels == 4 and not report.violations and report.sqnr > 30


def test_a_slower_file_gets_a_warning(monkeypatch):
    result = ef.quantize(residual_network(), X)
    for times, warns in (([1.0, 1.5], True), ([1.0, 0.5], False)):
        monkeypatch.setattr(timing, "idle_times", lambda runs, times=times: times)
        assert any("slower than float: 1.50" in w for w in result.verify(X).warnings) == warns


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_a_file_with_integer_ends_takes_float_data(target):
    config = ef.QuantConfig(integer_io=True, target=target)
    result = ef.quantize(residual_network(), X, config=config)
    assert result.model.graph.input[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT
    assert ef.verify(residual_network(), result.model, X).sqnr > 30


def test_scores_that_collapse_beside_boxes_are_flagged():
    config = ef.QuantConfig(integer_io=True, repair=False)
    report = ef.quantize(networks.detector(), networks.X, config=config).verify(networks.X)
    assert report.sqnr > 30 and report.verdict == "ruined"
    assert any("collapsed to a constant at 8, 9" in warning for warning in report.warnings)


def test_outputs_pair_by_name_and_class_indices_do_not_count_as_signal():
    outputs = "float[N, 8, 8, 8] y, float[N, 8, 8, 8] z, int64[N, 1, 8, 8] best"
    body = "y = Conv(x, w0) z = Conv(y, w1) best = ArgMax<axis = 1>(z)"
    model = networks.network(body, outputs)
    quantized = ef.quantize(model, networks.X).model
    pairs = zip(run_all(model, networks.X), run_all(quantized, networks.X), strict=True)
    y, z, best = (sqnr(*pair) for pair in pairs)
    quantized.graph.output.reverse()
    report = ef.verify(model, quantized, networks.X)
    assert report.output_sqnr == pytest.approx({"y": y, "z": z, "best": best}, abs=0.01)
    assert report.sqnr == pytest.approx(z, abs=0.01)


@pytest.mark.parametrize("both", [True, False])
def test_a_fixed_batch_size_counts_each_sample_once(both):
    model = residual_network()
    quantized = ef.quantize(model, X).model
    expected = sqnr(run(model, X), run(quantized, X))
    for fixed in (model, quantized) if both else (quantized,):
        for value in (*fixed.graph.input, *fixed.graph.output):
            value.type.tensor_type.shape.dim[0].dim_value = 3
    report = ef.verify(model, quantized, X)
    assert report.samples == 20 and report.sqnr == pytest.approx(expected, abs=0.05)


def test_a_file_that_another_tool_has_rewritten_is_still_measured():
    rewritten = ir.from_proto(ef.quantize(residual_network(), X).model)
    for number, value in enumerate(list(rewritten.graph.initializers.values())):
        value.name = f"constant{number}"
    assert ef.verify(residual_network(), ir.to_proto(rewritten), X).integer_kernels == 4


def test_models_that_do_not_belong_together_are_refused():
    result = ef.quantize(residual_network(), X)
    other = model_from("net (float[N, 4] q) => (float[N, 4] y) { y = MatMul(q, w) }", w=(4, 4))
    with pytest.raises(ef.EightfoldError, match="not the same model.*'q'"):
        ef.verify(other, result, normal(4, 4))
    with pytest.raises(ef.EightfoldError, match="float model comes first"):
        ef.verify(result.model, residual_network(), X)


def test_at_most_two_sessions_are_alive(monkeypatch):
    result, alive, counts = ef.quantize(residual_network(), X), weakref.WeakSet(), []
    load = session.Session.__init__

    def counted(self, *args, **kwargs):
        alive.add(self)
        counts.append(len(alive))
        load(self, *args, **kwargs)

    monkeypatch.setattr(session.Session, "__init__", counted)
    result.verify(X)
    assert max(counts) == 2


@pytest.mark.parametrize("threshold", [0, 1024])
def test_large_models_run_from_files(threshold, tmp_path, monkeypatch):
    model, path = residual_network(), tmp_path / "a modèle.onnx"
    expected = ef.verify(model, quantized := ef.quantize(model, X), X).sqnr
    onnx.save(model, path, save_as_external_data=True, size_threshold=threshold)
    monkeypatch.setattr(session, "_LARGEST_IN_MEMORY", 2000)
    assert ef.verify(path, quantized, X).sqnr == pytest.approx(expected)


def test_the_users_own_score_is_given_for_both_models():
    def evaluate(predict):
        return predict(X[:5])[0].max()

    result = ef.quantize(model := residual_network(), X, config=ef.QuantConfig(integer_io=True))
    for report in (
        result.verify(X, evaluate=evaluate),
        ef.verify(model, result.model, X, evaluate=evaluate),
    ):
        assert report.float_score == pytest.approx(run(model, X[:5]).max())
        assert 0 < abs(report.quantized_score / report.float_score - 1) < 0.05
        assert f"-> {report.quantized_score:.4g}" in dict(report.rows())["Score"]
    with pytest.raises(ef.EightfoldError, match="must be a function"):
        result.verify(X, evaluate=0.9)
