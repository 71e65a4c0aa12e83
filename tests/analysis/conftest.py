from functools import partial

import pytest

from eightfold.analysis import measure, timing


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    brief = partial(timing.interleaved_medians, seconds=0)
    monkeypatch.setattr(measure, "interleaved_medians", brief)
