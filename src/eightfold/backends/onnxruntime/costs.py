"""What ONNX Runtime's CPU kernels cost. `python -m benchmarks.costs` fits the table."""

import math
from collections import Counter

import onnx_ir as ir

from eightfold.graph.attention import AttentionSize
from eightfold.graph.editing import operand, operator_of, sole_consumer
from eightfold.graph.qdq.tiles import TILE_SCORES
from eightfold.graph.shapes import Shapes
from eightfold.graph.weights import Weights
from eightfold.placement.costs import AttentionForm, CostModel, Work, products_of
from eightfold.placement.operators import activations

# The nanoseconds of each unit of work in float and in integers, fitted on an AMD EPYC with AVX2
# and no VNNI. "layer" and "operator" are calls, a kind of layer is one of its products, and a kind
# of operator is one of its values. A "pixel" is a position with all its channels, and a "tap" is
# one position of a pixel's window. Units that always occur together may split their time any way.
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
_LANES = 8  # Kernels work on blocks of this many channels. Float convolutions pad the last block.
_ALIGNMENT = 4  # The direct kernels need their input channels to be a multiple of this.
_DEPTHWISE_LANES = 16  # The direct integer depthwise kernel needs a multiple of this.
_FUSED_INTO_CONV = ("Clip", "HardSigmoid", "LeakyRelu", "Relu")
_UNBLOCKED = ("Concat", "Pad", "Resize", "Slice", "Split", "Transpose")
_VIEWS = ("Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze")
_KINDS = {
    **dict.fromkeys(("Add", "Sub"), "add"),
    **dict.fromkeys(("Div", "Mul"), "multiply"),
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), "mean"),
    **dict.fromkeys(("AveragePool", "MaxPool"), "pool"),
    **dict.fromkeys(("HardSigmoid", "LeakyRelu"), "curve"),
    **dict.fromkeys(("Clip", "Relu"), "scalar"),
    "Concat": "join",
    "Sigmoid": "sigmoid",
    "BatchNormalization": "affine",
    "HardSwish": "hard swish",
    "Resize": "resize",
}


def _kernel(node: ir.Node, shapes: Shapes, is_integer: bool) -> Work:
    weights = Weights.of(node)
    if weights and node.op_type != "Gather":
        work = _layer(weights, shapes, is_integer)
    elif operator_of(node) == "MatMul":
        work = {"attention product": products_of(node, shapes)}
    elif operator_of(node) in _KINDS:
        work = _operator(node, shapes, is_integer)
    elif activations(node) and node.op_type not in _VIEWS:
        return _one_pass(shapes.of(node.outputs[0]))
    else:
        return {}
    return {_unit(name, is_integer): count for name, count in work.items()}


def _layer(weights: Weights, shapes: Shapes, is_integer: bool) -> Work:
    node, size, taps = weights.node, math.prod(weights.shape), math.prod(weights.shape[2:])
    inputs, outputs, groups = weights.input_channels, weights.shape[weights.axis], weights.groups
    read, written = (math.prod(shapes.of(x)) for x in (node.inputs[0], node.outputs[0]))
    products = products_of(node, shapes)
    pixels = products // size
    work = {"layer": 1}
    # Float convolutions keep channels in blocks, and must reorder what these operators give them.
    if not is_integer and operator_of(operand(node).producer()) in _UNBLOCKED:
        work["reorder"] = read
    if groups > 1 and inputs == 1:
        is_direct = groups % (_DEPTHWISE_LANES if is_integer else _ALIGNMENT) == 0
        kind = "depthwise" if is_direct else "unaligned depthwise"
        work |= {kind: products, f"{kind} result": written, f"{kind} tap": pixels * taps}
        # Channels that fill no vector are computed one by one.
        return work | {"depthwise remainder": pixels * taps * (groups % _LANES)}
    work |= {"layer result": written, "layer pixel": pixels * groups}
    if len(weights.shape) == 3:  # In one dimension, every convolution is a plain matrix product.
        return work | {"weight": size, "dense": products}
    if inputs < _ALIGNMENT and groups == 1:  # A first layer, which has kernels of its own.
        return work | {"stem": products, "stem tap": pixels * taps}
    is_direct = inputs % _ALIGNMENT == 0
    if groups > 1:
        is_direct = not is_integer and inputs % _LANES == 0
    if not is_direct:  # The other kernels first copy each window into a row of a matrix.
        return work | {
            "weight": size,
            "unaligned": products,
            "window": products * groups // outputs,
        }
    if not is_integer:
        products = products * (outputs + -outputs % _LANES) // outputs
    return work | {
        "weight": size,
        "dense" if taps > 1 else "pointwise": products,
        "layer input": read,
    }


def _operator(node: ir.Node, shapes: Shapes, is_integer: bool) -> Work:
    kind, operands = _KINDS[node.op_type], list(activations(node).values())
    if not operands:
        return {}
    before = operator_of(operands[0].producer())
    if node.op_type in ("Clip", "Relu") and (is_integer or before == "Add"):
        return {}
    is_fused = node.op_type in _FUSED_INTO_CONV and before == "Conv" and sole_consumer(operands[0])
    if is_fused and not is_integer:
        return {}
    sizes = [math.prod(shapes.of(x)) for x in operands]
    if kind in ("add", "multiply") and len(operands) == 1:
        kind = "scalar"
    elif kind in ("add", "multiply") and sizes[0] != sizes[1]:
        kind = "broadcast"
    largest = max(map(shapes.of, (*operands, node.outputs[0])), key=math.prod)
    work = {"operator": 1, kind: math.prod(largest)}
    if kind in ("broadcast", "pool"):  # Channels last, these loop over each pixel's channels.
        work[f"{kind} pixel"] = math.prod(largest[:1] + largest[2:])
    return work


def _conversion(shape: tuple[int, ...], to_integers: bool) -> Work:
    """A Q or a DQ. An image also changes layout, which differs for integer and float kernels."""
    if len(shape) != 4:
        return _one_pass(shape)
    return {_unit("operator", to_integers): 2, _unit("conversion", to_integers): math.prod(shape)}


def _attention(size: AttentionSize, form: AttentionForm) -> Work:
    scores, work = size.heads * size.queries * size.keys, Counter[str]()
    tiles = size.heads * math.ceil(size.queries * size.keys / TILE_SCORES) if form.tiled else 0
    products = (form.scores, size.key_channels), (form.probabilities, size.value_channels)
    for is_integer, channels in products:
        work[_unit("attention product", is_integer)] += scores * channels
        work[_unit("attention call", True)] += tiles * is_integer
        values = size.heads * (size.queries + size.keys) * channels
        work[_unit("attention operand", is_integer)] += values * form.tiled
    # Whole tensors of scores pass through memory, as far as they outgrow the cache.
    spilled = 0 if form.tiled else max(scores - _CACHED_SCORES, 0)
    return {
        **work,
        _unit("attention step", False): scores * size.steps,
        _unit("attention spill", False): spilled * (size.steps + 1),
        _unit("attention call", False): tiles,
        _unit("attention row", True): scores * form.probabilities,
    }


def _one_pass(shape: tuple[int, ...]) -> Work:
    """The price of what has no row in the table: one pass of scalar arithmetic in float."""
    return {_unit("operator", False): 1, _unit("scalar", False): math.prod(shape)}


def _unit(name: str, is_integer: bool) -> str:
    return f"{'integer' if is_integer else 'float'} {name}"


def _prices(has_vnni: bool) -> dict[str, float]:
    prices: dict[str, float] = {}
    for name, (as_float, as_integer) in TABLE.items():
        factor = _WITH_VNNI.get(name, _OTHERS_WITH_VNNI) if has_vnni else 1
        prices |= {_unit(name, False): as_float, _unit(name, True): factor * as_integer}
    return prices


COSTS = CostModel(
    _kernel,
    _conversion,
    (_prices(False), _prices(True)),
    # A gate has an operator already, which only gets slower. A Mul also keeps a Q from fusing.
    {"gate": {"integer affine": 0.45}, "Mul": {"float broadcast": 1, "float scalar": 1}},
    _attention,
    is_fitted=True,
)
