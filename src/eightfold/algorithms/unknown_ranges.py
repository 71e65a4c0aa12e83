"""Falls back to dynamic quantization for tensors whose ranges calibration did not observe.

That happens in an If branch that the data never took, and after a state input that never varied.
"""

import warnings
from dataclasses import dataclass

import onnx_ir as ir

from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.calibration.data_checks import placeholders
from eightfold.errors import DataError, EightfoldWarning, listing
from eightfold.graph.control_flow import Body, bodies_of
from eightfold.graph.editing import name_of, values_by_name
from eightfold.graph.input_uses import SHAPE_READERS
from eightfold.passes import Choices, Draft, Pass
from eightfold.rewrites.constants import MarkUncalibrated


@dataclass(frozen=True)
class FallBackToDynamic(Pass):
    """Removes static quantization from the nodes for which calibration gave no usable range.

    Training simulates no dynamic range, and its own batches will move the static ones.
    """

    trains = False

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        ranged = set(Watchlist.for_plan(draft.plan).tensors)
        if unseen := _nodes_of_untaken_branches(draft, ranged) | _after_placeholders(draft, ranged):
            yield MarkUncalibrated({*map(name_of, unseen)})


def _nodes_of_untaken_branches(draft: Draft, ranged: set[str]) -> set[ir.Node]:
    bodies, values = bodies_of(draft.graph.graph), values_by_name(draft.graph.graph)
    is_seen: dict[Body, bool] = {}
    for name, value in values.items():
        if name in ranged and (node := value.producer()) and (body := bodies[node]):
            is_seen[body] = is_seen.get(body) or name in draft.statistics.extremes
    if not (missed := [body for body in is_seen if not is_seen[body]]):
        return set()
    warnings.warn(
        f"The calibration data never took {listing(name_of(body[-1]) for body in missed)}. Its "
        "layers, and those after it, get integer weights, and dynamic ranges for matrix products "
        "where the target has them. If that branch runs in production, add samples that take it.",
        EightfoldWarning,
        stacklevel=3,
    )
    unseen: set[ir.Node] = set()
    for node in draft.graph.graph:
        # Nodes after the If are uncalibrated too: their ranges saw only the other branch.
        is_after = any(x in unseen for x in node.predecessors())
        if is_after or any(bodies[node][: len(body)] == body for body in missed):
            unseen.add(node)
    return unseen


def _after_placeholders(draft: Draft, ranged: set[str]) -> set[ir.Node]:
    """The nodes after an input that never varied, whose ranges would silently clip real data."""
    inputs = placeholders(draft.graph.graph, draft.statistics, ranged)
    if inputs and (draft.target.integers_only or draft.config.integer_io):
        raise DataError(
            f"The calibration data holds one value only for {listing(map(name_of, inputs))}, so "
            "it gives no range for what follows, and this file must be all integers. Pass real "
            "inputs. For a state or a cache, record real calls with ef.Recorder(session, folder)."
        )
    unseen = {node for value in inputs for node in value.consumers()}
    for node in draft.graph.graph:
        if node.op_type in SHAPE_READERS:
            unseen.discard(node)
        elif any(x in unseen for x in node.predecessors()):
            unseen.add(node)
    return unseen
