"""Near copies and neighbours in time count once, and cannot make the default worse than min-max."""

import warnings

import numpy as np
import pytest

import eightfold as ef
from eightfold.calibration import holdout
from eightfold.calibration.collect import Calibration
from eightfold.data import Dataset
from eightfold.frontends import open_float
from eightfold.graph.inputs import inputs_of
from eightfold.pipeline import Pipeline
from tests.support import Graph, model_from, normal, run, sqnr


def sparse_network(batch="N"):
    """Most channels rest on most images, as the late ones of a real network do."""
    text = f"""g (float[{batch}, 32, 6, 6] x) => (float[{batch}, 16, 6, 6] y) {{
        a = Conv(x, w1, low) b = Relu(a) c = Conv(b, w2, low) d = Relu(c) y = Conv(d, w3) }}"""
    w1, w2 = normal(64, 32, 1, 1, scale=1 / 6), normal(64, 64, 1, 1, seed=1, scale=0.25)
    return model_from(text, w1=w1, w2=w2, w3=(16, 64, 1, 1), low=np.full(64, -1, "f"))


def scenes(count, seed):
    return normal(count, 32, 1, 1, seed=seed) + normal(count, 32, 6, 6, seed=seed + 1, scale=0.1)


def noisy(images, scale=0.03):
    return images + normal(*images.shape, seed=9, scale=scale)


SCENES, UNSEEN = scenes(24, 10), scenes(200, 20)
SETS = {
    "epochs": np.tile(SCENES, (3, 1, 1, 1)),
    "copies side by side": noisy(SCENES.repeat(3, axis=0)),
    "brighter copies": np.concatenate([SCENES, 1.1 * SCENES[::-1]]),
    "two cameras": noisy(SCENES[np.arange(48) % 2]),
    "one scene": noisy(SCENES[[0] * 48]),
    "slow video": SCENES[0] + 0.05 * scenes(64, 30).cumsum(axis=0),
    "one noisy scene": noisy(SCENES[[2] * 48], 0.3),
    "few samples": scenes(12, 70),
}


def split_of(model, data):
    graph = open_float(model)
    calibration = Calibration(Dataset(data, inputs_of(graph.model)))
    Pipeline(graph, calibration).observed(ef.QuantConfig())
    return calibration.split


def samples_in(rows):
    return np.concatenate([batch.real_feeds["x"] for batch in rows.batches()])


def lead_over_min_max(model, data, unseen, **settings):
    with warnings.catch_warnings(action="ignore"):
        results = [ef.quantize(model, data, **x) for x in (settings, settings | {"effort": "fast"})]
    exact = run(model, unseen)
    ours, plain = (sqnr(exact, result.predict(unseen)[0]) for result in results)
    return ours - plain


@pytest.mark.filterwarnings("ignore:The calibration data varies too little")
@pytest.mark.parametrize(
    ("name", "fewest", "most"),
    [
        # Scenes that leave most channels at rest are much alike to the model.
        *((name, 12, 24) for name in ("epochs", "copies side by side", "brighter copies")),
        ("two cameras", 2, 2),
        ("one scene", 1, 1),
        ("slow video", 1, 4),
    ],
)
def test_near_copies_count_once(name, fewest, most):
    assert fewest <= ef.collect_statistics(sparse_network(), SETS[name]).distinct <= most


@pytest.mark.parametrize("name", ["epochs", "copies side by side", "brighter copies"])
@pytest.mark.parametrize("batch", ["N", 5])
def test_no_scene_is_on_both_sides(name, batch):
    split = split_of(sparse_network(batch), SETS[name])
    distances = (
        np.square(samples_in(rows)[:, None] - SCENES).sum(axis=(2, 3, 4))
        for rows in (split.fitted, split.held_out)
    )
    fitted, held_out = (set(each.argmin(axis=1)) for each in distances)
    assert not fitted & held_out and len(fitted | held_out) == 24 and 4 <= len(held_out) <= 8


@pytest.mark.parametrize("size", [1, 7, 64])
def test_independent_samples_are_all_distinct_in_any_batches(size):
    data = scenes(64, 40)
    split = split_of(sparse_network(), [data[at : at + size] for at in range(0, 64, size)])
    assert (split.distinct, split.is_dependent, split.warning) == (64, False, None)
    assert 12 <= len(split.held_out) <= 22 and len(split.held_out) + len(split.fitted) == 64


def test_prompts_stay_distinct_beside_steps_of_one_token():
    model = model_from("g (float[1, T, 64] x) => (y) { y = MatMul(x, w) }", w=(64, 64))
    calls = [normal(1, 1 if at % 4 == 3 else 200, 64, seed=at) for at in range(24)]
    assert split_of(model, calls).distinct == 24


def test_a_long_silence_leaves_the_other_samples_to_both_sides():
    split = split_of(sparse_network(), np.concatenate([0 * scenes(480, 1), scenes(32, 40)]))
    sounds = [samples_in(rows).any(axis=(1, 2, 3)).sum() for rows in (split.fitted, split.held_out)]
    assert sum(sounds) == 32 and sounds[0] > sounds[1] >= 4


def test_one_recurring_sample_among_distinct_ones_keeps_its_own_runners_up():
    model = model_from("g (float[N, 64] x) => (y) { y = Gemm(x, w) }", w=(64, 64))
    data = normal(36, 64)
    data[0, 5] = 6
    data[::3] = data[0]
    seen = ef.collect_statistics(model, data)
    assert seen.distinct == 25 and seen.moments["y"].highs[:, 5].tolist() == [6, 6]


def test_dense_samples_of_few_features_are_no_copies():
    model = model_from("g (float[N, 2] x) => (y) { y = Gemm(x, w) }", w=(2, 64))
    assert split_of(model, normal(500, 2)).distinct > 100


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"effort": "high"}, {"target": "litert-micro"}],
    ids=["default", "high", "micro"],
)
@pytest.mark.slow
def test_a_poor_set_leaves_the_passes_no_worse_than_min_max(name, settings):
    unrepaired = settings | {"config": ef.QuantConfig(repair=False)}
    assert lead_over_min_max(sparse_network(), SETS[name], UNSEEN, **unrepaired) > -1


def test_saved_statistics_and_shuffling_loaders_know_the_copies_too(tmp_path):
    model, data, random = sparse_network(), SETS["epochs"], np.random.default_rng(0)
    ef.collect_statistics(model, data).save(tmp_path / "seen.npz")
    assert lead_over_min_max(model, None, UNSEEN, statistics=tmp_path / "seen.npz") > -1
    assert (
        lead_over_min_max(model, lambda: iter(np.split(random.permutation(data), 9)), UNSEEN) > -1
    )


def test_shards_that_are_epochs_count_once_and_others_add_up():
    model = sparse_network()
    first, again, other = (
        ef.collect_statistics(model, x) for x in (SCENES, noisy(SCENES, 0.01), scenes(24, 40))
    )
    merged = first.merge(other, again)
    assert (merged.samples, merged.distinct) == (72, first.distinct + other.distinct)
    assert lead_over_min_max(model, None, UNSEEN, statistics=first.merge(again)) > -1


@pytest.mark.parametrize("order", [slice(None), np.random.default_rng(0).permutation(100)])
def test_the_first_rows_of_a_table_leave_room_for_the_later_ones(order):
    time = np.linspace(0, 1, 3000, dtype="f")[:, None]
    table = np.hstack([normal(3000, 8) * np.geomspace(1, 30, 8, dtype="f"), 12 * time])
    first = normal(9, 256, seed=1) / table.std(axis=0)[:, None] / 4
    text = "g (float[N, 9] x) => (y) { a = Gemm(x, w, b) c = Relu(a) y = Gemm(c, v) }"
    model = model_from(text, w=first, b=-table.mean(axis=0) @ first, v=(256, 5))
    assert lead_over_min_max(model, table[:100][order], table[100:]) > 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SETS["one scene"], "48 samples are all much alike"),
        (SETS["two cameras"], "48 samples are near copies of about 2"),
        (scenes(48, 1) + np.outer(np.arange(48) / 4, np.arange(32) == 3)[..., None, None], "rises"),
    ],
)
def test_data_that_varies_too_little_is_named(data, cause):
    with pytest.warns(ef.EightfoldWarning, match=f"varies too little.*{cause}"):
        ef.quantize(sparse_network(), np.float32(data))


def test_the_file_that_ships_covers_the_held_out_samples_too():
    model = model_from("g (float[N, 64] x) => (y) { y = Gemm(x, w) }", w=(64, 64))
    data = np.abs(normal(8, 64))
    data[1, 0] = 5.1
    assert 5.1 in samples_in(split_of(model, data).held_out)
    assert Graph(ef.quantize(model, data, effort="fast")).scale("y") == pytest.approx(5.1 / 255)


def test_copies_are_found_among_more_rows_than_are_kept(monkeypatch):
    monkeypatch.setattr(holdout, "_MOST_BYTES", 20 * SCENES[0].nbytes)
    split = split_of(sparse_network(), list(SCENES.repeat(2, axis=0)[:, None]))
    assert split.distinct <= 24 and len(split.fitted) + len(split.held_out) == 12
