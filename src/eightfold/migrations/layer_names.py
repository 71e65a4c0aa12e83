"""Opens statistics and quantized files that name a .tflite model's layers as its tensors."""

from dataclasses import replace

from eightfold.graph.float_graph import FloatGraph
from eightfold.plan import Plan
from eightfold.statistics import Statistics


def as_named_in(plan: Plan | None, graph: FloatGraph) -> FloatGraph:
    """The float graph, with the long names if the plan has those."""
    long = set(graph.long_names.values()) - graph.scopes.keys()
    is_older = plan and any(layer.name in long for layer in plan.layers)
    return _with_long_names(graph) if is_older else graph


def with_short_names(statistics: Statistics, graph: FloatGraph) -> Statistics:
    """The statistics under the graph's names, if they were collected under its long names."""
    if not (graph.long_names and statistics.is_of(_with_long_names(graph).fingerprint())):
        return statistics
    short = {long: name for name, long in graph.long_names.items()}
    moments = {short.get(name, name): each for name, each in statistics.moments.items()}
    return replace(statistics, fingerprint=graph.fingerprint(), moments=moments)


def _with_long_names(graph: FloatGraph) -> FloatGraph:
    older, names = graph.copy(), graph.long_names
    older.model.meta.update(graph.model.meta)
    for node in older.graph:
        node.name = names.get(node.name or "", node.name)
    scopes = {names.get(name, name): chain for name, chain in graph.scopes.items()}
    return replace(older, scopes=scopes, long_names={})
