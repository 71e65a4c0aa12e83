"""A reader that crashes or hangs takes only its own process with it."""

import os

from eightfold.frontends.rehearsal import rehearse


def crash():
    os._exit(1)


def hang():
    while True:
        pass


def test_a_crash_and_a_hang_are_told_from_an_exception():
    assert rehearse("json", os.path.getsize, ["no such file"], 60) is None
    assert rehearse("json", crash, [], 60) == "crashes"
    assert rehearse("json", hang, [], 1) == "has not finished after 1 seconds"


def test_a_child_that_cannot_start_refuses_nothing():
    assert rehearse("no_such_framework", crash, [], 60) is None
