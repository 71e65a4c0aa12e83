"""Finds a model's padding masks, and takes the padding out of its tensors."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.mask_tracing import attended, token_sources, trace
from eightfold.data import Dataset
from eightfold.graph.attention import HIDING_SCORE
from eightfold.graph.editing import name_of, values_by_name
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.input_uses import dims_of, is_additive_mask

_log = logging.getLogger(__name__)

_BINARY, _ADDITIVE = (0.0, 1.0), (0.0, -1e9)
_PADDING_NAME = re.compile(r"^(?=.*mask)(?=.*(attention|attn|pad|input))|^mask$", re.IGNORECASE)
# Enough to meet both a padded sample and a full one, without a whole further pass over the data.
_BATCHES_TO_READ = 64


@dataclass(frozen=True)
class Sense:
    """A mask's value at padding, and the evidence for it. Negative means any very low value."""

    padding: float
    evidence: str

    def tokens(self, mask: Array) -> Array:
        """A (batch, tokens) array, true at real tokens. A key is padding if no query sees it."""
        real = mask > HIDING_SCORE if self.padding < 0 else mask != self.padding
        if real.ndim == 3 and real.shape[2] == 1:
            return np.asarray(real[..., 0])
        return np.asarray(real.any(axis=tuple(range(1, real.ndim - 1))))


@dataclass(frozen=True)
class Mask:
    """A padding mask over the inputs in `covers`. The inputs in `newest` follow a KV cache."""

    tensor: str
    sense: Sense
    covers: frozenset[str] | None = None
    newest: frozenset[str] = frozenset()


class Masks:
    """A graph's padding masks. `senses` caches each mask's padding value, by input name."""

    def __init__(
        self, graph: FloatGraph, dataset: Dataset, senses: dict[str, Sense | None]
    ) -> None:
        candidates = list(filter(_may_be_mask, graph.graph.inputs))
        for value in candidates:
            if value.name not in senses:
                senses[name_of(value)] = _infer_padding_value(graph.graph, value, dataset)
        found = {value: sense for value in candidates if (sense := senses[name_of(value)])}
        self.sources = token_sources(graph.graph, set(map(name_of, found))) if found else {}
        self.masks = [self._mask(graph.graph, value, sense) for value, sense in found.items()]
        if graph.token_ids and graph.token_ids in values_by_name(graph.graph):
            self.masks = [Mask(graph.token_ids, Sense(0, "the model declares it"))]
        self.has_time_major = bool(found) and (
            _has_time_major_input(dataset)
            or any(_swaps_batch_and_time(node) for node in graph.graph)
        )

    @property
    def tensors(self) -> list[str]:
        """The tensors that `Padding` reads. All are inputs, except perhaps Keras's token ids."""
        return [mask.tensor for mask in self.masks]

    def _mask(self, graph: ir.Graph, value: ir.Value, sense: Sense) -> Mask:
        softmaxes = trace(graph, value, _ADDITIVE if sense.padding < 0 else _BINARY).softmaxes
        covers = frozenset[str]().union(*(attended(node, self.sources) for node in softmaxes))
        queries = (self.sources[name_of(node.outputs[0])] for node in softmaxes)
        newest = covers & frozenset[str]().union(*queries)
        return Mask(name_of(value), sense, covers or _inputs_with_mask_length(value, graph), newest)


class Padding:
    """The padded positions of one batch. `feeds` has the model's inputs and `masks.tensors`."""

    def __init__(self, masks: Masks, feeds: Mapping[str, Array]) -> None:
        self._masks, self._shapes = masks, {name: np.shape(x) for name, x in feeds.items()}
        given = (mask for mask in masks.masks if np.ndim(feeds.get(mask.tensor, 0)) > 1)
        self._tokens = {mask: mask.sense.tokens(feeds[mask.tensor]) for mask in given}

    def removed(self, tensor: Array, name: str | None = None) -> Array:
        """The rows of `tensor` that are not padding, joined as one sample.

        Without its `name` in the float graph, only its shape tells which mask it is under.
        """
        if (real := self._real_token_mask_for(tensor.shape, name)) is None or real.all():
            return tensor
        if tensor.ndim == 2:
            return np.asarray(tensor[real.ravel()])
        batch_major = tensor if tensor.shape[:2] == real.shape else tensor.swapaxes(0, 1)
        return np.asarray(batch_major[real][None])

    def outputs(self, outputs: Sequence[Any]) -> list[Any]:
        """A model's outputs, with padding removed from each that has a vector per token."""
        return [self.removed(x) if getattr(x, "ndim", 0) == 3 else x for x in outputs]

    def in_output(self, output: Array) -> Array | None:
        """The mask of real tokens over an output's first two axes, if the output is per token."""
        is_classes = output.ndim == 2 and output.dtype.kind != "f"
        shape = (*output.shape, 1) if is_classes else output.shape
        real = self._real_token_mask_for(shape, None) if len(shape) == 3 else None
        if real is None or real.all():
            return None
        return real if real.shape == shape[:2] else real.T

    def tokens_per_sample(self, tensor: Array, name: str) -> Array | None:
        real = self._real_token_mask_for(tensor.shape, name)
        return None if real is None or real.all() else real.sum(axis=1)

    def _real_token_mask_for(self, shape: tuple[int, ...], name: str | None) -> Array | None:
        """The real tokens by the one mask that fits `shape`. `None` if none or several fit."""
        sources = self._masks.sources.get(name or "")
        fitting = [
            real
            for mask in self._tokens
            if mask.covers is None or sources is None or (sources and sources <= mask.covers)
            for real in self._full_and_new_token_masks(mask, sources)
            if self._shape_matches_mask(shape, real.shape)
        ]
        return fitting[0] if len(fitting) == 1 and fitting[0].any() else None

    def _full_and_new_token_masks(self, mask: Mask, sources: frozenset[str] | None) -> list[Array]:
        """The whole token mask, and its tail for the new tokens if a KV cache precedes them."""
        real = self._tokens[mask]
        if sources is not None and not sources <= mask.newest:
            return [real]
        caches = (mask.covers or frozenset()) - mask.newest
        cached = {size for name in caches for size in self._shapes[name]}
        new = {size for name in mask.newest for size in self._shapes[name][1:2]}
        length = real.shape[1]
        return [real, *(real[:, -n:] for n in new if 0 < n < length and length - n in cached)]

    def _shape_matches_mask(self, shape: tuple[int, ...], mask: tuple[int, ...]) -> bool:
        if not self._masks.has_time_major:
            is_flat = len(shape) == 2 and shape[0] == mask[0] * mask[1]
            return is_flat or (len(shape) == 3 and shape[:2] == mask)
        return len(shape) == 3 and mask[0] != mask[1] and shape[:2] in (mask, mask[::-1])


def _may_be_mask(value: ir.Value) -> bool:
    """Whether an input's shape could be a padding mask's. A square causal mask is not one."""
    dims = dims_of(value) or ()
    return 2 <= len(dims) <= 4 and not (len(dims) == 2 and dims[0] and dims[0] == dims[1])


def _infer_padding_value(graph: ir.Graph, value: ir.Value, dataset: Dataset) -> Sense | None:
    name = name_of(value)
    use, is_named = trace(graph, value, _BINARY), _PADDING_NAME.search(name)
    hidden = use.hidden
    if not hidden and is_additive_mask(value):
        hidden = trace(graph, value, _ADDITIVE).hidden & {_ADDITIVE[1]}
    sense = None
    if len(hidden) == 1:
        sense = Sense(min(hidden), "the graph hides those tokens from a softmax")
    elif not hidden and is_named and len(dims_of(value) or ()) == 2:
        if len(use.zeroed) == 1:
            sense = Sense(min(use.zeroed), "the graph multiplies those tokens by zero")
        elif not use.zeroed:
            sense = _padding_value_from_data(name, dataset)
    if sense:
        shown = "a large negative value" if sense.padding < 0 else f"{sense.padding:g}"
        _log.info("The mask %r is %s at padding: %s", name, shown, sense.evidence)
    elif is_named:
        _log.info("Nothing shows where %r marks padding, so no token is left out", name)
    return sense


def _padding_value_from_data(name: str, dataset: Dataset) -> Sense | None:
    """Infer a mask's padding value from the data: a uniform row must be all real tokens."""
    full, first, values = set(), set(), set()
    for batch in islice(dataset, _BATCHES_TO_READ):
        if (mask := batch.feeds[name]).size:
            full.update(mask[(mask == mask[:, :1]).all(axis=1), 0].tolist())
            first.update(mask[:, 0].tolist())
            values.update(np.unique(mask)[:3].tolist())
    if not values <= set(_BINARY):
        return None
    if len(full) == 1 and name.lower() != "mask":  # A plain mask may be all zeros.
        return Sense(1 - full.pop(), "the data has samples that are wholly the other value")
    if first == {1} and "attention" in name.lower():
        return Sense(0, "that is the custom for its name, and every sample starts with 1")
    return None


def _inputs_with_mask_length(mask: ir.Value, graph: ir.Graph) -> frozenset[str] | None:
    """The inputs that may have the mask's length, or `None` if no input declares that length."""
    length = (dims_of(mask) or (None,))[-1]
    others = {name_of(v): dims_of(v) or () for v in graph.inputs if v is not mask}
    same = {name for name, dims in others.items() if length and length in dims[:2]}
    return frozenset(same | {n for n, dims in others.items() if len(dims) < 2}) if same else None


def _has_time_major_input(dataset: Dataset) -> bool:
    axes = dataset.axes.inputs
    return any(
        axes.get(spec.name) == 1 and len(spec.shape or ()) <= 3 and spec.size(0) not in (1, 2)
        for spec in dataset.inputs
    )


def _swaps_batch_and_time(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", ())) == [1, 0, 2]
