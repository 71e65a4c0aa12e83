"""PaddleOCR's three stages, on text that Pillow draws."""

import itertools
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy import ndimage

from benchmarks import models, samples
from benchmarks.measuring import Score
from benchmarks.tasks.base import CONVOLUTIONAL, Samples, Task, Trial
from benchmarks.tasks.scores import error_rate

FONTS = ("DejaVuSans", "DejaVuSerif", "DejaVuSans-Bold", "DejaVuSansMono", "STIXGeneral")
SEEDS = {"calibration": 0, "test": 1}
PAGE, LINES = (640, 320), 5

recogniser = partial(models.rapidocr, "ch_PP-OCRv4_rec_infer")


def font(random, size: int):
    """Matplotlib's fonts, which are the same on every machine."""
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return ImageFont.truetype(folder / f"{random.choice(FONTS)}.ttf", size)


def scanned(random, size: tuple[int, int], lines: list[tuple]) -> np.ndarray:
    """Dark ink on light paper, with some blur and noise. A line is its place, text and font."""
    image = Image.new("RGB", size, tuple(random.integers(170, 256, 3)))
    for place, text, face in lines:
        ImageDraw.Draw(image).text(place, text, tuple(random.integers(0, 90, 3)), face)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1.2))))
    pixels = (pixels + random.normal(0, random.uniform(0, 10), pixels.shape)).clip(0, 255)
    return np.ascontiguousarray((pixels / 127.5 - 1).transpose(2, 0, 1)[None], np.float32)


def phrases(data: Path, split: str, count: int) -> list[str]:
    return [text[:32].strip() for text in samples.sentences(data, split, count)]


def lines(data: Path, split: str) -> Samples:
    texts = phrases(data, split, 24 if split == "calibration" else 300)
    random, feeds = np.random.default_rng(SEEDS[split]), []
    for text in texts:
        face = font(random, int(random.integers(26, 35)))
        width = 8 * int(face.getlength(text) // 8 + 3)
        feeds.append({"x": scanned(random, (width, 48), [((8, 5), text, face)])})
    return Samples(feeds, texts)


def turned_lines(data: Path, split: str) -> Samples:
    """Every second line is upside down."""
    images = [each["x"][..., :192] for each in lines(data, split).feeds]
    turns = [index % 2 for index in range(len(images))]
    turned = (np.rot90(x, 2 * turn, (2, 3)) for x, turn in zip(images, turns, strict=True))
    return Samples([{"x": np.ascontiguousarray(x)} for x in turned], turns)


def pages(data: Path, split: str) -> Samples:
    count = 12 if split == "calibration" else 50
    random, texts = np.random.default_rng(SEEDS[split]), iter(phrases(data, split, count * LINES))
    feeds, boxes = [], []
    for _ in range(count):
        places = [(int(random.integers(10, 90)), 20 + 58 * row) for row in range(LINES)]
        drawn = [(at, next(texts), font(random, int(random.integers(14, 28)))) for at in places]
        feeds.append({"x": scanned(random, PAGE, drawn)})
        boxes.append([np.add(face.getbbox(text), at * 2) for at, text, face in drawn])
    return Samples(feeds, boxes)


@cache
def alphabet() -> list[str]:
    notes = {entry.key: entry.value for entry in onnx.load(recogniser()).metadata_props}
    return ["", *notes["character"].splitlines(), " "]


def character_errors(trial: Trial) -> Score:
    runs = (itertools.groupby(output[0].argmax(axis=-1)) for output in trial.outputs)
    read = ["".join(alphabet()[code] for code, _ in each).strip() for each in runs]
    return error_rate(read, trial.truths)


def lines_found(trial: Trial) -> Score:
    """A line is found if one region lies at its height, and spans most of it and little more."""

    def covers(rows: slice, columns: slice, left, top, right, bottom) -> bool:
        shared = min(columns.stop, right) - max(columns.start, left)
        spanned = max(columns.stop, right) - min(columns.start, left)
        return top < (rows.start + rows.stop) / 2 < bottom and shared > 0.8 * spanned

    found = []
    for output, boxes in zip(trial.outputs, trial.truths, strict=True):
        regions = ndimage.find_objects(ndimage.label(output[0, 0] > 0.3)[0])
        found.append(sum(any(covers(*region, *box) for region in regions) for box in boxes))
    return Score.percent(found, LINES)


def directions_right(trial: Trial) -> Score:
    return Score.percent(np.concatenate(trial.outputs).argmax(axis=-1) == trial.truths)


ocr = partial(Task, recipes=CONVOLUTIONAL)
detection = partial(ocr, samples=pages, score=lines_found, unit="Lines found, %", slack=-3)

TASKS = [
    ocr(
        "ocr-rec",
        "PP-OCRv4 recogniser",
        recogniser,
        lines,
        character_errors,
        "Characters wrong, %",
        3,
    ),
    detection("ocr-det", "PP-OCRv4 detector", partial(models.rapidocr, "ch_PP-OCRv4_det_infer")),
    ocr(
        "ocr-cls",
        "OCR direction classifier",
        partial(models.rapidocr, "ch_ppocr_mobile_v2.0_cls_infer"),
        turned_lines,
        directions_right,
        "Right, %",
        -4,
    ),
    detection(
        "ocr-det-v3",
        "PP-OCRv3 detector",
        partial(models.rapidocr, "ch_PP-OCRv3_det_infer", "1.2.3"),
    ),
]
