"""The models of the peer benchmark, each with its samples and the way its outputs are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
import numpy as np
import samples

CALIBRATION_SAMPLES = 64
TOKENS = (16, 128)


@dataclass(frozen=True)
class Case:
    """`batches(data, split, count)` gives feeds. With no `test_samples`, only speed is measured."""

    title: str
    path: Callable[[Path], Path]
    batches: Callable[[Path, str, int], list[dict]]
    test_samples: int = 0
    calibration_samples: int = CALIBRATION_SAMPLES
    efforts: tuple[str, ...] = ("fast", "", "high")
    is_transformer: bool = False
    is_text: bool = False
    is_embedding: bool = False
    read: Callable[[np.ndarray, dict], np.ndarray] = lambda output, feeds: output

    def calibration(self, data: Path) -> list[dict]:
        return self.batches(data, "calibration", self.calibration_samples)

    def timing_feeds(self, data: Path) -> dict[str, dict]:
        """One sample of each size to time, by a label for that size."""
        first = self.batches(data, "test", 1)[0]
        if not self.is_text:
            return {"224 px": first}
        return {
            f"{length} tokens": {name: np.resize(x, (1, length)) for name, x in first.items()}
            for length in TOKENS
        }


def _photos(model: str, data: Path, split: str, count: int) -> list[dict]:
    return [{"input": image[None]} for image in samples.photos(data, split, model, count)[0]]


def _keras_photos(name: str, data: Path, split: str, count: int) -> list[dict]:
    """Keras applications take raw pixels, channels last."""
    import onnx

    feed = onnx.load(models.keras_application(name)).graph.input[0].name
    pixels = samples.photos(data, split, "vit", count)[0].transpose(0, 2, 3, 1) * 127.5 + 127.5
    return [{feed: np.ascontiguousarray(image[None])} for image in pixels]


def _sts(data: Path, split: str, count: int) -> list[dict]:
    texts = [row["sentence1"] for row in samples.table(data, f"stsb_{split}")[:count]]
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    return samples.tokenized(models.MINILM, texts, inputs, size=1, return_token_type_ids=True)


def _sst2(data: Path, split: str, count: int) -> list[dict]:
    rows = samples.table(data, "sst2_dev" if split == "test" else "sst2_calibration")[:count]
    texts = [row["sentence"] for row in rows]
    return samples.tokenized(models.DISTILBERT, texts, ["input_ids", "attention_mask"], size=1)


def _sentence_embedding(tokens: np.ndarray, feeds: dict) -> np.ndarray:
    mask = feeds["attention_mask"][..., None]
    return (tokens * mask).sum(axis=1) / mask.sum(axis=1)


def _keras_case(title: str, name: str) -> Case:
    photos = partial(_keras_photos, name)
    return Case(title, lambda data: models.keras_application(name), photos, 0, 8, ("",))


CASES = {
    "resnet18": Case(
        "ResNet-18",
        lambda data: models.resnet18(),
        partial(_photos, "resnet18"),
        250,
        efforts=("fast", "", "high", "high 4-bit"),
    ),
    "lite0": Case(
        "EfficientNet-Lite0",
        lambda data: data / "models" / "efficientnet_lite0.onnx",
        partial(_photos, "lite0"),
        250,
    ),
    "minilm": Case(
        "MiniLM-L6",
        lambda data: models.minilm(),
        _sts,
        500,
        is_transformer=True,
        is_text=True,
        is_embedding=True,
        read=_sentence_embedding,
    ),
    "distilbert": Case(
        "DistilBERT SST-2",
        lambda data: models.distilbert(),
        _sst2,
        872,
        is_transformer=True,
        is_text=True,
    ),
    "vit": Case(
        "ViT-B/16",
        lambda data: models.vit(),
        partial(_photos, "vit"),
        64,
        efforts=("fast", ""),
        is_transformer=True,
    ),
    "mobilenetv3": _keras_case("Keras MobileNetV3", "MobileNetV3Large"),
    "efficientnetb0": _keras_case("Keras EfficientNetB0", "EfficientNetB0"),
}
