"""The check foretells, all entry points agree, and the defaults hand over no ruined file."""

import json
import pickle

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.backends import BACKENDS
from eightfold.cli import main
from eightfold.graph.weights import weighted_layers
from eightfold.passes import Pass
from eightfold.quanters import Auto, MinMax
from eightfold.rewrites.constants import ShiftBias
from tests.support import float_kernels, model_from, normal, run, sqnr
from tests.support.recipes import add_pass

X, UNSEEN = normal(64, 32), normal(400, 32, seed=1)


def perceptron():
    text = "g (float[N, 32] x) => (float[N, 32] y) { a = Gemm(x, v) b = Relu(a) y = Gemm(b, w) }"
    return model_from(text, v=(32, 64), w=(64, 32))


def detector():
    """Its boxes are so much larger than its scores that not even 16 bits hold both."""
    text = """g (float[N, 3, 8, 8] x) => (float[N, 10, 8, 8] y) {
        e = Conv(x, v) f = Sigmoid(e) boxes = Mul(f, side) g = Conv(x, w) scores = Sigmoid(g)
        y = Concat<axis = 1>(boxes, scores) }"""
    model = model_from(text, v=(4, 3, 1, 1), w=(6, 3, 1, 1), side=np.float32(640_000))
    return model, normal(16, 3, 8, 8)


def chaotic(depth=24):
    """Every layer magnifies the noise of those before it, and none stands out."""
    steps = " ".join(f"g{i} = Gemm(t{i}, w{i}) t{i + 1} = Sin(g{i})" for i in range(depth))
    weights = {f"w{i}": normal(32, 32, seed=i, scale=0.33) for i in range(depth)}
    return model_from(f"g (float[N, 32] t0) => (float[N, 32] t{depth}) {{ {steps} }}", **weights)


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_the_check_sees_the_clipping_that_calibration_data_cannot(effort):
    """One held-out sample is far larger than all that calibrate the trial."""
    data = X * np.where(np.arange(64) == 8, 4, 1).astype("f")[:, None]
    config = ef.QuantConfig(repair=False, effort=effort)
    result = ef.quantize(perceptron(), data, config=config)
    assert result.check.held_out and result.check.samples <= 16
    assert result.check.sqnr < result.verify(data).sqnr - 10


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_the_check_is_near_what_other_data_shows(effort):
    text = "g (float[N, 8, 8, 8] x) => (y) { a = Conv(x, v) b = Relu(a) y = Conv(b, w) }"
    model = model_from(text, v=(32, 8, 3, 3), w=(16, 32, 3, 3))
    result = ef.quantize(model, np.tile(normal(32, 8, 8, 8), (2, 1, 1, 1)), effort=effort)
    assert result.check.sqnr == pytest.approx(
        result.verify(normal(64, 8, 8, 8, seed=1)).sqnr, abs=2
    )


@pytest.mark.filterwarnings("ignore::eightfold.EightfoldWarning")
@pytest.mark.parametrize("count", [1, 2, 3])
def test_even_a_few_samples_give_a_verdict(count):
    check = ef.quantize(perceptron(), X[:count]).check
    assert check.verdict in ("good", "lossy") and check.held_out == (count > 1)


class SpoilTheBiases(Pass):
    def choose(self, draft, calibration):
        for weights, site, _ in weighted_layers(draft.graph, draft.plan):
            yield ShiftBias(site.layer, np.full(weights.shape[1], 0.05, "f"))


def test_a_pass_that_loses_to_min_max_is_dropped_though_the_file_is_good(monkeypatch):
    add_pass(monkeypatch, "high", SpoilTheBiases())
    model = perceptron()
    spoiled = ef.quantize(model, X, config=ef.QuantConfig(effort="high", repair=False))
    result = ef.quantize(model, X, effort="high")
    assert spoiled.check.verdict == "good" and result.config.effort == "default"
    assert "did not hold on held-out samples" in result.check.repairs[0]
    exact = run(model, UNSEEN)
    assert sqnr(exact, run(result, UNSEEN)) > sqnr(exact, run(spoiled, UNSEEN)) + 3
    assert ef.quantize(model, X, config=result.config).model == result.model


@pytest.mark.filterwarnings("ignore::eightfold.EightfoldWarning")
@pytest.mark.parametrize(
    ("weight", "word"),
    [(Auto(), "good"), (Auto(bits=4, per_channel=False), "lossy"), (Auto(bits=2), "ruined")],
)
def test_every_entry_point_gives_the_same_verdict(weight, word, tmp_path, capsys):
    model, config = perceptron(), ef.QuantConfig(weight=weight)
    result = ef.quantize(model, X, config=config)
    verification, debugger = result.verify(UNSEEN), ef.QuantizationDebugger(model, X, config=config)
    tuned = ef.tune(model, np.r_[X, UNSEEN[:64]], min_sqnr=-9, config=config)
    words = result.check.verdict, verification.verdict, debugger.verdict(), tuned.check.verdict
    assert words == (word,) * 4 and f"Verdict: {word}" in debugger.report()
    for warnings in (result.check.warnings, verification.warnings):
        assert any(f"verdict is {word!r}" in each for each in warnings) == (word != "good")
    files = {name: tmp_path / name for name in ("m.onnx", "q.onnx", "x.npy", "c.toml")}
    onnx.save(model, files["m.onnx"]), np.save(files["x.npy"], X), config.save(files["c.toml"])
    for command in ("quantize -o q.onnx --config c.toml", "verify q.onnx", "debug q.onnx"):
        name, *rest = (str(files.get(x, x)) for x in f"{command} --data x.npy".split())
        assert main([name, str(files["m.onnx"]), *rest, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["verdict"] == word


def test_the_debugger_examines_the_repaired_file():
    model = chaotic(12)
    debugger, result = ef.QuantizationDebugger(model, X), ef.quantize(model, X)
    assert result.check.repairs
    assert onnx.load_from_string(debugger.get_nondebug_quantized_model()) == result.model


def test_repair_goes_on_in_float_until_the_file_is_not_ruined():
    model = chaotic()
    with pytest.warns(ef.EightfoldWarning, match="verdict is 'ruined'"):
        plain = ef.quantize(model, X, config=ef.QuantConfig(repair=False))
    result = ef.quantize(model, X)
    assert sqnr(run(model, UNSEEN), run(plain, UNSEEN)) < 3
    assert sqnr(run(model, UNSEEN), run(result, UNSEEN)) > 11
    assert result.check.verdict != "ruined" and 0 < float_kernels(result) < 24
    assert ef.quantize(model, X, config=result.config).model == result.model


@pytest.mark.parametrize(
    "config",
    [
        ef.QuantConfig(target="litert-micro"),
        ef.QuantConfig(target="litert", integer_io=True),
        ef.QuantConfig(integer_io=True),
    ],
    ids=["micro", "litert", "onnxruntime"],
)
def test_scores_that_one_integer_output_cannot_hold_are_refused(config):
    model, x = detector()
    with pytest.raises(ef.AccuracyError, match="'y' has collapsed.*at 4, 5.*comes from") as caught:
        ef.quantize(model, x, config=config)
    assert isinstance(caught.value, ef.ModelError)
    assert pickle.loads(pickle.dumps(caught.value)).result.check.verdict == "ruined"
    assert len(np.unique(caught.value.result.predict(x[:1])[0][:, 4:])) == 1


@pytest.mark.parametrize(
    "settings", [{"repair": False}, {"effort": "fast"}, {"activation": MinMax()}], ids=str
)
def test_a_users_own_setting_gives_the_file_and_the_warning(settings):
    with pytest.warns(ef.EightfoldWarning, match="verdict is 'ruined'"):
        result = ef.quantize(*detector(), config=ef.QuantConfig(target="litert-micro", **settings))
    assert result.check.verdict == "ruined"


def test_tune_refuses_a_ruined_file_that_misses_its_budget():
    with pytest.raises(ef.AccuracyError, match="No model.*meets the budget.*'ruined'"):
        ef.tune(*detector(), min_sqnr=90, target="litert-micro")


def test_the_command_writes_no_ruined_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, x = detector()
    onnx.save(model, "m.onnx"), np.save("x.npy", x)
    assert main("quantize m.onnx --data x.npy --target litert-micro -o q.tflite".split()) == 2
    assert "--no-repair" in capsys.readouterr().err and not (tmp_path / "q.tflite").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::eightfold.EightfoldWarning")
@pytest.mark.parametrize("target", sorted(BACKENDS.keys() - {"openvino"}))
def test_every_remedy_that_is_offered_is_one_that_the_target_takes(target):
    model, x = detector()
    debugger = ef.QuantizationDebugger(model, x, config=ef.QuantConfig(target=target, repair=False))
    for finding in debugger.ranking():
        assert (
            ef.quantize(model, x, config=finding.config.replace(effort="fast")).plan.target
            == target
        )
        assert target != "litert-micro" or "float" not in finding.remedy


def test_boxes_that_swap_places_are_no_reason_to_repair():
    text = """g (float[N, 8, 16, 16] x) => (float[N, 5, 30] found) {
        a = Conv(x, w1) b = Relu(a) e = Conv(b, w2) f = Reshape(e, four) g = Sigmoid(f)
        boxes = Mul(g, side) h = Conv(b, w3) i = Reshape(h, one) scores = Sigmoid(i)
        best, at = TopK(scores, k) spread = Tile(at, times)
        chosen = GatherElements<axis = 2>(boxes, spread) found = Concat<axis = 1>(chosen, best) }"""
    sizes = {"four": [0, 4, 256], "one": [0, 1, 256], "k": [30], "times": [1, 4, 1]}
    weights = {
        "w1": (64, 8, 1, 1),
        "w2": (4, 64, 1, 1),
        "w3": (1, 64, 1, 1),
        "side": np.float32(64),
    }
    model = model_from(text, **weights, **{name: np.array(x) for name, x in sizes.items()})
    result = ef.quantize(model, x := normal(16, 8, 16, 16))
    assert sqnr(run(model, x), run(result, x)) < 14
    assert (result.check.verdict, result.check.repairs) == ("good", ())
