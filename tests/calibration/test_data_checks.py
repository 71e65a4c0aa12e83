"""Data that will give wrong ranges draws a warning by name, and healthy data draws none."""

import warnings

import numpy as np
import pytest

import eightfold as ef
from tests.support import model_from, normal, run, sqnr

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


CELL = model_from(
    """cell (float[N, 16] x, float[N, 16] state) => (float[N, 16] y) {
        seen = MatMul(x, w)  kept = MatMul(state, u)  both = Add(seen, kept)  y = MatMul(both, v)
    }""",
    w=(16, 16),
    u=(16, 16),
    v=(16, 16),
)


@pytest.mark.filterwarnings("ignore:The input 'state' never varied")
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt", "litert"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_state_of_zeros_gives_a_file_that_is_right_on_real_states(target, is_saved):
    data, real = {"x": X, "state": 0 * X}, {"x": X, "state": 3 * X[::-1]}
    given = {"statistics": ef.collect_statistics(CELL, data)} if is_saved else {"data": data}
    result = ef.quantize(CELL, **given, target=target)
    assert sqnr(run(CELL, real), result.predict(real)[0]) > 30


@pytest.mark.filterwarnings("ignore:The input 'state' never varied")
@pytest.mark.parametrize("settings", [{"target": "litert-micro"}, {"integer_io": True}])
def test_a_state_of_zeros_is_refused_where_nothing_can_be_float(settings):
    with pytest.raises(ef.DataError, match="one value only for 'state'.*Recorder"):
        ef.quantize(CELL, {"x": X, "state": 0 * X}, config=ef.QuantConfig(**settings))
