"""Activations between convolutions stay in integers, however an exporter spelled them."""

import pytest

import eightfold as ef
from tests.algorithms.activations import IN_INTEGERS, NEAR_MISSES, between_convolutions
from tests.support import Graph, float_kernels, kernels, normal, run, sqnr
from tests.support.replay import replayed

X = normal(16, 16, 12, 12)


@pytest.mark.parametrize("pads", [0, 1])
@pytest.mark.parametrize("name", IN_INTEGERS)
def test_no_tensor_leaves_integers(name, pads):
    model = between_convolutions(IN_INTEGERS[name], pads)
    result = ef.quantize(model, X)
    counts = kernels(result)
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 1)
    assert not result.plan.float_layers and sqnr(run(model, X), run(result, X)) > 28


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "tensorrt"])
@pytest.mark.parametrize("name", IN_INTEGERS | NEAR_MISSES)
def test_the_function_is_kept_far_beyond_the_calibrated_range(name, target):
    model = between_convolutions((IN_INTEGERS | NEAR_MISSES)[name], pads=1)
    result = ef.quantize(model, X, target=target)
    assert sqnr(run(model, 20 * X), run(replayed(model, result), 20 * X)) > 90
    assert sqnr(run(model, X), run(result, X)) > 25


@pytest.mark.parametrize("name", ["Paddle's", "PRelu", "a line for each channel"])
def test_saved_statistics_serve_the_new_spelling(name):
    model = between_convolutions(IN_INTEGERS[name])
    result = ef.quantize(model, statistics=ef.collect_statistics(model, X))
    assert kernels(result)["DequantizeLinear"] == 1 and sqnr(run(model, X), run(result, X)) > 28


def test_a_rule_keeps_its_node_as_it_was_written():
    config = ef.QuantConfig()
    config.add_name_config("a")
    result = ef.quantize(between_convolutions(IN_INTEGERS["PRelu"]), X, config=config)
    assert Graph(result).nodes["a"].op_type == "PRelu" and not float_kernels(result)


@pytest.mark.parametrize("name", ["Paddle's", "a steep PRelu", "a line"])
def test_the_debugger_finds_each_layers_original(name):
    debugger = ef.QuantizationDebugger(between_convolutions(IN_INTEGERS[name]), X)
    debugger.run()
    assert debugger.verdict().healthy and not debugger.verdict().notes
    assert min(debugger.layer_statistics[layer]["weight_sqnr"] for layer in "cy") > 35
