"""Controls how much the export and conversion libraries log."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def log_level(level: int, *names: str) -> Iterator[None]:
    """Set the named loggers to `level` for the block."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield
