"""A detector that never fired in calibration still fires, with the float model's probability."""

import numpy as np
import pytest

import eightfold as ef
from eightfold import quanters
from tests.support import float_kernels, model_from, normal, run
from tests.support.litert import ends, operators
from tests.support.packages import need

pytestmark = pytest.mark.filterwarnings("ignore::eightfold.EightfoldWarning")

# The inputs of both lie within -1..1, so only the logits and the probabilities are new.
QUIET = np.random.default_rng(0).uniform(-1, 1, (64, 256)).astype("f")
WORD = np.sign(normal(1, 256, seed=1))
CLIPS = WORD * np.linspace(-1, 1, 21, dtype="f")[:, None]
# The first logit goes from -18 to 6 over `CLIPS`, and stays below -4 over `QUIET`.
WEIGHTS, BIAS = np.c_[WORD.T * 12 / 256, np.zeros(256)].astype("f"), np.float32([-6, 0])

LOGITS = "z = Gemm(x, w, b)"
MAP = "image = Reshape(x, pixel) z = Conv(image, k, b)"
HEADS = {
    "sigmoid": f"{LOGITS} y = Sigmoid(z)",
    "softmax": f"{LOGITS} y = Softmax(z)",
    "hard sigmoid": f"{LOGITS} y = HardSigmoid(z)",
    "reshaped": f"{MAP} f = Flatten(z) p = Sigmoid(f) y = Reshape(p, row)",
    "transposed": f"{MAP} t = Transpose<perm = [0, 2, 3, 1]>(z) p = Softmax(t) y = Flatten(p)",
    "pooled": f"{MAP} m = GlobalAveragePool(z) f = Flatten(m) y = Softmax(f)",
    "joined before": f"{LOGITS} o = Gemm(x, small) j = Concat<axis = 1>(z, o) y = Softmax(j)",
    "joined after": f"{LOGITS} p = Sigmoid(z) q = Softmax(z) y = Concat<axis = 1>(p, q)",
    "beside values": f"{LOGITS} p = Sigmoid(z) o = Gemm(x, small) y = Concat<axis = 1>(p, o)",
    "bias apart": "r = Reshape(x, tokens) m = MatMul(r, w) z = Add(m, b) y = Sigmoid(z)",
    "temperature": f"{MAP} m = GlobalAveragePool(z) t = Mul(m, half) y = Sigmoid(t)",
    "rectified": f"{MAP} r = Relu(z) m = GlobalAveragePool(r) f = Flatten(m) y = Softmax(f)",
    "scaled after": f"{LOGITS} p = Sigmoid(z) y = Mul(p, half)",
    "product": f"{LOGITS} p = Sigmoid(z) q = Softmax(z) y = Mul(p, q)",
}
TARGETS = [
    *("litert-micro", "litert", "onnxruntime", "onnxruntime-avx2", "tensorrt"),
    pytest.param("openvino", marks=pytest.mark.extras),
]


def detector(body, bias=BIAS, weights=WEIGHTS):
    return model_from(
        f"g (float[N, 256] x) => (y) {{ {body} }}",
        w=weights,
        b=bias,
        k=weights.T.reshape(-1, 256, 1, 1).copy(),
        small=normal(256, 2, seed=2, scale=0.001),
        half=np.float32(0.5),
        pixel=np.array([-1, 256, 1, 1]),
        row=np.array([-1, 1, 2]),
        tokens=np.array([-1, 1, 256]),
    )


def answers(result, clips=CLIPS):
    """As real numbers, also from a file with integer ends."""
    if not result.config.integer_io:
        return result.predict(clips)[0]
    sites = [site for site in result.plan.sites if site.kind == "output"]
    first, last = (next(x for x in sites if x.tensor == name) for name in "xy")
    codes = np.rint(clips / first.scale) + first.zero_point
    codes = codes.clip(first.format.lowest, first.format.highest).astype(first.format.storage)
    return (result.predict(codes)[0].astype("f") - last.zero_point) * last.scale


def span_of(result, tensor):
    (site,) = (site for site in result.plan.sites if site.tensor == tensor)
    codes = np.array([site.format.lowest, site.format.highest]) - int(site.zero_point)
    return codes * site.scale


@pytest.mark.parametrize("target", ["litert-micro", "litert", "onnxruntime"])
@pytest.mark.parametrize("head", HEADS)
def test_it_fires_however_the_head_is_spelled(head, target):
    model = detector(HEADS[head])
    result = ef.quantize(model, QUIET, target=target)
    np.testing.assert_allclose(answers(result), run(model, CLIPS), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["fast", "default", "high"])
@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_it_fires_on_every_target(target, integer_io, effort):
    config = ef.QuantConfig(target=target, integer_io=integer_io, effort=effort)
    for model in map(detector, (HEADS["reshaped"], HEADS["transposed"])):
        found = answers(ef.quantize(model, QUIET, config=config))
        np.testing.assert_allclose(found, run(model, CLIPS), atol=0.03)


@pytest.mark.parametrize(
    ("sign", "bias"), [(1, [-6, 0]), (1, [14, 20]), (-1, [6, 0]), (-1, [-14, -20])]
)
def test_a_class_takes_over_by_rising_or_because_the_other_falls(sign, bias):
    model = detector(HEADS["softmax"], np.float32(bias), sign * WEIGHTS)
    result = ef.quantize(model, QUIET, target="litert")
    np.testing.assert_allclose(answers(result), run(model, CLIPS), atol=0.03)


@pytest.mark.parametrize(
    ("body", "grid"),
    [
        *((HEADS[x], (1 / 256, -128)) for x in ("sigmoid", "softmax", "reshaped", "joined after")),
        (f"{LOGITS} y = Tanh(z)", (1 / 128, 0)),
    ],
)
def test_a_micro_file_ends_on_its_kernels_grid(body, grid):
    result = ef.quantize(detector(body), QUIET, target="litert-micro")
    assert ends(result)[1]["y"]["quantization"] == grid and not operators(result)["QUANTIZE"]
    assert answers(result)[-1].flat[0] > 0.98


def test_a_confident_classifier_keeps_its_range():
    model = detector(HEADS["softmax"], np.zeros(4, "f"), normal(256, 4, seed=3))
    logits = QUIET @ normal(256, 4, seed=3)
    found = span_of(ef.quantize(model, QUIET, target="litert"), "z")
    np.testing.assert_allclose(found, [logits.min(), logits.max()], atol=0.2)


@pytest.mark.parametrize(
    "body",
    [
        "z = Gemm(x, small) gate = Sigmoid(z) y = Mul(z, gate)",
        "z = Gemm(x, small) gate = Sigmoid(z) t = Transpose(small) y = Gemm(gate, t)",
        "z = Gemm(x, small) y = Tanh(z)",
    ],
)
def test_gates_and_a_float_tanh_keep_their_calibrated_range(body):
    result = ef.quantize(detector(body), QUIET, target="litert", effort="fast")
    assert np.abs(span_of(result, "z")).max() < 0.05


def test_a_range_that_the_user_chose_stays():
    model = detector(HEADS["sigmoid"])
    config = ef.QuantConfig(quanters.MinMax(), target="litert-micro")
    result = ef.quantize(model, QUIET, config=config)
    assert span_of(result, "z")[1] < 0.1 and span_of(result, "y")[1] == pytest.approx(0.5)
    config = ef.QuantConfig(target="litert-micro")
    config.add_name_config("y", activation=quanters.FixedRange(-8, 1))
    result = ef.quantize(model, QUIET, config=config)
    np.testing.assert_allclose(span_of(result, "z"), [-8, 1], atol=0.03)


def assert_fires(qat):
    found = answers(ef.convert(qat))[:, 0]
    np.testing.assert_allclose(found, run(detector(HEADS["sigmoid"]), CLIPS)[:, 0], atol=0.03)


@pytest.mark.extras
@pytest.mark.parametrize("target", ["litert-micro", "litert"])
@pytest.mark.parametrize("head", ["Sigmoid", "Softmax"])
def test_it_fires_after_training_on_quiet_clips_in_pytorch(head, target):
    torch = need("torch")
    layer = torch.nn.Linear(256, 2)
    layer.load_state_dict({"weight": torch.tensor(WEIGHTS.T), "bias": torch.tensor(BIAS)})
    last = torch.nn.Sigmoid() if head == "Sigmoid" else torch.nn.Softmax(1)
    qat = ef.prepare_qat(torch.nn.Sequential(layer, last), QUIET, target=target).train()
    for _ in range(300):
        qat(torch.tensor(QUIET))
    assert_fires(qat.eval())


@pytest.mark.keras
@pytest.mark.parametrize("target", ["litert-micro", "litert"])
@pytest.mark.parametrize("head", ["sigmoid", "softmax"])
def test_it_fires_after_training_on_quiet_clips_in_keras(head, target):
    keras = need("keras")
    model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(2, head)])
    model.set_weights([WEIGHTS, BIAS])
    config = ef.QuantConfig(quanters.Auto(moving_rate=0.5), target=target)
    qat = ef.prepare_qat(model, QUIET, config=config)
    for _ in range(8):
        qat(QUIET, training=True)
    assert_fires(qat)


@pytest.mark.parametrize("are_bins", [True, False])
def test_a_softmax_over_bins_is_decoded_in_float(are_bins):
    bins = np.arange(8, dtype="f") if are_bins else normal(8)
    model = model_from(
        """g (float[N, 16, 4, 4] x) => (y) { z = Conv(x, w) p = Softmax<axis = 1>(z)
        t = Transpose<perm = [0, 1, 3, 2]>(p) y = Conv(t, bins) }""",
        w=(8, 16, 1, 1),
        bins=bins.reshape(1, 8, 1, 1),
    )
    assert float_kernels(ef.quantize(model, normal(16, 16, 4, 4), effort="fast")) == are_bins
