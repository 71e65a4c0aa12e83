"""Sets aside and restores the parts of an ONNX interface that the float graph cannot hold.

Those are the inputs that have a default, and the outputs that are maps. Both wait in the model's
metadata, and come back when it is written.
"""

import json

import onnx
from google.protobuf import json_format

from eightfold.graph.editing import Names

_KEY = "eightfold.interface"
_FIRST_WITH_DEFAULTS = 4  # Before this IR version, every initializer had to be listed as an input.
_LAYERS = "BatchNormalization Conv ConvTranspose Gather Gemm GRU LSTM MatMul RNN".split()
_ML, _HIDDEN = "ai.onnx.ml", "eightfold.maps"
_SHIELD = "/default"


def set_aside(proto: onnx.ModelProto) -> None:
    graph, kept = proto.graph, list[dict[str, object]]()
    for entry in (*proto.opset_import, *(x for f in proto.functions for x in f.opset_import)):
        entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
    for value in _inputs_with_defaults(proto):
        kept.append({"side": "input", "value": json_format.MessageToDict(value)})
        _shield_from_folding(graph, value)
    for value in (*graph.output, *graph.value_info):
        if "mapType" in json.dumps(described := json_format.MessageToDict(value.type)):
            kept.append({"side": "output", "value": {"name": value.name, "type": described}})
            value.ClearField("type")
    if makers := [node for node in graph.node if node.op_type == "ZipMap"]:
        proto.opset_import.add(domain=_HIDDEN, version=1)
    for node in makers:  # Hide ZipMap's domain, or shape inference would restore its map type.
        node.domain = _HIDDEN
    if kept:
        proto.metadata_props.add(key=_KEY, value=json.dumps(kept))


def is_shield(name: str | None) -> bool:
    """Whether this names the node that keeps an input's default from being constant-folded."""
    return bool(name and name.endswith(_SHIELD))


def restore(proto: onnx.ModelProto) -> None:
    graph, stored = proto.graph, {tensor.name for tensor in proto.graph.initializer}
    for entry in [x for x in proto.metadata_props if x.key == _KEY]:
        proto.metadata_props.remove(entry)
        domains = {x.domain for x in proto.opset_import}
        for opset in [x for x in proto.opset_import if x.domain == _HIDDEN]:
            opset.domain = _ML
            if _ML in domains:
                proto.opset_import.remove(opset)
        for node in (x for x in graph.node if x.domain == _HIDDEN):
            node.domain = _ML
        for each in json.loads(entry.value):
            value = json_format.ParseDict(each["value"], onnx.ValueInfoProto())
            if each["side"] == "input" and value.name in stored:
                graph.input.append(value)
            for output in (x for x in graph.output if x.name == value.name):
                output.type.CopyFrom(value.type)


def has_more(metadata: dict[str, str]) -> bool:
    return _KEY in metadata


def _inputs_with_defaults(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have a default value, except weights that an exporter listed as inputs."""
    graph, stored = proto.graph, {tensor.name for tensor in proto.graph.initializer}
    listed = [value for value in graph.input if value.name in stored]
    if proto.ir_version < _FIRST_WITH_DEFAULTS or len(listed) == len(stored):
        return []
    layers = [node for node in graph.node if node.op_type in _LAYERS]
    weights = {
        name for x in layers for name in (x.input[:1] if x.op_type == "Gather" else x.input[1:])
    }
    return [value for value in listed if value.name not in weights]


def _shield_from_folding(graph: onnx.GraphProto, value: onnx.ValueInfoProto) -> None:
    readers = [node for node in graph.node if value.name in node.input]
    if all(is_shield(node.name) for node in readers):
        return
    result = Names(x for node in graph.node for x in node.output).fresh(f"{value.name}/given")
    for node in readers:
        node.input[:] = [result if name == value.name else name for name in node.input]
    # Or(x, x) and Max(x) are identities that no optimization pass removes.
    is_flag = value.type.tensor_type.elem_type == onnx.TensorProto.BOOL
    operator, inputs = ("Or", [value.name] * 2) if is_flag else ("Max", [value.name])
    graph.node.insert(0, onnx.helper.make_node(operator, inputs, [result], value.name + _SHIELD))
