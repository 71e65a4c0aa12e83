"""Saved detectors and recognisers, in the formats of Paddle 3 and of Paddle 2."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import eightfold as ef
from eightfold.errors import ModelError
from eightfold.frontends import open_model
from eightfold.graph.session import Session
from tests.support import float_kernels, kernels, normal, run_all, sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras
paddle = need("paddle")

from eightfold.frontends.paddle import saved  # noqa: E402
from eightfold.frontends.paddle.lowering import LOWERINGS  # noqa: E402
from eightfold.frontends.paddle.saved_program import SavedProgram  # noqa: E402
from eightfold.frontends.paddle.split import split  # noqa: E402
from tests.frontends.paddle import networks  # noqa: E402

formats = pytest.mark.parametrize("suffix", [".json", ".pdmodel"])
IMAGES = normal(16, 3, 8, 8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Gives the path of a saved model, by its file's name."""
    folders = {suffix: tmp_path_factory.mktemp("paddle") for suffix in (".json", ".pdmodel")}
    command = [sys.executable, "-P", networks.__file__, folders[".pdmodel"]]
    with subprocess.Popen(command, env=os.environ | {"FLAGS_enable_pir_api": "0"}) as child:
        networks.save_all(folders[".json"])
    assert child.returncode == 0
    return lambda name: folders[Path(name).suffix] / name


@pytest.fixture(autouse=True)
def no_rehearsal(monkeypatch):
    """It takes seconds for each file, and `test_saved.py` goes through it."""
    monkeypatch.setattr(saved, "rehearse", lambda *_: None)


def in_paddle(layer, *arrays):
    layer.eval()
    return [y.numpy() for y in paddle.utils.flatten(layer(*map(paddle.to_tensor, arrays)))]


def by_place(rows, counts):
    """Detections in the order of their images and cells, since close scores may swap."""
    cells = (rows[:, 2:4] + rows[:, 4:]) // 16
    return rows[np.lexsort([*cells.T, np.repeat(np.arange(len(counts)), counts)])]


@formats
@pytest.mark.parametrize("name", ["detector", "matrix"])
def test_a_detector_finds_what_paddle_finds(model, name, suffix):
    result = ef.quantize(model(name + suffix), networks.scenes(24, 4, seed=0), effort="fast")
    assert result.check.verdict == "good" and not result.check.warnings
    assert kernels(result)["QLinearConv"] == 2 and float_kernels(result) == 0
    suppress = networks.matrix_nms if name == "matrix" else networks.multiclass_nms
    unseen = networks.scenes(5, 6, seed=1)
    expected, actual = (
        in_paddle(networks.Detector(suppress), *unseen.values()),
        run_all(result, unseen),
    )
    assert actual[1].tolist() == expected[1].tolist() == [0, 2, 2, 2, 2]
    assert (np.abs(by_place(*actual) - by_place(*expected)) <= [0, 0.03, *[0.4] * 4]).all()
    rows, counts = run_all(result, networks.scenes(1, 3, seed=2))
    assert (rows.shape, counts.tolist()) == ((0, 6), [0])
    if suffix == ".json":
        assert result.verify(unseen).verdict == "good"


def test_a_live_detector():
    data = networks.scenes(24, 4, seed=0)
    result = ef.quantize(networks.Detector(networks.multiclass_nms), data, effort="fast")
    assert result.check.verdict == "good"
    assert run_all(result, networks.scenes(3, 4, seed=1))[1].tolist() == [0, 2, 2]


def test_a_detector_calibrated_on_blanks_has_no_verdict_until_it_is_verified(model):
    data = networks.scenes(24, 4, seed=0)
    dim = data | {"image": data["image"] / 3}
    result = ef.quantize(model("detector.json"), dim, effort="fast")
    assert result.check.verdict is None and "finds something" in result.check.warnings[0]
    assert result.verify(data).verdict == "ruined"


@formats
def test_a_tie_is_no_fault_but_wrong_decoding_is(model, suffix, monkeypatch):
    """Paddle leaves the order of equal scores open, and a flat image has only those."""
    flat = {"image": np.ones((2, 3, 64, 64), "f"), "size": np.full((2, 2), 64, "int32")}
    frontend, opened = open_model(model(f"matrix{suffix}"))
    ours = Session(frontend.to_graph(opened, flat).model)(flat)
    assert not np.allclose(ours[0], frontend.run(opened, None)(flat)[0], atol=1)
    right = LOWERINGS["yolo_box"]
    monkeypatch.setitem(
        LOWERINGS, "yolo_box", lambda b, a, *x: right(b, {**a, "scale_x_y": 1.5}, *x)
    )
    frontend, opened = open_model(model(f"matrix{suffix}"))
    with pytest.raises(ModelError, match=r"(?s)differs from Paddle.*paddle.split"):
        frontend.to_graph(opened, flat)


@formats
def test_a_recogniser_reads_lines_of_any_width(model, suffix):
    result = ef.quantize(model(f"recogniser{suffix}"), normal(16, 3, 8, 20), effort="fast")
    assert sum(n for kind, n in kernels(result).items() if kind.endswith("LSTM")) == 2
    unseen = normal(3, 3, 8, 34, seed=1)
    assert sqnr(in_paddle(networks.Recogniser(), unseen)[0], run_all(result, unseen)[0]) > 25


def test_rules_name_an_old_files_layers_by_their_weights(model):
    config = ef.QuantConfig(effort="fast")
    config.add_name_config("conv2d_1", activation=None, weight=None)
    result = ef.quantize(model("detector.pdmodel"), networks.scenes(8, 4, seed=0), config=config)
    assert kernels(result)["QLinearConv"] == 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("detector.pdmodel", "halve", "detector.pdmodel is not a Paddle program, or is cut off"),
        ("detector.pdiparams", "halve", "detector.pdiparams is cut off"),
        ("detector.pdiparams", "remove", "detector.pdiparams does not exist"),
        ("detector.pdiparams", "swap", "another model"),
    ],
)
def test_damaged_old_files(model, tmp_path, name, change, message):
    folder = shutil.copytree(model("detector.pdmodel").parent, tmp_path / "copy")
    content = (folder / ("unusual.pdiparams" if change == "swap" else name)).read_bytes()
    (folder / name).unlink()
    if change != "remove":
        (folder / name).write_bytes(content[: len(content) // 2] if change == "halve" else content)
    with pytest.raises(ModelError, match=message):
        open_model(folder / "detector.pdmodel")


def assert_parts_make_the_whole(folder):
    front = ef.quantize(folder / "front", IMAGES, effort="fast")
    _, opened = open_model(folder / "front")
    names, unseen = [x.name for x in opened.graph.outputs], normal(3, 3, 8, 8, seed=1)
    values = {"image": unseen, **dict(zip(names, run_all(front, unseen), strict=True))}
    (actual,) = SavedProgram(folder / "rest").run(values)
    assert sqnr(in_paddle(networks.Unusual(), unseen)[0], actual) > 25
    return kernels(front)["QLinearConv"]


@formats
def test_the_error_lists_all_missing_operators_and_its_remedy_works(model, suffix, tmp_path):
    with pytest.raises(ModelError) as raised:
        open_model(model(f"unusual{suffix}"))
    message = str(raised.value)
    assert re.findall(r"- '(\w+)'", message) == ["lgamma", "unfold"] and "Write" not in message
    arguments = shlex.split(re.search("python (.*)", message)[1])
    if suffix == ".json":
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    else:
        split(Path(arguments[2]), tmp_path / arguments[3])
    assert assert_parts_make_the_whole(tmp_path / "parts") == 2


def test_cutting_at_a_layer(model, tmp_path):
    source = model("unusual.json")
    first, second, _ = (
        x for x in dict.fromkeys(SavedProgram(source.with_suffix("")).paths) if "Conv" in x
    )
    split(source, tmp_path, second)
    assert assert_parts_make_the_whole(tmp_path) == 1
    for layer, message in ((first, "computes nothing before"), ("Typo", "no layer 'Typo'")):
        with pytest.raises(ModelError, match=message):
            split(source, tmp_path, layer)
    with pytest.raises(ModelError, match="Name the layer"):
        split(model("detector.json"), tmp_path)


def test_a_length_from_before_paddle_had_scalars(tmp_path):
    """Up to 2.4, `shape[0]` was declared as a vector of one, as in PP-OCR's published files."""
    with paddle.pir_utils.OldIrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [-1, 2, 3])
        length = paddle.shape(x)[0]
        y, executor = x.reshape([length, 6]), paddle.static.Executor(paddle.CPUPlace())
        length.desc.set_shape([1])
        paddle.static.save_inference_model(str(tmp_path / "model"), x, y, executor)
    frontend, opened = open_model(tmp_path)
    assert Session(frontend.to_graph(opened, None).model)({"x": normal(4, 2, 3)})[0].shape == (4, 6)


def test_an_old_file_that_declares_a_row_for_each_candidate(tmp_path):
    """Paddle 2 did that after `matrix_nms`, as in PP-YOLO's published files."""
    with paddle.pir_utils.OldIrGuard(), paddle.static.program_guard(paddle.static.Program()):
        inputs = [paddle.static.data("b", [-1, 30, 4]), paddle.static.data("s", [-1, 2, 30])]
        rows, _ = networks.matrix_nms(*inputs)
        rows.desc.set_shape([30, 6])
        y, executor = rows * 2, paddle.static.Executor(paddle.CPUPlace())
        paddle.static.save_inference_model(str(tmp_path / "model"), inputs, y, executor)
    frontend, opened = open_model(tmp_path)
    rows, columns = frontend.to_graph(opened, None).model.graph.outputs[0].shape
    assert not isinstance(rows, int) and columns == 6
