"""Builds small .tflite files operator by operator, and compares our reading with LiteRT's."""

from collections import Counter

import numpy as np
import onnx

from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.backends.litert.lifting import lift
from eightfold.backends.litert.model import Model, Operator, Quantization, Tensor
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.serializing import serialize
from eightfold.graph.session import UNFUSED, Session
from eightfold.graph.storage import to_proto
from tests.support import normal, sqnr

WINDOW = {"padding": "SAME", "strideH": 1, "strideW": 1}


class Net:
    """It has one input, `x`. Shapes are what LiteRT gives at two sizes of the `dynamic` axes."""

    def __init__(self, shape=(2, 6, 8, 4), dynamic=()):
        longer = [n + 2 * (axis in dynamic) for axis, n in enumerate(shape)]
        self.feeds = [{"x": normal(*each)} for each in dict.fromkeys([shape, tuple(longer)])]
        sizes = tuple(None if axis in dynamic else n for axis, n in enumerate(shape))
        self.x, self.operators, self.count = Tensor("input", np.dtype("f4"), sizes), [], 0

    def constant(self, given, quantization=None):
        data = np.asarray(given)
        if not isinstance(given, np.ndarray | np.generic) and data.dtype.kind != "b":
            data = data.astype("f4" if data.dtype.kind == "f" and data.size else "i4")
        self.count += 1
        return Tensor(f"constant_{self.count}", data.dtype, data.shape, data, quantization)

    def weights(self, *shape):
        return self.constant(normal(*shape, seed=self.count + 1, scale=0.3))

    def __call__(self, kind, *inputs, dtype=None, coding=None, name=None, **options):
        """The operator's result; or its results, if `dtype` is a list."""
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        self.count += 1
        name, is_list = name or f"{kind.lower()}_{self.count}", isinstance(dtype, list)
        outputs = [
            Tensor(f"{name}:{at}" if at else name, np.dtype(each), (), None, coding)
            for at, each in enumerate(dtype if is_list else [dtype or inputs[0].dtype])
        ]
        self.operators.append(Operator(kind, inputs, outputs, options, name))
        model = self.model(*outputs)
        runs = map(LiteRtSession(serialize(model), model, 1, xnnpack=False), self.feeds)
        for tensor, *arrays in zip(outputs, *runs, strict=True):
            lengths = zip(*(array.shape for array in arrays), strict=True)
            tensor.shape = tuple(each[0] if len(set(each)) == 1 else None for each in lengths)
        return outputs if is_list else outputs[0]

    def conv(self, x, channels=4, kernel=(1, 1), groups=1, **options):
        weights = self.weights(channels, *kernel, x.shape[-1] // groups)
        return self("CONV_2D", x, weights, self.weights(channels), **WINDOW | options)

    def dense(self, x, width, **options):
        weights, bias = self.weights(width, x.shape[-1]), self.weights(width)
        return self("FULLY_CONNECTED", x, weights, bias, **options)

    def length(self, x, axis):
        return self("GATHER", self("SHAPE", x, dtype="i4", outType=2), axis)

    def pack(self, *parts):
        return self("PACK", *parts, valuesCount=len(parts))

    def quantize(self, x, scale=0.03, zero_point=5, dtype="i1"):
        return self("QUANTIZE", x, dtype=dtype, coding=Quantization.of(scale, zero_point))

    def codes(self, tensor, axis=0, highest=127):
        """Weights as int8, with a scale for each step of `axis`."""
        others = tuple(each for each in range(tensor.data.ndim) if each != axis)
        scale = np.abs(tensor.data).max(others, keepdims=True) / highest
        codes = np.rint(tensor.data / scale).astype("i1")
        coding = Quantization.of(scale, 0, axis or 0)
        return Tensor(f"{tensor.name}_codes", codes.dtype, codes.shape, codes, coding, highest < 8)

    def model(self, *outputs):
        ends = {f"y{at or ''}": tensor for at, tensor in enumerate(outputs)}
        return Model({"x": self.x}, ends, list(self.operators))

    def content(self, *outputs):
        return serialize(self.model(*outputs))

    def check(self, *outputs, least=100):
        """The lifted model, which must give what LiteRT does."""
        model = parse(content := self.content(*outputs))
        lifted = lift(model)
        onnx.checker.check_model(to_proto(lifted), full_check=True)
        ours = Session(lifted, threads=1, settings=UNFUSED)
        theirs = LiteRtSession(content, model, 1, xnnpack=False)
        for feeds in self.feeds:
            for expected, found in zip(theirs(feeds), ours(feeds), strict=True):
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
                assert np.array_equal(expected, found) or sqnr(expected, found) >= least
        return lifted


def kinds(model):
    return Counter(node.op_type for node in model.graph)


def classifier():
    """A net with a little of everything, and its output."""
    n = Net((2, 8, 8, 3), dynamic=[0])
    x = n("PAD", n.x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    x = n.conv(x, 8, (3, 3), padding="VALID", fusedActivationFunction="RELU6", name="stem")
    x = n("ADD", x, n.conv(x, 8, (3, 3), name="body"), name="sum")
    x = n("MEAN", x, [1, 2], name="pool")
    return n, n.dense(x, 5, name="head")
