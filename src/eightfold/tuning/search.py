"""`tune`: tries cheap remedies first, and then as few layers in float as will do."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

from eightfold.analysis.findings import Finding, the_few, with_rules
from eightfold.analysis.prediction import Evaluate, require_tensor_output
from eightfold.analysis.remedies import IN_INTEGERS
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration
from eightfold.data import Batch, Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.data.sources import yields_samples
from eightfold.errors import AccuracyError, ConfigError, DataError, listing
from eightfold.files import PathLike
from eightfold.frontends import open_model
from eightfold.frontends.base import UsersModel
from eightfold.frontends.signatures import Part, chosen, parts_of
from eightfold.frontends.tflite import TfliteFrontend
from eightfold.graph.inputs import inputs_of
from eightfold.pipeline import quantize_parts
from eightfold.placement.probabilities import has_uncapped_logits
from eightfold.quant_config import QuantConfig, resolve_config
from eightfold.quanters import MSE, Auto, Percentile
from eightfold.repair.candidates import Candidates, Costs
from eightfold.repair.check import Check, Evidence, checked, measure_or_refuse
from eightfold.repair.checker import Checker
from eightfold.repair.proof import trial_of
from eightfold.repair.scores import with_unrounded_scores
from eightfold.repair.sharing import SharingCandidates
from eightfold.result import QuantizedModel, announced
from eightfold.tuning.scoring import Budget, Evaluator, LimitReached, Limits, Scores

_log = logging.getLogger(__name__)

_WORTHWHILE_DB = 0.5
# High effort takes up to this many times as long as the first model did, and cannot be cut short.
_HIGH_EFFORT_COST = 2

_CALIBRATION_SAMPLES = 128
_BATCHES_FOR_SQNR = 32
_RANKING_ROWS = 8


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
    artifact: Artifact
    config: QuantConfig


class Search:
    """`best` is whole at every moment, so the search can be stopped at any."""

    def __init__(
        self,
        candidates: Candidates,
        rows: Sequence[Batch],
        evaluator: Evaluator,
        budget: Budget,
        limits: Limits,
    ) -> None:
        self._candidates, self._evaluator, self._budget = candidates, evaluator, budget
        self._limits, self._rows = limits, rows
        self._costs = Costs(candidates.source, rows[0])
        self._ranked: tuple[Candidate, list[Finding]] | None = None
        self.trials: list[Trial] = []
        self.best: Candidate | None = None

    def run(self, config: QuantConfig) -> None:
        base = self._try("as configured", config)
        for tried in () if base.trial.met_budget else self._remedies(base):
            if tried.trial.met_budget:
                return
            base = _better(base, tried)
        if not (base.trial.met_budget or base.artifact.backend.target.integers_only):
            self._leave_in_float(base)

    def checked(self, checker: Checker, stopped_by: str | None) -> tuple[Artifact, Check]:
        """The best file and its check. A search that ran out of time builds no trial of it."""
        assert self.best is not None
        shipped, trial = measure_or_refuse(self.best.artifact, checker), None
        if stopped_by not in ("max_seconds", "interrupt"):
            trial = trial_of(self.best.config, self._candidates, checker)
        evidence = Evidence(shipped, trial.measured if trial else None)
        advice = "`eightfold debug` finds the layer that hurts."
        if self.best.trial.met_budget:
            advice = "It meets the budget, so give `tune` a stricter one if your task needs more."
        return checked(self.best.artifact, checker, evidence, advice)

    def _remedies(self, base: Candidate) -> Iterator[Candidate]:
        """The changes that cost no speed, starting with those that the diagnosis points to."""
        first, first_took = base, self._limits.elapsed
        culprits = the_few(self._ranking(base))
        for remedy in IN_INTEGERS:
            if helped := [x for x in culprits if remedy in x.options]:
                change = f"{remedy.action} for {listing((x.name for x in helped), 3)}"
                config = with_rules(base.config, (x.options[remedy].rules for x in helped))
                yield (tried := self._try(change, config))
                base = _better(base, tried)
        if base is first and any(finding.alarm for finding in culprits):
            return  # Changes to every layer would not mend the few that do real harm.
        config = base.config
        if isinstance(config.activation, Auto) and not has_uncapped_logits(base.artifact.plan):
            for observer in (Percentile, MSE):
                quanter = observer(**config.activation.settings())
                yield self._try(f"activation {quanter!r}", config.replace(activation=quanter))
        if config.effort != "high" and self._limits.seconds_left > _HIGH_EFFORT_COST * first_took:
            yield self._try("effort high", config.replace(effort="high"))

    def _ranking(self, candidate: Candidate) -> list[Finding]:
        if self._ranked is None or self._ranked[0] is not candidate:
            findings = self._candidates.rank(candidate.artifact, candidate.config, self._rows)
            self._ranked = candidate, findings
        return self._ranked[1]

    def _leave_in_float(self, base: Candidate) -> None:
        """Find the shortest start of the order that meets the budget, then thin that out."""
        harmful = self._costs.by_harm_for_cost(x for x in self._ranking(base) if x.score > 0)
        order = list(dict.fromkeys(layer for finding in harmful for layer in finding.float_layers))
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
        for layer in sorted(needed[:-1], key=lambda name: -self._costs.of([name])):
            self._falls_short(base, [x for x in self.best.trial.float_layers if x != layer])

    def _falls_short(self, base: Candidate, layers: Sequence[str]) -> bool:
        """A model with nothing left to quantize would meet any budget, but is no answer."""
        config = base.config.replace()
        config.add_layer_config(layers, activation=None, weight=None)
        if not self._candidates.quantizes_weights(config):
            return False
        change = f"{base.trial.change}, {len(layers)} in float".removeprefix("as configured, ")
        return not self._try(change, config, tuple(layers)).trial.met_budget

    def _try(self, change: str, config: QuantConfig, layers: tuple[str, ...] = ()) -> Candidate:
        self._limits.check()
        artifact = self._candidates.build(config)
        scores = self._evaluator.scores(artifact)
        tried = Candidate(
            Trial(change, scores, not any(self._budget.shortfall(scores)), layers), artifact, config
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
        return *shortfall, self._costs.of(trial.float_layers), -trial.scores.sqnr


def _better(base: Candidate, tried: Candidate) -> Candidate:
    """By SQNR, which a few hundred samples measure far more steadily than accuracy."""
    return tried if tried.trial.scores.sqnr > base.trial.scores.sqnr + _WORTHWHILE_DB else base


class TunedModel(QuantizedModel):
    """A quantized model, with the scores that chose it.

    Attributes:
        met_budget: If false, this is the model that came nearest.
        float_score: The float model's accuracy, or what `evaluate` gave. `None` with neither.
        score: The same for this model.
        drop: `float_score` less `score`.
        sqnr: Against the float model's outputs, in dB.
        float_layers: The layers that tuning left in float.
        trials: Every model that was scored, in order.
        stopped_by: `max_seconds`, `max_evaluations` or `interrupt`, if the search was cut short.
        seconds: How long it took.
    """

    def __init__(
        self,
        search: Search,
        checker: Checker,
        float_score: float | None,
        stopped_by: str | None,
        seconds: float,
        users: UsersModel | None,
    ) -> None:
        assert search.best is not None
        (artifact, check), trial = search.checked(checker, stopped_by), search.best.trial
        # The search has chosen, so `quantize` must not mend what this config gives.
        super().__init__(
            artifact, search.best.config.replace(repair=False), checker.source, check, users
        )
        self.met_budget, self.float_layers = trial.met_budget, trial.float_layers
        self.float_score, self.score = float_score, trial.scores.score
        self.drop, self.sqnr = trial.scores.drop, trial.scores.sqnr
        self.trials, self.stopped_by, self.seconds = tuple(search.trials), stopped_by, seconds

    def __repr__(self) -> str:
        sqnr = "" if math.isnan(self.sqnr) else f"{self.sqnr:.1f} dB, "
        drop = "" if self.drop is None else f"drop {self.drop:.4g}, "
        return (
            f"<TunedModel that {'meets' if self.met_budget else 'MISSES'} its budget: "
            f"{sqnr}{drop}{len(self.float_layers)} layers left in float>"
        )


def tune(
    model: Any,
    data: Any,
    *,
    max_drop: float | None = None,
    evaluate: Evaluate | None = None,
    min_sqnr: float | None = None,
    max_seconds: float | None = None,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
    max_evaluations: int = 32,
) -> TunedModel:
    """The fastest quantized model found that meets a budget. Ctrl-C returns the best so far.

    `quantize(model, data, config=result.config)`, with the same data, makes the same model again.
    Each signature of a .tflite file is tuned apart, and its config is in `result.signatures`.

    Args:
        model: Any model that `quantize` takes.
        data: Real inputs, with labels if there are any. Some calibrate, and the rest are scored.
        max_drop: The largest absolute loss of score: 0.01 is one point of accuracy.
        evaluate: A score of your own, higher being better, on data of your own. It is called
            with `predict`, where `predict(batch)` gives a list of outputs.
        min_sqnr: The least SQNR against the float model's outputs, in dB.
        max_seconds: When to stop. The first model is always finished.
        config: The settings to start from, or the path of a TOML file of them.
        target: Overrides the config's runtime.
        max_evaluations: The most quantized models to score.
    """
    budget, limits = Budget(max_drop, min_sqnr), Limits(max_seconds, max_evaluations)
    if evaluate is not None and not callable(evaluate):
        raise ConfigError(f"`evaluate` must be a function of `predict`, not {evaluate!r}.")
    settings = resolve_config(config, target=target)
    if parts := parts_of(model, data, settings):
        result = _tuned_parts(parts, settings, budget, limits, evaluate)
    else:
        data, model = chosen(data, model)
        result = _tuned(model, data, settings, budget, limits, evaluate)
    if not result.met_budget:
        _log.warning("No model that was tried meets the budget. This one came nearest.")
    return announced(result)


def _tuned_parts(
    parts: Mapping[str, Part],
    settings: QuantConfig,
    budget: Budget,
    limits: Limits,
    evaluate: Evaluate | None,
) -> TunedModel:
    """Each signature must meet the budget, within an equal share of the time."""
    if evaluate:
        raise ConfigError(
            f"`evaluate` scores one graph, but the model has the signatures {listing(parts)}. "
            "Give the budget as min_sqnr, or as max_drop with labels."
        )
    seconds = limits.max_seconds and limits.max_seconds / len(parts)

    def make(model: Any, data: Any, config: QuantConfig) -> TunedModel:
        return _tuned(model, data, config, budget, Limits(seconds, limits.max_evaluations), None)

    whole = cast(TunedModel, quantize_parts(parts, settings, make))
    tuned = {key: x for key, x in whole.signatures.items() if isinstance(x, TunedModel)}
    worst = min(tuned.values(), key=lambda x: (x.met_budget, -(x.drop or 0), x.sqnr))
    whole.met_budget, whole.sqnr = worst.met_budget, min(x.sqnr for x in tuned.values())
    whole.float_score, whole.score, whole.drop = worst.float_score, worst.score, worst.drop
    whole.float_layers = tuple(layer for x in tuned.values() for layer in x.float_layers)
    whole.trials = tuple(
        replace(trial, change=f"{key}: {trial.change}")
        for key, x in tuned.items()
        for trial in x.trials
    )
    whole.stopped_by = next((x.stopped_by for x in tuned.values() if x.stopped_by), None)
    whole.seconds = limits.elapsed
    return whole


def _tuned(
    model: Any,
    data: Any,
    settings: QuantConfig,
    budget: Budget,
    limits: Limits,
    evaluate: Evaluate | None,
) -> TunedModel:
    frontend, opened = open_model(model)
    source = Source.of(frontend.adapted(opened, data))
    graph = frontend.to_graph(opened, source)
    require_tensor_output(graph.model)
    inputs = inputs_of(graph.model)
    if yields_samples(data):
        # A loader may shuffle on every pass, which would mix the two parts. This replays its first.
        source = Source.of(iter(source.read(inputs)))
    if evaluate and budget.min_sqnr is None:
        scored = Source(lambda specs: islice(source.read(specs), _BATCHES_FOR_SQNR))
    else:
        settings = _holding_out(settings, Dataset(source, inputs))
        scored = part_of(source, settings.calibration_share, held_out=True)
    calibration = Dataset(part_of(source, settings.calibration_share), inputs)
    candidates = SharingCandidates(
        graph, Calibration(calibration), thorough=True, checkpoint=limits.check
    )
    own, masks = partial(frontend.run, opened, source), candidates.calibration.masks(graph)
    samples = Dataset(scored, backend_named(settings.target).inputs_for(inputs))
    # A framework is too slow to score every sample, so its checked export stands in for it.
    reference = own() if isinstance(frontend, TfliteFrontend) else None
    evaluator = Evaluator(graph.model, samples, masks, evaluate, limits.check, reference)
    if budget.max_drop is not None:
        evaluator.require_score()
    checker = Checker(graph.model, candidates.calibration, own, masks)
    candidates.observed(settings)  # This pass over the data also picks the checker's rows.
    settings, _ = with_unrounded_scores(candidates, settings)
    # Ranking on calibration samples leaves the held-out ones to judge choices they never saw.
    search = Search(candidates, checker.first_calls(_RANKING_ROWS), evaluator, budget, limits)
    stopped_by = None
    try:
        search.run(settings)
    except LimitReached as limit:
        stopped_by = str(limit)
    except KeyboardInterrupt:
        if search.best is None:
            raise
        stopped_by = "interrupt"
    users = frontend.users_model(opened, source, graph.model)
    result = TunedModel(search, checker, evaluator.float_score, stopped_by, limits.elapsed, users)
    is_users_doing = result.met_budget or stopped_by or settings.rules or not settings.repair
    if result.check.verdict == "ruined" and not is_users_doing:
        message = f"No model that was tried meets the budget. {' '.join(result.check.warnings)}"
        raise AccuracyError(message, result)
    return result


def _holding_out(config: QuantConfig, dataset: Dataset) -> QuantConfig:
    """At most half of the samples calibrate, unless the config already says how many."""
    count = sum(batch.size for batch in dataset)
    if count < 2:
        raise DataError("Tuning holds samples out of calibration, so it needs two or more.")
    if config.calibration_share < 1:
        return config
    share = float(f"{min(0.5, _CALIBRATION_SAMPLES / count):.3g}")
    return config.replace(calibration_share=share)
