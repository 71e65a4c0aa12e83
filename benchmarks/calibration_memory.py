"""Peak memory of quantizing ResNet-18 with each observer, at 100 and at 1,000 photos.

python benchmarks/calibration_memory.py --data FOLDER
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import models
import samples

import eightfold as ef

OBSERVERS = ("MinMax", "AverageMinMax", "MovingAverage", "Percentile", "MSE", "Entropy")
COUNTS = (100, 1000)


def peak_mebibytes(model: Path, photos: Path, observer: str) -> float:
    mean, std = samples.IMAGENET
    config = ef.QuantConfig(activation=getattr(ef.quanters, observer)())
    result = ef.quantize(model, ef.PhotoFolder(photos, mean=mean, std=std), config=config)
    result.save(photos.with_suffix(".onnx"))
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def linked_photos(data: Path, count: int, folder: Path) -> Path:
    """A folder of `count` photos, which repeat if there are fewer."""
    folder.mkdir()
    files = itertools.cycle(sorted((data / "photos").resolve().glob("*/*.jpg")))
    for number in range(count):
        (folder / f"{number}.jpg").symlink_to(next(files))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--observers", nargs="+", choices=OBSERVERS, default=OBSERVERS)
    options = parser.parse_args()
    model, context = models.resnet18(), multiprocessing.get_context("spawn")
    print("| Observer | MiB at 100 | MiB at 1,000 | Ratio |\n|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh,
    ):
        folders = [linked_photos(options.data, n, Path(scratch, str(n))) for n in COUNTS]
        for observer in options.observers:
            few, many = (fresh.submit(peak_mebibytes, model, f, observer).result() for f in folders)
            print(f"| `{observer}` | {few:.0f} | {many:.0f} | {many / few:.2f} |", flush=True)


if __name__ == "__main__":
    main()
