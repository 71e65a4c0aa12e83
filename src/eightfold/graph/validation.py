"""Refuses a damaged ONNX model as it is read, while the error can still name its file.

ONNX's own checker would also refuse many files that every runtime runs.
"""

import math
from collections.abc import Iterator
from functools import cache

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from eightfold.errors import ModelError
from eightfold.graph.editing import input_of, operator_of, subgraphs_of
from eightfold.graph.weights import WEIGHT_INPUTS

DEEPEST_NESTING = 24


def check_proto(proto: onnx.ModelProto, name: str) -> None:
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{name} is not a whole ONNX model: it lacks outputs or an opset.")
    opset = max((x.version for x in proto.opset_import if x.domain in ("", "ai.onnx")), default=0)
    _check_versions(opset, proto.ir_version, name)
    if fault := next(_faults(proto, opset), None):
        raise ModelError(f"{name} is damaged: {fault}. Export or download it again.")


def check_structure(graph: ir.Graph, name: str, depth: int = 0) -> None:
    if depth > DEEPEST_NESTING:
        raise ModelError(f"{name} nests subgraphs more than {DEEPEST_NESTING} deep.")
    for end in graph.outputs:
        if not (end.producer() or end.is_graph_input() or end.is_initializer()):
            raise ModelError(f"{name} is not valid ONNX: nothing makes the output {end.name!r}.")
    for node in graph:
        if operator_of(node) in WEIGHT_INPUTS and None in (input_of(node, 0), input_of(node, 1)):
            raise ModelError(
                f"{name} is not valid ONNX: the {node.op_type} {node.name!r} lacks an input."
            )
        for value in node.inputs:
            if value is not None and value.graph is None:
                raise ModelError(
                    f"{name} is not valid ONNX: nothing makes the tensor {value.name!r}."
                )
        for subgraph in subgraphs_of(node):
            check_structure(subgraph, name, depth + 1)


def _check_versions(opset: int, ir_version: int, name: str) -> None:
    versions = {
        "opset": (opset, onnx.defs.onnx_opset_version()),
        "IR version": (ir_version, onnx.IR_VERSION),
    }
    for kind, (found, newest) in versions.items():
        if found > newest:
            raise ModelError(
                f"{name} has {kind} {found}, but the installed onnx knows up to {newest}. Upgrade "
                "onnx and onnxruntime, or export the model with an older opset."
            )


def _faults(message: Message, opset: int) -> Iterator[str]:
    """Yield a description of each defect in a protobuf message, recursively."""
    if isinstance(message, onnx.TensorProto):
        yield from _tensor_faults(message)
        return  # ListFields on a tensor would copy its weights.
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_MESSAGE, field.TYPE_STRING):
            continue
        for item in [value] if isinstance(value, Message | str | bytes) else value:
            if isinstance(item, Message):
                yield from _faults(item, opset)
            elif isinstance(item, bytes):
                yield f"its {field.name} {item[:40]!r} is not text"
    if isinstance(message, onnx.NodeProto):
        types = {} if message.domain else _attribute_types(message.op_type, opset)
        for attribute in message.attribute:
            if not attribute.type or attribute.type != types.get(attribute.name, attribute.type):
                yield f"the attribute {attribute.name!r} of {message.name!r} has the wrong type"


def _tensor_faults(tensor: onnx.TensorProto) -> Iterator[str]:
    texts = (tensor.name, tensor.doc_string, *(x.value for x in tensor.external_data))
    is_typed = tensor.data_type and tensor.data_type in onnx.TensorProto.DataType.values()
    if not is_typed or min(tensor.dims, default=0) < 0 or bytes in map(type, texts):
        yield f"the weights {tensor.name!r} have no valid name, type or shape"
        return
    if tensor.data_type == onnx.TensorProto.STRING or tensor.data_location == tensor.EXTERNAL:
        return
    dtype, size = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if stored := len(tensor.raw_data):
        needed = math.ceil(size * dtype.bitwidth / 8)
    elif dtype.bitwidth >= 8 and "COMPLEX" not in dtype.name:
        numbers = getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type))
        stored, needed = len(numbers), size
    else:
        return
    if stored != needed:
        how = "are cut off" if stored < needed else "do not fit their shape"
        yield f"the weights {tensor.name!r} {how}"


@cache
def _attribute_types(op_type: str, opset: int) -> dict[str, int]:
    if not (opset > 0 and onnx.defs.has(op_type, opset)):
        return {}
    attributes = onnx.defs.get_schema(op_type, opset).attributes
    return {name: int(attribute.type) for name, attribute in attributes.items()}  # type: ignore[call-overload]
