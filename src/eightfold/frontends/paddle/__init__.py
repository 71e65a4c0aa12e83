"""The front ends for Paddle. Importing this package does not import Paddle."""

import logging
import os
import warnings
from typing import Any

from eightfold.errors import import_extra


def import_paddle(purpose: str = "A Paddle model") -> Any:
    """Import Paddle quietly, or raise an error that names the missing extra."""
    os.environ.setdefault("GLOG_minloglevel", "2")
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        paddle = import_extra("paddle", "paddle", purpose)
    # Importing Paddle reconfigures the root logger, which turns on every library's log.
    root.setLevel(level)
    root.handlers[:] = handlers
    return paddle
