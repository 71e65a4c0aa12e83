"""A .tflite file as the model of the public functions."""

import pytest

import eightfold as ef
from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.frontends import open_model
from eightfold.graph.storage import stored_bytes
from tests.frontends.tflite.nets import Net, classifier
from tests.support import normal

NET, RESULT = classifier()
CONTENT, X = NET.content(RESULT), normal(8, 8, 8, 3)


@pytest.mark.parametrize("name", ["m.tflite", "m.bin", None])
def test_a_file_is_known_by_its_name_or_its_bytes(tmp_path, name):
    if name:
        (tmp_path / name).write_bytes(CONTENT)
    frontend, opened = open_model(tmp_path / name if name else CONTENT)
    assert stored_bytes(opened) == len(CONTENT)
    assert isinstance(frontend.run(opened, None), LiteRtSession)


def test_a_result_may_not_overwrite_its_source(tmp_path):
    (path := tmp_path / "m.bin").write_bytes(CONTENT)
    result = ef.quantize(path, X)
    assert result.check.sqnr > 30 and not result.plan.float_layers.keys() & {"stem", "head"}
    with pytest.raises(ef.EightfoldError, match="m.bin"):
        result.save(path)


def test_rules_go_by_the_files_names_and_operators():
    n = Net((2, 6, 6, 3))
    x = n.conv(n.x, fusedActivationFunction="RELU", name="first")
    y = n.dense(n("RESHAPE", n.conv(x, name="second"), [2, 36, 4], name="flat"), 3, name="head")
    config = ef.QuantConfig()
    config.add_layer_config(["first", "flat"], activation=None, weight=None)
    config.add_type_config("FULLY_CONNECTED", activation=None, weight=None)
    plan = ef.quantize(n.content(y), normal(4, 6, 6, 3), config=config, effort="fast").plan
    assert [name for name in ("first", "second", "head") if plan.weight_site(name)] == ["second"]
