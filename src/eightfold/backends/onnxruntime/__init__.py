"""The backend for ONNX Runtime's CPU provider."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from eightfold.algorithms.transformer_speed import TRANSFORMER_SPEEDUPS
from eightfold.arithmetic import Array, Format
from eightfold.backends.base import FLOAT_LAYERS, Kernels, Originals, clues_of, has_weights
from eightfold.backends.onnx_file import FileRules, OnnxArtifact, OnnxBackend
from eightfold.backends.onnxruntime.costs import COSTS
from eightfold.backends.onnxruntime.guards import (
    guard_fixed_shapes,
    guard_float_layers,
    guard_float_pools,
    guard_layouts,
    guard_shared_weights,
    measure_codes,
)
from eightfold.backends.onnxruntime.stems import HoistTransposes, ShortFramesToProduct, UnrollStems
from eightfold.backends.onnxruntime.upsampling import (
    ResizeByCopies,
    TransposedToProduct,
    pays_as_product,
)
from eightfold.errors import ModelError
from eightfold.files import scratch_folder
from eightfold.graph.folding import is_depthwise_affine
from eightfold.graph.interface import set_aside
from eightfold.graph.qdq.layers import (
    folded_at_load,
    normalize_by_conv,
    store_weights,
    with_integer_bias,
)
from eightfold.graph.qdq.reader import INTEGER_LAYERS, QdqNode, quantized_kind
from eightfold.graph.qdq.tiles import tile_attention
from eightfold.graph.qdq.writer import Encoding, clip_codes, gates_as_adds, quantize_activations
from eightfold.graph.session import Run, Session, operator_times
from eightfold.placement.target import Kernel, Target, kernels_for


class OnnxRuntimeArtifact(OnnxArtifact):
    def runtime(self) -> str:
        return f"ONNX Runtime {ort.__version__}"

    def session(self, threads: int = 0, lean: bool = False) -> Run:
        return Session(self.model, threads=threads, lean=lean)

    def simulate(self, model: ir.Model, lean: bool = False) -> Run:
        return Session(model, lean=lean)

    def exact_session(self) -> Run:
        try:
            return Session(self.model, settings={"session.x64quantprecision": "1"})
        except ModelError:  # The x64quantprecision mode cannot load tied weights.
            return super().exact_session()

    def kernels(self) -> Kernels:
        with scratch_folder() as folder:
            path = Path(folder, "optimized.onnx")
            Session(self.model, save_optimized=path)
            optimized = onnx.load(path, load_external_data=False)
            set_aside(optimized)
        nodes = list(ir.from_proto(optimized).graph.all_nodes())
        originals = Originals(self.model)
        floats = [node for node in nodes if node.op_type in FLOAT_LAYERS]
        layers = [
            (node, originals.find([node.name or node.op_type, *clues_of(node)]))
            for node in floats
            if has_weights(node)
        ]
        # MatMulNBits rounds its input by block, which is what a per-token layer with blocks asks.
        by_token = self.plan.per_token_layers if self.plan else set()
        names = [name for x, name in layers if x.op_type != "MatMulNBits" or name not in by_token]
        operators = Counter(node.op_type for node in nodes)
        integer = sum(operators[name] for name in INTEGER_LAYERS) + len(layers) - len(names)
        dequantized = (
            node.name or ""
            for node in nodes
            if not quantized_kind(node) and any(map(QdqNode.feeding, node.inputs[:1]))
        )
        return Kernels(integer, tuple(names), len(floats) - len(layers), operators, (*dequantized,))

    def operator_times(self, feeds: Mapping[str, Array]) -> Counter[str]:
        return operator_times(self.model, feeds)


def _is_int8_safe_average_pool(pool: ir.Node) -> bool:
    """Whether the int8 kernel matches float: no dilation, and no window overhangs counted pads."""
    overhangs = all(pool.attributes.get_int(name, 0) for name in ("ceil_mode", "count_include_pad"))
    return not overhangs and "dilations" not in pool.attributes


_TARGET = Target(
    "onnxruntime",
    kernels={
        **kernels_for(
            "Add Concat Conv GlobalAveragePool HardSwish LeakyRelu Mul", Kernel("required")
        ),
        **kernels_for("Gemm MatMul", Kernel("optional")),
        "ConvTranspose": Kernel("optional", takes=pays_as_product),
        **kernels_for("HardSigmoid Sigmoid", Kernel("required", scale=(0, 1))),
        **kernels_for(
            "DepthToSpace Expand Flatten Gather MaxPool Reshape Slice Split Squeeze Tile "
            "Transpose Unsqueeze",
            Kernel("required", scale="input"),
        ),
        "Resize": Kernel("required", "input", takes=lambda node: "axes" not in node.attributes),
        "AveragePool": Kernel("required", takes=_is_int8_safe_average_pool),
        "BatchNormalization": Kernel("required", takes=is_depthwise_affine),
    },
    activations=(Format(), Format(16), Format(dynamic=True)),
    weights=Format(signed=True, symmetric=True, narrow=True, pair_safe=True),
    integer_bias=True,
    packs_weights=True,
    contrib_ops=True,
    costs=COSTS,
)
_TYPES = ("INT8", "UINT8", "INT16", "UINT16")

ONNXRUNTIME = OnnxBackend(
    _TARGET,
    (
        *TRANSFORMER_SPEEDUPS,
        HoistTransposes(),
        UnrollStems(),
        TransposedToProduct(),
        ResizeByCopies(),
        ShortFramesToProduct(),
    ),
    Encoding(
        steps=(
            *(quantize_activations, gates_as_adds, store_weights, normalize_by_conv),
            *(guard_float_layers, guard_shared_weights, guard_fixed_shapes, guard_layouts),
            *(guard_float_pools, measure_codes, tile_attention),
        ),
        weight_forms=(with_integer_bias, folded_at_load),
        narrow=clip_codes,
        half_scales=True,
    ),
    FileRules(_TYPES, (*_TYPES, "INT4", "UINT4", "INT32"), block_bits=8),
    OnnxRuntimeArtifact,
)
# Weights of 7 bits cannot saturate, whatever quanter chooses their range.
ONNXRUNTIME_AVX2 = replace(
    ONNXRUNTIME,
    target=replace(_TARGET, name="onnxruntime-avx2", weights=replace(_TARGET.weights, bits=7)),
)
