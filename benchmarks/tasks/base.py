"""What a benchmarked task is: a file, its samples, and its own score."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models
from benchmarks.measuring import Score, session

SAMPLES = models.CACHE / "samples"
CONVOLUTIONAL = ("ORT dynamic", "ORT dynamic, Conv too", "ORT static", "Eightfold")

# Files are scored in two threads, which neither `transformers`' imports nor an export survive.
_ONE_AT_A_TIME = threading.Lock()

Run = Callable[[dict], list[np.ndarray]]


class Samples(NamedTuple):
    feeds: list[dict]
    truths: Any = None


class Trial(NamedTuple):
    """One file on the test samples. `exact` is what float gave in place of `outputs`."""

    run: Run
    feeds: list[dict]
    truths: Any
    outputs: list[np.ndarray]
    exact: list[np.ndarray]


def first_outputs(run: Run, feeds: list[dict]) -> list[np.ndarray]:
    return [run(each)[0] for each in feeds]


@dataclass(frozen=True)
class Task:
    """`samples(data, split)` makes the samples, and `read(run, feeds)` the outputs to compare.

    A file keeps the task if its score is within `slack` of float's. The slack is negative where a
    higher score is better. `source` is a path in
    the data folder, or gives one. The last of the `recipes` is Eightfold's, and a task with none
    serves other tables than `models`. One that `needs_folder` has samples that cannot be drawn.
    """

    name: str
    title: str
    source: str | Callable[[], Path]
    samples: Callable[[Path, str], Samples]
    score: Callable[[Trial], Score]
    unit: str
    slack: float
    read: Callable[[Run, list[dict]], list[np.ndarray]] = first_outputs
    timed: Callable[[list[dict]], list[dict]] = lambda feeds: feeds[:1]
    recipes: tuple[str, ...] = ("ORT dynamic", "ORT static", "Eightfold")
    needs_folder: bool = False

    def path(self, data: Path) -> Path:
        return data / self.source if isinstance(self.source, str) else self.source()

    def split(self, data: Path, split: str) -> Samples:
        made = stored(self._kept(data, split), self.samples, data, split)
        return Samples(*made)

    def calibration(self, data: Path) -> list[dict]:
        return self.split(data, "calibration").feeds

    def test(self, data: Path) -> list[dict]:
        return self.split(data, "test").feeds

    def expected(self, data: Path, split: str = "test") -> list[np.ndarray]:
        path, feeds = self._kept(data, f"{split}-float"), self.split(data, split).feeds
        return stored(path, lambda: self.read(runner(self.path(data)), feeds))

    def trial(self, run: Run, data: Path, split: str = "test") -> Trial:
        feeds, truths = self.split(data, split)
        return Trial(run, feeds, truths, self.read(run, feeds), self.expected(data, split))

    def keeps(self, score: float, exact: float) -> bool:
        return (score - exact) / self.slack <= 1

    def _kept(self, data: Path | None, name: str) -> Path:
        return SAMPLES / self.name / f"{name}{'' if data else '-without-folder'}.pickle"


def runner(model: Path | bytes, exact: bool = False) -> Run:
    return partial(session(model, exact).run, None)


@cache
def tokenizer(name: str):
    with _ONE_AT_A_TIME:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name)


def exported(name: str, function: str, *arguments, **options) -> Callable[[], Path]:
    """The path of what `function` in `exports` writes. Only a miss imports PyTorch."""

    def export(path: Path) -> None:
        from benchmarks import exports

        getattr(exports, function)(path, *arguments, **options)

    def path() -> Path:
        with _ONE_AT_A_TIME:
            return models.cached(name, export)

    return path


def stored(path: Path, make: Callable, *arguments):
    if not path.exists():
        content = pickle.dumps(make(*arguments))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(content)  # An interrupted run leaves no half.
        path.with_suffix(".part").replace(path)
    return pickle.loads(path.read_bytes())
