"""The stages of post-training quantization, and the passes that each effort runs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from eightfold.algorithms.affines import absorb_affines
from eightfold.algorithms.balancing import balance_streams, tensors_to_balance, trim_ranges
from eightfold.algorithms.bias_correction import correct_biases
from eightfold.algorithms.gptq import gptq
from eightfold.algorithms.patch_embedding import patches_to_matmul
from eightfold.algorithms.qparams import scale_activations, scale_weights, untranspose_blocks
from eightfold.algorithms.respelling import describe_new_tensors, respell
from eightfold.algorithms.scale_search import choose_mse_ranges, search_weight_scales
from eightfold.algorithms.smooth_quant import equalize, smooth_quant
from eightfold.algorithms.tied_weights import share_tables
from eightfold.algorithms.unknown_ranges import fall_back_to_dynamic
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration, Collected, Watchlist, collect
from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError, DataError
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold, rules_allow_merge
from eightfold.passes import Draft, Pass, run_passes
from eightfold.placement.place import place
from eightfold.plan import Plan
from eightfold.quanters.observers import Equalized
from eightfold.statistics import Statistics


@dataclass(frozen=True)
class Effort:
    """The passes to run, and the statistics that they need beyond the quanters' own."""

    passes: tuple[Pass, ...]
    moments: bool = False
    thorough: bool = False
    respells: bool = False

    @property
    def trainable_passes(self) -> tuple[Pass, ...]:
        """Training keeps each BatchNormalization, so it cannot fold one into the layer after it."""
        return tuple(each for each in self.passes if each is not absorb_affines)


_GAINS = (describe_new_tensors, absorb_affines, trim_ranges, balance_streams)
_QPARAMS = (scale_activations, untranspose_blocks, scale_weights)
_BIASES = (correct_biases, patches_to_matmul)

EFFORTS = {
    "fast": Effort(_QPARAMS),
    "default": Effort(
        (*_GAINS, smooth_quant, *_QPARAMS, search_weight_scales, *_BIASES),
        moments=True,
        respells=True,
    ),
    "high": Effort(
        (*_GAINS, equalize, choose_mse_ranges, *_QPARAMS, search_weight_scales, gptq, *_BIASES),
        moments=True,
        thorough=True,
        respells=True,
    ),
}


def quantize_graph(
    source: FloatGraph,
    config: Settings,
    calibration: Calibration,
    statistics: Statistics | None = None,
) -> Artifact:
    """Run every post-training stage in order. `statistics` spares the pass over the data."""
    draft = decide(source, config)
    statistics = statistics or observe(draft, calibration, watchlist(draft)).whole
    return write(run_effort(replace(draft, statistics=statistics), calibration))


def decide(source: FloatGraph, config: Settings) -> Draft:
    """Fold a copy of the graph, and place the sites."""
    graph, backend = source.flat(), backend_named(config.target)
    resolver = Resolver(config, graph.scopes)
    fold(graph, partial(rules_allow_merge, resolver))
    draft = Draft(source, graph, place(graph, resolver, backend.target), config, backend.target)
    draft = respell(draft) if EFFORTS[config.effort].respells else draft
    backend.admit(draft)
    return draft


def watchlist(draft: Draft, thorough: bool = False) -> Watchlist:
    """The statistics that the draft's quanters and effort need, or all that any could use."""
    effort = EFFORTS[draft.config.effort]
    watch = Watchlist.for_plan(draft.plan, effort.moments or thorough, effort.thorough or thorough)
    equalizes = any(isinstance(site.quanter, Equalized) for site in draft.plan.sites)
    exposed = _quantized_tensors(draft.plan)
    # Repair and `tune` add rules by layer to one calibration. Exposing the same tensors with and
    # without such rules makes their config give the same bytes again.
    plain = draft.config.replace()
    plain.rules = [rule for rule in plain.rules if rule.kind != "layer"]
    with suppress(ConfigError):  # Then no search can have started from it.
        if plain != draft.config:
            exposed |= _quantized_tensors(decide(draft.source, plain).plan)
    planes = tensors_to_balance(draft) if effort.moments or thorough else ()
    if draft.config.float16 and watch.tensors:  # Any tensor may be too large for that type.
        watch = replace(watch, tensors=Watchlist.everything(draft.graph).tensors, required=False)
    return replace(watch, channels=watch.channels or equalizes, exposed=exposed, planes=planes)


def _quantized_tensors(plan: Plan) -> frozenset[str]:
    return frozenset(Watchlist.for_plan(plan, moments=False).tensors)


def observe(draft: Draft, calibration: Calibration, watch: Watchlist) -> Collected:
    if calibration.dataset is not None:
        return collect(draft.graph, calibration, watch)
    if watch.tensors:
        raise DataError(
            "Quantizing activations needs calibration data: pass about 100 real inputs. Without "
            "data, use QuantConfig(activation=quanters.Dynamic()), or activation=None."
        )
    return Collected(draft.statistics)


def run_effort(draft: Draft, calibration: Calibration) -> Draft:
    """Run the effort's passes, which fill in the qparams."""
    passes = (fall_back_to_dynamic, *EFFORTS[draft.config.effort].passes, share_tables)
    return run_passes(passes, draft, calibration)


def speed_up(draft: Draft) -> Draft:
    """Run the backend's rewrites, which change no code or scale."""
    return run_passes(backend_named(draft.target.name).rewrites, draft, Calibration())


def write(draft: Draft) -> Artifact:
    return backend_named(draft.target.name).write(speed_up(draft))
