"""The target for Qualcomm's NPU. The tests that need its simulator are among the extras."""

import pickle
import platform

import numpy as np
import pytest

import eightfold as ef
from tests.backends.litert.test_recurrent import layer
from tests.support import model_from, normal, residual_network, run, sqnr
from tests.support.packages import need
from tests.support.wide import WIDE, chain, delicate, transformer

IMAGES = normal(16, 3, 16, 16)


@pytest.fixture(params=[pytest.param(None, marks=pytest.mark.extras)], ids=["npu"])
def simulator():
    if platform.machine() != "x86_64":
        pytest.skip("Only x86 has the simulator.")
    need("onnxruntime_qnn")


@pytest.fixture
def no_simulator(monkeypatch):
    monkeypatch.setattr("eightfold.backends.qnn.simulator.has_simulator", lambda: False)


def assert_all_on_the_npu(result):
    assert len(result.artifact.session().partitions) == 1 and result.artifact.on_cpu() == {}
    assert not result.check.warnings or "no smaller" in result.check.warnings[0]
    plain = [x for x in result.plan.layers if x.status in ("float", "partial")]
    assert not [(x.name, x.reason) for x in plain if x.op_type not in ("Cast", "Where")]


def test_a_network_runs_in_one_partition_and_gets_no_latency(simulator, tmp_path):
    model = residual_network()
    result = ef.quantize(model, IMAGES, target="qnn")
    assert_all_on_the_npu(result)
    result.save(path := tmp_path / "npu.onnx")
    report = ef.verify(model, path, IMAGES)
    assert report.sqnr > 28 and report.cpu_nodes == {} and "simulator" in report.runtime
    assert "Latency" not in str(report) and not report.violations
    assert pickle.loads(pickle.dumps(result)).plan == result.plan


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(
    "step",
    [
        *(f"{name}(a)" for name in "HardSigmoid HardSwish Sigmoid Tanh Abs".split()),
        "PRelu(a, slopes)",
        "Sub(slopes, a)",
        "Softmax<axis = 1>(a)",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)",
        "ConvTranspose<strides = [2, 2]>(a, w)",
    ],
)
def test_each_operator_runs_on_the_npu(step, bits, simulator):
    model, data = chain(step)
    config = ef.QuantConfig(activation=ef.quanters.Auto(bits=bits), target="qnn", effort="fast")
    result = ef.quantize(model, data, config=config)
    assert_all_on_the_npu(result)
    assert sqnr(run(model, data), result.predict(data)) > (24 if bits == 8 else 45)


def test_a_transformer_runs_wholly_in_integers(simulator):
    model, data = transformer()
    result = ef.quantize(model, data, config=ef.QuantConfig(activation=WIDE, target="qnn"))
    assert_all_on_the_npu(result)
    assert result.verify(data).sqnr > 35


def test_a_mask_hides_padding_that_calibration_never_saw(simulator):
    model = model_from(
        """g (int64[N, T] ids, int64[N, T] mask) => (float[N, T, 16] y) {
            x = Gather(table, ids)  q = MatMul(x, w)
            turned = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(q, turned)
            flags = Cast<to = 9>(mask)  row = Unsqueeze(flags, axis)  fill = Where(row, zero, low)
            masked = Add(scores, fill)  p = Softmax(masked)  y = MatMul(p, x) }""",
        table=normal(50, 16) * np.geomspace(0.1, 1, 50, dtype="f")[:, None],
        w=normal(16, 16, seed=1, scale=0.2),
        axis=np.array([1]),
        zero=np.float32(0),
        low=np.float32(-np.inf),
    )
    ids = np.random.default_rng(0).integers(50, size=(32, 6))
    config = ef.QuantConfig(activation=WIDE, target="qnn")
    result = ef.quantize(model, {"ids": ids, "mask": np.ones_like(ids)}, config=config)
    assert_all_on_the_npu(result)
    padded = {"ids": ids, "mask": np.ones_like(ids) * (np.arange(6) < 3)}
    assert sqnr(run(model, padded), result.predict(padded)) > 35
    debugger = ef.QuantizationDebugger(model, padded, quantized_model=result)
    assert not [x for x in debugger.ranking() if x.sqnr < 35]


def test_equal_codes_with_other_scales_stay_apart(simulator):
    """The provider gives a shared constant one scale, which ruined MediaPipe's face landmarks."""
    model = model_from(
        """g (float[N, 8, 4, 4] x) => (float[N, 8, 4, 4] y) {
            a = Conv(x, w)  b = Tanh(a)  c = Conv(b, twice)  d = Tanh(c)  y = Conv(d, w) }""",
        w=normal(8, 8, 1, 1, scale=0.25),
        twice=normal(8, 8, 1, 1, scale=0.5),
    )
    data = normal(8, 8, 4, 4)
    result = ef.quantize(model, data, config=ef.QuantConfig(target="qnn", effort="fast"))
    assert sqnr(run(model, data), result.predict(data)) > 25


def test_repair_takes_16_bits_and_never_float(simulator):
    model, data = delicate()
    result = ef.quantize(model, data, target="qnn")
    assert_all_on_the_npu(result)
    assert result.check.verdict == "good" and "16-bit" in result.check.repairs[-1]


def test_a_recurrent_layer_is_unrolled(simulator):
    model, feeds = layer("LSTM", sizes="3, 1")
    data = ef.Feeds([feeds(3, 1, seed) for seed in range(8)])
    result = ef.quantize(model, data, target="qnn")
    assert_all_on_the_npu(result)
    assert result.verify(data).sqnr > 30


@pytest.mark.parametrize("bits", [8, 16])
def test_a_trained_module_runs_on_the_npu(bits, simulator):
    torch = need("torch")
    nn, config = torch.nn, ef.QuantConfig(activation=ef.quanters.Auto(bits=bits), target="qnn")
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    head = nn.Linear(32, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)
    model = ef.prepare_qat(nn.Sequential(*layers, *head).eval(), IMAGES, config=config)
    model.train()(torch.from_numpy(IMAGES)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    result = ef.convert(model)
    assert_all_on_the_npu(result)
    trained = model.eval()(torch.from_numpy(IMAGES)).detach().numpy()
    assert sqnr(trained, result.predict(IMAGES)) > 22


def pooled():
    return model_from(
        """g (float[N, 3, H, W] x) => (float[N, 4, 1, 1] y) {
            a = Conv(x, w)  y = GlobalAveragePool(a) }""",
        w=normal(4, 3, 3, 3),
    )


def test_sizes_come_from_the_data_and_the_stand_in_is_named(no_simulator):
    result = ef.quantize(pooled(), IMAGES, target="qnn")
    sizes = result.model.graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_value for size in sizes] == [1, 3, 16, 16]
    assert any("CPU stood in" in warning for warning in result.check.warnings)
    report = result.verify(IMAGES)
    assert report.sqnr > 20 and report.cpu_nodes is None and "not QNN" in report.runtime


def test_sizes_that_vary_are_refused(no_simulator):
    with pytest.raises(ef.ModelError, match=r"'x' is dynamic.*\(1, 3, 8, 8\).*Pad or resize"):
        ef.quantize(pooled(), [IMAGES, normal(4, 3, 8, 8)], target="qnn")


def test_an_operator_that_would_run_on_the_cpu_is_named_before_calibration(monkeypatch):
    monkeypatch.setattr("eightfold.pipeline.collect", pytest.fail)
    with pytest.raises(ef.ModelError, match=r"'b \(Atan\)'.*would run on the CPU"):
        ef.quantize(*chain("Atan(a)"), target="qnn")


def test_trained_keras_attention_stays_on_the_npu(simulator):
    keras = need("keras")
    tokens, data = keras.Input((4, 8)), normal(24, 4, 8)
    attention = keras.layers.MultiHeadAttention(2, 4, bias_initializer="random_normal")
    model = keras.Model(tokens, attention(tokens, tokens))
    config = ef.QuantConfig(activation=ef.quanters.Auto(bits=16), target="qnn")
    result = ef.convert(ef.prepare_qat(model, data, config=config))
    report = ef.verify(model, result, data)
    assert report.cpu_nodes == {} and report.sqnr > 35


def test_integer_weights_under_float_activations_stay_on_the_npu(simulator):
    config = ef.QuantConfig(target="qnn")
    config.add_name_config("conv1", activation=None, weight=ef.quanters.AUTO)
    report = ef.quantize(residual_network(), IMAGES, config=config).verify(IMAGES)
    assert report.cpu_nodes == {} and report.sqnr > 28
