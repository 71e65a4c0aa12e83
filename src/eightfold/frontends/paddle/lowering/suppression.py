"""Lowers non-maximum suppression: take each class's candidates, thin them out, and keep the best.

The result has a row of (class, score, left, top, right, bottom) for each detection, image after
image. With it come each row's index among the boxes, and each image's count of rows.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.frontends.paddle.lowering.builder import (
    INT64,
    Attributes,
    Builder,
    Unsupported,
    lengths,
    lowers,
    rank,
)
from eightfold.frontends.paddle.lowering.detection import image_of_each_region

SUPPRESSIONS = ("matrix_nms", "multiclass_nms3")
_DROPPED = -1e30  # The score of a box that is out of the running.


class _Candidates:
    """The best boxes of each class in each image, in falling order of score.

    A *group* is one class in one image. All groups are as long as the longest, and end in boxes
    whose score is `_DROPPED`.

    Attributes:
        scores: With the axes (group, candidate).
        boxes: With the axes (group, candidate, 4).
    """

    def __init__(self, b: Builder, a: Attributes, boxes: ir.Value, scores: ir.Value, counts: Any):
        if lengths(boxes)[-1] not in (4, None):
            raise Unsupported("its boxes are polygons", "Suppress them outside the model")
        self._b, self._most = b, a["keep_top_k"]
        self._classes = b.length(scores, 1)
        labels = b.unsqueeze(b.emit("Range", 0, self._classes, 1), [1])
        if rank(scores) == 3:  # An image's classes share its boxes.
            images = b.unsqueeze(b.emit("Range", 0, b.length(scores, 0), 1), [1, 2])
            step, first = b.constant(1), b.emit("Mul", images, b.length(scores, 2))
        else:  # After a region proposal, each region has a box for each class.
            images = b.unsqueeze(b.emit("Range", 0, b.emit("Size", counts or scores), 1), [1, 2])
            is_own = b.emit("Equal", images, image_of_each_region(b, scores, counts))
            scores = b.emit("Where", is_own, b.transpose(scores, [1, 0]), _DROPPED)
            step, first = self._classes, labels
        if a["background_label"] >= 0:
            is_background = b.emit("Equal", labels, a["background_label"])
            scores = b.emit("Where", is_background, _DROPPED, scores)
        count = b.emit("ReduceMax", _count_above(b, scores, a["score_threshold"]), keepdims=0)
        count = b.emit("Min", b.emit("Max", count, 1), b.length(scores, 2))
        if a["nms_top_k"] >= 0:
            count = b.emit("Min", count, a["nms_top_k"])
        scores, order = b.several(2, "TopK", scores, b.unsqueeze(count, [0]))
        self._shape = b.emit("Shape", scores)
        indices = b.emit("Add", b.emit("Mul", order, step), first)
        self._indices = b.emit("Flatten", indices, axis=2)
        self._all_boxes = b.emit("Flatten", boxes, axis=2)
        self.boxes = b.emit("Gather", self._all_boxes, self._indices)
        self.scores = _drop_up_to(b, b.emit("Flatten", scores, axis=2), a["score_threshold"])

    def detections(self, scores: ir.Value, order: str) -> tuple[ir.Value, ...]:
        """The operator's results, given the candidates' final scores.

        Args:
            order: Of each image's rows: by `score`, by `class` and then score, or by class and
                then `region`.
        """
        b = self._b
        scores = b.emit("Flatten", b.emit("Reshape", scores, self._shape, allowzero=1), axis=1)
        length = b.length(scores, 1)
        count = length if self._most < 0 else b.emit("Min", length, self._most)
        best, places = b.several(2, "TopK", scores, b.unsqueeze(count, [0]))
        starts = b.unsqueeze(b.emit("Range", 0, b.length(scores, 0), 1), [1])
        places = b.emit("Add", places, b.emit("Mul", starts, length))
        kept = b.emit("NonZero", b.emit("Greater", best, _DROPPED))
        places = b.emit("GatherND", places, b.transpose(kept, [1, 0]))

        def at(table: ir.Value) -> ir.Value:
            return b.emit("Gather", b.emit("Reshape", table, [-1]), places)

        def groups() -> ir.Value:
            return b.emit("Div", places, b.length(self._indices, 1))

        if order != "score":
            key = places
            if order == "region":
                key = b.emit("Mul", groups(), b.length(self._all_boxes, 0))
                key = b.emit("Add", key, at(self._indices))
            ranks = b.several(2, "TopK", key, b.emit("Shape", key), largest=0)[1]
            places = b.emit("Gather", places, ranks)
        labels, indices = b.emit("Mod", groups(), self._classes), at(self._indices)
        columns = [b.unsqueeze(x, [1]) for x in (b.cast(labels, b.result_type), at(scores))]
        rows = b.emit("Concat", *columns, b.emit("Gather", self._all_boxes, indices), axis=1)
        integers = b.unsqueeze(indices, [1]), _count_above(b, best, _DROPPED)
        return rows, *(b.cast(x, ir.DataType.INT32) for x in integers)


def _count_above(b: Builder, scores: ir.Value, threshold: Any) -> ir.Value:
    is_above = b.cast(b.emit("Greater", scores, threshold), INT64)
    return b.emit("ReduceSum", is_above, [-1], keepdims=0)


def _drop_up_to(b: Builder, scores: ir.Value, threshold: float) -> ir.Value:
    return b.emit("Where", b.emit("Greater", scores, threshold), scores, _DROPPED)


def _all_along_last(b: Builder, test: ir.Value) -> ir.Value:
    """Whether a test holds for both x and y, which lie on the last axis."""
    return b.emit("And", *b.several(2, "Split", test, [1, 1], axis=-1))


@lowers("multiclass_nms3")
def _multiclass_nms(b: Builder, a: Attributes, boxes: Any, scores: Any, counts: Any) -> Any:
    if a["nms_eta"] < 1 and a["nms_threshold"] > 0.5:
        raise Unsupported("it lowers its threshold as it goes", "Set `nms_eta` to 1")
    found = _Candidates(b, a, boxes, scores, counts)
    low, high = b.several(2, "Split", found.boxes, [2, 2], axis=-1)
    # In Paddle a box whose corners are swapped has no area, while ONNX would swap them back.
    is_valid = _all_along_last(b, b.emit("GreaterOrEqual", high, low))
    high = b.emit("Where", is_valid, b.emit("Add", high, int(not a["normalized"])), low)
    chosen = b.emit(
        "NonMaxSuppression",
        *(b.emit("Concat", low, high, axis=-1), b.unsqueeze(found.scores, [1])),
        b.emit("Shape", found.scores, start=1),
        *(np.array([a[name]]) for name in ("nms_threshold", "score_threshold")),
    )
    chosen = b.emit("Gather", chosen, [0, 2], axis=1)
    dropped = b.emit("Expand", b.constant(_DROPPED, b.result_type), b.emit("Shape", found.scores))
    kept = b.emit("ScatterND", dropped, chosen, b.emit("GatherND", found.scores, chosen))
    return found.detections(kept, "class" if rank(scores) == 3 else "region")


@lowers("matrix_nms")
def _matrix_nms(b: Builder, a: Attributes, boxes: ir.Value, scores: ir.Value) -> Any:
    """Lower Matrix NMS, with a Loop over the groups, since each takes quadratic memory."""
    found = _Candidates(b, a, boxes, scores, None)
    counts = b.emit("Max", _count_above(b, found.scores, _DROPPED), 1)

    def decayed(group: ir.Value) -> ir.Value:
        count = b.unsqueeze(b.emit("Gather", counts, group), [0])
        own = b.emit("Slice", b.emit("Gather", found.boxes, group), [0], count)
        spare = b.emit("Sub", b.emit("Shape", found.scores, start=1), count)
        factors = b.emit("Pad", _decay(b, a, own), b.emit("Concat", [0], spare, axis=0), 1)
        return b.emit("Mul", b.emit("Gather", found.scores, group), factors)

    final = b.loop(b.length(found.scores, 0), decayed)
    return found.detections(_drop_up_to(b, final, a["post_threshold"]), "score")


def _decay(b: Builder, a: Attributes, boxes: ir.Value) -> ir.Value:
    """The factor on each score of boxes in falling order (SOLOv2, Wang et al., 2020).

    For box j it is the least f(iou[i, j]) / f(largest iou[k, i] of k < i), over all i < j. There
    f(x) is 1 - x, or exp(-sigma x²).
    """
    iou = b.emit("Trilu", _overlaps(b, boxes, int(not a["normalized"])), b.constant(1))
    largest = b.unsqueeze(b.emit("ReduceMax", iou, [0], keepdims=0), [1])
    if a["use_gaussian"]:
        gap = b.emit("Sub", b.emit("Mul", largest, largest), b.emit("Mul", iou, iou))
        ratios = b.emit("Exp", b.emit("Mul", gap, a["gaussian_sigma"]))
    else:  # Equal boxes give 0 / 0, which Paddle's minimum skips.
        ratios = b.emit("Div", b.emit("Sub", 1, iou), b.emit("Sub", 1, largest))
    ratios = b.emit("Where", b.emit("Less", ratios, 1), ratios, 1)
    return b.emit("ReduceMin", ratios, [0], keepdims=0)


def _overlaps(b: Builder, boxes: ir.Value, pixel: int) -> ir.Value:
    """The intersection over union of each pair of boxes. In pixels, a box includes its last one."""
    left, top, right, bottom = b.several(4, "Split", boxes, [1] * 4, axis=1)
    shared, own = [], []
    for low, high in ((left, right), (top, bottom)):
        start = b.emit("Max", low, b.transpose(low, [1, 0]))
        span = b.emit("Sub", b.emit("Min", high, b.transpose(high, [1, 0])), start)
        shared.append(b.emit("Where", b.emit("Less", span, 0), 0, b.emit("Add", span, pixel)))
        own.append(b.emit("Add", b.emit("Sub", high, low), pixel))
    overlap, area = b.emit("Mul", *shared), b.emit("Mul", *own)
    union = b.emit("Sub", b.emit("Add", area, b.transpose(area, [1, 0])), overlap)
    return b.emit("Where", b.emit("Greater", overlap, 0), b.emit("Div", overlap, union), 0)
