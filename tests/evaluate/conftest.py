from functools import partial

import pytest

from eightfold.evaluate import timing


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    brief = partial(timing.idle_times, seconds=0)
    monkeypatch.setattr(timing, "idle_times", brief)
