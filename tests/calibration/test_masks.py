"""Padding stays out of the statistics, whichever way a mask marks it. Tokens never do."""

import numpy as np
import pytest

import eightfold as ef
from tests.calibration.networks import CONSTANTS, REAL, attention, tokens
from tests.support import model_from, normal, run, sqnr


def highs(model, data, *names):
    statistics = ef.collect_statistics(model, data)
    return [statistics[name].high for name in names]


ROW = "r = Unsqueeze(m, middle)"
MASKS = {
    "true at tokens": ("bool[N, T] m", f"{ROW} masked = Where(r, s, low)", REAL),
    "true at padding": ("bool[N, T] m", f"{ROW} masked = Where(r, low, s)", ~REAL),
    "negated": ("bool[N, T] m", f"{ROW} n = Not(r) masked = Where(n, s, low)", ~REAL),
    "as BERT has it": (
        "int64[N, T] m",
        f"{ROW} f = Cast<to = 1>(r) n = Sub(one, f) b = Mul(n, low) masked = Add(s, b)",
        REAL * 1,
    ),
    "compared": ("float[N, T] m", f"{ROW} n = Equal(r, zero) masked = Where(n, low, s)", REAL * 1),
    "against its name": (
        "bool[N, T] attention_mask",
        "r = Unsqueeze(attention_mask, middle) masked = Where(r, low, s)",
        ~REAL,
    ),
    "large negatives": (
        "float[N, T] m",
        f"{ROW} masked = Add(s, r)",
        np.where(REAL, 0, -1e9).astype("f"),
    ),
    "minus infinity, and causal": (
        "float[N, T, T] m",
        "masked = Add(s, m)",
        np.where(REAL[:, None] & np.tri(6, dtype=bool), 0, -np.inf),
    ),
}


@pytest.mark.parametrize("kind", MASKS)
def test_the_graph_shows_a_masks_sense(kind):
    mask, masking, values = MASKS[kind]
    data = {"x": tokens(REAL), mask.split()[-1]: values}
    assert highs(attention(mask, masking), data, "x") == [1]


def assert_only_tokens_count(model, data):
    result = ef.quantize(model, data)
    expected, actual = run(model, data)[REAL], run(result, data)[REAL]
    report = result.verify(data)
    assert report.sqnr == pytest.approx(sqnr(expected, actual), abs=0.01)
    assert report.top1_agreement == np.mean(expected.argmax(-1) == actual.argmax(-1))
    debugger = ef.QuantizationDebugger(model, data, quantized_model=result)
    debugger.run()
    assert debugger.model_statistics["sqnr"] == pytest.approx(report.sqnr, abs=0.01)
    with_padding = sqnr(run(model, data), run(result, data))
    assert ef.tune(model, data, min_sqnr=-99).sqnr > 18 > 12 > with_padding


@pytest.mark.parametrize("kind", ["true at tokens", "against its name", "large negatives"])
def test_no_figure_counts_padding(kind):
    mask, masking, values = MASKS[kind]
    model = attention(mask, masking, "mixed = MatMul(p, v)  y = Add(mixed, v)")
    assert_only_tokens_count(model, {"x": tokens(REAL), mask.split()[-1]: values})


@pytest.mark.parametrize(
    ("name", "body", "high"),
    [
        ("padding_mask", "c = Unsqueeze(padding_mask, last) y = Mul(v, c)", 1),
        ("gate", "c = Unsqueeze(gate, last) y = Mul(v, c)", 50),
        ("padding_mask", "c = Unsqueeze(padding_mask, last) y = Add(v, c)", 50),
        (
            "mask",
            "c = Unsqueeze(mask, last) d = Sub(one, c) a = Mul(v, c) b = Mul(x, d) y = Add(a, b)",
            50,
        ),
    ],
)
def test_without_a_softmax_neither_a_name_nor_a_product_is_enough_alone(name, body, high):
    model = model_from(
        f"m (float[N, T, 8] x, float[N, T] {name}) => (float[N, T, 8] y) "
        f"{{ v = MatMul(x, w) {body} }}",
        **CONSTANTS,
    )
    assert highs(model, {"x": tokens(REAL), name: REAL}, "x") == [high]


def test_a_mask_that_also_spans_a_cache_applies_by_its_end():
    model = model_from(
        """m (float[N, T, 8] x, float[N, P, 8] past, bool[N, S] m) => (float[N, T, 8] y) {
            new = MatMul(x, w)  v = Concat<axis = 1>(past, new)
            k = Transpose<perm = [0, 2, 1]>(v)  s = MatMul(x, k)
            r = Unsqueeze(m, middle)  masked = Where(r, s, low)
            p = Softmax(masked)  mixed = MatMul(p, v)  y = Add(mixed, new)
        }""",
        **CONSTANTS,
    )
    past = np.zeros((4, 6, 8), "f")
    past[1, 5] = 7  # Where the mask's end marks padding, which says nothing of the cache.
    data = {"x": tokens(REAL), "past": past, "m": np.hstack([np.ones_like(REAL), REAL])}
    assert highs(model, data, "x", "past") == [1, 7]
    assert_only_tokens_count(model, data)


@pytest.mark.parametrize("has_own_mask", [True, False])
def test_an_encoder_and_a_decoder_of_one_length_each_keep_to_their_own_mask(has_own_mask):
    own = "Where(dr, ds, low)" if has_own_mask else "Identity(ds)"
    model = model_from(
        f"""m (float[N, S, 8] x, bool[N, S] m, float[N, T, 8] d, bool[N, T] dm)
        => (float[N, T, 8] y) {{
            dk = Transpose<perm = [0, 2, 1]>(d)  ds = MatMul(d, dk)  dr = Unsqueeze(dm, middle)
            own = {own}  dp = Softmax(own)  q = MatMul(dp, d)
            k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  r = Unsqueeze(m, middle)
            cross = Where(r, s, low)  p = Softmax(cross)  c = MatMul(p, x)  y = Add(d, c)
        }}""",
        **CONSTANTS,
    )
    decoded = REAL[::-1] if has_own_mask else np.ones_like(REAL)
    d = tokens(decoded, seed=1)
    d[1, 2] = 9  # A token of the decoder, where the encoder has padding.
    data = {"x": tokens(REAL), "m": REAL, "d": d, "dm": decoded}
    x, d, y = highs(model, data, "x", "d", "y")
    assert (x, d) == (1, 9) and y == pytest.approx(run(model, data)[decoded].max())


def test_tokens_are_found_in_time_major_and_in_flattened_tensors():
    mask, masking, values = MASKS["true at padding"]
    data = {"x": tokens(REAL), "m": values}
    for node in ("Transpose<perm = [1, 0, 2]>(x)", "Flatten<axis = 2>(x)"):
        model = attention(mask, f"{masking} other = {node}")
        model.graph.output.add(name="other").type.tensor_type.elem_type = 1
        assert highs(model, data, "other") == [1]


def test_minus_infinity_is_data_only_for_a_mask():
    model = attention("float[N, 1, T] m", "masked = Add(s, m)")
    data = {"x": normal(4, 6, 8, scale=0.5), "m": np.where(REAL, 0, -np.inf)[:, None].astype("f")}
    assert sqnr(run(model, data)[REAL], run(ef.quantize(model, data), data)[REAL]) > 25
    for name, value in (("m", np.nan), ("m", np.inf), ("x", -np.inf)):
        with pytest.raises(ef.DataError, match=f"input '{name}' holds NaN or"):
            ef.quantize(model, data | {name: np.full_like(data[name], value)})


@pytest.mark.keras
def test_keras_token_ids_of_zero_are_padding():
    import keras

    model = keras.Sequential(
        [keras.Input((6,), dtype="int32"), keras.layers.Embedding(3, 8, mask_zero=True)]
    )
    model.add(keras.layers.Dense(8))
    model.layers[0].set_weights([np.float32([[50], [1], [-1]]).repeat(8, axis=1)])
    statistics = ef.collect_statistics(model, REAL * (1 + np.arange(6) % 2))
    (moments,) = statistics.moments.values()
    assert (moments.count, moments.highs.max()) == (REAL.sum(), 1)
