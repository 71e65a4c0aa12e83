"""`float16=True` keeps in float32 what needs it. ONNX's evaluator runs files as written."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import eightfold as ef
from tests.support import model_from, normal, run, sqnr

HALF = ef.QuantConfig(target="tensorrt", float16=True, repair=False)
X = normal(16, 5, 32)
X[:, -1] = 0
BODIES = {
    "squares": "p = Pow(h, two) v = ReduceMean<axes = [-1]>(p) e = Add(v, tiny) s = Sqrt(e) "
    "n = Div(h, s)",
    "a product with itself": "p = Mul(h, h) v = ReduceMax<axes = [-1]>(p) e = Add(v, tiny) "
    "n = Div(p, e)",
    "an epsilon": "a = Abs(h) m = ReduceMax<axes = [-1]>(a) c = Clip(m, tiny) n = Div(h, c)",
    "a large tensor": "big = Mul(h, thousand) n = Div(big, thousand)",
    "sizes": "s = Size(h) f = Cast<to = 1>(s) odd = Add(f, one) o = Sub(odd, f) n = Mul(h, o)",
    "a mask's fill": "b = Less(h, one) m = Where(b, lowest, one) a = Add(h, m) n = Softmax(a)",
    "no float16 form": "b = IsInf(h) c = Celu(h) n = Where(b, h, c)",
    "a branch": "m = ReduceMax<keepdims = 0>(h) c = Greater(m, one) n = If(c) <then_branch = t () "
    "=> (float[N, 5, 32] a) { a = Neg(h) }, else_branch = e () => (float[N, 5, 32] b) "
    "{ b = Identity(h) }>",
}
NUMBERS = {"one": 1, "two": 2, "tiny": 1e-12, "thousand": 1000, "lowest": -1e30}


def as_written(model):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": X})[0]


@pytest.mark.parametrize("body", BODIES)
def test_the_file_is_valid_and_as_good_as_in_float32(body):
    used = {name: np.float32(x) for name, x in NUMBERS.items() if name in BODIES[body]}
    ends = "g (float[N, 5, 32] x) => (float[N, 5, 8] y)"
    text = f"{ends} {{ h = MatMul(x, w) {BODIES[body]} y = MatMul(n, last) }}"
    model = model_from(text, w=normal(32, 32, scale=30), last=(32, 8), **used)
    result = ef.quantize(model, X, config=HALF)
    onnx.checker.check_model(result.model, full_check=True)
    single = ef.quantize(model, X, config=HALF.replace(float16=False)).verify(X).sqnr
    found = sqnr(run(model, X), as_written(result.model))
    assert found > single - 1 and result.verify(X).sqnr == pytest.approx(found, abs=1)
    assert any(x.data_type == onnx.TensorProto.FLOAT16 for x in result.model.graph.initializer)


def test_verify_sees_another_tools_overflow():
    model = model_from(
        "g (float[N, 5, 32] x) => (float[N, 5, 32] y) { m = Mul(x, k) p = Mul(m, m) y = Sqrt(p) }",
        k=np.float32(500),
    )
    overflowing = model_from(
        """g (float[N, 5, 32] x) => (float[N, 5, 32] y) {
            h = Cast<to = 10>(x) q = QuantizeLinear(h, s, z) d = DequantizeLinear(q, s, z)
            m = Mul(d, k) p = Mul(m, m) c = Min(p, top) r = Sqrt(c) y = Cast<to = 1>(r)
        }""",
        opset=19,
        s=np.float16(0.03),
        z=np.int8(0),
        k=np.float16(500),
        top=np.float16(np.inf),
    )
    assert not ef.verify(model, overflowing, X, target="tensorrt").sqnr > 0
