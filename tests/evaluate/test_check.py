"""Every result is run in its runtime, and its plan and warnings say what that showed."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends import onnx_file
from eightfold.errors import ModelError
from eightfold.graph.editing import Editor
from eightfold.graph.qdq.emit import emit
from eightfold.graph.simplify import normalized
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, sqnr

X = normal(8, 32, 8, 8)
SETTINGS = {
    "down": np.float32([1, 1, 0.5, 0.5]),
    "two": np.float32([2, 2]),
    "sizes": np.array([5, 7]),
    "pads": np.array([1, 2, 1, 2]),
    "axes": np.array([2, 3]),
}


def between_convolutions(step="Tanh(a)", before="a = Identity(first)"):
    text = f"""g (float[N, 32, 8, 8] x) => (float[N, 32, H, W] last) {{
        first = Conv(x, w1) {before} middle = {step} last = Conv(middle, w2) }}"""
    return model_from(text, 19, w1=(32, 32, 3, 3), w2=(32, 32, 3, 3), **SETTINGS)


@pytest.fixture
def silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ef.EightfoldWarning)
        yield


def test_a_healthy_result_has_its_true_figure_and_no_warning(silent):
    model = between_convolutions()
    result = ef.quantize(model, X)
    trial, held_out = ef.quantize(model, np.delete(X, [1, 6], 0), effort="fast"), X[[1, 6]]
    fast = ef.quantize(model, X, effort="fast").check
    assert fast.sqnr == pytest.approx(sqnr(run(model, held_out), run(trial, held_out)), abs=0.01)
    assert (
        result.check == replace(fast, sqnr=result.check.sqnr) and result.check.sqnr > fast.sqnr - 1
    )
    assert (fast.verdict, fast.samples, fast.repairs, fast.warnings) == ("good", 2, (), ())
    assert result.config == ef.QuantConfig()


def test_a_verdict_needs_data(silent):
    model, weights_only = between_convolutions(), ef.QuantConfig(None, effort="fast")
    blind = ef.quantize(model, config=weights_only).check
    assert (blind.sqnr, blind.samples, blind.verdict) == (None, 0, None)
    result = ef.quantize(model, X, config=weights_only)
    assert result.check.sqnr == pytest.approx(sqnr(run(model, X), run(result, X)), abs=0.01)
    assert (result.check.samples, result.check.verdict) == (8, "good")


@pytest.mark.parametrize("before", ["a = Identity(first)", "a = Tanh(first)"])
@pytest.mark.parametrize(
    "step",
    [
        'Resize<mode = "cubic">(a, , down)',
        'Resize<mode = "nearest", axes = [2, 3]>(a, , two)',
        'Resize<mode = "linear", axes = [3, 2]>(a, , , sizes)',
        "CenterCropPad<axes = [2, 3]>(a, sizes)",
        "Pad(a, pads, , axes)",
        'Pad<mode = "reflect">(a, pads, , axes)',
    ],
)
def test_the_layout_optimizer_cannot_break_a_resize_or_a_pad(step, before, silent):
    model = between_convolutions(step, before)
    result = ef.quantize(model, X, config=ef.QuantConfig(repair=False))
    assert sqnr(run(model, X), run(result, X)) > 28
    assert kernels(result)["QLinearConv"] == 2
    assert ef.QuantizationDebugger(model, X, quantized_model=result).verdict().healthy


@pytest.fixture
def breaks_middle(monkeypatch):
    """As a runtime might: `middle` fails when it runs, unless the layer before it is float."""

    def broken(graph, plan, *rest):
        model = emit(graph, plan, *rest)
        if plan.weight_site("first"):
            middle = next(node for node in model.graph if node.name == "middle")
            editor = Editor(model.graph)
            middle.op_type = "Reshape"
            middle.resize_inputs(2)
            shape = editor.add("Shape", [model.graph.inputs[0]], "wrong")
            middle.replace_input_with(1, shape)
            editor.finish()
        return model

    monkeypatch.setattr(onnx_file, "emit", broken)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_an_unknown_failure_falls_back_around_the_guilty_node(breaks_middle, effort):
    model = model_from(
        """g (float[N, 32, 8, 8] x) => (float[N, 32, 6, 6] far) {
            first = Conv(x, w1) middle = Tanh(first) near = Conv(middle, w2) far = Conv(near, w3)
        }""",
        w1=(32, 32, 3, 3),
        w2=(32, 32, 1, 1),
        w3=(32, 32, 1, 1),
    )
    result = ef.quantize(model, X, effort=effort)
    assert sqnr(run(model, X), run(result, X)) > 30
    assert kernels(result)["QLinearConv"] == 1
    assert "'middle'" in result.check.repairs[0]
    assert ef.quantize(model, X, config=result.config).model == result.model
    with pytest.raises(ModelError, match="fails at the node 'middle'.*float model runs"):
        ef.quantize(model, X, config=ef.QuantConfig(repair=False))


def test_a_model_that_the_runtime_cannot_run_in_float_either_is_returned_with_a_warning():
    text = "g (float[N, 64] x) => (y) { a = MatMul(x, w) y = com.microsoft.Mystery(a) }"
    with pytest.warns(ef.EightfoldWarning, match="could not be checked.*Mystery"):
        result = ef.quantize(model_from(text, w=(64, 64)), config=ef.QuantConfig(None))
    assert Graph(result).codes("a").dtype == np.int8


def test_a_layer_that_the_runtime_leaves_in_float_is_named_and_the_plan_admits_it(
    monkeypatch, tmp_path
):
    def unfusable(graph, plan, *rest):
        sites = tuple(site for site in plan.sites if site.name != "last")
        return emit(graph, replace(plan, sites=sites), *rest)

    monkeypatch.setattr(onnx_file, "emit", unfusable)
    with pytest.warns(ef.EightfoldWarning, match="runs 'last' in float, though planned") as caught:
        result = ef.quantize(between_convolutions(), X)
    assert caught[0].filename == __file__
    assert float_kernels(result) == 1
    assert "did not fuse" in result.plan.float_layers["last"]
    assert "first" not in result.plan.float_layers
    stored = {entry.key: entry.value for entry in result.model.metadata_props}["eightfold.plan"]
    assert '["last","Conv","partial"' in stored


def test_a_file_that_is_no_smaller_names_the_layers_that_keep_it_large():
    model = model_from(
        "g (float[N, 4] x) => (y) { small = MatMul(x, w) y = MatMul(small, v) }",
        w=(4, 4),
        v=(4, 2000),
    )
    config = ef.QuantConfig()
    config.add_name_config("y")
    with pytest.warns(ef.EightfoldWarning, match="no smaller.*weights of 'y' stay float"):
        result = ef.quantize(model, normal(16, 4), config=config)
    assert result.model.ByteSize() > model.ByteSize()


def test_the_reference_is_the_users_own_model_and_not_our_float_graph(monkeypatch):
    def spoiling(model):
        model = normalized(model)
        next(node for node in model.graph if node.name == "middle").op_type = "Sigmoid"
        return model

    monkeypatch.setattr("eightfold.frontends.onnx.normalized", spoiling)
    with pytest.raises(ef.AccuracyError, match="Even before quantization") as caught:
        ef.quantize(between_convolutions(), X)
    assert caught.value.result.check.sqnr < 5


@pytest.mark.keras
def test_keras_models_are_checked_against_keras_and_after_training(silent):
    import keras

    from tests.support.keras_models import functional, outputs_of

    model, x = functional(keras.layers.Dense(64), (64,)), normal(8, 64)
    (exact,), trial = (
        outputs_of(model, x),
        ef.quantize(model, np.delete(x, [1, 6], 0), effort="fast"),
    )
    assert ef.quantize(model, x, effort="fast").check.sqnr == pytest.approx(
        sqnr(exact[[1, 6]], run(trial, x[[1, 6]])), abs=0.01
    )
    qat, other = ef.prepare_qat(model, x), normal(8, 64, seed=1)
    for given, samples in ((None, x), (other, other)):
        result, (exact,) = ef.convert(qat, given), outputs_of(model, samples)
        assert result.check.sqnr == pytest.approx(sqnr(exact, run(result, samples)), abs=0.01)
        assert (result.check.verdict, result.check.held_out) == ("good", False)


@pytest.mark.keras
def test_convert_refuses_a_file_that_does_not_load(monkeypatch):
    import keras

    from tests.support.keras_models import functional

    def broken(*arguments):
        model = emit(*arguments)
        next(node for node in model.graph if node.name == "dense").op_type = "Odd"
        return model

    qat = ef.prepare_qat(functional(keras.layers.Dense(8, name="dense"), (8,)), normal(8, 8))
    monkeypatch.setattr(onnx_file, "emit", broken)
    with pytest.raises(ModelError, match="fails at the node 'dense'"):
        ef.convert(qat)


SPLIT = """g (float[N, 64] x) => (y) { a = MatMul(x, w)  s = SplitToSequence<axis = 1>(a, half)
    p = SequenceAt(s, zero)  y = Tanh(p) }"""


def test_a_split_into_a_sequence_runs_in_an_old_opset():
    model, x = model_from(SPLIT, w=(64, 64), half=np.array(32), zero=np.array(0)), normal(32, 64)
    assert sqnr(run(model, x), run(ef.quantize(model, x), x)) > 25


def test_a_model_that_simplification_breaks_is_refused_even_without_data(monkeypatch):
    monkeypatch.setattr("eightfold.graph.simplify._fix_splits", lambda model: None)
    model = model_from(SPLIT, w=(64, 64), half=np.array(32), zero=np.array(0))
    with pytest.raises(ModelError, match="Your model runs, but not"):
        ef.quantize(model, config=ef.QuantConfig(ef.quanters.Dynamic()))


def test_a_product_without_weights_is_not_blamed_for_the_size():
    model = model_from(
        "g (float[N, 4, 4] x) => (y) { a = MatMul(x, w) y = MatMul(a, a) }", w=(4, 4)
    )
    config = ef.QuantConfig()
    config.add_name_config("y")
    with pytest.warns(ef.EightfoldWarning, match="no smaller.*since its scales and Q/DQ nodes"):
        result = ef.quantize(model, normal(16, 4, 4), config=config)
    assert "y" in result.plan.float_layers


def test_a_file_that_unrolling_makes_larger_says_so():
    model = model_from(
        "g (float[1, 3, 4] x) => (y) { t = Transpose<perm = [1, 0, 2]>(x) "
        "all, y = GRU<hidden_size = 4>(t, w, r) }",
        w=(1, 12, 4),
        r=(1, 12, 4),
    )
    with pytest.warns(ef.EightfoldWarning, match="no smaller.*unrolled.*'all'.*export one step"):
        ef.quantize(model, normal(8, 3, 4), target="litert-micro")
