"""The stages of post-training quantization, in order, for a model that is already open."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial

from eightfold.algorithms.bias_correction import correct_biases
from eightfold.algorithms.gptq import gptq
from eightfold.algorithms.patch_embedding import patches_to_matmul
from eightfold.algorithms.qparams import scale_activations, scale_weights
from eightfold.algorithms.scale_search import choose_mse_ranges, search_weight_scales
from eightfold.algorithms.smooth_quant import smooth
from eightfold.algorithms.speed import speed_up
from eightfold.calibration.collect import Watchlist, collect
from eightfold.config import QuantConfig
from eightfold.config.resolution import Resolver
from eightfold.data import Dataset
from eightfold.errors import DataError
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.graph.qdq import emit
from eightfold.placement.place import place
from eightfold.placement.targets import target_named
from eightfold.plan import Plan
from eightfold.result import QuantizedModel
from eightfold.statistics import Statistics

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A quantization on its way: the untouched `source`, and the `graph` that `plan` refers to."""

    source: FloatGraph
    graph: FloatGraph
    plan: Plan
    config: QuantConfig


def quantize_graph(
    source: FloatGraph,
    config: QuantConfig,
    dataset: Dataset | None,
    statistics: Statistics | None = None,
) -> QuantizedModel:
    """The whole road. `source` is not changed; `statistics` spares the calibration pass."""
    draft = decide(source, config)
    statistics = statistics or observe(draft, dataset)
    return finish(calibrate(draft, statistics, dataset))


def decide(source: FloatGraph, config: QuantConfig) -> Draft:
    """Fold a copy of the graph, and place the sites."""
    graph = source.copy()
    resolver = Resolver(config, graph.scopes)
    fold(graph, partial(rules_allow_merge, resolver))
    return Draft(source, graph, place(graph, resolver, target_named(config.target)), config)


def observe(draft: Draft, dataset: Dataset | None) -> Statistics:
    effort = draft.config.effort
    watch = Watchlist.for_plan(draft.plan, moments=effort != "fast", thorough=effort == "high")
    if dataset is not None:
        return collect(draft.graph, dataset, watch)
    if watch.tensors:
        raise DataError(
            "Quantizing activations needs calibration data: pass about 100 real inputs. Without "
            "data, use QuantConfig(activation=quanters.Dynamic()), or activation=None."
        )
    return Statistics("")


def calibrate(draft: Draft, statistics: Statistics, dataset: Dataset | None = None) -> Draft:
    """Fill in the scales, and apply the accuracy methods that the effort pays for.

    Only high effort's rounding reads `dataset`. Without it, weights round to the nearest code.
    """
    graph, plan, config = draft.graph.copy(), draft.plan, draft.config
    is_refined, is_high = config.effort != "fast", config.effort == "high"
    if is_refined:
        plan, statistics = smooth(graph, plan, statistics, equalize=is_high)
    if is_high:
        plan = choose_mse_ranges(graph, plan, statistics)
    integer_bias = target_named(config.target).encoding.integer_bias
    plan = scale_activations(plan, statistics, config.float16)
    plan = scale_weights(graph, plan, integer_bias, config.float16)
    if is_refined:
        plan = search_weight_scales(graph, plan, config.float16)
        if is_high and dataset is not None:
            gptq(graph, plan, statistics, dataset)
        elif is_high:
            _log.warning("With no data, high effort rounds each weight to its nearest code.")
        correct_biases(graph, plan, statistics)
        plan = patches_to_matmul(graph, plan)
    return Draft(draft.source, graph, plan, config)


def finish(draft: Draft) -> QuantizedModel:
    """Rewrite a copy of the graph for speed, and write the plan into it."""
    graph, config, target = draft.graph.copy(), draft.config, target_named(draft.config.target)
    plan = speed_up(graph, draft.plan, target)
    model = emit(graph, plan, target.encoding, config.integer_io, config.float16)
    return QuantizedModel(model, plan, config, draft.source.model)
