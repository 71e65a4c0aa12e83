from functools import partial

import pytest

from eightfold.analysis import timing, verification


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    brief = partial(timing.interleaved_medians, seconds=0)
    monkeypatch.setattr(verification, "interleaved_medians", brief)
