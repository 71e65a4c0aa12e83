"""The .h5 and .keras files that `tf_keras` writes, read as if it were not installed."""

import importlib.util
import io
import json
import zipfile

import h5py
import keras as keras3
import numpy as np
import pytest

import eightfold as ef
from eightfold.frontends import open_model
from tests.frontends.keras.keras2.models import Projection, X, assert_same, exported
from tests.support import Graph
from tests.support.keras2_models import inputs_for, standard_models, with_random_weights
from tests.support.packages import need

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:You are saving your model")]
tf, keras = need("tensorflow"), need("tf_keras")
L, MODELS = keras.layers, standard_models(keras, tf)


@pytest.fixture
def without_tf_keras(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == "tf_keras" else find(x))


def saved(path, *layers):
    x = inputs = keras.Input((16,), name="x")
    for layer in layers:
        x = layer(x)
    model = with_random_weights(keras.Model(inputs, x))
    model.save(path)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_standard_layers_compute_what_tf_keras_does(name, tmp_path, without_tf_keras):
    model = with_random_weights(MODELS[name]())
    feeds = inputs_for(model, 5)
    theirs = model(feeds if len(feeds) > 1 else next(iter(feeds.values())), training=False)
    for path in (tmp_path / "m.h5", tmp_path / "m.keras"):
        model.save(path)
        assert_same(exported(path, tmp_path / "m.onnx", feeds), theirs)


def function_calls(x):
    """A call of each function that the standard models lack, on a tensor of (batch, 4, 4)."""
    m, y = tf.math, tf.reverse(x, [1])
    positive, is_less = tf.abs(x) + 0.5, x < y
    unary = [m.ceil, m.cos, m.cosh, tf.nn.elu, m.erf, m.exp, m.expm1, m.floor, m.log_sigmoid]
    unary += [m.negative, tf.nn.relu, m.round, tf.nn.selu, m.sigmoid, m.sign, m.sin, m.sinh]
    unary += [m.softplus, tf.nn.softsign, m.square, tf.stop_gradient, m.tanh, tf.nn.gelu]
    unary += [tf.identity, tf.nn.leaky_relu, tf.nn.log_softmax, tf.linalg.matrix_transpose]
    binary = [m.add, m.divide, m.divide_no_nan, m.maximum, m.minimum, m.squared_difference]
    binary += [m.floordiv, m.floormod, m.equal, m.not_equal, m.greater, m.less_equal]
    reductions = [m.reduce_logsumexp, m.reduce_max, m.reduce_min, m.reduce_prod, m.reduce_std]
    return [
        *(function(x) for function in unary),
        *(function(positive) for function in (m.log, m.log1p, m.reciprocal, m.rsqrt, m.sqrt)),
        *(function(x, positive) for function in binary),
        *(function(x, 1) for function in (*reductions, m.reduce_sum, m.reduce_variance)),
        *(function(x, -1) for function in (tf.argmax, tf.argmin, tf.expand_dims)),
        *(function(is_less, 1) for function in (m.reduce_all, m.reduce_any)),
        *tf.unstack(x, axis=1),
        positive**y,
        m.logical_or(m.logical_not(is_less), m.logical_and(is_less, x >= 0)),
        tf.add_n([x, y, tf.ones_like(x), tf.zeros_like(x)]),
        tf.broadcast_to(x[:, :1], tf.shape(x)),
        tf.gather(x, [3, 0], axis=2),
        tf.one_hot(tf.argmax(x, -1), 4),
        tf.nn.space_to_depth(x[..., None], 2),
        x + tf.cast(tf.range(tf.shape(x)[1]), tf.float32),
        tf.repeat(tf.roll(tf.tile(x, [1, 2, 1]), 1, 2), 2, 1),
        tf.stack([x, y], -1),
        tf.tensordot(x, np.arange(8, dtype="f").reshape(4, 2), 1),
        tf.where(is_less, x, 0.5),
        tf.image.resize(x[..., None], (7, 3), "nearest"),
        tf.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=2.0),
    ]


def test_tensorflow_functions_compute_what_tensorflow_does(tmp_path, without_tf_keras):
    x = keras.Input((4, 4), name="x")
    model = keras.Model(x, [tf.cast(y, tf.float32) for y in function_calls(x)])
    model.save(tmp_path / "m.h5")
    feeds = {"x": X.reshape(-1, 4, 4)}
    assert_same(exported(tmp_path / "m.h5", tmp_path / "m.onnx", feeds), model(feeds["x"]))


def test_masks_end_at_the_same_layers_as_in_keras_2():
    from eightfold.frontends.keras.keras2.layers import standard_layer

    layers = [L.LSTM(2), L.GRU(2), L.SimpleRNN(2), L.Bidirectional(L.LSTM(2)), L.Conv1D(2, 1)]
    layers += [L.TimeDistributed(L.Dense(2)), L.Identity(), L.Normalization(), L.Rescaling(2)]
    layers += [L.Dense(2), L.ReLU(), L.BatchNormalization(), L.Flatten(), L.MaxPooling1D()]
    for layer in layers:
        ours = standard_layer(type(layer).__name__, layer.get_config())
        assert ours.supports_masking == layer.supports_masking, layer


def test_tf_keras_runs_a_file_that_keras_3_would_get_wrong(tmp_path, monkeypatch):
    from eightfold.frontends.keras.keras2 import files

    def misread(*arguments):
        model = read(*arguments)
        model.layers[-1].kernel.assign(model.layers[-1].kernel * 2)
        return model

    read, model = files._in_keras_3, saved(tmp_path / "m.h5", L.Dense(4))
    assert isinstance(open_model(tmp_path / "m.h5")[1], keras3.Function)
    monkeypatch.setattr(files, "_in_keras_3", misread)
    assert_same(exported(tmp_path / "m.h5", tmp_path / "m.onnx", {"x": X}), model(X))


def test_names_keep_their_slashes_in_rules_and_through_training(tmp_path, without_tf_keras):
    saved(tmp_path / "m.h5", *(L.Dense(16, name=f"block/{name}") for name in "abc"))
    config = ef.QuantConfig()
    config.add_name_config("block/b", activation=None, weight=None)
    ef.prepare_qat(tmp_path / "m.h5", X, config=config).save(tmp_path / "qat.keras")
    results = ef.quantize(tmp_path / "m.h5", X, config=config), ef.convert(tmp_path / "qat.keras")
    for graph in map(Graph, results):
        assert [graph.is_quantized(f"block/{name}", 1) for name in "abc"] == [True, False, True]


def test_the_layouts_of_older_versions_and_of_windows_are_read(tmp_path, without_tf_keras):
    model = saved(tmp_path / "new.keras", L.Dense(16), L.Dense(16))
    with zipfile.ZipFile(tmp_path / "new.keras") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with h5py.File(weights := io.BytesIO(files["model.weights.h5"]), "r+") as file:
        for name, older in {"dense": "dense", "dense_1": "dense_2"}.items():
            file.move(f"layers/{name}", f"_layer_checkpoint_dependencies\\{older}")
    with zipfile.ZipFile(tmp_path / "2.13.keras", "w") as archive:
        for name, data in (files | {"model.weights.h5": weights.getvalue()}).items():
            archive.writestr(name, data)
    model.save(tmp_path / "2.8.keras", save_format="h5")
    for name in ("2.13.keras", "2.8.keras"):
        assert_same(exported(tmp_path / name, tmp_path / "m.onnx", {"x": X}), model(X))


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_custom_layer_opens_in_tf_keras_once_that_knows_it(name, tmp_path):
    model = saved(tmp_path / name, Projection(name="own"))
    with pytest.raises(ef.ModelError, match="Projection.*custom_objects"):
        ef.quantize(tmp_path / name, X)
    with keras.utils.custom_object_scope({"Projection": Projection}):
        assert_same(exported(tmp_path / name, tmp_path / "m.onnx", {"x": X}), model(X))


def test_a_layer_that_keras_3_lacks_is_named(tmp_path, without_tf_keras):
    saved(tmp_path / "m.h5", L.Reshape((4, 4)), L.LocallyConnected1D(2, 2, name="local"))
    with pytest.raises(ef.ModelError, match="'local' is a LocallyConnected1D.*Install tf_keras"):
        ef.quantize(tmp_path / "m.h5", X)


def test_a_custom_layer_that_was_ported_to_keras_3_opens_there(tmp_path, without_tf_keras):
    def doubling(base):
        return type("Doubling", (base,), {"call": lambda self, x: 2 * x})

    model = saved(tmp_path / "m.h5", L.Dense(4), doubling(L.Layer)())
    with keras3.saving.custom_object_scope({"Doubling": doubling(keras3.Layer)}):
        assert_same(exported(tmp_path / "m.h5", tmp_path / "m.onnx", {"x": X}), model(X))


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_a_lambda_runs_only_when_the_file_is_trusted(name, tmp_path, monkeypatch):
    from eightfold.cli.options import load_model

    monkeypatch.chdir(tmp_path)
    marking = L.Lambda(lambda x: (open("ran", "w").close(), x * 2)[1])  # noqa: PTH123
    model = saved(tmp_path / name, L.Dense(4), marking)
    expected = model(X)
    (tmp_path / "ran").unlink()
    with pytest.raises(ef.ModelError, match="holds Python code.*--trust"):
        ef.quantize(tmp_path / name, X)
    assert not (tmp_path / "ran").exists()
    assert_same(exported(load_model(tmp_path / name, trust=True), "m.onnx", {"x": X}), expected)


def test_a_function_that_is_not_known_to_be_safe_is_not_run(tmp_path):
    saved(tmp_path / "m.h5", L.Dense(4), tf.math.lgamma)
    with pytest.raises(ef.ModelError, match=r"calls tf\.math\.lgamma.*--trust"):
        ef.quantize(tmp_path / "m.h5", X)


def test_damaged_files_name_their_fault(tmp_path, without_tf_keras):
    model = saved(tmp_path / "m.h5", L.Dense(4, name="a"), L.Dense(4, name="b"))
    model.save_weights(tmp_path / "weights.h5")
    with pytest.raises(ef.ModelError, match="holds only weights"):
        ef.quantize(tmp_path / "weights.h5", X)
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file["elsewhere"] = h5py.ExternalLink(str(tmp_path / "weights.h5"), "a")
    with pytest.raises(ef.ModelError, match="refer to other files"):
        ef.quantize(tmp_path / "m.h5", X)
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][1]["inbound_nodes"][0][0][0] = "b"
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(ef.ModelError, match="its own input"):
        ef.quantize(tmp_path / "m.h5", X)


def test_a_file_can_name_no_class_or_module_that_would_run_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "marking.py").write_text("open(__file__ + '.ran', 'w').close()")
    saved(tmp_path / "plain.keras", L.Dense(4, name="own"))
    with zipfile.ZipFile(tmp_path / "plain.keras") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}

    def changed(change):
        change(config := json.loads(files["config.json"]))
        with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
            for name, data in (files | {"config.json": json.dumps(config)}).items():
                archive.writestr(name, data)
        return tmp_path / "m.keras"

    ef.quantize(changed(lambda config: config.update(module="marking")), X)
    assert not (tmp_path / "marking.py.ran").exists()
    tf.saved_model.save(tf.Module(), str(tmp_path / "other"))
    other = {
        "class_name": "TFSMLayer",
        "config": {"name": "own", "filepath": str(tmp_path / "other")},
    }
    with pytest.raises(ef.ModelError, match="TFSMLayer"):
        ef.quantize(changed(lambda x: x["config"]["layers"][1].update(other)), X)


def test_nothing_of_keras_3_stands_in_for_code_of_the_users(tmp_path, without_tf_keras):
    class Scaled(keras.Model):
        def call(self, x):
            return super().call(x / 255)

    def hard_swish(x):
        return x * keras.backend.hard_sigmoid(x)

    x = keras.Input((4, 4, 1))
    models = {
        "Scaled": Scaled(x, L.Dense(4)(x)),
        "hard_swish": keras.Model(x, L.Dense(4, hard_swish)(x)),
        "RandomCrop": keras.Model(x, L.RandomCrop(2, 2)(x)),
    }
    for name, model in models.items():
        model.save(tmp_path / "m.h5")
        with pytest.raises(ef.ModelError, match=f"{name}.*Install tf_keras"):
            ef.quantize(tmp_path / "m.h5", X.reshape(-1, 4, 4, 1))
