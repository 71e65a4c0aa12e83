"""The search: cheap remedies first, and then as few layers in float as will do."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from eightfold.analysis.remedies import Finding, with_rules
from eightfold.quant_config import QuantConfig
from eightfold.quanters import MSE, Auto, Percentile
from eightfold.result import QuantizedModel
from eightfold.tuning.candidates import Candidates
from eightfold.tuning.scoring import Budget, Evaluator, Limits, Scores

_log = logging.getLogger(__name__)

_WORTHWHILE_DB = 0.5
# High effort takes up to this many times as long as the first model did, and cannot be cut short.
_HIGH_EFFORT_COST = 2


@dataclass(frozen=True)
class Trial:
    """One model that was scored. `float_layers` are those that tuning left in float."""

    change: str
    scores: Scores
    met_budget: bool
    float_layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate:
    trial: Trial
    model: QuantizedModel


class Search:
    """`best` is whole at every moment, so the search can be stopped at any."""

    def __init__(
        self, candidates: Candidates, evaluator: Evaluator, budget: Budget, limits: Limits
    ) -> None:
        self._candidates, self._evaluator, self._budget = candidates, evaluator, budget
        self._limits = limits
        self._costs: Counter[str] = Counter()
        self.trials: list[Trial] = []
        self.best: Candidate | None = None

    def run(self, config: QuantConfig) -> None:
        base = self._try("as configured", config)
        for tried in () if base.trial.met_budget else self._remedies(base):
            if tried.trial.met_budget:
                return
            base = _better(base, tried)
        if not base.trial.met_budget:
            self._leave_in_float(base)

    def _remedies(self, base: Candidate) -> Iterator[Candidate]:
        """The changes that cost no speed, quickest first."""
        config, first_took = base.model.config, self._limits.elapsed
        if isinstance(config.activation, Auto):
            for observer in (Percentile, MSE):
                quanter = observer(**config.activation.settings())
                yield self._try(f"activation {quanter!r}", config.replace(activation=quanter))
        # The debugger's changes are cheap where they keep a layer in integers.
        alarms = (finding for finding in self._candidates.rank(base.model) if finding.alarm)
        if mends := [x for x in alarms if all(rule.weight for rule in x.rules.values())]:
            change = ", ".join(f"{finding.cause} of {finding.name} mended" for finding in mends)
            mended = self._try(change, with_rules(config, (finding.rules for finding in mends)))
            config = _better(base, mended).model.config
            yield mended
        if config.effort != "high" and self._limits.seconds_left > _HIGH_EFFORT_COST * first_took:
            yield self._try("effort high", config.replace(effort="high"))

    def _leave_in_float(self, base: Candidate) -> None:
        """Find the shortest start of the order that meets the budget, then thin that out."""
        ranking, self._costs = self._candidates.rank(base.model), self._candidates.costs()
        order = self._by_harm_for_cost(ranking)
        too_few, enough = 0, len(order) + 1
        while enough - too_few > 1:
            count = min(max(2 * too_few, 1), (too_few + enough) // 2)
            if self._falls_short(base, order[:count]):
                too_few = count
            else:
                enough = count
        assert self.best is not None
        needed = self.best.trial.float_layers if self.best.trial.met_budget else ()
        # Without its last layer, the list is known to fall short.
        for layer in sorted(needed[:-1], key=lambda name: -self._costs[name]):
            self._falls_short(base, [x for x in self.best.trial.float_layers if x != layer])

    def _by_harm_for_cost(self, findings: Sequence[Finding]) -> list[str]:
        harmful = [finding for finding in findings if finding.score > 0]
        order: dict[str, None] = {}

        def worth(finding: Finding) -> float:
            return finding.score / self._cost([x for x in finding.float_layers if x not in order])

        while harmful:
            harmful.remove(chosen := max(harmful, key=worth))
            order |= dict.fromkeys(chosen.float_layers)
        return list(order)

    def _cost(self, layers: Sequence[str]) -> float:
        """Even the lightest layer in float costs a conversion on each side."""
        toll = self._costs.total() / max(len(self._costs), 1) / 2
        return sum(self._costs[layer] + toll for layer in layers) + 1e-9

    def _falls_short(self, base: Candidate, layers: Sequence[str]) -> bool:
        """A model with nothing left to quantize would meet any budget, but is no answer."""
        config = base.model.config.replace()
        config.add_layer_config(layers, activation=None, weight=None)
        if not self._candidates.quantizes_weights(config):
            return False
        change = f"{base.trial.change}, {len(layers)} in float".removeprefix("as configured, ")
        return not self._try(change, config, tuple(layers)).trial.met_budget

    def _try(self, change: str, config: QuantConfig, layers: tuple[str, ...] = ()) -> Candidate:
        self._limits.check()
        model = self._candidates.build(config)
        scores = self._evaluator.scores(model.artifact)
        tried = Candidate(
            Trial(change, scores, not any(self._budget.shortfall(scores)), layers), model
        )
        self.best = min(self.best or tried, tried, key=self._badness)
        self.trials.append(tried.trial)
        self._limits.evaluations += 1
        _log.info("Tried %s: %s", change, scores)
        return tried

    def _badness(self, candidate: Candidate) -> tuple[float, ...]:
        """The nearest to the budget wins, and among those that are as near, the fastest."""
        trial = candidate.trial
        shortfall = self._budget.shortfall(trial.scores)
        return *shortfall, self._cost(trial.float_layers), -trial.scores.sqnr


def _better(base: Candidate, tried: Candidate) -> Candidate:
    """By SQNR, which a few hundred samples measure far more steadily than accuracy."""
    return tried if tried.trial.scores.sqnr > base.trial.scores.sqnr + _WORTHWHILE_DB else base
