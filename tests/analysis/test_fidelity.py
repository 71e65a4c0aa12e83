"""The measures of one model's outputs against another's."""

import numpy as np
import pytest

from eightfold.analysis.metrics import Distance, Fidelity, correct
from eightfold.errors import ModelError
from tests.support import normal, sqnr

SCORES = np.float32([[0.1, 0.9], [0.8, 0.2], [0.3, 0.7]])


def test_batches_add_up_to_the_whole():
    expected = normal(10, 6)
    actual, distance = expected + normal(10, 6, seed=1, scale=0.1), Distance()
    for rows in (slice(3), slice(3, None)):
        distance.add(expected[rows], actual[rows])
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    assert distance.sqnr == pytest.approx(sqnr(expected, actual))
    assert distance.cosine == pytest.approx(np.mean((expected * actual).sum(1) / lengths))


def test_one_score_a_sample_has_the_cosine_of_all_of_them():
    expected, actual, distance = np.float32([3, -4, 0.01]), np.float32([3, -4.1, -0.01]), Distance()
    for row in range(3):
        distance.add(expected[row, None, None], actual[row, None, None])
    lengths = np.linalg.norm(expected) * np.linalg.norm(actual)
    assert distance.cosine == pytest.approx(expected @ actual / lengths)


def test_a_masks_infinities_carry_no_signal():
    distance = Distance()
    distance.add(np.float32([[10, -np.inf]]), np.float32([[9, -np.inf]]))
    assert distance.sqnr == pytest.approx(20)


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_an_output_that_is_not_a_number_is_as_bad_as_can_be(broken):
    expected, distance = normal(100, 10), Distance()
    actual = expected.copy()
    actual[0, 0] = broken
    distance.add(expected, actual)
    assert distance.sqnr == -200


@pytest.mark.parametrize(
    ("scores", "labels", "right"),
    [
        (SCORES, [1, 1, 1], [True, False, True]),
        (SCORES, [[1], [0], [0]], [True, True, False]),
        (SCORES, [[0, 1], [0, 1], [1, 0]], [True, False, False]),
        (SCORES[:, :, None, None], [1, 0, -100], [True, True]),
        (SCORES[:, 1:], [1, 1, 1], [True, False, True]),
        (np.float32([-2, 0.2, 3]), [0, 1, 0], [True, True, False]),
        (np.int64([4, 5, 6]), [4, 5, 7], [True, True, False]),
    ],
)
def test_labels_count_in_their_usual_forms(scores, labels, right):
    assert correct(scores, np.array(labels)).tolist() == right


def test_a_regression_has_no_accuracy():
    assert correct(SCORES, np.float32([0.5, 1.5, 2])) is None


def test_outputs_of_different_shapes_are_named():
    with pytest.raises(ModelError, match="'boxes' has the shape"):
        Fidelity(["boxes"]).add([normal(3, 4)], [normal(2, 4)], None)
