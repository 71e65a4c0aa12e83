"""Every rewrite keeps the float function and the interface, on seeded random graphs."""

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.algorithms.equalization import Equalize
from eightfold.algorithms.per_token import SpreadOutliers
from eightfold.algorithms.smoothquant import SmoothQuant
from eightfold.backends import BACKENDS
from eightfold.backends.onnxruntime.stems import UnrollStems
from eightfold.calibration.collect import Calibration
from eightfold.data import Dataset, Source
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.graph.control_flow import nested
from eightfold.graph.inputs import inputs_of
from eightfold.passes import run_passes
from eightfold.pipeline import Pipeline
from eightfold.quanters import Auto, PerToken
from eightfold.recipe import RECIPES
from eightfold.rewrites.activations import FORMS
from eightfold.rewrites.base import _BY_NAME, dump_rewrites, load_rewrites, replay
from tests.algorithms.random_graphs import (
    FAMILIES,
    random_model,
)
from tests.backends.litert.test_recurrent import CELLS, layer
from tests.support import model_from, normal, run_all, sqnr
from tests.support.attention import FORMS as ATTENTION_FORMS, attention, tokens
from tests.support.recipes import prefer_integer_attention, set_constants, with_constants
from tests.support.wide import transformer

CONFIGS = [
    ef.QuantConfig(),
    ef.QuantConfig(effort="high"),
    ef.QuantConfig(target="openvino"),
    ef.QuantConfig(effort="high", target="tensorrt"),
    ef.QuantConfig(),
    ef.QuantConfig(None, Auto(bits=4, block_size=16)),
]

# These move weights and biases on purpose, to make up for rounding.
COMPENSATING = {"CorrectBiases", "GPTQ"}
PLAN_ONLY = {
    *("ActivationScales", "FallBackToDynamic", "InferPartRanges", "KeepMinMax", "MSERanges"),
    *("SearchWeightScales", "TrimRanges", "WidenForBiases", "RangeMasks", "LimitCells"),
}
CONVOLUTIONS_FORMS = FORMS.keys() - {"gelu"}
FIRING = {
    "images": {
        *(
            "normalized",
            "fold",
            "CanonicalizeActivations",
            "spell",
            *CONVOLUTIONS_FORMS,
            "FoldAffines",
        ),
        *("fold_forward", "Equalize", "regain", "SmoothQuant", "HoistTransposes"),
        *("transpose_early", "UnrollStems", "unroll_rows"),
    },
    "patches": {
        *("SmoothQuant", "rescale", "PatchesToMatMul", "multiply_patches", "SliceTokens"),
        *("select_token", "WeightScales", "UnflattenSoftmaxes", "unflatten_softmax"),
    },
    "words": {
        *("ShareTables", "rescale_table", "SpreadOutliers", "center", "rotate", "rotate_table"),
        *("ScaleTokens", "normalize_tokens"),
    },
}
# These fit only their own kinds of graph, which `special_cases` gives.
FIRING_ON_SPECIAL = {
    *("SpeedUpAttention", "move_nan_guard", "shorten_mask", "tile_attention", "normalize_scores"),
    *("normalize_probabilities", "CutFrames", "ShortFramesToProduct", "multiply_frames"),
    *("TransposedToProduct", "multiply_phases", "ResizeByCopies", "repeat_pixels"),
}
BEFORE_CALIBRATION = {
    *("gelu", "limit_masks", "drop_nan_guard", "pad_by_convolution", "spell_gelu"),
    *("spell_normalization", "unroll_recurrence"),
}
SEEDS = {"images": 18, "patches": 8, "words": 4}


def rewritten(model, x, config):
    """The name of each stage that should keep the function, its graph, and the rewrites so far."""
    source = OnnxFrontend().to_graph(ir.from_proto(model), None)
    yield "normalized", source, ()
    calibration = Calibration(Dataset(Source.of(x), inputs_of(source.model)))
    draft = Pipeline(source, calibration).observed(config)
    yield "fold", (folded := draft.placement.folded(source)), ()
    yield "CanonicalizeActivations", draft.graph, draft.rewrites
    for each in passes_of(config.effort, config.target):
        if type(each).__name__ not in COMPENSATING and not each.before_calibration:
            draft = run_passes([each], draft, calibration)
            yield type(each).__name__, draft.graph, draft.rewrites
    replay(folded, load_rewrites(dump_rewrites(draft.rewrites)))
    assert {x.name for x in folded.graph} == {x.name for x in draft.graph.graph}
    yield "replayed", folded, draft.rewrites


def passes_of(effort, target):
    last = with_constants(BACKENDS[target].passes, UnrollStems, fewest_pixels=1)
    return *RECIPES[effort].passes, *last


def interface(model):
    ends = (*model.graph.input, *model.graph.output)
    return [(x.name, x.type.tensor_type.elem_type, len(x.type.tensor_type.shape.dim)) for x in ends]


def fired_in(model, x, config, case):
    """Check each step on one graph, and return the names of those that changed it."""
    few = x if isinstance(x, dict) else x[:3]
    expected, before, fired = run_all(model, few, fuse=False), model.graph, set()
    for name, graph, rewrites in rewritten(model, x, config):
        fired |= {getattr(each, "form", each.name) for each in rewrites} | {
            x.name for x in rewrites
        }
        after = ir.to_proto(nested(graph.model))
        if (after.graph.node, after.graph.initializer) == (before.node, before.initializer):
            continue
        where, before = f"{name}, on {case}", after.graph
        assert interface(after) == interface(model), where
        for old, new in zip(expected, run_all(after, few, fuse=False), strict=True):
            assert old.shape == new.shape, where
            # A tied table is rebuilt from gains that are stored as float16.
            least = 55 if "ShareTables" in {name, *fired} else 80
            assert np.array_equal(old, new) or sqnr(old, new) > least, where
        fired.add(name)
    return fired


@pytest.fixture
def eager(monkeypatch):
    """The passes take every chance, however little it gains."""
    set_constants(monkeypatch, SmoothQuant, limit_elsewhere=1, limit_with_mul=1, limit_if_folded=1)
    set_constants(monkeypatch, SpreadOutliers, least_gain=0, quiet_noise=0)
    free = {"time_price": 0, "size_price": 0}
    set_constants(monkeypatch, Equalize, limit_with_operators=1, limit_if_folded=1, **free)
    for module in ("smoothquant", "equalization"):
        monkeypatch.setattr(f"eightfold.algorithms.{module}.FEWEST_VALUES", 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_pass_keeps_the_function_and_the_interface(family, eager):
    cases = [(seed, CONFIGS[seed % len(CONFIGS)]) for seed in range(SEEDS[family])]
    cases += [(seed, ef.QuantConfig(PerToken())) for seed in range(3)]
    fired = set()
    for seed, config in cases:
        fired |= fired_in(*random_model(family, seed), config, f"{family} with seed {seed}")
    assert not FIRING[family] - fired
    assert not PLAN_ONLY & fired


def special_cases():
    for form in ATTENTION_FORMS:
        yield attention(form), tokens(2, 200), ef.QuantConfig(), form
    upsampling = """net (float[N, 8, 6, 5] x) => (float[N, 8, 24, 20] y) {
        a = Conv(x, w) r = Resize(a, , twice) b = Conv(r, w)
        y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(b, up, bias) }"""
    weights = {"w": (8, 8, 1, 1), "up": (8, 8, 4, 4), "bias": (8,)}
    model = model_from(upsampling, **weights, twice=np.float32([1, 1, 2, 2]))
    yield model, normal(4, 8, 6, 5), ef.QuantConfig(), "upsampling"
    frames = """net (float[64, 64, 5] x) => (float[64, 64, 3] y) {
        y = Conv<strides = [2], pads = [1, 1]>(x, w, bias) }"""
    model, x = model_from(frames, w=(64, 64, 3), bias=(64,)), {"x": normal(64, 64, 5)}
    yield model, x, ef.QuantConfig(PerToken()), "frames"
    config = ef.QuantConfig()
    config.add_name_config("y", activation=None, weight=Auto())
    yield model, x, config, "float frames"


def test_each_pass_keeps_the_function_of_its_own_kind_of_graph(eager, monkeypatch):
    prefer_integer_attention(monkeypatch)
    assert not FIRING_ON_SPECIAL.difference(*(fired_in(*case) for case in special_cases()))


def test_what_is_spelled_out_for_integers_keeps_its_function():
    padding = "g (float[N, 4, 5, 5] x) => (float[N, 7, 5, 5] y) { a = Conv(x, w) y = Pad(a, pads) }"
    padded = model_from(padding, w=(4, 4, 1, 1), pads=np.array([0, 1, 0, 0, 0, 2, 0, 0]))
    cases = [(*transformer(), target) for target in ("qnn", "litert-micro")]
    cases += [(padded, normal(4, 4, 5, 5), "qnn")]
    cases += [(attention(form), tokens(2, 20), "qnn") for form in ("guarded", "where", "padded")]
    for kind, more in CELLS:
        model, feeds = layer(kind, more, "bidirectional", sizes="4, 2")
        cases.append((model, feeds(4, 2), "qnn"))
    fired = set()
    for model, x, target in cases:
        source = OnnxFrontend().to_graph(ir.from_proto(model), None)
        calibration = Calibration(
            Dataset(Source.of(ef.Feeds([x]) if isinstance(x, dict) else x), inputs_of(source.model))
        )
        draft = Pipeline(source, calibration).placed(ef.QuantConfig(target=target))
        replay(
            again := draft.placement.folded(source), load_rewrites(dump_rewrites(draft.rewrites))
        )
        for old, new in zip(run_all(model, x), run_all(ir.to_proto(again.model), x), strict=True):
            assert old.shape == new.shape and sqnr(old, new) > 70
        fired |= {getattr(each, "form", each.name) for each in draft.rewrites}
    assert fired >= BEFORE_CALIBRATION


def test_no_pass_is_left_out():
    passes = (x for effort in RECIPES for key in BACKENDS for x in passes_of(effort, key))
    names = {type(each).__name__ for each in passes} | {
        x for x, kind in _BY_NAME.items() if kind.__module__.startswith("eightfold")
    }
    names -= {"SimplifyForIntegers", "SpellOutOperators", *BEFORE_CALIBRATION}
    assert not names.difference(COMPENSATING, PLAN_ONLY, FIRING_ON_SPECIAL, *FIRING.values())
