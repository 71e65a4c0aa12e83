"""Prints results on stdout and messages on stderr, with markup and control codes escaped."""

import errno
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from eightfold.errors import EightfoldWarning, OutputError, printable

_UNLIMITED_WIDTH = 10_000
_STYLES = {"Error": "bold red", "Missed": "bold red", "Warning": "bold yellow"}


@dataclass(frozen=True)
class Outcome:
    """What a command returns.

    Attributes:
        document: The result for `--json`.
        blocks: The result for people: paragraphs, and what `table` and `summary` make.
        missed: A sentence for each threshold that was missed. Any makes the exit status 1.
    """

    document: Mapping[str, Any]
    blocks: Sequence[str | Table]
    missed: Sequence[str] = ()

    def print(self, as_json: bool) -> None:
        if not sys.stdout:
            raise OutputError("Cannot print the result: stdout is closed.")
        try:
            self._print_json_or_text(as_json)
            sys.stdout.flush()
        except OSError as cause:
            # Python would flush stdout again at exit, fail, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise OutputError(f"Cannot print the result to stdout: {cause.strerror}.") from cause

    def _print_json_or_text(self, as_json: bool) -> None:
        if as_json:
            sys.stdout.write(json.dumps(_jsonable(self.document), indent=2) + "\n")
            return
        console = console_on(sys.stdout)
        for index, block in enumerate(self.blocks):
            if index:
                console.print()
            if isinstance(block, str):
                console.print(paragraph(block), soft_wrap=True)
            elif console.is_terminal:
                console.print(block)
            else:
                with console.capture() as padded:
                    console.print(block)
                console.out("\n".join(line.rstrip() for line in padded.get().splitlines()))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    columns = (Column(plain(heading), overflow="fold") for heading in headings)
    built = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        built.add_row(*map(plain, row))
    return built


def summary(rows: Iterable[tuple[str, str]]) -> Table:
    """A table of headings and lines, without the warnings, which were logged to stderr."""
    built = table(("", ""), (row for row in rows if row[0] != "Warning"))
    built.show_header = False
    built.columns[0].style, built.columns[0].no_wrap = "bold", True
    return built


def held_out_rows(check: Any) -> list[tuple[str, str]]:
    """The summary row for a check's SQNR on held-out samples, if it has one."""
    if not check.held_out or check.sqnr is None or check.generation:
        return []
    return [("Held out", f"{check.sqnr:.1f} dB SQNR, on {check.samples} samples")]


def plain(value: object) -> Text:
    """`value` as one line, with control and unencodable characters escaped."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(printable(str(value)).encode(encoding, "backslashreplace").decode(encoding))


def paragraph(text: str) -> Text:
    return Text("\n").join(map(plain, text.split("\n")))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise, since Rich would exit with status 1, which here means a missed threshold."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def console_on(stream: TextIO) -> Console:
    """A Rich console that wraps lines only on a terminal, so that `grep` finds whole names."""
    return _Console(
        file=stream, highlight=False, width=None if stream.isatty() else _UNLIMITED_WIDTH
    )


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity or NaN.
    return value if isinstance(value, int | float | None) else str(value)


def say(label: str, message: str) -> None:
    line = Text.assemble((f"{label}: ", _STYLES.get(label, "bold")), paragraph(message))
    # Rich would write past the stand-in for stderr that keeps messages above a progress bar.
    with (console := console_on(sys.stderr)).capture() as captured:
        console.print(line, soft_wrap=True)
    sys.stderr.write(captured.get())


class _OncePerMessage(logging.Handler):
    """Logs each message once. Dependencies' messages are shown only with `verbose`."""

    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_from_eightfold = record.name.partition(".")[0] == "eightfold"
        message = record.getMessage()
        if (is_from_eightfold or self._verbose) and message not in self._shown:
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
