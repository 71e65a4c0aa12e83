"""Weights that a graph computes, and those of a layer with no integer kernel, become integers."""

import pytest

import eightfold as ef
from tests.support import model_from, normal

X = normal(16, 32, 6, 6)


def test_a_standardized_kernel_is_folded_at_any_size():
    model = model_from(
        """g (float[N, 32, 6, 6] x) => (float[N, 32, 4, 4] y) {
            mean = ReduceMean<axes = [1, 2, 3]>(w)  centred = Sub(w, mean)
            magnitudes = Abs(centred)  largest = ReduceMax<axes = [1, 2, 3]>(magnitudes)
            kernel = Div(centred, largest)  y = Conv(x, kernel) }""",
        w=normal(32, 32, 3, 3) + 1,
    )
    report = ef.quantize(model, X).verify(X)
    assert report.integer_kernels == 1 and report.size_ratio < 0.4 and report.sqnr > 30


@pytest.mark.parametrize("activation", [ef.AUTO, ef.quanters.Dynamic(), None])
def test_a_deformable_convolution_stores_integers_and_counts_as_float(activation):
    model = model_from(
        """g (float[N, 32, 6, 6] x) => (float[N, 64, 6, 6] y) {
            offsets = Conv<pads = [1, 1, 1, 1]>(x, w1)
            [deformable] y = DeformConv<pads = [1, 1, 1, 1], kernel_shape = [3, 3]>(x, w2, offsets)
        }""",
        opset=19,
        w1=normal(18, 32, 3, 3, scale=0.02),
        w2=normal(64, 32, 3, 3),
    )
    report = ef.quantize(model, X, config=ef.QuantConfig(activation=activation)).verify(X)
    assert report.size_ratio < 0.35 and report.sqnr > 25
    assert "stored as codes" in report.float_layers["deformable"]
    assert report.integer_kernels + report.float_kernels == 2
