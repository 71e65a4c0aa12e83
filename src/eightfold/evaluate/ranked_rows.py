"""Outputs whose rows come in order of score, as a detector's do, are compared by matching them.

Two rows with nearly equal scores swap places under the least noise, and by position that looks
like ruin.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.evaluate.metrics import is_numeric
from eightfold.graph.editing import constant_of, input_of, subgraphs_of
from eightfold.graph.input_uses import SHAPE_READERS
from eightfold.graph.weights import Weights

# A TopK of at least this many rows still orders them after more layers, as for a detector's 300
# queries. A router's choice of two experts does not.
_FEWEST_ROWS_THROUGH_LAYERS = 16
_MOST_ROWS = 4096  # Later rows are dropped: their scores are lowest, and matching is quadratic.
# Rows match if they differ by less than this share of the spread of their columns. Unrelated rows
# differ by 1.4.
_TOLERANCE = 0.25


@dataclass(frozen=True)
class Matched:
    """Both models' outputs, reduced to the rows that match and aligned row by row.

    Attributes:
        missed: The weight of the rows that have no match, out of `weight`. Rows near the end of a
            ranking come and go, so each weighs its score, or else the inverse of its rank.
    """

    expected: list[Array]
    actual: list[Array]
    missed: float = 0
    weight: float = 0
    rows: int = 0


class RankedRows:
    """Finds the outputs of a model that hold the rows chosen by a TopK or a NonMaxSuppression."""

    def __init__(self, model: ir.Model) -> None:
        counts = _row_counts_after_ranking(model.graph)
        self._outputs = {
            index: (counts[value], value.shape)
            for index, value in enumerate(model.graph.outputs)
            if value in counts
        }

    def match(self, expected: Sequence[Array], actual: Sequence[Array]) -> Matched:
        axes = {
            index: axis
            for index, (count, shape) in self._outputs.items()
            if (axis := _ranked_row_axis(expected[index], actual[index], count, shape)) is not None
        }
        # Boxes, scores and classes in outputs of their own are columns of one table.
        tables = {i: [_as_rows(x[i], axis) for x in (expected, actual)] for i, axis in axes.items()}
        shapes = {index: [x.shape[:2] for x in pair] for index, pair in tables.items()}
        if not tables:
            return Matched(list(expected), list(actual))
        # Not simply the first, which may hold each image's count of rows.
        widest = max(tables, key=lambda index: tables[index][0].shape[2])
        joint = [index for index in tables if shapes[index] == shapes[widest]]
        wanted, found = (
            np.concatenate([tables[i][side] for i in joint], axis=2, dtype=float) for side in (0, 1)
        )
        is_label = np.concatenate(
            [np.full(tables[i][0].shape[2], expected[i].dtype.kind != "f") for i in joint]
        )
        pairs, missed, weights = zip(
            *(_match(a, b, is_label) for a, b in zip(wanted, found, strict=True)), strict=True
        )
        outputs = list(expected), list(actual)
        for index in joint:
            for side, table in enumerate(tables[index]):
                rows = [x[matched[side]] for x, matched in zip(table, pairs, strict=True)]
                outputs[side][index] = np.concatenate(rows)
        count = wanted.shape[0] * min(wanted.shape[1], _MOST_ROWS)
        return Matched(*outputs, sum(missed), sum(weights), count)


def _row_counts_after_ranking(graph: ir.Graph) -> dict[ir.Value, int | None]:
    """The values that come after a ranking, each with its count of rows if that is fixed."""
    counts: dict[ir.Value, int | None] = {}
    for node in graph:
        before = [counts[value] for value in node.inputs if value is not None and value in counts]
        # Exporters put the suppression in a branch or a loop, for when there are no boxes.
        inner = (x for body in subgraphs_of(node) for x in body.all_nodes())
        if any(x.op_type == "NonMaxSuppression" for x in (node, *inner)):
            count = None
        elif node.op_type == "TopK":
            k = constant_of(input_of(node, 1))
            count = node.attributes.get_int("k") if k is None else int(k.ravel()[0])
        elif before and node.op_type not in SHAPE_READERS:
            count = None if None in before else before[0]
            if Weights.of(node) and count is not None and count < _FEWEST_ROWS_THROUGH_LAYERS:
                continue
        else:
            continue
        counts |= dict.fromkeys(node.outputs, count)
    return counts


def _ranked_row_axis(
    expected: Array, actual: Array, count: int | None, declared: ir.Shape | None
) -> int | None:
    """The axis of an output's ranked rows, or `None` if it has none, as for a count of rows."""
    if not (is_numeric(expected) and is_numeric(actual) and expected.ndim == actual.ndim > 0):
        return None
    axes = [axis for axis, size in enumerate(expected.shape) if size != actual.shape[axis]]
    if axes:
        return axes[0] if len(axes) == 1 else None
    if count is not None:
        axes = [axis for axis, size in enumerate(expected.shape) if size == count > 1]
    elif declared is not None and len(declared) == expected.ndim:
        axes = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
    if count is None and not axes:  # Rows follow a batch axis or stand first, before the columns.
        return 1 if expected.ndim > 2 or expected.shape[:-1] == (1,) else 0
    # Where two axes could be the rows, the first is the batch, unless the second is the columns.
    is_table = count is None and expected.ndim == 2 and len(expected) > 1
    later = [axis for axis in axes if axis and not (is_table and 0 in axes)]
    return next(iter(later or axes), None)


def _as_rows(output: Array, axis: int) -> Array:
    """An output as (samples, rows, columns). Rows on the first axis count as one sample."""
    table = np.moveaxis(output, axis, 1) if axis else output[None]
    columns = int(np.prod(table.shape[2:]))
    return table.reshape(*table.shape[:2], columns)


def _match(wanted: Array, found: Array, is_label: Array) -> tuple[Array, float, float]:
    """Match rows greedily, best first. Returns the pairs, the missed weight and the total."""
    wanted, found = (np.nan_to_num(x, posinf=0, neginf=0) for x in (wanted, found))
    orders, score = [np.arange(len(x)) for x in (wanted, found)], None
    if _has_class_then_score(np.concatenate([wanted, found])[:, ~is_label]):
        label, score = np.flatnonzero(~is_label)[:2]
        is_label = is_label | (np.arange(len(is_label)) == label)
        orders = [np.argsort(-x[:, score], kind="stable") for x in (wanted, found)]
    wanted, found = wanted[orders[0][:_MOST_ROWS]], found[orders[1][:_MOST_ROWS]]
    pairs = []
    if len(wanted) and len(found):
        # Floor the spread, since one row or nearly equal scores would give almost none.
        spread = np.maximum(wanted.std(axis=0), np.abs(wanted).max(axis=0) / 4) + 1e-30
        is_free = np.ones(len(found), bool)
        values = np.ascontiguousarray(found[:, ~is_label] / spread[~is_label], np.float32)
        for index, row in enumerate(wanted):
            distances = np.square(values - (row / spread)[~is_label].astype(np.float32)).sum(axis=1)
            is_allowed = is_free & (found[:, is_label] == row[is_label]).all(axis=1)
            nearest = int(np.where(is_allowed, distances, np.inf).argmin())
            if is_allowed[nearest] and distances[nearest] <= _TOLERANCE**2 * values.shape[1]:
                is_free[nearest] = False
                pairs.append((index, nearest))
    matched = np.array(pairs, int).reshape(-1, 2).T
    weights, others = (
        _weights(x[:, ~is_label]) if score is None else x[:, score] for x in (wanted, found)
    )
    # Rows beyond float's count are false detections.
    invented = others[len(wanted) :].sum()
    missed = weights.sum() - weights[matched[0]].sum() + invented
    unsorted = np.array([order[rows] for order, rows in zip(orders, matched, strict=True)])
    return unsorted, float(missed), float(weights.sum() + invented)


def _has_class_then_score(rows: Array) -> bool:
    """Whether rows are a class, a score and a box, as Paddle's are. Those come class by class."""
    if rows.shape[1] != 6:
        return False
    labels, scores = rows[:, 0], rows[:, 1]
    return bool(((labels == labels.round()) & (scores > 0) & (scores <= 1)).all())


def _weights(rows: Array) -> Array:
    """Each row's weight: its score if a column holds descending probabilities, else 1 / rank."""
    if len(rows) > 1:
        falls = (np.diff(rows, axis=0) <= 0).all(axis=0) & (rows[0] > rows[-1])
        for column in np.flatnonzero(falls & (rows[0] <= 1) & (rows[-1] >= 0))[:1]:
            return np.asarray(rows[:, column])
    return 1 / np.arange(1, len(rows) + 1)
