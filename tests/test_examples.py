"""The examples that make their own data run at a small size, and reach a real score."""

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
