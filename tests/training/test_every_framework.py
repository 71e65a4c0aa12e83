"""What training promises, in the same words for Keras, PyTorch and Paddle."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.rewrites.base import rewrites_of
from eightfold.training.arithmetic import round_with_learned_step
from tests.support import float_kernels, run, sqnr
from tests.training.frameworks import float_layers

STORED = Path(__file__).parents[1] / "stored" / "0.1"
ACTIVATIONS = ["PReLU", "hard-swish", "SiLU"]


def rewrite_names(result):
    return [each.name for each in rewrites_of(ir.from_proto(result.model))]


@pytest.fixture
def no_recovery(monkeypatch):
    """`convert` must replay the model's own record, and not search for its rewrites."""
    monkeypatch.setattr("eightfold.training.readback.recovered", pytest.fail)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_it_starts_with_the_rewrites_and_kernels_of_quantize(framework, activation, no_recovery):
    model, x = framework.network(activation), framework.x
    expected, plain = framework.outputs(model), ef.quantize(model, x)
    qat = ef.prepare_qat(model, x)
    untrained = ef.convert(qat)
    assert rewrite_names(untrained) == rewrite_names(plain) and "regain" in rewrite_names(plain)
    assert not float_layers(untrained) and not float_layers(plain)
    assert sqnr(expected, run(untrained, x)) > sqnr(expected, run(plain, x)) - 1


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_trained_model_ships_in_integers_from_a_fresh_copy(framework, activation, tmp_path):
    """A PReLU's equal slopes part ways in training, so it needs another form afterwards."""
    model, x = framework.network(activation), framework.x
    before, qat = framework.outputs(model), framework.train(ef.prepare_qat(model, x))
    trained, result = framework.outputs(qat), ef.convert(qat)
    assert sqnr(before, trained) < 25 < sqnr(trained, run(result, x))
    assert not float_layers(result) and not float_kernels(result)
    np.testing.assert_array_equal(framework.outputs(model), before)

    fresh = ef.prepare_qat(framework.network(activation), 3 * x[:8])
    framework.save(qat, tmp_path / "qat")
    framework.load(fresh, tmp_path / "qat")
    np.testing.assert_array_equal(run(ef.convert(fresh), x), run(result, x))


@pytest.mark.parametrize("activation", ["steep PReLU", "hard-swish and a learned scale"])
def test_the_file_is_as_near_to_float_as_the_trained_model_is(framework, activation):
    """One has two roundings that training does not see. The other's scale starts as a no-op."""
    qat = framework.train(ef.prepare_qat(framework.network(activation), framework.x))
    simulated, result = framework.outputs(qat), ef.convert(qat)
    ef.qat.set_enabled(qat, False)
    exact = framework.outputs(qat)
    assert sqnr(exact, run(result, framework.x)) > max(sqnr(exact, simulated) - 2, 15)
    assert not float_kernels(result)


def test_a_16_bit_layer_after_a_gate_trains_and_ships(framework):
    model, config = framework.network("SiLU"), ef.QuantConfig(repair=False)
    second = model.layers[3].name if framework.name == "keras" else "2"
    config.add_name_config(second, activation=ef.quanters.Auto(bits=16), weight=ef.AUTO)
    qat = ef.prepare_qat(model, framework.x, config=config)
    result = ef.convert(qat)
    assert 16 in {site.format.bits for site in result.plan.sites}
    assert sqnr(framework.outputs(qat), run(result, framework.x)) > 25


def test_with_its_quantizers_off_it_is_the_float_model(framework):
    model = framework.network("SiLU")
    qat = ef.prepare_qat(model, framework.x)
    assert 20 < sqnr(framework.outputs(model), framework.outputs(qat)) < 50
    ef.qat.set_enabled(qat, False)
    np.testing.assert_allclose(framework.outputs(qat), framework.outputs(model), atol=1e-5)
    with pytest.raises(ef.ModelError, match="switched off"):
        ef.convert(qat)


def test_frozen_ranges_stay_while_the_weights_train(framework):
    def scales(result):
        return {x.name: float(x.scale) for x in result.plan.sites if x.kind != "weight"}

    qat = ef.prepare_qat(framework.network("hard-swish"), framework.x)
    before = ef.convert(qat)
    ef.qat.freeze(qat)
    after = ef.convert(framework.train(qat))
    assert scales(after) == scales(before)
    assert sqnr(run(before, framework.x), run(after, framework.x)) < 25


@pytest.mark.parametrize("record", ["without", "with"])
def test_stored_weights_open_with_or_without_a_record_of_rewrites(framework, record):
    """Keras models of version 3 and module states of version 2 have the record."""
    stem = STORED / f"prelu-{framework.name}-{record}-rewrites"
    qat, expected = ef.prepare_qat(framework.network("PReLU"), framework.x), np.load(f"{stem}.npy")
    framework.load(qat, stem)
    assert sqnr(expected, framework.outputs(qat)[:2]) > 45
    result = ef.convert(qat)
    assert sqnr(expected, run(result, framework.x[:2])) > 25 and not float_kernels(result)
    assert bool(float_layers(result)) == (record == "without")


def test_no_gradient_passes_where_a_quantizer_clips(framework):
    qat = ef.prepare_qat(framework.network("SiLU"), framework.x, effort="fast")
    ef.qat.freeze(qat)
    x = framework.x[:2].copy()
    x[1] = 100
    inside, clipped = framework.gradient_of_input(qat, x)
    assert inside.any() and not clipped.any()


def test_a_learned_step_gets_the_gradient_of_lsq(framework):
    """The gradient of the step's logarithm is LSQ's for the step: its sum over sqrt(N Qp)."""
    x, step = framework.x[0].ravel(), 0.25
    codes = np.clip(x / step, -8, 7)
    expected = np.sum(np.where(codes == x / step, np.round(codes) - codes, codes))

    def rounded(logarithm, values, xp):
        return round_with_learned_step(values, step * xp.exp(logarithm), -8, 7, x.size, xp)

    found = framework.gradient_at_zero(rounded, x)
    np.testing.assert_allclose(found, expected / np.sqrt(x.size * 8), rtol=1e-4)
