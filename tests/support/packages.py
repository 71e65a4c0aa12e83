"""Optional packages, whose absence skips a test, except where all of them must be there."""

import importlib
import logging
import os
import platform
import shutil
import sys

import pytest

# As the markers in pyproject.toml have it.
_HAS_WHEEL = {
    "paddle": sys.version_info < (3, 14) and platform.machine() in ("x86_64", "AMD64", "arm64"),
    "tflite_micro": (platform.machine(), sys.platform) == ("x86_64", "linux"),
}


def _is_required(name):
    return bool(os.environ.get("REQUIRE_EXTRAS")) and _HAS_WHEEL.get(name.partition(".")[0], True)


def need(module):
    found = importlib.import_module(module) if _is_required(module) else pytest.importorskip(module)
    # pytest captures each logger that does not propagate, and PyTorch would then log every trace.
    logging.getLogger("torch.__trace").propagate = True
    return found


def need_program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if _is_required(name) else pytest.skip)(f"{name} is not on PATH")
    return path
