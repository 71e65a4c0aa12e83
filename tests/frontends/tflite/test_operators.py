"""Every operator against LiteRT's interpreter: as the file has it, and held channels first."""

import numpy as np
import pytest

from eightfold.backends.litert.lifting import OPERATORS
from eightfold.backends.litert.model import FUSED_LSTM
from tests.frontends.tflite.nets import WINDOW, Net, kinds

PADS = [[0, 0], [1, 2], [3, 0], [0, 1]]
HALVING = {"strideH": 2, "strideW": 2}


def positive(n, x):
    return n("ADD", n("ABS", x), 0.5)


def mask(n, x, limit=0.0):
    return n("GREATER", x, limit, dtype="?")


def whole(n, x):
    return n("CAST", n("MUL", x, 9.0), dtype="i4")


def cut(n, x, starts, ends, steps=None, **masks):
    masks = {f"{key}Mask": bits for key, bits in masks.items()}
    return n("STRIDED_SLICE", x, starts, ends, steps or [1] * 4, **masks)


def deconvolution(n, x, kernel, stride, padding, extra=0):
    sides = [n("ADD", n("MUL", n.length(x, axis), stride), extra) for axis in (1, 2)]
    shape, weights = n.pack(n.length(x, 0), *sides, 3), n.weights(3, kernel, kernel, 4)
    options = {"padding": padding, "strideH": stride, "strideW": stride}
    return n("TRANSPOSE_CONV", shape, weights, x, n.weights(3), dtype="f4", **options)


def opaque(n, length):
    """The same length, by a way that cannot be followed without running it."""
    return n("MAXIMUM", length, 0)


def resized(kind):
    return lambda n, x: [
        n(kind, x, size, **options)
        for size in ([7, 13], n.pack(*(n("MUL", n.length(x, axis), 2) for axis in (1, 2))))
        for options in ({}, {"halfPixelCenters": True}, {"alignCorners": True})
    ]


def pooled(kind):
    return lambda n, x: [
        n(kind, x, filterHeight=3, filterWidth=2, **WINDOW | options)
        for options in ({}, HALVING, {"padding": "VALID", "fusedActivationFunction": "RELU"})
    ]


def reduced(kind, of=lambda n, x: x):
    ways = ([1, 2], False), ([1, 2], True), ([-1], True), ([0, 2], False), ([0, 1, 2, 3], False)
    return lambda n, x: [n(kind, of(n, x), axes, keepDims=keeps) for axes, keeps in ways]


def each(names, make):
    return {kind: make(kind) for kind in names.split()}


CASES = {
    **each(
        "ABS CEIL COS ELU EXP FLOOR HARD_SWISH L2_NORMALIZATION LOGISTIC LOG_SOFTMAX NEG RELU "
        "RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE",
        lambda kind: lambda n, x: n(kind, n("MUL", x, 3.0)),
    ),
    **each("LOG RSQRT SQRT", lambda kind: lambda n, x: n(kind, positive(n, x))),
    **each(
        "ADD DIV MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB",
        lambda kind: lambda n, x: [n(kind, x, n.weights(4)), n(kind, n.x, x), n(kind, 2.0, x)],
    ),
    **each(
        "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL",
        lambda kind: lambda n, x: n(kind, whole(n, x), [0, 1, 2, 3], dtype="?"),
    ),
    **each("FLOOR_DIV FLOOR_MOD", lambda k: lambda n, x: [n(k, x, -0.75), n(k, whole(n, x), -4)]),
    **each("LOGICAL_AND LOGICAL_OR", lambda k: lambda n, x: n(k, mask(n, x), mask(n, n.x))),
    **each("MEAN REDUCE_MAX REDUCE_MIN SUM", reduced),
    **each("REDUCE_ALL REDUCE_ANY", lambda kind: reduced(kind, mask)),
    **each("AVERAGE_POOL_2D MAX_POOL_2D", pooled),
    **each("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", resized),
    **each("DEPTH_TO_SPACE SPACE_TO_DEPTH", lambda k: lambda n, x: n(k, n.conv(x, 8), blockSize=2)),
    **each(
        "ARG_MAX ARG_MIN",
        lambda k: (
            lambda n, x: [
                n(k, x, 1, dtype="i4", outputType=2),
                n(k, x, -1, dtype="i8", outputType=4),
            ]
        ),
    ),
    "ADD_N": lambda n, x: n("ADD_N", x, n.x, x),
    "BATCH_MATMUL": lambda n, x: [
        n("BATCH_MATMUL", x, x, adjX=True),
        n("BATCH_MATMUL", x, n.x, adjY=True),
        n("BATCH_MATMUL", x, n.weights(5, 4), adjY=True),
    ],
    "BATCH_TO_SPACE_ND": lambda n, x: n("BATCH_TO_SPACE_ND", x, [1, 2], [[1, 0], [2, 1]]),
    "BROADCAST_ARGS": lambda n, x: n(
        "BROADCAST_ARGS", n("SHAPE", x, dtype="i4", outType=2), [3, 1, 1, 1, 1]
    ),
    "BROADCAST_TO": lambda n, x: [
        n("BROADCAST_TO", part, n("SHAPE", x, dtype="i4", outType=2))
        for part in (n("MEAN", x, [1, 2], keepDims=True), n("MEAN", x, [0, 1]))
    ],
    "CAST": lambda n, x: n("CAST", n("CAST", whole(n, x), dtype="?"), dtype="f4"),
    "CONCATENATION": lambda n, x: [n("CONCATENATION", x, n.x, axis=axis) for axis in (1, -1)],
    "CONV_2D": lambda n, x: [
        n.conv(x, 6, (3, 2), groups=2, fusedActivationFunction="RELU_N1_TO_1"),
        n.conv(x, 3, (3, 3), **HALVING),
        n.conv(x, 3, (1, 1), **HALVING),
        n.conv(x, 3, (2, 3), dilationHFactor=3, dilationWFactor=2),
        n.conv(x, 3, (3, 3), padding="VALID", strideW=2),
    ],
    "CUMSUM": lambda n, x: [n("CUMSUM", x, 1, exclusive=True), n("CUMSUM", x, -1, reverse=True)],
    "DEPTHWISE_CONV_2D": lambda n, x: n(
        "DEPTHWISE_CONV_2D", x, n.weights(1, 3, 2, 8), n.weights(8), depthMultiplier=2, **WINDOW
    ),
    "DEQUANTIZE": lambda n, x: n("MUL", x, n("DEQUANTIZE", np.float16([1, 2, 3, 0.1]), dtype="f4")),
    "EMBEDDING_LOOKUP": lambda n, x: n("EMBEDDING_LOOKUP", [1, 0, 1], x, dtype="f4"),
    "EXPAND_DIMS": lambda n, x: [n("EXPAND_DIMS", x, axis) for axis in (0, 2, -1)],
    "FILL": lambda n, x: n("FILL", n("SHAPE", x, dtype="i4", outType=2), 2.5, dtype="f4"),
    "FULLY_CONNECTED": lambda n, x: [
        n.dense(x, 3, keepNumDims=True, fusedActivationFunction="RELU"),
        n.dense(x, 3),
        n.dense(n("MEAN", x, [1, 2], keepDims=True), 3, keepNumDims=True),
        n("FULLY_CONNECTED", x, n.weights(3, 16), None),
    ],
    "GATHER": lambda n, x: [
        n("GATHER", x, [[3, 0], [1, 1]], axis=-1),
        n("GATHER", x, 2, axis=1),
        n("GATHER", x, n("ARG_MAX", x, 3, dtype="i4", outputType=2), axis=1, batchDims=1),
    ],
    "GATHER_ND": lambda n, x: n("GATHER_ND", x, [[[0, 1], [1, 5]]]),
    "GELU": lambda n, x: [n("GELU", x, approximate=how) for how in (False, True)],
    "LEAKY_RELU": lambda n, x: n("LEAKY_RELU", x, alpha=0.3),
    "LOCAL_RESPONSE_NORMALIZATION": lambda n, x: n(
        "LOCAL_RESPONSE_NORMALIZATION", x, radius=1, bias=2.0, alpha=0.3, beta=0.75
    ),
    "LOGICAL_NOT": lambda n, x: n("LOGICAL_NOT", mask(n, x)),
    "MIRROR_PAD": lambda n, x: [
        n("MIRROR_PAD", x, pads, mode=mode) for mode in (0, 1) for pads in (PADS, [[0, 1]] * 4)
    ],
    "ONE_HOT": lambda n, x: n("ONE_HOT", whole(n, x), 3, 2.0, -1.0, dtype="f4", axis=2),
    "PACK": lambda n, x: n("PACK", x, n.x, valuesCount=2, axis=-2),
    "PAD": lambda n, x: [
        n("PAD", x, PADS),
        n("PAD", x, n.pack([0, 0], n.pack(1, opaque(n, n.length(x, 0))), [2, 0], [0, 3])),
    ],
    "PADV2": lambda n, x: n("PADV2", x, PADS, [-7.0]),
    "POW": lambda n, x: n("POW", positive(n, x), 1.5),
    "PRELU": lambda n, x: n("PRELU", x, n.weights(1, 1, 4)),
    "QUANTIZE": lambda n, x: n("DEQUANTIZE", n.quantize(x), dtype="f4"),
    "RANGE": lambda n, x: n("RANGE", 1, n.length(x, 2), 2),
    "REDUCE_PROD": lambda n, x: n("REDUCE_PROD", x, [3], keepDims=False),
    "RESHAPE": lambda n, x: [
        n("RESHAPE", x, [-1, 8]),
        n("RESHAPE", x, n.pack(n.length(x, 0), -1, 4)),
        n("RESHAPE", x, n.pack(*(n.length(x, axis) for axis in range(3)), 2, 2)),
        n("RESHAPE", x, n.pack(*(opaque(n, n.length(x, axis)) for axis in (2, 1, 0)), 4)),
        n("RESHAPE", x, newShape=[-1, 2, 4]),
    ],
    "REVERSE_V2": lambda n, x: n("REVERSE_V2", x, [2]),
    "SELECT": lambda n, x: n("SELECT", mask(n, n("SUM", x, [1, 2, 3])), x, n.x, dtype="f4"),
    "SELECT_V2": lambda n, x: [
        n("SELECT_V2", mask(n, n.x), x, -3.0, dtype="f4"),
        n("SELECT_V2", mask(n, n.x), mask(n, x), mask(n, x, 1.0)),
    ],
    "SHAPE": lambda n, x: n("SHAPE", n("EXPAND_DIMS", x, 1), dtype="i8", outType=4),
    "SLICE": lambda n, x: [
        n("SLICE", x, [0, 1, 2, 1], [-1, -1, 3, 2]),
        n("SLICE", x, [0, 1, 0, 1], n.pack(-1, n.length(x, 0), 2, -1)),
    ],
    "SOFTMAX": lambda n, x: [n("SOFTMAX", x, beta=beta) for beta in (1.0, 0.5)],
    "SPACE_TO_BATCH_ND": lambda n, x: n("SPACE_TO_BATCH_ND", x, [2, 2], [[1, 1], [0, 2]]),
    "SPLIT": lambda n, x: [
        part for axis in (2, 3) for part in n("SPLIT", axis, x, dtype=["f4"] * 2, numSplits=2)
    ],
    "SPLIT_V": lambda n, x: [
        part
        for axis in (1, -1)
        for part in n("SPLIT_V", x, [1, -1, 2], axis, dtype=["f4"] * 3, numSplits=3)
    ],
    "SQUEEZE": lambda n, x: [
        n("SQUEEZE", n("SUM", x, [1, 3], keepDims=True), squeezeDims=axes) for axes in ([], [-1])
    ],
    "STRIDED_SLICE": lambda n, x: [
        cut(n, x, [0, 1, -2, 0], [0, -1, 0, 3], [1, 2, -1, 1], begin=1, end=5),
        cut(n, x, [0, -1, 0, 2], [0, 0, 0, 3], begin=5, end=5, shrinkAxis=10),
        cut(n, x, [1, 0, 0, 1], [2, 0, 0, 3], ellipsis=2, newAxis=4),
        cut(n, x, [0] * 4, n.pack(0, n.length(x, 0), 0, 2), end=5),
    ],
    "TILE": lambda n, x: n("TILE", x, [1, 2, 1, 3]),
    "TOPK_V2": lambda n, x: n("TOPK_V2", x, 2, dtype=["f4", "i4"]),
    "TRANSPOSE": lambda n, x: n("TRANSPOSE", x, [2, 0, 3, 1]),
    "TRANSPOSE_CONV": lambda n, x: [
        deconvolution(n, x, *how)
        for how in ((3, 2, "SAME"), (4, 2, "SAME", -1), (3, 2, "VALID", 1), (2, 3, "VALID"))
    ],
    "UNPACK": lambda n, x: n("UNPACK", x, dtype=["f4"] * 4, num=4, axis=3),
    "UNSORTED_SEGMENT_PROD": lambda n, x: n(
        "UNSORTED_SEGMENT_PROD", n("SHAPE", x, dtype="i4", outType=2), [0, 2, 2, 0], 3
    ),
    "WHERE": lambda n, x: n("WHERE", mask(n, x), dtype="i8"),
}


def test_every_operator_has_a_case():
    # The fused LSTM needs variables, which `Net` cannot write, so its case is in test_sources.py.
    assert sorted([*CASES, FUSED_LSTM]) == sorted(OPERATORS)


@pytest.mark.parametrize("is_hard", [False, True], ids=["plain", "dynamic after a convolution"])
@pytest.mark.parametrize("kind", CASES)
def test_an_operator_computes_what_litert_does(kind, is_hard):
    n = Net(dynamic=(0, 1, 2) if is_hard else ())
    found = CASES[kind](n, n.conv(n.x) if is_hard else n.x)
    n.check(*found if isinstance(found, list) else [found])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_transposed_convolution_takes_a_size_that_is_known_only_as_it_runs(padding):
    n = Net(dynamic=(0, 1, 2))
    extra = -1 if padding == "SAME" else 3
    sides = (n("ADD", n("MUL", opaque(n, n.length(n.x, i)), 2), extra) for i in (1, 2))
    inputs = n.pack(n.length(n.x, 0), *sides, 3), n.weights(3, 4, 4, 4), n.x
    assert kinds(n.check(n("TRANSPOSE_CONV", *inputs, dtype="f4", padding=padding, **HALVING)))[
        "Slice"
    ]
