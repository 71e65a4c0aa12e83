"""A poor result is mended by the cheapest remedy that helps, and never against the user's word."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.algorithms.noise_model import Problem
from eightfold.calibration.collect import Calibration
from eightfold.cli import main
from eightfold.data import Dataset
from eightfold.frontends import open_float
from eightfold.graph.inputs import inputs_of
from eightfold.graph.storage import to_proto
from eightfold.pipeline import Pipeline
from eightfold.quanters import AUTO, Auto, FixedRange, MinMax
from tests.calibration.networks import REAL, attention, tokens
from tests.debugging.cases import IMAGES, chain
from tests.search.cases import (
    logarithm_of_an_energy,
    outlier_after_a_float_layer,
    outlier_channel,
    samples_of_unlike_sizes,
)
from tests.support import (
    Graph,
    float_kernels,
    kernels,
    model_from,
    normal,
    residual_network,
    run,
    sqnr,
)

UNREPAIRED = ef.QuantConfig(repair=False)


def fidelity(model, result, x):
    rows = [x[index : index + 1] for index in range(len(x))]
    return sqnr(*([run(each, row) for row in rows] for each in (model, result)))


@pytest.mark.parametrize(
    ("case", "remedy", "in_float"),
    [
        (outlier_channel, "'c3': a smoothing scale for each input channel", 0),
        (outlier_after_a_float_layer, "'y': a smoothing scale for each input channel", 0),
        (samples_of_unlike_sizes, "'first': a dynamic range", 0),
        (logarithm_of_an_energy, "'bands': float activations, with integer weights", 1),
    ],
)
def test_the_cheapest_remedy_that_helps_is_taken(case, remedy, in_float, tmp_path):
    model, x = case()
    with pytest.warns(ef.EightfoldWarning, match="is poor.*noise comes from.*turned off"):
        assert fidelity(model, ef.quantize(model, x, config=UNREPAIRED), x) < 15
    result = ef.quantize(model, x)
    assert fidelity(model, result, x) > 20
    assert [repair.startswith(remedy) for repair in result.check.repairs] == [True]
    assert not any("poor" in warning for warning in result.check.warnings)
    assert float_kernels(result) == in_float
    assert all(site.kind != "weight" or site.format.bits == 8 for site in result.plan.sites)
    result.config.save(tmp_path / "repaired.toml")
    for config in (None, result.config, tmp_path / "repaired.toml"):
        assert ef.quantize(model, x, config=config).model == result.model


def test_the_debugger_can_follow_the_gains():
    model, x = outlier_after_a_float_layer()
    verdict = ef.QuantizationDebugger(
        model, x, quantized_model=ef.quantize(model, x).model
    ).verdict()
    assert verdict.healthy and not verdict.notes


def test_weights_that_are_the_trouble_become_float():
    """Each output is a small difference of large weights."""
    text = """g (float[N, 32] x) => (y) {
        twice = Concat<axis = 1>(x, x) fine = Gemm(twice, w1)
        bent = Tanh(fine) y = Gemm(bent, w2) }"""
    large = normal(32, 32, scale=30)
    model = model_from(
        text, w1=np.vstack([large + normal(32, 32, seed=1, scale=0.2), -large]), w2=(32, 32)
    )
    result = ef.quantize(model, normal(32, 32))
    assert result.plan.weight_site("fine") is None and result.plan.weight_site("y")
    assert fidelity(model, result, normal(32, 32)) > 30


def test_smoothing_that_hurts_is_undone(monkeypatch):
    def spoiled(problem):
        choice = best(problem)
        return replace(choice, noise=0, low=choice.low / 20, high=choice.high / 20)

    best = Problem.best
    monkeypatch.setattr(Problem, "best", spoiled)
    text = "g (float[N, 4, 64] x) => (y) { a = MatMul(x, w1) b = Tanh(a) y = MatMul(b, w2) }"
    model, x = model_from(text, w1=(64, 64), w2=(64, 64)), normal(16, 4, 64)
    result = ef.quantize(model, x)
    assert fidelity(model, result, x) > 30
    assert kernels(result)["MatMulIntegerToFloat"] == 2 and result.check.repairs


def test_flipped_decisions_are_poor_whatever_the_sqnr():
    text = """g (float[N, 16, 32] x) => (yes, wide) {
        wide = Mul(x, gains) logits = Conv(wide, w) yes = Sigmoid(logits) }"""
    gains = np.where(np.arange(16) == 3, 6, 1).astype("f")[:, None]
    model = model_from(text, gains=gains, w=normal(16, 16, 3, seed=1) / gains)
    x = normal(16, 16, 32)
    with pytest.warns(ef.EightfoldWarning, match=r"changes \d.\d% of the decisions"):
        plain = ef.quantize(model, x, config=UNREPAIRED)
    flips = [
        np.mean((run(model, x) > 0.5) != (run(y, x) > 0.5)) for y in (plain, ef.quantize(model, x))
    ]
    assert plain.check.sqnr > 17 and flips[0] > 0.01 > flips[1]


def test_a_model_with_one_decision_a_call_is_checked_on_enough_calls():
    text = """g (float[1, 32] x) => (float[1, 1] yes) {
        wide = Mul(x, gains) logit = Gemm(wide, w) yes = Sigmoid(logit) }"""
    gains = np.where(np.arange(32) == 3, 20, 1).astype("f")
    model = model_from(text, gains=gains, w=normal(32, 1, seed=1) / gains[:, None])
    config = ef.QuantConfig(MinMax(), repair=False)
    with pytest.warns(ef.EightfoldWarning, match=r"changes \d.\d% of the decisions"):
        check = ef.quantize(model, normal(600, 32), config=config).check
    assert check.samples == 151 and check.verdict != "good"


def test_a_users_rule_stays_and_is_named():
    config = ef.QuantConfig()
    config.add_name_config("c2", FixedRange(0, 0.1), AUTO)
    with pytest.warns(ef.EightfoldWarning, match=r"In 'c2'.*too narrow.*rule \(name 'c2'\)"):
        result = ef.quantize(chain(), IMAGES, config=config)
    assert Graph(result).scale("c2") == pytest.approx(0.1 / 255)
    assert (result.check.repairs, result.config) == ((), config)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        (ef.QuantConfig(MinMax()), "no quanter that you chose"),
        (ef.QuantConfig(integer_io=True), "integer_io whole"),
    ],
)
def test_a_users_quanter_and_integer_io_stay(config, limit):
    model, x = logarithm_of_an_energy()
    with pytest.warns(ef.EightfoldWarning, match=f"'bands'.*{limit}"):
        result = ef.quantize(model, x, config=config)
    assert float_kernels(result) == 0 and result.check.sqnr < 15


def test_low_widths_that_the_user_chose_stay():
    with pytest.warns(ef.EightfoldWarning, match="too coarse"):
        result = ef.quantize(chain(), IMAGES, config=ef.QuantConfig(weight=Auto(bits=2)))
    assert {site.format.bits for site in result.plan.sites if site.kind == "weight"} == {2}
    assert result.check.repairs == ()


def test_the_command_repairs_unless_told_not_to(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, x = outlier_channel()
    onnx.save(model, "m.onnx")
    np.save("x.npy", x)
    command = "quantize m.onnx --data x.npy -o q.onnx".split()
    assert main(command) == 0 and "Repaired" in capsys.readouterr().out
    assert fidelity(model, "q.onnx", x) > 25
    assert main([*command, "--no-repair", "--json"]) == 0
    printed = capsys.readouterr()
    assert "Warning: The file is poor" in printed.err and "'c2'" in printed.err
    assert json.loads(printed.out)["check"]["sqnr"] < 15


def test_a_candidate_has_the_bytes_that_its_config_gives_alone():
    """In float, the runtime would fuse conv2 and add, and sum in another order."""
    model, x, config = residual_network(), normal(8, 3, 16, 16), ef.QuantConfig(repair=False)
    graph = open_float(model)
    pipeline = Pipeline(graph, Calibration(Dataset(x, inputs_of(graph.model))))
    pipeline.build(config)
    config.add_layer_config(["conv2", "add"])
    assert to_proto(pipeline.build(config).as_qdq()) == ef.quantize(model, x, config=config).model


def test_a_model_that_draws_noise_is_not_repaired_and_gives_the_same_bytes():
    text = """g (float[N, 64] x) => (y) {
        mean = Gemm(x, w1) draw = RandomNormalLike(mean) z = Add(mean, draw) y = Gemm(z, w2) }"""
    model, x = model_from(text, w1=(64, 64), w2=(64, 64)), normal(128, 64)
    first, second = ef.quantize(model, x), ef.quantize(model, x)
    assert first.check.sqnr > 30 and not first.check.repairs
    assert first.model == second.model and "RandomNormalLike" in kernels(first)


def test_what_a_model_gives_for_padding_is_no_reason_to_repair():
    model = attention("bool[N, T] m", "r = Unsqueeze(m, middle) masked = Where(r, s, low)")
    model.graph.output[0].name = "v"
    check = ef.quantize(model, {"x": tokens(REAL), "m": REAL}).check
    assert check.sqnr > 35 and not check.repairs
