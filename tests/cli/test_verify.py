from dataclasses import replace

import numpy as np
import pytest

import eightfold as ef
from eightfold.cli.verify import Thresholds
from tests.support import normal, residual_network, run, sqnr

VERIFY = "verify model.onnx int8.onnx"


@pytest.fixture(scope="module")
def measured():
    images = normal(8, 3, 16, 16)
    return replace(
        ef.quantize(residual_network(), images).verify(images),
        sqnr=30.0,
        float_accuracy=0.93,
        quantized_accuracy=0.92,
        top1_agreement=0.98,
        float_latency_ms=2.0,
        quantized_latency_ms=1.0,
    )


def test_json_holds_the_true_figures(eightfold):
    done = eightfold(f"{VERIFY} --data labelled.npz --min-sqnr 20 --max-drop 0.2 --strict --json")
    images = np.load("data.npy")
    expected = sqnr(run("model.onnx", images), run("int8.onnx", images))
    assert (done.status, done.json["passed"], done.json["float_accuracy"]) == (0, True, 1)
    assert done.json["sqnr"] == pytest.approx(expected, abs=0.01)


def test_a_missed_threshold_gives_status_1_and_still_the_result(eightfold):
    done = eightfold(f"{VERIFY} --data data.npy --min-sqnr 90")
    assert done.status == 1
    assert "Integer kernels" in done.out
    assert "below --min-sqnr 90" in done.err


@pytest.mark.parametrize(
    ("name", "met", "missed"),
    [
        ("min_sqnr", 30, 30.1),
        ("max_drop", 0.01, 0),
        ("min_agreement", 0.98, 0.99),
        ("max_latency", 0.5, 0.49),
    ],
)
def test_a_threshold_is_met_at_its_own_value(measured, name, met, missed):
    assert not list(Thresholds(**{name: met}).missed_by(measured))
    (message,) = Thresholds(**{name: missed}).missed_by(measured)
    assert f"--{name.replace('_', '-')}" in message


def test_nan_misses_a_threshold(measured):
    assert list(Thresholds(min_sqnr=0).missed_by(replace(measured, sqnr=float("nan"))))


def test_strict_refuses_float_layers_and_broken_rules(measured):
    flawed = replace(measured, float_layers={"head": ""}, violations=("a zero point",))
    layers, rules = Thresholds(strict=True).missed_by(flawed)
    assert "'head'" in layers
    assert "onnxruntime" in rules


def test_max_drop_without_labels_is_not_a_pass(eightfold):
    eightfold(f"{VERIFY} --data data.npy --max-drop 0.01").refused("--max-drop", "labels")


def test_a_warning_is_shown_once(eightfold):
    np.save("far.npy", normal(8, 3, 16, 16, scale=100))
    done = eightfold(f"{VERIFY} --data far.npy")
    assert done.status == 0
    assert done.err.count("much less accurate") == 1
    assert "much less accurate" not in done.out


@pytest.mark.parametrize("option", ["--min-sqnr", "--max-drop", "--min-agreement", "--max-latency"])
def test_a_threshold_of_nan_is_bad_input(eightfold, option):
    eightfold(f"{VERIFY} --data labelled.npz {option} nan").refused(option)


def test_what_was_not_measured_meets_no_threshold(measured):
    failed = replace(measured, length_mismatch=0.6, unmeasured={"latency": "", "kernels": ""})
    lengths, latency, kernels = Thresholds(20, max_latency=1, strict=True).missed_by(failed)
    assert "60% of the batches" in lengths and "--max-latency" in latency and "--strict" in kernels
    assert not list(Thresholds(20).missed_by(replace(measured, length_mismatch=0.4)))
