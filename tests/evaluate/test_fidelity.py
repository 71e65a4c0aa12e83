"""The measures of one model's outputs against another's."""

import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

from eightfold.errors import DataError
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.metrics import Distance
from eightfold.graph.states import state_outputs
from tests.support import model_from, normal, sqnr

SCORES = np.float32([[0.1, 0.9], [0.8, 0.2], [0.3, 0.7]])


def compared(*batches, name="y"):
    """Each batch is the float output, the quantized one, and perhaps labels."""
    fidelity = Fidelity([name])
    for expected, actual, *rest in batches:
        fidelity.add([expected], [actual], *(rest or [None]))
    return fidelity


def noisy(*shape, seed=0):
    expected = normal(*shape, seed=seed)
    return expected, expected + normal(*shape, seed=seed + 100, scale=0.3)


def softmax(logits, axis=-1):
    return np.exp(logits) / np.exp(logits).sum(axis, keepdims=True)


def divergences(p, q, axis=-1):
    return (p * np.log(p / q)).sum(axis)


def declared(inputs, outputs):
    return ir.from_proto(model_from(f"m ({inputs}) => ({outputs}) {{}}"))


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
    fidelity, hits = Fidelity(["y"]), []
    for row, label in zip(scores, np.array(labels), strict=True):
        fidelity.add([row[None]], [row[None]], label[None])
        hits.append(fidelity.accuracy.hits)
    assert hits[: len(right)] == np.cumsum(right).tolist()
    whole = compared((scores, scores, np.array(labels)))
    assert whole.accuracy == whole.float_accuracy == fidelity.accuracy
    assert whole.accuracy.count == len(right)


@pytest.mark.parametrize(
    ("scores", "labels"),
    [
        (SCORES, [1, 0.5, 1.5]),
        (SCORES[:, 0], [1, 0, 7]),
        (SCORES, [[0, 1], [1, 0], [1, 1]]),
    ],
    ids=["regression", "counts", "several labels"],
)
def test_labels_that_are_not_all_classes_give_no_accuracy_in_any_batching(scores, labels):
    labels = np.array(labels)
    rows = [(scores[i, None], scores[i, None], labels[i, None]) for i in range(3)]
    assert compared(*rows).accuracy.value is None
    assert compared((scores, scores, labels)).accuracy.value is None


def test_logits_that_look_like_probabilities_in_one_batch_are_still_logits():
    small, large = np.float32([0.2, 0.3]), np.float32([-4, 5])
    batches = (small, small, np.array([1, 1])), (large, large, np.array([0, 1]))
    assert compared(*batches).accuracy.value == 1
    assert compared(batches[0]).accuracy.value == 0


@pytest.mark.parametrize("label", [2, -3])
def test_a_label_outside_the_classes_is_an_error(label):
    with pytest.raises(DataError, match=f"label {label}, but the output 'y' scores 2 classes"):
        compared((SCORES, SCORES, np.array([0, label, 1])))


def test_agreement_and_divergence_count_every_token_of_every_batch():
    batches = [noisy(2, length, 900, seed=length) for length in (1, 100, 7)]
    a, b = (np.concatenate(side, axis=1).astype(float) for side in zip(*batches, strict=True))
    fidelity = compared(*batches)
    assert fidelity.agreement.value == np.mean(a.argmax(-1) == b.argmax(-1)) < 0.8
    assert fidelity.kl_divergence == pytest.approx(divergences(softmax(a), softmax(b)).mean())


def test_labels_go_with_the_output_that_is_named_as_scores():
    fidelity = Fidelity(["y", "logits"])
    fidelity.add([normal(3, 8), SCORES], [normal(3, 8), SCORES], np.array([1, 0, 0]))
    assert fidelity.accuracy.value == pytest.approx(2 / 3)


def test_one_hot_labels_beyond_the_classes_are_refused():
    with pytest.raises(DataError, match="the label 2"):
        compared((SCORES, SCORES, np.eye(3)))


@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 16, 16), 1), ((2, 16, 16, 5), -1)])
def test_a_segmentation_map_counts_each_labelled_pixel(shape, axis):
    a, b = noisy(*shape)
    labels = a.argmax(axis).astype(np.uint8)
    labels[:, 0] = 255
    same = a.argmax(axis) == b.argmax(axis)
    assert compared((a, b)).agreement.value == same.mean()
    assert compared((a, b, labels)).accuracy.value == same[:, 1:].mean()


def test_probabilities_are_not_put_through_a_second_softmax():
    p, q = (softmax(x, 1) for x in noisy(4, 6, 30))
    assert compared((p, q)).kl_divergence == pytest.approx(divergences(p, q, 1).mean(), rel=1e-4)


def test_one_batch_that_is_no_distribution_makes_all_of_them_logits():
    first, second = (SCORES, SCORES[::-1]), noisy(3, 2)
    a, b = (softmax(np.concatenate(side)) for side in zip(first, second, strict=True))
    expected = divergences(a, b).mean()
    assert compared(first, second).kl_divergence == pytest.approx(expected, rel=1e-4)


def test_what_is_no_class_score_has_no_agreement():
    assert compared(noisy(2, 9, 32), name="last_hidden_state").agreement.value is None
    assert compared(noisy(2, 1, 8, 8)).agreement.value is None
    assert compared(noisy(1, 400), noisy(1, 300)).kl_divergence is None
    speech = Fidelity.of(declared("float[N, T] x", "float[N, 1, T] y"))
    speech.add(*([x] for x in noisy(1, 1, 400)), None)
    assert speech.agreement.value is None


def test_outputs_of_different_shapes_are_counted_and_the_others_compared():
    pair, shorter = noisy(3, 4), (normal(3, 4), normal(2, 4))
    fidelity = compared(shorter, name="boxes")
    assert not fidelity.is_comparable and np.isnan(fidelity.sqnr)
    fidelity = compared(shorter, pair, shorter, name="boxes")
    assert fidelity.is_comparable and not fidelity.is_representative
    assert fidelity.sqnr == pytest.approx(sqnr(*pair))
    assert (
        "'boxes' had another length than the float model's in 2 of 3" in fidelity.length_notes()[0]
    )


def test_neither_empty_outputs_nor_a_count_make_lost_boxes_comparable():
    fidelity, count = Fidelity(["boxes", "count"]), np.array([3])
    fidelity.add([normal(0, 4), count], [normal(0, 4), count], None)
    fidelity.add([normal(3, 4), count], [normal(0, 4), count], None)
    assert not fidelity.is_comparable


@pytest.mark.parametrize(
    ("inputs", "outputs", "states"),
    [
        ("float[2, N, 8] state", "float[N, 1] output, float[2, N, 8] stateN", ["stateN"]),
        ("float[1, 8] h0, float[1, 8] c0", "y, float[1, 8] hn, float[1, 8] cn", ["hn", "cn"]),
        ("float[N, 2, P, 8] past_0", "float[N, 2, Q, 8] present_0, logits", ["present_0"]),
        ("float[1, 4, 8] cache_in", "y, float[1, 5, 8] cache_out", ["cache_out"]),
        ("float[1, 8] state", "y, float[1, 2, 8] new_state", []),
        ("float[N, 8] image_in", "mask, float[N, 8] image_out", []),
        ("float[N, S, 8] encoder_hidden_states", "y, float[N, T, 8] last_hidden_state", []),
        ("float[N, 8] x", "y, float[N, 1] is_present", []),
        ("float[1, 8] h, float[1, 8] c", "float[1, 8] hn, float[1, 8] cn", ["cn"]),
    ],
)
def test_states_are_told_by_name_and_shape(inputs, outputs, states):
    assert state_outputs(declared(inputs, outputs)) == states


def test_a_state_is_shown_but_sets_no_headline():
    fidelity = Fidelity.of(declared("float[N, 6] state", "float[N, 6] new_state, float[N, 6] y"))
    a, b = noisy(50, 6)
    fidelity.add([a, a], [-a, b], None)
    assert fidelity.outputs["new_state"].sqnr == pytest.approx(sqnr(a, -a))
    assert fidelity.sqnr == pytest.approx(sqnr(a, b))
    assert fidelity.agreement.value == np.mean(a.argmax(1) == b.argmax(1))


@pytest.mark.parametrize("shape", [(40, 50000), (1, 40, 50000), (1, 2, 1000, 1000), (1000000, 2)])
def test_comparing_takes_less_memory_than_the_two_outputs(shape):
    a, b = noisy(*shape)
    tracemalloc.start()
    try:
        fidelity = compared((a, b))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * a.nbytes
    assert fidelity.sqnr == pytest.approx(sqnr(a, b))
