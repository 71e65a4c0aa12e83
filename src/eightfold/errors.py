"""The errors that Eightfold raises on purpose, and the phrases that they share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class EightfoldError(Exception):
    """The base of every error that Eightfold raises on purpose."""


class ConfigError(EightfoldError, ValueError):
    """A setting is invalid, matches nothing, or cannot be honoured by the target."""


class DataError(EightfoldError, ValueError):
    """Samples are missing, unreadable, or do not fit the model."""


class ModelError(EightfoldError, ValueError):
    """A model cannot be read, exported, run or quantized."""


class AccuracyError(ModelError):
    """Quantization gave only a file with the verdict "ruined", which `result` holds."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class OutputError(EightfoldError, OSError):
    """A result cannot be written."""


class MissingExtraError(EightfoldError, ImportError):
    """An optional dependency is not installed."""


class EightfoldWarning(UserWarning):
    """A warning of something that will cost accuracy, speed or time unless the user acts."""


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known names most like a mistyped one."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0)
    return f"Nearest: {listing(by_lower[match] for match in close)}." if close else ""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def check_version(found: object, newest: int, what: str, error: type[EightfoldError]) -> None:
    """Refuse stored data that this release cannot read."""
    if not isinstance(found, int) or isinstance(found, bool) or found < 1:
        hint = " Write it without quotes." if isinstance(found, str) else ""
        raise error(
            f"{what} has no valid format version: {found!r} is no whole number above 0.{hint}"
        )
    if found > newest:
        raise error(
            f"{what} has format version {found}, but this Eightfold reads versions up to "
            f"{newest}. Upgrade Eightfold."
        )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'Install it with pip install ".[{extra}]" in a checkout, '
            f'or pip install "eightfold[{extra}]".'
        ) from error


def printable(text: str) -> str:
    """`text` with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
