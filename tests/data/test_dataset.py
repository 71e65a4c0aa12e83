"""How samples are made to fit a model's inputs, and what is said when they cannot be."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st

import eightfold as ef
from eightfold import quanters
from eightfold.data import Dataset, InputSpec
from tests.support import Graph, float_kernels, model_from, normal, residual_network, run, sqnr


def spec(*shape, name="x", dtype="f"):
    return InputSpec(name, np.dtype(dtype), shape)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("d", "f"), ("i", "l"), ("l", "i"), ("B", "f"), ("f", "e"), ("f", "l"), ("l", "?")],
)
def test_types_are_converted_when_nothing_is_lost(given, wanted):
    (batch,) = Dataset(np.eye(3, dtype=given), [spec(None, 3, dtype=wanted)])
    np.testing.assert_array_equal(batch.feeds["x"], np.eye(3, dtype=wanted), strict=True)


def test_bfloat16_and_text_survive_the_spool():
    item = {"x": np.ones((1, 2), ml_dtypes.bfloat16), "words": np.array(["é".encode()], object)}
    (batch,) = Dataset(iter([item]), [spec(None, 2), spec(None, name="words", dtype=object)])
    assert (batch.feeds["x"].tolist(), batch.feeds["words"].tolist()) == ([[1, 1]], ["é"])


@pytest.mark.parametrize(
    ("value", "wanted", "message"),
    [
        (0.5, "l", "Sample 5, input 'x' holds a value that int64 cannot hold"),
        (1 << 40, "i", "Sample 5, input 'x' holds a value that int32 cannot hold"),
        (np.nan, "f", "Sample 5, input 'x' holds NaN or infinity"),
        (-np.inf, "f", "Sample 5, input 'x' holds NaN or infinity"),
        (1e300, "f", "Sample 5, input 'x' holds NaN or infinity"),
        ("text", "f", "Sample 4, input 'x': the model takes float32 numbers"),
        (1j, "f", "Sample 4, input 'x': the model takes float32 numbers"),
    ],
)
def test_a_bad_value_in_the_third_batch_is_placed(value, wanted, message):
    batches = [np.ones((2, 1)), np.ones((2, 1)), np.array([[1], [value]])]
    with pytest.raises(ef.EightfoldError, match=message):
        list(Dataset(batches, [spec(None, 1, dtype=wanted)]))


def test_a_nan_that_the_model_makes_names_the_batch_and_the_tensor():
    model = model_from(
        "m (float[N, 8] x) => (float[N, 4] y) { root = Sqrt(x)  y = MatMul(root, w) }", w=(8, 4)
    )
    with pytest.raises(ef.EightfoldError, match=r"Batch 2 \(from sample 6\).*'root'"):
        ef.quantize(model, [np.full((3, 8), value) for value in (1, 2, -1)])


@pytest.mark.parametrize(
    ("wanted", "given", "hint"),
    [
        ((None, 3, 8, 8), (5, 8, 8, 3), "looks like NHWC data for an NCHW model"),
        ((1, 3, None, None), (8, 9, 3), "looks like NHWC data for an NCHW model"),
        ((None, 8, 8, 3), (5, 3, 8, 8), "looks like NCHW data for an NHWC model"),
        ((None, 8, 8, 1), (5, 8, 8), "lack a channel axis"),
        ((None, 3, 8, 8), (5, 3, 9, 9), r"\(\?, 3, 8, 8\), but the batch has \(5, 3, 9, 9\)"),
    ],
)
def test_a_wrong_shape_gets_a_hint(wanted, given, hint):
    with pytest.raises(ef.EightfoldError, match=f"Sample 0, input 'x'.*{hint}"):
        list(Dataset(np.zeros(given), [spec(*wanted)]))


def test_one_sample_may_lack_its_batch_axis():
    x = normal(3, 16, 16)
    assert (
        ef.quantize(residual_network(), x).model == ef.quantize(residual_network(), x[None]).model
    )


@given(st.lists(st.integers(0, 7), min_size=1).filter(any), st.integers(1, 5))
def test_a_fixed_batch_size_keeps_every_sample_in_order_with_its_label(sizes, fixed):
    numbers = np.arange(sum(sizes))
    pairs = [(part[:, None], part) for part in np.split(numbers, np.cumsum(sizes)[:-1])]
    batches = list(Dataset(pairs, [spec(fixed, 1)]))
    assert {batch.feeds["x"].shape for batch in batches} == {(fixed, 1)}
    assert np.concatenate([b.feeds["x"][: b.size, 0] for b in batches]).tolist() == [*numbers]
    assert np.concatenate([batch.labels for batch in batches]).tolist() == [*numbers]


@pytest.mark.parametrize("size", [1, 4])
def test_a_model_with_a_fixed_batch_size_is_calibrated_verified_and_run(size):
    text = f"m (float[{size}, 8] x) => (float[{size}, 4] y) {{ y = MatMul(x, w) }}"
    model, x = model_from(text, w=(8, 4)), normal(10, 8)
    x[-1, 0] = 7
    result, expected = ef.quantize(model, x, effort="fast"), x @ Graph(model).constants["w"]
    assert Graph(result).scale("y") == pytest.approx(np.ptp(x) / 255)
    verification = result.verify((x, expected.argmax(axis=1)))
    assert (verification.samples, verification.float_accuracy) == (10, 1)
    assert sqnr(expected, result.predict(x)[0]) > 30


def test_inputs_of_a_fixed_and_a_free_batch_size_are_cut_together():
    batches = Dataset({"x": normal(3, 2), "b": normal(3, 2)}, [spec(1, 2), spec(None, 2, name="b")])
    assert [(len(b.feeds["x"]), len(b.feeds["b"])) for b in batches] == [(1, 1)] * 3


def test_an_input_without_the_batch_axis_passes_as_it_is():
    inputs = [spec(None, 8), spec(2, None, 4, name="state")]
    (batch,) = Dataset([{"x": normal(5, 8), "state": normal(2, 5, 4)}], inputs)
    assert (batch.size, batch.feeds["state"].shape) == (5, (2, 5, 4))
    with pytest.raises(ef.EightfoldError, match=r"Sample 0, input 'state'.*\(3, 5, 4\)"):
        list(Dataset([{"x": normal(5, 8), "state": normal(3, 5, 4)}], inputs))


@pytest.mark.parametrize(("gain", "expected"), [(2, [2]), (np.arange(3), [0, 1, 2])])
def test_a_scalar_input_is_given_once_or_for_each_sample(gain, expected):
    batches = list(Dataset({"x": normal(3, 8), "gain": gain}, [spec(None, 8), spec(name="gain")]))
    assert [batch.feeds["gain"] for batch in batches] == expected
    assert sum(batch.size for batch in batches) == 3


@pytest.mark.parametrize("batch_size", ["N", 2])
def test_lengths_may_differ_between_batches_and_stay_free_in_the_file(batch_size):
    text = (
        f"m (float[{batch_size}, T, 8] x) => (float[{batch_size}, T, 4] y) {{ y = MatMul(x, w) }}"
    )
    model, x = model_from(text, w=(8, 4)), normal(2, 11, 8, scale=0.7)
    batches = (normal(3, length, 8) for length in (5, 7))
    result = ef.quantize(model, batches, config=ef.QuantConfig(quanters.Percentile()))
    assert float_kernels(result) == 0
    assert sqnr(run(model, x), run(result, x)) > 25
