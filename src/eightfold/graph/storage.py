"""Reading and writing ONNX files, large ones included."""

import copy
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from eightfold.errors import ModelError
from eightfold.files import PathLike, atomic_write, read_head
from eightfold.graph import external_data, interface
from eightfold.graph.editing import Names, name_of
from eightfold.graph.validation import check_proto, check_structure

WHOLE_FILE = "whole file"  # A key of `model.meta`: the model's file, if it has no external data.
SOURCE_FILES = "source files"  # A key of `model.meta`: what saving a result must not overwrite.
GIVEN_BYTES = "given bytes"  # A key of `model.meta`: the size of the user's original model.
CARRIED = "carried operators"
"""A key of `model.meta`: the custom operators that follow the model's outputs in its file."""
HAD_LOOPS = "had loops"
"""A key of `model.meta`: whether the source file has loops, which reading it has unrolled."""
SOURCE_CONSTANTS = "source constants"
"""A key of `model.meta`: the constants of the source file's own operators, by name and input."""
ORIGIN = "origin"  # A key of `graph.meta`, which copies inherit: the path that errors name.
LARGEST_SINGLE_FILE = 1800 << 20  # Protobuf stops at 2 GiB.
_LARGEST_TO_SERIALIZE = 512 << 20  # Above this, measuring size by serializing costs too much.

_ONNX_START = b"\x08"  # The tag of a model's first field, its IR version.
_FROM_PYTORCH = (
    "a PyTorch or pickle file, which is never loaded. In Python, load the model, or build it and "
    "load its state dict. Then pass the module to Eightfold, or export it with torch.onnx.export"
)
_OTHER_FORMATS = {
    (4, b"TFL3"): "a .tflite file, where only ONNX will do. Pass an ONNX file",
    (0, b"\x89HDF"): "an HDF5 file. Name it .h5 if Keras wrote it",
    (0, b"PK\x03\x04"): "a zip archive. Unpack it, or name it .keras if Keras wrote it",
    (0, b"GGUF"): "a GGUF file. Export the original model to ONNX",
    (0, b"\x1f\x8b"): "a compressed archive. Unpack it, and pass the model inside",
    (8, b'{"'): (
        "a safetensors file, which holds weights but no graph. Pass its folder if it is a Hugging "
        "Face model's, or else export the model to ONNX"
    ),
    (0, b"\x93NUMPY"): "a NumPy array. Pass it as the data",
    **{(0, bytes([0x80, protocol])): _FROM_PYTORCH for protocol in range(2, 6)},
}
# These have no mark of their own at their start, or one that they share with another format.
_OTHER_SUFFIXES = {
    (".c", ".cc", ".cpp", ".h"): (
        "source code for firmware, which is not read back. Save the same model as a .tflite file, "
        "with --target litert-micro -o NAME.tflite, and pass that"
    ),
    (".pt2",): (
        "a program from torch.export. Turn it into ONNX with "
        'torch.onnx.export(torch.export.load(path), f="model.onnx")'
    ),
    (".pdparams", ".pdopt"): (
        "a Paddle checkpoint, which holds weights but no graph. Build the model, load them, and "
        "pass the layer in Python, or what paddle.jit.save writes of it"
    ),
    (".npz",): "an archive of NumPy arrays. Pass it as the data",
    (".json", ".toml", ".yaml", ".yml"): (
        "a file of settings, which holds no weights. Pass the model's own file, or its folder"
    ),
}


def read_onnx(source: PathLike | onnx.ModelProto) -> ir.Model:
    """Read and validate an ONNX model, and give every node and value a unique name."""
    if isinstance(source, onnx.ModelProto):
        name, proto = "The model", copy.deepcopy(source)  # Renaming weights mutates the proto.
    else:
        name, proto = str(source), _parse_onnx_file(Path(source))
    check_proto(proto, name)
    interface.set_aside(proto)
    try:
        model = ir.from_proto(proto)
        check_structure(model.graph, name)
        for graph in model.graphs():
            graph.sort()
    except (ir.serde.SerdeError, RecursionError, ValueError) as cause:
        if isinstance(cause, ModelError):
            raise
        raise ModelError(f"{name} is not a valid ONNX model: {cause.__cause__ or cause}") from cause
    path = None if isinstance(source, onnx.ModelProto) else Path(name).absolute()
    if path and path.is_symlink():
        external_data.follow_links(model, path)
    model.meta[SOURCE_FILES] = [path, *external_data.locate(model, _tensors(model), path)]
    if model.meta[SOURCE_FILES] == [path]:
        model.meta[WHOLE_FILE] = path
    if path:
        model.graph.meta[ORIGIN] = name
        model.meta[GIVEN_BYTES] = sum(file.stat().st_size for file in model.meta[SOURCE_FILES])
    elif weight_bytes(model) <= _LARGEST_TO_SERIALIZE:
        model.meta[GIVEN_BYTES] = proto.ByteSize()
    else:
        model.meta[GIVEN_BYTES] = weight_bytes(model)
    if weight_bytes(model) <= LARGEST_SINGLE_FILE:  # Load weights, to not depend on the files.
        ir.external_data.load_to_model(model)
    else:
        external_data.watch(model)
    # Old exporters list weights among the inputs, which would stop them being constants.
    passes.RemoveInitializersFromInputsPass()(model)
    name_everything(model)
    return model


def origin_of(model: ir.Model) -> str:
    """The phrase " from <path>" for error messages, or "" if the model has no file."""
    return f" from {model.graph.meta[ORIGIN]}" if ORIGIN in model.graph.meta else ""


def name_everything(model: ir.Model) -> None:
    nodes = list(model.graph.all_nodes())
    names, seen = Names(node.name for node in nodes), set()
    for node in nodes:
        if not node.name or node.name in seen:
            node.name = names.fresh(node.name or node.op_type)
        seen.add(node.name)
    _make_tensor_names_unique(model)
    passes.NameFixPass()(model)


def _make_tensor_names_unique(model: ir.Model) -> None:
    """Make tensor names unique across subgraphs, since we and the libraries look up by name."""
    values = [
        value
        for graph in model.graphs()  # The main graph comes first, and so keeps its names.
        for value in dict.fromkeys(
            (*graph.inputs, *graph.initializers.values(), *(x for n in graph for x in n.outputs))
        )
        if value.name
    ]
    names, seen = Names(value.name for value in values), set()
    for value in values:
        if value.name in seen:
            value.name = names.fresh(name_of(value))
        seen.add(value.name)


def write_onnx(model: ir.Model, path: PathLike) -> None:
    """Save atomically. A model too large for one file gets its weights in `<name>.data`."""
    with atomic_write(path, ".onnx") as temporary:
        external_data.check_unchanged(model)
        if weight_bytes(model) > LARGEST_SINGLE_FILE:
            data = external_data.name_for_data(model, Path(path).resolve())
            ir.save(model, temporary, "protobuf", external_data=data)
            if interface.has_more(model.metadata_props):
                interface.restore(proto := onnx.load(temporary, "protobuf", False))
                temporary.write_bytes(proto.SerializeToString())
        else:
            temporary.write_bytes(to_proto(model).SerializeToString(deterministic=True))
        external_data.check_unchanged(model)  # The source data may have changed during the write.


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Serialize the model to a proto, with any external weights loaded into it."""
    external_data.check_unchanged(model)
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in _tensors(model)):
        model = ir.external_data.load_to_model(model.clone())
    proto: onnx.ModelProto = ir.to_proto(model)
    # onnx_ir repeats each initializer's type in `value_info`, which only costs bytes.
    declared = [x for x in proto.graph.value_info if x.name not in model.graph.initializers]
    proto.graph.ClearField("value_info")
    proto.graph.value_info.extend(declared)
    interface.restore(proto)
    return proto


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model) if tensor.dtype != ir.DataType.STRING)


def stored_bytes(model: ir.Model) -> int:
    """The size of the files that the model was read from, or else of those that it would make.

    The latter leaves out the graph's own bytes for large models.
    """
    if GIVEN_BYTES in model.meta:
        return int(model.meta[GIVEN_BYTES])
    weights = weight_bytes(model)
    return weights if weights > _LARGEST_TO_SERIALIZE else to_proto(model).ByteSize()


def source_bytes(model: ir.Model) -> int:
    """The size of the user's float model. Our export repeats shared weights, which count once."""
    if GIVEN_BYTES in model.meta:
        return stored_bytes(model)
    floats = [x for x in _tensors(model) if x.dtype == ir.DataType.FLOAT]
    distinct = {}
    for tensor in floats:
        # The checksums ignore element order, so a tied table and its transpose match.
        bits = tensor.numpy().view(np.uint32)
        key = tensor.size, int(bits.sum(dtype=np.uint64)), int(np.bitwise_xor.reduce(bits, None))
        distinct[key] = tensor.nbytes
    return stored_bytes(model) - sum(x.nbytes for x in floats) + sum(distinct.values())


def output_names(model: ir.Model) -> list[str]:
    return [name_of(value) for value in model.graph.outputs]


def _parse_onnx_file(path: Path) -> onnx.ModelProto:
    head = read_head(path, ModelError)
    for suffixes, what in _OTHER_SUFFIXES.items():
        if path.suffix.lower() in suffixes and not head.startswith(_ONNX_START):
            raise ModelError(f"{path} is {what}.")
    if zipfile.is_zipfile(path) and head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if any(member.endswith(".pkl") for member in archive.namelist()):
                raise ModelError(f"{path} is {_FROM_PYTORCH}.")
    for (offset, magic), what in _OTHER_FORMATS.items():
        if head.startswith(magic, offset):
            raise ModelError(f"{path} is {what}.")
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as cause:
        if path.suffix.lower() != ".onnx" and not head.startswith(_ONNX_START):
            raise ModelError(
                f"{path} is not a kind of model that Eightfold reads. Pass an .onnx, .tflite, "
                ".keras or .h5 file, or the folder of a SavedModel, Paddle or Hugging Face model."
            ) from cause
        raise ModelError(
            f"{path} is not an ONNX model, or is cut off. Export or download it again."
        ) from cause


def _tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    nodes = (node for graph in graphs for node in graph.all_nodes())
    attributes = (a for node in nodes for a in node.attributes.values() if not a.is_ref())
    return [
        *(value.const_value for value in values if value.const_value is not None),
        # `as_tensor` would check a protocol, which costs more than all the rest.
        *(a.value for a in attributes if a.type == ir.AttributeType.TENSOR),
    ]
