import json
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters
from eightfold.arithmetic import Format
from eightfold.statistics import Extremes, Histogram, Observation
from tests.support import Graph, float_kernels, model_from, normal, residual_network, run, sqnr

PADDLE = json.loads((Path(__file__).parent / "golden" / "paddle_absmax_moving.json").read_text())
UINT8, INT8 = Format(), Format(signed=True, symmetric=True)

_random = np.random.default_rng(0)
DISTRIBUTIONS = {
    "normal": _random.standard_normal((400, 250)),
    "relu": np.maximum(_random.standard_normal((400, 250)), 0),
    "heavy tails": _random.standard_t(4, (400, 250)),
    "skewed": _random.gamma(1.5, 1e-3, (400, 250)) - 5e-4,
    "negative": -_random.exponential(300, (400, 250)),
}


@pytest.fixture(params=DISTRIBUTIONS)
def values(request):
    return DISTRIBUTIONS[request.param].astype(np.float32)


def streamed(batches):
    batches = [np.asarray(batch, np.float32) for batch in batches]
    return Observation(
        *(reduce(state.merge, map(state.of, batches)) for state in (Extremes, Histogram))
    )


def chosen(quanter, values, format=UINT8):
    """The range from batches of unequal sizes."""
    return quanter.choose_range(streamed(np.split(values, [1, 30, 100, 350])), format)


def squared_error(values, low, high, format):
    low, high, steps = min(low, 0), max(high, 0), 2**format.bits - 1
    if format.symmetric:
        scale, zero = max(-low, high) / (steps // 2), steps // 2 + 1
    else:
        scale, zero = (high - low) / steps, round(-low / (high - low) * steps)
    restored = (np.clip(np.round(values / scale) + zero, 0, steps) - zero) * scale
    return np.mean((restored - values) ** 2)


def test_min_max(values):
    assert chosen(quanters.MinMax(), values) == (values.min(), values.max())


def test_average_min_max_weighs_samples_not_batches(values):
    expected = values.min(axis=1).mean(), values.max(axis=1).mean()
    assert chosen(quanters.AverageMinMax(), values) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rate", [0, 0.5, 0.9])
def test_moving_average_is_an_exponential_average_corrected_for_its_start(rate):
    batches = normal(700, 1, 8)
    average = np.zeros(2)
    for step, batch in enumerate(batches, 1):
        average = rate * average + (1 - rate) * np.array([batch.min(), batch.max()], float)
        if step in (1, 5, 700):
            found = quanters.MovingAverage(moving_rate=rate).choose_range(
                streamed(batches[:step]), UINT8
            )
            assert found == pytest.approx(average / (1 - rate**step))


@pytest.mark.parametrize(("upper", "lower"), [(99.9, None), (90, 25), (100, None)])
def test_percentile_is_numpys_to_within_a_few_bins(values, upper, lower):
    expected = np.percentile(values, [100 - upper if lower is None else lower, upper])
    found = chosen(quanters.Percentile(upper, lower), values)
    assert found == pytest.approx(expected, abs=float(np.abs(values).max()) / 500)


@pytest.mark.parametrize("format", [UINT8, INT8, Format(bits=4)], ids=str)
def test_mse_is_as_good_as_a_search_on_the_values_themselves(values, format):
    values, shares = values[:360, :25], np.linspace(0.1, 1, 19)
    best = min(
        squared_error(values, values.min() * below, values.max() * above, format)
        for below in shares
        for above in shares
    )
    assert squared_error(values, *chosen(quanters.MSE(), values, format), format) < 1.06 * best


def test_mse_clips_weights_row_by_row():
    rows, int4 = normal(6, 512) * np.float32(4) ** np.arange(6)[:, None], Format(4, True, True)
    for row, low, high in zip(rows, *quanters.MSE().choose_weight_ranges(rows, int4), strict=True):
        errors = [squared_error(row, low * s, high * s, int4) for s in (1, 0.8, 1.25)]
        assert errors[0] == min(errors)


def divergence(magnitudes, bound, levels):
    """TensorRT's measure, with eight bins to a level."""
    bins = 8 * levels
    kept = np.histogram(magnitudes, bins, (0, bound))[0].astype(float)
    p = np.histogram(np.minimum(magnitudes, bound), bins, (0, bound))[0]
    filled = (p > 0).reshape(levels, 8)
    q = np.repeat(kept.reshape(levels, 8).sum(1) / np.maximum(filled.sum(1), 1), 8)
    return np.sum(p[p > 0] * np.log(p[p > 0] / np.maximum(q[p > 0], 1e-4))) / p.sum()


def test_entropy_is_near_the_least_divergence_of_the_values_themselves(values):
    format, magnitudes = Format(bits=4), np.abs(values[values != 0])
    levels = 8 if values.min() < 0 < values.max() else 16
    bounds = np.linspace(0.05, 1, 40) * magnitudes.max()
    least = min(divergence(magnitudes, bound, levels) for bound in bounds)
    low, high = chosen(quanters.Entropy(), values, format)
    assert divergence(magnitudes, max(-low, high), levels) < 1.25 * least


def test_entropy_clips_a_lone_outlier_and_keeps_a_uniform_range():
    uniform = np.random.default_rng(0).uniform(-3, 3, (400, 250)).astype(np.float32)
    assert chosen(quanters.Entropy(), uniform) == pytest.approx((-3, 3), rel=0.01)
    spiked = normal(400, 250)
    spiked[0, 0] = 40
    assert 3 < chosen(quanters.Entropy(), spiked)[1] < 8


OBSERVERS = [
    quanters.MinMax(),
    quanters.AverageMinMax(),
    quanters.MovingAverage(),
    quanters.Percentile(99.9),
    quanters.MSE(),
    quanters.Entropy(),
]


@pytest.mark.parametrize("observer", OBSERVERS, ids=repr)
@pytest.mark.parametrize("constant", [0, 1e-35, 3, -1e30])
def test_a_constant_tensor_keeps_its_value(observer, constant):
    low, high = chosen(observer, np.full((400, 4), constant, np.float32))
    assert max(abs(low), abs(high)) == pytest.approx(abs(constant), rel=0.01, abs=1e-9)


def product():
    return model_from("m (float[N, 250] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=(250, 8))


@pytest.mark.parametrize("observer", OBSERVERS, ids=repr)
def test_the_file_holds_the_range_that_the_observer_chose(observer):
    batches = np.split(DISTRIBUTIONS["heavy tails"].astype(np.float32), 8)
    config = ef.QuantConfig(activation=observer, effort="fast")
    low, high = observer.choose_range(streamed(batches), UINT8)
    result = ef.quantize(product(), iter(batches), config=config)
    assert Graph(result).scale("y") == pytest.approx((high - low) / 255, rel=1e-5)


@pytest.mark.parametrize("observer", OBSERVERS, ids=repr)
def test_each_observer_quantizes_a_whole_network_and_its_weights(observer):
    model, x = residual_network(), normal(32, 3, 16, 16)
    result = ef.quantize(model, x, config=ef.QuantConfig(observer, observer))
    assert float_kernels(result) == 0
    assert sqnr(run(model, x), run(result, x)) > 20


@pytest.mark.parametrize("golden", PADDLE["runs"], ids=lambda run: f"{run['bit_length']} bits")
def test_paddles_moving_scale_after_each_batch(golden):
    quanter = quanters.FakeQuanterWithAbsMaxObserver(golden["moving_rate"], golden["bit_length"])
    steps = golden["train_steps"]
    for count, step in enumerate(steps, 1):
        seen = streamed([step["input"]] for step in steps[:count])
        assert quanter.choose_range(seen, INT8) == pytest.approx((-step["scale"], step["scale"]))


@pytest.mark.parametrize(
    ("quanter", "bound"),
    [
        (quanters.FakeQuanterWithAbsMaxObserver(), PADDLE["runs"][0]["eval_step"]["scale"]),
        (quanters.AbsmaxObserver(), PADDLE["absmax_observer"]["final_scale"]),
    ],
    ids=repr,
)
def test_paddles_scale_reaches_the_file(quanter, bound):
    model = model_from("m (float[N, 6] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(6, 4))
    batches = [np.array([step["input"]]) for step in PADDLE["runs"][0]["train_steps"]]
    result = ef.quantize(model, batches, config=ef.QuantConfig(quanter, quanter))
    assert Graph(result).scale("y") == pytest.approx(bound / 127)


@dataclass(frozen=True)
class ShareOfPeak(quanters.QuanterFactory):
    share: float = 0.5

    def choose_range(self, seen, format):
        return self.share * seen.low, self.share * seen.high


class PlainShareOfPeak(quanters.QuanterFactory):
    def __init__(self, share):
        self.share = share

    choose_range = ShareOfPeak.choose_range


@pytest.mark.parametrize("own", [ShareOfPeak(0.25), PlainShareOfPeak(0.25)], ids=repr)
def test_a_users_own_quanter_sets_activations_and_weights(own):
    x, model = normal(8, 250), product()
    config = ef.QuantConfig(own, own, target="tensorrt", effort="fast")
    graph = Graph(ef.quantize(model, x, config=config))
    peaks = np.abs(Graph(model).constants["w"]).max(axis=0)
    assert graph.scale("y") == pytest.approx(np.abs(x).max() / 4 / 127)
    assert graph.scale("y", 1) == pytest.approx(peaks / 4 / 127)


def test_a_users_range_that_is_not_finite_is_refused():
    with pytest.raises(ef.EightfoldError, match=r"ShareOfPeak.*chose nan"):
        ef.quantize(product(), normal(8, 250), config=ef.QuantConfig(ShareOfPeak(np.nan)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quanters.MinMax(bits=9), "2 to 8 bits"),
        (lambda: quanters.MinMax(per_channel="yes"), "true or false"),
        (lambda: quanters.MinMax(block_size=48), "power of two"),
        (lambda: quanters.MovingAverage(moving_rate=1), "moving_rate"),
        (lambda: quanters.MovingAverage(moving_rate="0.9"), "moving_rate"),
        (lambda: quanters.Percentile(0.9999), "percentile <= 100"),
        (lambda: quanters.Percentile(101), "percentile <= 100"),
        (lambda: quanters.Percentile("99"), "percentile <= 100"),
        (lambda: quanters.FixedRange(1, 1), "low below"),
        (lambda: quanters.FixedRange(0, None), "low below"),
        (lambda: quanters.FakeQuanterWithAbsMaxObserver(bit_length=1), "2 to 8 bits"),
    ],
)
def test_a_bad_setting_is_refused(make, message):
    with pytest.raises(ef.EightfoldError, match=message):
        make()


def test_quanters_are_values():
    assert repr(quanters.Percentile(99.9, bits=4)) == "Percentile(bits=4, percentile=99.9)"
    assert len({quanters.MSE(), quanters.MSE(), quanters.MSE(bits=4), quanters.MinMax()}) == 3
