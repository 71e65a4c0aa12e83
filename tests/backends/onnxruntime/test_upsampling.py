"""Transposed convolutions as integer products, and Resize as copies."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.quanters import Auto, Dynamic
from tests.support import float_kernels, kernels, model_from, normal, run, sqnr

SETTINGS = {
    "1-D, twice the stride": ((16,), "strides = [8], pads = [4, 4]"),
    "1-D, three times": ((6,), "strides = [2], pads = [1, 3], output_padding = [1]"),
    "1-D, no padding": ((4,), "strides = [2]"),
    "2-D, the stride": ((2, 2), "strides = [2, 2]"),
    "2-D, twice the stride": ((4, 4), "strides = [2, 2], pads = [1, 1, 1, 1]"),
    "2-D, unlike sides": ((3, 4), "strides = [1, 2], pads = [1, 0, 0, 2]"),
}
PLACES = {
    "alone": "y = ConvTranspose<{}>(x, w, b)",
    "without a bias": "y = ConvTranspose<{}>(x, w)",
    "between layers": "a = Conv(x, w0) up = ConvTranspose<{}>(a, w, b) y = Conv(up, w1)",
    "before a Relu": "a = Conv(x, w0) up = ConvTranspose<{}>(a, w, b) r = Relu(up) y = Conv(r, w1)",
    "twice": "up = ConvTranspose<{0}>(x, w2) y = ConvTranspose<{0}>(up, w, b)",
}


def network(setting, place, inputs=6):
    taps, attributes = SETTINGS[setting]
    sizes, ones = ", ".join(["H", "W"][: len(taps)]), (1,) * len(taps)
    text = f"net (float[N, {inputs}, {sizes}] x) => (y) {{ {PLACES[place].format(attributes)} }}"
    weights = {"w0": (inputs, inputs, *ones), "w1": (4, 8, *ones), "w2": (inputs, inputs, *taps)}
    uneven = normal(inputs, 8, *taps) * np.linspace(0.1, 1, 8, dtype="f").reshape(8, *ones)
    model = model_from(text, w=uneven, b=normal(8), **weights)
    return onnx.shape_inference.infer_shapes(model), normal(8, inputs, *(9, 7)[: len(taps)])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_transposed_convolution_runs_as_an_integer_product(setting, place):
    model, x = network(setting, place)
    result = ef.quantize(model, x)
    onnx.checker.check_model(result.model, full_check=True)
    found = kernels(result)
    assert found["QGemm"] >= 1 and not [x for x in result.check.warnings if "in float" in x]
    if place != "twice":  # The first of those two is too narrow at some settings.
        assert float_kernels(result) == 0 and found["QuantizeLinear"] == 1
    other = x[:3, :, :5]
    assert sqnr(run(model, other), run(result, other)) > 28


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": Dynamic()},
        {"activation": Auto(bits=7)},
        {"weight": Auto(per_channel=False)},
        {"integer_io": True},
        {"effort": "high"},
        {"target": "onnxruntime-avx2"},
    ],
    ids=str,
)
def test_other_settings_keep_the_product(settings):
    model, x = network("2-D, twice the stride", "between layers")
    result = ef.quantize(model, x, config=ef.QuantConfig(**settings))
    assert float_kernels(result) == 0
    assert result.check.sqnr > 24


@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ((3, 3), "strides = [2, 2]"),
        ((4, 4), "strides = [2, 2], dilations = [2, 2]"),
        ((1, 1), "group = 1"),
    ],
)
def test_a_kernel_that_would_gain_nothing_stays_float(taps, attributes):
    text = f"net (float[N, 6, 5, 5] x) => (y) {{ y = ConvTranspose<{attributes}>(x, w) }}"
    model = onnx.shape_inference.infer_shapes(model_from(text, w=(6, 8, *taps)))
    result = ef.quantize(model, normal(4, 6, 5, 5))
    assert kernels(result)["ConvTranspose"] == 1 and result.check.sqnr > 35


def test_the_debugger_pairs_the_product_with_its_weights():
    model, x = network("2-D, twice the stride", "before a Relu")
    findings = ef.QuantizationDebugger(model, x).ranking()
    findings = [finding for finding in findings if finding.cause != "none"]
    assert {finding.name for finding in findings} == {"a", "up", "y"}
    assert all(25 < finding.sqnr < 60 for finding in findings)


@pytest.mark.parametrize(
    ("attributes", "scales", "is_copied"),
    [
        ('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', (2, 3), True),
        ('mode = "nearest"', (2, 2), True),
        ('nearest_mode = "round_prefer_ceil"', (3, 4), True),
        ('nearest_mode = "floor"', (2, 2), False),
        ('mode = "nearest"', (1.5, 2), False),
    ],
)
def test_resize_by_whole_factors_copies_pixels(attributes, scales, is_copied):
    text = f"""net (float[N, 8, H, W] x) => (float[N, 8, I, J] y) {{
        a = Conv(x, w) up = Resize<{attributes}>(a, , scales) y = Conv(up, w) }}"""
    model, x = (
        model_from(text, w=(8, 8, 1, 1), scales=np.float32([1, 1, *scales])),
        normal(8, 8, 6, 5),
    )
    result = ef.quantize(model, x)
    found = kernels(result)
    assert found["Resize"] == (not is_copied) and found["DequantizeLinear"] == 1
    assert sqnr(run(model, x), run(result, x)) > 30
