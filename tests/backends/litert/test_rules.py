"""`verify` names each rule that a .tflite file breaks, since many such files still run."""

from dataclasses import replace

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert.model import Quantization
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.rules import violations
from eightfold.backends.litert.serializing import serialize
from tests.placement.networks import X, network
from tests.support.litert import content_of

SOURCE = network("""
    a = Conv(x, w0) largest = MaxPool<kernel_shape = [2, 2]>(a) b = Conv(largest, w1)
    add = Add(b, largest) c = Conv(add, w2) gate = Sigmoid(c) d = Conv(gate, w3) t = Tanh(d)
    y = Conv(t, w4)""")


@pytest.fixture(scope="module")
def content():
    return content_of(ef.quantize(SOURCE, X, target="litert", effort="fast"))


def rescale(tensor, factor=1.0, shift=0, **changes):
    own = tensor.quantization
    scaled = Quantization.of(own.scale * factor, own.zero_point + shift, own.axis)
    tensor.quantization = replace(scaled, **changes)


def make_float(tensor):
    tensor.dtype, tensor.quantization = np.dtype("f"), None


FAULTS = {
    "A bias must be int32, at the input's scale": ("b", lambda op: rescale(op.inputs[2], 2)),
    "CONV_2D must have a bias": ("b", lambda op: op.inputs.pop()),
    "An int8 CONV_2D must have an integer output": ("y", lambda op: make_float(op.outputs[0])),
    "Weights must have a zero point of 0": ("b", lambda op: rescale(op.inputs[1], shift=1)),
    "Weight scales must lie along the output": ("b", lambda op: rescale(op.inputs[1], axis=3)),
    "over output scale must be below 256": ("y", lambda op: rescale(op.outputs[0], 1e-6)),
    "Scales must be normal positive floats": ("y", lambda op: rescale(op.outputs[0], 1e-38)),
    "MAX_POOL_2D must keep its input's scale": ("largest", lambda op: rescale(op.outputs[0], 2)),
    "LOGISTIC's output must have the scale 1/256": ("gate", lambda op: rescale(op.outputs[0], 2)),
    "TANH's output must have the scale 1/128": ("t", lambda op: rescale(op.outputs[0], shift=1)),
    "ADD's input scales over its output's": ("add", lambda op: rescale(op.outputs[0], 1e-3)),
}


def broken(content, rule):
    model, (layer, damage) = parse(content), FAULTS[rule]
    damage(next(each for each in model.operators if each.name == layer))
    return model


def test_our_file_breaks_none(content):
    assert violations(parse(content)) == violations(parse(content), micro=True) == ()


@pytest.mark.parametrize("rule", FAULTS)
def test_each_rule_names_its_layer(content, rule):
    found = violations(broken(content, rule))
    assert any(rule in line and repr(FAULTS[rule][0]) in line for line in found), found


def test_verify_reports_a_file_that_runs_all_the_same(content, tmp_path):
    rule = next(iter(FAULTS))
    (tmp_path / "m.tflite").write_bytes(serialize(broken(content, rule)))
    (line,) = ef.verify(SOURCE, tmp_path / "m.tflite", X).violations
    assert rule in line


def test_microcontrollers_have_rules_of_their_own():
    config = ef.QuantConfig(target="litert")
    config.add_name_config("b")
    model = parse(content_of(ef.quantize(SOURCE, X, config=config)))
    assert violations(model) == ()
    assert "integers throughout: 'b'" in violations(model, micro=True)[0]
