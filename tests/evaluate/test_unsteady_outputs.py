"""`verify`, the debugger and `tune` on models that draw noise, keep a state, or vary a length."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.quanters import AUTO, Auto
from tests.support import Graph, model_from, normal, run, run_all, sqnr

X = normal(24, 32)
ROWS = [{"x": row[None]} for row in X]


def sampler():
    return model_from(
        """m (float[N, 32] x) => (float[N, 16] y) {
            mean = Gemm(x, w1)
            draw = RandomNormalLike(mean)
            z = Add(mean, draw)
            y = Gemm(z, w2)
        }""",
        w1=(32, 32),
        w2=(32, 16),
    )


def selector(width):
    """It gives its positive scores, so quantizing changes their number more, the more there are."""
    return model_from(
        """m (float[1, 32] x) => (float[K] kept) {
            scores = Gemm(x, w)
            flat = Squeeze(scores)
            is_kept = Greater(flat, zero)
            kept = Compress(flat, is_kept)
        }""",
        w=(32, width),
        zero=np.float32(0),
    )


def shifted(result):
    """A selector's file that never keeps as many scores as the float model."""
    file = result.model
    (zero,) = (tensor for tensor in file.graph.initializer if tensor.name == "zero")
    zero.CopyFrom(onnx.numpy_helper.from_array(np.array(1, np.float32), "zero"))
    return file


@pytest.mark.parametrize(
    "target", ["onnxruntime", pytest.param("openvino", marks=pytest.mark.extras)]
)
def test_a_models_own_noise_is_not_blamed_on_quantization(target):
    result = ef.quantize(sampler(), X, target=target)
    first, second = (ef.verify(sampler(), result.model, X) for _ in range(2))
    assert sqnr(run(sampler(), X), run(result, X)) < 10
    assert first.sqnr == second.sqnr > 25
    assert any("random draws were fixed" in warning for warning in first.warnings)


def test_the_debugger_sees_through_a_models_own_noise():
    config = ef.QuantConfig()
    config.add_name_config("y", AUTO, Auto(bits=3))
    file = ef.quantize(sampler(), normal(200, 32), config=config).model
    debugger = ef.QuantizationDebugger(sampler(), X, quantized_model=file)
    assert [finding.name for finding in debugger.ranking() if finding.alarm] == ["y"]
    (note,) = debugger.verdict().notes
    assert "random draws were fixed" in note
    shipped = Graph(onnx.load_from_string(debugger.get_nondebug_quantized_model()))
    assert shipped.nodes["draw"].op_type == "RandomNormalLike"


def test_tune_meets_a_budget_despite_a_models_own_noise():
    result = ef.tune(sampler(), normal(200, 32), min_sqnr=25)
    assert result.met_budget and len(result.trials) == 1
    assert Graph(result).nodes["draw"].op_type == "RandomNormalLike"


def test_a_ruined_state_is_shown_but_neither_sets_the_headline_nor_leads_the_ranking():
    model = model_from(
        """m (float[N, 32] x, float[N, 32] state) => (float[N, 32] stateN, float[N, 8] y) {
            stateN = Gemm(state, w1)
            y = Gemm(x, w2)
        }""",
        w1=(32, 32),
        w2=(32, 8),
    )
    data, config = {"x": X, "state": normal(24, 32, seed=1)}, ef.QuantConfig()
    config.add_name_config("stateN", AUTO, Auto(bits=2))
    result = ef.quantize(model, data, config=config)

    def streamed(each):
        steps = [[data["state"][:1]]]
        for x in X:
            steps.append(run_all(each, {"x": x[None], "state": steps[-1][0]}))
        return map(np.concatenate, zip(*steps[1:], strict=True))

    state, y = map(sqnr, streamed(model), streamed(result))
    report = result.verify(data)
    assert report.output_sqnr == pytest.approx({"stateN": state, "y": y}, abs=0.01)
    assert state < 10 and report.sqnr == pytest.approx(y, abs=0.01)
    debugger = ef.QuantizationDebugger(model, data, quantized_model=result)
    assert debugger.ranking()[0].name == "y" and debugger.verdict().healthy


def test_varying_lengths_are_counted_and_the_other_batches_compared():
    model, result = selector(200), ef.quantize(selector(200), X)
    pairs = [(run(model, row), run(result, row)) for row in ROWS]
    alike = [(a, b) for a, b in pairs if a.shape == b.shape]
    assert 0 < len(alike) < len(pairs)
    report = result.verify(X)
    assert report.sqnr == pytest.approx(sqnr(*map(np.concatenate, zip(*alike, strict=True))))
    assert any(f"in {len(pairs) - len(alike)} of 24 batches" in w for w in report.warnings)
    assert report.integer_kernels == 1 and report.latency_ratio > 0


def test_outputs_that_never_compare_are_not_called_healthy():
    file = shifted(ef.quantize(selector(200), X))
    assert np.isnan(ef.verify(selector(200), file, X).sqnr)
    debugger = ef.QuantizationDebugger(selector(200), X, quantized_model=file)
    assert not debugger.verdict().healthy
    assert "too few outputs could be compared" in debugger.report()


def test_the_debugger_runs_a_file_whose_inner_lengths_are_not_the_float_models():
    model = model_from(
        """m (float[1, 32] x) => (float[K] y) {
            scores = Gemm(x, w)
            flat = Squeeze(scores)
            is_kept = Greater(flat, zero)
            kept = Compress<axis = 0>(flat, is_kept)
            draw = RandomNormalLike(kept)
            a = Add(kept, draw) b = Softmax(a) c = Softmax(b) y = Softmax(c)
        }""",
        w=(32, 8000),
        zero=np.float32(0),
    )
    debugger = ef.QuantizationDebugger(model, X)
    assert [finding.name for finding in debugger.ranking()] == ["scores"]
    assert any("another length" in note for note in debugger.verdict().notes)


def test_tune_takes_a_score_but_no_sqnr_from_lengths_that_mostly_differ():
    model = selector(8000)
    total = sum(run(model, row).size for row in ROWS)

    def evaluate(predict):
        return -abs(sum(predict(row)[0].size for row in ROWS) / total - 1)

    assert ef.tune(model, X, max_drop=0.01, evaluate=evaluate).met_budget
    assert not ef.tune(model, X, min_sqnr=-100, max_evaluations=1).met_budget


def test_labels_counted_from_one_stop_verify_and_tune():
    model = model_from("m (float[N, 32] x) => (float[N, 3] y) { y = Gemm(x, w) }", w=(32, 3))
    data = X, run(model, X).argmax(1) + 1
    with pytest.raises(ef.EightfoldError, match="label 3.*from 0 to 2"):
        ef.quantize(model, X).verify(data)
    with pytest.raises(ef.EightfoldError, match="label 3.*from 0 to 2"):
        ef.tune(model, data, max_drop=0.01)
