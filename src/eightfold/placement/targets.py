"""Targets: what each runtime fuses and accepts, as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx_ir import DataType, Node

from eightfold.arithmetic import Format
from eightfold.errors import ConfigError, listing
from eightfold.graph.editing import operand, operator_of, rank_of, sole_consumer
from eightfold.graph.folding import affine_of
from eightfold.graph.qdq import Encoding
from eightfold.quanters import Dynamic, QuanterFactory


@dataclass(frozen=True)
class Target:
    """One runtime's needs.

    Attributes:
        engine: What `verify` runs the file in; one of `runtime.engines.ENGINES`.
        kernels: The operators that it runs in integers.
        owns_outputs: Whether an integer operator needs a Q on its output, read by all its
            consumers. Otherwise Q/DQ goes on inputs, and the runtime fuses what lies between.
        float_outputs: The integer operators that can do without that Q.
        seen_through: Other than activations and reshaping, what it runs between a layer and the
            next Q at no cost.
        symmetric: Whether activations must be int8 with zero point 0. Otherwise they are uint8.
        weight_bits: The widest weights that it computes exactly.
        block_bits: The widest weights that can have a scale for each block.
        pair_safe: Whether weights are scaled so that x86 without VNNI cannot saturate.
        attention: Whether products of two activations are quantized without a rule that asks.
        grouped_transposes: Whether it takes a ConvTranspose with groups and integer weights.
        embeddings: Whether it can look up rows in a table of integers.
        activation_types: The types that it takes for the codes of activations.
        stored_types: The types that it takes for the codes of weights and biases.
        refused_operators: Parts of the names of operators that it cannot read.
    """

    name: str
    engine: str
    kernels: frozenset[str]
    encoding: Encoding
    activation_types: frozenset[DataType]
    stored_types: frozenset[DataType]
    refused_operators: tuple[str, ...] = ()
    owns_outputs: bool = False
    float_outputs: frozenset[str] = frozenset()
    seen_through: frozenset[str] = frozenset()
    symmetric: bool = False
    weight_bits: int = 8
    block_bits: int = 4
    pair_safe: bool = False
    attention: bool = False
    grouped_transposes: bool = True
    embeddings: bool = True
    takes_16_bits: bool = False
    takes_dynamic: bool = False
    takes_float16: bool = False

    def has_kernel(self, node: Node) -> bool:
        if node.op_type == "BatchNormalization" and self.encoding.normalize_by_conv:
            return (rank_of(operand(node)) or 0) > 2 and bool(affine_of(node))
        return operator_of(node) in self.kernels

    def needs_output_site(self, node: Node) -> bool:
        """Whether this integer operator runs in float unless a Q reads its result."""
        if not self.owns_outputs or node.op_type not in self.float_outputs:
            return self.owns_outputs
        # ONNX Runtime looks for the Q behind a Relu or Clip, and gives up if it finds another node.
        clamp = sole_consumer(node.outputs[0])
        return bool(clamp and clamp.op_type in ("Clip", "Relu") and clamp.outputs[0].uses())

    def activation_format(self, quanter: QuanterFactory, rule: str) -> Format:
        dynamic = isinstance(quanter, Dynamic)
        refusals = {
            "activations have one scale a tensor": quanter.per_channel or quanter.block_size,
            "activations must be symmetric": self.symmetric and quanter.symmetric is False,
            "it has no 16-bit activations": quanter.bits > 8 and not self.takes_16_bits,
            "it has no dynamic ranges": dynamic and not self.takes_dynamic,
            "dynamic ranges are asymmetric, of 8 bits": dynamic
            and (quanter.bits != 8 or quanter.symmetric),
        }
        self._refuse(refusals, quanter, rule)
        symmetric = self.symmetric or bool(quanter.symmetric)
        return Format(quanter.bits, signed=self.symmetric, symmetric=symmetric, dynamic=dynamic)

    def weight_format(self, quanter: QuanterFactory, rule: str) -> Format:
        asymmetric = quanter.symmetric is False
        refusals = {
            "weights have at most 8 bits": quanter.bits > 8,
            "weights are not dynamic": isinstance(quanter, Dynamic),
            "weights must be symmetric": asymmetric and (self.symmetric or quanter.block_size),
            "asymmetric weights have one scale a tensor": asymmetric and quanter.per_channel,
            "blocks are for 4-bit weights": quanter.block_size and quanter.bits != 4,
        }
        self._refuse(refusals, quanter, rule)
        if asymmetric:
            return Format(quanter.bits)
        bits = min(quanter.bits, self.weight_bits)
        return Format(
            bits,
            signed=True,
            symmetric=True,
            narrow=True,
            per_channel=quanter.per_channel is not False,
            block_size=quanter.block_size,
            pair_safe=self.pair_safe and bits == 8 and not quanter.exact,
        )

    def _refuse(self, refusals: Mapping[str, object], quanter: QuanterFactory, rule: str) -> None:
        for why, applies in refusals.items():
            if applies:
                raise ConfigError(
                    f"The target {self.name!r} cannot honour {quanter!r} (rule: {rule}): {why}. "
                    "Change the quanter or the target."
                )


def _types(names: str) -> frozenset[DataType]:
    return frozenset(DataType[name] for name in names.split())


_ONNXRUNTIME = Target(
    "onnxruntime",
    engine="onnxruntime",
    kernels=frozenset(
        "Add AveragePool BatchNormalization Concat Conv DepthToSpace Expand Flatten Gather Gemm "
        "GlobalAveragePool HardSigmoid HardSwish LeakyRelu MatMul MaxPool Mul Reshape Resize "
        "Sigmoid Slice Split Squeeze Tile Transpose Unsqueeze".split()
    ),
    encoding=Encoding(
        integer_bias=True, clip_codes=True, pack_int4=True, guard_float=True, normalize_by_conv=True
    ),
    activation_types=_types("INT8 UINT8 INT16 UINT16"),
    stored_types=_types("INT4 UINT4 INT8 UINT8 INT16 UINT16 INT32"),
    owns_outputs=True,
    float_outputs=frozenset({"Gemm", "MatMul"}),
    block_bits=8,
    pair_safe=True,
    takes_16_bits=True,
    takes_dynamic=True,
)
_OPENVINO = Target(
    "openvino",
    engine="openvino",
    kernels=frozenset(
        "Add AveragePool BatchNormalization Concat Conv ConvTranspose Gemm GlobalAveragePool "
        "MatMul MaxPool Mul ReduceMean".split()
    ),
    encoding=Encoding(),
    activation_types=_types("INT8 UINT8"),
    stored_types=_types("INT4 UINT4 INT8 UINT8 INT32"),
    seen_through=frozenset({"Identity", "Pad", "Resize"}),
    pair_safe=True,
)
_TENSORRT = Target(
    "tensorrt",
    engine="stand-in",
    kernels=_OPENVINO.kernels,
    encoding=Encoding(),
    activation_types=_types("INT8 FLOAT8E4M3FN FLOAT4E2M1"),
    stored_types=_types("INT4 INT8 FLOAT8E4M3FN FLOAT4E2M1"),
    refused_operators=("QLinear", "Integer", "DynamicQuantize", "com.microsoft::"),
    seen_through=_OPENVINO.seen_through,
    symmetric=True,
    attention=True,
    grouped_transposes=False,
    embeddings=False,
    takes_float16=True,
)
_AVX2 = replace(_ONNXRUNTIME, name="onnxruntime-avx2", weight_bits=7)

TARGETS = {target.name: target for target in (_ONNXRUNTIME, _AVX2, _OPENVINO, _TENSORRT)}


def target_named(name: str) -> Target:
    try:
        return TARGETS[str(name).strip().lower()]
    except KeyError:
        raise ConfigError(f"There is no target {name!r}. Choose from {listing(TARGETS)}.") from None
