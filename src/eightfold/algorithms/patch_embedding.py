"""Runs a vision transformer's patch embedding as a MatMul, whose result can stay float.

An integer convolution must quantize its result, but an integer MatMul need not. A convolution whose
windows do not overlap is a MatMul over patches, on the same codes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import is_padded, name_of, operand, sole_consumer
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft, Rewriter
from eightfold.placement.operators import is_transformer
from eightfold.plan import Layer, Origin, Plan, Site
from eightfold.quanters import Auto


def patches_to_matmul(draft: Draft, calibration: Calibration) -> Draft:
    rewriter, plan, statistics = Rewriter(draft.graph), draft.plan, draft.statistics.copy()
    for conv, source, result in list(patch_embeddings(draft)):
        added = multiply_patches(rewriter, name_of(conv))
        plan = plan.updated([replace(source, tensor=name_of(operand(conv)))])
        for table in (statistics.extremes, statistics.histograms):
            if source.tensor in table:  # The patches hold the image's values.
                table[name_of(operand(conv))] = table[source.tensor]  # type: ignore[assignment]
        why = f"lets {conv.name} run as a MatMul, whose result needs no rounding"
        layers = (*plan.layers, *(Layer(name_of(x), x.op_type, "float", why) for x in added))
        sites = tuple(each for each in plan.sites if each is not result)
        plan = replace(plan, sites=sites, layers=layers)
    rewriter.finish()
    return replace(draft, plan=plan, statistics=statistics)


def patch_embeddings(draft: Draft) -> Iterator[tuple[ir.Node, Site, Site]]:
    """Each convolution that becomes a MatMul, its input's site, and the site that it is spared."""
    if is_transformer(draft.graph.graph):
        for weights, site, source in weighted_layers(draft.graph, draft.plan):
            is_private = source and source.edges == ((site.layer, 0),) and not source.group
            result = cuts_patches(weights) and _needless_site(weights.node, draft.plan)
            if source and is_private and result:
                yield weights.node, source, result


def has_float_result(draft: Draft, node: ir.Node) -> bool:
    """Whether `patches_to_matmul` will spare the layer the rounding of its result."""
    weights = Weights.of(node)
    is_patches = weights and cuts_patches(weights) and _needless_site(node, draft.plan)
    return bool(is_patches and is_transformer(draft.graph.graph))


def multiply_patches(rewriter: Rewriter, conv: str) -> list[ir.Node]:
    """Turn the convolution into a MatMul. Returns the new nodes that carry floats."""
    rewriter.note("multiply_patches", conv=conv)
    weights = Weights.of(node := rewriter.nodes[conv])
    assert weights is not None
    size, matrix, bias = weights.shape[2], np.ascontiguousarray(weights.rows().T), weights.bias
    added: list[ir.Node] = []

    def step(op_type: str, role: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        added.append(rewriter.node(op_type, inputs, f"{conv}/{role}", **attributes))
        added[-1].outputs[0].dtype = ir.DataType.FLOAT
        return added[-1].outputs[0]

    image, result = operand(node), node.outputs[0]
    if image.shape is None or any(not isinstance(n, int) or n % size for n in image.shape[2:]):
        image = step("Slice", "cropped", image, *_whole_patches(rewriter, image, size, conv))
    patches = step("SpaceToDepth", "patches", image, blocksize=size)
    node.replace_input_with(0, step("Transpose", "by_patch", patches, perm=[0, 2, 3, 1]))
    rewriter.set_constant(node, weights.index, matrix, "weight")
    node.op_type = "MatMul"
    node.attributes.clear()
    node.resize_inputs(2)
    readers = list(result.uses())
    bias = np.zeros(matrix.shape[1], np.float32) if bias is None else bias
    biased = step("Add", "biased", result, rewriter.constant(f"{conv}/bias", bias))
    rewriter.reroute(result, step("Transpose", "by_channel", biased, perm=[0, 3, 1, 2]), readers)
    result.shape = None
    return added


def _whole_patches(rewriter: Rewriter, image: ir.Value, size: int, conv: str) -> list[ir.Value]:
    """The starts and the ends of a Slice that drops the pixels that no window reaches."""
    sizes = rewriter.add("Shape", [image], f"{conv}/sizes")
    steps = rewriter.constant(f"{conv}/steps", np.array([1, 1, size, size], np.int64))
    spare = rewriter.add("Mod", [sizes, steps], f"{conv}/spare")
    starts = rewriter.constant(f"{conv}/starts", np.zeros(4, np.int64))
    return [starts, rewriter.add("Sub", [sizes, spare], f"{conv}/ends")]


def cuts_patches(weights: Weights) -> bool:
    node, attributes = weights.node, weights.node.attributes
    if node.op_type != "Conv" or len(weights.shape) != 4 or weights.groups > 1:
        return False
    sizes = {*weights.shape[2:], *attributes.get_ints("strides", [1])}
    is_dense = set(attributes.get_ints("dilations", [1])) == {1}
    is_ours = weights.takes_bias and sole_consumer(weights.value) is node
    return len(sizes) == 1 and sizes != {1} and is_dense and is_ours and not is_padded(node)


def _needless_site(conv: ir.Node, plan: Plan) -> Site | None:
    """The site on the layer's result, if nothing but the layer's own kernel wants it."""
    result = conv.outputs[0]
    site = plan.output_site(result.name)
    if not site or site.group or site.origin is Origin.RULE or not isinstance(site.quanter, Auto):
        return None
    in_float = {layer.name for layer in plan.layers if layer.status == "float"}
    readers = (node for node in result.consumers() if node.op_type != "Shape")
    is_read_as_float = all(node.name in in_float for node in readers)
    return site if is_read_as_float and not result.is_graph_output() else None
