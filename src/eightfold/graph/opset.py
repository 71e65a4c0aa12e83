"""Gives a finished model the lowest opset and IR version that its operators need.

Older runtimes refuse a file by these two numbers, whatever it holds. Most new versions of an
operator only add types or optional attributes, so a node that uses neither is already valid in the
version before. The tables list the versions that change more than that.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from eightfold.graph.editing import constant_of, drop_unread_constants, input_of, name_of, operand
from eightfold.graph.footprint import without_weights

PER_CHANNEL_OPSET = 13
_NEWEST_REVIEWED = 28  # The tables were checked against ONNX's changelog up to here.

_REDEFINED = {
    *(("Attention", 24), ("BitShift", 28), ("DFT", 20), ("GridSample", 20)),
    *(("GroupNormalization", 21), ("Mod", 28), ("OptionalGetElement", 18)),
    *(("OptionalHasElement", 18), ("RoiAlign", 16)),
}
"""The (operator, opset) pairs in which inputs or defaults changed their meaning."""

_NEW_VALUES: dict[tuple[str, int], tuple[str, set[Any]]] = {
    ("AveragePool", 19): ("ceil_mode", {1}),  # Before 19, ONNX Runtime's edge windows differ.
    ("AveragePool", 22): ("ceil_mode", {1}),
    ("LpPool", 22): ("ceil_mode", {1}),
    ("MaxPool", 22): ("ceil_mode", {1}),
    ("Pad", 19): ("mode", {"wrap"}),
    ("Resize", 19): ("coordinate_transformation_mode", {"half_pixel_symmetric"}),
    ("ScatterElements", 18): ("reduction", {"max", "min"}),
    ("ScatterND", 18): ("reduction", {"max", "min"}),
}
"""For each (operator, opset): an attribute, and the values that the version added or redefined."""


def use_lowest_opset(model: ir.Model) -> None:
    """Lower the model's opset in place, to no less than 13, without changing its results."""
    current = model.opset_imports.get("", PER_CHANNEL_OPSET)
    if model.functions:  # Nodes in functions have no types to check until they are inlined.
        return
    if current > PER_CHANNEL_OPSET:
        nodes = [node for node in model.graph.all_nodes() if not node.domain]
        types = _Types(model)
        needs = (_lowest_opset_for_node(node, current, types) for node in nodes)
        lowest = max(PER_CHANNEL_OPSET, max(needs, default=0))
        for node in nodes:
            _downgrade_node(node, _schema(node.op_type, current), _schema(node.op_type, lowest))
        for graph in model.graphs():
            drop_unread_constants(graph)
            if "" in graph.opset_imports:
                graph.opset_imports[""] = lowest
    opsets = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    model.ir_version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)


class _Types:
    """Each tensor's type and shape from ONNX's inference, which stops at custom operators."""

    def __init__(self, model: ir.Model) -> None:
        inferred = onnx.shape_inference.infer_shapes(without_weights(model, {}))
        self._protos = dict(_declared_types(inferred.graph))
        self._names = {name: _type_name(proto) for name, proto in self._protos.items()}
        self.present = set(self._names.values())

    def name(self, value: ir.Value) -> str | None:
        return self._names.get(value.name or "")

    def length(self, value: ir.Value, axis: int) -> int | None:
        sizes = self._protos.get(name_of(value), onnx.TypeProto()).tensor_type.shape.dim
        return sizes[axis].dim_value or None if sizes else None


def _lowest_opset_for_node(node: ir.Node, opset: int, types: _Types) -> int:
    schema = _schema(node.op_type, opset)
    if schema is None:  # ONNX Runtime has a few operators of its own in the standard domain.
        return PER_CHANNEL_OPSET
    newest = schema
    while schema.since_version > PER_CHANNEL_OPSET:
        older = _schema(node.op_type, schema.since_version - 1)
        if older is None or _uses_changed_semantics(node, schema):
            break
        if not (_has_form(node, newest, older, types) and _has_types(node, newest, older, types)):
            break
        schema = older
    return schema.since_version


def _uses_changed_semantics(node: ir.Node, schema: OpSchema) -> bool:
    key = node.op_type, schema.since_version
    if key in _REDEFINED or schema.since_version > _NEWEST_REVIEWED:
        return True
    name, values = _NEW_VALUES.get(key, ("", set()))
    return name in node.attributes and node.attributes[name].value in values


def _has_form(node: ir.Node, newest: OpSchema, older: OpSchema, types: _Types) -> bool:
    """Whether the older version has every attribute and input that the node depends on."""
    added = [x for x in node.attributes.values() if x.name not in _attributes(older)]
    if not all(_is_noop_attribute(node, attribute, newest, types) for attribute in added):
        return False
    extra = [value for value in node.inputs[older.max_input :] if value is not None]
    if extra and _takes_axes_as_attribute(older):
        return extra[0].is_initializer() and extra[0].const_value is not None
    return not extra


def _is_noop_attribute(node: ir.Node, attribute: ir.Attr, schema: OpSchema, types: _Types) -> bool:
    match attribute.name:
        case "allowzero" if (shape := constant_of(input_of(node, 1))) is not None:
            return attribute.value == 0 or bool(shape.all())
        case "dilations":
            return set(attribute.value) == {1}
        case "num_outputs":  # Older Splits are even too, but allow no shorter last part.
            length = types.length(operand(node), node.attributes.get_int("axis", 0))
            return length is not None and length % attribute.value == 0
    return bool(attribute.value == _attributes(schema).get(attribute.name))


def _has_types(node: ir.Node, newest: OpSchema, older: OpSchema, types: _Types) -> bool:
    """Whether the older schema allows the node's types. An unknown type may be any in the model."""
    bound: dict[str, set[str]] = {}
    for side, values in (("inputs", node.inputs), ("outputs", node.outputs)):
        old, new = _parameters(older, side), _parameters(newest, side)
        is_variadic = any(x.option == OpSchema.FormalParameterOption.Variadic for x in old)
        for index, value in enumerate(values):
            if value is None or not value.name or (index >= len(old) and not is_variadic):
                continue
            before, after = old[min(index, len(old) - 1)], new[min(index, len(new) - 1)]
            found = types.name(value)
            possible = {found} if found else types.present & after.types
            if not possible <= before.types:
                return False
            if found and before.is_homogeneous:
                bound.setdefault(before.type_str, set()).add(found)
    return all(len(found) == 1 for found in bound.values())


def _downgrade_node(node: ir.Node, newest: OpSchema | None, older: OpSchema | None) -> None:
    if newest is None or older is None or newest.since_version == older.since_version:
        return
    for name in set(node.attributes) - set(_attributes(older)):
        del node.attributes[name]
    axes = constant_of(input_of(node, 1)) if _takes_axes_as_attribute(older) else None
    if axes is not None and axes.size:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.ravel().tolist())
    node.resize_inputs(min(len(node.inputs), older.max_input))


def _takes_axes_as_attribute(schema: OpSchema) -> bool:
    return schema.name.startswith("Reduce") and "axes" in _attributes(schema)


@cache
def _schema(op_type: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@cache
def _attributes(schema: OpSchema) -> Mapping[str, Any]:
    """Each attribute's default, or `None` if it has none."""
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return {
        name: ir.serde.deserialize_attribute(default).value if default.type else None
        for name, default in defaults.items()
    }


@cache
def _parameters(schema: OpSchema, side: str) -> list[OpSchema.FormalParameter]:
    return list(getattr(schema, side))


def _declared_types(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TypeProto]]:
    for value in (*graph.input, *graph.value_info, *graph.output):
        yield value.name, value.type
    for tensor in graph.initializer:
        yield tensor.name, onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _declared_types(attribute.g)


def _type_name(proto: onnx.TypeProto) -> str | None:
    """A type's name as operator schemas write it, such as `seq(tensor(float))`."""
    if proto.HasField("sequence_type"):
        return f"seq({_type_name(proto.sequence_type.elem_type)})"
    if proto.HasField("optional_type"):
        return f"optional({_type_name(proto.optional_type.elem_type)})"
    element = proto.tensor_type.elem_type
    return f"tensor({onnx.TensorProto.DataType.Name(element).lower()})" if element else None
