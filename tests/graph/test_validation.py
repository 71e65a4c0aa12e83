"""A damaged ONNX file is an error that names it. `benchmarks/fuzz.py` found these kinds."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import normal, residual_network

X = normal(8, 3, 16, 16)


def node(model, name):
    return next(x for x in model.graph.node if x.name == name)


def weights(model, name="w0"):
    return next(x for x in model.graph.initializer if x.name == name)


def replace_weights(model, name, array):
    weights(model, name).CopyFrom(onnx.numpy_helper.from_array(array, name))


def move_to_another_field(model):
    weights(model, "b3").ClearField("raw_data")
    weights(model, "b3").uint64_data.extend(range(10))


DAMAGE = {
    "no valid name, type or shape": lambda m: setattr(weights(m), "data_type", 0),
    "do not fit their shape": lambda m: weights(m).dims.pop(),
    "'w0' are cut off": lambda m: weights(m).dims.append(2),
    "'b3' are cut off": move_to_another_field,
    "'pads' of 'stem' has the wrong": lambda m: setattr(node(m, "stem").attribute[0], "type", 3),
    "'' of 'add' has the wrong": lambda m: node(m, "add").attribute.add(),
    "nothing makes the output": lambda m: setattr(m.graph.output[0], "name", "other"),
    "Pool1": lambda m: setattr(node(m, "pool"), "op_type", "Pool1"),
    "NaN or infinite": lambda m: replace_weights(m, "variance", -np.ones(16, "f")),
    "bn": lambda m: [
        replace_weights(m, x, np.ones(7, "f")) for x in ("gamma", "beta", "mean", "variance")
    ],
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model_is_named_with_the_cause(tmp_path, cause):
    DAMAGE[cause](model := residual_network())
    (tmp_path / "hurt.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ef.EightfoldError, match=cause) as error:
        ef.quantize(tmp_path / "hurt.onnx", X)
    assert "hurt.onnx" in str(error.value)


def test_names_that_are_not_text(tmp_path):
    content = residual_network().SerializeToString().replace(b"relu1", b"rel\xfe1")
    (tmp_path / "hurt.onnx").write_bytes(content)
    with pytest.raises(ef.ModelError, match="hurt.onnx is damaged: .* is not text"):
        ef.quantize(tmp_path / "hurt.onnx", X)


def test_a_damaged_plan_names_its_file(tmp_path):
    content = ef.quantize(residual_network(), X).model.SerializeToString()
    (tmp_path / "hurt.onnx").write_bytes(content.replace(b'"formats"', b'"formatz"'))
    with pytest.raises(ef.ModelError, match="plan from .*hurt.onnx is not a whole"):
        ef.verify(residual_network(), tmp_path / "hurt.onnx", X)


def test_a_lack_of_memory_is_not_blamed_on_the_model(monkeypatch):
    def exhausted(*args, **kwargs):
        raise MemoryError

    monkeypatch.setattr("onnxruntime.InferenceSession.run", exhausted)
    with pytest.raises(MemoryError):
        ef.quantize(residual_network(), X)
