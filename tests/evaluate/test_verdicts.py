"""The verdict goes by what each output is for, and not by its decibels."""

import numpy as np
import onnx_ir as ir
import pytest

from eightfold.evaluate.fidelity import Fidelity
from tests.support import model_from, normal


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def compared(expected, actual, name="y", model=None, labels=None):
    fidelity = Fidelity.of(ir.from_proto(model)) if model else Fidelity([name])
    as_lists = (x if isinstance(x, list) else [x] for x in (expected, actual))
    fidelity.add(*as_lists, labels)
    return fidelity


def verdict(*arguments, **settings):
    return compared(*arguments, **settings).judgement().verdict


def with_noise(x, sqnr):
    return x + normal(*x.shape, seed=7, scale=np.sqrt(np.mean(x**2)) * 10 ** (-sqnr / 20))


SIGNAL = normal(16, 3, 40)
LOGITS = normal(400, 10) + 8 * np.eye(10, dtype="f")[np.arange(400) % 10]


@pytest.mark.parametrize(
    ("sqnr", "word"), [(18, "good"), (16, "lossy"), (12, "lossy"), (10, "ruined")]
)
def test_a_plain_signal_goes_by_its_sqnr(sqnr, word):
    assert verdict(SIGNAL, with_noise(SIGNAL, sqnr)) == word


@pytest.mark.parametrize("name", ["y", "logits", "embedding"])
def test_an_output_that_is_not_a_number_is_ruined(name):
    assert verdict(LOGITS, np.where(LOGITS > 9, np.nan, LOGITS), name) == "ruined"


def test_logits_that_all_move_together_keep_their_classes():
    moved = compared(LOGITS, LOGITS + normal(400, 1, scale=5), "logits")
    assert moved.sqnr < 0 and moved.judgement().verdict == "good"


@pytest.mark.parametrize("name", ["logits", "y"])
def test_an_offset_does_not_hide_lost_classes(name):
    lost = compared(LOGITS + 500, LOGITS[::-1] + 500, name)
    assert lost.sqnr > 40 and lost.judgement().verdict == "ruined"


def test_two_logits_that_sum_to_zero_are_logits_under_any_name():
    margins = np.sign(normal(200, 1)) * 4 * np.float32([1, -1])
    assert verdict(margins, 0.7 * margins) == "lossy"
    assert verdict(margins + np.float32([4, 9]), 0.7 * (margins + np.float32([4, 9]))) == "ruined"


def test_ties_that_fall_the_other_way_cost_nothing_but_confident_flips_do():
    tied = LOGITS.copy()
    tied[:, 0] = tied[:, 1:].max(axis=1) - 0.01
    tipped = compared(softmax(tied), softmax(tied + 0.02 * (np.arange(10) == 0)))
    assert tipped.agreement.value == 0 and tipped.judgement().verdict == "good"
    swapped = np.concatenate([LOGITS[:16, ::-1], LOGITS[16:]])
    assert "3.8% of float's confident" in str(
        compared(LOGITS, swapped, "logits").judgement().readings[0]
    )


@pytest.mark.parametrize(("noise", "word"), [(0.3, "good"), (0.9, "lossy"), (1.5, "ruined")])
def test_next_token_logits_go_by_their_divergence(noise, word):
    text = "g (int64[N, T] ids) => (float[N, T, 500] y) { e = Gather(t, ids) y = MatMul(e, w) }"
    model, logits = model_from(text, t=(500, 16), w=(16, 500)), normal(4, 30, 500, scale=3) - 100
    fidelity = compared(logits, logits + normal(4, 30, 500, seed=1, scale=noise), model=model)
    assert fidelity.sqnr > 30 and fidelity.judgement().verdict == word


def test_embeddings_go_by_their_cosine():
    vectors = normal(32, 128)
    assert verdict(vectors, 0.7 * vectors, "sentence_embedding") == "good"
    assert verdict(vectors, with_noise(vectors, 9), "sentence_embedding") == "ruined"


def test_a_detector_that_never_fires_may_round_to_zero():
    quiet = sigmoid(normal(200, 1, scale=0.3) - 7)
    assert verdict(quiet, 0 * quiet) == "good"


@pytest.mark.parametrize("last", ["Relu", "Sigmoid"])
def test_small_values_that_decide_nothing_must_still_follow_floats(last):
    model = model_from(f"g (float[N, 4] x) => (y) {{ z = Gemm(x, w) y = {last}(z) }}", w=(4, 1))
    risks = np.abs(normal(200, 1, scale=0.02))
    assert verdict(risks, with_noise(risks, 25), model=model) == "good"
    assert verdict(risks, risks[::-1] / 4, model=model) == "ruined"
    assert verdict(0 * risks, 0 * risks, model=model) == "good"


def test_losing_the_few_detections_is_ruin_though_few_decisions_change():
    chances = sigmoid(normal(4000, 1) - 7)
    chances[:10] = 0.95
    assert verdict(chances, chances.clip(max=0.45)) == "ruined"


def test_classes_that_the_model_picks_itself_go_by_agreement():
    classes = np.arange(200) % 10
    changed = [np.where(np.arange(200) < count, 99, classes) for count in (4, 20, 80)]
    assert [verdict(classes, each) for each in changed] == ["good", "lossy", "ruined"]


def test_labels_count_where_the_data_has_them():
    labels, chances = np.arange(400) % 2, np.full((400, 2), 0.5, "f")
    chances += np.where(labels[:, None] == np.arange(2), 0.001, -0.001)
    assert verdict(chances, chances[:, ::-1], labels=labels) == "ruined"


@pytest.mark.parametrize("axis", [1, 2])
def test_scores_beside_boxes_are_judged_by_themselves(axis):
    rows = np.concatenate([640 * sigmoid(normal(4, 4, 50)), sigmoid(normal(4, 6, 50, seed=1))], 1)
    rows = np.moveaxis(rows, 1, axis)
    assert verdict(rows, rows + 0.001) == "good"
    rounded = compared(rows, np.round(rows / 2.5) * 2.5)
    assert rounded.sqnr > 45 and rounded.judgement().verdict == "ruined"
    assert f"at 4, 5, 6, 7, 8, 9 of axis {axis}" in str(rounded.judgement().worst)


def test_a_weak_channel_of_a_convolution_is_no_part():
    model = model_from("g (float[N, 3, 40] x) => (y) { y = Conv(x, w) }", w=(3, 3, 1))
    maps = SIGNAL * np.float32([1, 0.001, 1])[:, None]
    assert verdict(maps, with_noise(maps, 30), model=model) == "good"


TOP_K = """g (float[N, 99] s, float[N, 99, 4] b) => (float[N, 30] scores, float[N, 30, 4] boxes) {
    scores, at = TopK(s, k) rows = Unsqueeze(at, last)
    boxes = GatherND<batch_dims = 1>(b, rows) }"""
NMS = """g (float[1, 99, 4] b, float[1, 1, 99] s, float[99, 5] all) => (float[K, 5] found) {
    kept = NonMaxSuppression(b, s) at = Gather<axis = 1>(kept, two) found = Gather(all, at) }"""
SCORES, BOXES = np.linspace(0.9, 0.3, 30, dtype="f"), 640 * sigmoid(normal(30, 4))


def test_ranked_rows_are_matched_across_the_outputs_that_hold_them():
    model = model_from(TOP_K, k=np.array([30]), last=np.array([2]))
    swapped, exact = np.arange(30) ^ 1, [SCORES[None], BOXES[None]]
    fidelity = compared(exact, [SCORES[None], BOXES[None, swapped] + 0.5], model=model)
    assert fidelity.outputs["boxes"].sqnr > 50 and fidelity.judgement().verdict == "good"
    others = 640 * sigmoid(normal(1, 30, 4, seed=5))
    assert verdict(exact, [SCORES[None], others], model=model) == "ruined"


@pytest.mark.parametrize(("kept", "word"), [(28, "good"), (20, "lossy"), (0, "ruined")])
def test_suppression_may_keep_another_number_of_rows(kept, word):
    model, found = model_from(NMS, two=np.array(2)), np.c_[BOXES, SCORES]
    assert verdict(found, found[:kept][::-1], model=model) == word
    assert verdict(found[:kept], found, model=model) == word


BY_CLASS = """g (float[1, 99, 4] b, float[1, 1, 99] s, float[99, 6] all)
    => (int64[N] count, float[K, 6] found) {
    kept = NonMaxSuppression(b, s) at = Gather<axis = 1>(kept, two) found = Gather(all, at)
    count = ReduceMax<axes = [0]>(at) }"""


def test_detections_that_come_class_by_class_weigh_their_scores():
    model, count = model_from(BY_CLASS, two=np.array(2)), np.array([30])
    labels, scores = np.repeat([40, 41], [27, 3]), np.repeat([0.01, 0.9], [27, 3])
    found = np.float32(np.c_[labels, scores, BOXES])
    assert verdict([count, found], [count, found[10:]], model=model) == "good"
    assert verdict([count, found], [count, found[:27]], model=model) == "ruined"
    renamed = np.float32(np.c_[np.full(30, 40), scores, BOXES])
    assert verdict([count, found], [count, renamed], model=model) == "ruined"


def test_sounds_of_other_lengths_go_by_their_spectra():
    sound = normal(1, 20000).cumsum(axis=1) % 1 - 0.5
    assert verdict(sound, sound[:, 300:], "audio") == "good"
    assert verdict(sound, 0.1 * sound[:, 300:], "audio") == "ruined"
    assert verdict(SIGNAL, SIGNAL[..., 1:]) is None


def test_more_samples_make_a_verdict_sure():
    chances = sigmoid(normal(1000, 1, scale=9))
    few, many = (compared(chances[:count], chances[:count]).judgement() for count in (30, 1000))
    assert (few.verdict, few.is_sure, many.is_sure) == ("good", False, True)
