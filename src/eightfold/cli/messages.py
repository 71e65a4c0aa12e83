"""Errors, warnings and logs on stderr."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.text import Text

from eightfold.cli.output import console_on, paragraph
from eightfold.errors import EightfoldWarning

_STYLES = {"Error": "bold red", "Missed": "bold red", "Warning": "bold yellow"}


def say(label: str, message: str) -> None:
    line = Text.assemble((f"{label}: ", _STYLES.get(label, "bold")), paragraph(message))
    console_on(sys.stderr).print(line, soft_wrap=True)


class _OncePerMessage(logging.Handler):
    """Shows each message once. What dependencies log is noise to most users, so needs `verbose`."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_ours = record.name.partition(".")[0] == "eightfold"
        message = record.getMessage()
        if (is_ours or self._verbose) and message not in self._shown:
            self._shown.add(message)
            say(record.levelname.capitalize(), message)


@contextmanager
def logs_on_stderr(verbose: bool) -> Iterator[None]:
    root, ours = logging.getLogger(), logging.getLogger("eightfold")
    handler, level, theirs = _OncePerMessage(verbose), ours.level, root.handlers

    def log_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        (ours if issubclass(category, EightfoldWarning) else root).warning("%s", message)

    root.handlers = [handler]  # Some dependencies add a handler of their own on import.
    ours.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = log_warning
            yield
    finally:
        root.handlers = theirs
        ours.setLevel(level)
