import numpy as np
import pytest

import eightfold as ef
from eightfold.algorithms.bias_correction import mean_output
from eightfold.algorithms.gptq import Covariance
from eightfold.frontends import open_float
from eightfold.graph.weights import Weights
from tests.support import Graph, model_from, normal, run

CONVOLUTIONS = [
    ((4, 6, 3, 2), "pads = [1, 0, 2, 1], strides = [2, 1]"),
    ((4, 3, 3, 3), 'group = 2, auto_pad = "SAME_LOWER", strides = [2, 2]'),
    ((12, 1, 3), "group = 6, dilations = [2]"),
]


def convolution(shape, attributes):
    model = model_from(f"f (float[] x) => (float[] y) {{ y = Conv<{attributes}>(x, w) }}", w=shape)
    images = normal(5, 6, *[8] * (len(shape) - 2)) + 2
    outputs = np.moveaxis(run(model, images), 1, 0).reshape(shape[0], -1)
    return model, Weights.of(open_float(model).graph[0]), images, outputs


@pytest.mark.parametrize(("shape", "attributes"), CONVOLUTIONS)
def test_moments_predict_the_mean_of_each_output(shape, attributes):
    model, weights, images, outputs = convolution(shape, attributes)
    moments = ef.collect_statistics(model, [images[:2], images[2:]]).moments["y"]
    predicted = mean_output(weights, weights.rows(), moments)
    np.testing.assert_allclose(predicted, outputs.mean(axis=1), atol=1e-4)
    channels = np.moveaxis(images, 1, 0).reshape(6, -1)
    np.testing.assert_array_equal(moments.highs[0], channels.max(axis=1))
    np.testing.assert_allclose(moments.squares / moments.count, (channels**2).mean(axis=1), 1e-5)


@pytest.mark.parametrize(("shape", "attributes"), CONVOLUTIONS)
def test_covariance_predicts_the_variance_and_power_of_each_output(shape, attributes):
    _, weights, images, outputs = convolution(shape, attributes)
    covariance = Covariance(weights)
    covariance.add(weights, images)
    rows = weights.rows().reshape(weights.groups, -1, weights.rows().shape[1])
    for centred, expected in ((True, outputs.var(axis=1)), (False, (outputs**2).mean(axis=1))):
        predicted = np.einsum("goi,gij,goj->go", rows, covariance.matrix(centred), rows)
        np.testing.assert_allclose(predicted.ravel(), expected, 1e-3)


def test_padding_is_kept_out_of_the_ranges_at_any_length():
    model = model_from(
        """f (float[N, T, 8] x, int64[N, T] attention_mask) => (float[N, T, 8] y, int64[N, T] m) {
            y = MatMul(x, w)
            m = Neg(attention_mask)
        }""",
        w=(8, 8),
    )
    batches = []
    for length in (5, 7):
        mask = np.ones((4, length), np.int64)
        mask[1:, 3:] = 0
        x = np.where(mask[..., None], normal(4, length, 8).clip(-1, 1), 500).astype(np.float32)
        batches.append({"x": x, "attention_mask": mask})
    assert Graph(ef.quantize(model, batches, effort="fast")).scale("y") == pytest.approx(2 / 255)


def test_a_batch_that_overflows_is_named_with_its_first_bad_tensor():
    model = model_from(
        "f (float[N, 4] x) => (float[N, 4] y) { e = Exp(x) y = MatMul(e, w) }", w=(4, 4)
    )
    with pytest.raises(ef.EightfoldError, match=r"Batch 2 .*'e'"):
        ef.quantize(model, [normal(2, 4), normal(2, 4), normal(2, 4) + 1000])
