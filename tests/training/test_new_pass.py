"""A new pass is one file: this one. It reaches the saved file, the debugger and training."""

from dataclasses import dataclass

import onnx
import pytest

import eightfold as ef
from eightfold.graph.editing import name_of, operand, operator_of
from eightfold.passes import Pass
from eightfold.rewrites.base import Rewrite
from tests.support import run, sqnr
from tests.support.recipes import add_pass
from tests.support.replay import replayed
from tests.training.frameworks import float_layers


@dataclass(frozen=True, eq=False)
class DropAbs(Rewrite):
    name = "drop_abs"
    node: str

    def apply(self, rewriter):
        node = rewriter.nodes[self.node]
        rewriter.mark_folded([node], node.predecessors()[0])
        node.outputs[0].replace_all_uses_with(operand(node))


@dataclass(frozen=True)
class DropAbsAfterRelu(Pass):
    before_calibration = True

    def choose(self, draft, calibration):
        for node in draft.graph.graph:
            if operator_of(node) == "Abs" and operator_of(operand(node).producer()) == "Relu":
                yield DropAbs(name_of(node))


def has_abs(model):
    """Left alone, an Abs becomes a LeakyRelu with a slope of -1."""
    return any(node.op_type in ("Abs", "LeakyRelu") for node in model.graph.node)


@pytest.mark.parametrize("trains", [False, True], ids=["quantize", "qat"])
def test_it_reaches_the_file_and_the_debugger(framework, trains, monkeypatch, tmp_path):
    model, x = framework.network("abs of ReLU"), framework.x
    ef.export_float(model, source := tmp_path / "float.onnx", x)
    assert has_abs(ef.quantize(source, x).model)
    add_pass(monkeypatch, "default", DropAbsAfterRelu(), at=0)
    if trains:
        model = framework.train(ef.prepare_qat(model, x))
        ef.export_float(model, source)
    result = ef.convert(model) if trains else ef.quantize(source, x)
    result.save(file := tmp_path / "int8.onnx")

    assert not has_abs(onnx.load(file)) and not float_layers(result)
    assert sqnr(framework.outputs(model), run(result, x)) > 25
    assert has_abs(onnx.load(source)) and not has_abs(replayed(source, result))
    debugger = ef.QuantizationDebugger(source, x, quantized_model=file)
    assert debugger.verdict() == "good" and len(debugger.layer_statistics) >= 3
