"""Scores that several tasks share."""

from collections.abc import Sequence

import numpy as np

from benchmarks import measuring
from benchmarks.measuring import Score
from benchmarks.tasks.base import Trial


def edit_distance(a: Sequence, b: Sequence) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        before, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(before[j] + (x != y), before[j + 1] + 1, row[j] + 1))
    return row[-1]


def error_rate(found: list[Sequence], truths: list[Sequence]) -> Score:
    return Score.percent([*map(edit_distance, found, truths)], [*map(len, truths)])


def agreement(trial: Trial) -> Score:
    """The percentage of samples in which every top class is float's."""
    pairs = zip(trial.outputs, trial.exact, strict=True)
    return Score.percent([np.array_equal(a.argmax(-1), b.argmax(-1)) for a, b in pairs])


def cosine(trial: Trial) -> Score:
    pairs = zip(trial.outputs, trial.exact, strict=True)
    return Score.mean([np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])


def sqnr(trial: Trial) -> float | None:
    """None where there is no noise, or where the outputs' lengths differ from float's."""
    pairs = list(zip(trial.outputs, trial.exact, strict=True))
    if any(a.shape != b.shape for a, b in pairs) or all(np.array_equal(a, b) for a, b in pairs):
        return None
    return measuring.sqnr(trial.exact, trial.outputs)
