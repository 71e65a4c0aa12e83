"""Only a batch axis is ever cut, joined or filled, wherever it lies."""

import logging

import numpy as np
import pytest

import eightfold as ef
from eightfold.data import Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.evaluate.prediction import evaluated, predict_given, predictor
from eightfold.graph.inputs import inputs_of
from eightfold.graph.session import Session
from eightfold.graph.storage import read_onnx
from tests.support import model_from, normal, run, sqnr

SCALES = np.float32([0.1, 1, 0.2])


def declared(inputs, outputs="float[] y"):
    return inputs_of(read_onnx(model_from(f"m ({inputs}) => ({outputs}) {{ y = Identity(x) }}")))


@pytest.mark.parametrize("shape", ["L, N, 16", "frames, 16"])
@pytest.mark.parametrize(("step", "calls"), [("CumSum(a, zero)", 1), ("CumSum(a, last)", 200)])
def test_an_axis_is_cut_only_if_its_rows_are_independent(shape, step, calls):
    text = f"m (float[{shape}] x) => (float[{shape}] y) {{ a = MatMul(x, w)  y = {step} }}"
    model = read_onnx(model_from(text, w=(16, 16), zero=np.array(0), last=np.array(-1)))
    dataset = Dataset(normal(200, *[4] * (shape.count(",") - 1), 16), inputs_of(model))
    assert sum(len(list(dataset.rows_of(batch))) for batch in dataset) == calls


def test_settings_of_a_free_length_stay_whole_in_a_batch_as_long():
    dataset = Dataset([{"x": normal(3, 4), "s": SCALES}], declared("float[N, 4] x, float[K] s"))
    (row,) = dataset.rows_of(next(iter(dataset)))
    np.testing.assert_array_equal(row.feeds["s"], SCALES)


def test_labels_of_a_time_major_model_have_their_samples_first():
    text = "m (float[seq, batch, 16] x) => (float[seq, batch, 5] y) { y = MatMul(x, w) }"
    model, x = model_from(text, w=(16, 5)), normal(12, 12, 16)
    labels = run(model, x).argmax(axis=-1).T
    assert ef.quantize(model, x).verify((x, labels)).float_accuracy == 1


def streaming(batch):
    """Returns twice `x`, the state plus one, and the scales as they are."""
    return read_onnx(
        model_from(
            f"""m (float[{batch}, 4] x, float[2, {batch}, 4] state, float[3] scales)
            => (float[{batch}, 4] y, float[2, {batch}, 4] next, float[3] echo) {{
                y = Add(x, x)  next = Add(state, one)  echo = Identity(scales)
            }}""",
            one=np.float32(1),
        )
    )


def states(count):
    return {"x": normal(count, 4), "state": normal(2, count, 4, seed=1), "scales": SCALES}


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ("float[N, 8] x", "float[N, 8] y", {"x": 0}),
        ("float[n, t] x, float[2, n, p, 64] past", "float[] y", {"x": 0, "past": 1}),
        ("float[2, n, 8] h, float[n, t] x, int64 sr", "float[] y", {"h": 1, "x": 0}),
        ("float[?, ?] x, float[2, ?, 8] h", "float[] y", {"x": 0, "h": 1}),
        ("float[b, n] x, float[3] scales", "float[] y", {"x": 0}),
        ("float[1, 8] x, float[3] scales", "float[] y", {"x": 0}),
        ("float[steps, batch, 8] x", "float[] y", {"x": 1}),
        ("float[T, N, 8] x, int64[N] lengths", "float[] y", {"x": 1, "lengths": 0}),
        ("float[i, j, 8] x", "float[j, 8] y", {"x": 1}),
        ("float[1, N, 3] x", "float[1, N, 3] y", {"x": 0}),
        ("float[N, T, 8] x, float[T, T] causal", "float[] y", None),
        ("float[batch, T, 8] x, float[T, T] causal", "float[] y", {"x": 0}),
        ("float[frames, 8] x, float[1, 1, 8] h", "float[] y", None),
        ("float[sequence, 1, 8] x", "float[] y", None),
        ("float[20, 1, 8] x", "float[20, 1, 8] y", None),
        ("float[3, 8] x, float[3] scales", "float[3, 8] y", None),
    ],
)
def test_the_model_shows_its_batch_axes_or_else_calls_stay_whole(inputs, outputs, expected):
    axes = Dataset([], declared(inputs, outputs)).axes
    assert (axes.inputs if axes.is_divisible else None) == expected


def test_a_recurrent_layer_shows_that_time_comes_first():
    text = "m (float[?, ?, 4] x) => (float[] y) { y = RNN<hidden_size = 3>(x, w, r) }"
    inputs = inputs_of(read_onnx(model_from(text, w=(1, 3, 4), r=(1, 3, 3))))
    dataset = Dataset(normal(70, 2, 4), inputs)
    (batch,) = dataset
    assert [row.feeds["x"].shape for row in dataset.rows_of(batch)] == [(70, 1, 4)] * 2


def test_one_item_whose_lengths_differ_keeps_every_item_whole():
    items = [{"x": normal(3, 8), "boxes": normal(count, 4)} for count in (3, 5, 3)]
    inputs = declared("float[i, 8] x, float[j, 4] boxes")
    assert [batch.size for batch in Dataset(items[::2], inputs)] == [3, 3]
    dataset = Dataset(items, inputs)
    np.testing.assert_equal([row.feeds for b in dataset for row in dataset.rows_of(b)], items)


@pytest.mark.parametrize("is_stored", [False, True])
def test_arrays_are_cut_along_each_batch_axis(is_stored, tmp_path):
    data = states(70)
    np.savez(tmp_path / "data.npz", **data)
    dataset = Dataset(tmp_path if is_stored else data, inputs_of(streaming("N")))
    rows = [row.feeds for batch in dataset for row in dataset.rows_of(batch)]
    assert [batch.size for batch in dataset] == [64, 6]
    np.testing.assert_array_equal(np.concatenate([x["state"] for x in rows], 1), data["state"])
    np.testing.assert_array_equal([x["scales"] for x in rows], [SCALES] * 70)


def test_whole_calls_may_be_stacked_beside_a_setting():
    data = {"x": normal(3, 1, 4), "state": normal(3, 2, 1, 4), "scales": SCALES}
    batches = list(Dataset(data, inputs_of(streaming("N"))))
    np.testing.assert_array_equal([batch.feeds["state"] for batch in batches], data["state"])
    np.testing.assert_array_equal([batch.feeds["scales"] for batch in batches], [SCALES] * 3)


@pytest.mark.parametrize("batch", ["N", 1])
def test_the_two_parts_share_out_the_samples_and_both_keep_the_settings(batch):
    data, inputs = states(10), inputs_of(streaming(batch))
    parts = [Dataset(part_of(Source.of(data), 0.5, held), inputs) for held in (False, True)]
    feeds = [batch.feeds for part in parts for batch in part]
    x, state = (np.concatenate([f[name] for f in feeds], -2) for name in ("x", "state"))
    order = np.argsort(x[:, 0])[np.argsort(np.argsort(data["x"][:, 0]))]
    np.testing.assert_equal((x[order], state[:, order]), (data["x"], data["state"]))
    np.testing.assert_array_equal([f["scales"] for f in feeds], [SCALES] * len(feeds))


@pytest.mark.parametrize(
    ("batch", "count"), [("N", 1), ("N", 2), ("N", 3), (1, 5), (2, 2), (2, 1), (2, 5), (4, 6)]
)
def test_predict_and_evaluate_return_what_the_model_does(batch, count):
    model, data = streaming(batch), states(count)
    inputs, session = inputs_of(model), Session(model)
    expected = [2 * data["x"], data["state"] + 1, SCALES]
    np.testing.assert_equal(predict_given(session, inputs, data), expected)

    def score(predict):
        np.testing.assert_equal(predict(data), expected)
        return 1

    assert evaluated(score, predictor(model, session), inputs) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_real_rows_cuts_each_output_once_and_only_along_its_batch_axis(count):
    inputs = declared("float[2, 2] x", "float[2, 2] y")
    (batch,) = Dataset(normal(count, 2), inputs)
    x = batch.feeds["x"]
    once = batch.real_rows([x, np.float32([1, 2]), x[:, 0]])
    np.testing.assert_equal(once, [x[:count], [1, 2], x[:count, 0]])
    np.testing.assert_equal(batch.real_rows(once), once)


def test_an_output_as_long_as_the_batch_on_two_axes_is_cut_where_the_filling_repeats():
    (batch,) = Dataset(normal(1, 8), declared("float[2, 8] x", "float[2, 2, 8] y"))
    keys_and_values = np.stack([batch.feeds["x"], -batch.feeds["x"]])
    np.testing.assert_equal(batch.real_rows([keys_and_values]), [keys_and_values[:, :1]])


def test_samples_with_other_settings_do_not_share_a_call():
    items = [{"x": normal(1, 8), "scales": SCALES * gain} for gain in (1, 1, 2)]
    batches = Dataset(items, declared("float[4, 8] x, float[3] scales"))
    assert [(batch.size, batch.feeds["scales"][1]) for batch in batches] == [(2, 1), (1, 2)]


@pytest.mark.parametrize("wrap", [list, iter, lambda items: lambda: iter(items)])
def test_feeds_are_never_divided(wrap):
    items, inputs = [{"x": normal(5, 8, seed=n)} for n in range(4)], declared("float[N, 8] x")
    replayed = Source.of(iter(ef.Feeds(wrap(items)).read(inputs)))
    dataset = Dataset(part_of(replayed, 0.5), inputs)
    np.testing.assert_equal([row.feeds for b in dataset for row in dataset.rows_of(b)], items[::2])


def test_feeds_reads_each_file_of_a_folder_as_one_call(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", x=normal(70, 8))
    inputs = declared("float[N, 8] x")
    assert [batch.size for batch in Dataset(tmp_path, inputs)] == [64, 6, 64, 6]
    assert [batch.size for batch in Dataset(ef.Feeds(tmp_path), inputs)] == [70, 70]


def test_feeds_that_cannot_serve_are_refused():
    with pytest.raises(ef.DataError, match="many calls, not one dict"):
        ef.Feeds({"x": normal(3, 8)})
    with pytest.raises(ef.DataError, match=r"takes the shape \(4, 8\), but the batch has \(3, 8\)"):
        list(Dataset(ef.Feeds([normal(3, 8)]), declared("float[4, 8] x")))
    held_out = part_of(ef.Feeds([normal(3, 8)]), 0.5, held_out=True)
    with pytest.raises(ef.DataError, match="one call that cannot be divided"):
        list(Dataset(held_out, declared("float[N, 8] x")))


def test_tune_meets_its_budget_on_a_folder_of_calls_and_logs_the_axes(tmp_path, caplog):
    model = model_from(
        """m (float[frames, 8] x, float[2, 1, 8] state) => (float[2, frames, 8] y) {
            mixed = Add(x, state)  y = MatMul(mixed, w)
        }""",
        w=(8, 8),
    )
    calls = [{"x": normal(2 + n, 8, seed=n), "state": normal(2, 1, 8, seed=n)} for n in range(8)]
    for number, call in enumerate(calls):
        np.savez(tmp_path / f"{number}.npz", **call)
    with caplog.at_level(logging.INFO, "eightfold"):
        result = ef.tune(model, tmp_path, min_sqnr=20)
    assert result.met_budget and sqnr(run(model, calls[0]), run(result, calls[0])) > 20
    assert "none for 'x', 'state'. Each item is run as one whole call" in caplog.text


@pytest.mark.parametrize(("factor", "size"), [(1, 64), (32, 8), (96, 1)])
def test_batches_shrink_as_the_activations_grow(factor, size):
    model = model_from(
        "m (float[N, 4, 16, 16] x) => (float[N, 1, 1, 1] y) { large = Resize(x, , scales)"
        "  z = Conv(large, w)  y = GlobalAveragePool(z) }",
        scales=np.float32([1, 1, factor, factor]),
        w=(1, 4, 5, 5),
    )
    assert next(iter(Dataset(normal(64, 4, 16, 16), inputs_of(read_onnx(model))))).size == size
