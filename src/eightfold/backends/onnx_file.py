"""What the ONNX backends share: writing Q/DQ, and checking a file against their rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import LARGEST_PAIR_SUM
from eightfold.backends.base import Artifact, Backend
from eightfold.errors import ModelError, listing
from eightfold.files import PathLike
from eightfold.graph.editing import input_of, name_of, operator_of, sole_consumer
from eightfold.graph.half_precision import LARGEST_VALUE
from eightfold.graph.opset import use_lowest_opset
from eightfold.graph.qdq.emit import emit
from eightfold.graph.qdq.reader import INTEGER_LAYERS, QdqNode, stored_plan, stored_source
from eightfold.graph.qdq.writer import Encoding
from eightfold.graph.storage import stored_bytes, write_onnx
from eightfold.graph.weights import PRODUCTS, Weights, channel_axis, code_rows, weighted_layers
from eightfold.passes import Draft
from eightfold.placement.operators import is_pooling
from eightfold.placement.target import Kernel, Target, kernels_for
from eightfold.plan import METADATA_KEY, Plan, Site

COMPILER_KERNELS = {
    **kernels_for("BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool", Kernel("none")),
    **kernels_for("MatMul Mul", Kernel("none")),
    "ReduceMean": Kernel("none", takes=is_pooling),
    **kernels_for("Concat MaxPool", Kernel("none", scale="input")),
    "Add": Kernel("none", fuses_branch=True),
    "AveragePool": Kernel("none", takes=lambda pool: "dilations" not in pool.attributes),
}
"""The kernels of a graph compiler, which fuses the ops between a layer and the next Q."""
_Findings = Iterator[tuple[str, object]]
"""Pairs of a rule's message and whether the node breaks that rule."""


@dataclass(frozen=True)
class OnnxBackend(Backend):
    """A backend that writes ONNX: Q/DQ in the runtime's `encoding`, checked against its `rules`."""

    encoding: Encoding
    rules: FileRules
    artifact: type[OnnxArtifact]

    def write(self, draft: Draft) -> Artifact:
        if draft.plan.is_trained and self.target.weights.pair_safe:
            _refuse_saturating_weights(draft)
        seen = draft.statistics.extremes.items() if draft.config.float16 else ()
        too_large = {name for name, x in seen if not np.abs(x.overall).max() <= LARGEST_VALUE}
        model = emit(draft.graph, draft.plan, self.encoding, draft.config, too_large)
        use_lowest_opset(model)
        return self.artifact(self, draft.plan, model)

    def read(self, model: ir.Model) -> Artifact:
        return self.artifact(self, stored_plan(model), model)


def _refuse_saturating_weights(draft: Draft) -> None:
    """Raise if QAT weights can saturate 16 bits. Widening their scales would undo the training."""
    integer = draft.plan.integer_layers
    unsafe = [
        site.layer
        for weights, site, _ in weighted_layers(draft.graph, draft.plan)
        if site.layer in integer and _can_saturate_int16(weights, site)
    ]
    if unsafe:
        raise ModelError(
            f"The weights of {listing(unsafe)} were trained at scales whose products overflow 16 "
            "bits on x86 CPUs without VNNI, so the file would be wrong there. Call `prepare_qat` "
            "on the float model again; if that does not help, give those layers 7-bit weights."
        )


def _can_saturate_int16(weights: Weights, site: Site) -> bool:
    """Whether pairs of weights (see `pair_safe_scale`) can saturate 16 bits. Unsigned cannot."""
    is_depthwise = weights.node.op_type == "Conv" and weights.shape[:2] == (weights.groups, 1)
    if is_depthwise or weights.node.op_type not in PRODUCTS or not site.format.signed:
        return False
    codes = code_rows(site, weights).astype(np.int16)
    pairs = (codes[:, :-1] + codes[:, 1:])[:, :: 1 if weights.input_channels % 2 else 2]
    return bool((np.abs(pairs) > LARGEST_PAIR_SUM).any())


@dataclass(frozen=True, eq=False)
class OnnxArtifact(Artifact):
    backend: OnnxBackend
    model: ir.Model

    def save(self, path: PathLike) -> None:
        self.backend.check_suffix(path)
        write_onnx(self.model, path)

    def with_plan(self, plan: Plan) -> Artifact:
        model = self.model.clone()
        model.metadata_props[METADATA_KEY] = plan.relabelled(model.metadata_props[METADATA_KEY])
        return replace(self, plan=plan, model=model)

    def size(self) -> int:
        return stored_bytes(self.model)

    def as_qdq(self) -> ir.Model:
        return self.model

    def violations(self) -> tuple[str, ...]:
        return violations(self.model, self.backend.target, self.backend.rules)


@dataclass(frozen=True)
class FileRules:
    """What a runtime accepts in any tool's file, beyond what its `Target` says.

    Attributes:
        activation_types: The types that it takes for the codes of activations.
        stored_types: The types that it takes for the codes of weights and biases.
        block_bits: The widest weights that can have a scale for each block.
        refuses: Whether it cannot read a node at all.
    """

    activation_types: tuple[str, ...]
    stored_types: tuple[str, ...]
    block_bits: int = 4
    refuses: Callable[[ir.Node], bool] = lambda node: False


def violations(model: ir.Model, target: Target, rules: FileRules) -> tuple[str, ...]:
    """One message for each rule that the file breaks, with the offending nodes."""
    functions = (node for function in model.functions.values() for node in function.all_nodes())
    offenders: dict[str, list[str]] = {}
    for node in (*model.graph.all_nodes(), *functions):
        for rule, is_broken in (
            (f"{operator_of(node)} is not accepted", rules.refuses(node)),
            *_check_qparam_rules(node, target, rules),
            *_check_layer_rules(node, target),
            *_check_7_bit_weights(node, target),
        ):
            if is_broken:
                offenders.setdefault(rule, []).append(name_of(node))
    return tuple(f"{rule}: {listing(names, 3)}" for rule, names in offenders.items())


def _check_qparam_rules(node: ir.Node, target: Target, rules: FileRules) -> _Findings:
    if not (qdq := QdqNode.of(node)):
        return
    scale, zero_point, code_type = qdq.scale, qdq.zero_point, qdq.code_type
    is_activation = qdq.source is None
    if scale is not None:
        scale = scale.astype(np.float32)
        yield "Scales must be positive and finite", not (np.isfinite(scale) & (scale > 0)).all()
    yield "Scales must be constants", scale is None and not target.takes_dynamic
    if target.activations[0].symmetric:
        yield "Zero points must be 0", zero_point is None or zero_point.astype(np.float32).any()
    if code_type is None:
        return
    kind, allowed = (
        ("Activations", rules.activation_types)
        if is_activation
        else ("Biases" if code_type is ir.DataType.INT32 else "Weights", rules.stored_types)
    )
    yield f"{kind} cannot be {code_type.name.lower()}", code_type.name not in allowed
    if qdq.block_size:
        is_ragged = qdq.source is not None and qdq.source.shape.numpy()[qdq.axis] % qdq.block_size
        yield (
            "The last block must be as long as the others",
            is_ragged and not target.partial_blocks,
        )
        is_wide = code_type.is_integer() and code_type.bitwidth > rules.block_bits
        yield f"Blocks are for codes of at most {rules.block_bits} bits", is_wide
    else:
        yield "Activations must have one scale", is_activation and qdq.has_many_scales


def _check_layer_rules(node: ir.Node, target: Target) -> _Findings:
    weights = QdqNode.feeding(input_of(node, 1)) if operator_of(node) in PRODUCTS else None
    if weights is None or (source := weights.source) is None:
        return
    is_direct = weights.node.outputs[0] is node.inputs[1]
    if is_direct and weights.has_many_scales and not weights.block_size:
        rank = max(len(source.shape), 2)
        # A MatMul's matrix may have batch axes before it.
        wanted = channel_axis(node) + (rank - 2 if node.op_type == "MatMul" else 0)
        is_wrong_axis = weights.axis % rank != wanted
        yield "Weight scales must lie along the output channels", is_wrong_axis
    is_grouped = node.op_type == "ConvTranspose" and node.attributes.get_int("group", 1) > 1
    yield "A grouped ConvTranspose must stay float", is_grouped and not target.grouped_transposes
    needs_output = target.needs_output_site(node)
    if needs_output and QdqNode.feeding(node.inputs[0]):
        yield (
            f"A {node.op_type} runs in float unless a Q reads its output, directly or through a "
            "Relu that the Q's range makes needless",
            not _feeds_only_quantizers(node.outputs[0]),
        )


def _check_7_bit_weights(node: ir.Node, target: Target) -> _Findings:
    """Check a 7-bit target's weights, except unsigned and depthwise ones: they never saturate."""
    index = 1 if node.op_type in PRODUCTS else INTEGER_LAYERS.get(node.op_type)
    value = None if index is None or target.weights.bits == 8 else input_of(node, index)
    stored, groups = stored_source(value), node.attributes.get_int("group", 0)
    if stored is None or tuple(stored.shape[:2]) == (groups, 1):
        return
    qdq, limit = QdqNode.feeding(value), 1 << target.weights.bits - 1
    if stored.dtype is ir.DataType.INT8:
        peak = max(int(stored.numpy().max(initial=0)), -int(stored.numpy().min(initial=0)))
    elif qdq and qdq.code_type is ir.DataType.INT8 and stored.dtype.is_floating_point():
        peak = _largest_weight_code(stored, qdq)
    else:
        return
    yield f"int8 weights must lie within ±{limit}, or products can saturate 16 bits", peak > limit


def _largest_weight_code(weights: ir.TensorProtocol, qdq: QdqNode) -> int:
    """The largest absolute code of float weights that a Q node rounds at load time."""
    magnitudes, scale = np.abs(weights.numpy()), qdq.scale
    if scale is None or qdq.block_size:
        return 0
    if qdq.has_many_scales:
        magnitudes = np.moveaxis(magnitudes, qdq.axis, -1)
    return int(np.round(magnitudes / np.maximum(scale, 1e-30)).clip(max=128).max(initial=0))


def _feeds_only_quantizers(value: ir.Value) -> bool:
    clamp = sole_consumer(value)
    if clamp and clamp.op_type in ("Clip", "Relu"):
        value = clamp.outputs[0]
    readers = [QdqNode.of(reader) for reader in value.consumers()]
    if value.is_graph_output() or not all(readers):
        return False
    return operator_of(clamp) != "Relu" or all(_is_zero_point_lowest_code(q) for q in readers if q)


def _is_zero_point_lowest_code(qdq: QdqNode) -> bool:
    zero_point, code_type = qdq.zero_point, qdq.code_type
    if zero_point is None or code_type is None:
        return False
    return bool((zero_point == code_type.min).all())
