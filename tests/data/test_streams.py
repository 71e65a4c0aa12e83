"""Data that never ends is refused, and data that is only long is read whole."""

import itertools
import logging

import numpy as np
import pytest

import eightfold as ef
from eightfold.data import Source, streams
from tests.support import model_from, normal

MODEL = model_from("g (float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=(16, 16))
BATCHES = [{"x": batch} for batch in normal(40, 2, 16)]


class Loader:
    """Iterable again and again, with no length."""

    def __init__(self, start):
        self._start = start

    def __iter__(self):
        return self._start()


class Reader:
    def __init__(self, start):
        self._items = start()

    def get_next(self):
        return next(self._items, None)


KINDS = [lambda start: start(), lambda start: start, Loader, Reader]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(streams, "MOST_BATCHES", 40)
    monkeypatch.setattr(streams, "_BEFORE_COUNTING", 10)


@pytest.mark.parametrize("kind", KINDS)
def test_an_endless_stream_is_refused_with_the_remedy(kind):
    with pytest.raises(ef.DataError, match=r"more than 40 batches.*islice"):
        ef.quantize(MODEL, kind(lambda: itertools.cycle(BATCHES)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [9, 10, 11, 40])
def test_a_long_stream_gives_each_batch_once_in_every_pass(kind, count):
    source = Source.of(kind(lambda: iter(BATCHES[:count])))
    for _ in range(2):
        read = [item["x"] for item in source.read(None)]
        np.testing.assert_array_equal(read, [item["x"] for item in BATCHES[:count]])


def test_data_with_a_length_has_no_limit():
    assert len(list(Source.of(BATCHES * 2).read(None))) == 80


def test_a_large_copy_is_announced_and_then_refused(monkeypatch, caplog):
    monkeypatch.setattr(streams, "_WARN_ABOVE_BYTES", 1000)
    monkeypatch.setattr(streams, "LARGEST_COPY", 3000)
    with caplog.at_level(logging.WARNING), pytest.raises(ef.DataError, match="pass a function"):
        ef.quantize(MODEL, iter(BATCHES))
    assert caplog.text.count("so far") == 1
    assert ef.quantize(MODEL, lambda: iter(BATCHES)).check.verdict == "good"


@pytest.mark.parametrize("largest", [3000, 1 << 30])
def test_the_saver_stops_too_and_leaves_nothing(monkeypatch, tmp_path, largest):
    monkeypatch.setattr(streams, "LARGEST_COPY", largest)
    saver = ef.TfRecordRepresentativeDatasetSaver({"main": tmp_path / "samples.tfrecord"})
    with pytest.raises(ef.DataError, match="never ends"):
        saver.save({"main": itertools.cycle(BATCHES)})
    assert list(tmp_path.iterdir()) == []
