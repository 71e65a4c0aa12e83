"""Real samples for the benchmarks, from the folder given with `--data` if there is one."""

import csv
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

IMAGENET = (255 * np.array([0.485, 0.456, 0.406]), 255 * np.array([0.229, 0.224, 0.225]))
NORMALIZATION = {"resnet18": IMAGENET, "lite0": (127, 128), "vit": (127.5, 127.5)}


def photos(data: Path, split: str, model: str, count: int | None = None, step: int = 1):
    """NCHW images and their ImageNet classes, which the file names give."""
    files = sorted((data / "photos" / split).glob("*.jpg"))[::step][:count]
    mean, std = NORMALIZATION[model]
    pixels = [(np.asarray(Image.open(file).convert("RGB"), float) - mean) / std for file in files]
    images = np.ascontiguousarray(np.array(pixels, np.float32).transpose(0, 3, 1, 2))
    return images, np.array([int(file.stem) for file in files])


def table(data: Path, name: str) -> list[dict[str, str]]:
    with (data / "text" / f"{name}.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def of_pythons_manual(split: str) -> list[str]:
    """Plain English that every machine has. A quarter of it is for calibration."""
    prose = " ".join(" ".join(topics.values()).replace('"', "").split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [A-Za-z-]+){4,24}\.", prose)))
    return [text for at, text in enumerate(found) if (at % 4 == 0) == (split == "calibration")]


def sentences(data: Path | None, split: str, count: int | None = None) -> list[str]:
    """Different sentences, from all parts of the split."""
    if data:
        texts = list(dict.fromkeys(row["sentence1"] for row in table(data, f"stsb_{split}")))
    else:
        texts = of_pythons_manual(split)
    return texts[:: max(len(texts) // count, 1)][:count] if count else texts


def tokenized(tokenizer: str, texts: list[str], inputs: list[str], size: int = 8, **options):
    """Batches of `size` texts, each padded to its longest, as dicts of the model's `inputs`."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(tokenizer)
    options = {"padding": True, "truncation": True, "return_tensors": "np", **options}
    batches = (encode(texts[at : at + size], **options) for at in range(0, len(texts), size))
    return [{name: batch[name].astype(np.int64) for name in inputs} for batch in batches]


def ort_reader(batches: list[dict]):
    """`batches`, as ONNX Runtime's quantizer reads them."""
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        remaining = iter(batches)

        def get_next(self):
            return next(self.remaining, None)

    return Reader()
