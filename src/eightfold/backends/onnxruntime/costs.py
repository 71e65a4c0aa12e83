"""What ONNX Runtime's CPU kernels cost. `python -m benchmarks.costs` fits the table."""

import math
from collections import Counter

from eightfold.backends.cpu_kernels import CpuKernels, prices_of, unit
from eightfold.graph.attention import AttentionSize
from eightfold.graph.qdq.tiles import TILE_SCORES
from eightfold.placement.costs import AttentionForm, CostModel, Work

# The nanoseconds of each unit of work in float and in integers, on an AMD EPYC without VNNI.
TABLE: dict[str, tuple[float, float]] = {
    "add": (0.363, 0.292),
    "affine": (0.115, 0.337),
    "attention call": (18400.0, 8320.0),
    "attention operand": (0.119, 0.889),
    "attention product": (0.0234, 0.0123),
    "attention row": (0.0, 0.631),
    "attention spill": (0.126, 0.0),
    "attention step": (0.256, 0.0),
    "broadcast": (0.348, 0.0727),
    "broadcast pixel": (0.0, 22.6),
    "conversion": (0.697, 0.46),
    "curve": (0.0, 0.173),
    "dense": (0.02, 0.0102),
    "depthwise": (0.0477, 0.0324),
    "depthwise remainder": (0.0504, 0.682),
    "depthwise result": (0.0671, 0.145),
    "depthwise tap": (0.0, 1.01),
    "hard swish": (0.0502, 0.411),
    "join": (0.77, 0.936),
    "layer": (3570.0, 3870.0),
    "layer input": (0.196, 0.0),
    "layer pixel": (0.895, 7.7),
    "layer result": (0.0, 0.0567),
    "mean": (0.000452, 0.0),
    "multiply": (0.357, 0.299),
    "operator": (857.0, 615.0),
    "pointwise": (0.019, 0.0104),
    "pool": (0.427, 0.194),
    "pool pixel": (0.0, 11.5),
    "reorder": (0.139, 0.0),
    "resize": (0.814, 0.22),
    "scalar": (0.303, 0.0),
    "sigmoid": (0.035, 0.359),
    "stem": (0.0195, 0.0103),
    "stem tap": (0.731, 1.64),
    "unaligned": (0.042, 0.00462),
    "unaligned depthwise": (0.216, 0.0356),
    "unaligned depthwise result": (0.109, 0.564),
    "unaligned depthwise tap": (0.0, 1.71),
    "weight": (0.123, 0.0252),
    "window": (0.000132, 0.383),
}

# How a CPU with VNNI and AVX-512 changes the integer prices, beside float's. They are not fitted.
# On one such EPYC, dense integer layers took half the share of float's time that they take here,
# and QLinearMul and Resize took 1.5 to 1.8 times their share.
_WITH_VNNI = {"dense": 0.5, "pointwise": 0.5, "unaligned": 0.5, "attention product": 0.5}
_WITH_VNNI |= {"attention operand": 1, "attention row": 1}  # These are passes over floats.
_OTHERS_WITH_VNNI = 1.5

_CACHED_SCORES = 1 << 20
_WORK = CpuKernels(
    lanes=8,
    alignment=4,
    depthwise_lanes=16,
    fused=("Clip", "HardSigmoid", "LeakyRelu", "Relu"),
    unblocked=("Concat", "Pad", "Resize", "Slice", "Split", "Transpose"),
)


def _attention(size: AttentionSize, form: AttentionForm) -> Work:
    scores, work = size.heads * size.queries * size.keys, Counter[str]()
    tiles = size.heads * math.ceil(size.queries * size.keys / TILE_SCORES) if form.tiled else 0
    products = (form.scores, size.key_channels), (form.probabilities, size.value_channels)
    for is_integer, channels in products:
        work[unit("attention product", is_integer)] += scores * channels
        work[unit("attention call", True)] += tiles * is_integer
        values = size.heads * (size.queries + size.keys) * channels
        work[unit("attention operand", is_integer)] += values * form.tiled
    # Whole tensors of scores pass through memory, as far as they outgrow the cache.
    spilled = 0 if form.tiled else max(scores - _CACHED_SCORES, 0)
    return {
        **work,
        unit("attention step", False): scores * size.steps,
        unit("attention spill", False): spilled * (size.steps + 1),
        unit("attention call", False): tiles,
        unit("attention row", True): scores * form.probabilities,
    }


COSTS = CostModel(
    _WORK.kernel,
    _WORK.conversion,
    prices_of(TABLE, _WITH_VNNI, _OTHERS_WITH_VNNI),
    # A gate has an operator already, which only gets slower. A Mul also keeps a Q from fusing.
    {"gate": {"integer affine": 0.45}, "Mul": {"float broadcast": 1, "float scalar": 1}},
    _attention,
    is_fitted=True,
)
