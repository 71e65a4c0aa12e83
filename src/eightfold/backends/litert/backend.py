"""The backends for LiteRT, and for LiteRT on microcontrollers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.all_integer import refuse_rolled_recurrence
from eightfold.algorithms.transformer_speed import TRANSFORMER_SPEEDUPS
from eightfold.arithmetic import Format
from eightfold.backends.base import ARRAY_SUFFIXES, Artifact, Backend
from eightfold.backends.litert.artifact import LiteRtArtifact, MicroArtifact, file_of
from eightfold.backends.litert.costs import COSTS
from eightfold.backends.litert.envelope import in_place_of
from eightfold.backends.litert.firmware import check_array_path
from eightfold.backends.litert.lifting import LITERT_FILE
from eightfold.backends.litert.lowering import lower
from eightfold.backends.litert.lowering.kernels import MICRO_KERNELS
from eightfold.backends.litert.model import Model
from eightfold.backends.litert.schema import schema
from eightfold.config.settings import Settings
from eightfold.errors import ModelError, listing
from eightfold.files import PathLike
from eightfold.graph.control_flow import nested
from eightfold.graph.editing import constant_of, is_padded
from eightfold.graph.folding import is_depthwise_affine
from eightfold.graph.input_uses import dims_of
from eightfold.graph.qdq.emit import emit
from eightfold.graph.qdq.layers import (
    normalize_by_conv,
    store_weights,
    with_dynamic_qdq,
    with_integer_bias,
    with_recurrent_qdq,
)
from eightfold.graph.qdq.reader import quantized_node, stored_plan
from eightfold.graph.qdq.writer import Encoding, clip_codes, gates_as_adds, quantize_activations
from eightfold.graph.simplify import normalized
from eightfold.graph.weights import PRODUCTS
from eightfold.passes import Draft
from eightfold.placement.costs import BY_PRODUCTS
from eightfold.placement.operators import is_pooling
from eightfold.placement.target import Kernel, Target, kernels_for
from eightfold.plan import Plan
from eightfold.quanters.base import Range

_ENCODING = Encoding(
    steps=(quantize_activations, gates_as_adds, store_weights, normalize_by_conv),
    weight_forms=(with_recurrent_qdq, with_integer_bias, with_dynamic_qdq),
    narrow=clip_codes,
)


@dataclass(frozen=True)
class LiteRtBackend(Backend):
    artifact: type[LiteRtArtifact]
    suffix = ".tflite"
    holds_signatures = translates = True

    @property
    def writes_arrays(self) -> bool:
        return self.artifact is MicroArtifact

    def check_suffix(self, path: PathLike) -> None:
        if self.writes_arrays and Path(path).suffix.lower() in ARRAY_SUFFIXES:
            check_array_path(path)
        else:
            super().check_suffix(path)

    def target_for(self, config: Settings) -> Target:
        """XNNPACK has no int16 kernels to stay within, so a 16-bit file is all integers."""
        if config.activation is None or config.activation.bits <= 8:
            return self.target
        kernels = _with_16_bits(_MICRO_KERNELS)
        return replace(self.target, kernels=kernels, attention=True, integers_only=True)

    def carries_custom_operators(self, config: Settings) -> bool:
        return not (self.target.integer_ends or config.integer_io or config.channels_last)

    def check_installed(self) -> None:
        schema()

    def admit(self, draft: Draft) -> None:
        """Refuse a model that LiteRT cannot run, by lowering the float graph before calibration."""
        if self.target.integers_only:
            refuse_rolled_recurrence(draft)
        lite = lower(nested(draft.graph.model), micro=self.target.integers_only)
        if self.target.integers_only:
            floats = (x for x in draft.plan.layers if x.status in ("float", "partial"))
            obstacles = {x.name: x.reason for x in floats if x.op_type in PRODUCTS}
            for each in lite.operators:
                if each.kind not in MICRO_KERNELS:
                    obstacles.setdefault(
                        each.name, f"it needs {each.kind}, which has no int8 kernel"
                    )
            _check_micro_support(lite, obstacles)

    def join(self, signatures: Sequence[Artifact]) -> list[Artifact]:
        files = [each for each in signatures if isinstance(each, LiteRtArtifact)]
        content = file_of(files)
        return [replace(each, given=content) for each in files]

    def write(self, draft: Draft) -> Artifact:
        config, micro = draft.config, self.target.integers_only
        qdq = emit(
            draft.graph,
            draft.plan,
            _ENCODING,
            config.replace(integer_io=config.integer_io or micro),
        )
        lite = self._lowered(qdq, draft.plan, config.channels_last)
        if micro:
            floats = (x for x in lite.operators if any(t.dtype.kind == "f" for t in x.outputs))
            why = "no integer kernel fits it as it is quantized"
            _check_micro_support(lite, {x.name: why for x in floats if x.kind != "DEQUANTIZE"})
        if LITERT_FILE in draft.source.model.meta:
            lite = in_place_of(draft.source.model.meta[LITERT_FILE][1], lite, fixed_batch=micro)
        return self.artifact(self, draft.plan, lite, qdq)

    def read(self, model: ir.Model) -> Artifact:
        plan = stored_plan(model)
        if LITERT_FILE in model.meta:
            content, lite = model.meta[LITERT_FILE]
            return self.artifact(self, plan, lite, model, content)
        qdq = model.clone() if quantized_node(model) else normalized(model)
        return self.artifact(self, plan, self._lowered(qdq, plan), qdq)

    def _lowered(self, model: ir.Model, plan: Plan | None, channels_last: bool = False) -> Model:
        pinned = {layer.name for layer in plan.layers if layer.pinned} if plan else ()
        micro = self.target.integers_only
        lite = lower(model, channels_last=channels_last, micro=micro, pinned=pinned)
        if plan:
            _pack_weights(lite, plan, micro)
        for value in model.graph.inputs if micro and plan else ():
            if value.shape and not isinstance(
                (dims_of(value) or (1,))[0], int
            ):  # The micro file's batch size is fixed at 1.
                value.shape = ir.Shape([1, *value.shape[1:]])
        return lite


def _pack_weights(lite: Model, plan: Plan, micro: bool) -> None:
    """Store weights of up to 4 bits two to a byte, in the layers that have such a kernel."""
    kinds = ("CONV_2D", "DEPTHWISE_CONV_2D", *(() if micro else ("FULLY_CONNECTED",)))
    for each in (x for x in lite.operators if x.kind in kinds):
        site, x, weights = plan.weight_site(each.name), each.input(0), each.input(1)
        if site and site.format.bits <= 4 and x and weights and x.dtype == weights.dtype == np.int8:
            each.inputs[1] = replace(weights, is_packed=True)


def _check_micro_support(lite: Model, obstacles: dict[str, str]) -> None:
    if free := [name for name, tensor in lite.inputs.items() if None in tensor.shape]:
        raise ModelError(
            f"'litert-micro' needs fixed shapes, but the input {listing(free)} has a dynamic axis "
            "besides its batch. Export the model at one size, or choose the target 'litert'."
        )
    if obstacles:
        (name, why), *others = obstacles.items()
        more = f" So would {listing(name for name, _ in others)}." if others else ""
        raise ModelError(
            f"'litert-micro' needs integers throughout, but the layer {name!r} would run in float: "
            f"{why}.{more} Change the model or the config, or choose the target 'litert'."
        )


def _has_uniform_divisor(pool: ir.Node) -> bool:
    """Whether every window has the same divisor, so that a convolution can compute it."""
    attributes = pool.attributes
    is_even = attributes.get_int("count_include_pad", 0) or not is_padded(pool)
    return bool(is_even and not attributes.get_int("ceil_mode", 0))


def _has_no_adjacent_mean(mean: ir.Node) -> bool:
    """Two means in a row become one MEAN, which rounds once, so nothing may go between them."""
    return all(x.op_type != "ReduceMean" for x in (*mean.predecessors(), *mean.successors()))


def _unit_range(low: int, bits: int) -> Range:
    """The range of a sigmoid or a tanh that gives the scale which their kernels need."""
    if bits > 8:
        return low * (1 - 2.0**-15), 1 - 2.0**-15
    return low, 1 - (1 - low) / 256


def _is_square_or_inverse_root(power: ir.Node) -> bool:
    exponent = constant_of(power.inputs[1])
    return exponent is not None and exponent.size == 1 and exponent.item() in (2, -0.5)


def _with_16_bits(kernels: dict[str, Kernel]) -> dict[str, Kernel]:
    return {name: replace(kernel, bits=(8, 16)) for name, kernel in kernels.items()}


_TARGET = Target(
    "litert",
    kernels=_with_16_bits(
        {
            **kernels_for(
                "Add Concat Conv ConvTranspose Gemm GlobalAveragePool HardSwish LeakyRelu Mul",
                Kernel("required"),
            ),
            **kernels_for(
                "DepthToSpace Expand Flatten Gather MaxPool Reshape Resize Slice SpaceToDepth "
                "Split Squeeze Tile Transpose Unsqueeze",
                Kernel("required", scale="input"),
            ),
            "MatMul": Kernel("optional"),
            "ReduceMean": Kernel("required", takes=is_pooling),
            "HardSigmoid": Kernel("required", scale=(0, 1)),
            "Sigmoid": Kernel("required", scale=partial(_unit_range, 0)),
            "Tanh": Kernel("required", scale=partial(_unit_range, -1)),
            "AveragePool": Kernel("required", takes=_has_uniform_divisor),
            "BatchNormalization": Kernel("required", takes=is_depthwise_affine),
        }
    ),
    activations=(
        Format(signed=True),
        Format(16, signed=True, symmetric=True),
        Format(signed=True, dynamic=True),
    ),
    weights=Format(signed=True, symmetric=True, narrow=True),
    integer_bias=True,
    asymmetric_weights=False,
    blocks=False,
    grouped_transposes=False,
    dynamic_transformers=True,
    dynamic_recurrence=True,
    channels_last=True,
    thresholded_logits=True,
    costs=COSTS,
)

# TFLite Micro has no float fallback, so each operator that makes new values gets a range.
_ON_ITS_OWN = Kernel("required", standalone=True, constants=True)
_MICRO_KERNELS = {
    **_TARGET.kernels,
    **{x: replace(_TARGET.kernels[x], standalone=True) for x in ("HardSigmoid", "Sigmoid", "Tanh")},
    **kernels_for("Add Concat Div Elu HardSwish LeakyRelu Mul Neg Sub", _ON_ITS_OWN),
    **kernels_for("AveragePool GlobalAveragePool", _ON_ITS_OWN),
    "ReduceMean": replace(_ON_ITS_OWN, takes=_has_no_adjacent_mean),
    "BatchNormalization": replace(_ON_ITS_OWN, takes=is_depthwise_affine),
    "MatMul": Kernel("required"),
    "Pow": replace(_ON_ITS_OWN, takes=_is_square_or_inverse_root),
    "Softmax": replace(_TARGET.kernels["Sigmoid"], standalone=True),
}

LITERT = LiteRtBackend(_TARGET, TRANSFORMER_SPEEDUPS, LiteRtArtifact)
LITERT_MICRO = LiteRtBackend(
    replace(
        _TARGET,
        name="litert-micro",
        # Spelled out, a PReLU would hold a third tensor in the arena.
        kernels=_with_16_bits({**_MICRO_KERNELS, "PRelu": _ON_ITS_OWN}),
        activations=_TARGET.activations[:2],
        attention=True,
        dynamic_transformers=False,
        dynamic_recurrence=False,
        thresholded_logits=False,
        integers_only=True,
        integer_ends=True,
        fixed_sizes=True,
        costs=BY_PRODUCTS,
    ),
    TRANSFORMER_SPEEDUPS,
    MicroArtifact,
)
