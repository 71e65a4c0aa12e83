"""`Draft` and `Pass`: a quantization on its way, and one step that improves it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from eightfold.calibration.collect import Calibration
from eightfold.config.settings import Settings
from eightfold.graph.float_graph import FloatGraph
from eightfold.placement.target import Target
from eightfold.plan import Plan
from eightfold.statistics import Statistics


@dataclass(frozen=True)
class Draft:
    """The untouched `source`, and the `graph` that `plan` and `statistics` describe."""

    source: FloatGraph
    graph: FloatGraph
    plan: Plan
    config: Settings
    target: Target
    statistics: Statistics = field(default_factory=partial(Statistics, ""))


Pass = Callable[[Draft, Calibration], Draft]
"""It may edit the draft's graph in place. It keeps the nodes' names, and the model's function up to
quantization error. It returns a draft whose plan and statistics fit the graph again."""


def run_passes(passes: Iterable[Pass], draft: Draft, calibration: Calibration) -> Draft:
    """Run the passes in order, on a copy of the draft's graph."""
    draft = replace(draft, graph=draft.graph.copy())
    for each in passes:
        draft = each(draft, calibration)
    return draft
