"""Shows the steps that are running, on a terminal or in a notebook and nowhere else."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table

T = TypeVar("T")

_PERIOD = 0.5  # Seconds between redraws. A step that ends sooner is never shown.


class _Board:
    """One display for all steps, since they nest, and a thread that redraws it while any runs."""

    def __init__(self) -> None:
        self.console = Console(stderr=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TaskProgressColumn(),
        )
        self.steps = Progress(*columns, TimeElapsedColumn(), console=self.console)
        self._lock, self._display = threading.RLock(), ExitStack()

    @contextmanager
    def showing(self, description: str, total: int | None) -> Iterator[Callable[[], None]]:
        with self._lock:
            if not self.steps.tasks:
                self._display.enter_context(self._redrawn())
            task = self.steps.add_task(description, total=total)
        try:
            yield partial(self._advance, task)
        finally:
            if task in self.steps.task_ids:
                self._end(task)

    def _advance(self, task: TaskID) -> None:
        with suppress(KeyError):
            self.steps.advance(task)

    def _end(self, task: TaskID) -> None:
        """The steps inside it end too, since a traceback can keep their generators waiting."""
        with self._lock:
            for each in self.steps.task_ids:
                if each >= task:
                    self.steps.remove_task(each)
            if not self.steps.tasks:
                self._display.close()

    def _table(self) -> Table:
        """One line for all. Redrawing several would erase what a logger has written meanwhile."""
        shown = [task for task in self.steps.tasks if (task.elapsed or 0) >= _PERIOD]
        if not shown:
            return Table.grid()
        line = copy(next((task for task in reversed(shown) if task.total), shown[-1]))
        line.description = " > ".join(dict.fromkeys(task.description for task in shown))
        line.start_time = shown[0].start_time
        return self.steps.make_tasks_table([line])

    def _redrawn(self) -> AbstractContextManager[object]:
        if self.console.is_jupyter:
            return _in_notebook(self._table)
        return Live(
            console=self.console,
            get_renderable=self._table,
            refresh_per_second=1 / _PERIOD,
            transient=True,
            # What `evaluate` prints goes above the bars, unless it is piped elsewhere.
            redirect_stdout=sys.stdout.isatty(),
        )


@contextmanager
def _in_notebook(table: Callable[[], Table]) -> Iterator[None]:
    """Rich's own display needs ipywidgets, which many notebooks lack."""
    from IPython.display import DisplayHandle

    output, ended = DisplayHandle(), threading.Event()

    def redraw() -> None:
        if ended.wait(_PERIOD):
            return
        output.display(table())
        while not ended.wait(_PERIOD):
            output.update(table())
        output.update({"text/plain": ""}, raw=True)

    thread = threading.Thread(target=redraw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


_board = _Board()


@contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show that a block or a function is running. It yields a function that counts a part done."""
    if _board.console.is_terminal or _board.console.is_jupyter:
        with _board.showing(description, total) as advance:
            yield advance
    else:
        yield lambda: None


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    with step(description, len(items) if isinstance(items, Sized) else total) as advance:
        for item in items:
            yield item
            advance()
