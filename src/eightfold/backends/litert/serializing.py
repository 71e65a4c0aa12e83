"""Writes a `Model` as a .tflite flatbuffer, through LiteRT's own schema."""

import hashlib
import json
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.archive import with_archive
from eightfold.backends.litert.model import (
    CUSTOM_OPTIONS,
    SUBGRAPH_OPTIONS,
    Model,
    Operator,
    Quantization,
    Tensor,
)
from eightfold.backends.litert.schema import ENUM_OPTIONS, IDENTIFIER, OPERATOR_NAMES, schema
from eightfold.errors import ModelError

_SCHEMA_VERSION = 3
_ALIGNMENT = 16
_MAX_DEPRECATED_OPCODE = 127  # The deprecated opcode field is one signed byte.
_LARGEST_WEIGHTS = 2000 << 20  # A flatbuffer holds at most 2 GiB.

# The options whose class is not named after the operator.
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{f"REDUCE_{kind}": "Reducer" for kind in ("ALL", "ANY", "MAX", "MIN", "PROD")},
    "BATCH_MATMUL": "BatchMatMul",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "L2_NORMALIZATION": "L2Norm",
}
_V2_FOR_INT8 = """ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEPTH_TO_SPACE
    DEQUANTIZE GATHER LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PAD PADV2 REDUCE_MAX REDUCE_MIN
    RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX SPACE_TO_DEPTH SPLIT_V
    STRIDED_SLICE SUB SUM TANH TRANSPOSE""".split()

# The operators that first took int16 in each version.
_FOR_INT16 = {
    2: "GELU LEAKY_RELU QUANTIZE",
    3: """AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE LOGISTIC MAX_POOL_2D MEAN PAD PADV2
        REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH""",
    4: "CONV_2D GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE",
    5: "ADD DEPTHWISE_CONV_2D STRIDED_SLICE SUB TRANSPOSE",
    7: "FULLY_CONNECTED",
}


def serialize(*models: Model, is_bare: bool = False) -> bytes:
    """Write a .tflite file with one signature per model, and the first model's envelope.

    A bare file does not record the names of its operators.
    """
    import flatbuffers

    classes, envelope = schema(), models[0].envelope
    buffers, codes = _Buffers(), dict[tuple[str, int], int]()
    # Task metadata is indexed by subgraph, so the subgraphs keep their original order.
    order = sorted(range(len(models)), key=lambda at: models[at].envelope.graph_index)
    parts = [models[at] for at in order]
    parts += [inner for model in parts for inner in model.with_subgraphs()[1:]]
    places = {id(part): at for at, part in enumerate(parts)}
    graphs = [_build_subgraph(part, places, buffers, codes) for part in parts]
    if buffers.size > _LARGEST_WEIGHTS:
        raise ModelError("A .tflite file holds at most 2 GB. Choose a target that writes ONNX.")
    entries = list(envelope.entries)
    for model in models:
        names = json.dumps([each.name for each in model.operators]).encode()
        owner = f":{model.signature}" if len(models) > 1 else ""
        ours = model.metadata | ({} if is_bare else {OPERATOR_NAMES: names})
        entries += [(key + owner, zlib.compress(entry)) for key, entry in ours.items()]
    metadata = [classes.MetadataT(k, buffers.add(np.frombuffer(x, np.uint8))) for k, x in entries]
    file = classes.ModelT(
        version=_SCHEMA_VERSION,
        description=envelope.description,
        operatorCodes=[_build_operator_code(*each) for each in codes],
        subgraphs=graphs,
        buffers=buffers.all,
        metadata=metadata,
        signatureDefs=[_signature(x, graphs, order.index(at)) for at, x in enumerate(models)],
    )
    builder = flatbuffers.Builder(buffers.size + (1 << 20))
    builder.Finish(file.Pack(builder), file_identifier=IDENTIFIER)
    content = bytes(builder.Output())
    return content if envelope.packed is None else with_archive(content, envelope.packed)


def _build_subgraph(
    model: Model, places: dict[int, int], buffers: "_Buffers", codes: dict[tuple[str, int], int]
) -> Any:
    classes, tensors = schema(), model.tensors()
    index = {tensor: number for number, tensor in enumerate(tensors)}
    return classes.SubGraphT(
        name=model.envelope.graph_name,
        tensors=[_build_tensor_table(tensor, buffers) for tensor in tensors],
        inputs=[index[tensor] for tensor in model.inputs.values()],
        outputs=[index[tensor] for tensor in model.outputs.values()],
        operators=[
            classes.OperatorT(
                opcodeIndex=codes.setdefault(
                    (each.kind, each.version or _version(each)), len(codes)
                ),
                inputs=[index[tensor] if tensor else -1 for tensor in each.inputs],
                outputs=[index[tensor] for tensor in each.outputs],
                **_build_operator_options(_with_places(each, places)),
            )
            for each in model.operators
        ],
    )


def _with_places(operator: Operator, places: dict[int, int]) -> Operator:
    """The operator, with the options that say where the file has its subgraphs."""
    found = dict(zip(SUBGRAPH_OPTIONS, (places[id(x)] for x in operator.subgraphs), strict=False))
    return replace(operator, options=operator.options | found)


def _signature(model: Model, graphs: list[Any], at: int) -> Any:
    classes, sides = schema(), []
    ends, indices = (model.inputs, model.outputs), (graphs[at].inputs, graphs[at].outputs)
    for names, numbers, listed in zip(ends, indices, model.envelope.listed or ends, strict=True):
        index = dict(zip(names, numbers, strict=True))
        sides.append([classes.TensorMapT(name, index[name]) for name in listed])
    return classes.SignatureDefT(*sides, model.signature, at)


class _Buffers:
    """The file's buffers, deduplicated so that tied weights stay shared. Buffer 0 is empty."""

    def __init__(self) -> None:
        self.all, self.size, self._known = [schema().BufferT()], 0, dict[bytes, int]()
        self.zero_points: dict[bytes, int] = {}

    def add(self, array: Array) -> int:
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        number = self._known.setdefault(hashlib.sha256(content.data).digest(), len(self.all))
        if number == len(self.all):
            self.all.append(_AlignedBuffer(content))
            self.size += content.size
        return number


class _AlignedBuffer:
    """A buffer with the 16-byte alignment that the schema requires but its Python classes omit."""

    def __init__(self, content: Array) -> None:
        self._content = content

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, self._content.size)
        return schema().BufferT(self._content).Pack(builder)


class _Scales:
    """A tensor's quantization. Zero points take eight bytes a channel, so equal ones are shared.

    Args:
        written: Where the file has each vector of zero points so far.
    """

    def __init__(self, quantization: Quantization, written: dict[bytes, int]) -> None:
        self._quantization, self._written = quantization, written

    def Pack(self, builder: Any) -> Any:
        classes, own = schema(), self._quantization
        if (key := own.zero_point.tobytes()) not in self._written:
            self._written[key] = builder.CreateNumpyVector(own.zero_point)
        scale = builder.CreateNumpyVector(own.scale)
        classes.QuantizationParametersStart(builder)
        classes.QuantizationParametersAddScale(builder, scale)
        classes.QuantizationParametersAddZeroPoint(builder, self._written[key])
        classes.QuantizationParametersAddQuantizedDimension(builder, own.axis)
        return classes.QuantizationParametersEnd(builder)


def _build_tensor_table(tensor: Tensor, buffers: _Buffers) -> Any:
    classes, data = schema(), tensor.data
    if data is not None and tensor.is_packed:
        halves = np.pad(data.reshape(-1).view(np.uint8) & 15, (0, data.size % 2))
        data = halves[::2] | halves[1::2] << 4
    stored = classes.TensorT(
        name=tensor.name,
        type=getattr(classes.TensorType, "INT4" if tensor.is_packed else tensor.dtype.name.upper()),
        shape=list(tensor.first_shape) or [1 if size is None else size for size in tensor.shape],
        buffer=0 if data is None else buffers.add(data),
        hasRank=True,
        isVariable=tensor.is_variable,
    )
    if None in tensor.shape:
        stored.shapeSignature = [-1 if size is None else size for size in tensor.shape]
    if each := tensor.quantization:
        stored.quantization = _Scales(each, buffers.zero_points)
    return stored


def _build_operator_code(kind: str, version: int) -> Any:
    classes = schema()
    code = getattr(classes.BuiltinOperator, kind, classes.BuiltinOperator.CUSTOM)
    custom = kind if code == classes.BuiltinOperator.CUSTOM else None
    return classes.OperatorCodeT(min(code, _MAX_DEPRECATED_OPCODE), custom, version, code)


def _build_operator_options(operator: Operator) -> dict[str, Any]:
    if not operator.options:
        return {}
    classes = schema()
    if CUSTOM_OPTIONS in operator.options:
        return {"customOptions": list(operator.options[CUSTOM_OPTIONS])}
    if not hasattr(classes.BuiltinOperator, operator.kind):
        from flatbuffers import flexbuffers

        return {"customOptions": list(flexbuffers.Dumps(operator.options))}
    wanted = f"{_OPTIONS.get(operator.kind, operator.kind.replace('_', ''))}Options".lower()
    (name,) = (name for name in vars(classes.BuiltinOptions) if name.lower() == wanted)
    fields = {
        key: getattr(getattr(classes, ENUM_OPTIONS[key]), value) if key in ENUM_OPTIONS else value
        for key, value in operator.options.items()
    }
    return {
        "builtinOptionsType": getattr(classes.BuiltinOptions, name),
        "builtinOptions": getattr(classes, f"{name}T")(**fields),
    }


def _version(operator: Operator) -> int:
    """The lowest op version with every feature in use, so that too old a runtime rejects it."""
    kind, options, x, w = operator.kind, operator.options, operator.input(0), operator.input(1)
    if x is None:
        return 1
    is_int8, has_codes = x.dtype == np.int8, w is not None and w.dtype == np.int8
    is_wide = x.dtype == np.int16
    is_dynamic, is_packed = has_codes and not (is_int8 or is_wide), w is not None and w.is_packed
    by_channel = any(t and t.quantization and t.quantization.scale.size > 1 for t in (x, w))
    is_dilated = max(options.get(f"dilation{axis}Factor", 1) for axis in "HW") > 1
    is_centred = options.get("halfPixelCenters") or options.get("alignCorners")
    features: dict[str, dict[int, object]] = {
        "CONV_2D": {
            3: is_int8,
            5: is_dynamic,
            6: w and x.shape[-1:] not in (w.shape[-1:], (None,)),
            7: is_packed,
        },
        "DEPTHWISE_CONV_2D": {2: is_dilated, 3: is_int8, 6: is_dynamic, 7: is_packed},
        "TRANSPOSE_CONV": {3: True, 4: options.get("fusedActivationFunction", "NONE") != "NONE"},
        "FULLY_CONNECTED": {
            4: is_int8,
            5: options.get("keepNumDims"),
            6: len(operator.inputs) == 2,
            9: is_dynamic,
            10: is_packed,
            12: is_dynamic and by_channel,
        },
        "DEQUANTIZE": {5: by_channel},
        "BROADCAST_TO": {2: True},
        **{name: {3: is_centred} for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
        **{name: {4: len(x.shape) > 4} for name in ("PAD", "STRIDED_SLICE", "TRANSPOSE")},
        "SLICE": {5: len(x.shape) > 4},
    }
    used = [version for version, applies in features.get(kind, {}).items() if applies]
    used += [version for version, kinds in _FOR_INT16.items() if is_wide and kind in kinds.split()]
    return max([2 if is_int8 and kind in _V2_FOR_INT8 else 1, *used])
