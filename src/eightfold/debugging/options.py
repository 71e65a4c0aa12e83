"""TFLite's debugger options, and its denylists as the rules of a config."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import onnx_ir as ir

from eightfold.errors import ConfigError, listing, nearest
from eightfold.evaluate.layer_statistics import CustomMetrics
from eightfold.graph.editing import clamp_bounds, is_constant, name_of, sole_consumer
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.quant_config import QuantConfig

# The TFLite and Keras names of each ONNX operator, where more than case and underscores differ.
_OTHER_NAMES = {
    "Add": "ADD_N",
    "AveragePool": "AVERAGE_POOL_2D AveragePooling1D AveragePooling2D AveragePooling3D",
    "Clip": "RELU6 RELU_N1_TO_1 RELU_0_TO_1",
    "Concat": "CONCATENATION Concatenate",
    "ConvTranspose": "TRANSPOSE_CONV CONV_3D_TRANSPOSE Conv1DTranspose Conv2DTranspose",
    "Flatten": "RESHAPE",
    "Gather": "EMBEDDING_LOOKUP Embedding",
    "GlobalAveragePool": "MEAN GlobalAveragePooling1D GlobalAveragePooling2D",
    "MatMul": "BATCH_MATMUL",
    "MaxPool": "MAX_POOL_2D MaxPooling1D MaxPooling2D MaxPooling3D",
    "Mul": "Multiply",
    "Pad": "PADV2 MIRROR_PAD ZeroPadding2D",
    "ReduceMean": "MEAN",
    "Resize": "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR UpSampling2D",
    "Sigmoid": "LOGISTIC",
    "Slice": "STRIDED_SLICE",
    "Split": "SPLIT_V",
    "Unsqueeze": "EXPAND_DIMS",
    "convolution": "CONV_2D CONV_3D Conv1D",
    "dense": "FULLY_CONNECTED Dense",
    "depthwise": "DEPTHWISE_CONV_2D DepthwiseConv1D",
}


@dataclass
class QuantizationDebugOptions(CustomMetrics):
    """What to measure, and what to leave in float. Each metric is averaged over the samples.

    Attributes:
        layer_debug_metrics: Functions of a layer's own error: dequantized minus float.
        model_debug_metrics: Functions of the float outputs and the quantized outputs, two lists.
        layer_direct_compare_metrics: Functions of a layer's float values, its raw int8 values,
            its scale and its zero point.
        denylisted_ops: The ONNX, Keras or TFLite names of operators to keep in float.
        denylisted_nodes: The names of layers, or of their output tensors, to keep in float.
        fully_quantize: Whether the model's inputs and outputs are integers too.
    """

    denylisted_ops: Sequence[str] | None = None
    denylisted_nodes: Sequence[str] | None = None
    fully_quantize: bool = False

    def __post_init__(self) -> None:
        tables: list[Any] = [
            self.layer_debug_metrics or {},
            self.model_debug_metrics or {},
            self.layer_direct_compare_metrics or {},
        ]
        for table in tables:
            if not isinstance(table, Mapping) or not all(map(callable, table.values())):
                raise ConfigError(f"Metrics are a dict from names to functions, not {table!r}.")
        counts = Counter(name for table in tables for name in table)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ConfigError(
                f"The metric dicts have duplicate keys: {listing(repeated)}. Give each metric a "
                "name of its own."
            )


def checked(options: Any) -> QuantizationDebugOptions:
    """`options` as our `QuantizationDebugOptions`, converted from TensorFlow's if need be."""
    if isinstance(options, QuantizationDebugOptions):
        return options
    names = [field.name for field in fields(QuantizationDebugOptions)]
    if all(hasattr(options, name) for name in names):
        return QuantizationDebugOptions(**{name: getattr(options, name) for name in names})
    raise ConfigError(
        f"The options must be a QuantizationDebugOptions, not a {type(options).__name__}. "
        "A quantized model goes by keyword: quantized_model=..."
    )


def configured(
    config: QuantConfig, options: QuantizationDebugOptions, graph: FloatGraph
) -> QuantConfig:
    """`config` with the options' denylists as rules."""
    config = config.replace(integer_io=config.integer_io or bool(options.fully_quantize))
    paths = [
        path for name in listed_names(options.denylisted_ops) for path in _of_kind(name, graph)
    ]
    paths += [
        path for name in listed_names(options.denylisted_nodes) for path in _named(name, graph)
    ]
    config.add_layer_config(dict.fromkeys(paths), activation=None, weight=None)
    return config


def listed_names(given: Iterable[Any] | None) -> list[str]:
    names = [given] if isinstance(given, str | type) else given or []
    return [name.__name__ if isinstance(name, type) else str(name) for name in names]


def _of_kind(kind: str, graph: FloatGraph) -> list[str]:
    scopes = [scope for chain in graph.layers for scope in chain]
    if paths := [scope.path for scope in scopes if kind in scope.types]:
        return paths
    kinds = {node: list(_op_type_aliases(node)) for node in graph.graph}
    nodes = [node for node in kinds if _bare(kind) in map(_bare, kinds[node])]
    if not nodes:
        known = {*(t for s in scopes for t in s.types), *(k for ks in kinds.values() for k in ks)}
        raise ConfigError(
            f"denylisted_ops names {kind!r}, but the model has no such operator. "
            f"{nearest(kind, sorted(known))}"
        )
    return [path for node in nodes for path in _path_of(node, graph)]


def _op_type_aliases(node: ir.Node) -> Iterator[str]:
    kind, weights = node.op_type, Weights.of(node)
    yield kind
    if weights and kind == "Conv":
        kind = "depthwise" if weights.groups > 1 and weights.input_channels == 1 else "convolution"
    elif weights and kind in ("Gemm", "MatMul"):
        kind = "dense"
    yield from _OTHER_NAMES.get(kind, "").split()


def _bare(name: str) -> str:
    return name.strip().lower().replace("_", "")


def _named(name: str, graph: FloatGraph) -> list[str]:
    producers = {value.name: node for node in graph.graph for value in node.outputs if value.name}
    scopes = [scope for chain in graph.layers for scope in chain]
    paths = _path_of(_node_fused_into(producers[name]), graph) if name in producers else []
    if paths := paths or [scope.path for scope in scopes if name in scope.names]:
        return paths
    known = {*producers, *(each for scope in scopes for each in scope.names)}
    raise ConfigError(
        f"denylisted_nodes names {name!r}, but the model has no such layer or output tensor. "
        f"{nearest(name, sorted(known))}"
    )


def _node_fused_into(node: ir.Node) -> ir.Node:
    """The layer that a bias, normalization or Relu node is fused into, or else the node itself."""
    inputs = [value for value in node.inputs if value and not is_constant(value)]
    is_folded = clamp_bounds(node) or node.op_type in ("Add", "BatchNormalization", "Mul")
    before = inputs[0].producer() if is_folded and len(inputs) == 1 else None
    if before and sole_consumer(inputs[0]):
        host = _node_fused_into(before)
        return host if Weights.of(host) or clamp_bounds(node) else node
    return node


def _path_of(node: ir.Node, graph: FloatGraph) -> list[str]:
    return [scope.path for scope in graph.scopes.get(name_of(node), ())[-1:]]
