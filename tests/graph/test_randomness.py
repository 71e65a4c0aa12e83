"""Fixed draws: the same on every run, and still of the operator's own distribution."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from eightfold.graph.randomness import random_nodes, repeatable
from eightfold.graph.session import Session
from eightfold.graph.storage import read_onnx
from tests.support import model_from, residual_network

ONES = {"x": np.ones((40, 500), np.float32)}
CONSTANTS = {"quarter": np.float32(0.25), "yes": np.array(True), "three": np.int64(3)}


def opened(body, outputs="y", opset=17):
    return read_onnx(model_from(f"m (float[N, T] x) => ({outputs}) {{{body}}}", opset, **CONSTANTS))


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean = 2.0, scale = 3.0>(x)", 2, 3),
        ("y = RandomNormal<shape = [40, 500], seed = 1.0>()", 0, 1),
        ("y = RandomUniformLike<low = -1.0, high = 3.0, dtype = 11>(x)", 1, 4 / 12**0.5),
        ("y = RandomUniform<shape = [20000, 1]>()", 0.5, 1 / 12**0.5),
        ("h = Cast<to = 10>(x) y = RandomNormalLike(h)", 0, 1),
        ("p = Mul(x, quarter) y = Bernoulli(p)", 0.25, (3 / 16) ** 0.5),
        ("y = Dropout(x, quarter, yes)", 1, (1 / 3) ** 0.5),
        ("z, y = Dropout(x, quarter, yes)", 0.75, (3 / 16) ** 0.5),
    ],
)
def test_draws_repeat_and_keep_their_distribution(body, mean, deviation):
    model = opened(body)
    (real,), session = Session(model)(ONES), Session(repeatable(model))
    (first,), (second,), (third,) = session(ONES), session(ONES), Session(repeatable(model))(ONES)
    assert np.array_equal(first, second) and np.array_equal(first, third)
    assert (first.shape, first.dtype) == (real.shape, real.dtype)
    assert first.astype(float).mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert first.astype(float).std() == pytest.approx(deviation, rel=0.03)
    assert len(random_nodes(model)) == 1 and not random_nodes(repeatable(model))


def test_classes_are_drawn_by_their_probabilities():
    session = Session(repeatable(opened("y = Multinomial<sample_size = 5000>(x)")))
    feeds = {"x": np.log(np.float32([[0.1, 0.2, 0.7], [0.5, 0.4, 0.1]]))}
    (classes,) = session(feeds)
    assert classes.dtype == np.int32 and np.array_equal(classes, session(feeds)[0])
    shares = [np.bincount(row) / 5000 for row in classes]
    np.testing.assert_allclose(shares, np.exp(feeds["x"]), atol=0.02)


@pytest.mark.parametrize("opset", [9, 17])
def test_two_nodes_draw_apart_and_a_longer_row_keeps_its_first_draws(opset):
    model = opened("y = RandomNormalLike(x) z = RandomNormalLike(x)", "float[N, T] y, z", opset)
    session = Session(repeatable(model))
    y, z = session(ONES)
    assert abs(np.corrcoef(y.ravel(), z.ravel())[0, 1]) < 0.03
    for length in (0, 7):
        assert np.array_equal(session({"x": ONES["x"][:, :length]})[0], y[:, :length])


def test_each_turn_of_a_loop_draws_anew():
    model = opened(
        """y = Loop(three, yes) <body = b (int64 i, bool go) => (bool on, float[N, T] draw) {
            on = Identity(go)
            draw = RandomNormalLike(x)
        }>"""
    )
    session = Session(repeatable(model))
    (turns,) = session(ONES)
    assert np.array_equal(turns, session(ONES)[0])
    assert np.abs(np.corrcoef(turns.reshape(3, -1)) - np.eye(3)).max() < 0.05


def test_a_function_that_draws_is_fixed_too():
    text = """<ir_version: 9, opset_import: ["": 17, "own": 1]>
        m (float[N, T] x) => (float[N, T] y) { y = own.Noise(x) }
        <domain: "own", opset_import: ["": 17]> Noise (a) => (b) { b = RandomNormalLike(a) }"""
    session = Session(repeatable(read_onnx(onnx.parser.parse_model(text))))
    assert np.array_equal(session(ONES)[0], session(ONES)[0])


def test_a_model_that_draws_nothing_is_returned_itself():
    inference = opened("no = Constant<value = bool {0}>() y = Dropout(x, quarter, no)")
    for model in (ir.from_proto(residual_network()), inference, opened("y = Dropout(x)")):
        assert repeatable(model) is model
