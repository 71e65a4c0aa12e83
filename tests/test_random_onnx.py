"""Random ONNX graphs: every result is valid, obeys its target, and stays near the float model."""

import onnx
import pytest

import eightfold as ef
from eightfold.quanters import MinMax
from tests.support import float_kernels, run_all, sqnr
from tests.support.litert import content_of, float_layers, run_lite
from tests.support.random_networks import CONFIGS, X, random_model


@pytest.mark.parametrize("seed", range(54))
@pytest.mark.slow
def test_random_graph(seed, monkeypatch):
    monkeypatch.setattr("eightfold.evaluate.timing._MOST_ROUNDS", 7)
    model, config = random_model(seed), CONFIGS[seed % len(CONFIGS)]
    result = ef.quantize(model, X, config=config)
    onnx.checker.check_model(result.model, full_check=True)
    assert (
        result.model.SerializeToString()
        == ef.quantize(model, X, config=config).model.SerializeToString()
    )
    verification = result.verify(X)
    assert not verification.violations
    debugger = ef.QuantizationDebugger(model, X[:2], quantized_model=result.model)
    debugger.run()
    assert debugger.model_statistics["probed_sqnr"] > 15
    if config.target == "tensorrt":
        assert sqnr(run_all(model, X), run_all(result, X, fuse=False)) > 15
        return
    assert verification.sqnr > 15
    if config.activation is not None:
        transposed = sum(node.op_type == "ConvTranspose" for node in model.graph.node)
        assert float_kernels(result) == transposed


LITERT_CONFIGS = [
    *(x.replace(target="litert") for x in (*CONFIGS[:3], CONFIGS[4], *CONFIGS[6:8])),
    ef.QuantConfig(MinMax(bits=7), MinMax(), target="litert"),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(42))
def test_random_graph_on_litert(seed):
    model, config = random_model(seed), LITERT_CONFIGS[seed % len(LITERT_CONFIGS)]
    result = ef.quantize(model, X, config=config)
    content = content_of(result)
    assert not result.artifact.violations()
    assert config.activation is None or float_layers(content) == 0
    for xnnpack in (True, False):
        found = run_lite(content, X, xnnpack)
        assert sqnr(run_all(model, X), [found[y.name] for y in model.graph.output]) > 15
