"""What OpenVINO's CPU kernels cost. `python -m benchmarks.costs --target openvino` fits them."""

from eightfold.backends.cpu_kernels import CpuKernels, prices_of
from eightfold.placement.costs import CostModel

# The nanoseconds of each unit of work in float and in integers, on an AMD EPYC without VNNI.
TABLE: dict[str, tuple[float, float]] = {
    "add": (0.46, 0.375),
    "affine": (0.139, 0.394),
    "attention product": (0.0241, 0.0115),  # Not fitted: those of a pointwise layer.
    "broadcast": (0.517, 0.649),
    "broadcast pixel": (12.2, 8.91),
    "conversion": (0.0, 0.189),
    "curve": (0.0, 0.0),
    "dense": (0.0203, 0.011),
    "depthwise": (0.0549, 0.0308),
    "depthwise remainder": (0.0754, 0.0),
    "depthwise result": (0.302, 0.427),
    "depthwise tap": (0.0, 0.196),
    "fused hard swish": (0.0, 0.111),
    "fused sigmoid": (0.41, 0.648),
    "hard swish": (0.0, 0.0),
    "join": (0.492, 0.616),
    "layer": (3470.0, 2460.0),
    "layer input": (0.219, 0.156),
    "layer pixel": (3.26, 2.04),
    "layer result": (0.0, 0.0),
    "mean": (0.0, 0.0),
    "multiply": (0.276, 0.487),
    "operator": (0.0, 2140.0),
    "pointwise": (0.0241, 0.0115),
    "pool": (0.251, 0.354),
    "pool pixel": (4.1, 36.8),
    "resize": (0.268, 0.0),
    "scalar": (0.0, 0.0),
    "sigmoid": (0.0, 0.0),
    "stem": (0.00279, 0.00178),
    "stem tap": (0.0, 0.125),
    "unaligned": (0.0841, 0.838),
    "unaligned depthwise": (0.0114, 0.0176),
    "unaligned depthwise result": (0.313, 0.747),
    "unaligned depthwise tap": (0.749, 0.697),
    "weight": (0.179, 0.0327),
    "window": (0.0, 0.0),
}

# The factor that a CPU with VNNI is assumed to put on integer prices, as it does in ONNX Runtime.
_WITH_VNNI = dict.fromkeys(("dense", "pointwise", "unaligned"), 0.5)
_WORK = CpuKernels(
    lanes=8,
    alignment=4,
    depthwise_lanes=8,
    fused=("Clip", "Relu", "LeakyRelu", "HardSigmoid"),
    gates=("HardSwish", "Sigmoid"),
    pads_channels=True,
)
COSTS = CostModel(
    _WORK.kernel,
    _WORK.conversion,
    prices_of(TABLE, _WITH_VNNI, 1),
    {"gate": {"float scalar": 1}, "Mul": {"float broadcast": 1, "float scalar": 1}},
    is_fitted=True,
)
