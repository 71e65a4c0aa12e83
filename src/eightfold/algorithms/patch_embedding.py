"""Runs a vision transformer's patch embedding as a MatMul, whose result can stay float.

An integer convolution must quantize its result, but an integer MatMul need not. A convolution whose
windows do not overlap is a MatMul over patches, on the same codes.
"""

from dataclasses import dataclass

import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import is_padded, sole_consumer
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.operators import is_transformer
from eightfold.plan import Origin, Plan
from eightfold.quanters import Auto
from eightfold.rewrites.images import MultiplyPatches


@dataclass(frozen=True)
class PatchesToMatMul(Pass):
    uses_data = False

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        for weights, site, source in list(weighted_layers(draft.graph, draft.plan)):
            is_private = source and source.edges == ((site.layer, 0),) and not source.group
            if is_private and has_float_result(draft, weights.node):
                yield MultiplyPatches(site.layer)


def has_float_result(draft: Draft, node: ir.Node) -> bool:
    """Whether running the convolution as a MatMul will let its output stay float."""
    weights, product = Weights.of(node), draft.target.kernels.get("MatMul")
    if not (weights and product and product.output == "optional" and cuts_patches(weights)):
        return False
    return _is_needlessly_rounded(node, draft.plan) and is_transformer(draft.graph.graph)


def cuts_patches(weights: Weights) -> bool:
    node, attributes = weights.node, weights.node.attributes
    if node.op_type != "Conv" or len(weights.shape) != 4 or weights.groups > 1:
        return False
    sizes = {*weights.shape[2:], *attributes.get_ints("strides", [1])}
    is_dense = set(attributes.get_ints("dilations", [1])) == {1}
    is_editable = weights.takes_bias and sole_consumer(weights.value) is node
    return len(sizes) == 1 and sizes != {1} and is_dense and is_editable and not is_padded(node)


def _is_needlessly_rounded(conv: ir.Node, plan: Plan) -> bool:
    """Whether the convolution's output is quantized only because its own kernel requires that."""
    result = conv.outputs[0]
    site = plan.output_site(result.name)
    if not site or site.group or site.origin is Origin.RULE or not isinstance(site.quanter, Auto):
        return False
    in_float = {layer.name for layer in plan.layers if layer.status == "float"}
    readers = (node for node in result.consumers() if node.op_type != "Shape")
    return all(node.name in in_float for node in readers) and not result.is_graph_output()
