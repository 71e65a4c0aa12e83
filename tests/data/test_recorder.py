"""A recorder behaves as its session does, and leaves a folder that is calibration data."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import eightfold as ef
from eightfold.cli import main
from eightfold.data import Dataset
from eightfold.graph.inputs import inputs_of
from eightfold.graph.storage import read_onnx
from tests.support import Graph, model_from, normal, session

MODEL = model_from("m (float[N, 8] file) => (float[N, 4] y) { y = MatMul(file, w) }", w=(8, 4))


def recorded(folder):
    return [batch.feeds["file"] for batch in Dataset(folder, inputs_of(read_onnx(MODEL)))]


def numbers_kept(folder, calls, max_feeds):
    recorder, reused = ef.Recorder(session(MODEL), folder, max_feeds), np.empty((1, 8), "f")
    for number in range(calls):
        reused[:] = number
        recorder.run(None, {"file": reused})
    return sorted(int(x[0, 0]) for x in recorded(folder))


def test_it_answers_as_the_session_and_keeps_each_call_whole_at_once(tmp_path):
    plain, x = session(MODEL), normal(70, 8)
    recorder = ef.Recorder(plain, tmp_path / "new" / "calls")
    assert recorder.get_inputs()[0].name == "file"
    np.testing.assert_equal(recorder.run(["y"], {"file": x}), plain.run(["y"], {"file": x}))
    np.testing.assert_equal(recorded(tmp_path), [x])
    recorder.run_with_ort_values(["y"], {"file": ort.OrtValue.ortvalue_from_numpy(x[:2])})
    with pytest.raises(Exception, match="invalid dimensions"):
        recorder.run(None, {"file": normal(1, 9)})
    np.testing.assert_equal(recorded(tmp_path), [x, x[:2]])


def test_the_sample_is_even_and_seeded(tmp_path):
    assert numbers_kept(tmp_path / "few", 5, 8) == [0, 1, 2, 3, 4]
    kept = numbers_kept(tmp_path / "a", 400, 40)
    assert kept == numbers_kept(tmp_path / "b", 400, 40) and len(set(kept)) == 40
    assert np.histogram(kept, 4, (0, 400))[0].min() >= 5
    assert len(list((tmp_path / "a").iterdir())) == 40


def test_other_files_are_neither_lost_nor_mixed_in(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first, second = (ef.Recorder(session(MODEL), tmp_path) for _ in range(2))
    first.run(None, {"file": normal(1, 8)})
    with pytest.raises(ef.OutputError, match="holds samples already"):
        second.run(None, {"file": normal(2, 8)})
    with pytest.raises(ef.OutputError, match="holds samples already"):
        ef.Recorder(session(MODEL), tmp_path)
    np.testing.assert_equal(recorded(tmp_path), [normal(1, 8)])
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(ef.ConfigError, match="InferenceSession, not a str"):
        ef.Recorder("model.onnx", tmp_path)
    with pytest.raises(ef.ConfigError, match="max_feeds must be"):
        ef.Recorder(session(MODEL), tmp_path, 0)


def test_the_command_line_calibrates_on_a_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    recorder, x = ef.Recorder(session(MODEL), "calls"), normal(6, 3, 8)
    for call in x:
        recorder.run(None, {"file": call})
    assert (
        main(["quantize", "model.onnx", "--data", "calls", "-o", "int8.onnx", "--effort", "fast"])
        == 0
    )
    assert Graph("int8.onnx").scale("y") == pytest.approx(np.ptp(x) / 255)
