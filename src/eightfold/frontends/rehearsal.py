"""Tries a framework's reader in a child process, since a damaged file can crash or hang it."""

import faulthandler
import hashlib
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

_READY, _DONE = b"eightfold is ready\n", b"eightfold is done\n"
_TIMED_OUT = b"Timeout ("  # faulthandler prints this when its watchdog fires.
# The timeout is many times an intact model's load time. Graphs load slower per byte than weights.
_SECONDS, _SECONDS_PER_GRAPH_MB, _SECONDS_PER_WEIGHT_MB = 20, 120, 2
_IMPORT_TIMES = 3  # For busy machines, the timeout grows by this multiple of the import time.

_SAFE_CALLS: set[tuple[str, ...]] = set()  # The arguments and file digests of calls that were safe.


def rehearse(
    framework: str,
    read: Callable[..., object],
    arguments: Sequence[str],
    structure: Sequence[Path],
    weights: Sequence[Path],
) -> str | None:
    """Try `read(*arguments)` in a child process. Returns "hangs", "crashes", or `None` if safe.

    An exception is safe: the caller meets it again, and words it. `read` is a module's function.
    The files in `structure` say what to allocate and run, and those in `weights` only hold values.
    """
    call = (*arguments, *(hashlib.sha256(file.read_bytes()).hexdigest() for file in structure))
    if call in _SAFE_CALLS:
        return None
    graph_mb, weight_mb = (sum(x.stat().st_size for x in xs) / 1e6 for xs in (structure, weights))
    seconds = _SECONDS + _SECONDS_PER_GRAPH_MB * graph_mb + _SECONDS_PER_WEIGHT_MB * weight_mb
    end = _run_in_child(framework, read, arguments, seconds)
    if end is None:
        _SAFE_CALLS.add(call)
    return end


def _run_in_child(
    framework: str, read: Callable[..., object], arguments: Sequence[str], seconds: float
) -> str | None:
    if not sys.executable or getattr(sys, "frozen", False):  # A frozen app has no interpreter.
        return None
    code = f"import sys, {__name__} as rehearsal; rehearsal._in_child(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", code, framework, read.__module__, read.__name__]
    stdout = subprocess.run(
        [*command, str(seconds), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        check=False,
    ).stdout
    if _DONE in stdout or _READY not in stdout:  # Before _READY, the file is not at fault.
        return None
    return "hangs" if _TIMED_OUT in stdout else "crashes"


def _in_child(framework: str, module: str, function: str, seconds: str, *arguments: str) -> None:
    start = time.monotonic()
    importlib.import_module(framework)
    read = getattr(importlib.import_module(module), function)
    limit = float(seconds) + _IMPORT_TIMES * (time.monotonic() - start)
    # This watchdog needs no GIL, and ends the child even if its parent has gone.
    faulthandler.dump_traceback_later(limit, file=1, exit=True)
    os.write(1, _READY)
    with suppress(Exception):
        read(*arguments)
    os.write(1, _DONE)
    os._exit(0)  # Skip cleanup, since the frameworks take seconds to shut down.
