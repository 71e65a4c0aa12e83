"""The reference is the user's own model, which no call changes and no copy reaches into."""

import copy
import pickle
import types
import zipfile

import keras
import numpy as np
import pytest
from keras import layers as L, ops
from PIL import Image

import eightfold as ef
from tests.frontends.keras.snapshot import restless_model, snapshot
from tests.support import normal
from tests.support.keras_models import (
    assert_ships_as_trained,
    exported,
    functional,
    numpy,
    outputs_of,
    trained,
)

pytestmark = [pytest.mark.keras, pytest.mark.slow]

X = normal(16, 8)
FIRST = None  # As in a script, where a model's layers are global variables.


def plus_bias(x):
    return x + FIRST.bias


class ThroughGlobal(keras.Layer):
    def call(self, x):
        return x + FIRST.bias


class ThroughMethod(keras.Layer):
    def bias(self):
        return FIRST.bias

    def call(self, x):
        return x + self.bias()


class Holder:
    def __init__(self, layer):
        self.parts = types.SimpleNamespace(layers=[layer])

    def __call__(self, x):
        return x + self.parts.layers[0].bias


def through_local_class(first):
    class Local(keras.Layer):
        def call(self, x):
            return x + first.bias

    return Local()


def lambda_layer(function):
    return L.Lambda(function, lambda shape: shape)


TIES = {
    "closure": lambda first: lambda_layer(lambda x: x + first.bias),
    "global": lambda _: lambda_layer(lambda x: x + FIRST.bias),
    "helper": lambda _: lambda_layer(lambda x: plus_bias(x)),
    "keyword": lambda first: lambda_layer(lambda x, *, layer=first: x + layer.bias),
    "activation": lambda _: L.Dense(8, activation=plus_bias),
    "object": lambda first: L.Activation(Holder(first)),
    "global in call": lambda _: ThroughGlobal(),
    "local class": through_local_class,
}


def tied(tie, monkeypatch):
    first = L.Dense(8, name="first")
    monkeypatch.setitem(globals(), "FIRST", first)
    return functional(lambda x: (y := first(x), L.Dense(4)(tie(first)(y)))[1], (8,))


@pytest.mark.parametrize("name", TIES)
def test_a_qat_copy_uses_its_own_layers(name, monkeypatch):
    model = tied(TIES[name], monkeypatch)
    before = [numpy(x).copy() for x in model.weights]
    qat = trained(ef.prepare_qat(model, X), X, normal(16, 4))
    np.testing.assert_equal(list(map(numpy, model.weights)), before)
    outputs = outputs_of(qat, X)
    FIRST.bias.assign(FIRST.bias + 5)
    np.testing.assert_equal(outputs_of(qat, X), outputs)
    assert_ships_as_trained(qat, X)


def test_a_tie_that_no_copy_follows_is_refused_for_training_only(monkeypatch):
    model = tied(lambda _: ThroughMethod(name="tied"), monkeypatch)
    assert ef.quantize(model, X).check.verdict == "good"
    with pytest.raises(ef.ModelError, match="'tied' reaches the variable 'first/bias'"):
        ef.prepare_qat(model, X)


def test_a_training_step_that_names_the_original_is_refused():
    class Custom(keras.Sequential):
        def train_step(self, data):
            return keras.Sequential.train_step(model, data)

    model = Custom([keras.Input((8,)), L.Dense(4)])
    with pytest.raises(ef.ModelError, match=r"`train_step` .* would train the original"):
        ef.prepare_qat(model, X)


def test_a_regularizer_that_reads_another_layer_reads_the_copy():
    first = L.Dense(8, name="first")

    class Near(keras.Regularizer):
        def __init__(self, layer):
            self.layer = layer

        def __call__(self, w):
            return ops.sum((w - self.layer.kernel) ** 2)

    second = L.Dense(8, kernel_regularizer=Near(first))
    qat = ef.prepare_qat(functional(lambda x: second(first(x)), (8,)), X)
    loss = numpy(qat.losses[0])
    first.kernel.assign(first.kernel + 1)
    assert numpy(qat.losses[0]) == loss


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="It wraps a PyTorch module.")
@pytest.mark.filterwarnings("ignore:A layer trains in float")
def test_a_wrapped_module_is_copied():
    import torch

    wrapper = L.TorchModuleWrapper(torch.nn.Linear(8, 8), name="wrapped", output_shape=(None, 8))
    model = functional(lambda x: L.Dense(4)(wrapper(L.Dense(8)(x))), (8,))
    before = snapshot(model)
    qat = trained(ef.prepare_qat(model, X), X, normal(16, 4))
    assert snapshot(model) == before
    assert (numpy(qat.get_layer("wrapped").module.weight) != numpy(wrapper.module.weight)).any()


@pytest.mark.parametrize("entry", [exported, ef.quantize, ef.prepare_qat])
def test_a_copy_that_computes_something_else_is_an_error(entry):
    model = functional(lambda x: L.Dense(4)(L.Dense(8, name="patched")(x)), (8,))
    call = model.get_layer("patched").call
    model.get_layer("patched").call = lambda inputs, training=None: 2 * call(inputs)
    with pytest.raises(ef.ModelError, match=r"differs from Keras .* after 'patched'"):
        entry(model, X)


class Smoothing(keras.Layer):
    def build(self, shape):
        self.level = self.add_weight(shape=(), initializer="zeros", trainable=False, name="level")

    def call(self, x):
        y = x + self.level
        self.level.assign(self.level + ops.mean(ops.abs(x)))
        return y


def test_a_state_of_the_users_own_is_refused_and_stays():
    model = functional(lambda x: L.Dense(4)(Smoothing(name="smooth")(x)), (8,))
    before = snapshot(model)
    with pytest.raises(ef.ModelError, match=r"'smooth' .* updates its variable 'level'"):
        ef.quantize(model, X)
    assert snapshot(model) == before


def test_running_the_reference_changes_nothing():
    model, x = restless_model()
    before = snapshot(model)
    ef.quantize(model, x).verify(x)
    assert snapshot(model) == before
    outputs_of(model, x[:4])
    assert snapshot(model) != before


def test_a_model_that_was_never_called_stays_unbuilt():
    model = keras.Sequential([L.Dense(16), L.Dense(4)])
    before = snapshot(model)
    assert ef.quantize(model, X).verify(X).sqnr > 30
    assert snapshot(model) == before


def reduced_precision():
    """A function that says whether the backend allows TF32, as each does by default."""
    if keras.backend.backend() == "jax":
        import jax

        return lambda: jax.config.jax_default_matmul_precision != "highest"
    if keras.backend.backend() == "torch":
        import torch

        return lambda: torch.backends.cudnn.conv.fp32_precision == "tf32"
    import tensorflow as tf

    return tf.config.experimental.tensor_float_32_execution_enabled


def test_keras_runs_in_full_precision_and_gets_its_settings_back():
    allows_tf32 = reduced_precision()
    as_on_a_gpu = lambda_layer(lambda x: x * 1.02 if allows_tf32() else x)
    model = functional(lambda x: L.Dense(4)(as_on_a_gpu(x)), (8,))
    result = ef.quantize(model, X, config=ef.QuantConfig(activation=None))
    kernel, bias = map(numpy, model.weights)
    np.testing.assert_allclose(result.predict(X)[0], X @ kernel + bias, atol=0.02)
    assert result.verify(X).sqnr > 40 and allows_tf32()


def test_nothing_saved_holds_samples(tmp_path):
    qat = ef.prepare_qat(functional(lambda x: L.Dense(4)(L.Dense(16)(x)), (8,)), X)
    qat.save(tmp_path / "qat.keras")
    copy.deepcopy(qat).save_weights(tmp_path / "qat.weights.h5")
    with zipfile.ZipFile(tmp_path / "qat.keras") as archive:
        stored = [archive.read(name) for name in archive.namelist()]
    stored += [
        (tmp_path / "qat.weights.h5").read_bytes(),
        *map(pickle.dumps, (qat, ef.convert(qat))),
    ]
    assert not any(row.tobytes() in blob for row in X for blob in stored)


def test_photos_for_a_stateful_model_need_their_scaling(tmp_path):
    for at in range(4):
        Image.new("L", (8, 8), 60 * at).save(tmp_path / f"{at}.png")
    model = keras.Sequential([keras.Input((8, 8), 1), L.GRU(8, stateful=True), L.Dense(4)])
    with pytest.raises(ef.DataError, match="does not visibly rescale"):
        ef.quantize(model, tmp_path)
    assert ef.quantize(model, ef.PhotoFolder(tmp_path, std=255)).check.verdict == "good"
