"""Rules on ONNX nodes, judged by the file that comes out."""

import copy
import itertools

import numpy as np
import pytest

import eightfold as ef
from eightfold.quanters import AbsmaxObserver, MinMax
from tests.support import Graph, float_kernels, kernels, normal, residual_network

X = normal(8, 3, 16, 16)


def quantized(config, model=None):
    return ef.quantize(model or residual_network(), X, config=config, effort="fast")


def weight_bits(result):
    return {site.layer: site.format.bits for site in result.plan.sites if site.kind == "weight"}


def test_priority_does_not_depend_on_the_order_of_calls():
    model = residual_network()
    node = next(node for node in model.graph.node if node.name == "conv1")
    calls = [
        lambda c: c.add_layer_config(node, ef.AUTO, MinMax(bits=3)),
        lambda c: c.add_name_config("conv*", ef.AUTO, MinMax(bits=4)),
        lambda c: c.add_type_config("Conv", ef.AUTO, MinMax(bits=5)),
    ]
    for order in itertools.permutations(calls):
        config = ef.QuantConfig(ef.AUTO, MinMax(bits=6))
        for call in order:
            call(config)
        assert weight_bits(quantized(config, model)) == {
            "conv1": 3,
            "conv2": 4,
            "stem": 5,
            "logits": 6,
        }


def test_within_a_rank_the_later_call_wins_whole():
    config = ef.QuantConfig()
    config.add_name_config(["conv1", "conv2"], ef.AUTO, MinMax(bits=4))
    config.add_name_config("*2")
    assert weight_bits(quantized(config)) == {"stem": 8, "conv1": 4, "logits": 8}


def test_a_block_rule_reaches_what_is_inside_unless_a_type_rule_does():
    model = residual_network()
    for node in model.graph.node:
        if node.name in ("conv1", "conv2", "logits"):
            node.name = f"/body/{node.name}/{node.op_type}"
    config = ef.QuantConfig()
    config.add_name_config("body", ef.AUTO, MinMax(bits=4))
    config.add_type_config("Gemm", ef.AUTO, MinMax(bits=5))
    assert list(weight_bits(quantized(config, model)).values()) == [8, 4, 4, 5]
    assert "[name 'body', inherited from '/body']" in config.details(model)


def test_a_layer_kept_in_float_really_runs_in_float():
    config = ef.QuantConfig()
    config.add_name_config("conv1")
    result = quantized(config)
    assert (kernels(result)["QLinearConv"], float_kernels(result)) == (2, 1)
    assert "name 'conv1'" in result.plan.float_layers["conv1"]


def test_an_activation_quanter_governs_the_layers_input():
    config = ef.QuantConfig()
    config.add_name_config("conv2", AbsmaxObserver(quant_bits=4), ef.AUTO)
    result = quantized(config)
    assert result.plan.site_for(("conv2", 0), "relu1").format.bits == 4
    assert [site.format.bits for site in result.plan.sites].count(4) == 1
    assert float_kernels(result) == 0


def test_a_rule_can_pick_single_inputs():
    config = ef.QuantConfig(None, None, target="tensorrt")
    config.add_name_config("add", ef.AUTO, inputs=1)
    graph = Graph(quantized(config))
    assert (graph.is_quantized("add", 0), graph.is_quantized("add", 1)) == (False, True)


def test_a_layer_that_a_rule_singles_out_is_not_folded_away():
    config = ef.QuantConfig(target="tensorrt")
    assert "bn" not in Graph(quantized(config)).nodes
    config.add_type_config("BatchNormalization", ef.AUTO)
    assert Graph(quantized(config)).is_quantized("bn")


def test_a_glob_is_a_default_and_does_not_stop_folding():
    config = ef.QuantConfig()
    config.add_name_config("*", ef.AUTO, MinMax(bits=4))
    assert kernels(quantized(config)) == kernels(quantized(ef.QuantConfig()))


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda c: c.add_name_config("conv_1"), "name 'conv_1' matches nothing.*Nearest: 'conv1'"),
        (lambda c: c.add_type_config("Conv2d"), "type 'Conv2d' matches nothing.*'Conv'"),
        (lambda c: c.add_name_config("add", ef.AUTO, inputs=[3]), r"inputs \[3\].*\[0, 1\] exist"),
        (
            lambda c: c.add_name_config("stem", ef.AUTO, MinMax(bits=16)),
            "cannot honour.*name 'stem'",
        ),
        (lambda c: c.add_customized_leaf("Block"), "type 'Block' matches nothing"),
        (lambda c: c.replace(min_weight_elements="5"), "whole number"),
        (lambda c: c.add_name_config("*"), "Nothing is left to quantize"),
        (lambda c: c.add_name_config("stem", MinMax), "Call the class"),
        (lambda c: c.add_layer_config(dict), "use add_type_config"),
        (lambda c: c.add_type_config(3), "classes or their names"),
        (lambda c: c.add_qat_layer_mapping(dict, list), "takes layer classes"),
    ],
)
def test_nothing_is_silent(add, message):
    config = ef.QuantConfig()
    with pytest.raises(ef.EightfoldError, match=message):
        add(config)
        quantized(config)


def test_keywords_override_a_copy_of_the_config():
    config = ef.QuantConfig(effort="high")
    result = ef.quantize(residual_network(), X, config=config, target="TensorRT", effort="fast")
    config.add_name_config("stem")
    assert (config.target, config.effort) == ("onnxruntime", "high")
    assert result.config == ef.QuantConfig(target="tensorrt", effort="fast")
    assert copy.deepcopy(config) == config
    assert not np.any(Graph(result).zero_point("stem"))


def test_details_are_readable():
    config = ef.QuantConfig(MinMax(bits=6), None)
    config.add_name_config("head", weight=AbsmaxObserver(quant_bits=4))
    assert str(config) == config.details()
    assert "  activation: MinMax(bits=6)\n  weight: float\n" in str(config)
    assert "  head: activation: float, weight: AbsmaxObserver(quant_bits=4)" in str(config)
