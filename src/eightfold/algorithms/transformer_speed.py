"""Speeds up transformers on any runtime: last-token slicing, and Softmax without its Reshapes."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import (
    constant_of,
    is_constant,
    name_of,
    operand,
    operator_of,
    rank_of,
    reduced_axes,
    sole_consumer,
)
from eightfold.graph.weights import Weights
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.operators import NORMALIZATIONS
from eightfold.rewrites.transformers import END, TOKEN_AXIS, SelectToken, UnflattenSoftmax

_RANK = 3  # The rank of a sequence tensor: (batch, tokens, channels).
_ELEMENTWISE = frozenset(
    "Add Div Erf Gelu Mul Neg Pow Reciprocal Relu Sigmoid Sqrt Sub Tanh".split()
)
_BROADCASTING = ("Add", "Div", "MatMul", "Mul", "Sub", "Where")
_LOOK_BACK = 6  # Nodes from attention's Softmax back to the Transpose of its heads.


@dataclass(frozen=True)
class SliceTokens(Pass):
    """If the model uses only one token's output, makes the last block compute only that token."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        plan = draft.plan

        def is_float_around(node: ir.Node) -> bool:
            """Whether a Slice may go before the node: not if it is inside an integer region."""
            inputs = [(i, value) for i, value in enumerate(node.inputs) if value and _varies(value)]
            sites = [plan.site_for((name_of(node), i), value.name) for i, value in inputs]
            is_shared = any(site and (len(site.edges) != 1 or site.group) for site in sites)
            return not is_shared and not plan.output_site(node.outputs[0].name)

        for node in list(draft.graph.graph):
            if (token := _token_picked_by(node)) is not None:
                region = _nodes_feeding_only(node, is_float_around)
                if any(map(Weights.of, region)):
                    yield SelectToken([*map(name_of, region)], token)


@dataclass(frozen=True)
class UnflattenSoftmaxes(Pass):
    """Removes the no-op Reshapes that an opset upgrade puts around Softmax, which cost time."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        rounded = {site.tensor for site in draft.plan.sites}
        for node in list(draft.graph.graph):
            wrapper = _reshapes_around_softmax(node)
            if wrapper and rounded.isdisjoint(name_of(operand(x)) for x in (node, *wrapper)):
                yield UnflattenSoftmax(name_of(node))


TRANSFORMER_SPEEDUPS = (SliceTokens(), UnflattenSoftmaxes())


def _token_picked_by(node: ir.Node) -> int | None:
    """The token that a Gather or Slice picks, if 0 or -1: only those stay valid after slicing."""
    operator = operator_of(node)
    if operator not in ("Gather", "Slice") or rank_of(node.inputs[0]) != _RANK:
        return None
    settings = [constant_of(value) for value in node.inputs[1:]]
    numbers = [int(x.item()) for x in settings if x is not None and x.size == 1]
    if len(numbers) < len(settings):
        return None
    if operator == "Gather":
        axis, is_one = node.attributes.get_int("axis", 0), True
    else:
        start, end, axis, step = (*numbers, *(0, 1)[len(numbers) - 2 :])
        is_one = step == 1 and (end == 1 if start == 0 else end > 0)
    return numbers[0] if is_one and axis % _RANK == TOKEN_AXIS and numbers[0] in (0, -1) else None


def _nodes_feeding_only(picker: ir.Node, is_allowed: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """The nodes that work token by token, and whose results reach nothing but `picker`."""
    region, waiting = {picker: None}, [operand(picker)]
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is None or node in region or value.is_graph_output():
            continue
        is_private = all(reader in region for reader in value.consumers())
        if is_private and _is_tokenwise(node) and is_allowed(node):
            region[node] = None
            waiting += [each for each in node.inputs if each and _varies(each)]
    return list(region)[1:]


def _is_tokenwise(node: ir.Node) -> bool:
    operator, attributes = operator_of(node), node.attributes
    if len(node.outputs) > 1 or any(_varies(v) and rank_of(v) != _RANK for v in node.inputs):
        return False
    if operator == "MatMul":
        return Weights.of(node) is not None
    if operator == "Slice":  # PyTorch writes the colon of `x[:, 0]` as a Slice of a whole axis.
        bounds = [constant_of(value) for value in (*node.inputs[1:3], *node.inputs[4:])]
        found = [None if each is None else each.tolist() for each in bounds]
        return found in ([[0], [END]], [[0], [END], [1]])
    if operator == "ReduceMean":
        return reduced_axes(node) == [-1] and bool(attributes.get_int("keepdims", 1))
    constants = [c for c in map(constant_of, node.inputs) if c is not None]
    is_normalization = operator in NORMALIZATIONS and attributes.get_int("axis", -1) in (-1, 2)
    are_rows = all(c.size in (1, *c.shape[-1:]) and c.ndim <= _RANK for c in constants)
    return are_rows and (is_normalization or operator in _ELEMENTWISE)


def _varies(value: ir.Value | None) -> bool:
    return value is not None and not is_constant(value)


def _reshapes_around_softmax(node: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    if operator_of(node) != "Softmax" or node.attributes.get_int("axis", -1) != -1:
        return None
    flatten, reshape = operand(node).producer(), sole_consumer(node.outputs[0])
    if not (flatten and reshape) or (flatten.op_type, reshape.op_type) != ("Flatten", "Reshape"):
        return None
    scores, shape = operand(flatten), operand(reshape, 1).producer()
    is_undone = (
        shape and shape.op_type == "Shape" and not shape.attributes and operand(shape) is scores
    )
    is_last_axis = _infer_rank(scores, _LOOK_BACK) == flatten.attributes.get_int("axis", 1) + 1
    return (flatten, reshape) if is_undone and is_last_axis else None


def _infer_rank(value: ir.Value | None, steps: int) -> int | None:
    """A tensor's rank. Where a dynamic Reshape hides it, a later Transpose's `perm` gives it."""
    node = value.producer() if value else None
    if rank_of(value) is not None or node is None or not steps:
        return rank_of(value)
    if operator_of(node) == "Transpose":
        return len(node.attributes.get_ints("perm", [])) or None
    if operator_of(node) not in _BROADCASTING:
        return None
    ranks = [_infer_rank(each, steps - 1) for each in node.inputs]
    known = [rank for rank in ranks if rank is not None and (rank > 1 or node.op_type != "MatMul")]
    return max(known) if len(known) == len(ranks) else None
