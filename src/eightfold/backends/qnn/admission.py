"""What the NPU asks of a model before it is calibrated: fixed sizes, and no node for the CPU."""

import onnx_ir as ir

from eightfold.errors import ModelError, listing
from eightfold.graph.editing import is_float, name_of
from eightfold.graph.input_uses import SHAPE_READERS, dims_of
from eightfold.graph.weights import Weights
from eightfold.passes import Draft
from eightfold.placement.operators import activations

# Besides the target's kernels, the NPU takes these operators on indices and flags.
_WITHOUT_FLOATS = ("And", "Cast", "CumSum", "GatherElements", "GatherND", "Identity", "Not", "Or")


def fixed_sizes(draft: Draft) -> dict[str, tuple[int, ...]]:
    """The shape of each input in the file: as the model states it, or as one sample has it."""
    sizes = {}
    for value in draft.source.graph.inputs:
        name, stated = name_of(value), dims_of(value) or ()
        seen = {x[name] for x in draft.input_shapes()}
        if value.shape is not None and all(isinstance(size, int) for size in stated[1:]):
            seen = {tuple(size if isinstance(size, int) else 1 for size in stated)}
        if len(seen) != 1:
            cause = f"its samples have the shapes {listing(map(str, sorted(seen)), 3)}"
            raise ModelError(
                f"'qnn' needs fixed sizes, but the input {name!r} is dynamic, and "
                f"{cause if seen else 'no data shows its size'}. Pad or resize all samples to the "
                "size that you serve, or export the model at that size."
            )
        sizes[name] = seen.pop()
    return sizes


def refuse_cpu_nodes(draft: Draft) -> None:
    """Name the nodes that the NPU lacks. One that it has may stay float, if a rule asks."""
    varying, lacking = set[ir.Value | None](draft.graph.graph.inputs), []
    for node in draft.graph.graph:
        if node.op_type in SHAPE_READERS or varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        computes = activations(node) or Weights.of(node) or any(map(is_float, node.outputs))
        is_moving = node.op_type in _WITHOUT_FLOATS and (node.op_type == "Cast" or not computes)
        if not (is_moving or draft.target.kernel(node)):
            lacking.append(node)
    if lacking:
        names = listing(f"{node.name} ({node.op_type})" for node in lacking)
        raise ModelError(
            f"Qualcomm's NPU has no integer kernel for {names} with these settings, so that would "
            "run on the CPU. Export the model without that part and compute it in your app, or "
            "choose the target 'onnxruntime'."
        )
