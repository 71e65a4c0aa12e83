import json

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.cli import main
from eightfold.quanters import Auto, FixedRange
from tests.debugging.cases import IMAGES, chain, planted
from tests.support import run, sqnr

NAME = "[bold red]c2[/]\x1b[2J"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = chain()
    model.graph.node[2].name = NAME
    onnx.save(model, "float.onnx")
    np.save("data.npy", IMAGES[:8])
    planted(NAME, model, weight=Auto(bits=3)).save("int8.onnx")
    return tmp_path


def test_it_prints_the_ranking_as_text_and_writes_both_files(folder, capsys):
    command = "debug float.onnx int8.onnx --data data.npy --html r.html --csv l.csv --top 2"
    assert main(command.split()) == 0
    printed = capsys.readouterr().out
    assert "One layer hurts this model: [bold red]c2[/]\\x1b[2J." in printed
    assert "only 3 bits" in printed and "\x1b" not in printed
    assert "only 3 bits" in (folder / "r.html").read_text("utf-8")
    assert (folder / "l.csv").read_text().startswith("op_name,tensor_idx,")


def test_its_saved_config_mends_the_model(folder, capsys):
    (folder / "bad.toml").write_text(
        '[[rules]]\nname = "c3"\nactivation = "Auto"\nweight = { bits = 3 }'
    )
    assert main("debug float.onnx --data data.npy --config bad.toml".split()) == 0
    assert "--save-config" in capsys.readouterr().out
    assert (
        main("debug float.onnx --data data.npy --config bad.toml --save-config new.toml".split())
        == 0
    )
    bad, new = (ef.quantize("float.onnx", IMAGES, config=x) for x in ("bad.toml", "new.toml"))
    expected = run("float.onnx", IMAGES)
    assert sqnr(expected, run(new, IMAGES)) > sqnr(expected, run(bad, IMAGES)) + 10


def test_it_quantizes_by_itself_and_gives_json(folder, capsys):
    assert main("debug float.onnx --data data.npy --exclude c1 --json".split()) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["healthy"]
    assert {x["name"] for x in document["ranking"]} == {NAME, "c3", "flat", "head"}


@pytest.mark.parametrize(
    "arguments", ["int8.onnx float.onnx", "float.onnx --html float.onnx", "float.onnx gone.onnx"]
)
def test_bad_input_is_status_2(folder, capsys, arguments):
    assert main(["debug", *arguments.split(), "--data", "data.npy"]) == 2
    assert "did not expect" not in capsys.readouterr().err


def test_rules_are_left_out_where_quantizing_again_does_better(folder, capsys):
    """A rule for the narrow range would keep equalization away from the outlier beside it."""
    model = chain(outlier=100)
    onnx.save(model, "float.onnx")
    planted("c3", model, activation=FixedRange(0, 0.5), effort="fast").save("other.onnx")
    command = "debug float.onnx other.onnx --data data.npy --save-config mended.toml --html r.html"
    assert main(command.split()) == 0
    assert "run `eightfold quantize` on the float model" in capsys.readouterr().out
    assert "The config that mends it" not in (folder / "r.html").read_text("utf-8")
    mended = ef.quantize(model, IMAGES, config="mended.toml")
    assert sqnr(run(model, IMAGES), run(mended, IMAGES)) > 30
