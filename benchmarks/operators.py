"""Quantizes the `onnx` package's operator cases for every target, and runs each file."""

import multiprocessing
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from eightfold.backends import BACKENDS
from tests.support.operator_cases import CANNOT_RUN, CRASH, NEAR, REFUSED, WRONG, collect, outcome


def operators(data: Path) -> Iterator[dict[str, str]]:
    """A row for each target. It needs no data, and counts a crash as a file that cannot run."""
    cases, broken = collect()
    print(f"ONNX Runtime cannot run {len(broken)} further cases even in float.")
    # Forking would copy the runtimes' locks without their threads.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for target in BACKENDS:
            counts = Counter[str]()
            found = pool.map(partial(outcome, target=target), cases, chunksize=8)
            for case, (kind, details) in zip(cases, found, strict=True):
                counts[kind] += 1
                if kind not in (NEAR, REFUSED):
                    print(f"{target}, {case.name}: {kind}. {details}")
            yield {
                "Target": target,
                "Cases": str(len(cases)),
                "Near float": str(counts[NEAR]),
                "Refused": str(counts[REFUSED]),
                "Cannot run": str(counts[CANNOT_RUN] + counts[CRASH]),
                "Wrong": str(counts[WRONG]),
            }
