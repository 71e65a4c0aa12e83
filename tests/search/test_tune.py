import json

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold import pipeline
from eightfold.cli import main
from eightfold.data import Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.evaluate import scoring
from eightfold.frontends import open_float
from eightfold.graph.inputs import inputs_of
from eightfold.search.costs import Costs
from tests.debugging.cases import chain, outlier_behind_relu6
from tests.search.cases import stubborn
from tests.support import float_kernels, normal, run, sqnr

IMAGES = normal(120, 3, 8, 8)
LABELS = run(chain(), IMAGES).argmax(axis=1)
ROWS = normal(40, 16)


def held_out(data, result):
    source = part_of(Source.of(data), result.config.calibration_share, held_out=True)
    batches = list(Dataset(source, inputs_of(result.source)))
    return np.concatenate([x.feeds["x"] for x in batches]), batches


def test_a_budget_that_is_met_at_once_costs_one_evaluation():
    result = ef.tune(chain(), (IMAGES, LABELS), max_drop=0.05)
    assert isinstance(result, ef.QuantizedModel)
    assert (result.met_budget, result.float_layers, len(result.trials)) == (True, (), 1)
    images, batches = held_out((IMAGES, LABELS), result)
    labels = np.concatenate([batch.labels for batch in batches])
    assert len(images) == pytest.approx(60, abs=2)
    assert result.float_score == 1
    assert result.score == np.mean(run(result, images).argmax(axis=1) == labels)
    assert result.sqnr == pytest.approx(sqnr(run(chain(), images), run(result, images)), abs=0.01)


def test_held_out_samples_do_not_calibrate():
    spiked = IMAGES.copy()
    spiked[1] *= 50
    tuned = [ef.tune(chain(), data, min_sqnr=-99).model for data in (IMAGES, spiked)]
    assert tuned[0] == tuned[1]


def test_outlier_channels_are_mended_with_no_layer_in_float():
    model = outlier_behind_relu6()
    result = ef.tune(model, (IMAGES, LABELS), max_drop=0.05)
    assert result.trials[0].scores.drop > 0.1
    assert result.met_budget and result.drop <= 0.05
    assert float_kernels(result) == 0
    assert ef.quantize(model, (IMAGES, LABELS), config=result.config).model == result.model


def test_a_mistaken_rule_is_mended():
    config = ef.QuantConfig()
    config.add_name_config("c2", ef.AUTO, ef.quanters.Auto(bits=2))
    result = ef.tune(chain(), IMAGES, min_sqnr=25, config=config)
    assert result.met_budget and float_kernels(result) == 0


def test_only_the_layer_that_needs_it_is_left_in_float(tmp_path, monkeypatch):
    passes, collect = [], pipeline.collect
    monkeypatch.setattr(pipeline, "collect", lambda *given: passes.append(1) or collect(*given))
    result = ef.tune(stubborn(), ROWS, min_sqnr=25)
    monkeypatch.undo()
    assert (result.met_budget, result.float_layers, len(passes)) == (True, ("hard",), 1)
    assert float_kernels(result) == 1
    result.config.save(tmp_path / "tuned.toml")
    assert ef.quantize(stubborn(), ROWS, config=tmp_path / "tuned.toml").model == result.model


def test_a_layer_in_float_costs_what_its_target_says():
    graph = open_float(chain())
    batch = next(iter(Dataset(IMAGES[:1], inputs_of(graph.model))))
    # With no costs of its own: half of the products' time, and a pass on either side.
    products, values = 64 * 16 * 16 * 9, 2 * 64 * 16
    plain, fitted = (Costs(graph, batch, target) for target in ("tensorrt", "onnxruntime"))
    assert plain.of(["c2"]) == pytest.approx(0.01 * products + 0.2 * values)
    assert plain.saved_alone("c2") == pytest.approx(0.01 * products - 0.2 * values)
    assert fitted.of(["c2"]) > max(plain.of(["c2"]), fitted.of(["c1"]))


def test_evaluate_gets_predict_and_all_the_data_calibrates():
    expected, seen = run(stubborn(), ROWS), []

    def evaluate(predict):
        (output,) = predict({"x": ROWS})
        seen.append(-np.abs(output - expected).mean())
        return seen[-1]

    config = ef.QuantConfig(integer_io=True)
    result = ef.tune(stubborn(), ROWS, max_drop=0.05, evaluate=evaluate, config=config)
    assert result.met_budget and result.config.calibration_share == 1
    assert (result.float_score, len(seen)) == (seen[0], len(result.trials) + 1)
    assert result.score in seen and result.score >= -0.05


def test_a_loader_that_shuffles_is_read_once():
    reads = []

    def loader():
        reads.append(order := np.random.default_rng(len(reads)).permutation(120))
        return ((IMAGES[rows], LABELS[rows]) for rows in np.split(order, 10))

    result = ef.tune(chain(), loader, max_drop=0.05, min_sqnr=25)
    assert result.met_budget and len(reads) == 1


def test_a_missed_budget_says_so_and_gives_the_nearest(caplog):
    result = ef.tune(stubborn(), ROWS, min_sqnr=150)
    assert not result.met_budget and "MISSES" in repr(result) and "nearest" in caplog.text
    assert result.sqnr == max(trial.scores.sqnr for trial in result.trials)
    assert float_kernels(result) == 2


def test_evaluations_and_time_are_bounded(monkeypatch):
    bounded = ef.tune(stubborn(), ROWS, min_sqnr=150, max_evaluations=2)
    assert (len(bounded.trials), bounded.stopped_by) == (2, "max_evaluations")
    clock = [0.0]
    monkeypatch.setattr(scoring.Limits, "elapsed", property(lambda self: clock[0]))

    def slow(predict):
        predict(ROWS)
        clock[0] += 10
        return -clock[0]

    timed = ef.tune(stubborn(), ROWS, max_drop=0, evaluate=slow, max_seconds=25)
    assert (len(timed.trials), timed.stopped_by, timed.met_budget) == (2, "max_seconds", False)


@pytest.mark.parametrize("calls", [2, 4])
def test_ctrl_c_returns_the_best_so_far_if_there_is_one(calls):
    scores = [1.0, 0.2, 0.5][: calls - 1]

    def evaluate(predict):
        if not scores:
            raise KeyboardInterrupt
        return scores.pop(0)

    if calls == 2:
        with pytest.raises(KeyboardInterrupt):
            ef.tune(stubborn(), ROWS, max_drop=0, evaluate=evaluate)
    else:
        result = ef.tune(stubborn(), ROWS, max_drop=0, evaluate=evaluate)
        assert (result.score, result.stopped_by, result.met_budget) == (0.5, "interrupt", False)


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (ROWS, {}, "needs a budget"),
        (ROWS, {"max_drop": 0.01}, "min_sqnr"),
        (ROWS, {"max_drop": -1}, "0 or more"),
        (ROWS, {"min_sqnr": float("nan")}, "number of dB"),
        (ROWS, {"min_sqnr": 20, "max_seconds": -1}, "0 or more"),
        (ROWS, {"max_drop": 0, "evaluate": lambda predict: None}, "one number"),
        (ROWS, {"max_drop": 0, "evaluate": 0.9}, "a function"),
        (ROWS[:1], {"min_sqnr": 20}, "two or more"),
    ],
)
def test_bad_arguments_are_refused(data, keywords, message):
    with pytest.raises(ef.EightfoldError, match=message):
        ef.tune(stubborn(), data, **keywords)


def test_the_config_carries_into_prepare_qat():
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(16, "tanh", name=name) for name in ("a", "b", "c")]
    model = keras.Sequential([keras.Input((16,)), *layers])
    rows = ROWS.copy()
    rows[::3, :] *= 300
    result = ef.tune(model, rows, min_sqnr=30)
    assert result.met_budget and result.float_layers == ("a",)
    trained = ef.convert(ef.prepare_qat(model, rows, config=result.config))
    assert float_kernels(trained) == 1 and "a" in trained.plan.float_layers


@pytest.mark.parametrize(("budget", "status"), [("25", 0), ("150", 1)])
def test_the_command_writes_the_model_even_if_it_misses(
    tmp_path, monkeypatch, capsys, budget, status
):
    monkeypatch.chdir(tmp_path)
    onnx.save(stubborn(), "m.onnx")
    np.save("d.npy", ROWS)
    command = f"tune m.onnx --data d.npy -o out.onnx --save-config c.toml --min-sqnr {budget}"
    assert main([*command.split(), *["--json"] * status]) == status
    printed = capsys.readouterr().out
    assert json.loads(printed)["met_budget"] is False if status else "hard" in printed
    assert ef.quantize("m.onnx", "d.npy", config="c.toml").model == onnx.load("out.onnx")
    assert main("tune m.onnx --data d.npy -o out.onnx".split()) == 2
