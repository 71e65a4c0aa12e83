"""The backend for Qualcomm's NPU, through ONNX Runtime's QNN provider."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from eightfold.algorithms.all_integer import refuse_rolled_recurrence
from eightfold.arithmetic import Format
from eightfold.backends.base import Artifact
from eightfold.backends.onnx_file import FileRules, OnnxArtifact, OnnxBackend
from eightfold.backends.qnn.admission import fixed_sizes, refuse_cpu_nodes
from eightfold.backends.qnn.simulator import QnnArtifact
from eightfold.backends.qnn.writing import (
    look_up_codes,
    quantize_constants,
    round_before_reshape,
    separate_codes,
)
from eightfold.graph.editing import input_of, name_of, rank_of
from eightfold.graph.folding import is_depthwise_affine
from eightfold.graph.qdq.layers import (
    normalize_by_conv,
    store_weights,
    with_folded_weights,
    with_integer_bias,
)
from eightfold.graph.qdq.writer import Encoding, quantize_activations
from eightfold.passes import Draft
from eightfold.placement.target import Kernel, Target, kernels_for
from eightfold.quanters.base import Range


@dataclass(frozen=True)
class QnnBackend(OnnxBackend):
    def admit(self, draft: Draft) -> None:
        fixed_sizes(draft)
        refuse_rolled_recurrence(draft)
        refuse_cpu_nodes(draft)

    def write(self, draft: Draft) -> Artifact:
        artifact, sizes = super().write(draft), fixed_sizes(draft)
        assert isinstance(artifact, OnnxArtifact)
        # ONNX Runtime folds all that follows from the sizes before it partitions the graph.
        for value in artifact.model.graph.inputs:
            value.shape = ir.Shape(sizes[name_of(value)])
        return artifact


def _unit_range(low: int) -> Callable[[int], Range]:
    """The range from `low`, which is 0 or -1, to one step below 1, so the scale is a power of 2."""
    return lambda bits: (low, 1 - (1 - low) / 2**bits)


def _is_plain_window(pool: ir.Node) -> bool:
    """Whether a pooling has one result, at most two axes, and no gaps between its taps."""
    attributes = pool.attributes
    is_dense = max(attributes.get_ints("dilations", [1])) == 1
    return is_dense and len(attributes.get_ints("kernel_shape", ())) < 3 and len(pool.outputs) == 1


def _is_plain_resize(resize: ir.Node) -> bool:
    """Whether a Resize has none of the settings that the provider ignores or lacks."""
    attributes = resize.attributes
    mapping = attributes.get_string("coordinate_transformation_mode", "half_pixel")
    return (
        mapping in ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
        and attributes.get_string("mode", "nearest") != "cubic"
        and attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
        and not (attributes.get_int("antialias", 0) or "axes" in attributes)
    )


# The NPU would run anything else in 16-bit floats, so every operator gets a range.
_COMPUTES = Kernel("required", bits=(8, 16), standalone=True, constants=True)
_TARGET = Target(
    "qnn",
    kernels={
        **kernels_for(
            "Abs Add Clip Concat Conv ConvTranspose Cos Div Elu Exp Gelu "
            "com.microsoft::Gelu Gemm GlobalAveragePool HardSwish "
            "InstanceNormalization LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LRN "
            "Max Min Mul Neg Pow PRelu Reciprocal ReduceMax ReduceMean ReduceMin "
            "ReduceSum Relu RMSNormalization Sin Sqrt Sub Where",
            _COMPUTES,
        ),
        **kernels_for(
            "DepthToSpace Expand Flatten Gather GlobalMaxPool Reshape Slice "
            "SpaceToDepth Split Squeeze Tile Transpose Unsqueeze",
            replace(_COMPUTES, scale="input"),
        ),
        **kernels_for(
            "ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual",
            replace(_COMPUTES, output="none"),
        ),
        **kernels_for("Sigmoid Softmax", replace(_COMPUTES, scale=_unit_range(0))),
        "Tanh": replace(_COMPUTES, scale=_unit_range(-1)),
        "MatMul": replace(_COMPUTES, takes=lambda node: 1 not in map(rank_of, node.inputs)),
        "AveragePool": replace(_COMPUTES, takes=_is_plain_window),
        "MaxPool": replace(_COMPUTES, scale="input", takes=_is_plain_window),
        "Resize": replace(_COMPUTES, scale="input", takes=_is_plain_resize),
        "Pad": replace(_COMPUTES, takes=lambda node: not input_of(node, 3)),
        "HardSigmoid": replace(_COMPUTES, scale=(0, 1)),
        "BatchNormalization": replace(_COMPUTES, takes=is_depthwise_affine),
    },
    activations=(Format(), Format(16)),
    weights=Format(signed=True, symmetric=True, narrow=True),
    integer_bias=True,
    asymmetric_weights=False,
    attention=True,
    blocks=False,
    integers_only=True,
    fixed_sizes=True,
)
_TYPES = ("INT8", "UINT8", "INT16", "UINT16")

QNN = QnnBackend(
    _TARGET,
    (),
    Encoding(
        steps=(
            *(quantize_activations, round_before_reshape, look_up_codes, store_weights),
            *(normalize_by_conv, quantize_constants, separate_codes),
        ),
        weight_forms=(with_integer_bias, with_folded_weights),
        pads_codes=False,
    ),
    FileRules(_TYPES, (*_TYPES, "INT32")),
    QnnArtifact,
)
