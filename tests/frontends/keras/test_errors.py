"""What cannot be exported gets an error with its true cause, and what is unused gets none."""

import warnings

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.frontends.keras.registry import OPERATIONS
from tests.support import float_kernels, normal, run_all
from tests.support.keras_models import (
    assert_ships_as_trained,
    exported,
    functional,
    outputs_of,
    trained,
)
from tests.support.packages import need

pytestmark = pytest.mark.keras
BACKEND = keras.backend.backend()


class Custom(keras.Layer):
    def __init__(self, body):
        super().__init__(name="custom")
        self.body = body

    def call(self, x):
        return self.body(x)

    def compute_output_shape(self, shape):
        return shape


def around(body):
    return functional(lambda x: Custom(body)(L.Dense(4)(x)), (4,))


def refusal(model, data=None):
    with pytest.raises(ef.EightfoldError) as caught:
        exported(model, data)
    assert "Exception encountered" not in str(caught.value)
    return str(caught.value)


def noise(x):
    return keras.random.normal(ops.shape(x))


class Noise(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seed = keras.random.SeedGenerator(0)

    def call(self, x):
        return keras.random.normal(ops.shape(x), seed=self.seed)


CAUSES = {
    "numpy": (lambda x: ops.convert_to_tensor(np.sort(ops.convert_to_numpy(x))), "NumPy", True),
    "ufunc": (lambda x: ops.convert_to_tensor(np.tanh(ops.stop_gradient(x))), "NumPy", True),
    "branch": (lambda x: x if ops.sum(x) > 0 else -x, "Python control flow", False),
    "shape": (lambda x: ops.nonzero(x)[0], "depends on the values", False),
    "noise": (lambda x: x + noise(x), "random numbers", False),
    "noise of one shape": (lambda x: x + keras.random.normal((4,)), "random numbers", False),
    "dropout": (lambda x: keras.random.dropout(x, 0.5), "random numbers", False),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_error_names_the_layer_and_the_cause(name):
    body, cause, advises_lowering = CAUSES[name]
    message = refusal(around(body))
    assert message.startswith("Cannot export the layer 'custom' (Custom)") and cause in message
    assert ("register_lowering" in message) == advises_lowering


@pytest.mark.skipif(BACKEND == "tensorflow", reason="its own code exports")
def test_the_backends_own_code_is_named():
    library = pytest.importorskip("jax.numpy" if BACKEND == "jax" else "torch")
    name = "JAX" if BACKEND == "jax" else "PyTorch"
    assert f"calls {name} directly" in refusal(around(lambda x: library.tanh(x)))
    assert "tensor's own `.swapaxes`" in refusal(around(lambda x: x.swapaxes(0, 0)))


@pytest.mark.extras
@pytest.mark.skipif(BACKEND != "jax", reason="TensorFlow reads JAX's arrays")
def test_tensorflow_code_on_another_backend_is_sent_to_its_own():
    tf = need("tensorflow")
    message = refusal(around(lambda x: ops.convert_to_tensor(tf.nn.relu(x).numpy())))
    assert "KERAS_BACKEND=tensorflow" in message


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs TensorFlow's backend")
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda tf, x: tf.boolean_mask(x, x[:, 0] > 0), "depends on the values"),
        (lambda tf, x: x + tf.random.normal(tf.shape(x)), "random numbers"),
        (lambda tf, x: tf.nn.dropout(x, 0.5), "random numbers"),
        (lambda tf, x: tf.strings.to_number(tf.strings.as_string(x)), "string tensors"),
        (lambda tf, x: tf.strings.as_string(x), "string tensors"),
        (lambda tf, x: tf.numpy_function(np.tanh, [x], tf.float32), "NumPy"),
        (lambda tf, x: x if tf.reduce_sum(x) > 0 else -x, "Python control flow"),
        (lambda tf, x: tf.reshape(tf.abs(x), [x.shape[0], 4]), "dynamic size is None"),
        (lambda tf, x: tf.math.digamma(x), "tf2onnx cannot convert TensorFlow's 'Digamma'"),
    ],
)
def test_tensorflow_code_that_cannot_export_says_why(body, cause):
    tf = need("tensorflow")
    need("tf2onnx")
    assert cause in refusal(around(lambda x: body(tf, x)))


def test_a_model_that_fails_in_keras_is_not_blamed_on_the_export():
    class Narrow(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = L.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Narrow()
    model(normal(2, 3))
    message = refusal(model, normal(2, 5))
    assert "fails in Keras itself" in message and "(2, 5)" in message
    assert "register_lowering" not in message and "one tensor, list or dict" not in message


def test_a_built_in_layer_that_fails_is_not_blamed_on_the_user(monkeypatch):
    monkeypatch.delitem(OPERATIONS, "max_pool")
    message = refusal(functional(L.MaxPooling1D(), (4, 2)))
    assert "Keras's own code" in message and "'max_pool'" in message
    assert "Write its `call`" not in message


class Encoder(keras.Layer):
    """Returns a mean, and something else that the export could not compute."""

    def __init__(self, extra=None):
        super().__init__()
        self.dense, self.extra = L.Dense(8, name="mean"), extra
        self.seed = keras.random.SeedGenerator(0)

    def call(self, x):
        mean = self.dense(x)
        if self.extra:
            return mean, self.extra(mean)
        return mean, mean + keras.random.normal(ops.shape(mean), seed=self.seed)


@pytest.mark.parametrize(
    "extra",
    [lambda: None, Noise, lambda: Custom(lambda x: ops.linalg.det(ops.transpose(x) @ x))],
    ids=["a draw beside it", "a random layer", "an untraceable layer"],
)
def test_an_unused_output_blocks_nothing(extra):
    model, x = functional(lambda x: L.Dense(8)(Encoder(extra())(x)[0]), (8,)), normal(16, 8)
    np.testing.assert_allclose(run_all(exported(model), {"x": x}), outputs_of(model, x), atol=1e-5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ef.EightfoldWarning)
        qat = ef.prepare_qat(model, data=x)
    assert float_kernels(assert_ships_as_trained(qat, x)) == 0


def test_a_random_output_that_is_used_trains_with_a_warning_and_does_not_convert():
    model, x = functional(lambda x: L.Dense(8)(ops.add(*Encoder()(x))), (8,)), normal(16, 8)
    with pytest.warns(ef.EightfoldWarning, match="random numbers"):
        qat = ef.prepare_qat(model, data=x)
    with pytest.raises(ef.EightfoldError, match="random numbers"):
        ef.convert(trained(qat, x, x))


def test_a_fault_in_a_lowering_is_an_error_and_not_a_layer_that_trains_in_float(monkeypatch):
    def faulty(*args, **kwargs):
        raise KeyError("a fault of ours")

    monkeypatch.setattr("eightfold.frontends.keras.tensor.Builder.node", faulty)
    model = functional(lambda x: Custom(ops.tanh)(x), (4,))
    with pytest.raises(ef.ModelError, match="a fault of ours") as caught:
        ef.prepare_qat(model, normal(8, 4))
    assert isinstance(caught.value.__cause__, KeyError)
