"""Joins the commands into one program, and turns each way that it can end into an exit status."""

import functools
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from eightfold import __version__
from eightfold.cli.debug import debug
from eightfold.cli.demo import demo
from eightfold.cli.inspect import inspect as inspect_command
from eightfold.cli.output import Outcome, logs_on_stderr, say
from eightfold.cli.quantize import quantize
from eightfold.cli.tune import tune
from eightfold.cli.verify import verify
from eightfold.errors import DataError, EightfoldError, ModelError

SUCCESS, MISSED_THRESHOLD, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
# For each error type, the command arguments that name the files to cite in the message.
_FILE_ARGS: dict[type, tuple[str, ...]] = {
    ModelError: ("model", "float_model", "quantized"),
    DataError: ("data", "statistics"),
}

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show all logs, and an error's traceback.")
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    try:
        app(arguments, prog_name="eightfold")
    except SystemExit as stop:
        return int(stop.code or SUCCESS)
    return SUCCESS


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"eightfold {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    verbose: Verbose = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn a trained network into an INT8 file that runs on integer kernels.

    Exit status: 0 for success, 1 for a missed threshold, 2 for bad input.
    """


def _register_command(command: Callable[..., Outcome]) -> None:
    """Add a command, with the options, error handling and output that all commands share."""

    def run(
        *, context: typer.Context, json: Json = False, verbose: Verbose = False, **own: Any
    ) -> None:
        verbose = verbose or context.find_root().params["verbose"]
        with (
            _print_errors_and_exit(verbose, own),
            _treat_sigterm_as_ctrl_c(),
            logs_on_stderr(verbose),
            redirect_stdout(sys.stderr),  # What a dependency prints must not get into the result.
        ):
            outcome = command(**own)
        with _print_errors_and_exit(verbose, own):
            outcome.print(as_json=json)
        for threshold in outcome.missed:
            say("Missed", threshold)
        raise typer.Exit(MISSED_THRESHOLD if outcome.missed else SUCCESS)

    *shared, _ = inspect.signature(run).parameters.values()
    parameters = [*inspect.signature(command, eval_str=True).parameters.values(), *shared]
    functools.update_wrapper(run, command, assigned=("__name__", "__doc__"))
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command()(run)


@contextmanager
def _print_errors_and_exit(verbose: bool, arguments: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        say("Interrupted", "no file was left half written.")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if verbose:
            say("Details", traceback.format_exc().rstrip())
        say("Error", _error_file_prefix(error, arguments) + _error_message(error))
        raise typer.Exit(BAD_INPUT) from None


def _error_file_prefix(error: Exception, arguments: Mapping[str, Any]) -> str:
    """A message prefix naming the files that an error is about, unless it names them already."""
    lists = {name: x if isinstance(x, list) else [x] for name, x in arguments.items() if x}
    paths = [str(path) for name in _FILE_ARGS.get(type(error), ()) for path in lists.get(name, ())]
    given = (str(x) for values in lists.values() for x in values if isinstance(x, Path))
    text = str(error)
    # A bare word such as `data` can be in any sentence, so it counts only at the start.
    is_named = any(text.startswith(path) or (Path(path).suffix and path in text) for path in given)
    return f"{' or '.join(dict.fromkeys(paths))}: " if paths and not is_named else ""


def _error_message(error: Exception) -> str:
    if isinstance(error, EightfoldError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Use smaller batches, or a machine with more memory."
    return (
        f"Eightfold did not expect this {type(error).__name__}: {str(error)[:500]}\n"
        "Run again with --verbose to see where it came from."
    )


@contextmanager
def _treat_sigterm_as_ctrl_c() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a cancelled job removes its temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


for _command in (quantize, verify, inspect_command, debug, tune, demo):
    _register_command(_command)
