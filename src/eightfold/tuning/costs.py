"""What each layer costs in float, from ONNX Runtime's profiler."""

from __future__ import annotations

import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import onnxruntime as ort

from eightfold.data import Batch
from eightfold.graph.float_graph import FloatGraph
from eightfold.runtime.session import runtime_errors, serialized

_RUNS = 3
_FATAL_ONLY = 4


def float_costs(graph: FloatGraph, batch: Batch) -> Counter[str]:
    """The microseconds that each layer takes on `batch`, by the path that rules know it by."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL_ONLY
    # Fusion would rename the nodes.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(prefix="eightfold-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        with runtime_errors("ONNX Runtime cannot time the model"):
            source = serialized(graph.model, graph.model)
            session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
            for _ in range(_RUNS):
                session.run(None, batch.feeds)
        # The runtime writes node names into its JSON unescaped.
        lines = Path(session.end_profiling()).read_text("utf-8", "replace").splitlines()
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
