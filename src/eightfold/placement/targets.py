"""Targets: what each runtime fuses and accepts, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace

from eightfold.arithmetic import Format
from eightfold.errors import ConfigError, listing
from eightfold.graph.emit import Encoding
from eightfold.quanters import Dynamic, QuanterFactory


@dataclass(frozen=True)
class Target:
    """One runtime's needs.

    Attributes:
        kernels: The operators that it runs in integers.
        owns_outputs: Whether an integer operator needs a Q on its output, read by all its
            consumers. Otherwise Q/DQ goes on inputs, and the runtime fuses what lies between.
        float_outputs: The integer operators that can do without that Q.
        symmetric: Whether activations must be int8 with zero point 0. Otherwise they are uint8.
        weight_bits: The widest weights that it computes exactly.
        pair_safe: Whether weights are scaled so that x86 without VNNI cannot saturate.
        attention: Whether products of two activations are quantized without a rule that asks.
    """

    name: str
    kernels: frozenset[str]
    encoding: Encoding
    owns_outputs: bool = False
    float_outputs: frozenset[str] = frozenset()
    symmetric: bool = False
    weight_bits: int = 8
    pair_safe: bool = False
    attention: bool = False
    grouped_transposes: bool = True
    takes_16_bits: bool = False
    takes_dynamic: bool = False
    takes_float16: bool = False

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

    def _refuse(self, refusals: dict[str, object], quanter: QuanterFactory, rule: str) -> None:
        for why, applies in refusals.items():
            if applies:
                raise ConfigError(
                    f"The target {self.name!r} cannot honour {quanter!r} (rule: {rule}): {why}. "
                    "Change the quanter or the target."
                )


_ONNXRUNTIME = Target(
    "onnxruntime",
    kernels=frozenset(
        "Add AveragePool Concat Conv DepthToSpace Expand Flatten Gather Gemm GlobalAveragePool "
        "LeakyRelu MatMul MaxPool Mul Reshape Resize Sigmoid Slice Split Squeeze Tile Transpose "
        "Unsqueeze".split()
    ),
    encoding=Encoding(integer_bias=True, clip_codes=True, pack_int4=True, guard_float=True),
    owns_outputs=True,
    float_outputs=frozenset({"Gemm", "MatMul"}),
    pair_safe=True,
    takes_16_bits=True,
    takes_dynamic=True,
)
_FUSING_KERNELS = frozenset(
    "Add AveragePool Concat Conv ConvTranspose Gemm GlobalAveragePool MatMul MaxPool Mul".split()
)

TARGETS = {
    target.name: target
    for target in (
        _ONNXRUNTIME,
        replace(_ONNXRUNTIME, name="onnxruntime-avx2", weight_bits=7),
        Target("openvino", _FUSING_KERNELS, Encoding(), pair_safe=True, attention=True),
        Target(
            "tensorrt",
            _FUSING_KERNELS,
            Encoding(),
            symmetric=True,
            attention=True,
            grouped_transposes=False,
            takes_float16=True,
        ),
    )
}


def target_named(name: str) -> Target:
    try:
        return TARGETS[str(name).strip().lower()]
    except KeyError:
        raise ConfigError(f"There is no target {name!r}. Choose from {listing(TARGETS)}.") from None
