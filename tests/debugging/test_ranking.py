import numpy as np
import pytest

import eightfold as ef
from eightfold.evaluate.switched_model import SwitchedModel
from eightfold.quanters import AUTO, Auto, Dynamic, FixedRange
from tests.debugging.cases import IMAGES, chain, debugged, encoder, planted, rescaled, sentences
from tests.support import model_from, normal, run, sqnr

FAULTS = {
    "coarse weights": {"weight": Auto(bits=4)},
    "clipped weights": {"weight": FixedRange(-0.03, 0.03)},
    "coarse activations": {"activation": Auto(bits=4)},
    "narrow range": {"activation": FixedRange(-0.5, 0.5)},
    "wide range": {"activation": FixedRange(-200, 200)},
}


def fidelity(model, result, data=IMAGES):
    return sqnr(run(model, data), run(result, data))


@pytest.mark.parametrize(("layer", "target"), [("c1", None), ("c3", "openvino"), ("head", None)])
@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.slow
def test_a_fault_ranks_first_is_named_and_is_mended_by_its_config(cause, layer, target):
    faulty = planted(layer, target=target or "onnxruntime", **FAULTS[cause])
    debugger = debugged(data=IMAGES[:8], quantized_model=faulty)
    first, *others = debugger.ranking()
    assert (first.name, first.cause, first.alarm) == (layer, cause, True)
    assert not any(finding.alarm for finding in others)
    assert debugger.suggested_config() == first.config
    assert fidelity(chain(), ef.quantize(chain(), IMAGES, config=first.config)) > 30


@pytest.mark.parametrize(
    ("layer", "cause"), [("embed", "coarse weights"), ("down", "narrow range")]
)
def test_faults_in_an_encoder(layer, cause):
    faulty = planted(layer, encoder(), sentences(), **FAULTS[cause])
    first = debugged(encoder(), sentences(), quantized_model=faulty.model).ranking()[0]
    assert (first.name, first.cause) == (layer, cause)


@pytest.mark.parametrize(
    ("scale", "factor", "cause"),
    [
        (lambda graph: graph.feeder("c3").input[1], 40, "wide range"),
        (lambda graph: graph.feeder("c3").input[1], 0.1, "narrow range"),
        (lambda graph: graph.feeder("c2", 1).input[1], 1.3, "clipped weights"),
    ],
)
def test_a_scale_edited_in_the_file_is_blamed_on_its_layer(scale, factor, cause):
    edited = rescaled(ef.quantize(chain(), IMAGES), scale, factor)
    first = debugged(quantized_model=edited).ranking()[0]
    assert (first.name, first.cause) == ("c2", cause)
    assert fidelity(chain(), ef.quantize(chain(), IMAGES, config=first.config)) > 30


def test_the_ranking_follows_the_output_and_not_the_local_error():
    model = model_from(
        """m (float[N, 32] x) => (y) {
            loud = Gemm(x, w1)
            faint = Gemm(x, w2)
            y = Sum(loud, faint)
        }""",
        w1=(32, 32),
        w2=normal(32, 32, scale=1e-4),
    )
    data, config = normal(16, 32), ef.QuantConfig()
    config.add_name_config("loud", AUTO, Auto(bits=5))
    config.add_name_config("faint", AUTO, Auto(bits=2))
    debugger = debugged(model, data, config=config)
    loud, faint = debugger.ranking()
    assert debugger.layer_statistics["faint"]["sqnr"] < debugger.layer_statistics["loud"]["sqnr"]
    assert (loud.name, loud.alarm, faint.alarm) == ("loud", True, False)
    assert loud.score + faint.score == pytest.approx(1)
    assert loud.sqnr == pytest.approx(debugger.model_statistics["sqnr"], abs=0.3)
    assert loud.weight_sqnr < loud.activation_sqnr - 10


@pytest.mark.parametrize(
    "config",
    [
        ef.QuantConfig(),
        ef.QuantConfig(effort="high"),
        ef.QuantConfig(Dynamic()),
        ef.QuantConfig(None),
        ef.QuantConfig(integer_io=True, target="onnxruntime-avx2"),
        ef.QuantConfig(target="tensorrt", float16=True),
    ],
    ids=["default", "high", "dynamic", "weights only", "integer io", "float16"],
)
def test_a_healthy_file_raises_no_alarm_on_unseen_data(config):
    file = ef.quantize(chain(), normal(64, 3, 8, 8, seed=1), config=config).model
    debugger = debugged(quantized_model=file)
    assert debugger.verdict().healthy
    assert not any("float model" in note for note in debugger.verdict().notes)
    assert {"c1", "c2", "c3", "head"} <= {x.name for x in debugger.ranking() if x.score > 0.001}


def test_data_outside_the_calibrated_range():
    first = debugged(data=IMAGES * 4, quantized_model=ef.quantize(chain(), IMAGES)).ranking()[0]
    assert first.alarm
    assert "outside the calibrated range" in first.diagnosis


def test_one_rare_sample_is_not_missed():
    data = normal(100, 3, 8, 8, seed=1) * 0.8
    data[77] *= 30
    first = debugged(data=data, quantized_model=ef.quantize(chain(), IMAGES)).ranking()[0]
    assert (first.cause, first.alarm) == ("narrow range", True)


def test_an_outlier_channel():
    model = chain(outlier=200)
    first = debugged(model, config=ef.QuantConfig(effort="fast")).ranking()[0]
    assert (first.name, first.alarm) == ("c2", True)
    assert "outlier channel: channel 5" in first.diagnosis
    assert fidelity(model, ef.quantize(model, IMAGES, config=first.config)) > 30


def test_per_tensor_weights_with_unlike_channels():
    model = model_from(
        "m (float[N, 16] x) => (y) { a = Gemm(x, w) b = Neg(a) y = Div(b, g) }", **_uneven()
    )
    data = normal(16, 16)
    first = debugged(model, data, config=ef.QuantConfig(weight=Auto(per_channel=False))).ranking()[
        0
    ]
    assert first.cause == "per-tensor weights"
    assert fidelity(model, ef.quantize(model, data, config=first.config), data) > 30


def _uneven():
    gain = np.array([100] + [1] * 15, np.float32)
    return {"w": normal(16, 16) * gain, "g": gain}


def test_scores_that_collapse_beside_boxes_are_flagged():
    model = model_from(
        """m (float[N, 3, 8, 8] x) => (y) {
            boxes = Conv(x, w1)
            logits = Conv(x, w2)
            scores = Sigmoid(logits)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        w1=normal(4, 3, 1, 1, scale=100),
        w2=(2, 3, 1, 1),
    )
    debugger = debugged(model, quantized_model=planted("y", model, integer_io=True))
    first, verdict = debugger.ranking()[0], debugger.verdict()
    assert debugger.model_statistics["sqnr"] > 30
    assert not verdict.healthy
    assert "collapsed to a constant at 4, 5 of axis 1" in verdict.notes[0]
    assert (first.cause, first.alarm) == ("unlike ranges", True)
    mended = ef.quantize(model, IMAGES, config=first.config.replace(integer_io=False))
    assert sqnr(run(model, IMAGES)[:, 4:], run(mended, IMAGES)[:, 4:]) > 30


def test_the_ranking_takes_far_less_than_an_evaluation_for_each_layer(monkeypatch):
    depth, data = 40, normal(64, 8)
    body = " ".join(f"g{i} = Gemm(t{i}, w{i}) t{i + 1} = Tanh(g{i})" for i in range(depth))
    weights = {f"w{i}": (8, 8) for i in range(depth)}
    debugger = debugged(model_from(f"m (float[N, 8] t0) => (t{depth}) {{{body}}}", **weights), data)
    runs, original = [], SwitchedModel._run
    monkeypatch.setattr(SwitchedModel, "_run", lambda *given: runs.append(1) or original(*given))
    assert len(debugger.ranking()) == depth
    assert len(runs) < depth * len(data) / 5


def test_hard_activations_and_control_flow():
    model = model_from(
        """m (float[N, 3, 8, 8] x) => (float[N, 8, H, W] y) {
            a = Conv(x, w1)
            swish = HardSwish(a)
            b = Conv(swish, w2)
            gate = HardSigmoid(b)
            c = Conv(gate, w3)
            y = If(yes) <
                then_branch = t () => (float[N, 8, H, W] u) { u = Neg(c) },
                else_branch = e () => (float[N, 8, H, W] v) { v = Abs(c) }
            >
        }""".replace(
            "y = If(yes)", "top = ReduceMax<keepdims = 0>(x) yes = Greater(top, z) y = If(yes)"
        ),
        w1=(8, 3, 3, 3),
        w2=(8, 8, 1, 1),
        w3=(8, 8, 1, 1),
        z=np.float32(0),
    )
    debugger = debugged(model, quantized_model=planted("b", model, weight=Auto(bits=3)).model)
    assert debugger.ranking()[0].name == "b"
    assert not any("float model" in note for note in debugger.verdict().notes)


def test_the_rounding_before_a_rewritten_stem_is_charged_to_the_stem():
    model = model_from(
        """g (float[N, 3, 96, 96] x) => (float[N, 4, 47, 47] y) {
            stem = Conv<strides = [2, 2]>(x, w)
            y = Conv(stem, v)
        }""",
        w=(16, 3, 3, 3),
        v=(4, 16, 1, 1),
    )
    x = normal(2, 3, 96, 96)
    result = ef.quantize(model, x)
    assert "stem/rows" in {layer.name for layer in result.plan.layers}
    debugger = ef.QuantizationDebugger(model, 3 * x, quantized_model=result)
    assert [finding.name for finding in debugger.ranking()] == ["stem", "y"]
