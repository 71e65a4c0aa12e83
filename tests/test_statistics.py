import json
import pickle
import tracemalloc
from functools import reduce

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

import eightfold as ef
from eightfold import quanters, statistics
from eightfold.statistics import BINS, Extremes, Histogram, Moments, Statistics
from tests.support import Graph, model_from, normal, residual_network, run, sqnr

BATCHES = [normal(4, 3, 16, 16, seed=seed, scale=1 + seed) for seed in range(6)]
OBSERVERS = ["MinMax", "AverageMinMax", "MovingAverage", "Percentile", "MSE", "Entropy"]

# Smaller magnitudes can underflow to zero beside the largest, and so cross into the next bin.
magnitudes = st.floats(2.0**-20, 2.0**100, width=32) | st.just(0.0)
tensors = arrays(np.float32, st.integers(1, 30), elements=magnitudes | magnitudes.map(lambda x: -x))


@pytest.fixture(scope="module")
def collected():
    return ef.collect_statistics(residual_network(), BATCHES)


@given(st.lists(tensors, min_size=1, max_size=4))
def test_merged_histograms_are_numpys_histogram_of_everything(batches):
    merged, values = reduce(Histogram.merge, map(Histogram.of, batches)), np.concatenate(batches)
    expected = np.bincount(
        np.searchsorted(merged.edges, values[values != 0], "right") - 1, None, BINS
    )
    np.testing.assert_array_equal(merged.counts, expected)
    assert merged.zeros == np.count_nonzero(values == 0)


@pytest.mark.parametrize("power", [-90, 0, 1, 128])
def test_the_largest_value_below_a_power_of_two_lands_in_the_last_bin(power):
    largest = np.float32((1 - 2.0**-24) * 2.0**power)
    counts = Histogram.of(np.array([-largest, largest])).counts
    assert (len(counts), counts[0], counts[-1]) == (BINS, 1, 1)


@pytest.mark.parametrize("observer", OBSERVERS)
def test_stored_shards_merge_to_the_same_file_as_one_run(observer, collected, tmp_path):
    model, paths = residual_network(), [tmp_path / f"shard é{n}" for n in range(3)]
    for path, shard in zip(paths, (BATCHES[:1], BATCHES[1:4], BATCHES[4:]), strict=True):
        ef.collect_statistics(model, shard).save(path)
    merged = ef.Statistics.merge(*map(ef.Statistics.load, paths))
    config = ef.QuantConfig(getattr(quanters, observer)(), effort="fast")
    assert merged.samples == collected.samples == 24
    expected = ef.quantize(model, config=config, statistics=collected).model
    assert ef.quantize(model, config=config, statistics=merged).model == expected


@pytest.mark.parametrize(
    "config",
    [
        ef.QuantConfig(),
        ef.QuantConfig(quanters.Percentile(99.9), target="tensorrt"),
        ef.QuantConfig(quanters.MSE(), quanters.MSE(bits=6), target="openvino"),
    ],
    ids=lambda config: config.target,
)
def test_saved_statistics_serve_any_config_without_a_run(config, collected, tmp_path, monkeypatch):
    model = residual_network()
    direct = ef.quantize(model, BATCHES, config=config)
    collected.save(tmp_path / "statistics.npz")
    with monkeypatch.context() as patch:
        patch.delattr(onnxruntime, "InferenceSession")
        reused = ef.quantize(model, config=config, statistics=tmp_path / "statistics.npz")
    for layer in ("stem", "conv1", "conv2", "logits"):
        assert Graph(reused).scale(layer) == pytest.approx(Graph(direct).scale(layer), rel=1e-3)
    assert sqnr(run(direct, BATCHES[3]), run(reused, BATCHES[3])) > 35


def test_statistics_of_another_model_are_refused(collected):
    other = residual_network()
    other.graph.initializer[0].raw_data = normal(16, 3, 3, 3, seed=99).tobytes()
    with pytest.raises(ef.EightfoldError, match="another model"):
        ef.quantize(other, statistics=collected)
    with pytest.raises(ef.EightfoldError, match="different models"):
        collected.merge(ef.collect_statistics(other, BATCHES[0]))


def changed_header(**changes):
    return lambda parts: {"header": json.dumps(json.loads(parts["header"].item()) | changes)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (changed_header(version=99), "version 99.*Upgrade"),
        (changed_header(extremes=None), "not a whole"),
        (lambda _: {"header": "[]"}, "not a whole"),
        (lambda _: {"histograms.0.counts": np.ones(7, int)}, "8192 bins"),
        (lambda _: {"extremes.0.overall": np.ones(3)}, "in pairs"),
        (lambda _: {"extremes.0.samples": "many"}, "not a whole"),
        (lambda _: {"extremes.0.total": np.array([print, print])}, "not a whole"),
    ],
)
def test_a_changed_file_is_refused(change, message, collected, tmp_path):
    collected.save(path := tmp_path / "statistics.npz")
    with np.load(path) as archive:
        parts = dict(archive)
    np.savez(path, **parts | change(parts))
    with pytest.raises(ef.EightfoldError, match=message):
        ef.Statistics.load(path)


def test_a_file_that_is_cut_off_foreign_or_too_large_is_refused(collected, tmp_path, monkeypatch):
    collected.save(path := tmp_path / "statistics.npz")
    with monkeypatch.context() as patch, pytest.raises(ef.EightfoldError, match="unpacks to more"):
        patch.setattr(statistics, "LARGEST_FILE", 1000)
        ef.Statistics.load(path)
    for content in (path.read_bytes()[:-40], pickle.dumps(collected), b""):
        path.write_bytes(content)
        with pytest.raises(ef.EightfoldError, match=r"statistics\.npz"):
            ef.Statistics.load(path)


def test_memory_is_flat_in_the_number_of_batches():
    model = model_from("m (float[N, 4, 16, 16] x) => (float y) { y = Conv(x, w) }", w=(8, 4, 3, 3))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    batch, config = normal(4, 4, 16, 16), ef.QuantConfig(quanters.Percentile())

    def peak(count):
        tracemalloc.start()
        ef.quantize(model, (batch for _ in range(count)), config=config)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    few = peak(10)
    assert peak(150) - few < 20 * batch.nbytes


def test_a_tensor_that_is_infinite_in_one_shard_is_refused_after_merging(tmp_path):
    model = model_from(
        "g (float[N, 4] x) => (float[N, 4] y) { inverse = Reciprocal(x) y = MatMul(inverse, w) }",
        w=(4, 4),
    )
    good, bad = (ef.collect_statistics(model, np.full((2, 4), x, "f")) for x in (1, 0))
    bad.save(tmp_path / "bad.npz")
    for merged in (good.merge(bad), ef.Statistics.load(tmp_path / "bad.npz").merge(good)):
        with pytest.raises(ef.EightfoldError, match="'inverse' was NaN or infinite"):
            ef.quantize(model, statistics=merged)


def test_a_histogram_follows_smoothing_scales():
    """Channel 0 is a tenth as wide as channel 1, until its scale evens them out."""
    values = np.random.default_rng(0).uniform(-1, 1, (20_000, 2)).astype("f") * np.float32([0.1, 1])
    ends = values.min(axis=0, keepdims=True), values.max(axis=0, keepdims=True)
    channels = Moments.of(*ends, values.sum(axis=0), np.square(values).sum(axis=0), len(values))
    seen = Statistics(
        "", extremes={"x": Extremes.of(values)}, histograms={"x": Histogram.of(values)}
    )
    seen.scale_channels("x", "y", np.float32([40, 4]), channels)
    histogram = seen.histograms["y"]
    assert histogram.counts.sum() == values.size
    np.testing.assert_allclose([seen["y"].low, seen["y"].high], [-4, 4], rtol=1e-3)
    mean_square = np.average(histogram.centres**2, weights=histogram.counts)
    assert mean_square == pytest.approx(np.mean(np.square(values * [40, 4])), rel=0.02)
    seen.set_range("y", -1, 2)
    used = seen.histograms["y"].centres[seen.histograms["y"].counts > 0]
    np.testing.assert_allclose([used.min(), used.max()], [-1, 2], atol=1e-3)
