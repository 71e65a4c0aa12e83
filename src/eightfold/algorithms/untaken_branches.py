"""What to do with a branch of an If that the calibration data never took."""

import warnings
from dataclasses import replace

import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.errors import EightfoldWarning, listing
from eightfold.graph.control_flow import Body, bodies_of
from eightfold.graph.editing import name_of, values_by_name
from eightfold.passes import Draft
from eightfold.placement.place import place
from eightfold.placement.regions import Reach


def fall_back_to_dynamic(draft: Draft, calibration: Calibration) -> Draft:
    """Place again without ranges in each branch that the data never took, and say so."""
    bodies, values = bodies_of(draft.graph.graph), values_by_name(draft.graph.graph)
    ranged = (
        x for x in draft.plan.sites if x.kind != "weight" and x.quanter and not x.format.dynamic
    )
    is_seen: dict[Body, bool] = {}
    for site in ranged:
        if (node := values[site.tensor].producer()) and (body := bodies[node]):
            is_seen[body] = is_seen.get(body) or site.tensor in draft.statistics.extremes
    if not (missed := [body for body in is_seen if not is_seen[body]]):
        return draft
    warnings.warn(
        f"The calibration data never took {listing(name_of(body[-1]) for body in missed)}. Its "
        "layers, and those after it, get integer weights, and dynamic ranges for matrix products "
        "where the target has them. If that branch runs in production, add samples that take it.",
        EightfoldWarning,
        stacklevel=2,
    )
    unseen: set[ir.Node] = set()
    for node in draft.graph.graph:
        # After the If, the other branch's values fit the ranges no better.
        is_after = any(x in unseen for x in node.predecessors())
        if is_after or any(bodies[node][: len(body)] == body for body in missed):
            unseen.add(node)
    reach = Reach(calibration=lambda node: node not in unseen)
    resolver = Resolver(draft.config, draft.graph.scopes)
    return replace(draft, plan=place(draft.graph, resolver, draft.target, reach))
