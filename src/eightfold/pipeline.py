"""The one way from a float graph to a file: fold, place, calibrate, run the passes, write."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import or_

import numpy as np

from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration, Collected, Watchlist, collect
from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.errors import ConfigError, DataError, EightfoldWarning, ModelError, listing
from eightfold.graph.control_flow import has_inner_weights
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.shapes import Shapes, planar_convolutions
from eightfold.graph.storage import CARRIED
from eightfold.passes import Draft, Pass, carry_out, run_passes
from eightfold.placement.costs import Estimate, Work, faster_in_float
from eightfold.placement.place import EVERYWHERE, FixedSites, NothingToQuantizeError, Placement
from eightfold.placement.regions import Reach
from eightfold.placement.target import Target
from eightfold.plan import Origin
from eightfold.progress import step
from eightfold.quanters import AUTO
from eightfold.recipe import THOROUGH, Recipe, recipe_of
from eightfold.rewrites.base import METADATA_KEY, dump_rewrites
from eightfold.statistics import Statistics

_BATCHES_FOR_SIZES = 16  # A target with fixed sizes finds out from this many whether they vary.
_BATCHES_FOR_SHAPES = 5  # Dynamic sizes are the median of this many.


@dataclass
class Pipeline:
    """Builds the quantized file of any config from one float graph, and reuses calibration.

    Attributes:
        saved: Statistics that stand in for the data.
        reach: Where quantizers can go.
        first_passes: They run after calibration, before those of the config's recipe.
        adapt_target: Gives the target to place for, in place of the backend's own.
        thorough: Whether the first pass over the data gathers all that any later config can need.
    """

    source: FloatGraph
    calibration: Calibration = field(default_factory=Calibration)
    saved: Statistics | None = None
    reach: Reach = EVERYWHERE
    first_passes: tuple[Pass, ...] = ()
    adapt_target: Callable[[Target], Target] = lambda target: target
    thorough: bool = False

    def __post_init__(self) -> None:
        # A config is usually built right after it is placed. The cached copy detects edits to it.
        self._placed: tuple[Settings, Draft] | None = None
        self._seen: tuple[Draft, Watchlist, Collected] | None = None
        self._finished: tuple[Draft, Draft] | None = None

    def placed(self, config: Settings) -> Draft:
        """The config's draft before calibration: folded, in canonical forms, and with its sites."""
        if not (self._placed and self._placed[1].config is config and self._placed[0] == config):
            self._placed = config.replace(), self._place(config)
        return self._placed[1]

    def observed(self, config: Settings) -> Draft:
        """The config's placed draft, with its calibration statistics."""
        draft = self.placed(config)
        return replace(draft, statistics=self.saved or self._collect_statistics(draft).whole)

    def finished(self, config: Settings) -> Draft:
        """The config's draft after all the passes, which fill in the qparams."""
        placed = self.placed(config)
        if self._finished and self._finished[0] is placed:
            return self._finished[1]
        draft = self._run(recipe_of(config), self.observed(config), self.calibration)
        # Only QAT reuses the finished draft, as its initial state. For anything else, caching the
        # draft would only hold memory.
        self._finished = (placed, draft) if self.reach.trains else None
        return draft

    def build(self, config: Settings) -> Artifact:
        return write(self.finished(config))

    def build_trial(self, config: Settings, recipe: Recipe | None = None) -> Artifact | None:
        """Build the file without the held-out samples. `None` if they do not affect the file.

        A simpler `recipe` runs on the config's own graph, so that it needs no new statistics.
        """
        draft = self.placed(config)
        fitted = None if self.saved else self._collect_statistics(draft).fitted
        if fitted is None:
            return None
        # Building the real file has already emitted the same warnings.
        with warnings.catch_warnings(action="ignore", category=EightfoldWarning):
            draft, calibration = (
                replace(draft, statistics=fitted),
                self.calibration.without_held_out(),
            )
            return write(self._run(recipe or recipe_of(config), draft, calibration))

    def quantizes_weights(self, config: Settings) -> bool:
        try:
            return bool(self.placed(config).plan.weighted_layers)
        except NothingToQuantizeError:
            return False

    def _passes(self, recipe: Recipe, before_calibration: bool) -> list[Pass]:
        passes = (each for each in recipe.passes if each.before_calibration == before_calibration)
        return [each for each in passes if each.trains or not self.reach.trains]

    @step("Placing quantizers")
    def _place(self, config: Settings) -> Draft:
        backend = backend_named(config.target)
        if (
            carried := self.source.model.meta.get(CARRIED)
        ) and not backend.carries_custom_operators(config):
            raise ConfigError(
                f"The model has the custom operators {listing(carried)}, which only the target "
                "'litert' carries through, with neither integer_io nor channels_last."
            )
        placement = Placement(config, self.adapt_target(backend.target_for(config)), self.reach)
        graph = placement.folded(self.source)
        float_work = self._work_to_beat(graph, placement)
        draft = self._canonical_draft(graph, placement)
        if float_work and (layers := self._faster_in_float(draft, float_work)):
            # Some canonical forms pay only in integers, so they are chosen again.
            placement = replace(placement, faster_in_float=layers)
            draft = self._canonical_draft(placement.folded(self.source), placement)
        backend.admit(draft)
        return draft

    def _canonical_draft(self, graph: FloatGraph, placement: Placement) -> Draft:
        draft = Draft(self.source, graph, placement, placement(graph), shapes=lambda: self._shapes)
        draft = replace(draft, input_shapes=self._input_shapes)
        for each in self._passes(recipe_of(placement.config), before_calibration=True):
            draft = carry_out(each.choose(draft, Calibration()), draft)
        return draft

    def _work_to_beat(self, graph: FloatGraph, placement: Placement) -> Work | None:
        """The float graph's work, if the cost model has a say in this placement."""
        config, costs = placement.config, placement.target.costs
        is_default = config.activation == config.weight == AUTO and not config.integer_io
        if not costs.is_fitted or not is_default:
            return None
        # A lone convolution is a transformer's patch embedding.
        if len(planar_convolutions(graph.graph)) < 2 or self._shapes is None:
            return None
        return Estimate(graph.graph, self._shapes, costs).work(integer=())

    def _faster_in_float(self, draft: Draft, float_work: Work) -> frozenset[str]:
        graph, rules = draft.graph, Resolver(draft.config, draft.graph.scopes)
        assert self._shapes
        return faster_in_float(
            Estimate(graph.graph, self._shapes, draft.target.costs),
            float_work,
            draft.plan,
            lambda layers: replace(draft.placement, faster_in_float=layers)(graph),
            is_free=lambda layer: rules(layer).origin is Origin.GLOBAL,
        )

    def _input_shapes(self) -> list[dict[str, tuple[int, ...]]]:
        # A trained model is converted without its data, so its sizes cannot come from that.
        dataset = None if self.reach.trains else self.calibration.dataset
        rows = (
            [next(dataset.rows_of(batch)) for batch in dataset.peek(_BATCHES_FOR_SIZES)]
            if dataset
            else []
        )
        return [{name: x.shape for name, x in row.feeds.items()} for row in rows]

    @cached_property
    def _shapes(self) -> Shapes | None:
        """The shapes for a typical sample. `None` if unknown, or if a branch may never run."""
        graph, dataset = self.source.graph, self.calibration.dataset
        if any(map(has_inner_weights, graph)):
            return None
        if (stated := Shapes.stated(graph)) or dataset is None:
            return stated
        samples = [next(dataset.rows_of(batch)) for batch in dataset.peek(_BATCHES_FOR_SHAPES)]
        samples.sort(key=lambda batch: sum(np.size(x) for x in batch.feeds.values()))
        sample = samples[len(samples) // 2]
        try:
            return Shapes.measured(self.source.model, sample.feeds)
        except ModelError:  # Calibration fails on the same sample, and explains why.
            return None

    def _run(self, recipe: Recipe, draft: Draft, calibration: Calibration) -> Draft:
        passes = (*self.first_passes, *self._passes(recipe, before_calibration=False))
        return run_passes(passes, draft, calibration)

    def _collect_statistics(self, draft: Draft) -> Collected:
        if self._seen and self._seen[0] is draft:
            return self._seen[2]
        watch = self._calibration_watchlist(draft)
        if self._seen:
            before, watched, collected = self._seen
            if before.graph.folds.keys() == draft.graph.folds.keys() and watched.covers(watch):
                return collected
        if self.calibration.dataset is not None:
            collected = collect(draft.graph, self.calibration, watch)
        elif not watch.tensors:
            collected = Collected(draft.statistics)
        else:
            raise DataError(
                "Quantizing activations needs calibration data: pass about 100 real inputs. "
                "Without data, use QuantConfig(activation=quanters.Dynamic()), or activation=None."
            )
        self._seen = draft, watch, collected
        return collected

    def _calibration_watchlist(self, draft: Draft) -> Watchlist:
        recipe = THOROUGH if self.thorough else recipe_of(draft.config)
        needs = (each.needs(draft) for each in self._passes(recipe, before_calibration=False))
        watch = reduce(or_, needs)
        # Repair and `tune` add rules by layer to one calibration. Exposing the same tensors with
        # and without such rules makes their config give the same bytes again.
        exposed, plain = set(Watchlist.for_plan(draft.plan).tensors), draft.config.replace()
        plain.rules = [rule for rule in plain.rules if rule.kind != "layer"]
        if plain != draft.config:
            with suppress(ConfigError):  # No search starts from a config that cannot be placed.
                exposed.update(Watchlist.for_plan(self._place(plain).plan).tensors)
        if draft.config.float16 and watch.tensors:  # Any tensor may overflow float16.
            watch = replace(
                watch, tensors=Watchlist.everything(draft.graph).tensors, required=False
            )
        return replace(watch, exposed=frozenset(exposed))


@step("Writing the file")
def write(draft: Draft) -> Artifact:
    """Run the backend's own passes, which change no code or scale, and write the file."""
    backend = backend_named(draft.target.name)
    placement = Placement(draft.config, draft.target, fixed=FixedSites.of(draft.plan))
    # The plan's sites have followed the earlier rewrites already.
    draft = replace(draft, placement=placement, graph=replace(draft.graph, moved_edges={}))
    draft = run_passes(backend.passes, draft, Calibration())
    if any(rewrite.name for rewrite in draft.rewrites):
        draft.graph.model.metadata_props[METADATA_KEY] = dump_rewrites(draft.rewrites)
    return backend.write(draft)
