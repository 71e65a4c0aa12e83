"""The manual's code runs, its links lead somewhere, and its generated page is up to date."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import eightfold as ef
from eightfold.cli import main
from scripts.list_supported import PAGE, page
from tests.support.packages import need
from tests.support.workspace import write_files

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- extras -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks_of(path):
    found = BLOCK.findall(path.read_text(encoding="utf-8"))
    return [
        (bool(extras), language, code) for extras, language, code in found if language != "text"
    ]


def cases():
    for path in PAGES:
        blocks = blocks_of(path)
        if not all(extras for extras, _, _ in blocks):
            yield pytest.param(path, False, id=path.stem, marks=pytest.mark.slow)
        if any(extras for extras, _, _ in blocks):
            yield pytest.param(path, True, id=f"{path.stem} with extras", marks=pytest.mark.extras)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


def serve_a_tiny_decoder(monkeypatch):
    """It stands in for each `hf://` name, so that the pages run quickly and offline."""
    hub = need("huggingface_hub")
    from tests.support.pretrained import saved

    folder = saved("llama", Path("hub").resolve())
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: folder)


@pytest.mark.parametrize(("path", "with_extras"), list(cases()))
def test_code_blocks_run(path, with_extras, workspace, monkeypatch):
    namespace = {"__name__": "__docs__"}
    for extras, language, code in blocks_of(path):
        if extras and not with_extras:
            continue
        if "hf://" in code:
            serve_a_tiny_decoder(monkeypatch)
        if language == "python":
            exec(compile(code, path.name, "exec"), namespace)
        elif language == "toml":
            Path("block.toml").write_text(code, encoding="utf-8")
            ef.QuantConfig.load("block.toml")
        elif language == "cpp":
            # It needs tflite-micro's headers, so only the names from our header are checked.
            data = np.load("calibration.npy")
            ef.quantize("model.onnx", data, target="litert-micro").save("wake.cc")
            header = Path("wake.h").read_text(encoding="utf-8")
            names = set(re.findall(r"g_wake_\w+", code))
            assert names and names <= set(re.findall(r"\w+", header))
        else:
            assert language == "sh"
            for line in filter(str.strip, code.replace("\\\n", " ").splitlines()):
                words = shlex.split(line, comments=True)
                if words[:1] == ["eightfold"]:
                    assert main(words[1:]) == 0, line
                else:
                    subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_commands_too_long_to_run_here_name_real_scripts_flags_and_targets(path):
    text = path.read_text(encoding="utf-8")
    scripts = r"python (?:-m )?(benchmarks|examples|scripts)(?:[./](\w+))?([^`\n]*)"
    for folder, name, arguments in re.findall(scripts, text):
        source = (ROOT / folder / f"{name or '__main__'}.py").read_text(encoding="utf-8")
        assert [x for x in re.findall(r"--[\w-]+", arguments) if f'"{x}"' not in source] == []
    for target in re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(encoding="utf-8")


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    prose = BLOCK.sub("", path.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / name if name else path
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), anchor


def test_every_example_of_the_readme_runs():
    """Only the commands that install and test the project are left to a reader."""
    found = BLOCK.findall(PAGES[0].read_text(encoding="utf-8"))
    lines = [x for _, language, code in found if language == "text" for x in code.splitlines()]
    assert {line.split()[0] for line in lines} <= {"make", "pip"}


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [path.name for path in PAGES[1:] if f"{path.name})" not in readme] == []


def test_the_list_of_supported_layers_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run scripts/list_supported.py"
