"""The search of `tune`: cheap remedies first, and then as few layers in float as will do."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from eightfold.backends.base import Artifact
from eightfold.data import Batch
from eightfold.errors import listing
from eightfold.evaluate.findings import Finding, main_sources, with_rules
from eightfold.evaluate.remedies import IN_INTEGERS, WIDE
from eightfold.evaluate.scoring import Budget, Evaluator, Limits, Scores
from eightfold.pipeline import Pipeline
from eightfold.placement.probabilities import has_uncapped_logits
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, MSE, Auto, Percentile
from eightfold.recipe import THOROUGH, recipe_of
from eightfold.search.costs import Costs
from eightfold.search.loop import Attempt, Proposal, Search, rank_layers

_log = logging.getLogger(__name__)

_WORTHWHILE_DB = 0.5  # A smaller improvement may be chance, so later changes do not build on it.
# High effort takes up to this many times as long as the first model did, and cannot be cut short.
_HIGH_EFFORT_COST = 2


@dataclass(frozen=True)
class Trial:
    """One model that was scored. `float_layers` are those that tuning left in float."""

    change: str
    scores: Scores
    met_budget: bool
    float_layers: tuple[str, ...] = ()


Scored = Attempt[Trial]
Proposals = Iterator[Proposal[Trial]]


class WithinBudget:
    """The objective of `tune`. It keeps the best file so far, so the search can stop at any time.

    Args:
        rows: A few samples to rank layers on.

    Attributes:
        nearest: The file that is nearest to the budget, and among those as near, the fastest.
        trials: Every file that was scored, in order.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        rows: Sequence[Batch],
        evaluator: Evaluator,
        budget: Budget,
        limits: Limits,
    ) -> None:
        self.pipeline, self.limits = pipeline, limits
        self._rows, self._evaluator, self.budget = rows, evaluator, budget
        self.trials: list[Trial] = []
        self.nearest: Scored | None = None

    @cached_property
    def costs(self) -> Costs:
        assert self.nearest is not None
        return Costs(self.pipeline.source, self._rows[0], self.nearest.config.target)

    def attempt(self, proposal: Proposal[Trial]) -> Scored:
        self.limits.check()
        return self.scored(self.pipeline.build(proposal.config), proposal)

    def scored(self, artifact: Artifact, proposal: Proposal[Trial]) -> Scored:
        """Score the file of a proposal, and keep it if it is the nearest so far."""
        scores, change = self._evaluator.scores(artifact), ", ".join(proposal.changes)
        trial = Trial(change, scores, not any(self.budget.shortfall(scores)), proposal.float_layers)
        tried = Attempt(artifact, proposal.config, trial, proposal.changes)
        self.nearest = min(self.nearest, tried, key=self._distance) if self.nearest else tried
        self.trials.append(trial)
        self.limits.evaluations += 1
        _log.info("Tried %s: %s", change, scores)
        return tried

    def is_met(self, attempt: Scored) -> bool:
        return attempt.measured.met_budget

    def rank(self, attempt: Scored) -> list[Finding]:
        return rank_layers(self.pipeline.source, attempt, self._rows, self.limits.check)

    def _distance(self, attempt: Scored) -> tuple[float, ...]:
        trial = attempt.measured
        shortfall = self.budget.shortfall(trial.scores)
        return *shortfall, self.costs.of(trial.float_layers), -trial.scores.sqnr


class Tuning:
    """The search moves of `tune`, starting from one config."""

    def __init__(self, objective: WithinBudget, config: QuantConfig) -> None:
        self._objective, self._search = objective, Search(objective)
        self._first = objective.attempt(Proposal(config, ("as configured",)))
        self._first_took = objective.limits.elapsed

    def run(self) -> None:
        if not self._objective.is_met(self._first):
            self._search.run(
                self._first, [self._fix_layers, self._propose_global_changes, self._leave_in_float]
            )

    def _fix_layers(self) -> Proposals:
        """Propose the remedies that keep layers in integers, for the most sensitive layers."""
        sensitive = main_sources(self._search.ranking(self._first))
        for remedy in IN_INTEGERS:
            if helped := [x for x in sensitive if remedy in x.options]:
                rules = (x.options[remedy].rules for x in helped)
                change = f"{remedy.action} for {listing((x.name for x in helped), 3)}"
                yield self._if_better(with_rules(self._search.best.config, rules), change)

    def _propose_global_changes(self) -> Proposals:
        """Propose global changes: Percentile or MSE ranges, and then the highest effort."""
        best, config = self._search.best, self._search.best.config
        if best is self._first and any(x.alarm for x in main_sources(self._search.ranking(best))):
            return  # Changes to every layer would not fix the few that do real harm.
        if isinstance(config.activation, Auto) and not has_uncapped_logits(best.artifact.plan):
            for observer in (Percentile, MSE):
                quanter = observer(**config.activation.settings())
                yield self._if_better(config.replace(activation=quanter), f"activation {quanter!r}")
        has_time = self._objective.limits.seconds_left > _HIGH_EFFORT_COST * self._first_took
        if has_time and recipe_of(config) is not THOROUGH:
            yield self._if_better(
                config.replace(effort=THOROUGH.effort), f"effort {THOROUGH.effort}"
            )

    def _if_better(self, config: QuantConfig, change: str) -> Proposal[Trial]:
        """Propose a change that must meet the budget or raise SQNR (steadier than accuracy)."""
        least = self._search.best.measured.scores.sqnr + _WORTHWHILE_DB
        return Proposal(
            config, (change,), lambda x: x.measured.met_budget or x.measured.scores.sqnr > least
        )

    def _leave_in_float(self) -> Proposals:
        """Bisect for the fewest top-ranked layers that meet the budget, then thin those out.

        Where float is forbidden, all layers get 16 bits instead.
        """
        base, objective = self._search.best, self._objective
        if base.artifact.backend.target.integers_only:
            if self._first.config.activation == AUTO:
                yield self._if_better(
                    self._first.config.replace(activation=WIDE.quanters["activation"]), WIDE.action
                )
            return
        harmful = objective.costs.by_harm_for_cost(
            x for x in self._search.ranking(base) if x.score > 0
        )
        order = list(dict.fromkeys(layer for finding in harmful for layer in finding.float_layers))
        too_few, enough = 0, len(order) + 1
        while enough - too_few > 1:
            count = min(max(2 * too_few, 1), (too_few + enough) // 2)
            proposals = self._propose_float_layers(order[:count])
            yield from proposals
            if proposals and not objective.trials[-1].met_budget:
                too_few = count
            else:
                enough = count
        # Try returning each float layer to integers. Bisection showed that the last one is needed.
        for layer in sorted(self._needed()[:-1], key=lambda name: -objective.costs.of([name])):
            yield from self._propose_float_layers([x for x in self._needed() if x != layer])

    def _needed(self) -> tuple[str, ...]:
        """The float layers of the fastest file that meets the budget, if any does."""
        nearest = self._objective.nearest
        return nearest.measured.float_layers if nearest and nearest.measured.met_budget else ()

    def _propose_float_layers(self, layers: Sequence[str]) -> list[Proposal[Trial]]:
        """Propose these layers in float, unless that would leave nothing to quantize."""
        base = self._search.best
        config = base.config.replace()
        config.add_layer_config(layers, activation=None, weight=None)
        if not self._objective.pipeline.quantizes_weights(config):
            return []
        changes = (*(() if base is self._first else base.changes), f"{len(layers)} in float")
        # The proposal is never accepted, so that the search goes on for a faster file.
        return [Proposal(config, changes, lambda tried: False, tuple(layers))]
