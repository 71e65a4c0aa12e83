"""A QAT model saves and reloads whenever its source does."""

import copy
import json
import os
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.quanters import LearnedStep
from tests.support import Graph, float_kernels, normal
from tests.support.keras_models import (
    assert_ships_as_trained,
    functional,
    numpy,
    outputs_of,
    small_cnn,
    subclassed,
    trained,
)

pytestmark = [pytest.mark.keras, pytest.mark.slow]

X, Y = normal(8, 8, 8, 3), normal(8, 4)


def tangled():
    """Shared, nested and operator nodes, a Concat that shares a scale, and a recurrent layer."""

    def body(x):
        shared, inner = L.Conv2D(3, 1), keras.Sequential([L.Conv2D(4, 3), L.ReLU()])
        y = shared(ops.relu(shared(x)) + x)
        y = ops.concatenate([inner(y * ops.sigmoid(y)), L.Conv2D(4, 3, activation="relu")(y)], -1)
        return L.Dense(4)(L.GRU(4)(L.Reshape((6, 12))(L.Conv2D(2, 1)(y))))

    return functional(body, (8, 8, 3))


def sequential():
    return keras.Sequential(
        [keras.Input((8, 8, 3)), L.Conv2D(2, 3), L.ReLU(), L.Flatten(), L.Dense(4)]
    )


@keras.saving.register_keras_serializable("tests")
class Late(keras.Model):
    """Makes its layers only when it learns its input's shape."""

    def build(self, shape):
        self.body = keras.Sequential([keras.Input(shape[1:]), L.Conv2D(shape[-1], 3), L.Dense(2)])

    def call(self, x):
        return self.body(x)


@pytest.mark.parametrize("make", [tangled, subclassed, sequential, Late])
def test_a_reloaded_model_gives_the_same_outputs_and_the_same_file(make, tmp_path):
    model = make()
    qat = ef.prepare_qat(model, X)
    qat(2 * X, training=True)
    assert len(qat.weights) > len(model.weights)
    qat.save(tmp_path / "qat.keras")
    loaded = ef.load_qat(tmp_path / "qat.keras")
    np.testing.assert_array_equal(outputs_of(loaded, X), outputs_of(qat, X))
    assert ef.convert(loaded).model == assert_ships_as_trained(qat, X).model
    assert copy.deepcopy(loaded).count_params() == qat.count_params()


def test_the_sizes_that_the_data_showed_to_fit_are_kept(tmp_path):
    def body(x):
        wide = L.UpSampling2D(3)(L.MaxPooling2D(3)(x))
        return L.Conv2D(2, 1)(L.Concatenate()([x, wide]))

    x = normal(4, 12, 9, 3)
    ef.prepare_qat(functional(body, (None, None, 3)), x).save(tmp_path / "qat.keras")
    assert_ships_as_trained(ef.load_qat(tmp_path / "qat.keras"), x)


def test_training_resumes_with_the_optimizers_state(tmp_path):
    config = ef.QuantConfig(LearnedStep(), LearnedStep(bits=4))
    qat = trained(ef.prepare_qat(sequential(), X, config=config), X, Y, optimizer="adam")
    qat.save(tmp_path / "qat.keras")
    loaded = ef.load_qat(tmp_path / "qat.keras")
    for model in (qat, loaded):
        model.fit(X, Y, shuffle=False, verbose=0)
    assert int(numpy(loaded.optimizer.iterations)) == 2
    for ours, theirs in zip(loaded.get_weights(), qat.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_weights_files_carry_the_ranges(tmp_path):
    model = sequential()
    qat, fresh = ef.prepare_qat(model, X), ef.prepare_qat(model)
    qat.save_weights(tmp_path / "qat.weights.h5")
    fresh.load_weights(tmp_path / "qat.weights.h5")
    assert ef.convert(fresh).model == ef.convert(qat).model


def test_a_new_process_on_jax_converts_the_file(tmp_path):
    qat, x = ef.prepare_qat(small_cnn(), normal(8, 16, 16, 3)), normal(8, 16, 16, 3)
    qat.save(tmp_path / "qat.keras")
    script = "import eightfold as ef; ef.convert(ef.load_qat('qat.keras')).save('int8.onnx')"
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    theirs, ours = Graph(tmp_path / "int8.onnx"), Graph(assert_ships_as_trained(qat, x))
    assert theirs.scale("conv2") == ours.scale("conv2")
    np.testing.assert_array_equal(theirs.codes("conv2"), ours.codes("conv2"))


def test_safe_mode_stays_on_unless_asked(tmp_path):
    model = functional(lambda x: L.Dense(2)(L.Lambda(lambda t: 2 * t, lambda s: s)(x)), (3,))
    ef.prepare_qat(model, normal(4, 3)).save(tmp_path / "qat.keras")
    with pytest.raises(ef.EightfoldError, match=r"qat\.keras.*safe_mode=False"):
        ef.load_qat(tmp_path / "qat.keras")
    assert float_kernels(ef.convert(ef.load_qat(tmp_path / "qat.keras", safe_mode=False))) == 0


def test_custom_objects_are_needed_only_as_for_the_source(tmp_path):
    class Twice(keras.Layer):
        def call(self, x):
            return 2 * x

    class Halved(ef.quanters.QuanterFactory):
        def choose_range(self, seen, format):
            return seen.low / 2, seen.high / 2

    model = functional(lambda x: L.Dense(2)(Twice()(x)), (3,))
    ef.prepare_qat(model, normal(4, 3), config=ef.QuantConfig(Halved())).save(
        tmp_path / "qat.keras"
    )
    del ef.quanters.base._REGISTRY["Halved"]
    with pytest.raises(ef.EightfoldError, match="Twice"):
        ef.load_qat(tmp_path / "qat.keras")
    assert float_kernels(ef.convert(ef.load_qat(tmp_path / "qat.keras", {"Twice": Twice}))) == 0


def test_a_newer_format_is_refused(tmp_path):
    ef.prepare_qat(sequential()).save(tmp_path / "old.keras")
    with (
        zipfile.ZipFile(tmp_path / "old.keras") as old,
        zipfile.ZipFile(tmp_path / "new.keras", "w") as new,
    ):
        config = json.loads(old.read("config.json"))
        config["config"]["version"] = 99
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    with pytest.raises(ef.EightfoldError, match="version 99.*Upgrade Eightfold"):
        ef.load_qat(tmp_path / "new.keras")


def test_float_and_qat_models_are_not_mistaken_for_each_other(tmp_path):
    model = sequential()
    model.save(tmp_path / "float.keras")
    for wrong in (lambda: ef.load_qat(tmp_path / "float.keras"), lambda: ef.convert(model)):
        with pytest.raises(ef.EightfoldError, match="not a QAT model"):
            wrong()
    with pytest.raises(ef.EightfoldError, match="already a QAT model"):
        ef.prepare_qat(ef.prepare_qat(model))


def test_the_layers_of_a_sequential_qat_model_are_fixed():
    with pytest.raises(ef.EightfoldError, match="before `prepare_qat`"):
        ef.prepare_qat(sequential()).pop()


def test_clones_and_wrappers_of_a_qat_model_are_named_for_what_they_are():
    qat = ef.prepare_qat(functional(L.Dense(2), (3,)), normal(4, 3))
    with pytest.raises(ef.EightfoldError, match="not a QAT model"):
        ef.convert(keras.models.clone_model(qat))
    for function in (ef.convert, ef.prepare_qat):
        with pytest.raises(ef.EightfoldError, match="holds a QAT model"):
            function(keras.Sequential([qat, L.Softmax()]))


@keras.saving.register_keras_serializable("tests")
class ShiftedDense(keras.Layer):
    """A mapping target: the original layer's product, with a trainable shift of its own."""

    def __init__(self, layer, config):
        super().__init__()
        self.layer, self.shift = layer, self.add_weight((), "ones")
        self.inputs = ef.qat.ActivationQuantizer(config.activation)
        self.kernel = ef.qat.WeightQuantizer(config.weight)

    def call(self, x):
        return (
            ops.matmul(self.inputs(x), self.kernel(self.layer.kernel))
            + self.layer.bias
            + self.shift
        )


def test_a_mapped_layer_trains_saves_and_exports(tmp_path):
    config = ef.QuantConfig()
    config.add_qat_layer_mapping(L.Dense, ShiftedDense)
    config.add_name_config("dense", ef.AUTO, ef.quanters.MinMax(bits=4))
    model = functional(
        lambda x: L.Dense(4, name="dense")(L.Flatten()(L.Conv2D(2, 3)(x))), (8, 8, 3)
    )
    qat = ef.prepare_qat(model, X, config=config)
    assert np.mean(outputs_of(qat, X)[0] - outputs_of(model, X)[0]) == pytest.approx(1, abs=0.2)
    trained(qat, X, Y).save(tmp_path / "qat.keras")
    loaded = ef.load_qat(tmp_path / "qat.keras")
    np.testing.assert_array_equal(outputs_of(loaded, X), outputs_of(qat, X))
    result = assert_ships_as_trained(loaded, X)
    weights = [site for site in result.plan.sites if site.kind == "weight"]
    assert [site.format.bits for site in weights] == [8, 4]
    assert float_kernels(result) == 0


class CallsTheOriginal(keras.Layer):
    def __init__(self, layer, config):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x) + 1


class BorrowsItsWeights(keras.Layer):
    def __init__(self, layer, config):
        super().__init__()
        self.kernel, self.bias = layer.kernel, layer.bias

    def call(self, x):
        return ops.matmul(x, self.kernel) + self.bias + 1


@pytest.mark.parametrize("target", [CallsTheOriginal, BorrowsItsWeights])
def test_a_mapped_layer_without_quantizers_gets_the_usual_ones(target, tmp_path):
    config, x = ef.QuantConfig(), normal(8, 6)
    config.add_qat_layer_mapping(L.Dense, target)
    model = functional(L.Dense(4, name="dense"), (6,))
    ef.prepare_qat(model, x, config=config).save(tmp_path / "qat.keras")
    result = assert_ships_as_trained(
        ef.load_qat(tmp_path / "qat.keras", {target.__name__: target}), x
    )
    np.testing.assert_allclose(result.predict(x)[0], outputs_of(model, x)[0] + 1, atol=0.05)
    assert Graph(result).codes("dense").dtype == np.int8
    assert float_kernels(result) == 0
