"""Integer attention, run in ONNX Runtime."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.backends.onnxruntime.costs import COSTS
from eightfold.graph.attention import AttentionSize
from eightfold.placement.costs import AttentionForm, fastest_attention
from eightfold.quanters import Auto
from tests.support import kernels, run, run_all, sqnr
from tests.support.attention import FORMS, attention, tokens
from tests.support.recipes import prefer_integer_attention

LENGTH = 200
DATA = tokens(8, LENGTH)
SINGLES = [{name: x[row : row + 1] for name, x in DATA.items()} for row in range(8)]
WHOLE, SCORES = AttentionForm(True, True, True), AttentionForm(True, True, False)


def alone(**settings):
    """A config in which the layers around the attention add next to no noise."""
    config = ef.QuantConfig(**settings)
    config.add_name_config(["q0", "k0", "v0", "y"], activation=None, weight=None)
    config.add_name_config("copy", activation=None, weight=ef.AUTO)
    return config


def integer_products(result):
    layers = (x for x in result.plan.layers if x.op_type == "MatMul" and x.status == "integer")
    return {x.name for x in layers} - result.plan.weighted_layers


def at_tokens(model, feeds):
    return run(model, feeds)[feeds["mask"] > 0]


@pytest.fixture
def integer(monkeypatch):
    prefer_integer_attention(monkeypatch)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_runs_in_integers_at_any_length(form, integer):
    model = attention(form)
    result = ef.quantize(model, SINGLES, config=alone(repair=False))
    onnx.checker.check_model(result.model, full_check=True)
    # Probabilities that do not sum to one would get too much of the values' mean back.
    others = {"gated": {"scores"}, "joined": {"scores", "o3"}, "heads first": set()}
    expected = others.get(form, {"scores", "mixes"})
    assert integer_products(result) == expected
    assert kernels(result)["MatMulIntegerToFloat"] == 2 * len(expected)  # In both branches.
    assert not result.check.warnings
    # Whole tensors, one tile for each head, and three tiles of which the last overlaps.
    for count, length in ((2, 24), (3, LENGTH), (2, 1051)):
        feeds = tokens(count, length, seed=1)
        least = 20 if form in ("capped", "queries as values") else 25
        assert sqnr(at_tokens(model, feeds), at_tokens(result, feeds)) > least, length


def test_tiles_compute_what_whole_tensors_do(integer, monkeypatch):
    model, feeds = attention("causal", opset=18), tokens(2, 1051, seed=1)
    tiled = ef.quantize(model, DATA, config=alone(repair=False))
    monkeypatch.setattr("eightfold.graph.qdq.tiles.FEWEST_SCORES", 1 << 40)
    whole = ef.quantize(model, DATA, config=alone(repair=False))
    assert whole.model != tiled.model
    assert sqnr(run(whole, feeds), run(tiled, feeds)) > 60


def test_padding_stays_out_of_the_ranges(integer):
    model, feeds = attention("padded"), tokens(4, LENGTH, seed=1)
    plain, loud = (
        ef.quantize(model, tokens(8, LENGTH, padding=x), config=alone(repair=False))
        for x in (1, 300)
    )
    assert integer_products(loud) == {"scores", "mixes"}
    np.testing.assert_array_equal(run(plain, feeds), run(loud, feeds))
    other_padding = tokens(4, LENGTH, seed=1, padding=300)
    np.testing.assert_array_equal(at_tokens(plain, feeds), at_tokens(plain, other_padding))


@pytest.mark.parametrize("length", [24, LENGTH])
def test_a_query_that_sees_no_key_gets_zeros(length, integer):
    result = ef.quantize(attention("guarded"), DATA, config=alone(repair=False))
    feeds = tokens(2, length)
    feeds["mask"][1] = 0
    given = run(result, feeds)
    assert given[0].any() and np.isfinite(given).all() and not given[1].any()


def test_no_pair_of_products_can_saturate(integer):
    result = ef.quantize(attention(), DATA, config=alone(repair=False))
    for product in ("scores", "mixes"):
        left, right = (result.plan.site_for((product, index), None).format for index in (0, 1))
        assert 2 * left.highest * max(right.highest, -right.lowest) < 2**15
    wild = {name: x * 50 if name == "x" else x for name, x in tokens(1, LENGTH).items()}
    unfused = run_all(result, wild, fuse=False)[0]
    assert sqnr(unfused, run(result, wild)) > 40


def test_the_judge_keeps_attention_that_costs_little(integer):
    result = ef.quantize(attention("padded"), DATA, config=ef.QuantConfig(weight=Auto(bits=5)))
    assert integer_products(result) == {"scores", "mixes"}
    assert not result.check.repairs


def test_the_judge_undoes_attention_that_costs_more(integer):
    model = attention("padded", sharpness=8)
    unjudged, result = (ef.quantize(model, DATA, config=alone(repair=x)) for x in (False, True))
    assert "scores" not in integer_products(result)
    assert "integer attention" in result.check.repairs[0]
    assert result.check.sqnr > unjudged.check.sqnr + 3
    assert ef.quantize(model, DATA, config=result.config).model == result.model


@pytest.mark.parametrize("form", ["plain", "joined", "repeated mask"])
def test_an_empty_batch_runs(form, integer):
    result = ef.quantize(attention(form), DATA, config=alone(repair=False))
    feeds = {name: x[:0] for name, x in DATA.items()}
    assert run(result, feeds).shape == feeds["x"].shape


def test_a_file_whose_opset_is_raised_keeps_its_tiles(integer):
    config = alone(repair=False)
    config.add_name_config("copy", activation=None, weight=Auto(bits=4))
    result = ef.quantize(model := attention("padded"), DATA, config=config)
    assert integer_products(result) == {"scores", "mixes"} and kernels(result)["Loop"] == 1
    assert sqnr(at_tokens(model, DATA), at_tokens(result, DATA)) > 25


@pytest.mark.parametrize("form", ["padded", "queries as values"])
def test_a_rule_keeps_a_product_in_float_and_in_tiles(form, integer):
    model, config = attention(form), alone(repair=False)
    config.add_name_config(["scores", "mixes"], activation=None, weight=None)
    result, feeds = ef.quantize(model, DATA, config=config), tokens(2, 1051, seed=1)
    assert not integer_products(result) and kernels(result)["Loop"] == 1
    assert sqnr(run(model, feeds), run(result, feeds)) > 80


def test_layers_that_round_by_token_get_integer_attention_too(integer):
    model = attention("padded")
    result = ef.quantize(model, DATA, config=ef.QuantConfig(ef.quanters.PerToken(), repair=False))
    assert integer_products(result) == {"scores", "mixes"}
    assert sqnr(at_tokens(model, DATA), at_tokens(result, DATA)) > 20


def test_short_attention_stays_as_it_is():
    result = ef.quantize(attention("padded"), tokens(8, 64))
    assert not integer_products(result) and not kernels(result)["If"]


def test_long_attention_is_integer_by_the_real_costs():
    result = ef.quantize(attention(), tokens(2, 1500), config=ef.QuantConfig(repair=False))
    assert integer_products(result) == {"scores", "mixes"}


@pytest.mark.parametrize(
    ("heads", "length", "channels", "form"),
    [(6, 1500, 64, WHOLE), (12, 512, 32, SCORES), (12, 197, 64, AttentionForm())],
)
def test_the_cost_model_chooses_by_size(heads, length, channels, form):
    size = AttentionSize(heads, length, length, channels, channels, 3)
    assert fastest_attention(size, [AttentionForm(True), SCORES, WHOLE], COSTS) == form


def test_the_debugger_ranks_the_products(integer):
    model = attention("padded", sharpness=8)
    result = ef.quantize(model, DATA, config=alone(repair=False))
    findings = ef.QuantizationDebugger(model, DATA, quantized_model=result).ranking()
    assert findings[0].name == "scores" and "mixes" in [x.name for x in findings]


def test_with_no_data_to_judge_on_attention_is_only_tiled(integer):
    model = attention("padded")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[1].dim_value = LENGTH
    result = ef.quantize(model, statistics=ef.collect_statistics(model, DATA), config=alone())
    assert not integer_products(result) and kernels(result)["Loop"] == 1
    assert sqnr(run(model, DATA), run(result, DATA)) > 80
