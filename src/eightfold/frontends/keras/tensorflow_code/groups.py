"""Finds the operations of a TensorFlow graph that are lowered together."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

IDENTITIES = (
    "CheckNumerics EnsureShape Identity IdentityN PreventGradient ReadVariableOp Snapshot "
    "StopGradient".split()
)
CONV1D = "Conv2D ExpandDims Squeeze"
GELU, TANH_GELU = "Erfc Mul Neg", "AddV2 Mul Pow Tanh"
_GELU_SCOPE = re.compile(r"(.*/)?Gelu(_\d+)?/(?=[^/]*$)")


@dataclass(frozen=True)
class Group:
    """TensorFlow ops that are lowered together, last op first, and their input tensors."""

    operations: list[Any]
    inputs: list[Any]

    @property
    def kind(self) -> str:
        """The sorted types of the group's ops, without constants and identities if mixed."""
        types = {op.type for op in self.operations}
        return " ".join(sorted(types if len(types) == 1 else types - {"Const", *IDENTITIES}))


def group_of(op: Any) -> Group:
    """The group that ends at `op`: a whole GELU or 1-D convolution, or else `op` itself.

    Complex numbers and a loop's lists stay inside a group too, as no stand-in can hold them.
    """
    if scope := _GELU_SCOPE.match(op.name):
        gelu = _collect_upstream_ops(op, lambda _, x: x.op.name.startswith(scope[0]))
        if gelu.kind in (GELU, TANH_GELU) and len(gelu.inputs) == 1:
            return gelu
    steps = {("Squeeze", "Conv2D"), ("Conv2D", "ExpandDims")}
    convolution = _collect_upstream_ops(op, lambda reader, x: (reader.type, x.op.type) in steps)
    if convolution.kind == CONV1D and len(convolution.operations) == 4:
        return convolution
    return _collect_upstream_ops(op, lambda _, x: not is_plain(x))


def is_plain(x: Any) -> bool:
    return bool(x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool)


def _collect_upstream_ops(op: Any, is_inside: Callable[[Any, Any], bool]) -> Group:
    operations, inputs = [op], {}
    for reader in operations:
        for x in reader.inputs:
            is_variable = x.dtype.name == "resource"
            if x.op.type == "Placeholder" or is_variable or not is_inside(reader, x):
                inputs[x.name] = x
            elif x.op not in operations:
                operations.append(x.op)
    return Group(operations, list(op.inputs if len(operations) == 1 else inputs.values()))
