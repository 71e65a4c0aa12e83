"""No file for a target with pair-safe weights can overflow the 16-bit sums of x86 without VNNI."""

from dataclasses import replace

import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters
from eightfold.placement.target import Target
from tests.support import Graph, model_from, normal, run, sqnr

X = normal(32, 6, 5, 5)
FIXED = quanters.FixedRange(-0.2, 0.2)
PADDLES = [quanters.AbsmaxObserver(), quanters.FakeQuanterWithAbsMaxObserver()]
QUANTERS = [*PADDLES, FIXED, quanters.MinMax(per_channel=False), quanters.MSE()]
TARGETS = ["onnxruntime", pytest.param("openvino", marks=pytest.mark.extras)]


def uniform(*shape):
    """Evenly spread weights, of which a quarter of all pairs would overflow at full scale."""
    return np.random.default_rng(0).uniform(-0.2, 0.2, shape).astype("f")


def network():
    text = """m (float[N, 6, 5, 5] x) => (float[N, 8] y) {
        conv = Conv(x, w0)  odd = Conv(conv, w1)  flat = Flatten(odd)  y = Gemm(flat, w2) }"""
    return model_from(text, w0=uniform(7, 6, 3, 3), w1=uniform(8, 7, 2, 2), w2=uniform(32, 8))


def largest_pair(result):
    """Of the products that the kernels add in 16 bits: neighbours, input channels innermost."""
    graph, sums = Graph(result), []
    for name, node in graph.nodes.items():
        if node.op_type in ("Conv", "Gemm", "MatMul") and result.plan.weight_site(name):
            codes = graph.codes(name).astype(int)
            is_transposed = any(x.name == "transB" and x.i for x in node.attribute)
            codes = codes if node.op_type == "Conv" or is_transposed else codes.T
            rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1)
            # An odd number of channels may be padded, which makes a pair of any two neighbours.
            sums.append(np.abs(rows[:, :-1] + rows[:, 1:])[:, :: 2 - codes.shape[1] % 2].max())
    return max(sums)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("effort", ["fast", "high"])
@pytest.mark.parametrize("weight", QUANTERS, ids=repr)
def test_no_quanter_gives_pairs_that_overflow(weight, effort, target):
    config = ef.QuantConfig(weight=weight, target=target, effort=effort, repair=False)
    result = ef.quantize(network(), X, config=config)
    assert 110 < largest_pair(result) <= 128
    assert sqnr(run(network(), X), result.predict(X)[0]) > 28


def test_a_fixed_range_is_kept_in_7_bits():
    config = ef.QuantConfig(weight=quanters.FixedRange(-0.1, 0.1), effort="fast")
    graph = Graph(ef.quantize(network(), X, config=config))
    np.testing.assert_allclose(graph.scale("conv", 1), 0.1 / 63, rtol=1e-6)
    assert np.abs(graph.codes("conv")).max() == 63


@pytest.mark.parametrize("weight", [*PADDLES, FIXED], ids=repr)
def test_a_target_that_cannot_saturate_keeps_all_8_bits(weight):
    config = ef.QuantConfig(weight=weight, target="tensorrt", effort="fast")
    assert np.abs(Graph(ef.quantize(network(), X, config=config)).codes("conv")).max() == 127


def in_keras(config):
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv2D(7, 3), keras.layers.Conv2D(8, 2), keras.layers.Flatten()
    model = keras.Sequential([keras.Input((5, 5, 6)), *layers, keras.layers.Dense(8)])
    qat = ef.prepare_qat(model, x := np.moveaxis(X, 1, -1), config=config)
    qat.compile("sgd", "mse")
    qat.fit(x, normal(32, 8), verbose=0)
    return qat, x, qat.predict(x, verbose=0)


def in_torch(config):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(6, 7, 3), nn.Conv2d(7, 8, 2), nn.Flatten(), nn.Linear(32, 8))
    qat = ef.prepare_qat(model, X, config=config)
    qat(torch.from_numpy(X)).square().mean().backward()
    torch.optim.SGD(qat.parameters(), 0.1).step()
    return qat, X, qat.eval()(torch.from_numpy(X)).detach().numpy()


def in_paddle(config):
    import paddle
    from paddle import nn

    from eightfold.compat.paddle_quantization import QAT

    paddle.seed(0)
    model = nn.Sequential(nn.Conv2D(6, 7, 3), nn.Conv2D(7, 8, 2), nn.Flatten(), nn.Linear(32, 8))
    qat = QAT(config).quantize(model)
    qat(paddle.to_tensor(X)).square().mean().backward()
    paddle.optimizer.SGD(0.1, qat.parameters()).step()
    qat.eval()
    return qat, X, qat(paddle.to_tensor(X)).numpy()


TRAINERS = [
    pytest.param(in_keras, marks=pytest.mark.keras),
    pytest.param(in_torch, marks=pytest.mark.extras),
    pytest.param(in_paddle, marks=pytest.mark.extras),
]


@pytest.mark.parametrize("train", TRAINERS)
@pytest.mark.parametrize("weight", [*PADDLES, FIXED], ids=repr)
def test_training_simulates_the_safe_weights_that_ship(weight, train):
    qat, x, trained = train(ef.QuantConfig(weight=weight, repair=False))
    result = ef.convert(qat)
    assert 110 < largest_pair(result) <= 128
    assert sqnr(trained, run(result, x)) > 50


@pytest.mark.parametrize("train", TRAINERS)
def test_a_model_that_was_trained_at_unsafe_scales_is_refused(train, monkeypatch):
    """A stored QAT model brings its own formats, which need not be pair-safe."""
    own = Target.weight_format
    with monkeypatch.context() as patch:
        patch.setattr(Target, "weight_format", lambda *x: replace(own(*x), pair_safe=False))
        qat, _, _ = train(ef.QuantConfig(weight=PADDLES[0], repair=False))
    with pytest.raises(ef.ModelError, match="overflow 16 bits.*prepare_qat"):
        ef.convert(qat)
