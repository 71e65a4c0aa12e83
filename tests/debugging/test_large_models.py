"""The ranking of a model with too many layers to try each alone."""

import numpy as np
import pytest

import eightfold as ef
from eightfold.evaluate import sensitivity, switched_model
from eightfold.evaluate.group_testing import group_test
from eightfold.evaluate.switched_model import SwitchedModel
from eightfold.quanters import AUTO, Auto
from tests.debugging.cases import debugged, planted
from tests.support import model_from, normal

DATA = normal(8, 32)


def searched(noise, own_noise, combine=np.sum):
    runs = []
    found = group_test(own_noise, lambda group: runs.append(group) or combine(noise[group]))
    return np.array(found), len(runs)


def worst(noise, count):
    return np.argsort(-noise)[:count].tolist()


@pytest.mark.parametrize(("layers", "most_runs"), [(100, 39), (1000, 57), (10000, 75)])
def test_faults_that_no_layers_own_error_betrays_are_found_in_few_runs(layers, most_runs):
    random = np.random.default_rng(0)
    noise, faults = random.uniform(0, 1e-3 / layers, layers), random.choice(layers, 3, False)
    noise[faults] = 0.3, 0.1, 0.03
    found, runs = searched(noise, random.uniform(1e-4, 1e-3, layers))
    assert worst(found, 3) == faults.tolist() and runs <= most_runs
    assert found[faults] == pytest.approx(noise[faults])
    assert found.sum() == pytest.approx(noise.sum())


def test_the_layers_own_errors_lead_to_the_ten_worst():
    random = np.random.default_rng(0)
    own_noise = 10 ** random.normal(-4, 0.7, 150)
    noise = own_noise * np.geomspace(10, 1, 150) * random.uniform(0.5, 2, 150)
    found, _ = searched(noise, own_noise)
    assert len({*worst(found, 10)} & {*worst(noise, 10)}) >= 9


def test_a_fault_that_ruins_the_output_does_not_hide_its_neighbour():
    noise = np.full(200, 1e-6)
    noise[[50, 51]] = 1, 0.2
    found, _ = searched(noise, np.full(200, 1e-4), lambda parts: min(parts.sum(), 1))
    assert worst(found, 2) == [50, 51]


def residual_chain(depth):
    body = " ".join(f"g{i} = Gemm(t{i}, w{i}) t{i + 1} = Sum(t{i}, g{i})" for i in range(depth))
    weights = {f"w{i}": normal(32, 32, seed=i, scale=0.02) for i in range(depth)}
    return model_from(f"m (float[N, 32] t0) => (t{depth}) {{{body}}}", **weights)


@pytest.mark.slow
def test_every_layer_gets_a_finding_and_the_worst_are_those_of_a_run_for_each(monkeypatch):
    model, config = residual_chain(150), ef.QuantConfig(effort="fast")
    for layer, bits in (("g17", 2), ("g80", 3), ("g81", 4), ("g149", 5)):
        config.add_name_config(layer, AUTO, Auto(bits=bits))
    result = ef.quantize(model, DATA, config=config)
    runs, original = [], SwitchedModel._run
    monkeypatch.setattr(SwitchedModel, "_run", lambda *given: runs.append(1) or original(*given))
    ranking = debugged(model, DATA, quantized_model=result).ranking()
    assert len(runs) <= 60 and len(ranking) == 150
    assert all(finding.score > 0 for finding in ranking)
    monkeypatch.setattr(sensitivity, "_MOST_TRIED_ALONE", 150)
    thorough = debugged(model, DATA, quantized_model=result).ranking()
    assert [x.name for x in ranking[:4]] == ["g17", "g80", "g81", "g149"]
    for quick, slow in zip(ranking[:4], thorough, strict=False):
        assert (quick.name, quick.cause) == (slow.name, slow.cause)
        assert quick.sqnr == pytest.approx(slow.sqnr, abs=2.5)


def test_a_small_model_can_be_ranked_quickly_too():
    debugger = debugged(quantized_model=planted("c3", weight=Auto(bits=4)))
    first = debugger._session.rank(debugger._statistics, quick=True)[0]
    assert (first.name, first.cause, first.samples) == ("c3", "coarse weights", 6)


def test_switches_without_branches_give_the_same_ranking(monkeypatch):
    result = planted("c3", activation=Auto(bits=4))
    expected = {x.name: x.sqnr for x in debugged(quantized_model=result).ranking()}
    monkeypatch.setattr(switched_model, "_MOST_BRANCHES", 0)
    found = {x.name: x.sqnr for x in debugged(quantized_model=result).ranking()}
    assert found == pytest.approx(expected, abs=0.01)
