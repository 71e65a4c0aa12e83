"""The margins on the benchmarks page are the textbook's."""

import numpy as np
import pytest

from benchmarks.measuring import Score, sqnr_with_margin


def test_a_share_has_the_binomial_margin():
    score = Score.percent([True] * 360 + [False] * 40)
    assert score.margin() == pytest.approx(196 * np.sqrt(0.9 * 0.1 / 399))
    assert score.shown() == "90.0±2.9"


def test_a_change_from_float_leaves_out_what_the_samples_share():
    errors, words = np.array([0, 5, 1, 9]), [10, 10, 20, 10]
    exact = Score.percent(errors, words)
    assert exact == 30 and exact.margin() > 30
    assert exact.shown(exact) == "30"
    assert Score.percent(errors + np.array([1, 1, 2, 1]), words).margin(exact) == 0


def test_an_sqnr_has_its_margin_in_decibels():
    expected = np.ones((100, 1))
    noise = np.sqrt(np.tile([0.005, 0.015], 50))[:, None]
    assert sqnr_with_margin(expected, expected + noise) == "20.0±0.4"
