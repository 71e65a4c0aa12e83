"""Training behaves like ordinary training."""

import json
import types
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.quanters import FakeQuanterWithAbsMaxObserver, LearnedStep, MinMax
from tests.support import Graph, float_kernels, normal, sqnr
from tests.support.keras_models import (
    assert_ships_as_trained,
    functional,
    numpy,
    outputs_of,
    ranges_of,
    small_cnn,
    subclassed,
    trained,
)

pytestmark = [pytest.mark.keras, pytest.mark.slow]

X, Y = normal(32, 6), normal(32, 2, seed=1)


def mlp(**options):
    def body(x):
        x = L.Dense(8, activation="relu", name="hidden", **options)(x)
        return L.Dense(2, name="head")(L.BatchNormalization(name="norm")(x))

    return functional(body, (6,))


def assert_all_equal(first, second):
    assert len(first) == len(second) > 0
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def test_the_source_is_untouched_even_if_it_was_compiled_and_trained():
    model = trained(mlp(), X, Y)
    weights, outputs, config = model.get_weights(), outputs_of(model, X), model.to_json()
    qat = ef.prepare_qat(model, X)
    assert_all_equal(qat.get_layer("hidden").get_weights(), model.get_layer("hidden").get_weights())
    trained(qat, X, Y)
    assert_all_equal(model.get_weights(), weights)
    assert_all_equal(outputs_of(model, X), outputs)
    assert model.to_json() == config
    assert list(qat.history.history) == ["loss"]


def test_with_the_quantizers_off_a_training_step_equals_the_sources():
    model, x, y = subclassed(), normal(8, 8, 8, 3), normal(8, 4)
    qat = ef.prepare_qat(model, x)
    ef.qat.set_enabled(qat, False)
    count = len(model.weights)
    for ours, theirs in zip(
        trained(qat, x, y).get_weights()[:count], trained(model, x, y).get_weights(), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_the_switch_reaches_functions_that_are_already_compiled():
    model = mlp()
    qat = ef.prepare_qat(model, X)
    rounded = qat.predict(X, verbose=0)
    ef.qat.set_enabled(qat, False)
    np.testing.assert_allclose(qat.predict(X, verbose=0), outputs_of(model, X)[0], atol=1e-6)
    with pytest.raises(ef.EightfoldError, match="switched off"):
        ef.convert(qat)
    ef.qat.set_enabled(qat, True)
    np.testing.assert_array_equal(qat.predict(X, verbose=0), rounded)
    assert np.abs(rounded - outputs_of(model, X)[0]).max() > 1e-4


def test_without_data_the_batch_gives_the_range_until_training_sets_it():
    model, x = mlp(), 100 + X
    qat = ef.prepare_qat(model)
    assert 25 < sqnr(outputs_of(model, x), outputs_of(qat, x)) < 70
    with pytest.raises(ef.EightfoldError, match="Train the model with `fit` first, or pass `data`"):
        ef.convert(qat)
    trained(qat, x, Y, optimizer=keras.optimizers.SGD(0.0))
    scale = Graph(assert_ships_as_trained(qat, x)).scale("hidden")
    np.testing.assert_allclose(scale, x.max() / 255, rtol=1e-5)


@pytest.mark.parametrize(
    ("quanter", "widened"), [(MinMax(), 1.2), (ef.quanters.MovingAverage(moving_rate=0.8), 1.4)]
)
def test_ranges_follow_the_batches_and_stand_still_outside_training(quanter, widened):
    """An average moves by a fifth of the gap here, and the default by a tenth of the excess."""
    X = np.tile(np.linspace(-2, 2, 6, dtype="f"), (8, 1))
    qat = ef.prepare_qat(
        functional(L.Dense(2, name="dense"), (6,)), X, config=ef.QuantConfig(quanter)
    )
    outputs_of(qat, 9 * X)
    (state,) = ranges_of(qat).values()
    np.testing.assert_allclose(state[:2], [X.min(), X.max()])
    qat(3 * X, training=True)
    (state,) = ranges_of(qat).values()
    np.testing.assert_allclose(state[:2], widened * np.array([X.min(), X.max()]), rtol=1e-5)


@pytest.mark.parametrize("run", [0, 1])
def test_paddles_quanter_tracks_paddles_scales(run):
    golden = json.loads(
        Path(__file__, "../../../../golden/paddle_absmax_moving.json").resolve().read_text()
    )["runs"][run]
    quanter = FakeQuanterWithAbsMaxObserver(golden["moving_rate"], golden["bit_length"])
    qat = ef.prepare_qat(
        functional(L.Dense(2, name="dense"), (6,)), config=ef.QuantConfig(quanter, quanter)
    )
    for step in golden["train_steps"]:
        qat(np.float32([step["input"]]), training=True)
        np.testing.assert_allclose(next(iter(ranges_of(qat).values()))[1], step["scale"], rtol=1e-5)
    steps = 2 ** (golden["bit_length"] - 1) - 1
    np.testing.assert_allclose(
        Graph(ef.convert(qat)).scale("dense"), step["scale"] / steps, rtol=1e-5
    )


def test_frozen_layers_and_their_ranges_stay_bit_identical():
    model = mlp()
    model.get_layer("hidden").trainable = False
    qat = ef.prepare_qat(model, X)
    before = Graph(ef.convert(qat))
    after = Graph(ef.convert(trained(qat, 3 * X, Y, batch_size=8)))
    assert_all_equal(qat.get_layer("hidden").get_weights(), model.get_layer("hidden").get_weights())
    assert after.scale("hidden") == before.scale("hidden")
    assert after.scale("head") != before.scale("head")


def test_freezing_a_layer_later_stills_the_ranges_on_both_its_sides():
    x = normal(8, 16, 16, 3)
    qat = ef.prepare_qat(small_cnn(), x)
    qat.get_layer("conv2").trainable = False
    before = Graph(ef.convert(qat))
    qat(3 * x, training=True)
    after = Graph(ef.convert(qat))
    moved = [
        after.scale(layer) != before.scale(layer) for layer in ("conv1", "conv2", "add", "head")
    ]
    assert moved == [True, False, False, True]


def test_the_freeze_callback_stops_ranges_and_statistics_but_not_weights():
    qat, seen = ef.prepare_qat(mlp(), X), []

    def record(epoch, logs):
        state = qat.get_layer("norm").moving_mean, qat.get_layer("head").kernel
        seen.append(
            [np.concatenate(list(ranges_of(qat).values())), *(numpy(v).copy() for v in state)]
        )

    trained(
        qat,
        2 * X,
        Y,
        3,
        callbacks=[ef.qat.Freeze(2), keras.callbacks.LambdaCallback(on_epoch_end=record)],
    )
    moved = [
        [not np.array_equal(a, b) for a, b in zip(*seen[i : i + 2], strict=True)] for i in (0, 1)
    ]
    assert moved == [[True, True, True], [False, False, True]]


def test_regularizers_constraints_and_added_losses_survive():
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(ops.mean(ops.square(x)))
            return x

    options = {
        "kernel_regularizer": "l2",
        "kernel_constraint": "non_neg",
        "activity_regularizer": "l1",
    }
    model = functional(lambda x: L.Dense(2)(Penalty()(L.Dense(4, name="a", **options)(x))), (6,))
    qat = ef.prepare_qat(model, X)
    model(X), qat(X)
    np.testing.assert_allclose(
        [float(x) for x in qat.losses], [float(x) for x in model.losses], rtol=0.02
    )
    assert len(qat.losses) == 3
    assert numpy(trained(qat, X, Y).get_layer("a").kernel).min() >= 0


def test_a_custom_train_step_and_its_metrics_survive():
    class Counting(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense, self.seen = L.Dense(2), keras.metrics.Sum(name="seen")

        def call(self, x):
            return self.dense(x)

        def train_step(self, *args):
            steps.append(type(self))
            return super().train_step(*args)

        def compute_loss(self, x, y, y_pred, *args, **kwargs):
            return 7 + 0 * ops.sum(y_pred)

    steps, model = [], Counting()
    model(X)
    qat = trained(ef.prepare_qat(model, X), X, Y)
    assert steps[-1] is type(qat)
    assert qat.history.history["loss"] == [7]
    assert qat.seen is not model.seen


def test_fit_sets_the_ranges_of_a_model_whose_call_has_no_training_argument():
    qat, x = ef.prepare_qat(subclassed()), normal(8, 8, 8, 3)
    trained(qat, x, normal(8, 4))
    before = ranges_of(qat)
    qat.evaluate(5 * x, normal(8, 4), verbose=0)
    assert_all_equal(list(ranges_of(qat).values()), list(before.values()))
    assert float_kernels(assert_ships_as_trained(qat, x)) == 0


def test_closures_and_plain_objects_that_hold_a_sublayer_use_the_copy():
    class Closing(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = L.Dense(2)
            parts = types.SimpleNamespace(dense=self.dense)
            self.apply = lambda x: parts.dense(x)

        def call(self, x):
            return self.apply(x)

    model = Closing()
    before = outputs_of(model, X)
    qat = trained(ef.prepare_qat(model, X), X, Y)
    assert_all_equal(outputs_of(model, X), before)
    assert float_kernels(assert_ships_as_trained(qat, X)) == 0


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = mlp()
        qat = trained(ef.prepare_qat(model, X), X, Y)
    finally:
        keras.config.set_dtype_policy("float32")
    outputs = qat(X)
    assert keras.backend.standardize_dtype(outputs.dtype) == policy.removeprefix("mixed_")
    assert all(state.dtype == np.float32 for state in ranges_of(qat).values())
    assert sqnr(numpy(ops.cast(outputs, "float32")), ef.convert(qat).predict(X)[0]) > 25


@pytest.mark.parametrize("quanter", [MinMax(bits=2), LearnedStep(bits=2)])
def test_fine_tuning_wins_back_what_few_bits_lose(quanter):
    model, x = (
        functional(lambda x: L.Dense(2)(L.Dense(32, activation="relu")(x)), (6,)),
        normal(256, 6),
    )
    y = outputs_of(model, x)[0]
    qat = ef.prepare_qat(
        model, x, config=ef.QuantConfig(type(quanter)(bits=6), quanter, effort="fast")
    )
    start = sqnr(y, ef.convert(qat).predict(x)[0])
    trained(qat, x, y, 12, keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 96)))
    assert sqnr(y, assert_ships_as_trained(qat, x, steps=8).predict(x)[0]) > start + 3


def test_learned_steps_get_gradients():
    qat = ef.prepare_qat(mlp(), X, config=ef.QuantConfig(LearnedStep(bits=4), LearnedStep(bits=4)))
    steps = [v for v in qat.trainable_weights if v.name in ("log_gain", "adjustment")]
    before = [numpy(v).copy() for v in steps]
    trained(qat, X, Y)
    assert {v.name for v in steps} == {"log_gain", "adjustment"}
    assert all((numpy(v) != old).any() for v, old in zip(steps, before, strict=True))


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="needs a C++ compiler there")
def test_jit_compile():
    qat, x = ef.prepare_qat(small_cnn()), normal(8, 16, 16, 3)
    qat.compile("sgd", "mse", jit_compile=True)
    qat.fit(x, normal(8, 10), verbose=0)
    assert qat.jit_compile
    assert float_kernels(assert_ships_as_trained(qat, x)) == 0
