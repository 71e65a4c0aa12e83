"""The rule checks, on our own files and on files written by hand."""

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.backends import BACKENDS
from tests.placement import networks
from tests.placement.networks import X, network

ROUNDED = """q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
    w = DequantizeLinear<axis = {axis}>(codes, scales)"""


def broken(model, target):
    return " | ".join(BACKENDS[target].read(ir.from_proto(model)).violations())


def written(body="y = Conv(d, w)", axis=0, opset=17, **constants):
    defaults = {
        "s": np.float32(0.1),
        "z": np.int8(0),
        "codes": np.full((8, 8, 1, 1), 127, np.int8),
        "scales": np.full(8, 0.1, np.float32),
    }
    return network(f"{ROUNDED.format(axis=axis)} {body}", opset=opset, **defaults | constants)


@pytest.mark.parametrize("target", BACKENDS)
@pytest.mark.parametrize("make", networks.ALL)
def test_our_files_obey_their_target(make, target):
    assert not broken(ef.quantize(make(), X[:4], target=target, effort="fast").model, target)


def test_a_file_for_one_target_breaks_the_rules_of_another():
    model = network("a = Conv(x, w0, b) r = Relu(a) y = Conv(r, w1)", b=(8,))
    found = broken(ef.quantize(model, X).model, "tensorrt")
    for rule in ("Zero points must be 0", "Activations cannot be uint8", "Biases cannot be int32"):
        assert rule in found
    found = broken(ef.quantize(model, X, target="tensorrt").model, "onnxruntime")
    assert "A Conv runs in float" in found and found.endswith("'a', 'y'")
    assert "within ±64" in broken(ef.quantize(model, X).model, "onnxruntime-avx2")


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        (written(), ""),
        (written(z=np.int8(3)), "Zero points must be 0: 'q', 'd'"),
        (written(s=np.float32(0)), "Scales must be positive and finite: 'q', 'd'"),
        (
            written(s=np.ones(8, "f"), z=np.zeros(8, "b")),
            "Activations must have one scale: 'q', 'd'",
        ),
        (written(axis=1), "Weight scales must lie along the output channels: 'y'"),
        (
            written("y = ConvTranspose(d, w)"),
            "Weight scales must lie along the output channels: 'y'",
        ),
        (written("y = ConvTranspose(d, w)", axis=1), ""),
        (
            written("y = ConvTranspose<group = 2>(d, w)", axis=1),
            "A grouped ConvTranspose must stay float: 'y'",
        ),
        (written(codes=np.ones((8, 8, 1, 1), "B")), "Weights cannot be uint8: 'w'"),
        (written("y = ConvInteger(q, codes)"), "ConvInteger is not accepted: 'y'"),
        (written("y = QuantizeLinear(d, s)"), "Activations cannot be uint8: 'y'"),
        (
            written("k = Constant<value = int8 {1}>() y = DequantizeLinear(q, s, k)"),
            "Zero points must be 0: 'y'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_of_tensorrts_rules(model, rule):
    assert broken(model, "tensorrt") == rule


@pytest.mark.parametrize(("peak", "is_safe"), [(64, True), (65, False), (-128, False)])
def test_the_width_of_weights_is_checked_however_they_are_stored(peak, is_safe):
    stored = written("y = ConvInteger(q, codes)", codes=np.full((8, 8, 1, 1), peak, np.int8))
    body = "k = QuantizeLinear(w0, s, z) r = DequantizeLinear(k, s, z) y = Conv(x, r)"
    floats = written(body, w0=np.full((8, 8, 1, 1), peak * 0.1, np.float32))
    assert [not broken(model, "onnxruntime-avx2") for model in (stored, floats)] == [is_safe] * 2


def test_depthwise_weights_may_use_all_8_bits():
    model = written("y = Conv<group = 8>(x, w)", codes=np.full((8, 1, 3, 3), 127, np.int8))
    assert not broken(model, "onnxruntime-avx2")
