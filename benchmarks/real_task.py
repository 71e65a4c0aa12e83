"""What a row of the real models' benchmark is: a file, its samples, and its own score."""

import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import models
import numpy as np
from peers import session

SHARED = models.CACHE / "real"
CONVOLUTIONAL = ("dynamic", "dynamic-conv", "static", "default")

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
    higher score is better. `budget` is how much of a loss `tune` may add. No constant of
    Eightfold was fitted to a stranger. An optional task runs only when it is named.
    """

    name: str
    title: str
    path: Callable[[], Path]
    samples: Callable[[Path, str], Samples]
    score: Callable[[Trial], float]
    unit: str
    slack: float
    read: Callable[[Run, list[dict]], list[np.ndarray]] = first_outputs
    timed: Callable[[list[dict]], dict[str, dict]] = lambda feeds: {"": feeds[0]}
    recipes: tuple[str, ...] = ("dynamic", "static", "default")
    budget: float | None = None
    is_stranger: bool = False
    is_optional: bool = False

    def split(self, data: Path | str, split: str) -> Samples:
        made = stored(SHARED / self.name / f"{split}.pickle", self.samples, Path(data), split)
        return Samples(*made)

    def calibration(self, data: Path | str) -> list[dict]:
        return self.split(data, "calibration").feeds

    def test(self, data: Path | str) -> list[dict]:
        return self.split(data, "test").feeds

    def trial(self, run: Run, data: Path | str, split: str = "test") -> Trial:
        feeds, truths = self.split(data, split)
        path = SHARED / self.name / f"{split}-float.pickle"
        exact = stored(path, lambda: self.read(runner(self.path()), feeds))
        return Trial(run, feeds, truths, self.read(run, feeds), exact)

    def keeps(self, score: float, exact: float) -> bool:
        return (score - exact) / self.slack <= 1


def runner(path: Path) -> Run:
    return partial(session(path).run, None)


@cache
def tokenizer(name: str):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def exported(name: str, function: str, *arguments, **options) -> Callable[[], Path]:
    """The path of what `function` in `real_exports` writes. Only a miss imports PyTorch."""

    def export(path: Path) -> None:
        import real_exports

        getattr(real_exports, function)(path, *arguments, **options)

    return partial(models.cached, name, export)


def stored(path: Path, make: Callable, *arguments):
    if not path.exists():
        replace_file(path, pickle.dumps(make(*arguments)))
    return pickle.loads(path.read_bytes())


def replace_file(path: Path, content: bytes) -> None:
    """Runs share the cache, so none may see half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_file = path.with_suffix(f".{os.getpid()}")
    partial_file.write_bytes(content)
    partial_file.replace(path)
