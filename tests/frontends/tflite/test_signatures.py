"""A .tflite file with several signatures, in each public function."""

import pickle
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert.model import Operator, Tensor
from eightfold.backends.litert.schema import schema
from eightfold.backends.litert.serializing import serialize
from eightfold.cli import main
from eightfold.compat.tf_lite import QuantizationDebugger, QuantizationDebugOptions, debugger
from eightfold.errors import ConfigError, DataError, ModelError
from eightfold.inspection import inspect_model
from tests.frontends.tflite.nets import Net
from tests.support import normal, sqnr
from tests.support.litert import content_of, interpreter

SHARED = normal(64, 3, 3, 64, seed=7, scale=0.05) * np.geomspace(0.1, 1, 64, dtype="f4")


def signature(key, size, seed):
    n = Net((1, size, size, 8), dynamic=[0])
    n.count = seed
    x = n.conv(n.x, 64, fusedActivationFunction="RELU", name=f"{key}_stem")
    window = {"padding": "SAME", "strideH": 1, "strideW": 1, "fusedActivationFunction": "RELU"}
    x = n("CONV_2D", x, SHARED, n.weights(64), name=f"{key}_body", **window)
    return replace(n.model(n.conv(x, 4, name=f"{key}_head")), signature=key)


def unweighted():
    n = Net((1, 5))
    return replace(n.model(n("TANH", n.x)), signature="squash")


MODELS = signature("encode", 6, 10), signature("decode", 4, 50)
SOURCE = serialize(*MODELS)
DATA = {"encode": normal(24, 6, 6, 8), "decode": normal(24, 4, 4, 8, seed=1, scale=20)}


def run(content, key, x):
    return interpreter(content).get_signature_runner(key)(x=x)["y"]


def assert_whole(content):
    assert list(interpreter(content).get_signature_list()) == ["encode", "decode"]
    for key, x in DATA.items():
        assert sqnr(run(SOURCE, key, x), run(content, key, x)) > 25
    buffers = schema().ModelT.InitFromPackedBuf(content).buffers
    assert [x.data.size for x in buffers[1:] if x.data.size >= SHARED.size] == [SHARED.size]


@pytest.fixture(scope="module")
def result():
    return ef.quantize(SOURCE, DATA, target="litert")


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_every_signature_is_kept_and_shared_weights_are_stored_once(effort):
    assert_whole(content_of(ef.quantize(SOURCE, DATA, target="litert", effort=effort)))


def test_the_check_and_the_sizes_are_the_whole_files(result):
    checks = [part.check for part in result.signatures.values()]
    assert result.check.sqnr == min(x.sqnr for x in checks) < max(x.sqnr for x in checks)
    made = content_of(result)
    assert content_of(pickle.loads(pickle.dumps(result))) == made
    for found in (result.verify(DATA), *(ef.verify(SOURCE, x, DATA) for x in (result, made))):
        assert (found.float_bytes, found.quantized_bytes) == (len(SOURCE), len(made))
        assert found.integer_kernels == 6 and not found.outside_xnnpack
        assert found.sqnr == min(found.output_sqnr["encode/y"], found.output_sqnr["decode/y"])


def test_one_ruined_signature_ruins_the_file(result):
    found = result.verify(DATA | {"encode": 50 * DATA["encode"]})
    assert (found.verdict, found.signatures["decode"].verdict) == ("ruined", "good")


@pytest.mark.parametrize("data", [None, DATA["encode"], {"encode": DATA["encode"]}, {"x": 1}])
def test_missing_data_names_every_signature(data, result):
    for use in (ef.quantize, lambda *x, **k: ef.tune(*x, min_sqnr=20, **k)):
        with pytest.raises(DataError, match="signatures 'encode', 'decode'"):
            use(SOURCE, data, target="litert")
    with pytest.raises(DataError, match="signatures 'encode', 'decode'"):
        ef.verify(SOURCE, result, data)


def test_data_chooses_the_signature_where_only_one_can_be_used(result):
    x = DATA["decode"]
    assert np.array_equal(result.predict({"decode": x})[0], run(content_of(result), "decode", x))
    onnx = ef.quantize(SOURCE, {"decode": x})
    assert sqnr(run(SOURCE, "decode", x), onnx.predict(x)[0]) > 25
    assert onnx.verify(x).float_bytes == len(serialize(MODELS[1]))
    assert ef.verify(SOURCE, onnx, {"decode": x}).sqnr > 25
    for quantized in (None, result):
        found = ef.QuantizationDebugger(
            SOURCE, {"decode": x}, quantized_model=quantized, target="litert"
        )
        assert {each.name for each in found.ranking()} >= {"decode_stem", "decode_body"}
    alone = ef.QuantizationDebugger(SOURCE, {"decode": x}, target="litert")
    with pytest.raises(ConfigError, match="lack the others"):
        alone.get_nondebug_quantized_model()
    for use in (result.predict, lambda data: ef.quantize(SOURCE, data)):
        for data in (x, DATA):
            with pytest.raises(DataError, match="'encode', 'decode'.*one at a time"):
                use(data)


def test_a_file_of_one_signature_takes_data_by_input_or_by_key():
    source, x = serialize(MODELS[1]), DATA["decode"]
    files = {
        content_of(ef.quantize(source, data, target="litert", effort="fast"))
        for data in (x, {"x": x}, {"decode": x}, {"decode": {"x": x}})
    }
    (made,) = files
    with pytest.raises(ModelError, match="lacks the signatures 'encode'"):
        ef.verify(SOURCE, made, DATA)


def test_a_rule_need_match_in_one_signature_only():
    config = ef.QuantConfig(target="litert", effort="fast")
    config.add_name_config("decode_head", activation=None, weight=None)
    made = ef.quantize(SOURCE, DATA, config=config)
    for model in (SOURCE, content_of(made)):
        rows = {row.name: row.status for row in inspect_model(model, config).layers}
        assert (rows["encode/encode_head"], rows["decode/decode_head"]) == ("integer", "float")
    config.add_name_config("nowhere", activation=None, weight=None)
    with pytest.raises(ConfigError, match="'nowhere' matches nothing"):
        ef.quantize(SOURCE, DATA, config=config)


def test_a_signature_without_weights_stays_as_it_is():
    source, data = serialize(unweighted(), *MODELS), DATA | {"squash": normal(4, 5)}
    made = content_of(ef.quantize(source, data, target="litert", effort="fast"))
    x = data["squash"][:1]
    assert np.array_equal(run(made, "squash", x), run(source, "squash", x))
    assert ef.verify(source, made, data).verdict == "good"
    assert inspect_model(made, ef.QuantConfig()).kind == "eightfold"


def test_a_variable_is_refused_with_its_signature():
    handle = Tensor("counter", np.dtype("i4"), ())
    stateful = replace(MODELS[1], operators=[Operator("VAR_HANDLE", [], [handle])])
    with pytest.raises(ModelError, match="signature 'decode'.*state that lasts between calls"):
        ef.quantize(serialize(MODELS[0], stateful), DATA, target="litert")


def test_a_size_budget_is_refused():
    with pytest.raises(ef.ConfigError, match="max_size is for one graph"):
        ef.tune(SOURCE, DATA, max_size=0.5, target="litert")


def test_tune_meets_the_budget_in_each():
    tuned = ef.tune(SOURCE, DATA, min_sqnr=25, target="litert")
    assert tuned.met_budget and tuned.sqnr == min(x.sqnr for x in tuned.signatures.values())
    assert_whole(content_of(tuned))


def test_the_command_line_takes_data_by_signature(result, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("codec.tflite").write_bytes(SOURCE)
    np.savez("both.npz", **DATA)
    np.save("a=1.npy", DATA["encode"])
    np.save("b.npy", DATA["decode"])
    for data in ("--data encode=a=1.npy --data decode=b.npy", "--data both.npz"):
        assert main(f"quantize codec.tflite {data} -o out.tflite".split()) == 0
        assert Path("out.tflite").read_bytes() == content_of(result)
        assert main(f"verify codec.tflite out.tflite {data} --min-sqnr 25 --json".split()) == 0
    assert main("debug codec.tflite out.tflite --data decode=b.npy".split()) == 0
    capsys.readouterr()
    for data in ("--data a=1.npy", "--data encode=a=1.npy", ""):
        assert main(f"quantize codec.tflite {data} -o other.tflite".split()) == 2
        assert "--data encode=FILE --data decode=FILE" in capsys.readouterr().err


def test_tflites_debugger_quantizes_every_signature(monkeypatch):
    monkeypatch.setattr(debugger, "float_model_of", lambda converter: SOURCE)
    named = [(key, {"x": x[None]}) for key, samples in DATA.items() for x in samples]
    converter = SimpleNamespace(convert=None, optimizations=[1], representative_dataset=named)
    options = QuantizationDebugOptions(denylisted_nodes=["decode_head"])
    with pytest.warns(ef.EightfoldWarning, match="only the signature 'encode'"):
        found = QuantizationDebugger(
            converter=converter, debug_dataset=named, debug_options=options
        )
    assert_whole(found.get_nondebug_quantized_model())
    found.run()
    assert any("encode_body" in name for name in found.layer_statistics)
    assert found.verdict() == "good"
    converter.representative_dataset = named[:3]
    with pytest.raises(DataError, match="'encode', 'decode', and there is no data for 'decode'"):
        QuantizationDebugger(converter=converter)
