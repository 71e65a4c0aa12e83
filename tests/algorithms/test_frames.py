"""1-D convolutions as products over their frames."""

import numpy as np
import pytest

import eightfold as ef
from eightfold.quanters import PerToken
from tests.support import float_kernels, kernels, model_from, normal, run, sqnr


def convolution(channels, taps, attributes, outputs=16):
    text = f"""net (float[N, {channels}, T] x) => (float[N, {outputs}, U] y) {{
        y = Conv<{attributes}>(x, w, b) }}"""
    return model_from(text, w=(outputs, channels, taps), b=normal(outputs, scale=1e-3))


@pytest.mark.parametrize(
    ("channels", "taps", "attributes"),
    [
        (8, 3, "strides = [2]"),
        (5, 3, "pads = [2, 1], dilations = [2]"),
        (8, 1, "strides = [1]"),
        (8, 1, "strides = [3]"),
        (1, 16, "strides = [8], pads = [3, 0]"),
        (1, 10, "strides = [4]"),
    ],
)
def test_quiet_frames_are_as_accurate_as_loud_ones(channels, taps, attributes):
    model = convolution(channels, taps, attributes)
    result = ef.quantize(model, config=ef.QuantConfig(PerToken()))
    assert kernels(result)["DynamicQuantizeMatMul"] == 1
    x = normal(2, channels, 203) * np.geomspace(1e3, 0.1, 203, dtype="f")
    expected, given = run(model, x), run(result, x)
    assert sqnr(expected[..., :8], given[..., :8]) > 35
    assert sqnr(expected[..., -8:], given[..., -8:]) > 35


def test_repair_gives_frames_their_own_ranges_before_it_leaves_layers_in_float():
    model = model_from(
        """net (float[N, 128, T] x) => (float[N, U, 128] y) {
            a = Conv<strides = [2]>(x, w) t = Transpose<perm = [0, 2, 1]>(a)
            n = LayerNormalization<epsilon = 1e-12>(t, gamma) y = MatMul(n, m) }""",
        w=(128, 128, 9),
        gamma=np.ones(128, "f"),
        m=(128, 128),
    )
    x = normal(8, 128, 600) * np.geomspace(1e-3, 1, 600, dtype="f")
    config = ef.QuantConfig()
    config.add_name_config("y", activation=ef.AUTO, weight=ef.quanters.Auto(bits=6))
    result = ef.quantize(model, x, config=config)
    assert "a range for each frame" in result.check.repairs[-1]
    assert float_kernels(result) == 0 and result.check.verdict == "good"
    assert ef.quantize(model, x, config=result.config).model == result.model


@pytest.mark.parametrize(
    ("samples", "length", "kernel"), [(64, 4, "Gemm"), (64, 40, "Conv"), (1, 4, "Conv")]
)
def test_a_float_layer_over_many_short_samples_is_one_product(samples, length, kernel):
    text = f"""net (float[1, {samples}, 64, {length}] x) => (float[{samples}, 64, U] y) {{
        s = Squeeze(x, axis) y = Conv(s, w) }}"""
    model = model_from(text, w=(64, 64, 3), axis=np.array([0]))
    config, x = ef.QuantConfig(), normal(1, samples, 64, length)
    config.add_name_config("y", activation=None, weight=ef.AUTO)
    result = ef.quantize(model, x, config=config)
    assert kernels(result)[kernel] == 1
    assert sqnr(run(model, x), run(result, x)) > 40
