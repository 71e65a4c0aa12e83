"""A quantized file keeps the inputs, the outputs and the attributes of its source."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import float_kernels, model_from, normal, run, run_all, sqnr

X = normal(32, 16)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_an_input_with_a_default_stays_an_input(target, tmp_path):
    model = model_from(
        """g (float[N, 16] x, float heat, bool flip) => (float[N, 8] y) {
            h = MatMul(x, w) hot = Mul(h, heat) z = MatMul(hot, v) m = Neg(z) y = Where(flip, m, z)
        }""",
        w=(16, 8),
        v=(8, 8),
        heat=np.float32(1),
        flip=np.False_,
    )
    ef.quantize(model, X, target=target).save(path := tmp_path / "m.onnx")
    onnx.checker.check_model(onnx.load(path), full_check=True)
    for feeds in ({"x": X}, {"x": X, "heat": np.array(0.5, "f"), "flip": np.array(True)}):
        assert sqnr(run(model, feeds), run_all(path, feeds, fuse=False)[0]) > 25
    assert ef.verify(model, path, X).sqnr > 25


def test_weights_that_an_exporter_lists_as_inputs_are_constants():
    text = "g (float[N, 16] x, float[16, 8] w, float[8] b) => (float[N, 8] y) { y = Gemm(x, w, b) }"
    result = ef.quantize(model_from(text, w=(16, 8), b=(8,)), X)
    assert [x.name for x in result.model.graph.input] == ["x"] and float_kernels(result) == 0


def test_a_map_passes_through():
    model = model_from(
        """g (float[N, 16] x) => (float[N, 2] p, seq(map(int64, float)) maps) {
            h = MatMul(x, w) p = Softmax(h) maps = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(p)
        }""",
        w=(16, 2),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    result = ef.quantize(model, X)
    assert result.model.graph.output[1].type == model.graph.output[1].type
    chances, maps = run_all(result, X)
    assert [each[7] for each in maps] == chances[:, 1].tolist()
    assert result.verify(X).integer_kernels == 1


def test_weights_that_are_an_output_too_are_not_rescaled():
    gains = np.float32([80, 80, *[1] * 14])
    model = model_from(
        """g (float[N, 16] x) => (float[N, 8] y, float[16, 8] w, float[16] s) {
            n = LayerNormalization(x, s) y = MatMul(n, w)
        }""",
        s=gains,
        w=normal(16, 8) / gains[:, None],
    )
    expected, found = run_all(model, X), run_all(ef.quantize(model, X), X)
    np.testing.assert_equal(found[1:], expected[1:])
    assert sqnr(expected[0], found[0]) > 30


def test_an_opset_upgrade_keeps_group_normalizations_epsilon():
    model = model_from(
        """g (float[N, 4, 4] x) => (float[N, 4, 4] y) {
            h = Conv(x, w) y = GroupNormalization<num_groups = 2, epsilon = 0.1>(h, s, s)
        }""",
        opset=18,
        w=normal(4, 4, 1, scale=0.03),
        s=normal(2),
    )
    result = ef.quantize(
        model, x := X.reshape(-1, 4, 4), config=ef.QuantConfig(ef.quanters.Auto(bits=16))
    )
    assert sqnr(run(model, x), run(result, x)) > 35


@pytest.mark.parametrize(("domain", "opset"), [("ai.onnx", 17), ("", 28)])
def test_other_spellings_of_the_opset(domain, opset):
    text = "g (float[N, 16] x) => (float[N, 8] y) { h = MatMul(x, w) y = Identity(h) }"
    model = model_from(text, min(opset, onnx.defs.onnx_opset_version()), w=(16, 8))
    model.opset_import[0].domain = domain
    assert sqnr(X @ normal(16, 8, seed=1, scale=0.125**0.5), run(ef.quantize(model, X), X)) > 30


def test_a_model_in_hugging_faces_cache_is_read_but_no_data_elsewhere(tmp_path):
    model = model_from("g (float[N, 16] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=(16, 64))
    expected = run(model, X)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, blob in {"model.onnx": "1a", "weights": "2b"}.items():
        (tmp_path / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    path = tmp_path / "snapshot/model.onnx"
    assert sqnr(expected, run(ef.quantize(path, X), X)) > 30
    (tmp_path / "blobs/2b").rename(tmp_path / "secret")
    (tmp_path / "blobs/2b").symlink_to("../secret")
    with pytest.raises(ef.ModelError, match="outside its own folder"):
        ef.quantize(path, X)


def test_layers_whose_weights_are_split_from_one_tensor_run_in_integers():
    model = model_from(
        """g (float[N, 16] x) => (float[N, 8] y) {
            a, b = Split<axis = 1>(w, halves) p = MatMul(x, a) q = MatMul(x, b) y = Mul(p, q)
        }""",
        w=(16, 16),
        halves=np.array([8, 8]),
    )
    result = ef.quantize(model, X)
    assert float_kernels(result) == 0 and sqnr(run(model, X), run(result, X)) > 25
