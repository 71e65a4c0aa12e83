"""Runs a script of `examples/`, and gives what its `main` returns."""

import runpy
from pathlib import Path


def run_example(name, *arguments):
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    return script["main"]([str(x) for x in arguments])
