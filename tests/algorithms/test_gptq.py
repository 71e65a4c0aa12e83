import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters
from eightfold.algorithms import gptq
from eightfold.arithmetic import LARGEST_PAIR_SUM
from tests.algorithms.networks import fidelity, smooth_images
from tests.support import (
    Graph,
    float_kernels,
    kernels,
    model_from,
    normal,
    residual_network,
    run,
    sqnr,
)
from tests.support.recipes import set_constants

FOUR_BITS = quanters.Auto(bits=4)


def convolution(weights, attributes=""):
    return model_from(
        f"f (float[N, C, H, W] x) => (float[N, O, P, Q] y) {{ y = Conv{attributes}(x, w) }}",
        w=weights,
    )


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((8, 6, 3, 3), "<pads = [1, 0, 1, 2], strides = [2, 1]>"),
        ((8, 3, 3, 2), "<group = 2, dilations = [2, 1]>"),
        ((6, 1, 5, 5), "<group = 6>"),
    ],
)
def test_compensation_beats_nearest_rounding_on_unseen_images(shape, attributes):
    model = convolution(shape, attributes)
    images, unseen = smooth_images(24, 6, 14, 14), smooth_images(8, 6, 14, 14, seed=1)
    plain, high = (
        fidelity(model, images, unseen, activation=None, weight=FOUR_BITS, effort=effort)
        for effort in ("fast", "high")
    )
    assert high > plain + 4


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("y = Gemm(x, w)", {"w": (64, 8)}),
        ("y = Gemm<transB = 1>(x, w, b)", {"w": (8, 64), "b": (8,)}),
        (
            "r = Reshape(x, s) p = MatMul(r, w) y = Add(p, b)",
            {"s": [-1, 2, 64], "w": (64, 8), "b": (8,)},
        ),
        (
            "r = Reshape(x, s) p = MatMul(r, w) h = Reshape(p, heads) y = Add(h, b)",
            {"s": [-1, 2, 64], "w": (64, 8), "heads": [-1, 2, 2, 4], "b": (2, 4)},
        ),
    ],
)
def test_bias_correction_cancels_the_mean_error(text, weights):
    model = model_from(f"f (float[N, 64] x) => (float[] y) {{ {text} }}", **weights)
    samples = normal(64, 64, scale=0.1) + normal(64, seed=1)
    plain, corrected = (
        fidelity(model, samples, samples, activation=None, weight=FOUR_BITS, effort=effort)
        for effort in ("fast", "default")
    )
    assert corrected > plain + 12


def test_depthwise_scales_are_picked_to_round_well_yet_stay_near_the_range():
    weights = normal(32, 1, 3, 3)
    model, images = convolution(weights, "<group = 32>"), smooth_images(8, 32, 12, 12)
    plain, fitted = (
        fidelity(model, images, images, activation=None, effort=effort)
        for effort in ("fast", "default")
    )
    assert fitted > plain + 4
    scale = Graph(ef.quantize(model, images)).scale("y", 1)
    np.testing.assert_allclose(scale, np.abs(weights).max(axis=(1, 2, 3)) / 127, rtol=0.016)


@pytest.mark.parametrize("channels", [5, 6])
def test_compensated_codes_cannot_saturate(channels):
    model = convolution(1 + normal(16, channels, 3, 3, scale=0.001))
    result = ef.quantize(model, smooth_images(8, channels, 10, 10), effort="high")
    rows = Graph(result).codes("y").transpose(0, 2, 3, 1).reshape(16, -1).astype(int)
    pairs = (rows[:, :-1] + rows[:, 1:])[:, :: 1 if channels % 2 else 2]
    assert np.abs(pairs).max() == LARGEST_PAIR_SUM


def test_four_bit_weights_are_packed_and_run_on_integer_kernels():
    model, images = residual_network(), smooth_images(32, 3, 16, 16)
    result = ef.quantize(model, images, config=ef.QuantConfig(weight=FOUR_BITS, effort="high"))
    assert Graph(result).codes("conv1").dtype.name == "int4"
    assert float_kernels(result) == 0
    assert sqnr(run(model, images), run(result, images)) > 25


def test_blockwise_weights_are_compensated_and_run_as_nbits():
    model = model_from(
        "f (float[N, T, 80] x) => (float[N, T, 16] y) { y = MatMul(x, w) }", w=(80, 16)
    )
    samples = normal(32, 16, 80).cumsum(axis=-1)
    blocks = quanters.Auto(bits=4, block_size=32)
    plain = ef.quantize(model, config=ef.QuantConfig(None, blocks))
    high = ef.quantize(model, samples, config=ef.QuantConfig(None, blocks, effort="high"))
    expected = run(model, samples)
    assert kernels(plain)["MatMulNBits"] == kernels(high)["MatMulNBits"] == 1
    assert sqnr(expected, run(high, samples)) > sqnr(expected, run(plain, samples)) + 6 > 20


def test_blocks_spend_their_resolution_on_the_inputs_that_matter():
    """The inputs are independent, so compensation has nothing to work with."""
    text = "f (float[N, T, 64] x) => (float[N, T, 64] y) { h = Mul(x, g) y = MatMul(h, w) }"
    gains = np.where(np.arange(64) % 16, 1, 30).astype("f")
    model, samples, unseen = (
        model_from(text, g=gains, w=(64, 64)),
        normal(16, 32, 64),
        normal(4, 32, 64, seed=1),
    )
    blocks = quanters.Auto(bits=4, block_size=32)
    plain, high = (
        fidelity(model, samples, unseen, activation=None, weight=blocks, effort=effort)
        for effort in ("fast", "high")
    )
    assert high > plain + 3


def test_the_bytes_do_not_depend_on_the_run_or_the_number_of_passes(monkeypatch):
    model, images = residual_network(), smooth_images(8, 3, 16, 16)
    in_one_pass = ef.quantize(model, images, effort="high").model.SerializeToString()
    set_constants(monkeypatch, gptq.GPTQ, memory_budget=400_000)
    assert ef.quantize(model, images, effort="high").model.SerializeToString() == in_one_pass


def test_a_layer_beyond_the_memory_budget_rounds_to_nearest(monkeypatch):
    set_constants(monkeypatch, gptq.GPTQ, memory_budget=1000)
    weights = normal(8, 8, 3, 3)
    graph = Graph(ef.quantize(convolution(weights), smooth_images(8, 8, 9, 9), effort="high"))
    steps = weights / graph.scale("y", 1)[:, None, None, None]
    np.testing.assert_array_equal(graph.codes("y"), steps.round())


@pytest.mark.parametrize("count", [1, 3, 7])
def test_samples_that_never_vary_still_give_a_sound_file(count):
    model = model_from("f (float[N, 64] x) => (float[N, 8] y) { y = Gemm(x, w) }", w=(64, 8))
    samples = np.repeat(normal(1, 64), count, axis=0)
    assert fidelity(model, samples, samples, effort="high") > 35


def test_high_effort_clips_rare_activations_but_never_an_output():
    model = convolution((8, 8, 1, 1))
    images = normal(64, 8, 16, 16) ** 3
    plain, high = (Graph(ef.quantize(model, images, effort=e)) for e in ("default", "high"))
    assert high.scale("y") < 0.99 * plain.scale("y")
    assert (
        high.constants[high.producers["y"].input[1]]
        == plain.constants[plain.producers["y"].input[1]]
    )
