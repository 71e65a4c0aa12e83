"""16-bit activations with 8-bit weights, in LiteRT and in tflite-micro."""

import numpy as np
import pytest

import eightfold as ef
from tests.backends.litert.test_recurrent import CELLS, layer
from tests.support import model_from, normal, residual_network, run, run_all, sqnr
from tests.support.litert import interpreter, operators, run_lite
from tests.support.wide import WIDE, chain, delicate, transformer

pytestmark = pytest.mark.slow

TARGETS = ["litert", "litert-micro"]


def layer_types(result):
    nodes = interpreter(result, xnnpack=False)._get_ops_details()
    return [x["operand_types"] for x in nodes if x["op_name"] in ("CONV_2D", "FULLY_CONNECTED")]


def float_operators(result):
    nodes = interpreter(result, xnnpack=False)._get_ops_details()
    kinds = {x["op_name"] for x in nodes if np.float32 in x["result_types"]}
    return kinds - {"DEQUANTIZE"}


@pytest.mark.parametrize("target", TARGETS)
def test_a_whole_model_gains_from_16_bits_and_opens_again(target, tmp_path):
    model, data = residual_network(), normal(32, 3, 16, 16)
    narrow = ef.quantize(model, data, config=ef.QuantConfig(target=target, integer_io=True))
    result = ef.quantize(model, data, config=ef.QuantConfig(activation=WIDE, target=target))
    assert all(types == [np.int16, np.int8, np.int64] for types in layer_types(result))
    result.save(path := tmp_path / "wide.tflite")
    report = ef.verify(model, path, data)
    assert report.sqnr > narrow.verify(data).sqnr + 3
    assert not (report.violations or report.float_layers or float_operators(result))
    assert len(ef.QuantizationDebugger(model, data, quantized_model=path).ranking()) >= 4


@pytest.mark.parametrize("target", TARGETS)
def test_a_rule_gives_one_layer_16_bits(target):
    model, data, config = residual_network(), normal(32, 3, 16, 16), ef.QuantConfig(target=target)
    config.add_name_config("conv1", activation=WIDE, weight=ef.AUTO)
    result = ef.quantize(model, data, config=config)
    assert [types[0] for types in layer_types(result)[:3]] == [np.int8, np.int16, np.int8]
    assert sqnr(run(model, data), result.predict(data)) > 30


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "step",
    [
        *(f"{name}(a)" for name in "HardSigmoid HardSwish LeakyRelu Relu Sigmoid Tanh".split()),
        "Softmax<axis = 1>(a)",
        "Concat<axis = 2>(a, a)",
        "AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(a)",
        "MaxPool<kernel_shape = [2, 2]>(a)",
        "GlobalAveragePool(a)",
        "ConvTranspose<strides = [2, 2]>(a, w)",
        "Mul(a, a)",
    ],
)
def test_each_operator_keeps_its_16_bits(step, target):
    model, data = chain(step)
    config = ef.QuantConfig(activation=WIDE, target=target, repair=False)
    result = ef.quantize(model, data, config=config)
    assert not float_operators(result) and not result.artifact.violations()
    assert sqnr(run(model, data), result.predict(data)) > 60


@pytest.mark.parametrize("target", TARGETS)
def test_a_small_transformer_runs_wholly_in_integers(target):
    model, data = transformer()
    result = ef.quantize(model, data, config=ef.QuantConfig(activation=WIDE, target=target))
    assert not float_operators(result)
    assert sqnr(run(model, data), result.predict(data)) > 35


def test_repair_and_tune_take_16_bits_where_float_is_forbidden():
    model, data = delicate()
    plain = ef.quantize(model, data, config=ef.QuantConfig(target="litert-micro", repair=False))
    with pytest.warns(ef.EightfoldWarning, match="16-bit integers at 'x', 'y'"):
        result = ef.quantize(model, data, target="litert-micro")
    assert plain.check.verdict == "ruined" and result.check.verdict == "good"
    assert any("16-bit activations" in change for change in result.check.repairs)
    assert sqnr(run(model, data), result.predict(data)) > 30
    tuned = ef.tune(model, data, config=ef.QuantConfig(target="litert-micro"), min_sqnr=30)
    assert tuned.met_budget and any(np.int16 in types for types in layer_types(tuned))


def test_repair_tries_16_bits_before_float():
    model, data = delicate()
    result = ef.quantize(model, data, target="litert")
    assert result.check.verdict == "good" and not float_operators(result)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("kind", "more"), CELLS)
def test_a_microcontroller_runs_a_sequence_in_integers(kind, more, direction):
    model, feeds = layer(kind, more, direction, sizes="5, 1")
    data = [feeds(5, 1, seed) for seed in range(24)]
    result = ef.quantize(model, ef.Feeds(data), target="litert-micro")
    assert not float_operators(result) and "WHILE" not in operators(result)
    for exact, ours in zip(run_all(model, data[0]), result.predict(data[0]), strict=True):
        assert sqnr(exact, ours) > 35


def test_the_steps_of_a_long_sequence_share_their_weights():
    model = model_from(
        "g (float[20, 1, 64] x) => (float[1, 1, 192] h) "
        "{ all, h = LSTM<hidden_size = 192>(x, w, r) }",
        w=normal(1, 768, 64, scale=0.1),
        r=normal(1, 768, 192, seed=1, scale=0.05),
    )
    data = ef.Feeds([{"x": normal(20, 1, 64, seed=seed)} for seed in range(8)])
    report = ef.quantize(model, data, target="litert-micro").verify(data)
    assert report.sqnr > 30 and report.firmware_bytes["flash"] < 0.35 * model.ByteSize()


@pytest.mark.parametrize(("kind", "more"), CELLS)
def test_a_states_codes_feed_straight_back_and_do_not_drift(kind, more):
    model, feeds = layer(kind, more, sizes="1, 1", outputs="h, c" if kind == "LSTM" else "h")
    names, calls = [x.name for x in model.graph.output], [feeds(1, 1)]
    for seed in range(200):
        states = zip(names, run_all(model, calls[-1]), strict=True)
        calls.append({"x": normal(1, 1, 10, seed=seed), **{f"{k}0": x for k, x in states}})
    result = ef.quantize(model, ef.Feeds(calls), target="litert-micro")
    runner = interpreter(result).get_signature_runner()
    scales = {k: x["quantization"] for k, x in runner.get_input_details().items()}
    assert all(x["quantization"] == scales[f"{k}0"] for k, x in runner.get_output_details().items())

    def encoded(call):
        return {k: np.rint(x / scales[k][0]).astype(np.int16) for k, x in call.items()}

    state = {}
    for call in calls[:-1]:
        state = {f"{k}0": x for k, x in run_lite(result, encoded(call) | state).items()}
    assert sqnr(calls[-1]["h0"], state["h0"] * scales["h0"][0]) > 30
