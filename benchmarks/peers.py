"""Eightfold beside ONNX Runtime's quantizers and NNCF: fidelity, size, latency and the tools' time.

Each stage keeps its results in the cache, so a run can be split up, or repeated for a few models.
"""

import argparse
import hashlib
import json
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from peers_cases import CASES
from peers_recipes import RECIPES, import_tools, recipes_for
from peers_report import write_report

from eightfold.analysis.timing import interleaved_medians

# Makes x86 without VNNI multiply without saturating, as every other CPU does by itself.
EXACT = {"session.x64quantprecision": "1"}


def file_of(model: str, recipe: str) -> Path:
    return models.CACHE / "peers" / model / f"{recipe.lower().replace(' ', '-')}.onnx"


def result_of(model: str, recipe: str) -> dict:
    path = file_of(model, recipe).with_suffix(".json")
    return json.loads(path.read_text()) if path.exists() else {}


def record(model: str, recipe: str, **figures) -> None:
    print(model, recipe, figures, flush=True)
    path = file_of(model, recipe).with_suffix(".json")
    path.write_text(json.dumps(result_of(model, recipe) | figures))


def session(path: Path, settings: dict | None = None):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def quantize(model: str, recipe: str, source: Path, batches: list[dict]) -> dict:
    import_tools(recipe)
    start = time.perf_counter()
    RECIPES[recipe](source, batches, file_of(model, recipe), CASES[model].is_transformer)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": time.perf_counter() - start, "peak_mib": peak / 1024}


def make_files(model: str, recipes: list[str], data: Path, timed: bool = True) -> None:
    """Each tool runs in a process of its own, so that none inherits another's memory or threads."""
    source, batches = CASES[model].path(data), CASES[model].calibration(data)
    context = multiprocessing.get_context("forkserver")
    for recipe in recipes:
        file_of(model, recipe).parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(1, context) as process:
            cost = process.submit(quantize, model, recipe, source, batches).result()
        record(model, recipe, **(cost if timed else dict.fromkeys(cost)))


def measure_fidelity(model: str, recipes: list[str], data: Path) -> None:
    case = CASES[model]
    if not case.test_samples:
        return
    batches = case.batches(data, "test", case.test_samples)

    def outputs(path: Path, settings: dict | None = None) -> np.ndarray:
        run = session(path, settings).run
        return np.concatenate([case.read(run(None, feeds)[0], feeds) for feeds in batches])

    stored = models.CACHE / "peers" / model / f"float-{case.test_samples}.npy"
    if not stored.exists():
        np.save(stored, outputs(case.path(data)))
    expected = np.load(stored)
    for recipe in recipes:
        path = file_of(model, recipe)
        stamp = f"{hashlib.sha256(path.read_bytes()).hexdigest()} {case.test_samples}"
        if result_of(model, recipe).get("measured") != stamp:
            figures = {"here": compare(expected, outputs(path))}
            if not recipe.startswith("Eightfold"):
                figures["exact"] = compare(expected, outputs(path, EXACT))
            record(model, recipe, measured=stamp, **figures)


def compare(expected: np.ndarray, actual: np.ndarray) -> dict:
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return {
        "sqnr": float(
            10 * np.log10(np.square(expected).sum() / np.square(expected - actual).sum())
        ),
        "cosine": float(np.mean((expected * actual).sum(axis=1) / lengths)),
    }


def measure_latency(model: str, recipes: list[str], data: Path, seconds: float) -> None:
    paths = {"Float": CASES[model].path(data), **{r: file_of(model, r) for r in recipes}}
    sessions = {}
    for recipe, path in paths.items():
        try:
            sessions[recipe] = session(path)
        except Fail as error:
            if recipe.startswith("Eightfold"):
                raise
            print(f"{model} {recipe} does not load, and is left out: {error}")
    medians = {
        size: interleaved_medians(
            [partial(each.run, None, feeds) for each in sessions.values()], seconds
        )
        for size, feeds in CASES[model].timing_feeds(data).items()
    }
    for index, recipe in enumerate(sessions):
        times = {size: row[index] for size, row in medians.items()}
        record(model, recipe, milliseconds=times, bytes=paths[recipe].stat().st_size)


def main() -> None:
    stages = ["files", "fidelity", "latency", "report"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of real samples")
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--seconds", type=float, default=6, help="for each timing")
    parser.add_argument("--untimed", action="store_true", help="record no tool times")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    options = parser.parse_args()
    for model in options.models:
        recipes = [recipe for recipe in recipes_for(model) if recipe in options.recipes]
        if "files" in options.stages:
            make_files(model, recipes, options.data, timed=not options.untimed)
        if "fidelity" in options.stages:
            measure_fidelity(model, recipes, options.data)
        if "latency" in options.stages:
            measure_latency(model, recipes, options.data, options.seconds)
    if "report" in options.stages:
        results = {
            model: {recipe: result_of(model, recipe) for recipe in ["Float", *recipes_for(model)]}
            for model in CASES
        }
        write_report(results, options.docs)


if __name__ == "__main__":
    main()
