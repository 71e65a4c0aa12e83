"""A detector's operators are compared with Paddle's own, on random shapes and attributes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from eightfold.errors import ModelError
from tests.support import normal, session
from tests.support.packages import need

pytestmark = pytest.mark.extras
paddle = need("paddle")

from eightfold.frontends.paddle.lowering import lower  # noqa: E402
from eightfold.frontends.paddle.tracing import trace  # noqa: E402

ops, F = paddle.vision.ops, paddle.nn.functional
seeds = pytest.mark.parametrize("seed", range(16))


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, low, high, *shape):
        """Whole numbers from `low` to `high`, as plain Python."""
        return self.random.integers(low, high + 1, shape or None).tolist()

    def one(self, *choices):
        return choices[self(0, len(choices) - 1)]

    def flag(self):
        return self.one(False, True)

    def values(self, *shape, low=-2, high=2):
        return self.random.uniform(low, high, shape).astype(np.float32)

    def boxes(self, *shape, extent=20):
        corner = self.values(*shape, 2, low=0, high=extent / 2)
        size = self.values(*shape, 2, low=extent / 4, high=extent / 2)
        return np.concatenate([corner, corner + size], -1)


def check(function, *calls):
    """Lower `function` once, and compare it on each call. An axis that varies is dynamic."""

    def results(tensors):
        return {f"y{i}": y for i, y in enumerate(paddle.utils.flatten(function(*tensors)))}

    specs = {}
    for at, arrays in enumerate(zip(*calls, strict=True)):
        sizes = zip(*(x.shape for x in arrays), strict=True)
        specs[f"x{at}"] = arrays[0].dtype, [n[0] if len(set(n)) == 1 else None for n in sizes]
    traced = trace(lambda x: results(x.values()), specs, paddle.nn.Layer())
    model = lower(traced.program, traced.inputs, traced.outputs, traced.parameters, str)
    onnx.checker.check_model(proto := ir.to_proto(model), full_check=True)
    loaded, found = session(proto), []
    for arrays in calls:
        expected = [y.numpy() for y in results(map(paddle.to_tensor, arrays)).values()]
        actual = loaded.run(None, dict(zip(specs, arrays, strict=True)))
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
        found.append(expected)
    return found


def sizes(draw, seed, low, high):
    """A batch, a height and a width for two calls. Only odd seeds vary the last two."""
    first = draw(low, high, 2)
    return (1, *first), (3, *(np.add(first, draw(1, 3, 2)).tolist() if seed % 2 else first))


@seeds
def test_yolo_box(seed):
    draw = Draw(seed)
    count, classes, aware = draw(1, 3), draw(1, 4), draw.flag()
    settings = draw(4, 60, 2 * count), classes, draw.one(0.0, 0.3, 0.6), draw.one(8, 32)
    options = {"clip_bbox": draw.flag(), "scale_x_y": draw.one(1.0, 1.2), "iou_aware": aware}
    calls = [
        (draw.values(n, count * (5 + classes + aware), h, w), np.int32(draw(30, 200, n, 2)))
        for n, h, w in sizes(draw, seed, 1, 5)
    ]
    check(lambda *x: ops.yolo_box(*x, *settings, **options, iou_aware_factor=0.4), *calls)


@seeds
def test_prior_box(seed):
    draw = Draw(seed)
    least = draw.values(draw(1, 2), low=4, high=12).tolist()
    options = {
        "max_sizes": draw.one(None, [2 * x for x in least]),
        "aspect_ratios": draw.one([1.0], [2.0, 3.0], [2.0, 1.0, 0.5]),
        "steps": draw.one([0.0, 0.0], [4.0, 6.0], [4.0, 0.0]),
        "offset": draw.one(0.5, 0.2),
        **{name: draw.flag() for name in ("flip", "clip", "min_max_aspect_ratios_order")},
    }
    calls = [
        (normal(n, 2, h, w), normal(n, 3, 5 * h, 7 * w)) for n, h, w in sizes(draw, seed, 1, 5)
    ]

    def priors(x, image):  # The sums keep both inputs in the file.
        return ops.prior_box(x, image, least, **options), x.sum() + image.sum()

    check(priors, *calls)


@seeds
def test_box_coder(seed):
    draw = Draw(seed)
    encodes, axis, is_normalized, is_listed = seed % 4 == 0, draw(0, 1), draw.flag(), draw.flag()
    kind, calls = "encode_center_size" if encodes else "decode_center_size", []
    for n, count, _ in sizes(draw, seed, 1, 6):
        x = draw.values(*((count, n) if axis else (n, count)), 4)
        spread = draw.values(count, 4, low=0.1, high=0.5)
        calls.append((draw.boxes(count), spread, draw.boxes(n) if encodes else x))

    def coded(priors, spread, x):
        given = [0.1, 0.2, 0.3, 0.4] if is_listed else spread
        return ops.box_coder(priors, given, x, kind, is_normalized, axis), spread * 2

    check(coded, *calls)


@seeds
def test_roi_align(seed):
    draw = Draw(seed)
    settings = tuple(draw(1, 4, 2)), draw.one(1.0, 0.5, 0.03), draw.one(-1, 1, 2), draw.flag()
    calls = []
    for (n, h, w), counts in zip(sizes(draw, seed, 6, 12), ([4], [2, 0, 3]), strict=True):
        calls.append((draw.values(n, 3, h, w), draw.boxes(sum(counts)) - 3, np.int32(counts)))
    check(lambda *x: ops.roi_align(*x, *settings), *calls)


@seeds
def test_deformable_conv(seed):
    draw = Draw(seed)
    kernel, stride, padding, dilation = draw(1, 3, 2), draw(1, 2, 2), draw(0, 2, 2), draw(1, 2, 2)
    fields, groups, has_mask = draw.one(1, 2), draw.one(1, 2), draw.flag()
    layer = ops.DeformConv2D(4, 6, kernel, stride, padding, dilation, fields, groups)
    layer.bias.set_value(normal(6))
    taps, calls = fields * kernel[0] * kernel[1], []
    for n, *size in sizes(draw, seed, 5, 8):
        spare = np.add(size, np.multiply(2, padding)) - np.subtract(kernel, 1) * dilation - 1
        shapes = (4, *size), (2 * taps, *spare // stride + 1), (taps, *spare // stride + 1)
        calls.append([draw.values(n, *shape) for shape in shapes[: 2 + has_mask]])
    check(layer, *calls)


@seeds
def test_grid_sample(seed):
    draw = Draw(seed)
    mode, padding = draw.one("bilinear", "nearest"), draw.one("zeros", "border", "reflection")
    corners = draw.flag()
    calls = [
        (draw.values(n, 2, h, w), draw.values(n, w, 3, 2)) for n, h, w in sizes(draw, seed, 2, 6)
    ]
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, corners), *calls)


def multiclass_nms(boxes, scores, counts=None, **options):
    defaults = {"score_threshold": 0.3, "nms_top_k": -1, "keep_top_k": -1, "nms_threshold": 0.4}
    defaults |= {"normalized": True, "nms_eta": 1.0, "background_label": -1}
    return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *(defaults | options).values())


def suppression_options(draw):
    return {
        "score_threshold": draw.one(0.05, 0.3, 0.6),
        "nms_top_k": draw.one(-1, 4, 1000),
        "keep_top_k": draw.one(-1, 5, 100),
        "normalized": draw.flag(),
        "background_label": draw.one(-1, 0, 1),
    }


def candidates(draw, seed):
    """Calls with some swapped and some equal boxes: an image, a batch with a blank, and blanks."""
    classes, calls = draw(2, 4), []
    for n, count, _ in sizes(draw, seed, 12, 30):
        boxes, scores = draw.boxes(n, count), draw.values(n, classes, count, low=0, high=1)
        boxes[:, 0], boxes[:, 1], scores[1:2] = boxes[:, 0, [2, 1, 0, 3]], boxes[:, 2], 0
        calls.append((boxes, scores))
    return [*calls, (boxes, scores / 100)]


def assert_finds_some_and_none(results):
    assert [len(rows) > 0 for rows, *_ in results] == [True, True, False]


@seeds
def test_multiclass_nms(seed):
    draw = Draw(seed)
    options = suppression_options(draw) | {"nms_threshold": draw.one(0.2, 0.45, 0.7)}
    calls = candidates(draw, seed)
    if seed % 4 == 0:  # Of equal scores, the earlier box wins.
        calls = [(boxes, scores.round(1)) for boxes, scores in calls]
    assert_finds_some_and_none(check(lambda *x: multiclass_nms(*x, **options), *calls))


@pytest.mark.parametrize("seed", range(8))
def test_multiclass_nms_of_regions(seed):
    draw = Draw(seed)
    options = suppression_options(draw)
    calls = [
        (draw.boxes(sum(n), 3), draw.values(sum(n), 3, low=0, high=most), np.int32(n))
        for n, most in (([12], 1), ([9, 0, 14], 1), ([2, 3], 0.01))
    ]
    assert_finds_some_and_none(check(lambda *x: multiclass_nms(*x, **options), *calls))


@seeds
def test_matrix_nms(seed):
    draw = Draw(seed)
    options = suppression_options(draw) | {"post_threshold": draw.one(0.0, 0.1, 0.4)}
    options |= {"use_gaussian": draw.flag(), "gaussian_sigma": draw.one(2.0, 0.5)}
    calls = candidates(draw, seed)
    results = check(lambda *x: ops.matrix_nms(*x, **options, return_index=True), *calls)
    assert_finds_some_and_none(results)


@pytest.mark.parametrize(
    ("corners", "options", "message"),
    [(8, {}, "polygons"), (4, {"nms_eta": 0.9, "nms_threshold": 0.7}, "nms_eta")],
)
def test_suppression_that_onnx_lacks_is_refused(corners, options, message):
    with pytest.raises(ModelError, match=message):
        check(lambda *x: multiclass_nms(*x, **options), (normal(1, 5, corners), normal(1, 2, 5)))
