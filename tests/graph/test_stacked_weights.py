import numpy as np
import pytest

import eightfold as ef
from eightfold.inspection import inspect_model
from tests.debugging.cases import debugged
from tests.support import model_from, normal, run, sqnr
from tests.support.packages import need

# Experts and output channels differ a hundredfold, so only a scale for each pair can hold them.
GAINS = np.geomspace(0.01, 1, 8 * 32, dtype="f").reshape(32, 8).T[:, None]
STACK = normal(8, 64, 32) * np.random.default_rng(0).permuted(GAINS, axis=2)
ROUTED = "s = MatMul(x, router) picked = ArgMax<axis = 1, keepdims = 0>(s)"
FORMS = {
    "picked": (f"{ROUTED} w = Gather(stack, picked) r = Unsqueeze(x, one) y = MatMul(r, w)", STACK),
    "picked, on the left": (
        f"{ROUTED} w = Gather(stack, picked) r = Unsqueeze(x, two) y = MatMul(w, r)",
        STACK.swapaxes(1, 2),
    ),
    "picked, then transposed": (
        f"""{ROUTED} g = Gather(stack, picked) w = Transpose<perm = [0, 2, 1]>(g)
        r = Unsqueeze(x, one) y = MatMul(r, w)""",
        STACK.swapaxes(1, 2),
    ),
    "picked by GatherND": (
        f"""{ROUTED} at = Unsqueeze(picked, one) w = GatherND(stack, at)
        r = Unsqueeze(x, one) y = MatMul(r, w)""",
        STACK,
    ),
    "all at once": ("r = Unsqueeze(x, both) y = MatMul(r, stack)", STACK),
    "all at once, on the left": (
        "r = Unsqueeze(x, around) y = MatMul(stack, r)",
        STACK.swapaxes(1, 2),
    ),
}
X = normal(32, 64)


def experts(form):
    text, stack = FORMS[form]
    axes = {"one": [1], "two": [2], "both": [1, 2], "around": [1, 3]}
    model = model_from(
        f"f (float[N, 64] x) => (float[] y) {{ {text} }}", stack=stack, router=(64, 8), **axes
    )
    config = ef.QuantConfig()
    if "picked" in form:  # A rounded router would pick other experts.
        config.add_name_config("s", None, None)
    return model, config


@pytest.mark.parametrize("form", FORMS)
def test_each_expert_and_output_channel_has_a_scale(form):
    model, config = experts(form)
    result = ef.quantize(model, X, config=config)
    stored = {(x.data_type, np.prod(x.dims)) for x in result.model.graph.initializer}
    assert (3, STACK.size) in stored and (1, STACK.size) not in stored
    expected, actual = (run(each, X).reshape(len(X), -1) for each in (model, result))
    assert min(map(sqnr, expected.T, actual.T)) > 33
    assert result.verify(X).sqnr > 38


def test_inspect_and_the_debugger_show_the_stack(tmp_path):
    model, config = experts("picked")
    ef.quantize(model, X, config=config).save(path := tmp_path / "q.onnx")
    rows = {row.name: row for row in inspect_model(path, config).layers}
    assert (rows["w"].status, rows["w"].weights) == ("integer", "int8 per channel")
    found = debugged(model, X, quantized_model=path).layer_statistics
    assert 42 < found["w"]["sqnr"] < 48


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_size_budget_gives_the_stack_4_bits(form):
    model, config = experts(form)
    result = ef.tune(model, X, max_size=0.25, config=config)
    assert [x.format.bits for x in result.plan.sites if x.kind == "weight"] == [4]
    assert sqnr(run(model, X), run(result, X)) > 19


@pytest.mark.slow
@pytest.mark.parametrize("form", ["picked", "all at once"])
@pytest.mark.parametrize(("target", "package"), [("openvino",) * 2, ("litert", "ai_edge_litert")])
def test_other_targets_store_the_stack_as_integers(target, package, form):
    need(package)
    model, config = experts(form)
    result = ef.quantize(model, X, config=config, target=target)
    assert result.artifact.size() < 0.4 * STACK.nbytes
    assert sqnr(run(model, X), result.predict(X)[0]) > 35


def test_a_target_without_integer_tables_says_so():
    model, config = experts("picked")
    result = ef.quantize(model, X, config=config, target="tensorrt")
    assert "cannot look up rows in a table" in result.plan.float_layers["w"]
