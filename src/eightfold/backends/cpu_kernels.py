"""Counts the work of a CPU runtime's kernels, in the units that its table of costs prices.

"layer" and "operator" are calls, a kind of layer is one of its products, and a kind of operator is
one of its values. A "pixel" is a position with all its channels, and a "tap" is one position of a
pixel's window. Units that always occur together may split their time any way.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from eightfold.graph.editing import operand, operator_of, sole_consumer
from eightfold.graph.shapes import Shapes
from eightfold.graph.weights import Weights
from eightfold.placement.costs import Prices, Work, products_of
from eightfold.placement.operators import activations

Table = Mapping[str, tuple[float, float]]
"""The nanoseconds of each unit of work, in float and in integers."""

_VIEWS = ("Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze")
_KINDS = {
    **dict.fromkeys(("Add", "Sub"), "add"),
    **dict.fromkeys(("Div", "Mul"), "multiply"),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), "mean"),
    **dict.fromkeys(("AveragePool", "MaxPool"), "pool"),
    **dict.fromkeys(("HardSigmoid", "LeakyRelu"), "curve"),
    **dict.fromkeys(("Clip", "Relu"), "scalar"),
    "Concat": "join",
    "Sigmoid": "sigmoid",
    "BatchNormalization": "affine",
    "HardSwish": "hard swish",
    "Resize": "resize",
}


@dataclass(frozen=True)
class CpuKernels:
    """The traits of one runtime's kernels that decide how much work a node is.

    Attributes:
        lanes: Kernels work on blocks of this many channels. Float convolutions pad the last block.
        alignment: The direct kernels need their input channels to be a multiple of this.
        depthwise_lanes: The direct integer depthwise kernel needs a multiple of this.
        fused: The operators that a float convolution applies to its result for free.
        unblocked: The operators whose result a float convolution must first reorder into blocks.
        gates: The activations whose cost depends on the precision of the layer before them.
        pads_channels: Whether direct kernels take any ungrouped layer, and aligned integer groups.
    """

    lanes: int
    alignment: int
    depthwise_lanes: int
    fused: tuple[str, ...]
    unblocked: tuple[str, ...] = ()
    gates: tuple[str, ...] = ()
    pads_channels: bool = False

    def kernel(self, node: ir.Node, shapes: Shapes, is_integer: bool) -> Work:
        weights = Weights.of(node)
        if weights and node.op_type != "Gather":
            work = self._layer(weights, shapes, is_integer)
            gates = {_KINDS[x.op_type] for x in node.successors() if x.op_type in self.gates}
            work = {**work, **{f"fused {x}": math.prod(shapes.of(node.outputs[0])) for x in gates}}
        elif operator_of(node) == "MatMul":
            work = {"attention product": products_of(node, shapes)}
        elif operator_of(node) in _KINDS:
            work = self._operator(node, shapes, is_integer)
        elif activations(node) and node.op_type not in _VIEWS:
            return _one_pass(shapes.of(node.outputs[0]))
        else:
            return {}
        return {unit(name, is_integer): count for name, count in work.items()}

    def _layer(self, weights: Weights, shapes: Shapes, is_integer: bool) -> Work:
        node, size, taps = weights.node, math.prod(weights.shape), math.prod(weights.shape[2:])
        inputs, outputs, groups = (
            weights.input_channels,
            weights.shape[weights.axis],
            weights.groups,
        )
        read, written = (math.prod(shapes.of(x)) for x in (node.inputs[0], node.outputs[0]))
        products = products_of(node, shapes)
        pixels = products // size
        work = {"layer": 1}
        if not is_integer and operator_of(operand(node).producer()) in self.unblocked:
            work["reorder"] = read
        if groups > 1 and inputs == 1:
            is_direct = groups % (self.depthwise_lanes if is_integer else self.alignment) == 0
            kind = "depthwise" if is_direct else "unaligned depthwise"
            work |= {kind: products, f"{kind} result": written, f"{kind} tap": pixels * taps}
            # Channels that fill no vector are computed one by one.
            return work | {"depthwise remainder": pixels * taps * (groups % self.lanes)}
        work |= {"layer result": written, "layer pixel": pixels * groups}
        if len(weights.shape) == 3:  # In one dimension, a convolution is a plain matrix product.
            return work | {"weight": size, "dense": products}
        if inputs < self.alignment and groups == 1:  # A first layer, which has kernels of its own.
            return work | {"stem": products, "stem tap": pixels * taps}
        is_direct = inputs % self.alignment == 0
        if self.pads_channels:
            is_direct = groups == 1 or inputs % (self.alignment if is_integer else self.lanes) == 0
        elif groups > 1:
            is_direct = not is_integer and inputs % self.lanes == 0
        if not is_direct:  # The other kernels first copy each window into a row of a matrix.
            return work | {
                "weight": size,
                "unaligned": products,
                "window": products * groups // outputs,
            }
        if not is_integer:
            products = products * (outputs + -outputs % self.lanes) // outputs
        return work | {
            "weight": size,
            "dense" if taps > 1 else "pointwise": products,
            "layer input": read,
        }

    def _operator(self, node: ir.Node, shapes: Shapes, is_integer: bool) -> Work:
        kind, operands = _KINDS[node.op_type], list(activations(node).values())
        if not operands:
            return {}
        before = operator_of(operands[0].producer())
        if node.op_type in ("Clip", "Relu") and (is_integer or before == "Add"):
            return {}
        is_fused = node.op_type in self.fused and before == "Conv" and sole_consumer(operands[0])
        if is_fused and not is_integer:
            return {}
        sizes = [math.prod(shapes.of(x)) for x in operands]
        if kind in ("add", "multiply") and len(operands) == 1:
            kind = "scalar"
        elif kind in ("add", "multiply") and sizes[0] != sizes[1]:
            kind = "broadcast"
        largest = max(map(shapes.of, (*operands, node.outputs[0])), key=math.prod)
        work = {"operator": 1, kind: math.prod(largest)}
        if kind in ("broadcast", "pool"):  # Channels last, these loop over each pixel's channels.
            work[f"{kind} pixel"] = math.prod(largest[:1] + largest[2:])
        return work

    def conversion(self, shape: tuple[int, ...], to_integers: bool) -> Work:
        """A Q or a DQ. An image may also change layout, from float's to the integer kernels'."""
        if len(shape) != 4:
            return _one_pass(shape)
        return {unit("operator", to_integers): 2, unit("conversion", to_integers): math.prod(shape)}


def _one_pass(shape: tuple[int, ...]) -> Work:
    """The price of what has no row in the table: one pass of scalar arithmetic in float."""
    return {unit("operator", False): 1, unit("scalar", False): math.prod(shape)}


def unit(name: str, is_integer: bool) -> str:
    return f"{'integer' if is_integer else 'float'} {name}"


def prices_of(table: Table, factors: Mapping[str, float], others: float) -> tuple[Prices, ...]:
    """The table's prices, and those of a newer CPU, whose integer ones are scaled by factors."""
    fitted = {unit(name, x): pair[x] for name, pair in table.items() for x in (False, True)}
    scaled = {unit(name, True): factors.get(name, others) * x for name, (_, x) in table.items()}
    return fitted, fitted | scaled
