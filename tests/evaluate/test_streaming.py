"""A model with a state is judged on the states that it makes itself."""

import numpy as np
import pytest

import eightfold as ef
from tests.support import model_from, normal, session, sqnr


def leaky_sum():
    """The state keeps 98% of itself, so it gathers the errors of some fifty steps."""
    return model_from(
        """step (float[N, 16] x, float[N, 16] state) => (float[N, 16] y, float[N, 16] new_state) {
            added = MatMul(x, w)
            kept = Mul(state, keep)
            new_state = Add(kept, added)
            y = Identity(new_state)
        }""",
        w=normal(16, 16, scale=0.2),
        keep=np.float32(0.98),
    )


def stream(model, frames):
    run, state, calls, outputs = session(model).run, np.zeros((1, 16), "f"), [], []
    for frame in frames:
        calls.append({"x": frame, "state": state})
        y, state = run(None, calls[-1])
        outputs.append(y)
    return calls, np.array(outputs)


@pytest.fixture(scope="module")
def case():
    model, frames = leaky_sum(), normal(128, 1, 16, seed=1)
    calls, exact = stream(model, frames)
    result = ef.quantize(model, calls)
    return model, calls, result, sqnr(exact, stream(result, frames)[1])


def test_verify_gives_the_sqnr_of_the_users_own_loop(case):
    model, calls, result, in_use = case
    one_step = [[session(x).run(None, call)[0] for call in calls] for x in (model, result)]
    assert sqnr(*one_step) > in_use + 8
    assert result.verify(calls).sqnr == pytest.approx(in_use, abs=0.01)
    stacked = {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}
    assert result.verify(stacked).sqnr == pytest.approx(in_use, abs=0.01)


def test_the_check_and_tune_see_the_error_that_builds_up(case):
    model, calls, result, _ = case
    one_step = [[session(x).run(None, call)[0] for call in calls] for x in (model, result)]
    assert result.check.sqnr < sqnr(*one_step) - 5
    assert ef.tune(model, calls, min_sqnr=10).sqnr < sqnr(*one_step) - 5


def test_a_state_of_zeros_starts_a_new_stream(case):
    model, calls, result, _ = case
    starts = [call | {"state": np.zeros((1, 16), "f")} for call in calls]
    alone = [[session(x).run(None, call)[0] for call in starts] for x in (model, result)]
    assert result.verify(starts).sqnr == pytest.approx(sqnr(*alone), abs=0.01)


@pytest.mark.slow
def test_a_stream_of_decisions_is_repaired_until_its_probabilities_hold():
    model = model_from(
        """step (float[N, 16] x, float[N, 16] state) => (float[N, 1] p, float[N, 16] next_state) {
            first = MatMul(x, a)
            curved = Relu(first)
            added = MatMul(curved, b)
            kept = Mul(state, keep)
            next_state = Add(kept, added)
            logit = MatMul(next_state, c)
            p = Sigmoid(logit)
        }""",
        a=normal(16, 32, scale=0.3),
        b=(lambda b: b - b.mean(axis=0))(normal(32, 16, seed=1, scale=0.2)),
        c=normal(16, 1, seed=2, scale=1.5),
        keep=np.float32(0.9),
    )
    frames = normal(512, 1, 16, seed=3)
    frames[::64, 0, 0] *= 25
    calls, exact = stream(model, frames)
    plain = ef.quantize(model, calls, config=ef.QuantConfig(repair=False))
    assert plain.check.verdict != "good" and abs(stream(plain, frames)[1] - exact).mean() > 0.005
    repaired = ef.quantize(model, calls)
    assert repaired.check.repairs
    assert abs(stream(repaired, frames)[1] - exact).mean() < 0.005
