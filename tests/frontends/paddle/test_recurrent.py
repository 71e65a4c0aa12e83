"""LSTM, GRU and SimpleRNN, live and saved, become ONNX's recurrent operators and quantize."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import as_proto, normal, run_all, sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras
paddle = need("paddle")
nn = paddle.nn

DATA = normal(24, 6, 16)
LAYERS = {
    "LSTM": lambda **options: nn.LSTM(16, 32, **options),
    "GRU": lambda **options: nn.GRU(16, 32, **options),
    "RNN": lambda **options: nn.SimpleRNN(16, 32, activation="relu", **options),
}


class Tagger(nn.Layer):
    def __init__(self, kind, **options):
        super().__init__()
        paddle.seed(0)
        self.rnn = LAYERS[kind](**options)
        self.head = nn.Linear(32 * self.rnn.num_directions, 8)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


class Stateful(Tagger):
    """Takes lengths and a first state, and runs time first."""

    def forward(self, x, lengths, start):
        start = start.transpose([1, 0, 2])
        states = (start, start * 2) if self.rnn.mode == "LSTM" else start
        y, ends = self.rnn(x.transpose([1, 0, 2]), states, lengths)
        return self.head(y).transpose([1, 0, 2]), paddle.utils.flatten(ends)[-1].sum(0)


def stateful_feeds(count, steps, seed):
    lengths = np.random.default_rng(seed).integers(1, steps + 1, count)
    x, start = normal(count, steps, 16, seed=seed), normal(count, 4, 32, seed=seed, scale=0.5)
    return {"x": x, "lengths": lengths, "start": start}


def quantized_recurrent_layers(result):
    """The operators of the recurrent nodes that read no float weights."""
    graph = as_proto(result).graph
    floats = {x.name for x in graph.initializer if x.data_type == onnx.TensorProto.FLOAT}
    kinds = [x.op_type for x in graph.node if not floats.intersection(x.input[1:3])]
    return [x.removeprefix("DynamicQuantize") for x in kinds if x.endswith(tuple(LAYERS))]


def in_eval_mode(model, *arrays):
    model.eval()
    return [y.numpy() for y in paddle.utils.flatten(model(*map(paddle.to_tensor, arrays)))]


@pytest.mark.parametrize(("kind", "has_run"), [("LSTM", False), ("LSTM", True), ("GRU", False)])
def test_a_live_layer_quantizes_and_stays_as_it_was(kind, has_run):
    model, twin = (Tagger(kind, num_layers=2, dropout=0.3) for _ in range(2))
    if has_run:
        model(paddle.to_tensor(DATA))
    result, unseen = ef.quantize(model, DATA, effort="fast"), normal(5, 6, 16, seed=1)
    assert quantized_recurrent_layers(result) == [kind] * 2
    assert model.rnn.training
    (expected,) = in_eval_mode(twin, unseen)
    np.testing.assert_array_equal(in_eval_mode(model, unseen)[0], expected)
    assert sqnr(expected, result.predict(unseen)[0]) > 25
    # The kernel reads a list of its own, which must still be the parameters that train.
    model.train()
    model(paddle.to_tensor(DATA)).sum().backward()
    paddle.optimizer.SGD(0.1, model.rnn.parameters()).step()
    assert sqnr(expected, in_eval_mode(model, unseen)[0]) < 20


@pytest.mark.parametrize("kind", LAYERS)
def test_states_and_lengths_at_any_length(kind):
    model = Stateful(kind, num_layers=2, direction="bidirect", time_major=True)
    data = [stateful_feeds(8, steps, steps) for steps in (4, 7)]
    result, unseen = ef.quantize(model, data, effort="fast"), stateful_feeds(3, 11, 0)
    assert quantized_recurrent_layers(result) == [kind] * 2
    pairs = zip(in_eval_mode(model, *unseen.values()), run_all(result, unseen), strict=True)
    assert min(sqnr(*pair) for pair in pairs) > 25


@pytest.mark.parametrize("kind", LAYERS)
def test_training_goes_through_a_recurrent_layer(kind):
    model, x = Tagger(kind, direction="bidirect"), paddle.to_tensor(DATA)
    (before,) = in_eval_mode(model, DATA)
    trained = ef.prepare_qat(model, DATA)
    optimizer = paddle.optimizer.Adam(1e-2, parameters=trained.parameters())
    trained.train()
    for _ in range(3):
        nn.functional.mse_loss(trained(x), x[..., :8]).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert not np.allclose(trained.rnn.weight_hh_l0.numpy(), model.rnn.weight_hh_l0.numpy())
    np.testing.assert_array_equal(in_eval_mode(model, DATA)[0], before)
    assert sqnr(in_eval_mode(trained, DATA)[0], ef.convert(trained).predict(DATA)[0]) > 30
