"""Long steps show on a real terminal and in a real notebook, and leave nothing behind."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.packages import need

SCRIPT = """
import sys, time
from eightfold.cli.output import say
from eightfold.progress import step, track

with step("Outer [bold]"):
    with step("Brief"):
        pass
    waiting = track(range(2), "Inner")
    next(waiting), next(waiting)
    time.sleep(1.7)
    if sys.stderr.isatty():
        say("Warning", "Mind this.")
time.sleep(1.2)
"""


@pytest.mark.slow
def test_a_terminal_shows_nested_steps_and_gets_its_cursor_back():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    script = SCRIPT + "print('After', file=sys.stderr)"
    subprocess.run([sys.executable, "-c", script], stderr=theirs, env=environment, check=True)
    os.close(theirs)
    shown = ""
    with suppress(OSError):  # Linux ends a terminal's output with an error.
        while part := os.read(ours, 1 << 16):
            shown += part.decode(errors="replace")
    assert "Outer [bold]" in shown and "Inner" in shown and "50%" in shown
    assert "Brief" not in shown
    # A message gets a line of its own, and the cursor goes up only once, over the ended bar.
    assert "\x1b[2KWarning: Mind this.\r\n" in re.sub(r"\x1b\[\d*m", "", shown)
    assert shown.count("\x1b[1A") == 1
    assert shown.rindex("Inner") < shown.index("\x1b[?25h") < shown.index("After")


@pytest.mark.slow
def test_a_pipe_gets_nothing():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True).stderr == b""


@pytest.mark.extras
def test_a_notebook_shows_steps_without_widgets():
    nbclient, nbformat = map(need, ("nbclient", "nbformat"))
    updates = []

    class Watched(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *rest)

    cell = nbformat.v4.new_code_cell("import sys; sys.modules['ipywidgets'] = None" + SCRIPT)
    Watched(nbformat.v4.new_notebook(cells=[cell])).execute()
    assert any("Outer [bold]" in each and "50%" in each for each in updates)
    assert [output.data["text/plain"] for output in cell.outputs] == [""]
