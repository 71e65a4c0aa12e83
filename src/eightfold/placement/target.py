"""`Target`: what a runtime runs in integers, as the table that placement reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from eightfold.arithmetic import Format
from eightfold.errors import ConfigError
from eightfold.graph.editing import operator_of, sole_consumer
from eightfold.graph.weights import Weights
from eightfold.placement.costs import BY_PRODUCTS, CostModel
from eightfold.placement.operators import makes_new_values
from eightfold.quanters import Dynamic, PerToken, QuanterFactory
from eightfold.quanters.base import Range


@dataclass(frozen=True)
class Kernel:
    """How a runtime runs one operator in integers.

    Attributes:
        output: Whether its result needs a quantizer of its own, which all its consumers read.
            With `none`, Q/DQ goes on inputs only, and the runtime fuses what lies between.
        scale: Its result has its `own` scale, that of its `input`, or a fixed range, which may
            depend on the number of bits.
        fuses_branch: Whether one input may come unquantized from the layer that it is fused into.
        takes: Whether it covers a node's settings.
        bits: The widths of the activations that it computes on. Narrower codes fit as well.
            With several, its result has the width of its inputs.
        standalone: Whether it runs in integers wherever the rules allow, as a layer with weights
            does, and not only between integer neighbours.
        constants: Whether an operand may be a constant of any shape, and not only a scalar.
    """

    output: Literal["required", "optional", "none"]
    scale: Literal["own", "input"] | Range | Callable[[int], Range] = "own"
    fuses_branch: bool = False
    takes: Callable[[ir.Node], object] = lambda node: True
    bits: tuple[int, ...] = (8,)
    standalone: bool = False
    constants: bool = False

    def fixed_range(self, bits: int) -> Range | None:
        if isinstance(self.scale, str):
            return None
        return self.scale(max(bits, 8)) if callable(self.scale) else self.scale


@dataclass(frozen=True)
class Target:
    """One runtime's capabilities. Each backend has one.

    Attributes:
        kernels: The operators that it runs in integers.
        activations: The formats that it reads for activations, the default first.
        weights: Its widest format for weights.
        fuses: Whether it runs a node between a layer and the next quantizer at no cost.
        float_types: The types that it can keep the rest of a model in.
        integer_bias: Whether biases are int32, at the input's scale times the weights'.
        rounds_trained_bias: Whether a QAT model's biases take those values, though as floats.
        packs_weights: Whether weights of up to 4 bits are stored two to a byte. Blocks always are.
        asymmetric_weights: Whether it takes weights with a zero point.
        attention: Whether products of two activations are quantized without a rule that asks.
        grouped_transposes: Whether it takes a ConvTranspose with groups and integer weights.
        embeddings: Whether it can look up rows in a table of integers.
        folds_weights: Whether it turns integer weights that a Cast reads into floats as it loads.
        partial_blocks: Whether a weight's last block may be shorter than the others.
        contrib_ops: Whether it has ONNX Runtime's own operators.
        blocks: Whether weights can have a scale for each block.
        dynamic_transformers: Whether a transformer's products get dynamic ranges by default.
        dynamic_recurrence: Whether recurrent layers run on dynamic-range products.
        channels_last: Whether it can make a model's inputs and outputs NHWC.
        thresholded_logits: Whether its apps compare a detector's raw logits with a threshold.
        integers_only: Whether every operator is to run in integers, so that float is no remedy.
        integer_ends: Whether the model's inputs and outputs are always integers too.
        fixed_sizes: Whether its files have fixed shapes, with a batch of one if the model has none.
        costs: What its kernels cost. Unless they are fitted, every layer runs in integers that can.
    """

    name: str
    kernels: Mapping[str, Kernel]
    activations: tuple[Format, ...]
    weights: Format
    fuses: Callable[[ir.Node], bool] = lambda node: False
    float_types: tuple[str, ...] = ("float32",)
    integer_bias: bool = False
    rounds_trained_bias: bool = False
    packs_weights: bool = False
    asymmetric_weights: bool = True
    attention: bool = False
    grouped_transposes: bool = True
    embeddings: bool = True
    folds_weights: bool = True
    partial_blocks: bool = True
    contrib_ops: bool = False
    blocks: bool = True
    dynamic_transformers: bool = False
    dynamic_recurrence: bool = False
    channels_last: bool = False
    thresholded_logits: bool = False
    integers_only: bool = False
    integer_ends: bool = False
    fixed_sizes: bool = False
    costs: CostModel = BY_PRODUCTS

    @property
    def takes_dynamic(self) -> bool:
        return any(format.dynamic for format in self.activations)

    @property
    def takes_16_bits(self) -> bool:
        """Whether it has integer kernels for 16-bit activations."""
        return any(16 in kernel.bits for kernel in self.kernels.values())

    def kernel(self, node: ir.Node) -> Kernel | None:
        kernel = self.kernels.get(operator_of(node))
        if kernel is None or not kernel.takes(node):
            return None
        # With some settings, an operator that usually moves data computes new values.
        if kernel.scale == "input" and makes_new_values(node):
            return replace(kernel, scale="own") if kernel.standalone else None
        return kernel

    def writes_codes(self, node: ir.Node) -> bool:
        """Whether the node's kernel can end in a quantizer of its own."""
        return (kernel := self.kernel(node)) is not None and kernel.output != "none"

    def keeps_scale(self, node: ir.Node) -> bool:
        return (kernel := self.kernel(node)) is not None and kernel.scale == "input"

    def fuses_branch(self, node: ir.Node) -> bool:
        return (kernel := self.kernel(node)) is not None and kernel.fuses_branch

    def needs_output_site(self, node: ir.Node) -> bool:
        """Whether this integer operator runs in float unless a Q reads its result."""
        output = kernel.output if (kernel := self.kernel(node)) else "none"
        if output != "optional":
            return output == "required"
        # A runtime looks for the Q behind a Relu or Clip, and gives up if it finds another node.
        clamp = sole_consumer(node.outputs[0])
        return bool(clamp and clamp.op_type in ("Clip", "Relu") and clamp.outputs[0].uses())

    def takes_blocks(self, weights: Weights, size: int) -> bool:
        """Whether these weights can have a scale for each `size` inputs."""
        operator = weights.node.op_type
        # A table's packed codes are unpacked at load time, since Gather reads only whole bytes.
        has_form = operator in ("Gemm", "MatMul") or (operator == "Gather" and self.folds_weights)
        is_even = self.partial_blocks or weights.input_channels % size == 0
        return self.blocks and has_form and is_even

    def activation_format(self, quanter: QuanterFactory, rule: str) -> Format:
        usual = next((x for x in self.activations if x.bits >= quanter.bits), self.activations[0])
        dynamic = isinstance(quanter, Dynamic)
        by_token = isinstance(quanter, PerToken)
        refusals = {
            "activations have one scale a tensor": quanter.per_channel
            or (quanter.block_size and not by_token),
            "a token's blocks have 32 channels": by_token and quanter.block_size not in (None, 32),
            "activations must be symmetric": usual.symmetric and quanter.symmetric is False,
            "it has no 16-bit activations": all(x.bits < quanter.bits for x in self.activations),
            "it has no dynamic ranges": dynamic and not self.takes_dynamic,
            "dynamic ranges are asymmetric, of 8 bits": dynamic
            and (quanter.bits != 8 or quanter.symmetric),
        }
        self._refuse(refusals, quanter, rule)
        symmetric = usual.symmetric or bool(quanter.symmetric)
        format = Format(quanter.bits, usual.signed, symmetric, dynamic=dynamic)
        return replace(format, per_channel=by_token, block_size=quanter.block_size)

    def weight_format(self, quanter: QuanterFactory, rule: str) -> Format:
        asymmetric = quanter.symmetric is False
        refusals = {
            "weights have at most 8 bits": quanter.bits > 8,
            "weights are not dynamic": isinstance(quanter, Dynamic),
            "weights must be symmetric": asymmetric and not self.asymmetric_weights,
            "asymmetric weights have one scale a tensor": asymmetric
            and quanter.per_channel
            and not quanter.block_size,
            "it has no blocks of weights": quanter.block_size and not self.blocks,
            "blocks are for 4-bit weights": quanter.block_size and quanter.bits != 4,
        }
        self._refuse(refusals, quanter, rule)
        if quanter.block_size and self.asymmetric_weights and not quanter.symmetric:
            return Format(quanter.bits, per_channel=True, block_size=quanter.block_size).packed()
        bits = min(quanter.bits, self.weights.bits)
        if self.weights.pair_safe and quanter.tracking == "fixed":
            # A fixed range cannot be widened to make pairs safe, and 7-bit codes are safe anyway.
            bits = min(bits, 7)
        symmetric = replace(
            self.weights,
            bits=bits,
            per_channel=quanter.per_channel is not False,
            block_size=quanter.block_size,
            pair_safe=self.weights.pair_safe and bits == 8,
        )
        return self.as_stored(Format(quanter.bits) if asymmetric else symmetric)

    def as_stored(self, weights: Format) -> Format:
        """The format with the type that holds its codes in this target's files."""
        is_packed = weights.bits <= 4 and (self.packs_weights or weights.block_size)
        return weights.packed() if is_packed else weights

    def _refuse(self, refusals: Mapping[str, object], quanter: QuanterFactory, rule: str) -> None:
        for why, applies in refusals.items():
            if applies:
                raise ConfigError(
                    f"The target {self.name!r} cannot honour {quanter!r} (rule: {rule}): {why}. "
                    "Change the quanter or the target."
                )


def kernels_for(operators: str, kernel: Kernel) -> dict[str, Kernel]:
    return dict.fromkeys(operators.split(), kernel)
