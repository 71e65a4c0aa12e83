import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters
from tests.algorithms.networks import NORMS, OUTLIERS, block, fidelity, tokens, two_convolutions
from tests.support import Graph, float_kernels, model_from, normal, run, run_all, sqnr
from tests.support.replay import replayed

IMAGES, UNSEEN = normal(32, 8, 12, 12), normal(8, 8, 12, 12, seed=5)
ONE_WIDE_CHANNEL = np.where(np.arange(16) == 5, 80, 1).astype(np.float32)


def added_nodes(model, result):
    new = (node for name, node in Graph(result).nodes.items() if name not in Graph(model).nodes)
    return [node.op_type for node in new if "Linear" not in node.op_type]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("residual", "added"), [("x", []), ("norm", ["Mul"])])
def test_outliers_are_smoothed_and_folded_unless_something_else_reads_them(norm, residual, added):
    model, unseen = block(norm, residual), tokens(8, 20, seed=1)
    result, expected = ef.quantize(model, tokens()), run(model, unseen)
    assert fidelity(model, tokens(), unseen, effort="fast") < 22
    assert sqnr(expected, run(result, unseen)) > 33
    assert added_nodes(model, result) == added
    assert float_kernels(result) == 0
    assert sqnr(expected, run(replayed(model, result), unseen)) > 100
    assert set(Graph(model).nodes) - {"y", "sum"} <= {layer.name for layer in result.plan.layers}


def test_even_channels_are_left_alone():
    model = model_from(
        "f (float[N, T, 32] x) => (float[N, T, 32] y) { y = MatMul(x, w) }", w=(32, 32)
    )
    assert added_nodes(model, ef.quantize(model, tokens())) == []


def test_a_range_that_the_user_chose_is_kept():
    model = block()
    result = ef.quantize(model, tokens(), config=ef.QuantConfig(quanters.FixedRange(-255, 255)))
    assert Graph(result).scale("up") == 2
    np.testing.assert_array_equal(Graph(result).constants["gamma"], OUTLIERS)


def test_weights_whose_range_the_user_chose_are_not_rescaled():
    model = block(residual="norm")
    config = ef.QuantConfig(weight=quanters.FixedRange(-1, 1), repair=False)
    result = ef.quantize(model, tokens(), config=config)
    assert added_nodes(model, result) == []


def test_saved_statistics_smooth_as_the_data_does():
    model = block(residual="norm")
    from_statistics = ef.quantize(model, statistics=ef.collect_statistics(model, tokens()))
    assert from_statistics.model == ef.quantize(model, tokens()).model


@pytest.mark.parametrize("effort", ["default", "high"])
def test_a_shared_weight_is_smoothed_once_and_stays_tied(effort):
    model = model_from(
        """f (float[N, T, 32] x) => (float[N, T, 32] second) {
            a = LayerNormalization(x, gamma)
            first = MatMul(a, w)
            b = LayerNormalization(first, gamma)
            second = MatMul(b, w)
        }""",
        gamma=OUTLIERS,
        w=normal(32, 32, scale=0.2) / OUTLIERS[:, None],
    )
    result = ef.quantize(model, tokens(), effort=effort)
    graph, unseen = Graph(result), tokens(seed=1)
    assert graph.feeder("first", 1).input[0] == graph.feeder("second", 1).input[0]
    assert sqnr(run(model, unseen), run(result, unseen)) > 29


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize(
    ("between", "groups"),
    [("Relu(conv1)", 1), ("MaxPool<kernel_shape = [2, 2]>(relu)", 4), ("LeakyRelu(conv1)", 16)],
)
@pytest.mark.parametrize("effort", ["default", "high"])
def test_a_wide_channel_between_convolutions_is_mended(between, groups, target, effort):
    model = two_convolutions(ONE_WIDE_CHANNEL, between, groups)
    config = ef.QuantConfig(target=target, repair=False)
    plain, mended = (ef.quantize(model, IMAGES, config=config, effort=e) for e in ("fast", effort))
    expected = run(model, UNSEEN)
    assert sqnr(expected, plain.predict(UNSEEN)[0]) < 20
    assert sqnr(expected, mended.predict(UNSEEN)[0]) > 28
    assert sqnr(expected, run(replayed(model, mended), UNSEEN)) > 100


@pytest.mark.parametrize("groups", [1, 16])
def test_equalization_rescues_weights_with_one_scale(groups):
    model = two_convolutions(np.geomspace(0.02, 20, 16, dtype=np.float32), groups=groups)
    weight = quanters.Auto(per_channel=False)
    assert fidelity(model, IMAGES, UNSEEN, weight=weight) < 12
    assert fidelity(model, IMAGES, UNSEEN, weight=weight, effort="high") > 25


def test_no_gain_changes_what_a_clip_does():
    gains = np.where(np.arange(16) < 2, 8, 0.1).astype(np.float32)
    model = two_convolutions(gains, "Clip(conv1, zero, six)")
    high = ef.quantize(model, IMAGES, effort="high")
    assert sqnr(run(model, IMAGES), run(replayed(model, high), IMAGES)) > 100
    assert sqnr(run(model, UNSEEN), run(high, UNSEEN)) > fidelity(model, IMAGES, UNSEEN) + 6


def test_dead_channels_and_zero_weights_do_no_harm():
    model = model_from(
        """f (float[N, T, 32] x) => (float[N, T, 4] y) {
            a = LayerNormalization(x, gamma)
            b = MatMul(a, w)
            c = MatMul(b, zeros)
            d = MatMul(b, v)
            y = Add(c, d)
        }""",
        gamma=OUTLIERS * (np.arange(32) < 10),
        w=normal(32, 8) / OUTLIERS[:, None],
        zeros=np.zeros((8, 4), np.float32),
        v=(8, 4),
    )
    assert fidelity(model, tokens(), tokens(seed=1), effort="high") > 27


def bursting(count, seed):
    """Each sample drives two channels of its own far out, and channel 0 is always wide."""
    random = np.random.default_rng(seed)
    x = np.abs(normal(count, 12, 256, seed=seed, scale=0.1)) ** 3 * 20
    for sample in x:
        sample[0, random.integers(1, 256, 2)] = random.uniform(5, 10, 2)
    x[:, :, 0] = normal(count, 12, seed=seed + 1, scale=30)
    return x


def test_channels_that_calibration_never_saw_fire_keep_room_to():
    weights = normal(256, 16)
    weights[0] /= 100
    model = model_from(
        "f (float[N, T, 256] x) => (float[N, T, 16] y) { y = MatMul(x, w) }", w=weights
    )
    seen, unseen = bursting(8, seed=0), bursting(32, seed=7)
    assert fidelity(model, seen, unseen) > fidelity(model, seen, unseen, effort="fast") + 3


def test_bursts_are_told_apart_by_sample_however_the_samples_are_batched_and_padded():
    model = model_from(
        """f (float[N, T, 256] x, int64[N, T] attention_mask) => (float[N, T, 16] y) {
            y = MatMul(x, w)
        }""",
        w=(256, 16),
    )
    x, lengths = bursting(6, seed=0), np.array([12, 3, 7, 12, 1, 9])
    mask = (np.arange(12) < lengths[:, None]).astype(np.int64)
    padded = ef.collect_statistics(model, [{"x": x, "attention_mask": mask}])
    peaks = np.array([sample[:n].max(axis=0) for sample, n in zip(x, lengths, strict=True)])
    np.testing.assert_array_equal(padded.moments["y"].highs, np.sort(peaks, axis=0)[:-3:-1])


def test_raw_features_of_unlike_scales_survive():
    units = np.float32([1, 3e3, 1, 100, 1, 1, 0.1, 1])
    model = model_from(
        "f (float[N, 8] x) => (float[N, 4] y) { a = Gemm(x, w) b = Relu(a) y = Gemm(b, v) }",
        w=normal(8, 32) / units[:, None],
        v=(32, 4),
    )
    seen, unseen = normal(100, 8) * units, normal(100, 8, seed=1) * units
    assert fidelity(model, seen, unseen, effort="fast") < 10
    assert fidelity(model, seen, unseen) > 28


@pytest.mark.parametrize("count", [1, 2])
def test_too_few_values_to_judge_a_channel_leave_it_alone(count):
    model = block(residual="norm")
    result = ef.quantize(model, tokens(count, length=1), config=ef.QuantConfig(repair=False))
    assert added_nodes(model, result) == []


def test_gains_for_one_reader_of_a_shared_weight_do_not_cost_the_other():
    text = """f (float[N, 32] x) => (first, second) {
        a = Mul(x, wide)  first = Gemm(a, w)  b = Tanh(x)  second = Gemm(b, w) }"""
    wide = np.where(np.arange(32) == 3, 1000, 1).astype("f")
    model, x = model_from(text, wide=wide, w=normal(32, 32) / wide[:, None] ** 0.5), normal(256, 32)
    result = ef.quantize(model, x)
    assert sqnr(run_all(model, x)[1], run_all(result, x)[1]) > 35


def test_gains_are_not_folded_into_one_output_that_an_add_broadcasts():
    text = "f (float[N, 9, 16] x) => (y) { a = MatMul(x, one) b = Add(a, wide) y = MatMul(b, w) }"
    w = normal(16, 16) / ONE_WIDE_CHANNEL[:, None]
    model, x = model_from(text, one=(16, 1), wide=ONE_WIDE_CHANNEL * 4, w=w), normal(32, 9, 16)
    result = ef.quantize(model, x, config=ef.QuantConfig(repair=False))
    assert added_nodes(model, result) == ["Mul"]
    assert sqnr(run(model, x), run(result, x)) > 30
