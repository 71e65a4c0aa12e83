"""Rewrites a calibrated graph to run faster. Its function, scales and codes stay as they are."""

from __future__ import annotations

from eightfold.graph.float_graph import FloatGraph
from eightfold.placement.targets import Target
from eightfold.plan import Plan
from eightfold.refinement.attention import unflatten_softmaxes
from eightfold.refinement.colours import transpose_images_early
from eightfold.refinement.record import Rewriter
from eightfold.refinement.stem import unroll_stems
from eightfold.refinement.tokens import select_tokens_early


def speed_up(graph: FloatGraph, plan: Plan, target: Target) -> Plan:
    """Edits `graph`, and returns its new plan."""
    rewriter = Rewriter(graph)
    plan = select_tokens_early(graph, plan, rewriter)
    plan = unflatten_softmaxes(graph, plan, rewriter)
    # The other runtimes compile a graph, and choose their own layouts as they do.
    if target.owns_outputs:
        plan = transpose_images_early(graph, plan, rewriter)
        plan = unroll_stems(graph, plan, rewriter)
    rewriter.finish()
    return plan
