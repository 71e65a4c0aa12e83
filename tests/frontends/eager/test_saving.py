"""Nothing that is saved holds calibration samples, and a loaded QAT model still converts."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eightfold as ef
from eightfold.compat.paddle_quantization import PTQ
from tests.frontends.eager.networks import (
    IMAGES,
    in_paddle,
    in_torch,
    outputs,
    state_of,
    steps_apart,
    unit,
)
from tests.support import normal, run

pytestmark = pytest.mark.extras

STORED = Path(__file__).parents[2] / "stored" / "0.1"
CONVERT = """
import pickle, sys, eightfold
with open(sys.argv[1], "rb") as file:
    eightfold.convert(pickle.load(file)).save(sys.argv[2])
"""


def holds_samples(content, samples=IMAGES):
    return any(sample.ravel()[:4].tobytes() in content for sample in samples)


def keep_input(module, inputs, result):
    module.last = inputs[0]


def picklable(nn):
    nn.seed(0)
    model = nn.Sequential(unit(nn, 3, 4, 3, nn.ReLU()), nn.Flatten(), nn.Linear(256, 5))
    nn.hook(model[0], keep_input)
    model.eval()
    return model


def test_no_pickle_holds_samples_and_another_process_converts(nn, tmp_path):
    qat = ef.prepare_qat(model := picklable(nn), IMAGES)
    assert holds_samples(pickle.dumps(IMAGES))
    for each in (qat, state_of(qat), ef.convert(qat), ef.quantize(model, IMAGES), model):
        assert not holds_samples(pickle.dumps(each))
    (tmp_path / "qat").write_bytes(content := pickle.dumps(qat))
    subprocess.run(
        [sys.executable, "-c", CONVERT, tmp_path / "qat", tmp_path / "m.onnx"], check=True
    )
    expected = outputs(nn, qat, {"x": IMAGES})
    np.testing.assert_array_equal(outputs(nn, pickle.loads(content), {"x": IMAGES}), expected)
    assert steps_apart(expected, [run(tmp_path / "m.onnx", IMAGES)]) < 0.5


def test_a_model_that_is_being_calibrated_pickles_without_its_batches():
    nn = in_paddle()
    ready = PTQ(ef.QuantConfig()).quantize(nn.Sequential(nn.Conv2d(3, 4, 1)))
    ready(nn.tensor(IMAGES))
    assert not holds_samples(pickle.dumps(ready))


def test_a_module_that_the_first_release_saved_whole():
    nn, path, samples = in_torch(), STORED / "qat-module.pt", normal(16, 8)
    import torch

    stored = torch.load(path, weights_only=False)
    qat, expected = stored["qat"], [stored["outputs"].numpy()]
    assert steps_apart(expected, outputs(nn, qat, {"x": samples})) < 0.5
    assert steps_apart(expected, [run(ef.convert(qat), samples)]) < 0.5
    torch.save(qat, again := io.BytesIO(), pickle_protocol=4)
    assert holds_samples(path.read_bytes(), samples)
    assert not holds_samples(again.getvalue(), samples)
