"""The accuracy budget and the time limits of a search, and the scores compared with them."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.base import Artifact
from eightfold.calibration.masks import Masks
from eightfold.data import Batch, Dataset
from eightfold.errors import ConfigError, DataError
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.metrics import output_bytes
from eightfold.evaluate.prediction import Evaluate, Predict, evaluated, predictor
from eightfold.evaluate.streaming import Stream
from eightfold.graph.randomness import randomness_notes, repeatable
from eightfold.graph.session import Run, Session
from eightfold.graph.states import state_links
from eightfold.quanters.base import is_number

_log = logging.getLogger(__name__)

_MOST_CACHED_BYTES = 256 << 20


@dataclass(frozen=True)
class Scores:
    """A model's SQNR and, given labels or `evaluate`, its `score` and `drop` from float.

    `sqnr` is NaN if the outputs' lengths differed from the float model's in most batches.
    """

    sqnr: float
    score: float | None = None
    drop: float | None = None


@dataclass(frozen=True)
class Budget:
    max_drop: float | None
    min_sqnr: float | None
    max_size: float | None = None

    def __post_init__(self) -> None:
        if self.max_drop is None and self.min_sqnr is None and self.max_size is None:
            raise ConfigError(
                "Tuning needs a budget: max_drop (0.01 is one point of accuracy) with labelled "
                "data or an `evaluate` function, min_sqnr in dB, or max_size."
            )
        if self.max_size is not None and not (is_number(self.max_size) and 0 < self.max_size <= 1):
            raise ConfigError(
                "max_size is a share of the float model's bytes, above 0 and at most 1, such as "
                f"0.17, not {self.max_size!r}."
            )
        if self.max_drop is not None and not self.max_drop >= 0:
            raise ConfigError(f"max_drop is a loss of score, 0 or more, not {self.max_drop!r}.")
        if self.min_sqnr is not None and math.isnan(self.min_sqnr):
            raise ConfigError("min_sqnr must be a number of dB, such as 30.")

    def shortfall(self, scores: Scores) -> tuple[float, float]:
        """By how much the drop, and the SQNR, miss the budget. Lower is better."""
        drop = sqnr = 0.0
        if self.max_drop is not None and scores.drop is not None:
            drop = math.inf if math.isnan(scores.drop) else max(scores.drop - self.max_drop, 0)
        if self.min_sqnr is not None:
            sqnr = math.inf if math.isnan(scores.sqnr) else max(self.min_sqnr - scores.sqnr, 0)
        return drop, sqnr


class Evaluator:
    """Scores quantized models against `float_model` on `samples`, or with `evaluate`.

    `checkpoint` is called before each batch, and may raise to stop the work.
    `reference` gives the float outputs in place of ONNX Runtime.
    """

    def __init__(
        self,
        float_model: ir.Model,
        samples: Dataset,
        masks: Masks,
        evaluate: Evaluate | None,
        checkpoint: Callable[[], None],
        reference: Run | None = None,
    ) -> None:
        self._samples, self._evaluate, self._checkpoint = samples, evaluate, checkpoint
        self._model, self._masks, self._has_warned = float_model, masks, False
        self._float = predictor(float_model, reference or Session(repeatable(float_model)))
        for note in randomness_notes(float_model):
            _log.warning(note)
        self._cache: list[list[Array]] = []
        own, cached, self.samples = Fidelity.of(float_model), 0, 0
        self._links = state_links(float_model)
        stream = Stream(self._float, self._links)
        for batch in samples.tracked("Scoring the float model"):
            outputs = stream(batch)
            if batch.labels is not None and not evaluate:
                own.add(outputs, outputs, batch.labels, batch)
            self.samples += batch.size
            cached += output_bytes(outputs)
            if cached <= _MOST_CACHED_BYTES:
                self._cache.append(outputs)
        self.float_score = self._run_user_evaluate(self._float) if evaluate else own.accuracy.value
        if self.float_score is not None and not math.isfinite(self.float_score):
            raise ConfigError(f"`evaluate` gave {self.float_score} for the float model.")

    def close(self) -> None:
        """Free the float model and its outputs, once nothing more will be scored."""
        del self._float, self._cache

    def require_score(self) -> None:
        if self.float_score is None:
            raise DataError(
                "max_drop needs a score: data with class labels, such as (inputs, labels), or an "
                "`evaluate` function. Without them, give the budget as min_sqnr."
            )

    def scores(self, artifact: Artifact) -> Scores:
        """Score a quantized file by running it in its own runtime."""
        predict = predictor(artifact.as_qdq(), artifact.repeatable().session_or_simulation())
        fidelity, stream = Fidelity.of(self._model, self._masks), Stream(predict, self._links)
        for batch, expected in self._batches_and_float_outputs():
            self._checkpoint()
            fidelity.add(expected, stream(batch), None if self._evaluate else batch.labels, batch)
        sqnr = fidelity.sqnr if fidelity.is_representative else math.nan
        if not (self._evaluate or self._has_warned) and (notes := fidelity.length_notes()):
            _log.warning(notes[0])
            self._has_warned = True
        score = self._run_user_evaluate(predict) if self._evaluate else fidelity.accuracy.value
        if score is None or self.float_score is None:
            return Scores(sqnr)
        # Rounded, since 0.93 - 0.92 is a little over 0.01 in floating point.
        return Scores(sqnr, score, round(self.float_score - score, 12))

    def _batches_and_float_outputs(self) -> Iterator[tuple[Batch, list[Array]]]:
        stream, cache = Stream(self._float, self._links), self._cache
        for index, batch in enumerate(self._samples.tracked("Scoring")):
            yield batch, stream.skip(batch, cache[index]) if index < len(cache) else stream(batch)

    def _run_user_evaluate(self, predict: Predict) -> float:
        assert self._evaluate is not None
        return evaluated(self._evaluate, predict, self._samples.inputs, self._checkpoint)


class LimitReached(Exception):
    """Ends a search at its time or evaluation limit, which the message names."""


@dataclass
class Limits:
    """A search's time and evaluation limits. The first model is exempt, so there is a result."""

    max_seconds: float | None
    max_evaluations: int
    evaluations: int = 0
    _start: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.max_seconds is not None and not self.max_seconds >= 0:
            raise ConfigError(f"max_seconds must be 0 or more, not {self.max_seconds!r}.")
        if not self.max_evaluations >= 1:
            raise ConfigError(f"max_evaluations must be 1 or more, not {self.max_evaluations!r}.")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def seconds_left(self) -> float:
        return math.inf if self.max_seconds is None else self.max_seconds - self.elapsed

    def check(self) -> None:
        if self.evaluations >= self.max_evaluations:
            raise LimitReached("max_evaluations")
        if self.evaluations and self.seconds_left <= 0:
            raise LimitReached("max_seconds")
