"""Every rewrite keeps the float function and the interface, on seeded random graphs."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold import stages
from eightfold.algorithms.respelling import _SPELLINGS
from eightfold.analysis.pairing import _REWRITES
from eightfold.backends import BACKENDS
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.data import Dataset, Source
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.graph.control_flow import nested
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.graph.inputs import inputs_of
from eightfold.passes import steps_of
from eightfold.quanters import Auto
from tests.algorithms.random_graphs import (
    FAMILIES,
    random_model,
)
from tests.support import run_all, sqnr

CONFIGS = [
    ef.QuantConfig(),
    ef.QuantConfig(effort="high"),
    ef.QuantConfig(target="openvino"),
    ef.QuantConfig(effort="high", target="tensorrt"),
    ef.QuantConfig(),
    ef.QuantConfig(None, Auto(bits=4, block_size=16)),
]

# These move weights and biases on purpose, to make up for rounding.
COMPENSATING = {"correct_biases", "gptq"}
PLAN_ONLY = {
    *("choose_mse_ranges", "describe_new_tensors", "fall_back_to_dynamic", "scale_activations"),
    *("scale_weights", "search_weight_scales", "trim_ranges"),
}
FIRING = {
    "images": {
        *("normalized", "fold", "respell", "spell", *_SPELLINGS, "absorb_affines", "fold_forward"),
        *("balance_streams", "regain", "equalize", "hoist_transposes", "transpose_early"),
        *("unroll_stems", "unroll_rows"),
    },
    "patches": {
        *("smooth_quant", "rescale", "patches_to_matmul", "multiply_patches", "slice_tokens"),
        *("select_token", "untranspose_blocks", "unflatten_softmaxes", "unflatten_softmax"),
    },
    "words": {"share_tables", "rescale_table"},
}
SEEDS = {"images": 18, "patches": 8, "words": 4}


def rewritten(model, x, config):
    """The name of each step that should keep the function, and the graph that it leaves."""
    source = OnnxFrontend().to_graph(ir.from_proto(model), None)
    yield "normalized", source
    graph = source.flat()
    fold(graph, partial(rules_allow_merge, Resolver(config, graph.scopes)))
    yield "fold", graph
    draft = stages.decide(source, config)
    yield "respell", draft.graph
    calibration = Calibration(Dataset(Source.of(x), inputs_of(source.model)))
    collected = stages.observe(draft, calibration, stages.watchlist(draft))
    draft = replace(draft, statistics=collected.whole)
    for each in passes_of(config.effort, config.target):
        if each.__name__ not in COMPENSATING:
            draft = each(draft, calibration)
            yield each.__name__, draft.graph


def passes_of(effort, target):
    middle, last = stages.EFFORTS[effort].passes, BACKENDS[target].rewrites
    return stages.fall_back_to_dynamic, *middle, stages.share_tables, *last


def interface(model):
    ends = (*model.graph.input, *model.graph.output)
    return [(x.name, x.type.tensor_type.elem_type, len(x.type.tensor_type.shape.dim)) for x in ends]


def fired_in(family, seed):
    """Check each step on one graph, and return the names of those that changed it."""
    model, x = random_model(family, seed)
    expected, before, fired = run_all(model, x[:3], fuse=False), model.graph, set()
    for name, graph in rewritten(model, x, CONFIGS[seed % len(CONFIGS)]):
        after = ir.to_proto(nested(graph.model))
        if (after.graph.node, after.graph.initializer) == (before.node, before.initializer):
            continue
        where, before = f"{name}, on {family} with seed {seed}", after.graph
        assert interface(after) == interface(model), where
        for old, new in zip(expected, run_all(after, x[:3], fuse=False), strict=True):
            assert old.shape == new.shape, where
            # A tied table is rebuilt from gains that are stored as float16.
            least = 55 if "share_tables" in {name, *fired} else 80
            assert np.array_equal(old, new) or sqnr(old, new) > least, where
        fired.add(name)
    steps = steps_of(graph.model)
    return fired | {arguments.get("form", name) for name, arguments in steps} | {*dict(steps)}


@pytest.fixture
def eager(monkeypatch):
    """The passes take every chance, however little it gains."""
    for name, value in {
        "algorithms.smooth_quant._WORTH_ELSEWHERE": 1,
        "algorithms.smooth_quant._WORTH_AN_OPERATOR": 1,
        "algorithms.smooth_quant._WORTH_FOLDING": 1,
        "algorithms.balancing._WORTH_AN_OPERATOR": 1,
        "algorithms.balancing._WORTH_FOLDING": 1,
        "algorithms.balancing._GATE_PRICE": 0,
        "algorithms.balancing._MUL_PRICE": 0,
        "algorithms.balancing._PRICE_OF_A_PERCENT": 0,
        "algorithms.smooth_quant.FEWEST_VALUES": 1,
        "algorithms.balancing.FEWEST_VALUES": 1,
        "backends.onnxruntime.rewrites._FEWEST_PIXELS": 1,
    }.items():
        monkeypatch.setattr(f"eightfold.{name}", value)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_pass_keeps_the_function_and_the_interface(family, eager):
    fired = set().union(*(fired_in(family, seed) for seed in range(SEEDS[family])))
    assert not FIRING[family] - fired
    assert not PLAN_ONLY & fired


def test_no_pass_is_left_out():
    passes = (x for effort in stages.EFFORTS for key in BACKENDS for x in passes_of(effort, key))
    names = {each.__name__ for each in passes} | {*_REWRITES}
    assert not names.difference(COMPENSATING, PLAN_ONLY, *FIRING.values())
