"""`tune`, the accuracy-aware search, and the `TunedModel` that it returns."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from eightfold.backends import backend_named
from eightfold.data import Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.errors import AccuracyError, ConfigError, DataError, listing
from eightfold.evaluate.check import Evidence, checked, measure_or_refuse
from eightfold.evaluate.generation import Generation
from eightfold.evaluate.prediction import Evaluate, require_tensor_output
from eightfold.evaluate.scoring import Budget, Evaluator, LimitReached, Limits, Scores
from eightfold.files import PathLike
from eightfold.frontends.tflite import TfliteFrontend
from eightfold.generative import GenerativeModel, refuse_own_score
from eightfold.graph.inputs import inputs_of
from eightfold.graph.storage import source_bytes
from eightfold.job import Job, Subject
from eightfold.pipeline import Pipeline
from eightfold.progress import step
from eightfold.quant_config import QuantConfig, resolve_config
from eightfold.recipe import recipe_of
from eightfold.result import QuantizedModel, announced
from eightfold.search.detector_logits import with_unrounded_scores
from eightfold.search.generation import NearFloat, Tried, Workbench
from eightfold.search.loop import Proposal
from eightfold.search.proof import trial_of
from eightfold.search.size_budget import within_size
from eightfold.search.tuning import Trial, Tuning, WithinBudget

_log = logging.getLogger(__name__)

_CALIBRATION_SAMPLES = 128
_BATCHES_FOR_SQNR = 32
_RANKING_ROWS = 8
_FEWEST_TO_SPARE = 10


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
        size: The file's share of the float model's bytes, if `max_size` was given.
    """

    size: float | None = None

    def __init__(
        self,
        subject: Subject,
        objective: WithinBudget,
        float_score: float | None,
        stopped_by: str | None,
    ) -> None:
        best, checker, self.seconds = objective.nearest, subject.checker, objective.limits.elapsed
        assert best is not None
        shipped, held_out = measure_or_refuse(best.artifact, checker), None
        # A cut-short search skips the trial. So does a size budget, whose time it would double.
        if stopped_by not in ("max_seconds", "interrupt") and objective.budget.max_size is None:
            held_out = trial_of(best.config, objective.pipeline, checker)
        evidence, trial = Evidence(shipped, held_out.measured if held_out else None), best.measured
        advice = "`eightfold debug` finds the layer that hurts."
        if objective.budget.max_size is not None:
            advice = "A larger max_size leaves more layers at 8 bits."
        elif trial.met_budget:
            advice = "It meets the budget, so give `tune` a stricter one if your task needs more."
        artifact, check = checked(best.artifact, checker, evidence, advice)
        # The search has chosen this config, so `quantize` must not repair it any further.
        config = best.config.replace(repair=False)
        super().__init__(artifact, config, checker.source, check, subject.users)
        self.met_budget, self.float_layers = trial.met_budget, trial.float_layers
        self.float_score, self.score = float_score, trial.scores.score
        self.drop, self.sqnr = trial.scores.drop, trial.scores.sqnr
        self.trials, self.stopped_by = tuple(objective.trials), stopped_by

    def __repr__(self) -> str:
        sqnr = "" if math.isnan(self.sqnr) else f"{self.sqnr:.1f} dB, "
        drop = "" if self.drop is None else f"drop {self.drop:.4g}, "
        size = "" if self.size is None else f"{self.size:.3f} of float's size, "
        return (
            f"<TunedModel that {'meets' if self.met_budget else 'MISSES'} its budget: "
            f"{size}{sqnr}{drop}{len(self.float_layers)} layers left in float>"
        )


class TunedGenerativeModel(GenerativeModel, TunedModel):
    """A model that generates, tuned. Its score is how often it predicts the token that follows."""

    def __init__(self, job: Job, config: QuantConfig, budget: Budget, limits: Limits) -> None:
        assert job.generative is not None
        is_thorough = budget.max_size is not None or bool(recipe_of(config).simpler)
        bench = Workbench(job.generative, job.data, config, is_thorough)
        if not bench.judged:
            raise DataError(f"Tuning needs data: pass some real {bench.loaded.reader.noun}.")

        def shortfall(tried: Tried) -> tuple[float, float]:
            return budget.shortfall(_scores_of(tried.measured.found))

        def checkpoint() -> None:
            limits.evaluations = len(objective.tried)
            limits.check()

        objective = NearFloat(
            bench, lambda found: not any(budget.shortfall(_scores_of(found))), checkpoint
        )
        self.stopped_by = None
        if budget.max_size is not None:
            objective.tried.append(bench.within_size(config, budget.max_size))
        else:
            self.stopped_by = _until_stopped(
                lambda: objective.run(objective.attempt(Proposal(config, ())), lambda _: True),
                lambda: bool(objective.tried),
            )
        best = min(objective.tried, key=shortfall)
        GenerativeModel.__init__(self, bench, best)
        self.config, found = best.config.replace(repair=False), self.check.generation
        assert found is not None
        self.trials = tuple(
            Trial(
                " ".join(x.changes) or "as configured",
                _scores_of(x.measured.found),
                not any(shortfall(x)),
            )
            for x in objective.tried
        )
        self.met_budget, self.seconds = not any(shortfall(best)), limits.elapsed
        self.float_score, self.score = found.float_accuracy, found.accuracy
        self.drop, self.sqnr = found.float_accuracy - found.accuracy, found.sqnr
        added = best.config.rules[len(config.rules) :]
        self.float_layers = tuple(x.selector.label for x in added if x.setting.weight is None)
        if budget.max_size is not None:
            files = sum(part.artifact.size() for part in self.parts.values())
            self.size = files / bench.loaded.float_bytes


def _scores_of(found: Generation | None) -> Scores:
    assert found is not None
    return Scores(found.sqnr, found.accuracy, found.float_accuracy - found.accuracy)


def _until_stopped(search: Callable[[], object], has_result: Callable[[], bool]) -> str | None:
    """Run a search, and say what cut it short, if anything did."""
    try:
        search()
    except LimitReached as limit:
        return str(limit)
    except KeyboardInterrupt:
        if not has_result():
            raise
        return "interrupt"
    return None


def tune(
    model: Any,
    data: Any,
    *,
    max_drop: float | None = None,
    evaluate: Evaluate | None = None,
    min_sqnr: float | None = None,
    max_size: float | None = None,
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
        max_size: The largest file, as a share of the float model's bytes. Each layer then gets 4 or
            8 bits, for the most accurate file that fits. It is a hard limit: one that cannot be
            met raises a `ConfigError`, and `met_budget` tells of `max_drop` and `min_sqnr`.
        max_seconds: When to stop. The first model is always finished.
        config: The settings to start from, or the path of a TOML file of them.
        target: Overrides the config's runtime.
        max_evaluations: The most quantized models to score.
    """
    budget, limits = Budget(max_drop, min_sqnr, max_size), Limits(max_seconds, max_evaluations)
    if evaluate is not None and not callable(evaluate):
        raise ConfigError(f"`evaluate` must be a function of `predict`, not {evaluate!r}.")
    start = resolve_config(config, target=target)
    job = Job(model, data, start)
    if job.generative:
        refuse_own_score(evaluate)
        return _announced(TunedGenerativeModel(job, start, budget, limits))
    if evaluate and job.parts:
        raise ConfigError(
            f"`evaluate` scores one graph, but the model has the signatures {listing(job.parts)}. "
            "Give the budget as min_sqnr, or as max_drop with labels."
        )
    if max_size is not None and job.parts:
        raise ConfigError(
            f"max_size is for one graph, but the model has the signatures {listing(job.parts)}. "
            "LiteRT stores no layer smaller in 4 bits, so `quantize` gives its smallest file."
        )

    def tuned(subject: Subject, settings: QuantConfig) -> TunedModel:
        """Tune one signature, which must meet the budget within an equal share of the time."""
        if not job.parts:
            return _tune_one_graph(subject, settings, budget, limits, evaluate)
        share = Limits(max_seconds and max_seconds / len(job.parts), max_evaluations)
        return _tune_one_graph(subject, settings, budget, share, None)

    result = job.result(tuned)
    if job.parts:
        _combine_signature_scores(result, limits.elapsed)
    return _announced(result)


def _announced(result: TunedModel) -> TunedModel:
    if not result.met_budget:
        _log.warning("No model that was tried meets the budget. This one came nearest.")
    return announced(result, stacklevel=4)


def _combine_signature_scores(whole: TunedModel, seconds: float) -> None:
    """Give a multi-signature result its worst signature's scores, and every signature's trials."""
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
    whole.seconds = seconds


@step("Tuning")
def _tune_one_graph(
    subject: Subject,
    settings: QuantConfig,
    budget: Budget,
    limits: Limits,
    evaluate: Evaluate | None,
) -> TunedModel:
    source, model = subject.required_data, subject.graph.model
    require_tensor_output(model)
    inputs = inputs_of(model)
    if subject.has_loader:
        # A loader may reshuffle, mixing calibration and scored samples, so replay its first pass.
        source = Source.of(iter(source.read(inputs)))
    if evaluate and budget.min_sqnr is None:
        scored = Source(lambda specs: islice(source.read(specs), _BATCHES_FOR_SQNR))
    else:
        settings = _with_calibration_share(settings, Dataset(source, inputs), budget)
        scored = part_of(source, settings.calibration_share, held_out=True)
    subject = subject.calibrating_on(part_of(source, settings.calibration_share))
    pipeline = Pipeline(subject.graph, subject.calibration, thorough=budget.max_size is None)
    samples = Dataset(scored, backend_named(settings.target).inputs_for(inputs))
    # A framework is too slow to score every sample, so its checked export stands in for it.
    reference = subject.run() if isinstance(subject.frontend, TfliteFrontend) else None
    masks = subject.calibration.masks(subject.graph)

    def scorer() -> Evaluator:
        evaluator = Evaluator(model, samples, masks, evaluate, limits.check, reference)
        if budget.max_drop is not None:
            evaluator.require_score()
        return evaluator

    if budget.max_size is not None:
        return _tune_to_size(subject, pipeline, settings, budget, limits, scorer)
    evaluator = scorer()
    pipeline.observed(settings)  # This pass over the data also picks the checker's rows.
    settings, _ = with_unrounded_scores(pipeline, settings)
    # Ranking on calibration samples leaves the held-out ones to judge choices they never saw.
    rows = subject.checker.first_calls(_RANKING_ROWS)
    objective = WithinBudget(pipeline, rows, evaluator, budget, limits)
    stopped_by = _until_stopped(
        lambda: Tuning(objective, settings).run(), lambda: objective.nearest is not None
    )
    result = TunedModel(subject, objective, evaluator.float_score, stopped_by)
    is_users_doing = result.met_budget or stopped_by or settings.rules or not settings.repair
    if result.check.verdict == "ruined" and not is_users_doing:
        message = f"No model that was tried meets the budget. {' '.join(result.check.warnings)}"
        raise AccuracyError(message, result)
    return result


def _tune_to_size(
    subject: Subject,
    pipeline: Pipeline,
    settings: QuantConfig,
    budget: Budget,
    limits: Limits,
    scorer: Callable[[], Evaluator],
) -> TunedModel:
    assert budget.max_size is not None
    # Data with no labels must be refused before the long work. Otherwise the float model is loaded
    # only after that work, to keep the peak of memory down.
    evaluator = scorer() if budget.max_drop is not None else None
    settings, _ = with_unrounded_scores(pipeline, settings)
    float_bytes = source_bytes(subject.graph.model)
    (file,) = within_size([(pipeline, settings)], int(budget.max_size * float_bytes), float_bytes)
    evaluator = evaluator or scorer()
    objective = WithinBudget(pipeline, subject.checker.first_calls(1), evaluator, budget, limits)
    assert file.artifact.plan is not None
    weights = [site.format.bits for site in file.artifact.plan.sites if site.kind == "weight"]
    change = f"4 bits for {sum(bits <= 4 for bits in weights)} of {len(weights)} layers"
    objective.scored(file.artifact, Proposal(file.config, (change,)))
    evaluator.close()
    result = TunedModel(subject, objective, evaluator.float_score, None)
    result.size = file.size / float_bytes
    return result


def _with_calibration_share(config: QuantConfig, dataset: Dataset, budget: Budget) -> QuantConfig:
    """Set `calibration_share` so that enough samples are left to score, unless it is set."""
    count = sum(batch.size for batch in dataset)
    if count < 2:
        raise DataError("Tuning holds samples out of calibration, so it needs two or more.")
    if config.calibration_share < 1:
        return config
    # With a size alone, the scores choose nothing, and GPTQ gains from every sample.
    is_size_alone = budget.max_drop is None and budget.min_sqnr is None
    most = 0.8 if is_size_alone and count >= _FEWEST_TO_SPARE else 0.5
    share = float(f"{min(most, _CALIBRATION_SAMPLES / count):.3g}")
    return config.replace(calibration_share=share)
