"""How training moves a range."""

import numpy as np
import pytest

from eightfold.training.arithmetic import calibrated_state, tracked

RANDOM = np.random.default_rng(0)
DATA = (RANDOM.normal(size=(12800, 64)) * RANDOM.uniform(0.3, 1.3, (12800, 1))).astype("f")
PEAK = np.median(
    DATA.reshape(-1, 100 * 64).max(1)
)  # What calibration on 100 samples tends to find.


def followed(data, batch, low, high, share=1):
    state = calibrated_state(low, high, "envelope", 0.99, share)
    for x in np.split(data, len(data) // batch):
        state = tracked(state, np.array([x.min(), x.max()]), batch, "envelope", 0.99, True, np)
    return state[:2]


@pytest.mark.parametrize("scale", [0.5, 1, 4])
def test_a_range_ends_where_calibration_would_put_it_at_any_batch_size(scale):
    start = -PEAK, PEAK
    small, large = (followed(scale * np.tile(DATA, (3, 1)), batch, *start) for batch in (2, 128))
    np.testing.assert_allclose(small, large, rtol=0.06)
    np.testing.assert_allclose(small, scale * np.array(start), rtol=0.2)


def test_a_range_that_clips_on_purpose_goes_on_clipping():
    low, high = followed(DATA, 32, -2.2, 2.2, share=2.2 / PEAK)
    assert 2 < high < 2.8 and -2.8 < low < -2


def test_one_wild_sample_widens_a_range_by_a_tenth_at_most():
    assert followed(np.array([[0, 1e6]], "f"), 1, 0, 4)[1] == pytest.approx(4.4)
