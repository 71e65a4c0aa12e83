"""Tries a framework's reader in a child process, since a damaged file can crash or hang it."""

import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

_READY, _DONE = b"eightfold is ready\n", b"eightfold is done\n"
# Many times what a whole model takes. A graph costs more by the byte than its weights do.
_SECONDS, _SECONDS_PER_GRAPH_MB, _SECONDS_PER_WEIGHT_MB = 30, 120, 2


def time_allowed(graph: Path, weights: Sequence[Path]) -> float:
    for_graph = _SECONDS_PER_GRAPH_MB * graph.stat().st_size
    for_weights = _SECONDS_PER_WEIGHT_MB * sum(file.stat().st_size for file in weights)
    return _SECONDS + (for_graph + for_weights) / 1e6


def rehearse(
    framework: str, read: Callable[..., object], arguments: Sequence[str], seconds: float
) -> str | None:
    """How `read(*arguments)` ended its process, or `None` if it is safe to call in this one.

    An exception is safe: the caller meets it again, and words it. `read` is a module's function.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # There is no interpreter to start.
        return None
    code = f"import sys, {__name__} as rehearsal; rehearsal._in_child(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", code, framework, read.__module__, read.__name__]
    with subprocess.Popen(
        [*command, *arguments],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    ) as child:
        try:
            if not any(line.endswith(_READY) for line in child.stdout or ()):
                return None  # It has not touched the file.
            return None if _DONE in child.communicate(timeout=seconds)[0] else "crashes"
        except subprocess.TimeoutExpired:
            return f"has not finished after {seconds:.0f} seconds"
        finally:
            child.kill()


def _in_child(framework: str, module: str, function: str, *arguments: str) -> None:
    importlib.import_module(framework)
    read = getattr(importlib.import_module(module), function)
    os.write(1, _READY)
    with suppress(Exception):
        read(*arguments)
    os.write(1, _DONE)
    os._exit(0)  # The frameworks take seconds to shut down.
