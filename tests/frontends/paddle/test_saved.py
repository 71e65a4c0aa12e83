"""A saved inference model is a model too."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import eightfold as ef
from eightfold.cli.app import app
from eightfold.errors import ModelError
from eightfold.frontends import open_model
from eightfold.frontends.paddle.lowering import LOWERINGS
from eightfold.graph.session import Session
from tests.support import float_kernels, kernels, normal, run, sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras
paddle = need("paddle")
nn = paddle.nn

DATA = normal(32, 3, 8, 8)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU())
        self.conv, self.head = nn.Conv2D(16, 16, 3, padding=1), nn.Linear(16, 10)

    def forward(self, image):
        x = self.stem(image)
        x = nn.functional.relu(x + self.conv(x))
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def save(layer, prefix, shape=(3, 8, 8)):
    layer.eval()
    paddle.jit.save(layer, str(prefix), [paddle.static.InputSpec([None, *shape], name="image")])
    return prefix


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    paddle.seed(0)
    net = Net()
    return net, save(net, tmp_path_factory.mktemp("paddle") / "model")


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[1].parent, tmp_path / "copy")


def test_quantize(saved):
    net, prefix = saved
    result = ef.quantize(prefix, DATA)
    assert kernels(result)["QLinearConv"] == 2 and float_kernels(result) == 0
    assert sqnr(net(paddle.to_tensor(DATA)).numpy(), run(result, DATA)) > 25
    assert paddle.in_dynamic_mode()


@pytest.mark.parametrize("name", ["", "model", "model.json", "model.pdiparams"])
def test_every_path_runs_in_paddle(saved, name):
    frontend, opened = open_model(saved[1].parent / name)
    for x in (DATA[:1], DATA[:3]):
        (y,) = frontend.run(opened, None)({"image": x})
        np.testing.assert_allclose(y, saved[0](paddle.to_tensor(x)).numpy(), atol=1e-5)


def test_command_line(folder, tmp_path):
    np.save(data := tmp_path / "data.npy", DATA)
    out = tmp_path / "out.onnx"
    done = CliRunner().invoke(app, ["quantize", str(folder), "--data", str(data), "-o", str(out)])
    assert done.exit_code == 0, done.output
    assert float_kernels(out) == 0


def test_paddle_loads_late_and_quietly(saved):
    code = (
        "import sys, numpy, eightfold; assert 'paddle' not in sys.modules; "
        "eightfold.quantize(sys.argv[1], numpy.random.rand(100, 3, 8, 8).astype('f'))"
    )
    done = subprocess.run([sys.executable, "-c", code, saved[1]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not [x for x in ("ccache", "INFO", "pir_interpreter") if x in done.stderr]


def test_rules(saved):
    net, prefix = saved
    by_name, by_path, by_class = (ef.QuantConfig() for _ in range(3))
    by_name.add_name_config(net.conv.full_name(), activation=None, weight=None)
    by_path.add_name_config("*Sequential*", activation=None, weight=None)
    by_class.add_type_config("Conv2D", activation=None, weight=None)
    for config, count in ((by_name, 1), (by_path, 1), (by_class, 0)):
        result = ef.quantize(prefix, DATA, config=config, effort="fast")
        assert kernels(result)["QLinearConv"] == count


@pytest.mark.parametrize("make", [lambda: nn.LSTM(8, 4), lambda: nn.Sequential(nn.ReLU())])
def test_unusual_weights(make, tmp_path):
    frontend, opened = open_model(save(make(), tmp_path / "model", (3, 8)))
    feeds = {"image": DATA[:2, :, 0]}
    ours = Session(frontend.to_graph(opened, None).model)(feeds)
    for y, expected in zip(ours, frontend.run(opened, None)(feeds), strict=True):
        np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["model.json", "model.pdiparams"])
@pytest.mark.parametrize(
    ("share", "message"), [(None, "does not exist"), (0, "is empty"), (0.5, "cut"), (0.999, "cut")]
)
def test_damaged_files(folder, name, share, message):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if share is not None:
        (folder / name).write_bytes(content[: int(len(content) * share)])
    with pytest.raises(ModelError, match=f"{name}.* {message}"):
        open_model(folder)


def test_weights_of_another_model(folder, tmp_path):
    other = Net()
    other.head = nn.Linear(16, 3)
    shutil.copy(f"{save(other, tmp_path / 'other')}.pdiparams", folder / "model.pdiparams")
    with pytest.raises(ModelError, match="another model"):
        open_model(folder)


def test_a_new_program_under_the_old_suffix(folder):
    (folder / "model.json").rename(folder / "model.pdmodel")
    with pytest.raises(ModelError, match="model.pdmodel is not a Paddle program"):
        open_model(folder / "model.pdmodel")


def test_several_models_in_a_folder(folder):
    shutil.copy(folder / "model.json", folder / "other.json")
    with pytest.raises(ModelError, match="several Paddle models: 'model', 'other'"):
        open_model(folder)


def test_an_unknown_operator_names_its_layer(tmp_path):
    with pytest.raises(ModelError, match=r"'unfold' in the layer '.*Unfold"):
        open_model(save(nn.Sequential(nn.Unfold(2)), tmp_path / "model"))


@pytest.mark.parametrize("data", [DATA, None], ids=["static", "weight-only"])
def test_a_wrong_lowering_is_refused_with_its_layer(saved, data, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "relu", lambda b, a, x: b.emit("Abs", x))
    config = ef.QuantConfig(activation=None) if data is None else None
    with pytest.raises(ModelError, match=r"model.json differs from Paddle.*layer '.*ReLU'"):
        ef.quantize(saved[1], data, config=config)


def test_verify_compares_with_paddle(saved, monkeypatch):
    """This mistake shows only on values far beyond the first samples and the made-up ones."""
    monkeypatch.setitem(LOWERINGS, "relu", lambda b, a, x: b.emit("Clip", x, 0, 500))
    result, far = ef.quantize(saved[1], config=ef.QuantConfig(activation=None)), DATA.copy()
    far[8:] *= 2000
    true = sqnr(saved[0](paddle.to_tensor(far)).numpy(), result.predict(far)[0])
    assert true < 15 and ef.verify(saved[1], result, far).sqnr == pytest.approx(true, abs=0.1)
    assert result.verify(far).sqnr == pytest.approx(true, abs=0.1)


def test_a_window_of_padding_alone_is_kept_at_other_sizes(tmp_path):
    paddle.seed(0)
    pool = nn.MaxPool2D(2, 2, 1, ceil_mode=True)
    net = nn.Sequential(nn.Conv2D(3, 16, 3, padding=1), pool, nn.ReLU(), nn.Conv2D(16, 16, 1))
    result = ef.quantize(save(net, tmp_path / "model", (3, None, None)), DATA)
    for x in (DATA, DATA[:, :, :7, :5]):
        assert sqnr(net(paddle.to_tensor(x)).numpy(), result.predict(x)[0]) > 25


@pytest.mark.parametrize("place", [0, 4, 11, 16, 19, 21, 23])
def test_a_damaged_header_of_a_weight_is_named(folder, place):
    content = bytearray((folder / "model.pdiparams").read_bytes())
    content[place] ^= 0x40
    (folder / "model.pdiparams").write_bytes(content)
    with pytest.raises(ModelError, match="model.pdiparams is cut off or damaged"):
        open_model(folder)
