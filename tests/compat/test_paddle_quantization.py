"""Paddle's QAT and PTQ flows, with Eightfold's imports."""

import numpy as np
import pytest

import eightfold as ef
from eightfold.compat.paddle_quantization import PTQ, QAT, QuantConfig
from eightfold.compat.paddle_quantization.observers import AbsmaxObserver
from eightfold.compat.paddle_quantization.quanters import FakeQuanterWithAbsMaxObserver
from tests.frontends.eager.networks import (
    IMAGES,
    in_paddle,
    made,
    outputs,
    residual,
    steps_apart,
    unit,
)
from tests.support import Graph, float_kernels, run_all, sqnr

pytestmark = pytest.mark.extras

QUANTER, SAFE = FakeQuanterWithAbsMaxObserver(moving_rate=0.9), {"target": "onnxruntime-avx2"}


@pytest.fixture(scope="module")
def nn():
    return in_paddle()


@pytest.fixture(scope="module")
def paddle(nn):
    import paddle

    return paddle


def test_qat_from_scratch_has_the_float_models_gradients(nn, paddle):
    def largest_gradient(model):
        model(paddle.to_tensor(IMAGES)).square().mean().backward()
        return max(float(x.grad.abs().max()) for x in model.parameters() if x.grad is not None)

    nn.seed(0)
    model = nn.Sequential(*(unit(nn, 3, 3, 3, nn.ReLU()) for _ in range(6)))
    for block in model:
        block[0].weight.set_value(0.3 * block[0].weight)
    with pytest.warns(ef.EightfoldWarning, match="6 batch normalizations have no statistics"):
        ef.prepare_qat(model, IMAGES, effort="fast")
    qat = QAT(QuantConfig(activation=QUANTER, weight=QUANTER)).quantize(model)
    assert largest_gradient(qat) == pytest.approx(largest_gradient(model), rel=0.5)


def test_a_static_layer_keeps_the_settings_of_its_first_pass(nn, paddle):
    class Scaled(nn.Linear):
        def forward(self, x, factor=1):
            return super().forward(x) * factor

    model = paddle.jit.to_static(Scaled(8, 4), full_graph=True)
    qat = QAT(QuantConfig(activation=QUANTER, weight=QUANTER, **SAFE)).quantize(model)
    trained = qat(paddle.to_tensor(IMAGES), factor=-3).numpy()
    assert steps_apart([trained], run_all(ef.convert(qat), IMAGES)) < 1


def test_qat_needs_no_data_and_tracks_paddles_scale(nn, paddle):
    model, feeds = made(nn, residual)
    flow = QAT(QuantConfig(activation=QUANTER, weight=QUANTER, **SAFE))
    qat = flow.quantize(model)
    with pytest.raises(ef.DataError, match="has not run yet"):
        ef.convert(qat)
    qat.train()
    optimizer, accumulated, weight = paddle.optimizer.SGD(0.01, qat.parameters()), 1, 1
    for batch in np.split(IMAGES, 4):
        qat(paddle.to_tensor(batch)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        accumulated, weight = 0.9 * accumulated + np.abs(batch).max(), 0.9 * weight + 1
    assert not np.array_equal(qat.head.weight.numpy(), model.head.weight.numpy())
    converted = flow.convert(qat)
    assert qat.training and not converted.training and type(converted) is type(model)
    result = ef.convert(converted)
    assert Graph(result).scale("stem.0") == pytest.approx(accumulated / weight / 127, rel=1e-5)
    assert steps_apart(outputs(nn, converted, feeds), run_all(result, feeds)) < 1
    assert float_kernels(result) == 0

    resumed = flow.quantize(model)
    resumed.set_state_dict(qat.state_dict())
    np.testing.assert_array_equal(outputs(nn, resumed, feeds), outputs(nn, converted, feeds))


def test_ptq_calibrates_on_forward_passes(nn, paddle):
    model, feeds = made(nn, residual)
    flow = PTQ(QuantConfig(activation=AbsmaxObserver(), weight=AbsmaxObserver(), **SAFE))
    observed = flow.quantize(model)
    for batch in np.split(IMAGES, 4):
        np.testing.assert_array_equal(*(outputs(nn, x, {"x": batch}) for x in (observed, model)))
    converted = flow.convert(observed)
    result = ef.convert(observed)
    assert result.model == ef.convert(converted).model and float_kernels(result) == 0
    assert Graph(result).scale("stem.0") == pytest.approx(np.abs(IMAGES).max() / 127, rel=1e-5)
    assert 20 < sqnr(outputs(nn, model, feeds), outputs(nn, converted, feeds)) < 60


def test_rules_by_layer_full_name_and_type(nn):
    model, feeds = made(nn, residual)
    config = QuantConfig(activation=None, weight=None)
    config.add_layer_config([model.head], activation=QUANTER, weight=QUANTER)
    config.add_name_config([model.stem[0].full_name()], activation=QUANTER, weight=QUANTER)
    assert nn.Linear in config.default_qat_layer_mapping and "Global config" in str(config)
    qat = QAT(config).quantize(model, inplace=True)
    outputs(nn, model, feeds)
    sites = ef.convert(qat).plan.sites
    assert qat is model and {x.layer for x in sites if x.kind == "weight"} == {"stem.0", "head"}
    config = QuantConfig(activation=None, weight=None)
    config.add_type_config([nn.Conv3D], activation=QUANTER)
    with pytest.raises(ef.ConfigError, match="Conv3D' matches nothing"):
        QAT(config).quantize(made(nn, residual)[0])


def test_paddles_own_trainer_and_its_older_normalization(nn, paddle, tmp_path):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm(4, act="relu"), nn.Flatten(), nn.Linear(144, 5)
    qat = QAT(QuantConfig()).quantize(nn.Sequential(*layers))
    trainer = paddle.Model(qat)
    trainer.prepare(paddle.optimizer.SGD(0.01, qat.parameters()), nn.CrossEntropyLoss())
    trainer.fit(paddle.io.TensorDataset([IMAGES, np.arange(32)[:, None] % 5]), None, 8, verbose=0)
    qat.eval()
    result = ef.convert(qat)
    assert steps_apart(outputs(nn, qat, {"x": IMAGES}), run_all(result, IMAGES)) < 1
    assert float_kernels(result) == 0
    with pytest.raises(ef.ModelError, match="eightfold.convert"):
        paddle.jit.save(qat, str(tmp_path / "model"), [paddle.to_tensor(IMAGES)])
