"""What LiteRT's integer kernels need. Several kinds of broken file run, and give wrong answers."""

from collections.abc import Iterator, Sequence

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.model import LAYERS, Model, Operator, Quantization, Tensor
from eightfold.errors import listing

MOVERS = frozenset(
    """BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D MIRROR_PAD PAD PADV2 REDUCE_MAX
    REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_DEPTH SQUEEZE STRIDED_SLICE TILE
    TRANSPOSE""".split()
)
"""Operators that only copy or select their input's codes, and so keep its scale."""
INTERPOLATING = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
"""Operators that average their input's codes, and round the result at the input's scale."""
FIXED_OUTPUTS = {
    "LOGISTIC": Quantization.of(1 / 256, -128),
    "SOFTMAX": Quantization.of(1 / 256, -128),
    "TANH": Quantization.of(1 / 128, 0),
}
_FIXED_WIDE_OUTPUT = Quantization.of(2.0**-15, bits=16)
LARGEST_RATIO = 256
MOST_JOINED = 10  # The inputs of a CONCATENATION in tflite-micro.
# The smallest ratio of input scales to output scale that XNNPACK takes.
_SMALLEST_RATIOS = {"ADD": 2.0**-10, "SUB": 2.0**-10, "MUL": 2.0**-16}
_JOINING = ("CONCATENATION", "MAXIMUM", "MINIMUM")


def fixed_output(kind: str, bits: int) -> Quantization | None:
    """The only quantization that an operator's result can have, if it has one."""
    fixed = FIXED_OUTPUTS.get(kind)
    return _FIXED_WIDE_OUTPUT if fixed and bits > 8 else fixed


def ratios(kind: str, inputs: Sequence[Quantization], output: Quantization) -> Array:
    """The requantization multipliers of an integer kernel: input scales over output scale."""
    scales = [each.scale.astype(float) for each in inputs]
    is_product = kind == "MUL" or kind in LAYERS
    return np.asarray(
        (scales[0] * scales[1] if is_product else np.concatenate(scales)) / output.scale
    )


def fits_xnnpack(kind: str, inputs: Sequence[Quantization], output: Quantization) -> bool:
    found = ratios(kind, inputs, output)
    return bool(_SMALLEST_RATIOS.get(kind, 0) <= found.min() and found.max() < LARGEST_RATIO)


def has_scales_by_channel(layer: Operator) -> bool:
    """Whether an integer layer's weights have more than one scale."""
    source, weights = _codes(layer.input(0)), _codes(layer.input(1))
    return bool(source and weights and weights.scale.size > 1)


def violations(model: Model, micro: bool = False) -> tuple[str, ...]:
    """One message for each rule that the model breaks, with the offending operators."""
    offenders: dict[str, list[str]] = {}
    for each in model.operators:
        checks = (*_scale_rules(each, micro), *_layer_rules(each), *_check_micro_rules(each, micro))
        for rule, is_broken in checks:
            if is_broken:
                offenders.setdefault(rule, []).append(each.name)
    return tuple(f"{rule}: {listing(dict.fromkeys(x), 3)}" for rule, x in offenders.items())


def _codes(tensor: Tensor | None) -> Quantization | None:
    return tensor.quantization if tensor and tensor.dtype in (np.int8, np.int16) else None


def _scale_rules(operator: Operator, micro: bool) -> Iterator[tuple[str, object]]:
    kind, tensors = operator.kind, (*operator.inputs, *operator.outputs)
    for scale in (x.quantization.scale for x in tensors if x and x.quantization):
        is_normal = np.isfinite(scale) & (scale >= np.finfo(np.float32).tiny)
        yield "Scales must be normal positive floats", not is_normal.all()
    inputs = [codes for codes in map(_codes, operator.inputs) if codes]
    if not (inputs and operator.outputs and (output := _codes(operator.outputs[0]))):
        return
    if kind in (*MOVERS, *INTERPOLATING, *_JOINING) or (micro and kind == "RELU6"):
        yield f"{kind} must keep its input's scale and zero point", {*inputs} != {output}
    if fixed := fixed_output(kind, output.bits):
        wanted = f"the scale 1/{1 / fixed.scale[0]:.0f} and the zero point {fixed.zero_point[0]}"
        yield f"{kind}'s output must have {wanted}", output != fixed
    if kind in _SMALLEST_RATIOS and len(inputs) == 2 and output.bits == 8:
        is_too_large = ratios(kind, inputs, output).max() >= LARGEST_RATIO
        limits = f"1/{1 / _SMALLEST_RATIOS[kind]:.0f} and {LARGEST_RATIO}"
        yield (
            f"{kind}'s input scales over its output's must lie between {limits}",
            is_too_large or not (micro or fits_xnnpack(kind, inputs, output)),
        )


def _layer_rules(operator: Operator) -> Iterator[tuple[str, object]]:
    if (kind := operator.kind) not in LAYERS or kind == "BATCH_MATMUL" or not operator.outputs:
        return
    x, weights, bias = map(operator.input, LAYERS[kind])
    yield "CONV_2D must have a bias, even of zeros", kind == "CONV_2D" and bias is None
    if (rounded := _codes(weights)) is None:
        return
    yield "Weights must have a zero point of 0", rounded.zero_point.any()
    is_wrong_axis = rounded.scale.size > 1 and rounded.axis != 3 * (kind == "DEPTHWISE_CONV_2D")
    yield "Weight scales must lie along the output channels", is_wrong_axis
    if x and x.dtype == np.int16:
        yield "A 16-bit layer's bias must be int64", bias and bias.dtype != np.int64
        return
    if is_wrong_axis or (source := _codes(x)) is None:
        return
    output = operator.outputs[0].quantization
    yield f"An int8 {kind} must have an integer output", output is None
    if output is None or max(source.scale.size, output.scale.size) > 1:
        return
    wanted = ratios(kind, [source, rounded], output)
    yield (
        f"Input scale times weight scale over output scale must be below {LARGEST_RATIO}",
        wanted.max() >= LARGEST_RATIO,
    )
    if bias is not None:
        given = bias.quantization.scale / output.scale if bias.quantization else np.zeros(0)
        is_right = bias.dtype == np.int32 and given.size in (1, wanted.size)
        yield (
            "A bias must be int32, at the input's scale times the weights'",
            not (is_right and np.allclose(given, wanted, rtol=1e-3, atol=0)),
        )


def _check_micro_rules(operator: Operator, micro: bool) -> Iterator[tuple[str, object]]:
    tensors = [x for x in (*operator.inputs, *operator.outputs) if x and micro]
    yield "Microcontrollers need fixed shapes", any(None in x.shape[1:] for x in tensors)
    is_conversion = operator.kind in ("QUANTIZE", "DEQUANTIZE")
    has_floats = not is_conversion and any(x.dtype.kind == "f" for x in tensors)
    yield "Microcontrollers need integers throughout", has_floats
    is_dense = micro and operator.kind == "FULLY_CONNECTED"
    yield (
        "Microcontrollers take no int4 weights in a FULLY_CONNECTED",
        is_dense and any(x.is_packed for x in tensors),
    )
    yield (
        "Older firmware answers wrongly if a FULLY_CONNECTED has a scale for each channel",
        is_dense and has_scales_by_channel(operator),
    )
    yield (
        f"Microcontrollers join at most {MOST_JOINED} tensors at once",
        micro and operator.kind == "CONCATENATION" and len(operator.inputs) > MOST_JOINED,
    )
