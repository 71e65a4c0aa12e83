"""The front ends for Paddle. Importing this package does not import Paddle."""

import warnings
from typing import Any

from eightfold.errors import import_extra


def import_paddle(purpose: str = "A Paddle model") -> Any:
    """Paddle, without its advice on compiling extensions, or an error that names the extra."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")
        return import_extra("paddle", "paddle", purpose)
