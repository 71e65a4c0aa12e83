"""Measures latency reliably on a busy machine, and finds the slowest operators."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.base import Artifact
from eightfold.graph.qdq.reader import IntegerIO
from eightfold.progress import step

_FEWEST_ROUNDS = 7
_MOST_ROUNDS = 1000
_LEAST_CPU_SECONDS = 0.15  # Ten ticks of the coarsest CPU clock, which is Windows's.
_OPERATORS_SHOWN = 5

Task = Callable[[], object]


@step("Timing")
def latencies(calls: Sequence[tuple[Artifact, Mapping[str, Array]]]) -> list[float]:
    """The milliseconds that each model takes on one thread, for its float feeds."""
    return idle_times([partial(x.session(threads=1), _as_fed(x, feeds)) for x, feeds in calls])


def _as_fed(artifact: Artifact, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """`feeds` in the file's own types and memory layout, so that no conversion is timed."""
    fed = IntegerIO(artifact.as_qdq()).encode(feeds)
    for name in artifact.turned_ends()[0]:
        fed[name] = np.moveaxis(np.moveaxis(fed[name], 1, -1).copy(), -1, 1)
    return fed


def slowest_operators(artifact: Artifact, feeds: Mapping[str, Array]) -> dict[str, float]:
    """The operators of the optimised graph that take the most time, each with its share."""
    times = artifact.operator_times(_as_fed(artifact, feeds))
    return {name: x / times.total() for name, x in times.most_common(_OPERATORS_SHOWN) if x}


def idle_times(runs: Sequence[Task], seconds: float = 1.0) -> list[float]:
    """The milliseconds that each run would take if it never had to wait for a core.

    Other programs interrupt few short runs, so the median holds for those. They interrupt every
    long one, but add nothing to its CPU time. Both err only upward, so the lower one is taken.
    """
    times = []
    for walls, cpu in zip(*_take_turns(runs, seconds), strict=True):
        on_core = cpu / len(walls) if cpu > _LEAST_CPU_SECONDS else math.inf
        times.append(1000 * min(statistics.median(walls), on_core))
    return times


def interleaved_medians(runs: Sequence[Task], seconds: float = 1.0) -> list[float]:
    """The median time of each run in milliseconds, taking turns for about `seconds`."""
    return [1000 * statistics.median(walls) for walls in _take_turns(runs, seconds)[0]]


def _take_turns(runs: Sequence[Task], seconds: float) -> tuple[list[list[float]], list[float]]:
    """For each run, the wall time of every turn, and the CPU time of all of them."""
    for run in (*runs, *runs):
        run()
    walls: list[list[float]] = [[] for _ in runs]
    cpu, deadline = [0.0] * len(runs), time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for index, run in enumerate(runs):
            cpu_start, start = time.process_time(), time.perf_counter()
            run()
            walls[index].append(time.perf_counter() - start)
            cpu[index] += time.process_time() - cpu_start
    return walls, cpu
