"""QAT in PyTorch and Paddle: the user's own loop trains what the file then computes."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

import eightfold as ef
from eightfold.quanters import LearnedStep
from tests.frontends.eager import networks
from tests.frontends.eager.networks import (
    made,
    outputs,
    residual,
    state_of,
    steps_apart,
    train,
    uneven,
)
from tests.support import float_kernels, kernels, normal, run_all, sqnr
from tests.support.litert import float_layers

pytestmark = pytest.mark.extras

RANGES, STORED = "eightfold_ranges", Path(__file__).parents[2] / "stored" / "0.1"


@pytest.mark.parametrize(
    ("network", "adds", "products"),
    [
        (networks.residual, 2, 0),
        (networks.mobile, 2, 0),
        (networks.transformer, 0, 2),
        (networks.twins, 1, 0),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_what_is_trained_is_what_ships(nn, network, adds, products):
    model, feeds = made(nn, network)
    before = state_of(uneven(nn, model))
    qat = ef.prepare_qat(model, feeds, config=ef.QuantConfig(repair=False))
    assert type(qat) is type(model)
    assert sqnr(outputs(nn, model, feeds)[0], outputs(nn, qat, feeds)[0]) > 20
    start, quantizers = (state_of(qat)[name] for name in (RANGES, "eightfold_quantizers"))
    assert b"input_gain" in quantizers.tobytes() or network in (residual, networks.twins)
    result = ef.convert(train(nn, qat, feeds, rate=1e-4))
    np.testing.assert_equal(state_of(model), before)
    assert (state_of(qat)[RANGES][:2] != start[:2]).any(axis=0).mean() > 0.5
    assert kernels(result)["QLinearAdd"] >= adds and float_kernels(result) == products
    assert steps_apart(outputs(nn, qat, feeds), run_all(result, feeds)) < 0.5
    if network is networks.transformer:
        tables = [x for x in result.model.graph.initializer if sorted(x.dims) == [16, 40]]
        assert len(tables) == 1


def test_it_starts_where_quantize_ends(nn):
    model, feeds = made(nn, networks.mobile)
    expected = outputs(nn, uneven(nn, model), feeds)[0]
    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=4), effort="high", repair=False)
    after_training = sqnr(expected, run_all(ef.quantize(model, feeds, config=config), feeds)[0])
    qat, plain = (ef.prepare_qat(model, feeds, config=config, effort=x) for x in (None, "fast"))
    starts = [sqnr(expected, outputs(nn, each, feeds)[0]) for each in (qat, plain)]
    assert starts[0] > max(after_training - 1.5, starts[1] + 3)
    assert steps_apart(outputs(nn, qat, feeds), run_all(ef.convert(qat), feeds)) < 0.5


@pytest.mark.parametrize("target", ["tensorrt", "litert", "litert-micro"])
def test_other_targets(nn, target):
    model, feeds = made(nn, residual)
    qat = train(nn, ef.prepare_qat(model, feeds, target=target), feeds)
    result = ef.convert(qat)
    assert steps_apart(outputs(nn, qat, feeds), result.predict(feeds)) < 1
    assert not result.artifact.violations() and (target == "tensorrt" or not float_layers(result))


def test_training_wins_back_what_few_bits_lose_and_learns_its_steps(nn):
    model, feeds = made(nn, residual)
    wanted = nn.tensor(outputs(nn, model, feeds)[0])
    qat = ef.prepare_qat(
        model, feeds, config=ef.QuantConfig(LearnedStep(bits=4), LearnedStep(bits=3)), effort="fast"
    )
    ef.qat.freeze(qat, ranges=False)
    before, first = state_of(qat), sqnr(wanted.numpy(), outputs(nn, qat, feeds)[0])
    qat.train()
    for _ in range(80):
        nn.step(qat, ((networks.call(nn, qat, feeds)[0] - wanted) ** 2).mean(), 0.03)
    qat.eval()
    result = ef.convert(qat)
    assert sqnr(wanted.numpy(), run_all(result, feeds)[0]) > first + 3
    assert np.mean(state_of(qat)["eightfold_steps"] != before["eightfold_steps"]) > 0.7
    assert steps_apart(outputs(nn, qat, feeds), run_all(result, feeds)) < 1


@pytest.fixture(scope="module")
def prepared(nn):
    model, feeds = made(nn, residual)
    config = ef.QuantConfig()
    config.add_name_config("blocks.1.conv2")
    return model, feeds, ef.prepare_qat(model=model, data=feeds, config=config)


def test_the_controls(nn, prepared):
    (model, feeds, _), qat = prepared, copy.deepcopy(prepared[2])
    assert "name 'blocks.1.conv2'" in ef.qat.float_layers(qat)["blocks.1.conv2"]
    ef.qat.set_enabled(qat, False)
    np.testing.assert_array_equal(outputs(nn, qat, feeds), outputs(nn, model, feeds))
    assert not np.array_equal(outputs(nn, prepared[2], feeds), outputs(nn, model, feeds))
    with pytest.raises(ef.ModelError, match="switched off"):
        ef.convert(qat)
    ef.qat.set_enabled(qat, True)
    ef.qat.freeze(qat)
    before, after = state_of(qat), state_of(train(nn, qat, feeds))
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert "head.weight" in moved
    assert not [name for name in moved if "eightfold" in name or "mean" in name or "var" in name]
    with pytest.raises(ef.ModelError, match="not a QAT model"):
        ef.convert(model)
    with pytest.raises(ef.ModelError, match="already a QAT model"):
        ef.prepare_qat(qat, feeds)


def test_a_frozen_layer_stills_the_ranges_on_its_sides(nn, prepared):
    qat = copy.deepcopy(prepared[2])
    qat.stem[0].weight.requires_grad = False
    before = state_of(qat)[RANGES]
    moved = (state_of(train(nn, qat, {"x": 3 * networks.IMAGES}))[RANGES] != before).any(axis=0)
    assert moved.tolist()[:3] == [False, False, True]


def test_a_state_dict_resumes_in_a_model_that_was_prepared_otherwise(nn, prepared):
    model, feeds, qat = *prepared[:2], train(nn, copy.deepcopy(prepared[2]), prepared[1])
    other = ef.prepare_qat(model, normal(4, 3, 8, 8, scale=9), effort="fast")
    nn.load(other, qat.state_dict())
    np.testing.assert_array_equal(outputs(nn, other, feeds), outputs(nn, qat, feeds))
    found = ef.verify(qat, ef.convert(other), feeds)
    assert found.steps_from_training < 0.5 and list(found.float_layers) == ["blocks.1.conv2"]


def with_quantizers(nn, qat, change):
    state = state_of(qat)
    text = change(state["eightfold_quantizers"].tobytes().decode())
    state["eightfold_quantizers"] = np.frombuffer(text.encode(), np.uint8)
    return {name: nn.tensor(x) for name, x in state.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: json.dumps(json.loads(x) | {"version": 3}), "version 3.*Upgrade"),
        (lambda x: x[:100], "is damaged"),
        (lambda x: x.replace('"stem.0"', '"tail"'), "quantizers for 'tail'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(nn, prepared, change, message):
    with pytest.raises(ef.ModelError, match=message):
        nn.load(prepared[2], with_quantizers(nn, prepared[2], change))


def test_the_stored_state_of_version_1(nn):
    (model, feeds), stored = made(nn, networks.mobile), dict(np.load(STORED / f"qat-{nn.name}.npz"))
    qat, expected = ef.prepare_qat(model, feeds, effort="fast"), stored.pop("outputs")
    nn.load(qat, {name: nn.tensor(x) for name, x in stored.items()})
    assert steps_apart([expected], outputs(nn, qat, feeds)) < 1
    result = ef.convert(qat)
    assert steps_apart([expected], run_all(result, feeds)) < 1
    assert result.plan.weight_site("5").format.bits == 4 and float_kernels(result) == 0


def test_a_mapped_layer_trains_and_ships_in_integers(nn):
    class Doubled(nn.Module):
        def __init__(self, layer, config):
            super().__init__()
            self.weight, self.bias = layer.weight, layer.bias
            self.rounding = config.weight._instance(layer)

        def forward(self, x):
            return nn.F.linear(x, 2 * self.rounding(self.weight), 2 * self.bias)

    model, feeds = made(nn, residual)
    config = ef.QuantConfig()
    config.add_qat_layer_mapping(nn.Linear, Doubled)
    qat = ef.prepare_qat(model, feeds, config=config)
    assert isinstance(qat.head, Doubled) and isinstance(model.head, nn.Linear)
    result = ef.convert(qat)
    assert sqnr(2 * outputs(nn, model, feeds)[0], run_all(result, feeds)[0]) > 30
    assert float_kernels(result) == 0
