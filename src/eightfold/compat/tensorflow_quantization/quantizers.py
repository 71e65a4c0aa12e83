"""NVIDIA's fake quantization of one tensor, on Eightfold's arithmetic."""

from typing import Any

from keras import ops

from eightfold import arithmetic


def LastValueQuantize(
    inputs: Any,
    min_var: Any,
    max_var: Any,
    per_channel: bool = False,
    channel_axis: int = -1,
    name_prefix: str = "LastValueQuant",
    is_training: bool = True,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
) -> Any:
    """Fake-quantize `inputs` to [`min_var`, `max_var`], which training sets from this batch.

    For rounding that `convert` exports, use the layers of `eightfold.qat` instead.
    """
    x = ops.convert_to_tensor(inputs)
    kept = channel_axis % x.ndim if per_channel else None
    if is_training:
        others = [axis for axis in range(x.ndim) if axis != kept]
        low, high = ops.minimum(ops.min(x, others), 0), ops.maximum(ops.max(x, others), 0)
        peak = ops.maximum(-low, high)
        min_var.assign(ops.stop_gradient(-peak if symmetric else low))
        max_var.assign(ops.stop_gradient(peak if symmetric else high))
    shape = [-1 if axis == kept else 1 for axis in range(x.ndim)]
    low, high = (ops.stop_gradient(ops.reshape(end, shape)) for end in (min_var, max_var))
    format = arithmetic.Format(num_bits, signed=True, symmetric=symmetric, narrow=narrow_range)
    qparams = arithmetic.qparams(low, high, format, ops)
    inside = ops.where((x >= low) & (x <= high), x - ops.stop_gradient(x), 0)
    return inside + ops.stop_gradient(arithmetic.fake_quantize(x, *qparams, format, ops))
