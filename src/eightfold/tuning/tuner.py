"""`tune`, and the model that it returns."""

from __future__ import annotations

import logging
from itertools import islice
from typing import Any

from eightfold.analysis.prediction import require_tensor_output
from eightfold.data import Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.data.sources import yields_samples
from eightfold.errors import ConfigError, DataError
from eightfold.files import PathLike
from eightfold.frontends import open_float
from eightfold.graph.storage import inputs_of
from eightfold.quant_config import QuantConfig, resolve_config
from eightfold.result import QuantizedModel
from eightfold.tuning.candidates import Candidates
from eightfold.tuning.scoring import Budget, Evaluate, Evaluator, LimitReached, Limits
from eightfold.tuning.search import Search

_log = logging.getLogger(__name__)

_CALIBRATION_SAMPLES = 128
_BATCHES_FOR_SQNR = 32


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
        self, search: Search, float_score: float | None, stopped_by: str | None, seconds: float
    ) -> None:
        assert search.best is not None
        model, trial = search.best.model, search.best.trial
        super().__init__(model.artifact, model.config, model.source)
        self.met_budget, self.float_layers = trial.met_budget, trial.float_layers
        self.float_score, self.score = float_score, trial.scores.score
        self.drop, self.sqnr = trial.scores.drop, trial.scores.sqnr
        self.trials, self.stopped_by, self.seconds = tuple(search.trials), stopped_by, seconds

    def __repr__(self) -> str:
        drop = "" if self.drop is None else f", drop {self.drop:.4g}"
        return (
            f"<TunedModel that {'meets' if self.met_budget else 'MISSES'} its budget: "
            f"{self.sqnr:.1f} dB{drop}, {len(self.float_layers)} layers left in float>"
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
    settings, source = resolve_config(config, target=target), Source.of(data)
    graph = open_float(model, source)
    require_tensor_output(graph.model)
    inputs = inputs_of(graph.model)
    if yields_samples(data):
        # A loader may shuffle on every pass, which would mix the two parts. This replays its first.
        source = Source.of(iter(source.read(inputs)))
    if evaluate and min_sqnr is None:
        scored = Source(lambda specs: islice(source.read(specs), _BATCHES_FOR_SQNR))
    else:
        settings = _holding_out(settings, Dataset(source, inputs))
        scored = part_of(source, settings.calibration_share, held_out=True)
    evaluator = Evaluator(graph.model, Dataset(scored, inputs), evaluate, limits.check)
    if max_drop is not None:
        evaluator.require_score()
    calibration = Dataset(part_of(source, settings.calibration_share), inputs)
    search = Search(
        Candidates(graph, settings, calibration, limits.check), evaluator, budget, limits
    )
    stopped_by = None
    try:
        search.run(settings)
    except LimitReached as limit:
        stopped_by = str(limit)
    except KeyboardInterrupt:
        if search.best is None:
            raise
        stopped_by = "interrupt"
    result = TunedModel(search, evaluator.float_score, stopped_by, limits.elapsed)
    if not result.met_budget:
        _log.warning("No model that was tried meets the budget. This one came nearest.")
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
