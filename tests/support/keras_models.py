"""Keras models that several tests share, and checks of their exports."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import onnx
from keras import layers, ops

import eightfold as ef
from tests.support import normal, run_all
from tests.support.litert import run_lite


def numpy(tensor):
    return np.asarray(ops.convert_to_numpy(tensor))


def outputs_of(model, x):
    outputs = model(keras.tree.map_structure(ops.convert_to_tensor, x), training=False)
    return [numpy(output) for output in keras.tree.flatten(outputs)]


def seasoned(model):
    """Fresh biases and statistics are 0 or 1, which would hide a wrong fold."""
    for seed, variable in enumerate(model.weights):
        if variable.name in ("bias", "beta", "moving_mean", "alpha"):
            variable.assign(normal(*variable.shape, seed=seed, scale=0.2))
        elif variable.name in ("gamma", "moving_variance"):
            variable.assign(np.exp(normal(*variable.shape, seed=seed, scale=0.3)))
    return model


def functional(body, *shapes, dtype=None):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input(s, name=f"x{i}" if i else "x", dtype=dtype) for i, s in enumerate(shapes)]
    return seasoned(keras.Model(inputs[0] if len(inputs) == 1 else inputs, body(*inputs)))


def small_cnn():
    """Takes (N, 16, 16, 3). Its layers include conv1, bn1, conv2, add, pool and head."""

    def body(x):
        x = layers.Conv2D(8, 3, strides=2, padding="same", use_bias=False, name="conv1")(x)
        x = layers.ReLU(name="relu1")(layers.BatchNormalization(name="bn1")(x))
        x = layers.Add(name="add")([layers.Conv2D(8, 3, padding="same", name="conv2")(x), x])
        x = layers.GlobalAveragePooling2D(name="pool")(layers.ReLU(name="relu2")(x))
        return layers.Dense(10, name="head")(x)

    return functional(body, (16, 16, 3))


def mobile():
    """Takes (N, 8, 8, 3). Its channels have unlike sizes, and it has both kinds of gate."""

    def unit(x, layer, activation=None):
        x = layers.BatchNormalization()(layer(x))
        return layers.Activation(activation)(x) if activation else x

    def body(x):
        x = unit(x, layers.Conv2D(8, 3, padding="same", use_bias=False), "relu6")
        for activation in ("hard_silu", "silu"):
            y = unit(x, layers.Conv2D(16, 1, use_bias=False), activation)
            y = unit(y, layers.DepthwiseConv2D(3, padding="same", use_bias=False), activation)
            x = layers.Add()([x, unit(y, layers.Conv2D(8, 1, use_bias=False))])
        return layers.Dense(5)(layers.GlobalAveragePooling2D()(x))

    model = functional(body, (8, 8, 3))
    for seed, gamma in enumerate(x for x in model.weights if x.name == "gamma"):
        gamma.assign(np.exp(normal(*gamma.shape, seed=seed, scale=1.2)))
    return model


@keras.saving.register_keras_serializable("tests")
class Block(keras.Layer):
    """A residual block written by hand, with a weight and a dropout of its own."""

    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.conv = layers.Conv2D(width, 3, padding="same")
        self.norm = layers.BatchNormalization()
        self.dropout = layers.Dropout(0.3, seed=1)
        self.gain = self.add_weight(name="gain", shape=(width,), initializer="ones")

    def build(self, shape):
        self.conv.build(shape)
        self.norm.build(shape)

    def call(self, x, training=None):
        branch = self.dropout(self.norm(self.conv(x), training=training), training=training)
        return ops.relu(x + branch * self.gain)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, width=8, **kwargs):
        super().__init__(**kwargs)
        self.stem = layers.Conv2D(width, 3, name="stem")
        self.blocks = [Block(width), Block(width)]
        self.head = layers.Dense(4, name="head")

    def call(self, x):
        x = ops.relu(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(ops.mean(x, axis=(1, 2)))


def subclassed():
    keras.utils.set_random_seed(0)
    model = Subclassed()
    model(normal(2, 8, 8, 3))
    return seasoned(model)


def trained(model, x, y, epochs=1, optimizer=None, **options):
    model.compile(optimizer or keras.optimizers.SGD(0.05), "mse")
    model.fit(x, y, epochs=epochs, shuffle=False, verbose=0, **options)
    return model


def ranges_of(qat):
    return {
        v.path + str(i): numpy(v).copy() for i, v in enumerate(qat.weights) if v.name == "range"
    }


def exported(model, data=None):
    with tempfile.TemporaryDirectory() as folder:
        ef.export_float(model, Path(folder, "model.onnx"), data)
        proto = onnx.load(Path(folder, "model.onnx"))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def feeds_for(proto, x):
    if isinstance(x, dict):
        return x
    return {
        value.name: array
        for value, array in zip(proto.graph.input, keras.tree.flatten(x), strict=True)
    }


def assert_exports_exactly(model, *batches, data=None):
    proto = exported(model, data)
    for x in batches:
        expected = outputs_of(model, x)
        for theirs, ours in zip(expected, run_all(proto, feeds_for(proto, x)), strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(
                ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max() + 1e-7
            )
    return proto


def assert_ships_as_trained(qat, x, steps=3):
    """The file is within a few of the output's 255 steps of the QAT model."""
    result = ef.convert(qat)
    is_native = result.plan.target.startswith("onnxruntime")
    onnx.checker.check_model(result.model, full_check=True)
    feeds = feeds_for(result.model, x)
    if result.plan.target == "litert":
        found = map(run_lite(result, feeds).get, (y.name for y in result.model.graph.output))
    else:
        found = run_all(result, feeds, fuse=is_native)
    for theirs, ours in zip(outputs_of(qat, x), found, strict=True):
        step = np.ptp(np.append(theirs, 0)) / 255
        assert np.abs(ours - theirs).max() <= steps * step + 1e-6
    return result


def stored_model():
    """The source of the stored QAT samples of version 2, and of `qat-reach.weights.h5`.

    It has what version 1 left in float, and channels that get gains. It takes (N, 4, 8).
    """

    def body(x):
        x = layers.Dense(16, activation="gelu", name="up")(
            layers.LayerNormalization(name="norm")(x)
        )
        x = layers.TimeDistributed(layers.Dense(8))(x)
        return layers.Dense(4, name="head")(x)

    model = functional(body, (4, 8))
    for seed, weight in enumerate(model.weights):  # Each backend draws other random weights.
        weight.assign(normal(*weight.shape, seed=seed, scale=0.5))
    gain = np.float32([30] + [1] * 7)
    model.get_layer("norm").gamma.assign(gain)
    model.get_layer("up").kernel.assign(normal(8, 16, scale=0.5) / gain[:, None])
    return model
