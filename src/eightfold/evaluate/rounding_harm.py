"""The harm at a model's output of rounding one layer's weights, for every layer.

A small model is run once for each layer. A deep one repeats a few kinds of layer, so it is run once
for each kind and once for each band of depth, with all of those layers rounded. Harms add up, so
these are the margins of a table, which iterative proportional fitting (Deming and Stephan, 1940)
fills in as harm = a[kind] * b[band].
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.calibration.holdout import RowSample
from eightfold.calibration.masks import Padding
from eightfold.data import Batch
from eightfold.evaluate import verdicts
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.output_roles import vocabulary_sizes
from eightfold.graph.editing import name_of, operand, operator_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Session
from eightfold.graph.weights import Weights
from eightfold.progress import track

_MOST_BANDS = 32
# The harm is a mean over calls, or over tokens. This many rank layers, whose harms differ tenfold.
_CALLS, _TOKENS = 16, 256
_FITTING_ROUNDS = 20


def rounding_harms(
    graph: FloatGraph,
    calibration: Calibration,
    units: Sequence[Sequence[Weights]],
    rounded: Mapping[Weights, Callable[[], Array]],
) -> list[float]:
    """The harm of giving each unit's layers their `rounded` weights. At 1, a file becomes lossy."""
    probe = _Probe(graph, calibration, rounded)
    partitions = _partitions(units)
    groups = list(dict.fromkeys(chain(*partitions)))
    measured = {
        group: probe.harm(layer for at in group for layer in units[at])
        for group in track(groups, "Measuring layers")
    }
    harms = np.ones(len(units))
    for group in chain(*partitions * _FITTING_ROUNDS):
        harms[[*group]] *= max(measured[group], 1e-20) / harms[[*group]].sum()
    return [float(harm) for harm in harms]


def _partitions(units: Sequence[Sequence[Weights]]) -> list[list[tuple[int, ...]]]:
    """The units' indices by band and by kind, or each alone if that takes few more runs."""
    kinds = _grouped(_kind(unit[0]) for unit in units)
    alone = [group for group in kinds if len(group) == 1]
    repeated = sorted(at for group in kinds if len(group) > 1 for at in group)
    # Each band should hold one layer of each kind, as a transformer's block does.
    counts = Counter(len(group) for group in kinds for _ in group if len(group) > 1)
    bands = min(max(counts, key=counts.__getitem__, default=1), _MOST_BANDS)
    if 2 * (len(kinds) + bands) > len(units):
        return [[(at,) for at in range(len(units))]]
    return [[(*map(int, band),) for band in np.array_split(repeated, bands)] + alone, kinds]


def _grouped(keys: Iterable[Hashable]) -> list[tuple[int, ...]]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return [tuple(group) for group in groups.values()]


def _kind(weights: Weights) -> Hashable:
    """What a layer has in common with its counterparts in the other blocks of a model."""
    node, source = weights.node, operand(weights.node)
    siblings = [x for x in source.consumers() if x.op_type == node.op_type]
    return node.op_type, weights.shape, len(siblings), siblings.index(node)


class _Probe:
    """Runs the float graph with its weights as inputs, so that one session serves every run."""

    def __init__(
        self,
        graph: FloatGraph,
        calibration: Calibration,
        rounded: Mapping[Weights, Callable[[], Array]],
    ) -> None:
        self._model, self._masks, self._rounded = graph.model, calibration.masks(graph), rounded
        self._exact = {name_of(x.value): np.ascontiguousarray(x.array) for x in rounded}
        model = graph.model.clone()
        for name in self._exact:
            value = model.graph.initializers.pop(name)
            value.const_value = None
            model.graph.inputs.append(value)
        self._run = Session(repeatable(model))
        self._expected: list[tuple[Batch, list[Array]]] = []
        self._logits: int | None = None
        assert calibration.dataset is not None
        split, tokens = calibration.split, 0
        for call in (split.fitted if split else RowSample.of(calibration.dataset).rows()).calls():
            outputs = self._run(call.feeds | self._exact)
            self._expected.append((call, outputs))
            self._logits = self._next_token_output(outputs)
            if self._logits is not None:
                tokens += len(self._token_logits(call, outputs))
            if len(self._expected) == _CALLS or tokens >= _TOKENS:
                break

    def harm(self, layers: Iterable[Weights]) -> float:
        weights = self._exact | {name_of(x.value): self._rounded[x]() for x in layers}
        runs = ((call, x, self._run(call.feeds | weights)) for call, x in self._expected)
        if self._logits is not None:
            divergences = [
                _kl_divergences(self._token_logits(call, a), self._token_logits(call, b))
                for call, a, b in runs
            ]
            harm = float(np.concatenate(divergences).mean()) / verdicts.NEXT_TOKEN.good
        else:
            fidelity = Fidelity.of(self._model, self._masks)
            for call, expected, actual in runs:
                fidelity.add(expected, actual, None, call)
            harm = 10 ** (-fidelity.sqnr / 10) / verdicts.SIGNAL.good
        # Outputs that overflow, or change their length, are as harmed as can be.
        return harm if math.isfinite(harm) else 1e6

    def _next_token_output(self, outputs: Sequence[Array]) -> int | None:
        sizes = vocabulary_sizes(self._model)
        for index, (value, x) in enumerate(zip(self._model.graph.outputs, outputs, strict=True)):
            is_scores = isinstance(x, np.ndarray) and x.ndim in (2, 3) and x.dtype.kind == "f"
            if is_scores and x.shape[-1] in sizes and operator_of(value.producer()) != "Softmax":
                return index
        return None

    def _token_logits(self, call: Batch, outputs: Sequence[Array]) -> Array:
        assert self._logits is not None
        logits = outputs[self._logits]
        real = Padding(self._masks, call.feeds).in_output(logits)
        return logits.reshape(-1, logits.shape[-1]) if real is None else logits[real]


def _kl_divergences(expected: Array, actual: Array) -> Array:
    """Each row's KL divergence, to the second order: half the variance of the logits' error.

    Unlike the exact sum, that is precise in float32 for the small error of one layer.
    """
    with np.errstate(invalid="ignore"):
        p, error = np.exp(expected - expected.max(axis=1, keepdims=True)), actual - expected
    p /= p.sum(axis=1, keepdims=True)
    error[p == 0] = 0  # A masked token's logit is infinite in both.
    error -= np.einsum("ij,ij->i", p, error)[:, None]
    return np.asarray(np.einsum("ij,ij,ij->i", p, error, error) / 2)
