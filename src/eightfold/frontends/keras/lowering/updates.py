"""Lowerings of scatter and slice updates, which KV caches and graph networks use."""

from typing import Any

from keras import ops

from eightfold.frontends.keras.lowering.elementwise import builder_for, cast, common_type
from eightfold.frontends.keras.registry import lowers
from eightfold.frontends.keras.tensor import Tensor, Untraceable, samples_of


@lowers("slice_update")
def slice_update(inputs: Any, start_indices: Any, updates: Any) -> Any:
    """Lower a slice update to Where, so that the start indices may be model inputs."""
    builder = builder_for(inputs, start_indices, updates)
    inputs, updates = builder.tensor(inputs), builder.tensor(updates)
    is_new: Any = True
    for axis, (length, span) in enumerate(zip(inputs.shape, updates.shape, strict=True)):
        if samples_of(length) != samples_of(span):
            offsets = ops.subtract(ops.arange(length), start_indices[axis])
            nearest = ops.minimum(ops.maximum(offsets, 0), span - 1)
            updates = ops.take(updates, nearest, axis=axis)
            along = [-1 if other == axis else 1 for other in range(inputs.ndim)]
            is_new = ops.logical_and(is_new, ops.reshape(ops.equal(offsets, nearest), along))
    return ops.where(is_new, updates, inputs)


@lowers("scatter_update")
def scatter_update(inputs: Any, indices: Any, updates: Any, reduction: str | None = None) -> Tensor:
    builder, dtype = builder_for(inputs, indices, updates), common_type(inputs)
    operands = map(cast, map(builder.tensor, (inputs, indices, updates)), (dtype, "int64", dtype))
    return builder.node("ScatterND", *operands, reduction=reduction or "none")[0]


@lowers("scatter")
def scatter(indices: Any, values: Any, shape: Any) -> Tensor:
    return scatter_update(ops.zeros(shape, common_type(values)), indices, values, "add")


@lowers("segment_sum")
def segment_sum(data: Any, segment_ids: Any, num_segments: Any = None, sorted: bool = False) -> Any:
    if num_segments is None:
        raise Untraceable("without `num_segments`, its shape depends on the values of a tensor")
    # Out-of-range segment ids go to an extra segment, which is dropped.
    is_kept = ops.logical_and(
        ops.greater_equal(segment_ids, 0), ops.less(segment_ids, num_segments)
    )
    rows = ops.expand_dims(ops.where(is_kept, segment_ids, num_segments), -1)
    return scatter(rows, data, (num_segments + 1, *data.shape[1:]))[:-1]
