"""What LiteRT's XNNPACK kernels cost. `python -m benchmarks.costs --target litert` fits them."""

from eightfold.backends.cpu_kernels import CpuKernels, prices_of
from eightfold.placement.costs import CostModel

# The nanoseconds of each unit of work in float and in integers, on an AMD EPYC without VNNI.
TABLE: dict[str, tuple[float, float]] = {
    "add": (0.0172, 0.0),
    "affine": (0.155, 0.0672),
    "attention product": (0.0214, 0.0189),  # Not fitted: those of a pointwise layer.
    "broadcast": (0.0, 0.33),
    "broadcast pixel": (1.79, 3.19),
    "conversion": (0.133, 0.009),
    "curve": (0.0614, 0.0),
    "dense": (0.0216, 0.0211),
    "depthwise": (0.0643, 0.0993),
    "depthwise remainder": (0.0559, 0.0),
    "depthwise result": (0.172, 0.0),
    "depthwise tap": (0.364, 0.884),
    "fused hard swish": (0.0, 0.0523),
    "fused sigmoid": (0.0, 0.103),
    "hard swish": (0.00415, 0.0),
    "join": (0.41, 0.824),
    "layer": (360.0, 0.0),
    "layer input": (0.0, 0.0),
    "layer pixel": (1.16, 8.8),
    "layer result": (0.0623, 0.253),
    "mean": (0.238, 0.0),
    "multiply": (0.0023, 0.0),
    "operator": (0.0, 110.0),
    "pointwise": (0.0214, 0.0189),
    "pool": (0.623, 0.175),
    "pool pixel": (0.987, 2.29),
    "resize": (0.323, 0.116),
    "scalar": (0.145, 0.0),
    "sigmoid": (0.514, 0.0),
    "stem": (0.0274, 0.106),
    "stem tap": (1.28, 0.841),
    "unaligned": (0.0297, 0.0422),
    "unaligned depthwise": (0.0, 0.0995),
    "unaligned depthwise result": (1.15, 0.0),
    "unaligned depthwise tap": (0.215, 0.722),
    "weight": (0.135, 0.0132),
    "window": (0.14, 0.0),
}

_WORK = CpuKernels(
    lanes=16,
    alignment=4,
    depthwise_lanes=16,
    fused=("Clip", "Relu"),
    gates=("HardSwish", "Sigmoid"),
)
COSTS = CostModel(
    _WORK.kernel,
    _WORK.conversion,
    # The second CPU is a phone's, where integers are assumed to take half of these times.
    prices_of(TABLE, {}, 0.5),
    {"gate": {"float scalar": 1}, "Mul": {"float broadcast": 1, "float scalar": 1}},
    is_fitted=True,
    # Most of these files ship to phones, which must not pay for what an old x86 CPU gains.
    must_gain_everywhere=True,
)
