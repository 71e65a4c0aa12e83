"""Data that will give wrong ranges draws a warning by name, and healthy data draws none."""

import warnings

import numpy as np
import pytest

import eightfold as ef
from tests.support import model_from, normal

X = normal(20, 16)
PIXELS = np.random.default_rng(0).integers(0, 256, (20, 16), np.uint8)


def said(inputs, body, data, **settings):
    model = model_from(
        f"m (float[N, 16] x{inputs}) => (float[N, 16] y) {{ {body} }}",
        w=(16, 16),
        full=np.float32(255),
        inverse=np.float32(1 / 255),
        mean=np.full(16, 120, "f"),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "The file is no smaller")
        ef.quantize(model, data, config=ef.QuantConfig(**settings))
    return [str(w.message) for w in caught if w.category is ef.EightfoldWarning]


@pytest.mark.parametrize(
    ("state", "what"),
    [(0 * X, "one value only"), (X[[0] * 20], "the same values in every sample")],
)
def test_a_state_that_never_varied_is_named(state, what):
    body = "a = Mul(x, state) b = Add(a, x) y = MatMul(b, w)"
    (message,) = said(", float[N, 16] state", body, {"x": X, "state": state})
    assert "input 'state' never varied" in message and what in message and "Recorder" in message


@pytest.mark.parametrize(
    ("declared", "body", "value"),
    [
        ("float[N, 16] c", "a = Add(x, c) y = MatMul(a, w)", X[::-1]),
        ("float[N, 16] c", "a = MatMul(x, w) y = Max(a, c)", 0 * X),
        ("float[N, 16] c", "a = Mul(x, c) y = MatMul(a, w)", 0 * X + 1),
        ("float[N, 16] c", "a = Add(x, c) p = Softmax(a) y = MatMul(p, w)", 0 * X),
        ("int64[N, 16] c", "f = Cast<to = 1>(c) a = Add(x, f) y = MatMul(a, w)", 0 * X),
        ("float[3] c", "s = ReduceSum(c) a = Mul(x, s) y = MatMul(a, w)", np.ones(3)),
        ("float c", "a = Add(x, c) y = MatMul(a, w)", 0),
    ],
    ids=["varied", "sets no range", "mask", "additive mask", "type ids", "scales", "scalar"],
)
def test_healthy_inputs_draw_no_warning(declared, body, value):
    assert said(f", {declared}", body, {"x": X, "c": value}) == []


def test_a_single_sample_is_named_only_if_it_sets_ranges():
    (message,) = said("", "y = MatMul(x, w)", X[:1])
    assert "a single sample of 'x'" in message
    assert said("", "y = MatMul(x, w)", X[:1], activation=None) == []


@pytest.mark.parametrize("share", [1, 0.5])
def test_uint8_pixels_for_a_float_input_are_named(share):
    (message,) = said("", "y = MatMul(x, w)", PIXELS, calibration_share=share)
    assert "input 'x' was given uint8" in message


@pytest.mark.parametrize(
    ("first", "data"),
    [
        ("Div(x, full)", PIXELS),
        ("Mul(inverse, x)", PIXELS),
        ("Sub(x, mean)", PIXELS),
        ("Identity(x)", PIXELS % 2),
        ("Identity(x)", PIXELS.astype("f")),
    ],
)
def test_pixels_that_are_meant_draw_no_warning(first, data):
    assert said("", f"a = {first} y = MatMul(a, w)", data) == []
