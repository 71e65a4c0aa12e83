"""What the debugger costs on ResNet-18, against float inference on the same photos.

python benchmarks/debugger_cost.py --data FOLDER [--photos 32]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import samples

import eightfold as ef

ROUNDS = 3
RUN_ON_REPEATED_PHOTOS = """
import sys, numpy as np, eightfold as ef
photos, count = np.load(sys.argv[2]), int(sys.argv[3])
data = lambda: (photos[i % len(photos)][None] for i in range(count))
ef.QuantizationDebugger(sys.argv[1], data).run()
"""


def seconds(job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def peak_mib(*command: object) -> float:
    """The peak memory of a fresh Python. It inherits this process's peak, so run it early."""
    child = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def memory(data: Path, count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(
            path := Path(folder, "photos.npy"), samples.photos(data, "test", "resnet18", count)[0]
        )
        return {
            f"peak MiB, {n} photos": peak_mib(
                "-c", RUN_ON_REPEATED_PHOTOS, models.resnet18(), path, n
            )
            for n in (count, 4 * count)
        }


def speed(data: Path, count: int) -> dict[str, float]:
    import onnxruntime as ort

    photos = samples.photos(data, "test", "resnet18", count)[0]
    debugger = ef.QuantizationDebugger(models.resnet18(), photos)

    def float_inference() -> float:
        session = ort.InferenceSession(models.resnet18())
        session.run(None, {"input": photos[:1]})
        return seconds(lambda: [session.run(None, {"input": photo[None]}) for photo in photos])

    rounds = [(float_inference(), seconds(debugger.run)) for _ in range(ROUNDS)]
    inference, run = map(statistics.median, zip(*rounds, strict=True))
    ranking = seconds(debugger.ranking)
    return {
        "float inference, s": inference,
        "run(), times float": run / inference,
        "ranking(), times float": ranking / inference,
        "layers": len(debugger.ranking()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--photos", type=int, default=32)
    parser.add_argument("--only", choices=["memory", "speed"])
    arguments = parser.parse_args()
    for part in (memory, speed):
        if arguments.only in (None, part.__name__):
            figures = part(arguments.data, arguments.photos)
            print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))
