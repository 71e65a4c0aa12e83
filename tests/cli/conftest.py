import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.cli import main
from tests.support import normal, residual_network, run


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def refused(self, *words):
        """One clear message, and nothing else."""
        assert (self.status, self.out) == (2, "")
        assert self.err.count("Error: ") == 1
        assert "Traceback" not in self.err
        assert "did not expect" not in self.err
        for word in words:
            assert word in self.err


@pytest.fixture(scope="session")
def int8_bytes():
    return ef.quantize(residual_network(), normal(32, 3, 16, 16)).model.SerializeToString()


@pytest.fixture
def eightfold(tmp_path, monkeypatch, capfd, int8_bytes):
    """Runs a command in a folder with model.onnx, int8.onnx, data.npy and labelled.npz."""
    monkeypatch.chdir(tmp_path)
    model, images = residual_network(), normal(32, 3, 16, 16)
    onnx.save(model, "model.onnx")
    (tmp_path / "int8.onnx").write_bytes(int8_bytes)
    np.save("data.npy", images)
    np.savez("labelled.npz", x=images, labels=run(model, images).argmax(axis=1))

    def command(words, *more):
        capfd.readouterr()
        status = main([*words.split(), *map(str, more)])
        return Finished(status, *capfd.readouterr())

    return command
