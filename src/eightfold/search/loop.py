"""The one search loop: moves propose configs, an objective measures them, and the best stays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from eightfold.backends.base import Artifact
from eightfold.data import Batch, Source
from eightfold.evaluate.debug_session import DebugSession
from eightfold.evaluate.findings import Finding
from eightfold.evaluate.layer_statistics import CustomMetrics
from eightfold.graph.float_graph import FloatGraph
from eightfold.progress import step
from eightfold.quant_config import QuantConfig

Measure = TypeVar("Measure")


@dataclass(frozen=True)
class Attempt(Generic[Measure]):
    """One quantized file that was tried: its config, its measurement, and the changes behind it."""

    artifact: Artifact
    config: QuantConfig
    measured: Measure
    changes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Proposal(Generic[Measure]):
    """A config to try. Its attempt becomes the search's best if `accepts` says so.

    Attributes:
        float_layers: The layers that it leaves in float, for an objective that counts their cost.
    """

    config: QuantConfig
    changes: tuple[str, ...]
    accepts: Callable[[Attempt[Measure]], bool] = lambda attempt: True
    float_layers: tuple[str, ...] = ()


Move = Callable[[], Iterator[Proposal[Measure]]]
"""A generator of proposals of one kind. After each, it can read the outcome in `Search.best`."""


class Objective(Protocol[Measure]):
    def attempt(self, proposal: Proposal[Measure]) -> Attempt[Measure] | None:
        """Build and measure the proposal's file, if there is one that can be judged."""

    def is_met(self, attempt: Attempt[Measure]) -> bool: ...

    def rank(self, attempt: Attempt[Measure]) -> list[Finding]:
        """The file's layers, with the most sensitive first."""


class Search(Generic[Measure]):
    best: Attempt[Measure]

    def __init__(self, objective: Objective[Measure]) -> None:
        self._objective = objective
        self._ranked: tuple[Attempt[Measure], list[Finding]] | None = None

    def run(self, start: Attempt[Measure], moves: Iterable[Move[Measure]]) -> Attempt[Measure]:
        """Make the moves in order, until an accepted attempt meets the objective."""
        self.best = start
        proposals = (each for move in moves for each in move())
        for number, proposal in enumerate(proposals, 1):
            with step(f"Trying change {number}"):
                tried = self._objective.attempt(proposal)
            if tried and proposal.accepts(tried):
                self.best = tried
                if self._objective.is_met(tried):
                    break
        return self.best

    def ranking(self, attempt: Attempt[Measure]) -> list[Finding]:
        """The attempt's layers by sensitivity. Ranking is slow, so the latest result is cached."""
        if self._ranked is None or self._ranked[0] is not attempt:
            self._ranked = attempt, self._objective.rank(attempt)
        return self._ranked[1]


def rank_layers(
    source: FloatGraph,
    attempt: Attempt[Measure],
    rows: Sequence[Batch],
    checkpoint: Callable[[], None] = lambda: None,
) -> list[Finding]:
    """Rank a file's layers by sensitivity on a few `rows`. `checkpoint` may raise to stop."""
    checkpoint()
    data = Source.of([row.feeds for row in rows])
    session = DebugSession(source, attempt.artifact, data, attempt.config, source.model)
    return session.rank(session.measure(CustomMetrics()), checkpoint)
