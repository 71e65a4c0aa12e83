"""A reader that crashes or hangs takes only its own process with it."""

import os
from pathlib import Path

import pytest

from eightfold.frontends import rehearsal
from eightfold.frontends.rehearsal import rehearse


def crash():
    os._exit(1)


def hang():
    while True:
        pass


def crash_on_zero(path):
    if Path(path).read_text() == "0":
        crash()


@pytest.mark.slow
def test_a_crash_and_a_hang_are_told_from_an_exception(monkeypatch):
    assert rehearse("json", os.path.getsize, ["no such file"], [], []) is None
    assert rehearse("json", crash, [], [], []) == "crashes"
    monkeypatch.setattr(rehearsal, "_SECONDS", 0.1)
    assert rehearse("json", hang, [], [], []) == "hangs"


@pytest.mark.slow
def test_a_file_that_has_changed_is_tried_again(tmp_path):
    file = tmp_path / "graph"
    for content, end in (("1", None), ("0", "crashes")):
        file.write_text(content)
        assert rehearse("json", crash_on_zero, [str(file)], [file], []) == end


def test_a_child_that_cannot_start_refuses_nothing():
    assert rehearse("no_such_framework", crash, ["unread"], [], []) is None
