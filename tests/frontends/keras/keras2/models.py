"""Keras 2 models with code of their own, and a way to compare an export with `tf_keras`."""

import numpy as np
import onnxruntime

import eightfold as ef
from tests.support.packages import need

tf, keras = need("tensorflow"), need("tf_keras")
L = keras.layers
X = np.random.default_rng(0).normal(size=(64, 16)).astype("f")


class Projection(L.Layer):
    """A layer with a weight of its own, a sublayer, a loss, and a flag for training."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.calls = L.Dense(16, name="inner"), 0

    def build(self, shape):
        self.w = self.add_weight("w", (shape[-1], 16))

    def call(self, x, training=None):
        self.calls += 1
        self.add_loss(1e-3 * tf.reduce_mean(x**2))
        x = tf.nn.relu(tf.matmul(x, self.w))
        return self.dense(tf.nn.dropout(x, 0.5) if training else x)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [Projection(name="first"), L.BatchNormalization()]
        self.heads = {"scores": L.Dense(4, activation=lambda x: x * tf.sigmoid(x), name="head")}

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["scores"](x)


def exported(model, path, feeds, data=None):
    ef.export_float(model, path, data)
    return onnxruntime.InferenceSession(path).run(None, feeds)


def assert_same(ours, theirs):
    for a, b in zip(ours, tf.nest.flatten(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
