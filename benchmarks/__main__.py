"""Measures the tables that docs/benchmarks.md has marks for, and writes the page.

With no folder of samples, it prints the headline rows that need none.
"""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import page
from benchmarks.models import RUN

QUIET = {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1", "CI": "true", "TF_CPP_MIN_LOG_LEVEL": "2"}
JAX, TENSORFLOW, TORCH = ({"KERAS_BACKEND": name} for name in ("jax", "tensorflow", "torch"))
HUB = JAX | {"PYTHONPATH": str(page.ROOT / ".venv" / "keras-3.15.1")}

# Each is a function that takes the data folder and yields rows, with the environment that it needs.
TABLES = {
    "quantization.models": {},
    "quantization.headlines": {},
    "generation.generation": {},
    "pytorch_peer.pytorch": {},
    "quantization.efforts": {},
    "costs.costs": {},
    "unseen.unseen": {},
    "verdicts.verdicts": {},
    "verdicts.foretold": {},
    "openvino_files.openvino": {},
    "tensorflow_files.litert": {},
    "tensorflow_files.saved_model": {},
    "edge.npu": {},
    "edge.streaming": {},
    "keras_training.keras_steps": JAX,
    "modules.module_steps": {},
    "modules.routes": {},
    "debugger.debugger_cost": {},
    "tuning.tuning": {},
    "calibration.reading": {},
    "calibration.memory": {},
    "scale.depth": {},
    "scale.large_model": {},
    "calibration.observers": {},
    "keras_hub_models.hub_training": HUB,
    "keras_hub_models.hub_photos": HUB,
    "distillation.four_bits": {},
    "gradients.gradient_rules": JAX,
    "keras_training.keras_fashion": TENSORFLOW,
    "modules.module_fashion": {},
    "modules.ties": {},
    "applications.applications": TORCH,
    "debugger.faults": {},
    "operators.operators": {},
}
NAMES = {table.partition(".")[2]: table for table in TABLES}
WITHOUT_FOLDER = ["headlines", "generation"]


def measure(name: str, data: Path | None) -> None:
    module = importlib.import_module(f"benchmarks.{NAMES[name].partition('.')[0]}")
    rows = []
    for row in getattr(module, name)(data):
        if not rows:
            print(*row, sep=" | ")
        print(*row.values(), sep=" | ", flush=True)
        rows.append(row)
    if data:  # Rows from other samples must not reach the page.
        (RUN / f"{name}.json").write_text(json.dumps({"machine": page.machine(), "rows": rows}))
    shutil.rmtree(RUN / name, ignore_errors=True)  # Rows that were kept in case it stopped.


def in_its_own_process(name: str, data: Path | None) -> None:
    """Keras has one backend in a process, and no table may inherit another's threads."""
    start, command = time.perf_counter(), [sys.executable, "-m", "benchmarks", "--here", name]
    subprocess.run(
        command + (["--data", data] if data else []), env=os.environ | QUIET | TABLES[NAMES[name]]
    )
    print(f"The table {name} took {time.perf_counter() - start:.0f} s.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"only print these, of: {', '.join(NAMES)}")
    parser.add_argument("--data", type=Path, help="the folder of real samples")
    parser.add_argument("--resume", action="store_true", help="finish the last run")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(NAMES):
        parser.error(f"There is no table {', '.join(unknown)}.")
    if not options.data:
        options.tables = options.tables or WITHOUT_FOLDER
        if others := set(options.tables) - {*WITHOUT_FOLDER, "operators"}:
            parser.error(f"Give --data, the folder of samples, for {', '.join(others)}.")
    if not shutil.which("espeak-ng"):
        parser.error("Install espeak-ng, which speaks the samples of the speech models.")
    if not (options.tables or options.resume):
        shutil.rmtree(RUN, ignore_errors=True)
    RUN.mkdir(parents=True, exist_ok=True)
    files = {name: RUN / f"{name}.json" for name in NAMES if name in page.marks()}
    for name in options.tables or [name for name, file in files.items() if not file.exists()]:
        (measure if options.here else in_its_own_process)(name, options.data)
    if options.tables:
        return
    if failed := [name for name, file in files.items() if not file.exists()]:
        sys.exit(f"These failed, so the page is unchanged: {', '.join(failed)}. Use --resume.")
    page.write({name: json.loads(file.read_text()) for name, file in files.items()})


if __name__ == "__main__":
    main()
