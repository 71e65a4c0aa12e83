"""Files with recurrent layers, dynamic-range weights or custom operators, as sources."""

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert.model import CUSTOM_OPTIONS
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.schema import schema
from tests.frontends.tflite.edits import edited
from tests.frontends.tflite.nets import Net
from tests.support import normal, sqnr
from tests.support.litert import content_of, run_lite
from tests.support.packages import need

SEQUENCES = normal(32, 6, 16)


def converted(kind, dynamic_range=False):
    tf, keras = need("tensorflow"), need("tf_keras")
    layer = getattr(keras.layers, kind)
    both_ways = keras.layers.Bidirectional(layer(32, return_sequences=True))
    model = keras.Sequential([keras.Input((6, 16), batch_size=1), both_ways, layer(64)])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * dynamic_range
    return model(SEQUENCES).numpy(), converter.convert()


@pytest.mark.extras
@pytest.mark.parametrize(
    ("kind", "target", "dynamic_range"),
    [
        ("LSTM", "litert", False),
        ("LSTM", "litert-micro", True),
        ("GRU", "litert", True),
        ("GRU", "litert-micro", False),
    ],
)
def test_the_converters_recurrent_layers_are_read(kind, target, dynamic_range):
    """It writes an LSTM as one fused operator, and a GRU as a WHILE."""
    expected, content = converted(kind, dynamic_range)
    result = ef.quantize(content, SEQUENCES, target=target)
    assert sqnr(expected, result.predict(SEQUENCES)[0]) > 25
    assert not result.artifact.kernels().float_layers


@pytest.mark.extras
def test_a_file_that_its_unrolled_loops_make_larger_says_so():
    _, content = converted("GRU", dynamic_range=True)
    with pytest.warns(ef.EightfoldWarning, match="no smaller.*loops are unrolled"):
        ef.quantize(content, SEQUENCES, target="litert", effort="fast")


def two_layers():
    n, bias = Net((1, 6, 8, 16)), np.zeros(16, "f")
    options = {"padding": "SAME", "strideH": 1, "strideW": 1, "fusedActivationFunction": "NONE"}
    first = n("CONV_2D", n.x, normal(16, 3, 3, 16, scale=0.1), bias, **options)
    second = n("CONV_2D", n("TANH", first), normal(16, 1, 1, 16, seed=1), bias, **options)
    return n.content(second)


def test_a_dynamic_range_file_becomes_one_of_integers_throughout():
    def round_weights(file, graph):
        for weights in (graph.tensors[graph.operators[at].inputs[1]] for at in (0, 2)):
            values = file.buffers[weights.buffer].data.view("f")
            scale, weights.type = abs(values).max() / 127, schema().TensorType.INT8
            file.buffers[weights.buffer].data = np.rint(values / scale).astype("i1").view("u1")
            weights.quantization = schema().QuantizationParametersT(scale=[scale], zeroPoint=[0])

    content, x = edited(round_weights, two_layers()), normal(8, 6, 8, 16)
    result = ef.quantize(content, x, target="litert-micro")
    (expected,) = run_lite(two_layers(), x[:1]).values()
    assert sqnr(expected, result.predict(x[:1])[0]) > 28 and result.verify(x).sqnr > 28


def test_a_custom_operator_and_what_follows_it_are_carried_through(tmp_path):
    def make_custom(file, graph):
        custom = schema().BuiltinOperator.CUSTOM
        file.operatorCodes.append(schema().OperatorCodeT(custom, "Warp", 2, custom))
        graph.operators[1].opcodeIndex = len(file.operatorCodes) - 1
        graph.operators[1].customOptions = np.uint8([7, 8, 9])

    content, x = edited(make_custom, two_layers()), normal(8, 6, 8, 16)
    with pytest.warns(ef.EightfoldWarning, match="'Warp', and all that follows them, stay"):
        result = ef.quantize(content, x, target="litert")
    source, written = parse(content), parse(content_of(result))
    *head, warp, last = written.operators
    assert [each.kind for each in head] == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]
    assert (warp.kind, warp.version, warp.options) == ("Warp", 2, {CUSTOM_OPTIONS: b"\7\10\11"})
    assert warp.inputs == head[-1].outputs
    assert written.outputs == dict.fromkeys(source.outputs, last.outputs[0])
    np.testing.assert_array_equal(last.inputs[1].data, source.operators[-1].inputs[1].data)
    result.save(path := tmp_path / "int8.tflite")
    assert ef.verify(content, path, x).sqnr > 30
    for config in (ef.QuantConfig(), ef.QuantConfig(target="litert", integer_io=True)):
        with pytest.raises(ef.ConfigError, match="'Warp', which only the target 'litert' carries"):
            ef.quantize(content, x, config=config)
