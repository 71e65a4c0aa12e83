"""Progress bars, shown on a terminal or in a notebook and nowhere else."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")

_console = Console(stderr=True)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    if not (_console.is_terminal or _console.is_jupyter):
        yield from items
        return
    with Progress(console=_console, transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, total=total, description=escape(description))
