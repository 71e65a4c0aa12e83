"""The form of the lifted graph: its layout, its whole layers, its names and its quantizers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from eightfold.backends.litert.model import Quantization
from eightfold.graph.qdq.reader import IntegerIO, quantized_node
from tests.frontends.tflite.nets import WINDOW, Net, classifier, kinds


def test_the_ends_and_the_names_are_the_files_own():
    n, y = classifier()
    graph = n.check(y).graph
    assert [(x.name, list(map(str, x.shape))) for x in (*graph.inputs, *graph.outputs)] == [
        ("x", ["batch", "8", "8", "3"]),
        ("y", ["batch", "5"]),
    ]
    nodes = {node.name: (node.op_type, node.outputs[0].name) for node in graph}
    assert nodes["stem"][0] == "Conv" and nodes["stem/Clip"] == ("Clip", "stem")
    assert nodes["pool"] == ("GlobalAveragePool", "pool") and nodes["head"] == ("Gemm", "y")


def test_a_channels_first_file_needs_no_transpose():
    n = Net((2, 4, 6, 8), dynamic=[0])
    x = n.conv(n("TRANSPOSE", n.x, [0, 2, 3, 1]), 8, (3, 3))
    gate = n.conv(n("RESHAPE", n("MEAN", x, [1, 2]), [-1, 1, 1, 8]), 8)
    x = n("CONCATENATION", n("MUL", x, n("LOGISTIC", gate)), x, axis=-1)
    found = kinds(n.check(n("TRANSPOSE", n.conv(x), [0, 3, 1, 2])))
    assert set(found) == {"Conv", "GlobalAveragePool", "Sigmoid", "Mul", "Concat"}


@pytest.mark.parametrize("batch", [1, None])
def test_a_dilated_convolution_over_a_sequence_is_one_node(batch):
    n = Net((batch or 2, 12, 4), dynamic=[] if batch else [0])
    x = n("SPACE_TO_BATCH_ND", n.x, [4], [[4, 4]])
    x = n.conv(n("EXPAND_DIMS", x, -3), 8, (1, 3), padding="VALID")
    x = n("BATCH_TO_SPACE_ND", n("RESHAPE", x, [-1, 3, 8]), [4], [[0, 0]])
    before, conv, after = n.check(x).graph
    assert before.op_type == after.op_type == "Transpose"
    assert [conv.attributes.get_ints(key) for key in ("dilations", "pads")] == [(4,), (4, 4)]


def test_repeated_pixels_are_one_resize():
    n = Net(dynamic=[0])
    x = n.conv(n.x)
    x = n("RESHAPE", n("TILE", n("EXPAND_DIMS", x, 2), [1, 1, 2, 1, 1]), [-1, 12, 8, 4])
    x = n("RESHAPE", n("TILE", n("EXPAND_DIMS", x, 3), [1, 1, 1, 3, 1]), [-1, 12, 24, 4])
    assert kinds(n.check(n.conv(x))) == {"Transpose": 2, "Conv": 2, "Resize": 1}


def test_a_product_between_reshapes_is_one_over_the_sequence():
    n = Net((2, 6, 4), dynamic=[0, 1])
    rows = n.dense(n("RESHAPE", n.x, [-1, 4]), 5)
    y = n("RESHAPE", rows, n.pack(n.length(n.x, 0), n.length(n.x, 1), 5))
    assert kinds(n.check(y)) == {"MatMul": 1, "Add": 1}


def normalization(n, axis=-1, centre="SUB", **last):
    mean = n("MEAN", n.x, [axis], keepDims=True)
    variance = n("MEAN", n("SQUARED_DIFFERENCE", n.x, mean), [axis], keepDims=True)
    gain = n("MUL", n("RSQRT", n("ADD", variance, 1e-3)), n.weights(4))
    return n("ADD", n("MUL", n.x, gain), n(centre, n.weights(4), n("MUL", mean, gain)), **last)


def test_layer_normalization_is_one_node():
    n = Net((2, 4, 4), dynamic=[0])
    assert kinds(n.check(normalization(n))) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "how", [{"axis": 1}, {"centre": "ADD"}, {"fusedActivationFunction": "RELU"}]
)
def test_what_only_looks_like_layer_normalization_is_left(how):
    n = Net((2, 4, 4))
    assert "LayerNormalization" not in kinds(n.check(normalization(n, **how)))


def integer_layer(n, x, kind, shape, axis=0, bias_type="i4", **options):
    weights = n.codes(n.weights(*shape), axis)
    # The file's scale for the bias is wrong on purpose: the kernels never read it.
    scale = x.quantization.scale * weights.quantization.scale * (1 + (kind != "FULLY_CONNECTED"))
    bias = n.constant(np.arange(shape[axis], dtype=bias_type) * 900, Quantization.of(scale))
    coding = Quantization.of(x.quantization.scale * 2, x.quantization.zero_point)
    return n(kind, x, weights, bias, coding=coding, **options)


@pytest.mark.parametrize(("dtype", "scale", "zero_point"), [("i1", 0.03, -9), ("i2", 2e-4, 0)])
def test_a_full_integer_file_computes_the_same(dtype, scale, zero_point):
    n, wide = Net(dynamic=[0]), "i8" if dtype == "i2" else "i4"
    x = n.quantize(n.x, scale, zero_point, dtype)
    x = integer_layer(n, x, "CONV_2D", (8, 1, 1, 4), 0, wide, **WINDOW)
    x = integer_layer(n, x, "DEPTHWISE_CONV_2D", (1, 3, 3, 8), 3, wide, **WINDOW)
    x = integer_layer(n, x, "FULLY_CONNECTED", (5, 8), 0, wide, keepNumDims=True)
    graph = n.check(n("DEQUANTIZE", x, dtype="f4"), least=35).graph
    for node in (node for node in graph if node.op_type in ("Conv", "MatMul")):
        assert {value.producer().op_type for value in node.inputs} == {"DequantizeLinear"}


@pytest.mark.parametrize(("dtype", "zero_point"), [("i1", -3), ("u1", 125)])
def test_integer_ends_stay_integers(dtype, zero_point):
    n = Net()
    n.x = replace(n.x, dtype=np.dtype(dtype), quantization=Quantization.of(0.5, zero_point))
    n.feeds = [{"x": (n.feeds[0]["x"] * 20 + zero_point).astype(dtype)}]
    x = n("TRANSPOSE", n.quantize(n.x, 0.25, 0), [0, 2, 1, 3], coding=Quantization.of(0.25))
    ends = IntegerIO(n.check(n.quantize(x, 0.125, 7, dtype), n.x))
    assert (ends.inputs["x"].scale, ends.inputs["x"].zero_point) == (0.5, zero_point)
    assert [(each.scale, each.zero_point) for each in ends.outputs] == [
        (0.125, 7),
        (0.5, zero_point),
    ]


@pytest.mark.parametrize("highest", [127, 7])
def test_dequantized_weights_keep_their_codes(highest):
    n = Net()
    weights = n("DEQUANTIZE", n.codes(n.weights(3, 3, 3, 4), 0, highest), dtype="f4")
    lifted = n.check(n("CONV_2D", n.x, weights, n.weights(3), **WINDOW))
    assert kinds(lifted) == {"Transpose": 2, "DequantizeLinear": 1, "Conv": 1}


def test_a_dynamic_range_layer_rounds_its_input():
    n = Net((3, 16))
    inputs = n.x, n.codes(n.weights(5, 16)), n.weights(5)
    lifted = n.check(n("FULLY_CONNECTED", *inputs, asymmetricQuantizeInputs=True), least=35)
    assert kinds(lifted)["DynamicQuantizeLinear"] == 1


def test_a_quantized_table_is_read_before_it_is_scaled():
    n = Net((5,))
    table, rows = n.codes(n.weights(9, 8), None), n("CAST", n("ABS", n.x), dtype="i4")
    picked = n("GATHER", table, rows, coding=table.quantization)
    *_, gather, scaling = n.check(n("DEQUANTIZE", picked, dtype="f4")).graph
    assert gather.inputs[0].dtype.name == "INT8" and scaling.op_type == "DequantizeLinear"


def test_float16_weights_make_a_float_model():
    n = Net((3, 4))
    weights = n("DEQUANTIZE", n.weights(5, 4).data.astype("f2"), dtype="f4")
    lifted = n.check(n("FULLY_CONNECTED", n.x, weights))
    assert quantized_node(lifted) is None and kinds(lifted) == {"Gemm": 1}


def _reshaped(n, x, draw):
    """Merge two neighbouring axes, or split one, or add one of length 1."""
    lengths, at = [n.length(x, axis) for axis in range(len(x.shape))], draw(_axes(x))
    if at + 1 < len(lengths) and (len(lengths) > 4 or draw(st.booleans())):
        lengths[at : at + 2] = [-1]
    elif len(lengths) < 5:
        lengths[at : at + 1] = [2, -1] if (x.shape[at] or 1) % 2 == 0 else [lengths[at], 1]
    return n("RESHAPE", x, n.pack(*lengths))


def _convolved(n, x, draw):
    if len(x.shape) not in (3, 4) or x.shape[-1] is None:
        return x
    if len(x.shape) == 4:
        return n.conv(x, draw(st.sampled_from([1, 4])), (draw(st.integers(1, 2)), 2))
    return n("SQUEEZE", n.conv(n("EXPAND_DIMS", x, 1), 4, (1, 2)), squeezeDims=[1])


def _axes(x):
    return st.integers(0, len(x.shape) - 1)


STEPS = [
    _convolved,
    _reshaped,
    lambda n, x, draw: n("TRANSPOSE", x, draw(st.permutations(range(len(x.shape))))),
    lambda n, x, draw: n("SUB", x, n("REDUCE_MAX", x, [draw(_axes(x))], keepDims=True)),
    lambda n, x, draw: n("MEAN", x, [draw(_axes(x))], keepDims=len(x.shape) < 4),
    lambda n, x, draw: n("CONCATENATION", x, n("SIN", x), axis=draw(_axes(x))),
    lambda n, x, draw: n("ADD", x, n.weights(*(size or 1 for size in x.shape[draw(_axes(x)) :]))),
    lambda n, x, draw: n("CUMSUM", x, draw(_axes(x))),
    lambda n, x, draw: n("PAD", x, [[draw(st.integers(0, 1)), 0] for _ in x.shape]),
    lambda n, x, draw: n.dense(x, 2, keepNumDims=True) if x.shape[-1] else x,
]


@settings(max_examples=30)
@given(st.data())
def test_any_chain_of_rearrangements_computes_what_litert_does(data):
    shape = data.draw(st.tuples(*[st.sampled_from([1, 2, 4, 6])] * 4))
    n = Net(shape, data.draw(st.sets(st.integers(0, 2))))
    x = n.conv(n.x)
    for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=3, max_size=6)):
        x = step(n, x, data.draw)
    n.check(x, least=90)
