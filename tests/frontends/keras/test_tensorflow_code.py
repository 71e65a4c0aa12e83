"""Layers that call `tf.*` themselves, on TensorFlow's backend."""

import sys
import threading
import warnings
from collections import deque

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from tests.support import Graph, float_kernels, kernels, normal, run_all, sqnr
from tests.support.keras_models import (
    assert_exports_exactly,
    assert_ships_as_trained,
    exported,
    functional,
    numpy,
    outputs_of,
    seasoned,
    trained,
)
from tests.support.packages import need

pytestmark = pytest.mark.keras
if keras.backend.backend() != "tensorflow":
    pytest.skip("needs TensorFlow's backend", allow_module_level=True)
tf = need("tensorflow")
K = tf.keras.backend


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def prepared(model, x):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ef.EightfoldWarning)
        return ef.prepare_qat(model, data=x)


def built(model, x):
    keras.utils.set_random_seed(0)
    model(x)
    return seasoned(model)


def test_a_relu_of_tensorflows_is_absorbed_by_its_integer_kernel():
    def body(x):
        x = L.Conv2D(8, 3, activation=tf.nn.relu)(x)
        x = L.Activation(tf.nn.relu6)(L.Conv2D(8, 3)(x))
        return L.Dense(4)(L.Dense(16, activation=tf.nn.relu)(L.Flatten()(x)))

    model, x = functional(body, (8, 8, 3)), normal(16, 8, 8, 3)
    qat = trained(prepared(model, x), x, normal(16, 4))
    for result in (ef.quantize(model, x), assert_ships_as_trained(qat, x)):
        counts = kernels(result)
        assert (counts["QLinearConv"], counts["Relu"], counts["Clip"]) == (2, 0, 0)
        assert float_kernels(result) == 0


def test_tensorflows_swish_and_a_compiled_call_train_in_integers():
    class Compiled(keras.Layer):
        def build(self, shape):
            self.conv = L.Conv2D(8, 3, activation=tf.nn.swish)
            self.conv.build(shape)

        @tf.function
        def call(self, x):
            return self.conv(x)

    model, x = functional(lambda x: L.Conv2D(4, 1)(Compiled()(x)), (8, 8, 3)), normal(16, 8, 8, 3)
    counts = kernels(assert_ships_as_trained(prepared(model, x), x))
    assert [counts[f"QLinear{name}"] for name in ("Conv", "Sigmoid", "Mul")] == [2, 1, 1]


class Residual(keras.Layer):
    """A residual block with squeeze-and-excite, which calls a layer before its first `tf.*`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.norm = L.Conv2D(8, 3, padding="same", name="conv"), L.BatchNormalization()
        self.gate, self.last = L.Conv2D(8, 1, name="gate"), L.Conv2D(8, 3, name="last")

    def call(self, x, training=None):
        y = tf.nn.relu(self.norm(self.conv(x), training=training))
        y *= tf.sigmoid(self.gate(tf.reduce_mean(y, [1, 2], keepdims=True)))
        return tf.nn.relu(x + self.last(tf.pad(y, [[0, 0], [1, 1], [1, 1], [0, 0]])))


@tf.function
def flattened(x):
    return tf.reshape(x, [tf.shape(x)[0], -1])


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.block = L.Conv2D(8, 3, name="stem"), Residual(name="block")
        self.mix, self.head = L.Conv2D(4, 1, name="mix"), L.Dense(4, name="head")

    def call(self, x):
        x = self.stem(x)
        x = self.mix(tf.concat([self.block(x), x], axis=-1))
        return self.head(flattened(x))


def test_layers_between_tensorflow_calls_keep_their_names_layout_and_integers():
    x = normal(16, 8, 8, 3)
    model = built(Network(), x)
    proto = assert_exports_exactly(model, x, x[:1])
    assert {"stem", "block/conv", "block/gate", "block/last", "head"} <= Graph(proto).nodes.keys()
    assert operators(proto).count("Transpose") == 2  # One on the way in, one before flattening.
    result = ef.quantize(model, x)
    assert (kernels(result)["QLinearConv"], float_kernels(result)) == (5, 0)


def test_layers_between_tensorflow_calls_train_quantized():
    x = normal(16, 8, 8, 3)
    qat = prepared(built(Network(), x), x)
    before = numpy(qat.block.conv.kernel).copy()
    result = assert_ships_as_trained(trained(qat, x, normal(16, 4)), x)
    assert not np.array_equal(before, numpy(qat.block.conv.kernel))
    assert (kernels(result)["QLinearConv"], float_kernels(result)) == (5, 0)


class Weighted(keras.Layer):
    def __init__(self, shape, product):
        super().__init__()
        self.w, self.product = self.add_weight(shape), product

    def call(self, x):
        return self.product(x, self.w)


PRODUCTS = {
    "matmul": ((16,), (16, 8), tf.matmul),
    "transposed": ((5, 16), (8, 16), lambda x, w: tf.matmul(x, w, transpose_b=True)),
    "tensordot": ((5, 16), (16, 8), lambda x, w: tf.tensordot(x, w, 1)),
    "tied": ((16,), (8, 16), lambda x, w: tf.matmul(x, tf.transpose(w))),
    "dot": ((5, 16), (16, 8), K.dot),
    "einsum": ((5, 16), (16, 2, 4), lambda x, w: tf.einsum("btd,dhk->bthk", x, w)),
    "conv1d": ((9, 4), (3, 4, 8), lambda x, w: tf.nn.conv1d(x, w, 2, "SAME")),
    "conv2d": ((6, 6, 4), (3, 3, 4, 8), lambda x, w: tf.nn.conv2d(x, w, 2, "SAME")),
    "depthwise": (
        (6, 6, 8),
        (3, 3, 8, 1),
        lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID"),
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_layers_own_weight_trains_and_ships_in_integers(name):
    shape, *layer = PRODUCTS[name]
    model, x = functional(Weighted(*layer), shape), normal(8, *shape)
    result = assert_ships_as_trained(prepared(model, x), x)
    assert [site.kind for site in result.plan.sites].count("weight") == 1
    assert float_kernels(result) == 0
    assert sqnr(outputs_of(model, x)[0], run_all(result, {"x": x})[0]) > 30


class Transformer(keras.Model):
    """Written as TensorFlow's tutorials write one."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = L.Embedding(20, 16), L.Embedding(300, 16)
        self.encoding = tf.constant(normal(300, 16))
        self.projections = [L.Dense(16) for _ in range(4)]
        self.norm, self.wide = L.LayerNormalization(), L.Dense(16, activation=tf.nn.gelu)

    def heads(self, x, batch):
        return tf.transpose(tf.reshape(x, (batch, -1, 2, 8)), perm=[0, 2, 1, 3])

    def call(self, ids):
        batch, length = tf.shape(ids)[0], tf.shape(ids)[1]
        x = self.tokens(ids) * tf.math.sqrt(tf.cast(16, tf.float32))
        x += self.places(tf.range(length)) + self.encoding[tf.newaxis, :length, :]
        padding = tf.cast(tf.math.equal(ids, 0), tf.float32)[:, tf.newaxis, tf.newaxis, :]
        ahead = 1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0)
        q, k, v = (self.heads(layer(x), batch) for layer in self.projections[:3])
        scores = tf.matmul(q, k, transpose_b=True) / tf.sqrt(tf.cast(tf.shape(k)[-1], tf.float32))
        self.last_scores = tf.nn.softmax(scores + tf.maximum(padding, ahead) * -1e4, axis=-1)
        mixed = self.last_scores @ v
        mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), (batch, -1, 16))
        return self.wide(self.norm(x + self.projections[3](mixed)))


def test_a_tutorial_transformer_keeps_its_lengths_and_runs_in_integers():
    random = np.random.default_rng(0)
    data = [random.integers(1, 20, (4, length)).astype("int32") for length in (5, 9)]
    model = built(Transformer(), data[0])
    model.predict(data[0], verbose=0)  # That leaves a symbolic tensor in `last_scores`.
    assert_exports_exactly(model, data[0][:1, :3], np.tile(data[1], (2, 3)), data=data)
    for result in (ef.quantize(model, data), ef.convert(prepared(model, data))):
        weighted = {site.layer for site in result.plan.sites if site.kind == "weight"}
        assert {layer.name for layer in (*model.projections, model.wide)} <= weighted


def channel_shuffle(x):
    _, height, width, depth = tf.unstack(tf.shape(x))
    x = tf.reshape(x, [-1, height, width, 2, depth // 2])
    return tf.reshape(tf.transpose(x, [0, 1, 2, 4, 3]), [-1, height, width, depth])


def patches(x, size, stride, padding):
    return tf.image.extract_patches(x, [1, size, size, 1], [1, stride, stride, 1], [1] * 4, padding)


def scaled_size(x):
    return tf.cast(tf.cast(tf.shape(x)[1:3], tf.float32) * 1.5, tf.int32)


def halves(x):
    x.set_shape([None, None, None, 8])
    assert x.dtype.is_floating and K.int_shape(x)[-1] == x.get_shape().as_list()[-1]
    first, second = tf.split(x, [3, -1], axis=-1)
    return K.concatenate([K.sigmoid(second), K.square(first)]) + K.epsilon()


ON_IMAGES = {
    "activations": lambda x: tf.add_n(
        [f(x) for f in (tf.nn.gelu, tf.nn.swish, tf.nn.leaky_relu, tf.nn.elu, tf.nn.log_softmax)]
    ),
    "mish": lambda x: x * tf.math.tanh(tf.math.softplus(x)),
    "norms": lambda x: tf.math.l2_normalize(x, -1) + tf.nn.moments(x, [1, 2], keepdims=True)[1],
    "softmax": lambda x: tf.nn.softmax(x, axis=1),
    "where": lambda x: tf.where(x > 0, tf.clip_by_value(x, 0.2, 1), tf.zeros_like(x)),
    "channel shuffle": channel_shuffle,
    "pixel shuffle": lambda x: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2)[:, ::-1], 2),
    "patches": lambda x: patches(x, 2, 2, "VALID"),
    "overlapping patches": lambda x: patches(x, 3, 2, "SAME"),
    "resize": lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2),
    "resize by a fraction": lambda x: tf.image.resize(x, scaled_size(x), "nearest"),
    "pools": lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME") + tf.nn.avg_pool2d(x, 2, 2, "SAME"),
    "reflect": lambda x: tf.pad(x, [[0, 0], [1, 2], [2, 1], [0, 0]], "REFLECT"),
    "backend idioms": halves,
    "with keras.ops": lambda x: (
        ops.tanh(tf.exp(x)) * ops.cast(tf.range(ops.shape(x)[2]), x.dtype)[:, None]
    ),
    "one hot": lambda x: tf.one_hot(tf.argmax(x, -1), 8) * tf.cumsum(x, 1, exclusive=True),
    "tiles": lambda x: tf.tile(
        tf.expand_dims(tf.squeeze(x[:, :1], 1), 1), [1, tf.shape(x)[1], 1, 1]
    ),
    "tensordot": lambda x: tf.tensordot(x, tf.eye(8)[::-1], 1),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_common_code_follows_dynamic_sizes_without_tf2onnx(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    model = functional(lambda x: L.Lambda(ON_IMAGES[name])(L.Conv2D(8, 1)(x)), (None, None, 3))
    assert_exports_exactly(model, normal(1, 6, 10, 3), normal(4, 7, 5, 3))


def spectrogram(x):
    spectrum = tf.abs(tf.signal.stft(x, 16, 8))
    return tf.math.log(spectrum @ tf.signal.linear_to_mel_weight_matrix(4, 9) + 1e-3)


def test_a_mel_front_end_takes_sound_of_any_length():
    model = functional(L.Lambda(spectrogram), (None,))
    assert_exports_exactly(model, normal(2, 40), normal(1, 333), data=normal(2, 64))


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_stays_one_operator(approximate):
    model = functional(L.Lambda(lambda x: tf.nn.gelu(x, approximate)), (64,))
    assert operators(assert_exports_exactly(model, normal(2, 64))) == ["Gelu"]


@tf.function
def branching(x):
    if tf.reduce_mean(x) > 0:
        x = x * 2
    return x


THROUGH_TF2ONNX = {
    "autograph": lambda x: branching(x),
    "local response": tf.nn.local_response_normalization,
    "gather": lambda x: tf.gather(x, tf.argsort(x[:, :, 0, 0]), batch_dims=1),
    "cond": lambda x: tf.cond(tf.reduce_mean(x) > 0, lambda: x * 2, lambda: ops.tanh(x)),
    "map": lambda x: tf.map_fn(lambda sample: sample - tf.reduce_max(sample), x),
}


@pytest.mark.parametrize("name", THROUGH_TF2ONNX)
def test_other_operations_go_through_tf2onnx(name):
    need("tf2onnx")

    def body(x):
        return L.Dense(8)(L.Lambda(THROUGH_TF2ONNX[name])(L.Conv2D(4, 1)(x)))

    model, x = functional(body, (3, 4, 3)), normal(5, 3, 4, 3)
    assert_exports_exactly(model, x, -x, x[:1])
    assert kernels(ef.quantize(model, x))["QLinearConv"] == 1


def test_a_missing_tf2onnx_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    model = functional(L.Lambda(tf.nn.local_response_normalization), (3, 4, 3))
    with pytest.raises(ef.EightfoldError, match=r"^Exporting .*eightfold\[tensorflow\]"):
        exported(model)


def test_masks_pass_through_tensorflow_code():
    class Reader(keras.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = L.Embedding(5, 4, mask_zero=True), L.LSTM(4)

        def call(self, ids):
            return tf.tanh(self.lstm(self.embed(tf.abs(ids))))

    model = functional(Reader(), (4,), dtype="int32")
    assert_exports_exactly(model, np.array([[1, 2, 0, 0], [3, 4, 1, 0]], "int32"))


def test_other_threads_and_later_calls_see_tensorflow_as_it_was():
    eager, seen = tf.function(lambda: tf.constant(tf.executing_eagerly())), deque()
    before = type(eager).__call__

    def look():
        seen.append((bool(eager()), float(tf.nn.relu(-1.0))))

    def body(x):
        y = tf.nn.relu(x)
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return y

    exported(functional(L.Lambda(body, (3,)), (3,)))
    assert set(seen) == {(False, 0.0)}
    assert type(eager).__call__ is before and tf.executing_eagerly()
