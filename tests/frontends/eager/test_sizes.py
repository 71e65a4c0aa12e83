"""At any size that a file accepts, it gives the module's answer."""

import numpy as np
import pytest

import eightfold as ef
from tests.frontends.eager.networks import in_torch, outputs, train
from tests.frontends.eager.snapshot import snapshot
from tests.frontends.eager.ties import WAYS
from tests.support import normal, run, sqnr

pytestmark = pytest.mark.extras

DATA = [normal(8, length, 8, seed=length) for length in (12, 16, 24)]
LENGTHS = (1, 2, 5, 8, 13, 16, 32, 33, 64, 100)


def sequence_model(nn, step):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 8)

        def forward(self, x):
            return self.last(step(self.first(x)))

    nn.seed(0)
    return Net()


def accepted(nn, model, result):
    """The lengths that the file takes. It must be right at each."""
    lengths = []
    for length in LENGTHS:
        x = 0.7 * normal(3, length, 8, seed=1)
        try:
            (actual,) = result.predict(x)
        except ef.ModelError:
            continue
        assert sqnr(outputs(nn, model, {"x": x})[0], actual) > 18, length
        lengths.append(length)
    return lengths


def windowed(x):
    return x[:, -32:] if x.shape[1] > 32 else x


def padded(x):
    missing = -x.shape[1] % 8
    return in_torch().F.pad(x, (0, 0, 0, missing)) if missing else x


@pytest.mark.parametrize(
    ("step", "lengths"),
    [
        (windowed, [1, 2, 5, 8, 13, 16, 32]),
        (lambda x: x[:, -64:] if x.shape[1] > 32 else x, [1, 2, 5, 8, 13, 16, 32]),
        (lambda x: -x if x.shape[1] == 1 else x, LENGTHS[1:]),
        (lambda x: -x if x.shape[1] % 4 else x, [8, 16, 32, 64, 100]),
        (lambda x: -x if x.shape[1] / 3 < 2 else x, LENGTHS[3:]),
        # Both sides agree in these, so the file loses no size.
        (padded, LENGTHS),
        (lambda x: x.contiguous() if x.shape[1] > 32 else x, LENGTHS),
        (lambda x: x[:, : min(x.shape[1], 32)], LENGTHS),
    ],
)
def test_a_file_fails_on_the_other_side_of_a_branch_that_matters(step, lengths):
    model = sequence_model(nn := in_torch(), step)
    assert accepted(nn, model, ef.quantize(model, DATA, effort="fast")) == list(lengths)


@pytest.mark.parametrize("target", ["litert", "openvino"])
def test_other_runtimes_fail_there_too(target):
    model = sequence_model(nn := in_torch(), lambda x: windowed(x).mean(1))
    result = ef.quantize(model, DATA, effort="fast", target=target)
    assert accepted(nn, model, result) == [1, 2, 5, 8, 13, 16, 32]


def test_a_scalar_output_is_limited_too():
    nn = in_torch()

    class Score(nn.Linear):
        def forward(self, x):
            return super().forward(windowed(x)).square().mean()

    result = ef.quantize(model := Score(8, 8), DATA, effort="fast")
    assert sqnr(outputs(nn, model, {"x": DATA[0]})[0], run(result, DATA[0])) > 30
    with pytest.raises(ef.ModelError, match="needs"):
        result.predict(normal(1, 40, 8))


def test_a_trained_file_keeps_the_limit_and_its_error_states_it():
    model = sequence_model(nn := in_torch(), windowed)
    qat = train(nn, ef.prepare_qat(model, DATA, effort="fast"), {"x": DATA[0]}, steps=1)
    result = ef.convert(qat)
    assert accepted(nn, qat, result) == [1, 2, 5, 8, 13, 16, 32]
    with pytest.raises(ef.ModelError, match=r"needs x.shape\[1\] <= 32"):
        result.predict(normal(1, 40, 8))


def test_data_on_both_sides_is_refused_with_the_line(nn):
    data = [normal(4, length, 8) for length in (8, 9, 10, 11, 12, 40)]
    with pytest.raises(ef.ModelError, match=r"(?s)test_sizes.py, line \d+.*x.shape\[1\] > 32"):
        ef.quantize(sequence_model(nn, windowed), data)


@pytest.mark.parametrize(
    "step", [lambda x: -x if x.shape[0] == 1 else x, lambda x: -x if x.shape[0] > 16 else x]
)
def test_a_branch_on_the_batch_size_is_refused(nn, step):
    with pytest.raises(ef.ModelError, match="any batch size|length of a dynamic axis"):
        ef.quantize(sequence_model(nn, step), DATA)


def test_a_loop_over_a_dynamic_axis_is_refused(nn):
    with pytest.raises(ef.ModelError, match=r"test_sizes.py, line \d+"):
        ef.quantize(sequence_model(nn, lambda x: sum(row for row in x)), DATA)


def random_module(nn, random):
    """Returns it, and whether it asks about a size."""
    edge, way = int(random.choice([6, 20, 32])), WAYS[random.integers(len(WAYS))]
    on_sizes = [
        lambda x: x[:, -edge:] if x.shape[1] > edge else x,
        lambda x: x if x.shape[1] % 2 == 0 else nn.cat([x, x[:, :1]], 1),
        lambda x: (y := x[:, :edge]) / y.shape[1] * edge,
        lambda x: nn.cat([part - part.mean(1, True) for part in x.split(32, 1)], 1),
    ]
    step = on_sizes[random.integers(len(on_sizes))] if random.random() < 0.7 else None
    order = random.permutation(4)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.shared = (nn.Linear(8, 8) for _ in range(3))
            self.kept = {}
            self.block = way(nn, self)
            twice = lambda x: x + self.shared(nn.F.relu(self.shared(x)))  # noqa: E731
            self.steps = [lambda x: self.block(x), twice, nn.F.tanh, step or nn.F.relu]

        def forward(self, x):
            for at in order:
                x = self.steps[at](x)
            return x

    return Net(), step is not None


@pytest.mark.parametrize("seed", range(8))
def test_a_random_module_gives_a_right_file_or_a_named_error_and_is_unchanged(nn, seed):
    nn.seed(seed)
    model, asks = random_module(nn, np.random.default_rng(seed))
    before, make = snapshot(model), ef.prepare_qat if seed % 2 else ef.quantize
    try:
        result, refusal = make(model, DATA, effort="fast"), ""
        result = ef.convert(result) if seed % 2 else result
    except ef.ModelError as error:
        refusal = str(error)
    assert snapshot(model) == before
    if refusal:
        assert asks and "test_sizes.py, line" in refusal
    else:
        lengths = accepted(nn, model, result)
        assert 16 in lengths and (asks or lengths == list(LENGTHS))
