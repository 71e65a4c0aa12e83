"""Live `tf_keras` models after training, on any backend of Keras 3."""

from collections import OrderedDict

import numpy as np
import pytest

import eightfold as ef
from tests.frontends.keras.keras2.models import Projection, Subclassed, X, assert_same, exported
from tests.support import Graph
from tests.support.keras2_models import inputs_for, standard_models, with_random_weights
from tests.support.packages import need

pytestmark = pytest.mark.extras
tf, keras = need("tensorflow"), need("tf_keras")
L, MODELS = keras.layers, standard_models(keras, tf)


@pytest.mark.parametrize("name", MODELS)
def test_standard_layers_export_to_what_tf_keras_computes(name, tmp_path):
    model = with_random_weights(MODELS[name]())
    feeds = inputs_for(model, 5)
    theirs = model(feeds if len(feeds) > 1 else next(iter(feeds.values())), training=False)
    assert_same(exported(model, tmp_path / "m.onnx", feeds), theirs)


def test_custom_layers_run_in_integers_and_the_model_is_left_as_it_was():
    model = Subclassed()
    expected, before = model(X), {id(x): set(vars(x)) for x in model.submodules}
    result = ef.quantize(model, X[:32])
    report = ef.verify(model, result, X[32:])
    assert report.integer_kernels == 3 and report.sqnr > 25
    assert {"first", "first/inner", "head"} <= Graph(result).nodes.keys()
    assert model.blocks[0].calls == 1
    assert {id(x): set(vars(x)) for x in model.submodules} == before
    assert all(np.isfinite(loss) for loss in model.losses)
    np.testing.assert_array_equal(model(X), expected)


def test_rules_take_the_users_names_layers_and_classes(tmp_path):
    layers = [L.Dense(16, name="a/dense"), Projection(name="b"), L.Dense(16), L.Dense(16, name="d")]
    model = keras.Sequential([keras.Input((16,)), *layers])
    config = ef.QuantConfig()
    config.add_name_config("a/dense", activation=None, weight=None)
    config.add_type_config(Projection, activation=None, weight=None)
    config.add_layer_config(layers[2], activation=None, weight=None)
    graph = Graph(ef.quantize(model, X, config=config))
    names = ["a/dense", "b", "b/inner", layers[2].name, "d"]
    assert [name for name in names if graph.is_quantized(name, 1)] == ["d"]

    config = ef.QuantConfig()
    config.add_type_config(L.Dense, activation=None, weight=None)
    config.save(tmp_path / "config.toml")
    graph = Graph(ef.quantize(model, X, config=tmp_path / "config.toml"))
    assert [name for name in names if graph.is_quantized(name, 1)] == ["b"]


def test_tune_and_the_debugger_take_the_model():
    model = keras.Sequential([L.Dense(16, "relu", name="a/b"), L.Dense(4, name="c")])
    model(X[:3])  # It has no Input, and this batch size must not stick.
    assert ef.tune(model, X, min_sqnr=20).verify(X).sqnr > 20
    debugger = ef.QuantizationDebugger(model, X)
    debugger.run()
    assert {"a/b", "c"} <= debugger.layer_statistics.keys()


def test_the_export_is_checked_against_tf_keras_itself(monkeypatch):
    from eightfold.frontends.keras.keras2 import layers

    monkeypatch.setattr(layers, "keras2_hard_sigmoid", layers.keras.activations.hard_sigmoid)
    gate = L.Activation("hard_sigmoid", name="gate")
    model = keras.Sequential([keras.Input((16,)), L.Dense(16), gate, L.Dense(4)])
    with pytest.raises(ef.ModelError, match="differs from Keras.*after 'gate'"):
        ef.quantize(model, X)


def test_a_stateful_layer_gets_inputs_for_its_states_and_keeps_its_own(tmp_path):
    lstm = L.LSTM(4, stateful=True, name="lstm")
    model = keras.Sequential([keras.Input((3, 2), batch_size=2, name="x"), lstm])
    x = X[:2, :6].reshape(2, 3, 2)
    model(x)
    h, c = (state.numpy() for state in lstm.states)
    ours = exported(model, tmp_path / "m.onnx", {"x": x, "lstm_state_h": h, "lstm_state_c": c})
    assert_same(ours, [model(x), *(state for state in lstm.states)])


def test_a_layer_that_counts_in_a_variable_is_refused():
    class Counting(L.Layer):
        def build(self, shape):
            self.count = self.add_weight("count", (), initializer="zeros", trainable=False)

        def call(self, x):
            return x + self.count.assign_add(1.0)

    model = keras.Sequential([keras.Input((16,)), L.Dense(4), Counting(name="counting")])
    with pytest.raises(ef.ModelError, match="counting"):
        ef.quantize(model, X)
    assert model.layers[-1].count.numpy() == 0


def test_mixed_precision_is_exported_in_float32(tmp_path):
    def built(dtype):
        layers = [L.Dense(16, dtype=dtype), Projection(dtype=dtype)]
        return with_random_weights(keras.Sequential([keras.Input((16,), name="x"), *layers]))

    model = built("mixed_float16")
    assert_same(exported(model, tmp_path / "m.onnx", {"x": X}), built("float32")(X))
    assert model.layers[0](X).dtype == tf.float16


def test_a_lowering_can_be_registered_for_a_keras_2_class(tmp_path):
    class InNumpy(L.Layer):
        limit = 3.0

        def call(self, x):
            y = tf.numpy_function(np.tanh, [x], tf.float32)
            return self.limit * tf.ensure_shape(y, x.shape)

    model = keras.Sequential([keras.Input((16,), name="x"), L.Dense(4), InNumpy(name="odd")])
    with pytest.raises(ef.ModelError, match=r"(?s)'odd' \(InNumpy\).*register_lowering\(InNumpy"):
        ef.quantize(model, X)
    ef.register_lowering(InNumpy, lambda layer, x: layer.limit * x.onnx("Tanh"))
    assert_same(exported(model, tmp_path / "m.onnx", {"x": X}), model(X))


def test_a_model_without_weights_and_a_single_layer_are_refused():
    with pytest.raises(ef.ModelError, match="no weights yet. Call it"):
        ef.quantize(Subclassed(), X)
    with pytest.raises(ef.ModelError, match="single layer"):
        ef.quantize(L.Dense(4), X)


def test_random_crop_resizes_and_outputs_may_be_a_dict_of_any_class(tmp_path):
    class Outputs(OrderedDict):
        pass

    class Cropping(keras.Model):
        def __init__(self):
            super().__init__()
            self.crop, self.dense = L.RandomCrop(2, 3), L.Dense(4)

        def call(self, x, training=False):
            return Outputs(logits=self.dense(self.crop(x, training=training)))

    model, x = Cropping(), X.reshape(-1, 4, 4, 1)
    theirs = model(x)["logits"]
    assert_same(exported(model, tmp_path / "m.onnx", {"input": x}, x), theirs)
