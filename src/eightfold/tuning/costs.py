"""What each layer costs in float, from ONNX Runtime's profiler."""

from __future__ import annotations

import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from eightfold.data import Batch
from eightfold.graph.float_graph import FloatGraph
from eightfold.runtime.session import Session

_RUNS = 3


def float_costs(graph: FloatGraph, batch: Batch) -> Counter[str]:
    """The microseconds that each layer takes on `batch`, by the path that rules know it by."""
    with tempfile.TemporaryDirectory(prefix="eightfold-") as folder:
        session = Session(graph.model, threads=1, profile=Path(folder, "profile"))
        for _ in range(_RUNS):
            session.run(batch.feeds)
        # The runtime writes node names into its JSON unescaped.
        lines = session.end_profile().splitlines()
    times: dict[str, list[int]] = defaultdict(list)
    for line in lines:
        try:
            event = json.loads(line.rstrip(","))
        except ValueError:
            continue
        times[event["name"].removesuffix("_kernel_time")].append(event["dur"])
    costs: Counter[str] = Counter()
    for name, chain in graph.scopes.items():
        if chain and name in times:
            costs[chain[-1].path] += min(times[name])
    return costs
