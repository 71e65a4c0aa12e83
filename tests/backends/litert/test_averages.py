"""An average for a microcontroller rounds once, on its result's grid, however it is spelled."""

from importlib.util import find_spec

import numpy as np
import pytest

import eightfold as ef
from tests.support import model_from, normal, run, sqnr
from tests.support.litert import operators

SEEN, UNSEEN = np.split(normal(128, 8, 10, 10), 2)

WHOLE_IMAGE = [
    "p = GlobalAveragePool(r)",
    "p = AveragePool<kernel_shape = [8, 8]>(r)",
    'p = AveragePool<kernel_shape = [10, 10], strides = [10, 10], auto_pad = "SAME_UPPER">(r)',
    "p = AveragePool<kernel_shape = [9, 9], strides = [9, 9], ceil_mode = 1>(r)",
    "u = Reshape(r, rows) p = AveragePool<kernel_shape = [64]>(u)",
    "u = ReduceMean<axes = [2]>(r) p = ReduceMean<axes = [3]>(u)",
    "u = ReduceMean<axes = [-1], keepdims = 0>(r) p = ReduceMean<axes = [-1], keepdims = 0>(u)",
]
# The settings of each pooling, and how many positions its result has.
WINDOWS = {
    "kernel_shape = [4, 4], strides = [4, 4]": 4,
    "kernel_shape = [7, 7], strides = [7, 7]": 1,
    "kernel_shape = [8, 1]": 8,
    "kernel_shape = [10, 10], pads = [1, 1, 1, 1], count_include_pad = 1": 1,
    'kernel_shape = [4, 4], strides = [4, 4], auto_pad = "SAME_UPPER"': 4,
    'kernel_shape = [5, 7], strides = [4, 4], auto_pad = "SAME_UPPER"': 4,
    "kernel_shape = [5, 5], strides = [4, 4], pads = [1, 1, 1, 1]": 4,
}


def sparse(pooling, positions=1):
    """Few values pass the Relu, so their average is far smaller than the largest of them."""
    return model_from(
        f"""g (float[N, 8, 10, 10] x) => (float[N, 10] y) {{
            c = Conv(x, k, bias) r = Relu(c) {pooling} f = Flatten(p) y = Gemm(f, w)
        }}""",
        k=normal(32, 8, 3, 3, seed=3, scale=0.2),
        bias=np.full(32, -3, "f"),
        w=(32 * positions, 10),
        rows=np.array([-1, 32, 64]),
    )


def quantized(model, target="litert-micro"):
    """The result, and its SQNR on samples that did not calibrate it."""
    result = ef.quantize(model, SEEN, config=ef.QuantConfig(target=target, repair=False))
    return result, sqnr(run(model, UNSEEN), result.predict(UNSEEN)[0])


@pytest.mark.parametrize("pooling", WHOLE_IMAGE)
def test_an_average_of_the_whole_image_is_one_mean(pooling):
    result, found = quantized(sparse(pooling))
    counts = operators(result)
    assert counts["MEAN"] == 1 and not {"AVERAGE_POOL_2D", "QUANTIZE"} & counts.keys()
    # LiteRT's own MEAN, which stands in without tflite-micro, is 1.5 dB less exact.
    assert found > (31 if find_spec("tflite_micro") else 29.5)


@pytest.mark.parametrize(("settings", "positions"), WINDOWS.items())
def test_other_windows_are_about_as_exact_as_for_litert(settings, positions):
    model = sparse(f"p = AveragePool<{settings}>(r)", positions)
    result, found = quantized(model)
    assert found > quantized(model, "litert")[1] - 2
    assert not {"AVERAGE_POOL_2D", "QUANTIZE"} & operators(result).keys()
    assert not result.artifact.violations()


def test_a_mean_may_be_hundreds_of_times_smaller_than_its_input():
    model = model_from(
        """g (float[N, 2, 32, 32] x) => (float[N, 4] y) {
            p = AveragePool<kernel_shape = [32, 32]>(x) f = Flatten(p) y = Gemm(f, w)
        }""",
        w=(2, 4),
    )
    x = np.zeros((32, 2, 32, 32), "f")
    x[:, :, 5, 7] = np.random.default_rng(0).uniform(size=(32, 2))
    assert sqnr(run(model, x), ef.quantize(model, x, target="litert-micro").predict(x)[0]) > 35
