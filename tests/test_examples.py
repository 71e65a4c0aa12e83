"""The examples that make their own data run at a small size, and reach a real score."""

import json
from pathlib import Path

import pytest

from tests.support.examples import run_example
from tests.support.packages import need

pytestmark = pytest.mark.extras


def test_the_pytorch_classifier_keeps_its_accuracy(tmp_path):
    need("torch")
    accuracy = run_example("pytorch_classifier", "--images", 2000, "--output", tmp_path)
    assert accuracy["8 bits"] > accuracy["Float"] - 0.02 > 0.8
    assert accuracy["4-bit weights, fine-tuned"] > accuracy["Float"] - 0.02
    assert (tmp_path / "digits.int8.onnx").stat().st_size < 50_000


def test_the_keyword_spotter_becomes_a_c_array(tmp_path):
    report = run_example("keyword_spotter", "--clips", 1000, "--output", tmp_path)
    assert report.quantized_accuracy > report.float_accuracy - 0.03 > 0.6
    assert "g_keywords_" in (tmp_path / "keywords.h").read_text(encoding="utf-8")


def test_the_notebook_finds_the_planted_layer_and_mends_it(monkeypatch):
    """Its cells run in this process, since a kernel would import PyTorch again."""
    need("torch")
    folder = Path(__file__).parents[1] / "examples"
    monkeypatch.syspath_prepend(folder)
    names = {}
    with pytest.warns(UserWarning, match="ruined"):
        for cell in json.loads((folder / "mend_a_layer.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
    assert (names["worst"].name, names["worst"].cause) == ("3", "outlier channel")
    exact = names["before"].float_accuracy
    assert names["before"].quantized_accuracy < 0.3 and exact > 0.8
    assert min(names[x].quantized_accuracy for x in ("after", "default")) > exact - 0.02
    assert names["default"].float_kernels == 0
