"""Reads a TensorFlow op's inputs and attributes, and passes them to the op's lowering."""

import itertools
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from eightfold.frontends.keras.tensor import LARGEST_SETTING, Tensor, Untraceable, builder_of
from eightfold.frontends.keras.tensorflow_code import sizes
from eightfold.frontends.keras.tensorflow_code.groups import IDENTITIES, Group
from eightfold.frontends.keras.tensorflow_code.operations import GROUPS, ON_TENSORS, require

# The inputs that must be whole numbers or sizes, by the names that TensorFlow gives them.
_SETTINGS = set(
    "axis begin delta depth dim dims end input_sizes k limit multiples paddings perm shape shift "
    "size size_splits split_dim start strides".split()
)
_OF_SHAPES: dict[str, Any] = {"Rank": len, "Shape": tuple, "ShapeN": tuple, "Size": math.prod}
_RENAMED = {"reduction_indices": "axis", "dimension": "axis"}


def lowered(group: Group, values: Mapping[str, Any]) -> dict[str, Any] | None:
    """Lower the group and return its outputs by name, or `None` if it has no lowering."""
    try:
        results = _lower_op_group(group, [values[x.name] for x in group.inputs])
    except Untraceable:  # The caller falls back to tf2onnx, which covers more attributes.
        return None
    return {x.name: y for x, y in zip(group.operations[0].outputs, results, strict=True)}


def _lower_op_group(group: Group, operands: list[Any]) -> list[Any]:
    op, is_alone = group.operations[0], len(group.operations) == 1
    dtype = op.outputs[0].dtype
    if is_alone and op.type == "Const":
        return [np.asarray(tf.get_static_value(op.outputs[0]))]
    if is_alone and op.type in IDENTITIES:
        return operands
    if is_alone and op.type in _OF_SHAPES:
        return [sizes.as_sizes(_OF_SHAPES[op.type](tuple(x.shape)), dtype.name) for x in operands]
    if is_alone and _is_shape_arithmetic(op, operands):
        found = sizes.ON_SIZES[op.type](_named(op, operands, lambda x, _: x.astype(object)))
        return [sizes.as_sizes(x, dtype.name) for x in _as_list(found)]
    if is_alone and _is_no_op_on_constant(op, operands):  # Keeps a weight's identity in `K.dot`.
        return operands[:1]
    require(any(map(sizes.varies, operands)))
    if is_alone:
        require(op.type in ON_TENSORS)
        found = ON_TENSORS[op.type](_named(op, operands, _to_keras_operand))
    else:
        require(group.kind in GROUPS)
        attributes = {inner.type: _read_op_attributes(inner) for inner in group.operations}
        given = [_to_keras_operand(x, t.dtype) for x, t in zip(operands, group.inputs, strict=True)]
        found = GROUPS[group.kind](SimpleNamespace(inputs=given, **attributes))
    pairs = zip(_as_list(found), op.outputs, strict=True)
    return [ops.cast(x, y.dtype.name) if builder_of(x) else np.asarray(x) for x, y in pairs]


def _as_list(found: Any) -> list[Any]:
    return list(found) if isinstance(found, list | tuple) else [found]


def _is_no_op_on_constant(op: Any, operands: list[Any]) -> bool:
    if op.type not in ("Reshape", "Transpose") or any(map(sizes.varies, operands)):
        return False
    shape = list(operands[0].shape)
    is_in_order = op.type == "Reshape" or list(operands[1]) == sorted(operands[1])
    return is_in_order and op.outputs[0].shape.rank == len(shape) and op.outputs[0].shape == shape


def _is_shape_arithmetic(op: Any, operands: list[Any]) -> bool:
    moves = op.type in ("ExpandDims", "GatherV2", "Reshape", "SplitV", "StridedSlice")
    return (
        op.type in sizes.ON_SIZES
        and op.outputs[0].dtype in (tf.int32, tf.int64)
        and all(sizes.are_whole(x) and x.size <= LARGEST_SETTING for x in operands)
        and not (moves and any(map(sizes.are_sizes, operands[1:])))
    )


def _read_op_attributes(op: Any) -> SimpleNamespace:
    found = {name: op.get_attr(name) for name in op.node_def.attr}
    return SimpleNamespace(**{n: x.decode() if type(x) is bytes else x for n, x in found.items()})


def _named(op: Any, operands: list[Any], convert: Callable[[Any, Any], Any]) -> SimpleNamespace:
    """An op's attributes and inputs by name. `inputs` also lists the inputs in order."""
    named, inputs = vars(_read_op_attributes(op)), []
    pairs = zip(operands, op.inputs, strict=True)
    for argument in op.op_def.input_arg:
        name = _RENAMED.get(argument.name, argument.name)
        taken = itertools.islice(pairs, named.get(argument.number_attr, 1))
        given = [_as_setting(x) if name in _SETTINGS else convert(x, t.dtype) for x, t in taken]
        named[name] = given if argument.number_attr else given[0]
        inputs += given
    return SimpleNamespace(**named | {"inputs": inputs})


def _as_setting(value: Any) -> Any:
    if isinstance(value, Tensor) and value.known and "int" in value.dtype:
        value = sizes.sizes_in(value)
    require(sizes.are_whole(value))
    return value.tolist()


def _to_keras_operand(value: Any, dtype: Any) -> Any:
    if isinstance(value, tf.Variable):
        return value.numpy()
    return sizes.as_tensor(value, dtype.name) if sizes.are_sizes(value) else value
