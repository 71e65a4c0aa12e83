"""Small models that plain rounding ruins, each for a reason of its own."""

import numpy as np

from tests.debugging.cases import IMAGES, outlier_behind_relu6
from tests.support import (
    model_from,
    normal,
)


def outlier_channel():
    return outlier_behind_relu6(), IMAGES


def outlier_after_a_float_layer():
    """No layer before `y` can take its gains, and an output must not, so they need a Mul."""
    wide = np.where(np.arange(16) == 3, 300, 1).astype("f")[:, None]
    text = """g (float[N, 16, 32] x) => (y, wide) {
        first = Conv(x, w1) bent = Erf(first) wide = Mul(bent, gains) y = Conv(wide, w2) }"""
    weights = {"w1": (16, 16, 3), "gains": wide, "w2": normal(16, 16, 3) / wide}
    return model_from(text, **weights), normal(32, 16, 32)


def samples_of_unlike_sizes():
    """Only a range for each sample suits them all."""
    text = """g (float[1, 4, 64] x) => (y) {
        first = MatMul(x, w1) norm = LayerNormalization(first, ones) y = MatMul(norm, w2) }"""
    model = model_from(text, w1=(64, 64), ones=np.ones(64, "f"), w2=(64, 64))
    return model, normal(16, 4, 64) * np.geomspace(0.1, 1000, 16, dtype="f")[:, None, None]


def logarithm_of_an_energy():
    """The smallest values of `bands` matter most, in every channel."""
    text = """g (float[N, 16, 32] x) => (y) {
        bands = Conv(x, w1) size = Abs(bands) lifted = Add(size, floor) logs = Log(lifted)
        hidden = Conv(logs, w2) y = Conv(hidden, w3) }"""
    weights = {"w1": (32, 16, 1), "floor": np.float32(1e-4), "w2": (32, 32, 3), "w3": (16, 32, 1)}
    loudness = np.geomspace(0.001, 1, 32, dtype="f")
    return model_from(text, **weights), normal(16, 16, 32) * loudness


def stubborn():
    """Only float helps `hard`, whose input is a small signal on a large offset that varies."""
    weights = normal(16, 16, seed=9, scale=0.3)
    return model_from(
        """m (float[N, 16] x) => (float[N, 16] last) {
            first = Gemm(x, w1)
            bent = Tanh(first)
            mean = ReduceMean<axes = [1]>(x)
            lift = Mul(mean, large)
            lifted = Add(bent, lift)
            hard = Gemm(lifted, w2)
            again = Tanh(hard)
            last = Gemm(again, w3)
        }""",
        w1=(16, 16),
        large=np.float32(1000),
        w2=weights - weights.mean(axis=0),
        w3=(16, 16),
    )
