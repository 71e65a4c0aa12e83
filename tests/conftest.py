import os
import random
import sys

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("NNCF_CI", "1")
os.environ.setdefault("CI", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models here are tiny: optimising them takes longer than running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Give a test the same random weights on every run. Both Keras 2 and 3 draw from `random`."""
    random.seed(0)
    for package, seed in (("torch", "manual_seed"), ("paddle", "seed")):
        if package in sys.modules:
            getattr(sys.modules[package], seed)(0)
