"""A Keras 2 script goes on with the QAT model: it trains, saves and converts it as any other."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import eightfold as ef
from eightfold.compat import tensorflow_quantization as tq
from tests.frontends.keras.keras2.models import Projection, Subclassed
from tests.support import Graph
from tests.support.keras2_models import inputs_for, standard_models, with_random_weights
from tests.support.packages import need

pytestmark = [
    pytest.mark.extras,
    pytest.mark.skipif(os.environ["KERAS_BACKEND"] != "tensorflow", reason="trains in TensorFlow"),
]
tf, keras = need("tensorflow"), need("tf_keras")
L = keras.layers
RANDOM = np.random.default_rng(0)
IMAGES, LABELS = RANDOM.normal(size=(64, 6, 6, 3)).astype("f"), RANDOM.integers(0, 4, 64)
ROWS = RANDOM.normal(size=(64, 16)).astype("f")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def residual(*extra):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((6, 6, 3), name="images")
    x = L.Conv2D(8, 3, padding="same", kernel_regularizer="l2", name="stem/conv")(inputs)
    x = L.ReLU(name="relu")(L.BatchNormalization(name="stem/bn")(x))
    branch = L.Conv2D(8, 3, padding="same", kernel_constraint="non_neg", name="branch")(x)
    x = L.GlobalAveragePooling2D(name="pool")(L.Add(name="add")([branch, x]))
    for layer in (L.Dropout(0.2, name="dropout"), *extra):
        x = layer(x)
    return keras.Model(inputs, L.Dense(4, name="head")(x), name="residual")


def trained(model, x=IMAGES, **options):
    model.compile(keras.optimizers.Adam(1e-2), LOSS, metrics=["accuracy"])
    model.fit(x, LABELS, batch_size=16, verbose=0, **options)
    return model


def sqnr(ours, theirs):
    noise = np.sum((np.asarray(ours) - theirs) ** 2) + 1e-20
    return 10 * np.log10(np.sum(np.square(theirs)) / noise)


def run(path, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def test_fit_trains_a_copy_with_its_regularizers_constraints_and_callbacks(tmp_path):
    model = residual()
    before, config = model.get_weights(), ef.QuantConfig(weight=ef.quanters.Auto(bits=4))
    qat = ef.prepare_qat(model, IMAGES, config=config)
    assert isinstance(qat, keras.Model)
    assert [x.name for x in qat.layers] == [x.name for x in model.layers]
    callbacks = [keras.callbacks.ModelCheckpoint(str(tmp_path / "w"), save_weights_only=True)]
    trained(qat, epochs=2, callbacks=[*callbacks, ef.qat.Freeze(1)], validation_split=0.25)

    assert all(map(np.array_equal, model.get_weights(), before))
    assert qat.get_layer("branch").kernel.numpy().min() == 0
    kernel = qat.get_layer("stem/conv").kernel
    np.testing.assert_allclose(qat.losses, [0.01 * np.sum(kernel.numpy() ** 2)], rtol=1e-5)
    simulated = qat.predict(IMAGES, verbose=0)
    in_file = ef.convert(qat).predict(IMAGES)
    ef.qat.set_enabled(qat, False)
    assert sqnr(in_file, simulated) > sqnr(qat.predict(IMAGES, verbose=0), simulated) + 15


def test_a_gradient_tape_trains_custom_layers_and_leaves_frozen_ones():
    model = Subclassed()
    model(ROWS)
    qat, optimizer = ef.prepare_qat(model, ROWS), keras.optimizers.legacy.SGD(0.1)
    assert isinstance(qat, Subclassed)
    assert ef.qat.float_layers(qat).keys() == {"head/Sigmoid", "head/Mul"}
    qat.heads["scores"].trainable = False
    for step in (lambda f: f, tf.function):

        @step
        def train():
            with tf.GradientTape() as tape:
                loss = LOSS(LABELS, qat(ROWS, training=True)) + tf.add_n(qat.losses)
            optimizer.minimize(loss, qat.trainable_variables, tape=tape)

        train()
    assert not np.array_equal(qat.blocks[0].w, model.blocks[0].w)
    assert np.array_equal(qat.heads["scores"].kernel, model.heads["scores"].kernel)
    result = ef.convert(qat, ROWS)
    assert Graph(result).is_quantized("first", 1)
    assert sqnr(result.predict(ROWS), qat(ROWS).numpy()) > 45


@pytest.mark.parametrize("name", ["convolutions", "masked", "attention", "nested"])
def test_standard_layers_train_as_they_ship(name):
    model = with_random_weights(standard_models(keras, tf)[name]())
    feeds = inputs_for(model, 32)
    x = feeds if len(feeds) > 1 else next(iter(feeds.values()))
    qat = ef.prepare_qat(model, feeds, config=ef.QuantConfig(repair=False))
    qat.compile("sgd", "mse")
    qat.train_on_batch(x, model(x))
    assert ef.verify(qat, ef.convert(qat), feeds).steps_from_training <= 2


@pytest.mark.parametrize("name", ["checkpoint", "w.h5", "w.weights.h5"])
def test_weights_load_into_a_model_that_was_prepared_without_data(name, tmp_path):
    qat = trained(ef.prepare_qat(residual(), IMAGES))
    qat.save_weights(tmp_path / name)
    fresh = ef.prepare_qat(residual())
    fresh.predict(IMAGES, verbose=0)
    fresh.load_weights(tmp_path / name)
    np.testing.assert_allclose(fresh.predict(IMAGES, verbose=0), qat(IMAGES), atol=1e-5)
    np.testing.assert_array_equal(*(ef.convert(x).predict(IMAGES) for x in (fresh, qat)))


def test_weights_of_other_quantizers_are_refused_and_nothing_is_lost(tmp_path):
    def with_only(name):
        spec = tq.QuantizationSpec()
        spec.add(name, quantize_weight=False)
        return trained(tq.quantize_model(residual(), "partial", spec))

    with_only("pool").save_weights(tmp_path / "w")
    other = with_only("head")
    before = other.get_weights()
    with pytest.raises(ef.ModelError, match="quantizers in other places"):
        other.load_weights(tmp_path / "w")
    assert all(map(np.array_equal, other.get_weights(), before))


@pytest.mark.parametrize("name", ["folder", "m.h5", "m.keras"])
def test_a_saved_model_loads_and_converts(name, tmp_path):
    keras.models.save_model(model := residual(), tmp_path / f"float-{name}")
    qat, path = trained(ef.prepare_qat(model, IMAGES)), str(tmp_path / name)
    keras.models.save_model(qat, path)
    expected, in_file = qat(IMAGES), ef.convert(qat).predict(IMAGES)
    np.testing.assert_array_equal(ef.convert(path).predict(IMAGES), in_file)
    for loaded in (keras.models.load_model(path), ef.load_qat(path)):
        np.testing.assert_allclose(loaded(IMAGES), expected, atol=1e-5)
        np.testing.assert_array_equal(ef.convert(loaded).predict(IMAGES), in_file)
        assert loaded.optimizer is not None


def test_a_saved_models_own_graph_rounds_as_the_qat_model_does(tmp_path):
    shared, x = L.Dense(16), keras.Input((16,), name="x")
    qat = ef.prepare_qat(keras.Model(x, shared(shared(x) * 20)), ROWS)
    qat.save(tmp_path / "folder")
    served = tf.saved_model.load(str(tmp_path / "folder")).signatures["serving_default"](x=ROWS)
    np.testing.assert_allclose(*served.values(), qat(ROWS), rtol=1e-5, atol=1e-5)


def test_nvidias_flow_takes_custom_layers_and_lambdas(tmp_path):
    model = residual(Projection(name="own"), L.Lambda(lambda x: x * 0.5))
    spec = tq.QuantizationSpec()
    spec.add("stem/conv", quantize_input=False, quantize_weight=False)
    qat = trained(tq.quantize_model(model, "full", spec, [tq.custom_qdq_cases.ResNetV1QDQCase()]))
    keras.models.save_model(qat, tmp_path / "saved")
    expected = qat(IMAGES).numpy()
    trained(qat)  # The folder holds the weights from before this.
    tq.convert_saved_model_to_onnx(tmp_path / "saved", tmp_path / "m.onnx")
    graph = Graph(tmp_path / "m.onnx")
    assert [graph.is_quantized(name, 1) for name in ("stem/conv", "branch", "own/inner")] == [
        0,
        1,
        1,
    ]
    assert [graph.is_quantized("add", index) for index in (0, 1)] == [False, True]
    assert sqnr(run(tmp_path / "m.onnx", IMAGES), expected) > 45


def test_nvidias_cases_see_the_users_own_model():
    model = residual()

    class Case(tq.CustomQDQInsertionCase):
        def case(self, keras_model, qspec):
            spec = tq.QuantizationSpec()
            for layer in keras_model.layers:
                if isinstance(layer, L.BatchNormalization):
                    (before,) = tq.utils.find_my_predecessors(keras_model, layer.name)
                    assert before["layer"] is model.get_layer("stem/conv")
                    spec.add(before["name"])
            return spec

    qat = trained(tq.quantize_model(model, "partial", custom_qdq_cases=[Case()]))
    graph = Graph(ef.convert(qat))
    assert [graph.is_quantized(name, 1) for name in ("stem/conv", "branch")] == [True, False]
    assert tq.utils.KerasModelTraveller().get_layer_names(model, L.Conv2D) == [
        "stem/conv",
        "branch",
    ]


def test_a_part_of_a_qat_model_is_refused():
    qat = ef.prepare_qat(residual(), IMAGES)
    with pytest.raises(ef.ModelError, match="is a QAT model, or a part of one"):
        ef.quantize(keras.Model(qat.input, qat.get_layer("pool").output), IMAGES)


def test_a_layer_that_reaches_the_original_by_a_class_attribute_is_refused():
    class Tied(L.Layer):
        def call(self, x):
            return tf.matmul(x, self.other.kernel, transpose_b=True)

    Tied.other = L.Dense(16)
    with pytest.raises(ef.ModelError, match="a copy cannot follow"):
        ef.prepare_qat(keras.Sequential([keras.Input((16,)), Tied.other, Tied()]), ROWS)


SCRIPT = """
import os
import numpy as np, onnxruntime, tensorflow as tf
from eightfold.compat.tensorflow_quantization import quantize_model, utils

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
x = np.random.default_rng(0).normal(size=(64, 16)).astype("f")
assets = utils.CreateAssetsFolders("assets")
assets.add_folder("example")
paths, L = assets.example, tf.keras.layers
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    layers = [L.Dense(16, input_shape=(16,)), L.BatchNormalization(), L.ReLU(), L.Dense(4)]
    q_model = quantize_model(tf.keras.Sequential(layers))
    q_model.compile(tf.keras.optimizers.SGD(), "mse")
q_model.fit(x, x[:, :4], verbose=0)
tf.keras.models.save_model(q_model, paths.int8_saved_model)
assert os.path.exists(paths.int8_saved_model + "/saved_model.pb")
# `predict` would use each replica's own BatchNormalization statistics, and not their mean.
np.savez("trained.npz", x=x, y=q_model(x))
"""


def test_tf_keras_trains_on_two_devices_and_another_process_converts(tmp_path):
    legacy = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=legacy, check=True)
    folder = tmp_path / "assets/example/int8/saved_model"
    tq.convert_saved_model_to_onnx(folder, tmp_path / "m.onnx")
    saved = np.load(tmp_path / "trained.npz")
    assert sqnr(run(tmp_path / "m.onnx", saved["x"]), saved["y"]) > 45


@pytest.mark.parametrize("name", ["keras2-qat.h5", "keras2-qat.keras", "keras2-qat"])
def test_a_stored_model_keeps_opening(name):
    stored = Path(__file__).parents[3] / "stored/0.1"
    expected = np.load(stored / "keras2-qat.npz")
    qat = ef.load_qat(stored / name, compile=False)
    np.testing.assert_allclose(qat(expected["x"]), expected["y"], atol=1.01 * expected["step"])
    assert sqnr(ef.convert(stored / name).predict(expected["x"]), expected["y"]) > 40


@pytest.mark.parametrize("name", ["w.h5", "w.weights.h5"])
def test_the_float_models_weights_load_too(name, tmp_path):
    model, qat = with_random_weights(residual()), tq.quantize_model(residual())
    model.save_weights(tmp_path / name)
    qat.load_weights(tmp_path / name)
    ef.qat.set_enabled(qat, False)
    np.testing.assert_allclose(qat(IMAGES), model(IMAGES), atol=1e-5)
