"""The streaming calibration pass: gathers statistics with and without the held-out samples."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.calibration.data_checks import DataChecks
from eightfold.calibration.holdout import Rows, RowSample, Split, is_held_out
from eightfold.calibration.masks import Masks, Padding, Sense
from eightfold.calibration.similarity import Signer, rows_by_sample
from eightfold.data import Batch, Dataset
from eightfold.errors import DataError
from eightfold.graph.attention import Attention, by_token
from eightfold.graph.curves import layout_of
from eightfold.graph.editing import is_constant, is_float, name_of, operand, values_by_name
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Session
from eightfold.graph.storage import origin_of
from eightfold.graph.weights import Weights, matrix_rows, windows
from eightfold.plan import Plan
from eightfold.progress import track
from eightfold.statistics import Extremes, Histogram, Moments, Statistics, accumulate

_NAMES = (
    "tensors",
    "histograms",
    "layers",
    "planes",
    "attention",
)  # The Watchlist fields that hold names.

Seen = tuple[dict[str, Array], dict[str, Array | None]]
"""Unpadded tensors by name, and for each padded tensor the token count of each sample."""


@dataclass
class Calibration:
    """The calibration data, with its hold-out split and its padding masks once those are known.

    Attributes:
        dataset: `None` for a config that needs no data, or when statistics stand in for it.
        split: The rows that the first pass kept, in folds.
        only: The rows to stream in place of the dataset.
    """

    dataset: Dataset | None = None
    split: Split | None = None
    only: Rows | None = None
    _senses: dict[str, Sense | None] = field(default_factory=dict)

    def masks(self, graph: FloatGraph) -> Masks:
        """The graph's padding masks. A mask's padding value is decided once, for all graphs."""
        assert self.dataset is not None
        return Masks(graph, self.dataset, self._senses)

    def without_held_out(self) -> Calibration:
        assert self.split is not None
        return replace(self, only=self.split.fitted)

    def stream(
        self, graph: FloatGraph, tensors: Sequence[str], description: str
    ) -> Iterator[tuple[Batch, dict[str, Array]]]:
        """Each batch with the values of `tensors`. Sequences come joined, without padding."""
        assert self.dataset is not None
        read = self.reader(graph, tensors)
        batches = self.dataset.tracked(description)
        if self.only:
            batches = track(self.only.batches(), description)
        for batch in batches:
            yield batch, read(batch)[0]

    def reader(
        self, graph: FloatGraph, tensors: Sequence[str], attention: Sequence[Attention] = ()
    ) -> Callable[[Batch], Seen]:
        """Load the graph, and return a function that gives the values of `tensors` for a batch.

        It gives the operands of the `attention` too, by token, under their keys.
        """
        values, masks = values_by_name(graph.graph), self.masks(graph)
        operands = [name_of(value) for each in attention for value in each.operands]
        wanted = dict.fromkeys([*tensors, *operands, *masks.tensors])
        inner = [name for name in wanted if values[name].producer()]
        session = Session(repeatable(graph.model), inner, lean=True) if inner else None

        def read(batch: Batch) -> Seen:
            outputs = session(batch.feeds) if session else ()
            seen = batch.feeds | dict(zip(inner, outputs, strict=True))
            padding = Padding(masks, {x: seen[x] for x in (*batch.feeds, *masks.tensors)})
            padded = {name: (seen[name], name) for name in tensors}
            for each in attention:
                padded |= _operands_by_token(each, seen)
            lengths = {key: padding.tokens_per_sample(*x) for key, x in padded.items()}
            return {key: padding.removed(*x) for key, x in padded.items()}, lengths

        return read


def _operands_by_token(
    attention: Attention, seen: Mapping[str, Array]
) -> dict[str, tuple[Array, str]]:
    """By key, each operand as (batch, tokens, channels) with its name, if the heads are known."""
    names = [*map(name_of, attention.operands)]
    heads = attention.heads(seen[names[2]].shape)
    if heads is None or len({seen[x].shape[:-2] for x in names}) > 1 or not seen[names[0]].size:
        return {}
    operands = zip(attention.operand_keys, names, (False, True, False), strict=True)
    return {key: (by_token(seen[x], heads, is_keys), x) for key, x, is_keys in operands}


@dataclass(frozen=True)
class Watchlist:
    """The tensors to collect extremes and histograms for, and the layers to collect moments for.

    A tensor that is not `required` may hold infinities, and is refused only when it is used.
    With `channels`, convolutions get the range and the energy of each input channel as well.
    The `planes` are the tensors that get those for each channel of their own. `attention`
    names the first product of each attention whose operands get moments.
    The runtime also gives out the `exposed` tensors. That decides what it fuses, and so the last
    bits of every value.
    """

    tensors: Collection[str] = ()
    histograms: Collection[str] = ()
    layers: Collection[str] = ()
    required: bool = True
    channels: bool = False
    exposed: frozenset[str] = frozenset()
    planes: Collection[str] = ()
    attention: Collection[str] = ()

    @classmethod
    def for_plan(cls, plan: Plan) -> Watchlist:
        """The watchlist of the tensors that the plan's static activation quanters need."""
        sites = [s for s in plan.sites if s.kind != "weight" and s.quanter and not s.format.dynamic]
        histograms = {s.tensor for s in sites if s.quanter and s.quanter.needs_histogram}
        return cls({site.tensor for site in sites}, histograms)

    def __or__(self, other: Watchlist) -> Watchlist:
        joined: dict[str, Any] = {x: {*getattr(self, x), *getattr(other, x)} for x in _NAMES}
        return replace(self, **joined, channels=self.channels or other.channels)

    def covers(self, other: Watchlist) -> bool:
        """Whether this watchlist's statistics hold all that `other` asks for, bit for bit."""
        has_all = all(set(getattr(self, x)).issuperset(getattr(other, x)) for x in _NAMES)
        return has_all and self.channels >= other.channels and self.exposed == other.exposed

    @classmethod
    def everything(cls, graph: FloatGraph) -> Watchlist:
        values = values_by_name(graph.graph).items()
        tensors = {name for name, value in values if is_float(value) and not is_constant(value)}
        layers = {name_of(node) for node in graph.graph}
        planes = {name for name, value in values if name in tensors and layout_of(value)}
        is_convolutional = any(node.op_type == "Conv" for node in graph.graph)
        planes = planes if is_convolutional else set()
        return cls(tensors, tensors, layers, required=False, channels=True, planes=planes)


@dataclass(frozen=True)
class Collected:
    """The statistics of all the data, and the statistics without the held-out samples, if any."""

    whole: Statistics
    fitted: Statistics | None = None


def collect(
    graph: FloatGraph, calibration: Calibration, watch: Watchlist, fingerprint: str = ""
) -> Collected:
    """Collect statistics in one pass, or in two if the data holds near-duplicate samples."""
    assert calibration.dataset is not None
    fitted, held_out = (_Collector(graph, watch, fingerprint) for _ in range(2))
    tensors = [x for x in values_by_name(graph.graph) if x in fitted.tensors or x in watch.exposed]
    read = calibration.reader(graph, tensors, fitted.attention)
    signer = Signer(graph, fitted.tensors)
    checks, sample = DataChecks(graph, watch.tensors), RowSample()
    is_first, in_order = calibration.split is None, dict[str, Extremes]()
    for number, batch in enumerate(calibration.dataset.tracked("Calibrating")):
        seen, tokens = read(batch)
        checks.add(batch)
        collector = held_out if is_held_out(number) else fitted
        # A moving average needs the batches' extremes in their order.
        for name, extremes in collector.add(batch, number, seen, tokens).items():
            accumulate(in_order, name, extremes)
        if is_first:
            size = sum(values.nbytes for values in seen.values())
            sample.add(batch, partial(signer.signatures, batch, seen, tokens), size)
        seen.clear()
    split = calibration.split = calibration.split or sample.split()
    folds = [fitted.finish(), held_out.finish()]
    in_order = checks.uniform_inputs() | in_order
    whole = replace(folds[0].merge(folds[1]), extremes=in_order, distinct=split.distinct)
    checks.warn(split.warning)
    if not (fitted.tensors and split.held_out):
        return Collected(whole)
    # A loader may shuffle, so the split by batch number holds only in the first pass.
    if is_first and split.by_batch:
        return Collected(whole, _with_full_sample_counts(folds[0], whole))
    folds = []
    for rows in split.folds:
        collector = _Collector(graph, watch, fingerprint)
        for number, batch in enumerate(rows.batches()):
            collector.add(batch, number, *read(batch))
        folds.append(collector.finish())
    fitted_folds = [fold for number, fold in enumerate(folds) if not is_held_out(number)]
    trial = fitted_folds[0].merge(*fitted_folds[1:])
    if split.is_mostly_copies:
        whole, trial = _with_gaps_between(folds, whole), _with_gaps_between(fitted_folds, trial)
    return Collected(whole, _with_full_sample_counts(trial, whole))


def _with_gaps_between(folds: Sequence[Statistics], statistics: Statistics) -> Statistics:
    """`statistics`, with each channel's gap to its second extreme measured between folds."""
    first, *others = (fold.as_one_sample() for fold in folds)
    return statistics.with_gaps_of(first.merge(*others))


def _with_full_sample_counts(fitted: Statistics, whole: Statistics) -> Statistics:
    """`fitted` with the sample counts of all the data, so the passes act as for the real file.

    A branch that only held-out samples take keeps their statistics, or it would have none.
    """
    return replace(
        fitted,
        samples=whole.samples,
        distinct=whole.distinct,
        extremes=whole.extremes | fitted.extremes,
        histograms=whole.histograms | fitted.histograms,
    )


class _Collector:
    """Gathers the statistics of some of the batches."""

    def __init__(self, graph: FloatGraph, watch: Watchlist, fingerprint: str) -> None:
        self._statistics, self._watch = Statistics(fingerprint), watch
        self._origin = origin_of(graph.model)
        self._layers = [
            _LayerInputs(weights, self._statistics.moments, watch.channels)
            for node in graph.graph
            if node.name in watch.layers
            and (weights := Weights.of(node))
            and node.op_type in ("Conv", "Gemm", "MatMul")
            and not is_constant(node.inputs[0])
        ]
        self.tensors = {*watch.tensors, *(layer.tensor for layer in self._layers)}
        self.attention = [
            x for x in Attention.all_in(graph.graph) if x.scores.name in watch.attention
        ]
        self._unusable: set[str] = set()

    def add(
        self, batch: Batch, number: int, seen: dict[str, Array], tokens: dict[str, Array | None]
    ) -> dict[str, Extremes]:
        """Add one batch to the statistics, and return that batch's extremes by tensor."""
        statistics, watch, unusable, found = self._statistics, self._watch, self._unusable, {}
        statistics.samples += batch.size
        for name, values in seen.items():
            if not values.size or name in unusable or name not in self.tensors:
                continue
            # Removing padding joins the first two axes, which leaves no channels to tell apart.
            is_planar = name in watch.planes and tokens[name] is None and values.ndim > 1
            extremes, planes = (
                _channel_statistics(values, batch) if is_planar else (Extremes.of(values), None)
            )
            if not np.isfinite(extremes.overall).all():
                if watch.required:
                    raise DataError(
                        f"Batch {number} (from sample {batch.first_sample}) makes the tensor "
                        f"{name!r} NaN or infinite in the float model{self._origin}. Check those "
                        "samples, their preprocessing and the weights, or keep the layers that "
                        "read it in float."
                    )
                unusable.add(name)
            found[name] = extremes
            accumulate(statistics.extremes, name, extremes)
            if planes and name not in unusable:
                accumulate(statistics.channels, name, planes)
            if name in watch.histograms and name not in unusable:
                accumulate(statistics.histograms, name, Histogram.of(values))
        for layer in self._layers:
            if seen[layer.tensor].size and layer.tensor not in unusable:
                layer.add(seen[layer.tensor], batch, tokens[layer.tensor])
        for key in (key for each in self.attention for key in each.operand_keys if key in seen):
            rows = seen[key].reshape(-1, seen[key].shape[-1])
            accumulate(statistics.moments, key, _row_moments(rows, batch, tokens[key]))
        return found

    def finish(self) -> Statistics:
        for layer in self._layers:
            layer.flush()
        return self._statistics


def _without_filler_rows(extremes: Array, batch: Batch) -> Array:
    """Drop the repeats that fill a fixed-size batch, which would count as second extremes."""
    return extremes[: batch.size] if len(extremes) == batch.filled_to else extremes


def _channel_statistics(x: Array, batch: Batch) -> tuple[Extremes, Moments]:
    """A tensor's extremes and per-channel moments, sharing the passes over its values."""
    flat, size = x.reshape(-1), x.size // (x.shape[0] * x.shape[1])
    # `reduceat` is several times faster than a reduction along a short last axis.
    starts = np.arange(0, x.size, size)
    lows, highs = (
        end.reduceat(flat, starts).reshape(len(x), -1) for end in (np.minimum, np.maximum)
    )
    planes = x.reshape(*x.shape[:2], size)
    with np.errstate(all="ignore"):  # Values that are not finite are reported by the caller.
        sums = np.einsum("ncp->nc", planes), np.einsum("ncp,ncp->nc", planes, planes)
        total, squares = (each.sum(axis=0, dtype=float) for each in sums)
    ends = _without_filler_rows(lows, batch), _without_filler_rows(highs, batch)
    moments = Moments.of(*ends, total, squares, len(x) * size)
    return Extremes.between(lows.min(axis=1), highs.max(axis=1)), moments


def _row_moments(rows: Array, batch: Batch, tokens: Array | None) -> Moments:
    total, squares = rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows)
    parts = rows_by_sample(rows, batch.filled_to or batch.size, tokens)[: batch.size]
    parts = [part for part in parts if len(part)]
    lows, highs = (np.array([end(part, 0) for part in parts]) for end in (np.min, np.max))
    return Moments.of(lows, highs, total.astype(float), squares.astype(float), len(rows))


@dataclass
class _LayerInputs:
    """Gathers one layer's moments. A convolution's `total` is by window, as (taps, channels)."""

    weights: Weights
    moments: dict[str, Moments]
    by_channel: bool
    # Cutting convolution windows is slow but linear, so it runs once, on the sum of the images.
    _summed: Array = field(default_factory=lambda: np.empty(0))
    _count: int = 0
    _channels: Moments | None = None

    @property
    def tensor(self) -> str:
        return name_of(operand(self.weights.node))

    def add(self, x: Array, batch: Batch, tokens: Array | None) -> None:
        if self.weights.node.op_type != "Conv":
            self._accumulate_moments(_row_moments(matrix_rows(self.weights, x), batch, tokens))
            return
        if self._summed.shape != x.shape[1:]:
            self.flush()
            self._summed = np.zeros(x.shape[1:], np.float32)
        self._summed += x[0] if len(x) == 1 else x.sum(axis=0)
        self._count += len(x)
        if self.by_channel:
            planes = x.reshape(*x.shape[:2], -1)
            squares = np.einsum("ncp,ncp->c", planes, planes).astype(float)
            lows, highs = (_without_filler_rows(end(planes, 2), batch) for end in (np.min, np.max))
            seen = Moments.of(lows, highs, np.empty(0), squares, x.size // x.shape[1])
            self._channels = self._channels.merge(seen) if self._channels else seen

    def flush(self) -> None:
        if self._count:
            view = windows(self.weights, self._summed[None])
            positions = view.shape[: len(self.weights.shape) - 1]
            total = view.sum(axis=tuple(range(len(positions))), dtype=float)
            none, count = np.empty(0), self._count * int(np.prod(positions))
            seen = self._channels or Moments(none, none, none, none, 1)
            squares = seen.squares * (count / seen.count)
            total = total.reshape(-1, view.shape[-1])
            self._accumulate_moments(Moments(seen.lows, seen.highs, total, squares, count))
        self._count, self._channels = 0, None

    def _accumulate_moments(self, moments: Moments) -> None:
        accumulate(self.moments, name_of(self.weights.node), moments)
