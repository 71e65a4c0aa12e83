"""Adaptive group testing: finds the noisiest of many layers in few runs, since noise powers add.

Layers are tried in groups, and the group most likely to hold a noisy one is split, again and again.
One run measures one part, and subtraction gives the other. The layers' own errors say where to cut.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array

_WANTED = 10  # How many of the noisiest layers to measure individually.
# The next limits were tuned on wav2vec2, EfficientNet-Lite0 and MiniLM to find the 10 worst layers.
_FIRST_GROUPS = 8
_RUNS_A_DOUBLING = 5.5
_LEAST_REMAINDER = 0.1  # Noise powers add only roughly, so a smaller remainder is measured anew.
_LEAST_PRIOR = 1e-8  # A floor at 80 dB, so that a layer that looks exact can still be found.


@dataclass(frozen=True, eq=False)
class _Group:
    """A group of layer positions, likeliest first, and its measured or inferred output noise."""

    members: Array
    noise: float
    is_measured: bool


def group_test(own_noise: Sequence[float], measure: Callable[[list[int]], float]) -> list[float]:
    """Each layer's noise at the output: measured for the worst, and estimated for the others.

    Args:
        own_noise: Each layer's noise relative to its own signal, in graph order.
        measure: The noise at the output with only the layers at these positions quantized.
    """
    search = _Search(np.clip(own_noise, _LEAST_PRIOR, 1), measure)
    most_runs = _RUNS_A_DOUBLING * math.log2(len(own_noise) + 1)
    while search.runs < most_runs and (group := search.most_promising()):
        search.refine(group)
    return search.estimates()


class _Search:
    def __init__(self, priors: Array, measure: Callable[[list[int]], float]) -> None:
        self._priors, self._measure, self.runs = priors, measure, 0
        # Neighbouring layers' noise is amplified alike, so their local errors rank them fairly.
        stretches = np.array_split(np.arange(len(priors)), min(_FIRST_GROUPS, len(priors)))
        self._groups = [self._run(x[np.argsort(-priors[x], kind="stable")]) for x in stretches]

    def most_promising(self) -> _Group | None:
        """The group to split next, or `None` if none could hold one of the noisiest layers."""
        known = [x for x in self._groups if x.is_measured and len(x.members) == 1]
        bar = sorted([0.0] * _WANTED + [x.noise for x in known])[-_WANTED]
        unsettled = [x for x in self._groups if x.noise > bar and x not in known]
        # Rank by the geometric mean of the group's noise and its likeliest member's share of it.
        return max(unsettled, key=lambda x: x.noise * self._shares(x)[0] ** 0.5, default=None)

    def refine(self, group: _Group) -> None:
        self._groups.remove(group)
        if len(group.members) == 1:
            self._groups.append(self._run(group.members))
            return
        cut = max(int(np.searchsorted(self._shares(group).cumsum(), 0.5, "right")), 1)
        first, others = self._run(group.members[:cut]), group.members[cut:]
        rest = _Group(others, group.noise - first.noise, is_measured=False)
        is_sound = rest.noise > _LEAST_REMAINDER * group.noise
        self._groups += [first, rest if is_sound else self._run(others)]

    def estimates(self) -> list[float]:
        noise = np.zeros(len(self._priors))
        for group in self._groups:
            noise[group.members] = group.noise * self._shares(group)
        return [*map(float, noise)]

    def _shares(self, group: _Group) -> Array:
        priors = self._priors[group.members]
        return np.asarray(priors / priors.sum())

    def _run(self, members: Array) -> _Group:
        self.runs += 1
        return _Group(members, self._measure(members.tolist()), is_measured=True)
