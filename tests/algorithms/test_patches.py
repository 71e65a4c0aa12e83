import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold import quanters
from tests.support import Graph, kernels, model_from, normal, run, sqnr
from tests.support.replay import replayed

WIDE = np.where(np.arange(32) == 3, 200, 1).astype(np.float32)


def embedding(size="16, 16", attributes="strides = [4, 4]", inputs="x, w, b"):
    """One channel of the patches is so wide that rounding them would wipe out the others."""
    return model_from(
        f"""f (float[N, 3, {size}] x) => (float[N, P, Q, 8] y) {{
            patch = Conv<{attributes}>({inputs})
            tokens = Transpose<perm = [0, 2, 3, 1]>(patch)
            even = Div(tokens, wide)
            norm = LayerNormalization(even, gamma)
            y = MatMul(norm, v)
        }}""",
        w=normal(32, 3, 4, 4) * WIDE[:, None, None, None],
        b=normal(32, seed=1),
        wide=WIDE,
        gamma=np.ones(32, np.float32),
        v=(32, 8),
    )


@pytest.mark.parametrize("effort", ["default", "high"])
@pytest.mark.parametrize(
    ("size", "shape", "inputs"),
    [("16, 16", (16, 16), "x, w, b"), ("18, 13", (18, 13), "x, w"), ("H, W", (21, 15), "x, w, b")],
)
def test_patches_enter_the_residual_stream_unrounded(size, shape, inputs, effort):
    model, images = embedding(size, inputs=inputs), normal(32, 3, *shape)
    result, expected = ef.quantize(model, images, effort=effort), run(model, images)
    onnx.checker.check_model(result.model, full_check=True)
    assert sqnr(expected, run(ef.quantize(model, images, effort="fast"), images)) < 10
    assert sqnr(expected, run(result, images)) > 32
    assert kernels(result)["MatMulIntegerToFloat"] == 2
    assert sqnr(expected, run(replayed(model, result), images)) > 100


def test_the_debugger_and_the_stored_plan_know_the_layer_by_its_name(tmp_path):
    model, images = embedding("H, W"), normal(8, 3, 17, 16)
    ef.quantize(model, images).save(tmp_path / "int8.onnx")
    debugger = ef.QuantizationDebugger(model, images, quantized_model=tmp_path / "int8.onnx")
    assert {finding.name for finding in debugger.ranking()} == {"patch", "y"}
    assert debugger.layer_statistics["patch"]["weight_sqnr"] > 35
    assert debugger.verdict().healthy
    assert not debugger.verdict().notes


@pytest.mark.parametrize(
    "attributes",
    [
        "strides = [2, 2]",
        "strides = [4, 4], pads = [1, 1, 1, 1]",
        "strides = [4, 4], dilations = [2, 2]",
        'strides = [4, 4], auto_pad = "SAME_UPPER"',
    ],
)
def test_other_windows_stay_convolutions(attributes):
    config = ef.QuantConfig(repair=False)
    result = ef.quantize(embedding("H, W", attributes), normal(4, 3, 18, 18), config=config)
    assert kernels(result)["QLinearConv"] == 1


def test_a_range_that_the_user_chose_stays():
    config = ef.QuantConfig(quanters.MinMax())
    result = ef.quantize(embedding(), normal(4, 3, 16, 16), config=config)
    assert Graph(result).is_quantized("tokens")
