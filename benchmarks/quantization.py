"""Post-training quantization for ONNX Runtime beside its peers, judged by each model's own task.

Every file is run in a plain session, on other samples than the tools were given.
"""

import logging
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import measuring
from benchmarks.models import RUN
from benchmarks.page import HEADLINES, Row
from benchmarks.recipes import PEERS, RECIPES
from benchmarks.tasks import TASKS, scores
from benchmarks.tasks.base import Task, runner, stored
from eightfold.evaluate.timing import interleaved_medians

SECONDS = 4  # For each timing.
_EFFORTS = ("Eightfold, fast", "Eightfold", "Eightfold, high")
COMPARED = {
    "resnet18": ("ORT static", *_EFFORTS, "Eightfold, high, 4 bits"),
    "minilm": ("ORT dynamic", *_EFFORTS),
}


@dataclass
class File:
    """One recipe's file, and its figures. `times` has one for each of the task's timed inputs."""

    recipe: str
    path: Path
    cost: measuring.Cost | None = None
    score: measuring.Score = field(default_factory=measuring.Score)
    sqnr: float | None = None
    size: int = 0
    float_layers: int = 0
    times: list[float] = field(default_factory=list)

    def latency(self, other: "File") -> str:
        return " / ".join(f"{a / b:.2f}" for a, b in zip(self.times, other.times, strict=True))

    def fidelity(self) -> str:
        return "" if self.sqnr is None else f"{self.sqnr:.1f}"


def _quantize(name: str, recipe: str, data: Path, to: Path) -> None:
    logging.disable(logging.WARNING)  # The peers log a line or more for every layer.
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


def scored_files(task: Task, recipes: tuple[str, ...], data: Path, folder: Path) -> list[File]:
    """The float file, and then that of each recipe."""
    logging.disable(logging.INFO)  # The peers' tools turn every logger on.
    files = [File("Float", task.path(data))]
    task.calibration(data), task.expected(data)  # Made here, so that they are in no tool's time.
    folder.mkdir(parents=True, exist_ok=True)
    for recipe in recipes:
        path = Path(tempfile.mkdtemp(dir=folder), "model.onnx")
        job = partial(_quantize, task.name, recipe, data, path)
        files.append(File(recipe, path, measuring.cost_of(job)))
    with ThreadPoolExecutor(2) as threads:
        return list(filter(None, threads.map(partial(_scored, task, data), files)))


def timed(task: Task, files: list[File], data: Path) -> list[File]:
    runs = [runner(file.path) for file in files]
    for feeds in task.timed(task.test(data)):
        times = interleaved_medians([partial(run, feeds) for run in runs], SECONDS)
        for file, time in zip(files, times, strict=True):
            file.times.append(time)
    return files


def kept_files(task: Task, data: Path, table: str) -> list[File]:
    """They stay until the table is done, so that a run that was stopped can go on."""
    folder = RUN / table / (task.name if data else f"{task.name}-without-folder")
    return stored(folder / "files.pickle", scored_files, task, task.recipes, data, folder)


def _beside_its_peer(task: Task, data: Path, table: str) -> Row:
    """The peer is the fastest that keeps the task, or else the one with the best score."""
    exact, *peers, ours = timed(task, kept_files(task, data, table), data)
    kept = [each for each in peers if task.keeps(each.score, exact.score)]
    best = min(peers, key=lambda each: each.score / task.slack)
    peer = min(kept, key=lambda each: each.times[0], default=best)
    return {
        "Model": task.title,
        "Score": task.unit,
        "Samples": str(len(exact.score.parts)),
        "Float": exact.score.shown(exact.score),
        "Eightfold": ours.score.shown(exact.score),
        "Peer": peer.score.shown(exact.score),
        "SQNR": ours.fidelity(),
        "Peer's SQNR": peer.fidelity(),
        "Size": f"{ours.size / exact.size:.2f}",
        "Peer's size": f"{peer.size / exact.size:.2f}",
        "Latency": ours.latency(exact),
        "Peer's latency": peer.latency(exact),
        "In float": f"{ours.float_layers}/{exact.float_layers}",
        "The peer": peer.recipe.removeprefix("ORT "),
    }


def models(data: Path) -> Iterator[Row]:
    for task in (task for task in TASKS.values() if task.recipes):
        yield _beside_its_peer(task, data, "models")


def headlines(data: Path | None) -> Iterator[Row]:
    """The models of the README's chart: with no folder, those whose samples can be drawn."""
    for task in TASKS.values():
        if task.title in HEADLINES and (data or not task.needs_folder):
            yield _beside_its_peer(task, data, "headlines")


def efforts(data: Path) -> Iterator[Row]:
    for name, recipes in COMPARED.items():
        task = TASKS[name]
        with tempfile.TemporaryDirectory() as folder:
            exact, *files = timed(task, scored_files(task, recipes, data, Path(folder)), data)
        for file in files:
            yield {
                "Model": f"{task.title} ({task.unit})",
                "Recipe": file.recipe,
                "Score": file.score.shown(exact.score),
                "SQNR": file.fidelity(),
                "Size": f"{file.size / exact.size:.2f}",
                "Latency": file.latency(exact),
                "Tool s": f"{file.cost.seconds:.1f}",
                "Peak MiB": f"{file.cost.mebibytes:.0f}",
            }
