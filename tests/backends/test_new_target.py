"""A new target is one file: this one. Its kernels take 16 bits, and one of them is Softmax."""

from collections import Counter

import numpy as np
import pytest

import eightfold as ef
from eightfold.arithmetic import Format
from eightfold.backends import BACKENDS
from eightfold.backends.base import Kernels
from eightfold.backends.onnx_file import FileRules, OnnxArtifact, OnnxBackend
from eightfold.graph.qdq.layers import store_weights, with_integer_bias
from eightfold.graph.qdq.reader import QdqNode
from eightfold.graph.qdq.writer import Encoding, quantize_activations
from eightfold.placement.target import Kernel, Target, kernels_for
from eightfold.quanters import Auto
from tests.support import model_from, normal, run_all, sqnr


class ToyArtifact(OnnxArtifact):
    is_simulated = True

    def runtime(self):
        return "the toy runtime"

    def session(self, threads=0, lean=False):
        return self.simulate(self.model, lean)

    def kernels(self):
        products = [node for node in self.model.graph if node.op_type == "Gemm"]
        floats = tuple(node.name for node in products if not QdqNode.feeding(node.inputs[0]))
        return Kernels(len(products) - len(floats), floats, 0, Counter())


TOY = OnnxBackend(
    Target(
        "toy",
        kernels={
            **kernels_for("Gemm LayerNormalization", Kernel("required", bits=(8, 16))),
            "Softmax": Kernel("required", scale=(0, 1), bits=(8, 16), standalone=True),
        },
        activations=(Format(), Format(16)),
        weights=Format(signed=True, symmetric=True, narrow=True),
        integer_bias=True,
    ),
    passes=(),
    encoding=Encoding((quantize_activations, store_weights), weight_forms=(with_integer_bias,)),
    rules=FileRules(("UINT8", "UINT16"), ("INT8", "INT32")),
    artifact=ToyArtifact,
)
TEXT = """g (float[N, 32] x) => (y) {
    a = Gemm(x, w1) norm = LayerNormalization(a, gamma) b = Gemm(norm, w2) y = Softmax(b) }"""


@pytest.mark.parametrize("bits", [8, 16])
def test_softmax_and_normalization_run_on_codes_of_either_width(bits, monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", TOY)
    model, x = model_from(TEXT, w1=(32, 32), gamma=np.ones(32, "f"), w2=(32, 8)), normal(64, 32)
    result = ef.quantize(model, x, config=ef.QuantConfig(Auto(bits=bits), target="toy"))
    assert not result.plan.float_layers and result.check.verdict == "good"
    assert {x.format.bits for x in result.plan.sites if x.kind != "weight"} == {bits}

    graph = result.artifact.as_qdq().graph
    for node in (x for x in graph if x.op_type in ("LayerNormalization", "Softmax")):
        assert QdqNode.feeding(node.inputs[0]).code_type.name == f"UINT{bits}"
        assert [each.op_type for each in node.successors()] == ["QuantizeLinear"]
    probabilities = run_all(result, x, fuse=False)[0]
    codes = probabilities * (2**bits - 1)
    np.testing.assert_allclose(codes, codes.round(), atol=0.01)
    assert sqnr(run_all(model, x)[0], probabilities) > 30 and not result.verify(x).violations


def test_a_target_without_such_kernels_keeps_them_in_float():
    model = model_from(TEXT, w1=(32, 32), gamma=np.ones(32, "f"), w2=(32, 8))
    assert ef.quantize(model, normal(64, 32)).plan.float_layers.keys() == {"norm", "y"}
