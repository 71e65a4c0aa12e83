"""Post-training quantization for ONNX Runtime beside its peers, judged by each model's own task.

Every file is run in a plain session, on other samples than the tools were given.
"""

import importlib
import logging
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import measuring
from benchmarks.models import RUN
from benchmarks.page import Row
from benchmarks.recipes import PEERS, RECIPES
from benchmarks.tasks import TASKS, scores
from benchmarks.tasks.base import Task, runner, stored
from eightfold.evaluate.timing import interleaved_medians

SECONDS = 4  # For each timing.
_EFFORTS = ("NNCF", "Eightfold, fast", "Eightfold", "Eightfold, high")
COMPARED = {
    "resnet18": ("ORT static", *_EFFORTS, "Eightfold, high, 4 bits"),
    "lite0": ("ORT static", *_EFFORTS),
    "minilm": ("ORT dynamic", *_EFFORTS),
    "distilbert": ("ORT dynamic", *_EFFORTS),
    "silero": ("Eightfold, no repair", "Eightfold, `tune`"),
}


@dataclass
class File:
    """One recipe's file, and its figures. `times` has one for each of the task's timed inputs."""

    recipe: str
    path: Path
    cost: measuring.Cost | None = None
    score: float = 0
    sqnr: float | None = None
    size: int = 0
    float_layers: int = 0
    times: list[float] = field(default_factory=list)

    def latency(self, other: "File") -> str:
        return " / ".join(f"{a / b:.2f}" for a, b in zip(self.times, other.times, strict=True))

    def fidelity(self) -> str:
        return "" if self.sqnr is None else f"{self.sqnr:.1f}"

    def shown_score(self) -> str:
        return f"{round(self.score, 4):.4g}"


def _import_tools(recipe: str) -> None:
    if recipe == "NNCF":
        importlib.import_module("nncf.onnx.quantization.quantize_model")
    logging.disable(logging.WARNING)  # The peers log a line or more for every layer.


def _quantize(name: str, recipe: str, data: Path, to: Path) -> None:
    RECIPES[recipe](TASKS[name], data, to)


def _scored(task: Task, data: Path, file: File) -> File | None:
    """A peer's file is scored without saturation, as it would run on a CPU with VNNI."""
    is_peer = file.recipe in PEERS
    try:
        trial = task.trial(runner(file.path, exact=is_peer), data)
    except Exception as error:
        if not is_peer:
            raise
        print(f"{task.title}: the file of {file.recipe} does not run. {error}"[:300])
        return None
    file.score, file.sqnr = task.score(trial), scores.sqnr(trial)
    file.size = measuring.size_of(file.path) if file.cost else file.path.stat().st_size
    file.float_layers = measuring.float_layers(file.path)
    return file


def measured(task: Task, recipes: tuple[str, ...], data: Path) -> list[File]:
    """The float file, and then that of each recipe."""
    logging.disable(logging.INFO)  # The peers' tools turn every logger on.
    files = [File("Float", task.path(data))]
    task.calibration(data), task.expected(data)  # Made here, so that they are in no tool's time.
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in recipes:
            path = Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
            job = partial(_quantize, task.name, recipe, data, path)
            files.append(File(recipe, path, measuring.cost_of(job, partial(_import_tools, recipe))))
        with ThreadPoolExecutor(2) as threads:
            files = list(filter(None, threads.map(partial(_scored, task, data), files)))
        runs = [runner(file.path) for file in files]
        for feeds in task.timed(task.test(data)):
            times = interleaved_medians([partial(run, feeds) for run in runs], SECONDS)
            for file, time in zip(files, times, strict=True):
                file.times.append(time)
    return files


def _beside_its_peer(task: Task, data: Path) -> Row:
    """The peer is the fastest that keeps the task, or else the one with the best score."""
    exact, *peers, ours = measured(task, task.recipes, data)
    kept = [each for each in peers if task.keeps(each.score, exact.score)]
    best = min(peers, key=lambda each: each.score / task.slack)
    peer = min(kept, key=lambda each: each.times[0], default=best)
    return {
        "Model": task.title,
        "Score": task.unit,
        "Float": exact.shown_score(),
        "Eightfold": ours.shown_score(),
        "Peer": peer.shown_score(),
        "SQNR": ours.fidelity(),
        "Peer's SQNR": peer.fidelity(),
        "Size": f"{ours.size / exact.size:.2f}",
        "Peer's size": f"{peer.size / exact.size:.2f}",
        "Latency": ours.latency(exact),
        "Peer's latency": peer.latency(exact),
        "In float": f"{ours.float_layers} of {exact.float_layers}",
        "The peer": peer.recipe,
    }


def models(data: Path) -> Iterator[Row]:
    for task in (task for task in TASKS.values() if task.recipes):
        yield stored(RUN / "models" / f"{task.name}.pickle", _beside_its_peer, task, data)


def efforts(data: Path) -> Iterator[Row]:
    for name, recipes in COMPARED.items():
        task = TASKS[name]
        exact, *files = measured(task, recipes, data)
        for file in files:
            yield {
                "Model": f"{task.title} ({task.unit})",
                "Recipe": file.recipe,
                "Score": file.shown_score(),
                "SQNR": file.fidelity(),
                "Size": f"{file.size / exact.size:.2f}",
                "Latency": file.latency(exact),
                "In float": str(file.float_layers),
                "Tool s": f"{file.cost.seconds:.1f}",
                "Peak MiB": f"{file.cost.mebibytes:.0f}",
            }
