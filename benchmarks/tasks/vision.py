"""Models of photos. The photos may be from their training data, so each is compared with float."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage, special

from benchmarks import models, samples
from benchmarks.measuring import Score
from benchmarks.tasks.base import CONVOLUTIONAL, Run, Samples, Task, Trial, exported
from benchmarks.tasks.scores import agreement, cosine

VIT = "google/vit-base-patch16-224"
DETR_SIDE = 256


def photos(normalization: str, counts: tuple[int, int], data: Path, split: str) -> Samples:
    """Files are in order of class, so steps over them give a mix of subjects."""
    count, total = (counts[0], 128) if split == "calibration" else (counts[1], 500)
    images = samples.photos(data, split, normalization, count, total // count)[0]
    return Samples([{"input": image[None]} for image in images])


def larger_photos(data: Path, split: str) -> Samples:
    factors = (1, 1, DETR_SIDE / 224, DETR_SIDE / 224)
    feeds = photos("resnet18", (16, 100), data, split).feeds
    return Samples([{"input": ndimage.zoom(each["input"], factors, order=1)} for each in feeds])


def detections(run: Run, feeds: list[dict]) -> list[np.ndarray]:
    """A row for each query: its logits, then its box."""
    return [np.concatenate(run(each), axis=-1)[0] for each in feeds]


def boxes_found(trial: Trial) -> Score:
    """The percentage of float's confident boxes that are found again, with the same class."""

    def boxes(rows: np.ndarray, least: float) -> list[tuple]:
        chances = special.softmax(rows[:, :-4], axis=1)[:, :-1]  # The last class is "nothing".
        centres, halves = rows[:, -4:-2], rows[:, -2:] / 2
        every = zip(chances, centres - halves, centres + halves, strict=True)
        return [(chance.argmax(), low, high) for chance, low, high in every if chance.max() > least]

    def same(a: tuple, b: tuple) -> bool:
        shared = (np.minimum(a[2], b[2]) - np.maximum(a[1], b[1])).clip(0).prod()
        return a[0] == b[0] and shared > ((a[2] - a[1]).prod() + (b[2] - b[1]).prod() - shared) / 2

    pairs = zip(trial.outputs, trial.exact, strict=True)
    found = [[any(same(a, b) for a in boxes(x, 0.5)) for b in boxes(y, 0.8)] for x, y in pairs]
    return Score.percent([*map(sum, found)], [*map(len, found)])


on_photos = partial(Task, needs_folder=True)
classifier = partial(on_photos, score=agreement, unit="Top-1 as float, %", slack=-10)

TASKS = [
    classifier(
        "resnet18", "ResNet-18", models.resnet18, partial(photos, "resnet18", (64, 500)), recipes=()
    ),
    classifier(
        "lite0",
        "EfficientNet-Lite0",
        "models/efficientnet_lite0.onnx",
        partial(photos, "lite0", (64, 500)),
        recipes=(),
    ),
    classifier(
        "resnet50",
        "ResNet-50",
        exported("resnet50", "resnet50"),
        partial(photos, "resnet18", (24, 500)),
        recipes=CONVOLUTIONAL,
    ),
    classifier(
        "efficientnet",
        "EfficientNet-B0",
        exported("efficientnet-b0", "efficientnet_b0"),
        partial(photos, "resnet18", (24, 500)),
        recipes=CONVOLUTIONAL,
    ),
    classifier(
        "vit",
        "ViT-B/16",
        exported("vit-fixed", "image_model", "AutoModelForImageClassification", VIT),
        partial(photos, "vit", (16, 125)),
    ),
    on_photos(
        "detr",
        "DETR-R50 at 256 px",
        exported("detr", "detr", DETR_SIDE),
        larger_photos,
        boxes_found,
        "Float's boxes found, %",
        -4,
        detections,
    ),
    on_photos(
        "dinov2",
        "DINOv2-small, dynamo",
        exported(
            "dinov2", "image_model", "AutoModel", "facebook/dinov2-small", "pooler_output", True
        ),
        partial(photos, "resnet18", (16, 100)),
        cosine,
        "Cosine to float",
        -0.02,
    ),
]
