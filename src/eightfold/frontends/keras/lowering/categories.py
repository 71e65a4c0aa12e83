"""Layers that turn numbers into categories. Keras runs some of them in TensorFlow on any backend.

They become comparisons and lookups in vectors, which no target quantizes.
"""

from typing import Any, NoReturn

import numpy as np
from keras import layers, ops

from eightfold.arithmetic import Array
from eightfold.frontends.keras.lowering.elementwise import cast, common_type
from eightfold.frontends.keras.registry import lowers, register_lowering
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array

_MAX_LINEAR_SEARCH = 32  # More bin edges than this get a binary search.


@lowers("digitize")
def digitize(x: Tensor, bins: Any) -> Any:
    """The index of each value's bin among the ascending `bins`. NaN goes in the last bin."""
    edges = as_array(bins)
    if (np.diff(edges) < 0).any():
        raise Untraceable("its bin boundaries do not rise")
    dtype = "float32" if common_type(x, edges) == "float32" else "int64"
    x, edges = cast(x, dtype), edges.astype(dtype)
    if not len(edges):
        return ops.zeros_like(x, "int32")
    if len(edges) <= _MAX_LINEAR_SEARCH:
        return len(edges) - ops.sum(ops.less(ops.expand_dims(x, -1), edges), axis=-1)
    # Binary search: each step tests a block's last edge, in a table padded to a power of two.
    steps = [1 << bit for bit in reversed(range(len(edges).bit_length()))]
    table = x.builder.constant(np.pad(edges, (1, 2 * steps[0] - len(edges) - 1), "edge"))
    count: Any = np.int32(0)
    for step in steps:
        further = count + np.int32(step)
        count = ops.where(ops.less(x, ops.take(table, further, axis=0)), count, further)
    return ops.minimum(count, len(edges))


@lowers("multi_hot")
def multi_hot(x: Tensor, num_classes: int, axis: int = -1, dtype: Any = None, **_: Any) -> Tensor:
    return cast(ops.max(ops.one_hot(x, num_classes, axis), axis=min(1, x.ndim - 1)), dtype)


def _encoded(indices: Any, mode: str, depth: int, dtype: Any, weights: Any = None) -> Any:
    """Encode indices in one of Keras's output modes. Out-of-range indices are ignored."""
    if mode == "int":
        return cast(indices, dtype)
    if mode == "multi_hot":
        return multi_hot(indices, depth, dtype=dtype)
    if mode == "one_hot":
        is_column = indices.ndim > 1 and indices.shape[-1] == 1
        flat = ops.reshape(indices, indices.shape[:-1]) if is_column else indices
        return ops.one_hot(flat, depth, dtype=dtype)
    hits = ops.one_hot(indices, depth, dtype=dtype if weights is None else "float32")
    if weights is not None:
        hits = hits * ops.expand_dims(weights, -1)
    return ops.sum(hits, axis=min(1, indices.ndim - 1))


@register_lowering(layers.CategoryEncoding)
def category_encoding(layer: Any, inputs: Any, count_weights: Any = None) -> Any:
    return _encoded(inputs, layer.output_mode, layer.num_tokens, layer.dtype, count_weights)


@register_lowering(layers.Discretization)
def discretization(layer: Any, inputs: Tensor) -> Any:
    if layer.bin_boundaries is None:
        raise Untraceable("it has no bin boundaries yet. Call its `adapt` first")
    edges, dtype = layer.bin_boundaries, getattr(layer, "output_dtype", layer.compute_dtype)
    return _encoded(digitize(inputs, edges), layer.output_mode, len(edges) + 1, dtype)


@register_lowering(layers.IntegerLookup)
def integer_lookup(layer: Any, inputs: Tensor) -> Any:
    x, mode = ops.cast(inputs, "int64"), layer.output_mode
    vocabulary = np.array(layer.get_vocabulary(), np.int64)
    if layer.invert:
        is_known = ops.logical_and(x >= 0, x < len(vocabulary))
        table = np.append(vocabulary, layer.oov_token)
        return ops.take(table, ops.where(is_known, x, len(vocabulary)), axis=0)
    has_mask = layer.mask_token is not None
    first_bucket = int(has_mask and mode == "int")
    first_token = first_bucket + layer.num_oov_indices
    tokens = vocabulary[first_token:]
    indices = _look_up_token_indices(x, tokens, first_token, _unknown_index(layer, x, first_bucket))
    if has_mask:
        indices = ops.where(x == np.int64(layer.mask_token), first_bucket - 1, indices)
    depth = layer.max_tokens if layer.pad_to_max_tokens else len(vocabulary)
    if mode == "tf_idf":
        return _encoded(indices, "count", depth, "float32") * as_array(layer.idf_weights_const)
    return _encoded(indices, mode, depth, "int64")


def _unknown_index(layer: Any, x: Tensor, first_bucket: int) -> Any:
    """The index for unknown tokens; -1 if there is no bucket, as ONNX cannot raise an error."""
    if layer.num_oov_indices < 2:
        return first_bucket if layer.num_oov_indices else -1
    if getattr(layer, "oov_method", "floormod") != "floormod":
        raise Untraceable(
            "it hashes unknown numbers as text, which ONNX cannot do. Use oov_method='floormod'"
        )
    return x % layer.num_oov_indices + first_bucket


def _look_up_token_indices(x: Any, tokens: Array, first_index: int, unknown: Any) -> Any:
    if not len(tokens):
        raise Untraceable("it has no vocabulary yet. Call its `adapt` first")
    order = np.argsort(tokens)
    nearest = digitize(x, tokens[order][1:])
    is_known = x == ops.take(tokens[order], nearest, axis=0)
    return ops.where(is_known, ops.take(order + first_index, nearest, axis=0), unknown)


def hashing(layer: Any, inputs: Any) -> NoReturn:
    raise Untraceable("it hashes numbers as text, which ONNX cannot do")


register_lowering(layers.Hashing, hashing)
register_lowering(layers.HashedCrossing, hashing)
