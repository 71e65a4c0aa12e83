"""Each operator in TensorFlow, against LiteRT's own kernel for it."""

import importlib
import inspect
import pkgutil
import re

import numpy as np
import pytest

from eightfold.backends.litert import lowering
from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.backends.litert.model import LAYERS, Model, Operator, Quantization, Tensor
from eightfold.backends.litert.schema import schema
from eightfold.backends.litert.serializing import serialize
from eightfold.errors import ModelError
from tests.support import normal, sqnr
from tests.support.saved_models import converted, float_operators

pytestmark = pytest.mark.extras

X, Y = normal(2, 4, 6, 4, scale=4), normal(2, 4, 6, 4, seed=1)
POOL = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1, "padding": "SAME"}
PADS = [[0, 0], [1, 2], [2, 0], [0, 0]]


def each(kinds, *arguments, **options):
    return [(kind, arguments, options) for kind in kinds.split()]


# Arrays are fed, and the other arguments are constants. `gives` is the type of each output.
CASES = [
    *each("ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG ROUND SIGN SIN", X),
    *each("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SQUARE TANH", X),
    *each("LOG RSQRT SQRT", abs(X)),
    *each("ADD DIV MUL SUB", X, Y, fusedActivationFunction="RELU6"),
    *each("FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE", abs(X), Y),
    *each("DIV FLOOR_DIV FLOOR_MOD", np.int32([7, -7]), [2, 2], gives="i"),
    *each("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL", X.round(), Y.round(), gives="?"),
    *each("LOGICAL_AND LOGICAL_OR", X > 0, Y > 0, gives="?"),
    *each("LOGICAL_NOT", X > 0, gives="?"),
    *each("SELECT_V2", X[:1] > 0, X, Y),
    *each("PRELU", X, [0.1, 0.2, -0.3, 2]),
    *each("MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM", X, [1, 3], keepDims=True),
    *each("REDUCE_ALL REDUCE_ANY", X > 0, [3], gives="?"),
    *each("ARG_MAX ARG_MIN", X, [2], gives="i", outputType=2),
    *each("AVERAGE_POOL_2D MAX_POOL_2D", X, **POOL),
    *each("BROADCAST_TO", X[:1], X.shape),
    *each("CAST", X, gives="i"),
    *each("CONCATENATION", X, Y, axis=2) + each("PACK", X, Y, axis=2, valuesCount=2),
    *each("CUMSUM", X, 1, exclusive=True),
    *each("DEPTH_TO_SPACE SPACE_TO_DEPTH", X, blockSize=2),
    *each("EXPAND_DIMS REVERSE_V2", X, [2]),
    *each("FILL", [2, 3], X[0, 0, 0, 0]),
    *each("GATHER", X, [3, 0], axis=2),
    *each("GATHER_ND", X, [[1, 3], [0, 2]]),
    *each("GELU", X) + each("GELU", X, approximate=True),
    *each("LEAKY_RELU", X, alpha=0.3),
    *each("MIRROR_PAD", X, PADS, mode=0) + each("MIRROR_PAD", X, PADS, mode=1),
    *each("PAD", X, PADS) + each("PADV2", X, PADS, -3.0),
    *each("RANGE", np.int32(2), 9, 3, gives="i"),
    *each("RESHAPE", X, [-1, 8]),
    *each("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", X, [7, 9], halfPixelCenters=True),
    *each("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", X, [6, 9], alignCorners=True),
    *each("SHAPE", X, gives="i", outType=2),
    *each("SLICE", X, [0, 1, 2, 0], [-1, 2, 3, 4]),
    *each("SOFTMAX", X, beta=0.5),
    *each("SPLIT", 2, X, gives="ff", numSplits=2),
    *each("SPLIT_V", X, [1, 5], 2, gives="ff", numSplits=2),
    *each("SQUEEZE", X[:1, :1], squeezeDims=[1]),
    *each("STRIDED_SLICE", X, [1, 1, 5], [2, 2, 0], [1, 1, -2], endMask=2, shrinkAxisMask=1),
    *each("TRANSPOSE", X, [0, 2, 3, 1]) + each("TILE", X, [1, 2, 1, 3]),
    *each("TOPK_V2", X, 2, gives="fi"),
    *each("LOCAL_RESPONSE_NORMALIZATION", X, radius=1, bias=2.0, alpha=0.1, beta=0.75),
    *each("UNPACK", X, gives="ff", num=2, axis=0),
    *each("BATCH_MATMUL", X, Y, adjX=True) + each("BATCH_MATMUL", X, Y, adjY=True),
    *each("BATCH_MATMUL", X, Y[0, 0].tolist(), adjY=True),
]


def constant(values, quantization=None):
    array = np.asarray(values)
    array = array.astype({"float64": "f", "int64": "i"}.get(array.dtype.name, array.dtype))
    return Tensor("constant", array.dtype, array.shape, array, quantization)


def saved(model):
    from eightfold.compat.tf_quantization.writer.graph import SavedGraph

    graph = SavedGraph()
    graph.add("serving_default", model)
    return graph


def in_tensorflow(model, feeds):
    return saved(model).session("serving_default", list(model.outputs))(feeds)


def in_litert(model, feeds):
    return LiteRtSession(serialize(model), model, xnnpack=False)(feeds)


@pytest.mark.parametrize(("kind", "arguments", "options"), CASES, ids=[case[0] for case in CASES])
def test_an_operator_gives_what_litert_gives(kind, arguments, options):
    feeds = {f"x{at}": x for at, x in enumerate(arguments) if hasattr(x, "dtype")}
    inputs = {name: Tensor(name, x.dtype, x.shape) for name, x in feeds.items()}
    operands = [inputs.get(f"x{at}") or constant(x) for at, x in enumerate(arguments)]
    options = dict(options)
    outputs = {
        f"y{at}": Tensor("y", np.dtype(x), ()) for at, x in enumerate(options.pop("gives", "f"))
    }
    model = Model(inputs, outputs, [Operator(kind, operands, list(outputs.values()), options)])
    expected = in_litert(model, feeds)
    for tensor, array in zip(outputs.values(), expected, strict=True):
        tensor.shape = array.shape
    for actual, array in zip(in_tensorflow(model, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, array, rtol=2e-5, atol=1e-5, strict=True)


def test_every_operator_has_a_case():
    from eightfold.compat.tf_quantization.writer.operators import OPERATORS

    assert OPERATORS.keys() - {case[0] for case in CASES} == {"QUANTIZE", "DEQUANTIZE"}


def test_every_operator_that_the_lowering_names_has_an_entry():
    from eightfold.compat.tf_quantization.writer.operators import OPERATORS

    words = set()
    for found in pkgutil.iter_modules(lowering.__path__, f"{lowering.__name__}."):
        module = importlib.import_module(found.name)
        # Some tables work out their names, so those are not in the text.
        tables = [x for x in vars(module).values() if isinstance(x, dict)]
        words |= set(re.findall(r"\w+", f"{inspect.getsource(module)} {tables}"))
    words |= set(re.findall(r"\w+", inspect.getsource(lowering)))
    named = words & {name for name in vars(schema().BuiltinOperator) if name.isupper()}
    assert {"CEIL", "CONV_2D", "TOPK_V2"} < named
    # LSTM and RNN are ONNX's names here. A loop has no entry, so it is refused by name.
    recurrent = {"LSTM", "RNN", "WHILE", "DYNAMIC_UPDATE_SLICE"}
    assert named - OPERATORS.keys() - LAYERS.keys() == recurrent


def test_an_operator_without_an_entry_is_named():
    x, y = Tensor("x", X.dtype, X.shape), Tensor("y", X.dtype, X.shape)
    with pytest.raises(ModelError, match="the UNIQUE of the layer 'best'"):
        saved(Model({"x": x}, {"y": y}, [Operator("UNIQUE", [x], [y], name="best")]))


def codes(shape, scale, zero_point):
    return Tensor("codes", np.dtype("int8"), shape, quantization=Quantization.of(scale, zero_point))


def between_floats(first, operators, last):
    x, y = (Tensor(name, X.dtype, end.shape) for name, end in (("x", first), ("y", last)))
    ends = Operator("QUANTIZE", [x], [first]), Operator("DEQUANTIZE", [last], [y])
    return Model({"x": x}, {"y": y}, [ends[0], *operators, ends[1]])


def layer_model(kind, before, shape, after, options, per_channel):
    axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
    random, count = np.random.default_rng(0), shape[axis] if per_channel else 1
    scale = random.uniform(0.5, 1, count) / 80 / np.sqrt(np.prod(shape) / shape[axis])
    x, y = codes((None, *before), 0.03, -9), codes((None, *after), 0.025, 20)
    weights = constant(random.integers(-127, 128, shape, "int8"), Quantization.of(scale, 0, axis))
    bias = constant(
        random.normal(0, 10 / scale, shape[axis]).astype("i"), Quantization.of(scale * 0.03)
    )
    inputs = [x, weights, bias]
    if kind == "TRANSPOSE_CONV":
        inputs = [constant([2, *after]), weights, x, bias]
        x.shape, y.shape = (2, *before), (2, *after)
    return between_floats(x, [Operator(kind, inputs, [y], options)], y)


def window(padding, strides, dilations=None, **more):
    options = {"padding": padding, "strideH": strides[0], "strideW": strides[1], **more}
    return options | dict(
        zip(("dilationHFactor", "dilationWFactor"), dilations or (), strict=False)
    )


IMAGE = (7, 6, 4)
RELU = {"fusedActivationFunction": "RELU"}
LAYER_CASES = [
    ("CONV_2D", IMAGE, (5, 3, 2, 4), (4, 6, 5), window("SAME", (2, 1), **RELU)),
    ("CONV_2D", IMAGE, (6, 3, 2, 2), (3, 5, 6), window("VALID", (1, 1), (2, 1))),
    ("DEPTHWISE_CONV_2D", IMAGE, (1, 3, 2, 8), (4, 3, 8), window("SAME", (2, 2), **RELU)),
    ("DEPTHWISE_CONV_2D", IMAGE, (1, 3, 3, 4), (7, 6, 4), window("SAME", (1, 1), (2, 2))),
    ("DEPTHWISE_CONV_2D", IMAGE, (1, 3, 3, 4), (7, 3, 4), window("SAME", (1, 2), (2, 1))),
    ("TRANSPOSE_CONV", IMAGE, (5, 4, 3, 4), (14, 12, 5), window("SAME", (2, 2), **RELU)),
    ("TRANSPOSE_CONV", IMAGE, (5, 3, 1, 4), (15, 18, 5), window("VALID", (2, 3))),
    ("FULLY_CONNECTED", IMAGE, (5, 168), (5,), RELU),
    ("FULLY_CONNECTED", IMAGE, (5, 4), (7, 6, 5), {"keepNumDims": True}),
]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("case", LAYER_CASES, ids=[case[0] for case in LAYER_CASES])
def test_a_layer_gives_literts_codes_and_converts_to_them(case, per_channel, tmp_path):
    model, x = layer_model(*case, per_channel), normal(2, *IMAGE)
    (expected,) = in_litert(model, {"x": x})
    lite, run = converted(saved(model), tmp_path)
    assert not float_operators(lite)
    for (actual,) in (in_tensorflow(model, {"x": x}), run({"x": x})):
        # The kernels break some ties differently.
        steps = np.abs(actual - expected) / 0.025
        assert steps.max() < 1.01 and steps.mean() < 0.05


@pytest.mark.parametrize("case", [LAYER_CASES[0], LAYER_CASES[-1]], ids=["conv", "dense"])
def test_weights_too_large_for_tensorflow_to_fold_are_cut(case, monkeypatch, tmp_path):
    model, feeds = layer_model(*case, per_channel=True), {"x": normal(2, *IMAGE)}
    whole = in_tensorflow(model, feeds)
    half = np.prod(case[2]) * 3 // 5
    monkeypatch.setattr("eightfold.compat.tf_quantization.writer.layers.LARGEST_FOLDED", half)
    lite, _ = converted(saved(model), tmp_path)
    assert sum(x.kind in LAYERS for x in lite.operators) == 2 and not float_operators(lite)
    assert sqnr(whole[0], in_tensorflow(model, feeds)[0]) > 60


@pytest.mark.parametrize(("scale", "zero_point"), [(0.2, 0), (0.02, -128), (0.02, 30)])
def test_requantized_codes_keep_their_range(scale, zero_point, tmp_path):
    x, joined = codes(X.shape, 0.05, 3), codes((4, *X.shape[1:]), scale, zero_point)
    again, twice = (codes(X.shape, scale, zero_point) for _ in range(2))
    operators = [
        Operator("QUANTIZE", [x], [again]),
        Operator("ADD", [x, x], [twice]),
        Operator("CONCATENATION", [again, twice], [joined], {"axis": 0}),
    ]
    model = between_floats(x, operators, joined)
    (expected,) = in_litert(model, {"x": X})
    lite, run = converted(saved(model), tmp_path)
    assert not float_operators(lite)
    for (actual,) in (in_tensorflow(model, {"x": X}), run({"x": X})):
        assert np.abs(actual - expected).max() < 1.01 * scale
