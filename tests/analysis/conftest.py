from functools import partial

import pytest

from eightfold.analysis import verification


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    brief = partial(verification.interleaved_medians, seconds=0)
    monkeypatch.setattr(verification, "interleaved_medians", brief)
