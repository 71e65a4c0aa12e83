import json
import logging
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import typer

import eightfold as ef
from eightfold.cli.app import app
from eightfold.cli.output import Outcome


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "eightfold.cli", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jinja2", "keras", "numpy", "onnx", "onnx_ir", "onnxruntime"}
    assert done.returncode == 0
    assert "quantize" in done.stdout


def test_version(eightfold):
    done = eightfold("--version")
    assert (done.status, done.out) == (0, f"eightfold {ef.__version__}\n")


@pytest.mark.parametrize("command", ["quantize", "verify", "inspect", "debug", "tune", "demo"])
def test_every_command_takes_the_shared_options(eightfold, command):
    shown = eightfold(f"{command} --help").out
    assert "--json" in shown
    assert "--verbose" in shown


@pytest.mark.parametrize("command", ["--verbose inspect no.onnx", "inspect no.onnx --verbose"])
def test_verbose_shows_the_traceback(eightfold, command):
    done = eightfold(command)
    assert done.status == 2
    assert "Traceback (most recent call last):" in done.err
    assert done.err.endswith("Error: no.onnx does not exist. Check the path.\n")


def test_an_unexpected_error_is_not_taken_for_a_missed_threshold(eightfold, monkeypatch):
    monkeypatch.setattr("eightfold.inspection.inspect_model", lambda *_: 1 / 0)
    done = eightfold("inspect model.onnx")
    assert done.status == 2
    assert "ZeroDivisionError" in done.err
    assert "--verbose" in done.err
    assert "Traceback" not in done.err


def test_noise_stays_out_of_the_result(eightfold, monkeypatch):
    from eightfold.inspection import inspect_model

    def noisy(*arguments):
        print("chatter")
        logging.getLogger("library").warning("their log")
        warnings.warn("their warning", stacklevel=1)
        for _ in range(2):
            logging.getLogger("eightfold.part").warning("our warning")
            warnings.warn("our warning", ef.EightfoldWarning, stacklevel=1)
        return inspect_model(*arguments)

    monkeypatch.setattr("eightfold.inspection.inspect_model", noisy)
    done = eightfold("inspect model.onnx --json")
    assert done.json["kind"] == "float"
    assert done.err == "chatter\nWarning: our warning\n"
    verbose = eightfold("inspect model.onnx --verbose").err
    assert "their log" in verbose
    assert "their warning" in verbose


def test_json_is_valid_whatever_the_values(capsys):
    values = [float("inf"), np.float32("nan"), np.int64(3), np.ones(1), Path("é"), None, True]
    Outcome({"values": values}, []).print(as_json=True)
    assert json.loads(capsys.readouterr().out) == {"values": [None, None, 3, [1], "é", None, True]}


def test_names_in_errors_are_text(eightfold):
    eightfold("inspect", "[/red]\x1b[2J.onnx").refused(r"[/red]\x1b[2J.onnx")


def test_paths_with_spaces_and_accents_on_an_ascii_terminal(eightfold):
    folder = Path("mes modèles [v2]")
    folder.mkdir()
    model, data = (shutil.copy(name, folder) for name in ("model.onnx", "data.npy"))
    output = folder / "résultat final.onnx"
    arguments = ("quantize", model, "--data", data, "-o", output)
    done = python("-m", "eightfold.cli", *arguments, PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    assert r"r\xe9sultat final.onnx" in done.stdout
    assert output.read_bytes() == Path("int8.onnx").read_bytes()


def test_the_reference_names_every_option():
    reference = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    commands = typer.main.get_command(app).commands
    del commands["demo"]  # It has a page of its own.
    flags = {flag for c in commands.values() for option in c.params for flag in option.opts}
    assert "--min-sqnr" in flags
    assert [flag for flag in flags if flag.startswith("-") and f"`{flag}" not in reference] == []


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["> /dev/full", ">&-"])
def test_a_full_or_closed_stdout_is_named(eightfold, redirection):
    command, program = f'"$0" inspect int8.onnx {redirection}', Path(sys.executable).parent
    done = subprocess.run(
        ["sh", "-c", command, program / "eightfold"], capture_output=True, text=True
    )
    assert done.returncode == 2 and "stdout" in done.stderr and "Traceback" not in done.stderr


def test_an_output_that_ends_in_a_separator_is_refused(eightfold):
    done = eightfold("quantize model.onnx --data data.npy -o out/")
    assert done.status == 2 and "folder" in done.err and not Path("out").exists()
