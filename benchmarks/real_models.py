"""Models that people ship, each judged by its own task, beside ONNX Runtime's quantizers.

Every file is run here in plain ONNX Runtime, on other samples than the tools were given. Samples,
float outputs and the peers' files are made once, in the cache. Eightfold's files are made anew.
"""

import argparse
import hashlib
import json
import logging
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import real_graphs
from real_recipes import OURS, PEERS, RECIPES
from real_report import table, write_report
from real_scores import sqnr
from real_task import SHARED, Task, replace_file, runner
from real_tasks import TASKS

from eightfold.analysis.timing import idle_times, interleaved_medians

STAGES = ["files", "scores", "latency", "report"]


def quantize(model: str, recipe: str, data: Path, to: Path) -> float:
    logging.disable(logging.WARNING)  # The peers log a line or more for every layer.
    feeds, start = TASKS[model].calibration(data), time.process_time()
    RECIPES[recipe](TASKS[model], data, feeds, to)
    return time.process_time() - start


def failure(what: str, error: Exception) -> dict:
    print(f"{what}: {error!r}", flush=True)
    return {"error": f"{what}: {' '.join(str(error).split())[:80] or type(error).__name__}"}


def read(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


@dataclass(frozen=True)
class Bench:
    """The files and figures of one task. Those of Eightfold, and all timings, go in `out`."""

    task: Task
    data: Path
    out: Path

    def folder(self, recipe: str) -> Path:
        return (self.out if recipe in OURS else SHARED) / self.task.name / recipe

    def file(self, recipe: str) -> Path:
        return self.task.path() if recipe == "float" else self.folder(recipe) / "model.onnx"

    def figures(self, recipe: str) -> dict:
        return read(self.folder(recipe).with_suffix(".json"))

    def record(self, recipe: str, figures: dict) -> None:
        replace_file(self.folder(recipe).with_suffix(".json"), json.dumps(figures).encode())

    def is_usable(self, recipe: str) -> bool:
        figures = self.figures(recipe)
        return recipe == "float" or (bool(figures) and "error" not in figures)

    def make(self, recipe: str) -> None:
        """In a process of its own, so that a crash or a lack of memory costs only this row."""
        old, folder = self.figures(recipe), self.folder(recipe)
        if recipe in PEERS and old:
            return
        self.task.path(), self.task.calibration(self.data)  # Neither counts as the tool's time.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
                job = process.submit(quantize, self.task.name, recipe, self.data, self.file(recipe))
                seconds = job.result()
        except Exception as error:
            self.record(recipe, failure("Fails", error))
            return
        digest = hashlib.sha256()
        for file in sorted(folder.iterdir()):
            digest.update(file.read_bytes())
        scored = old if old.get("digest") == digest.hexdigest() else {}
        self.record(recipe, scored | {"digest": digest.hexdigest(), "seconds": seconds})

    def score(self, recipe: str) -> None:
        figures, path = self.figures(recipe), self.file(recipe)
        if "score" in figures or not self.is_usable(recipe):
            return
        try:
            trial = self.task.trial(runner(path), self.data)
            figures |= {
                "score": self.task.score(trial),
                "sqnr": sqnr(trial),
                "bytes": path.stat().st_size if recipe == "float" else real_graphs.size_of(path),
                "float_layers": real_graphs.float_layers(path),
            }
        except Exception as error:
            if recipe == "float":
                raise
            figures = failure("Does not run", error)
        self.record(recipe, figures)

    def time(self, recipes: list[str], seconds: float, is_busy: bool) -> None:
        """Float and the peers are always timed too: only times of one run can be compared."""
        cases, runs = self.task.timed(self.task.test(self.data)).values(), {}
        peers = [x for x in self.task.recipes if x in PEERS]
        for recipe in filter(self.is_usable, dict.fromkeys(["float", *peers, *recipes])):
            try:
                run = runner(self.file(recipe))
                for feeds in cases:
                    run(feeds)
                runs[recipe] = run
            except Exception as error:
                self.record(recipe, failure("Does not run", error))
        measure = idle_times if is_busy else interleaved_medians
        times = [measure([partial(run, x) for run in runs.values()], seconds) for x in cases]
        timings = {
            recipe: {"ms": row, "digest": self.figures(recipe).get("digest")}
            for recipe, *row in zip(runs, *times, strict=True)
        }
        replace_file(self.out / self.task.name / "latency.json", json.dumps(timings).encode())

    def results(self) -> tuple[Task, dict[str, dict]]:
        """A time is shown only beside the very file that was timed."""
        rows = {recipe: self.figures(recipe) for recipe in ["float", *self.task.recipes]}
        for recipe, timing in read(self.out / self.task.name / "latency.json").items():
            if timing["digest"] == rows[recipe].get("digest"):
                rows[recipe]["ms"] = timing["ms"]
        return self.task, rows


def arguments() -> argparse.Namespace:
    usual = [name for name, task in TASKS.items() if not task.is_optional]
    out = os.environ.get("EIGHTFOLD_BENCH_OUT", SHARED / "eightfold")
    page = Path(__file__).parents[1] / "docs" / "real-models.md"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of real samples")
    add("--models", nargs="+", choices=TASKS, default=usual)
    add("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    add("--stages", nargs="+", choices=STAGES, default=STAGES[:-1], help="all but report if unset")
    add("--out", type=Path, default=out, help="for Eightfold's files; or set EIGHTFOLD_BENCH_OUT")
    add("--seconds", type=float, default=3, help="for each timing")
    add("--busy", action="store_true", help="leave out of each latency the wait for a core")
    add("--fresh", action="store_true", help="forget these models' samples, peers and scores")
    add("--page", type=Path, default=page, help="whose table the report rewrites")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    logging.disable(logging.INFO)  # Importing ONNX Runtime's 4-bit tool turns every logger on.
    multiprocessing.set_forkserver_preload(["real_recipes", "real_tasks"])
    for name in options.models:
        bench = Bench(TASKS[name], options.data, options.out)
        recipes = [recipe for recipe in bench.task.recipes if recipe in options.recipes]
        if options.fresh:
            for folder in (SHARED, options.out):
                shutil.rmtree(folder / name, ignore_errors=True)
        if "files" in options.stages:
            for recipe in recipes:
                bench.make(recipe)
        if "scores" in options.stages:
            for recipe in ["float", *recipes]:
                bench.score(recipe)
        if "latency" in options.stages:
            bench.time(recipes, options.seconds, options.busy)
        if options.stages != ["report"]:
            print(table([bench.results()]), end="\n\n", flush=True)
    if "report" in options.stages:
        benches = [Bench(x, options.data, options.out) for x in TASKS.values() if not x.is_optional]
        write_report([bench.results() for bench in benches], options.page)


if __name__ == "__main__":
    main()
