"""Recurrent layers keep their weights as integers, and an LSTM can compute on them."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.quanters import Auto, MinMax
from tests.support import Graph, kernels, model_from, normal, run_all, sqnr

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X = normal(20, 8, 47)


def recurrent(kind="LSTM", directions=1, before="Identity", outputs="y, h"):
    way = "bidirectional" if directions == 2 else "forward"
    return model_from(
        f"""m (float[T, N, 47] x) => (float[{directions}, N, 96] h) {{
            a = {before}(x)
            [cell] {outputs} = {kind}<hidden_size = 96, direction = "{way}">(a, w, r, b)
        }}""",
        w=normal(directions, GATES[kind] * 96, 47, seed=1, scale=0.1),
        r=normal(directions, GATES[kind] * 96, 96, seed=2, scale=0.05),
        b=normal(directions, 2 * GATES[kind] * 96, seed=3, scale=0.1),
    )


def fidelity(model, result):
    return sqnr(run_all(model, X), run_all(result, X))


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("kind", GATES)
def test_the_weights_are_integers_that_the_runtime_unpacks_once(kind, directions):
    model = recurrent(kind, directions)
    result = ef.quantize(model)
    onnx.checker.check_model(result.model, full_check=True)
    assert kernels(result) == {kind: 1} and not any(x.domain for x in result.model.graph.node)
    assert result.model.ByteSize() < 0.32 * model.ByteSize() and fidelity(model, result) > 35
    assert "stored as integers" in result.plan.float_layers["cell"]


@pytest.mark.parametrize(
    "weight", [Auto(), MinMax(per_channel=False), MinMax(symmetric=False)], ids=repr
)
@pytest.mark.parametrize("directions", [1, 2])
def test_contrib_ops_gives_the_integer_lstm(directions, weight):
    model = recurrent(directions=directions)
    result = ef.quantize(model, config=ef.QuantConfig(weight=weight, contrib_ops=True))
    assert kernels(result) == {"DynamicQuantizeLSTM": 1} and not result.plan.float_layers
    assert fidelity(model, result) > 28


def test_the_integer_lstm_cannot_saturate():
    result = ef.quantize(recurrent(directions=2), config=ef.QuantConfig(contrib_ops=True))
    constants = Graph(result).constants
    odd, even = (constants[f"{name}/codes"].astype(int) for name in "wr")
    assert np.abs(odd[..., 1:] + odd[..., :-1]).max() <= 128
    assert np.abs(even[..., ::2] + even[..., 1::2]).max() <= 128


def test_a_source_with_the_runtimes_own_operators_gets_it_unasked():
    assert "DynamicQuantizeLSTM" in kernels(ef.quantize(recurrent(before="com.microsoft.Gelu")))


def test_a_weight_only_rule_keeps_to_standard_operators():
    result = ef.quantize(recurrent(), config=ef.QuantConfig(None, contrib_ops=True))
    assert kernels(result) == {"LSTM": 1}


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_other_targets_leave_recurrent_weights_in_float(target):
    with pytest.raises(ef.ConfigError, match="reads a recurrent layer's weights only as floats"):
        ef.quantize(recurrent(), config=ef.QuantConfig(target=target, contrib_ops=True))


@pytest.mark.parametrize("outputs", ["y, h", '"", h'])
@pytest.mark.parametrize("contrib_ops", [False, True])
def test_the_debugger_finds_coarse_recurrent_weights(contrib_ops, outputs):
    config = ef.QuantConfig(contrib_ops=contrib_ops)
    config.add_name_config("cell", activation=ef.AUTO, weight=MinMax(bits=2))
    (finding,) = ef.QuantizationDebugger(recurrent(outputs=outputs), X, config=config).ranking()
    assert finding.name == "cell" and finding.alarm and finding.cause == "coarse weights"
    assert fidelity(recurrent(), ef.quantize(recurrent(), X, config=finding.config)) > 28


def test_the_setting_is_saved(tmp_path):
    config = ef.QuantConfig(contrib_ops=True)
    config.save(tmp_path / "config.toml")
    assert ef.QuantConfig.load(tmp_path / "config.toml") == config != ef.QuantConfig()
