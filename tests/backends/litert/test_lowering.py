"""Each ONNX operator, lowered in float, gives in LiteRT what it gives in ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.backends import BACKENDS
from eightfold.backends.litert.lowering.builder import LOWERINGS
from tests.backends.litert import test_recurrent
from tests.support import model_from, normal, run
from tests.support.litert import operators, run_lite

CONSTANTS = {
    "kernel": (4, 4, 3, 3),
    "grouped": (4, 2, 3, 3),
    "depthwise": (8, 1, 3, 3),
    "line": (4, 4, 3),
    "bias": (4,),
    "row": (8,),
    "matrix": (8, 5),
    "dense": (3, 192),
    "column": (4, 1, 1),
    "spread": np.float32([1, 2, 0.5, 3]),
    "halves": (2,),
    **{name: np.float32(x) for name, x in {"nil": 0, "half": 0.5, "two": 2, "six": 6}.items()},
    **{name: np.array(x) for name, x in {"at0": 0, "at1": 1, "at3": 3, "last": -1}.items()},
    **{f"axis{n}": np.array([n]) for n in range(4)},
    "end": np.array([-1]),
    "plane": np.array([2, 3]),
    "picks": np.array([2, -1, 0]),
    "pairs": np.array([[0, 1], [1, 3]]),
    "amounts": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "rows": np.array([0, 4, -1]),
    "twice": np.array([1, 2, 1, 2]),
    "double": np.float32([1, 1, 2, 2]),
    "triple": np.float32([1, 1, 3, 3]),
}
UNARY = """Abs Ceil Cos Dropout Elu Elu<alpha=0.3> Erf Exp Floor Gelu GlobalAveragePool
    GlobalMaxPool HardSigmoid HardSwish Identity LeakyRelu LogSoftmax LpNormalization<axis=1>
    LRN<size=3> Mish Neg Relu Round Selu Sigmoid Sign Sin Softmax Softmax<axis=1> Softplus Softsign
    Tanh Flatten Flatten<axis=2> Transpose<perm=[0,3,1,2]> ArgMax<axis=1> ArgMin<axis=3,keepdims=0>
    Shape Size IsNaN IsInf Trilu Trilu<upper=0> DepthToSpace<blocksize=2>
    DepthToSpace<blocksize=2,mode="CRD"> SpaceToDepth<blocksize=2> MaxPool<kernel_shape=[2,2]>
    MaxPool<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]>
    AveragePool<kernel_shape=[2,2],strides=[2,2]> AveragePool<kernel_shape=[3,3],pads=[1,1,1,1]>
    AveragePool<kernel_shape=[3,3],pads=[1,1,1,1],count_include_pad=1>"""
CASES = [
    *(f"y = {operator}(c)" for operator in UNARY.split()),
    *(f"a = Abs(c) y = {op}(a)" for op in "Log Sqrt Reciprocal ReduceLogSum".split()),
    *(f"y = {op}(c, x)" for op in "Add Sub Mul Div Max Min Sum".split()),
    *(f"y = {op}(c, row)" for op in "Add Div Equal Greater GreaterOrEqual Less".split()),
    *(f"a = Less(c, nil) b = LessOrEqual(x, nil) y = {op}(a, b)" for op in ("And", "Or", "Xor")),
    *(f"y = Reduce{op}(c, plane)" for op in "L1 L2 Max Mean Min Sum SumSquare".split()),
    "y = ReduceProd<keepdims=0>(c, axis1)",
    "r = Relu(c) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)",
    "y = Clip(c, nil, six)",
    "y = Clip(c, half, two)",
    "y = PRelu(c, column)",
    "y = Pow(c, two)",
    "a = Abs(c) y = Pow(a, column)",
    "a = Cast<to=7>(c) y = Mod(a, at3)",
    "a = Greater(c, x) b = Not(a) y = Where(b, c, half)",
    "a = Greater(c, x) y = CastLike(a, x)",
    "y = CumSum(c, at3)",
    "y, z = TopK<axis=1>(c, axis2)",
    "y = Conv<strides=[2,2], pads=[1,1,1,1]>(c, kernel)",
    "y = Conv<dilations=[2,2], pads=[2,2,2,2], group=2>(c, grouped, bias)",
    "y = Conv<group=4>(c, depthwise)",
    'y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(c, kernel)',
    "a = Reshape(c, rows) b = Conv<pads=[2,0]>(a, line) r = Relu(b) y = Conv<strides=[2]>(r, line)",
    "y = ConvTranspose<strides=[2,2]>(c, kernel, bias)",
    "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(c, kernel)",
    "y = ConvTranspose<strides=[1,2], group=2>(c, grouped)",
    "a = Reshape(c, rows) y = ConvTranspose<strides=[3]>(a, line, bias)",
    "y = Resize(c, , double)",
    "y = Resize(c, , triple)",
    'y = Resize<mode="linear">(c, , double)',
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(c, , triple)',
    "y = MatMul(c, matrix)",
    "t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(c, t)",
    "f = Flatten(c) y = Gemm<transB=1, alpha=0.5>(f, dense, half)",
    'y = Einsum<equation="nchw,ndhw->ncd">(c, x)',
    "y = BatchNormalization(c, bias, bias, bias, spread)",
    "y = InstanceNormalization(c, spread, bias)",
    "y = GroupNormalization<num_groups=2>(c, spread, bias)",
    "y = LayerNormalization(c, row, row)",
    "y = RMSNormalization(c, row)",
    "y = Concat<axis=1>(c, x)",
    "y = Concat<axis=2>(c, x)",
    "a, y = Split<axis=1, num_outputs=2>(c)",
    "y = Slice(c, axis1, end, axis2)",
    "y = Slice(c, end, axis0, axis3, end)",
    "y = Gather<axis=1>(c, picks)",
    "y = Gather<axis=2>(c, last)",
    "y = GatherND(c, pairs)",
    "i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(c, i)",
    "y = Pad(c, amounts, half)",
    'y = Pad<mode="reflect">(c, amounts)',
    "y = Tile(c, twice)",
    "u = Unsqueeze(c, axis1) r = Relu(u) y = Squeeze(r, axis1)",
    "s = Shape(x) m = ReduceMean(c, plane) y = Expand(m, s)",
    "s = Shape(x) z = ConstantOfShape<value = float[1] {2}>(s) y = Mul(c, z)",
    "s = Shape(c) n = Gather(s, at0) y = Range(at0, n, at1)",
    "s = Shape(x) f = Flatten(c) y = Reshape(f, s)",
]


def model_of(body, shape):
    """`c` is a convolution's result, and so lies channels-last."""
    body = f"c = Conv<pads=[1,1,1,1]>(x, kernel, bias) {body}"
    used = {name: x for name, x in CONSTANTS.items() if name in body}
    model = model_from(f"g (float[{shape}] x) => (float y) {{ {body} }}", 23, **used)
    model.ir_version = 11
    model.graph.output[0].ClearField("type")
    return model


def lowered(model):
    return BACKENDS["litert"].read(ir.from_proto(model)).content


@pytest.mark.parametrize("body", CASES)
def test_operator(body):
    for shape, batches in {"2, 4, 6, 8": [2], "N, 4, H, 8": [2, 3]}.items():
        model = model_of(body, shape)
        content = lowered(model)
        for batch, xnnpack in zip(batches, (True, False), strict=False):
            x = normal(batch, 4, 6, 8)
            expected, found = run(model, x), run_lite(content, x, xnnpack)["y"]
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)


def test_every_lowering_has_a_case():
    tested = {node.op_type for body in CASES for node in model_of(body, "1").graph.node}
    quantizers = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
    recurrent = (
        test_recurrent.GATES.keys()
    )  # Their cases need states, and have a file of their own.
    assert LOWERINGS.keys() - tested == quantizers | recurrent


def test_a_chain_of_convolutions_is_turned_only_at_its_ends():
    body = """r = Relu(c) a = Conv(r, kernel) m = Mul(a, column) p = Pad(m, amounts)
        j = Concat<axis=2>(p, p) u = Resize(j, , double) y = Conv(u, kernel)"""
    assert operators(lowered(model_of(body, "N, 4, 6, 8")))["TRANSPOSE"] == 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Atan(c)", r"'y' \(Atan\): Eightfold has no LiteRT form"),
        ('y = Resize<mode="cubic">(c, , double)', r"'y' \(Resize\): .*'cubic'"),
        ("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(c)", r"'y' \(MaxPool\): .*no dilation"),
        ('y = Pad<mode="wrap">(c, amounts)', r"'y' \(Pad\): .*'wrap'"),
        ("z, y = MaxPool<kernel_shape=[2,2]>(c)", r"'z' \(MaxPool\): .*only its first output"),
    ],
)
def test_what_litert_lacks_is_refused_before_any_calibration(body, cause, monkeypatch):
    monkeypatch.setattr("eightfold.pipeline.collect", pytest.fail)
    with pytest.raises(ef.ModelError, match=f"{cause}.*'onnxruntime'"):
        ef.quantize(model_of(body, "N, 4, 6, 8"), normal(4, 4, 6, 8), target="litert")
