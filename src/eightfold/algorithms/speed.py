"""Rewrites a calibrated graph to run faster. Its function, scales and codes stay as they are."""

from __future__ import annotations

from eightfold.algorithms.softmax import unflatten_softmaxes
from eightfold.algorithms.token_slicing import slice_tokens
from eightfold.backends.onnxruntime.stem import unroll_stems
from eightfold.backends.onnxruntime.transpose_hoisting import hoist_transposes
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.rewriter import Rewriter
from eightfold.placement.targets import Target
from eightfold.plan import Plan


def speed_up(graph: FloatGraph, plan: Plan, target: Target) -> Plan:
    """Edits `graph`, and returns its new plan."""
    rewriter = Rewriter(graph)
    plan = slice_tokens(graph, plan, rewriter)
    plan = unflatten_softmaxes(graph, plan, rewriter)
    # The other runtimes compile a graph, and choose their own layouts as they do.
    if target.owns_outputs:
        plan = hoist_transposes(graph, plan, rewriter)
        plan = unroll_stems(graph, plan, rewriter)
    rewriter.finish()
    return plan
