"""Latency, measured so that drift in the machine's speed touches every model alike."""

import statistics
import time
from collections.abc import Callable, Sequence

_FEWEST_ROUNDS = 7
_MOST_ROUNDS = 1000


def interleaved_medians(runs: Sequence[Callable[[], object]], seconds: float = 1.0) -> list[float]:
    """The median time of each run in milliseconds, taking turns for about `seconds`."""
    for run in (*runs, *runs):
        run()
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for run, samples in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            samples.append(time.perf_counter() - start)
    return [1000 * statistics.median(samples) for samples in times]
