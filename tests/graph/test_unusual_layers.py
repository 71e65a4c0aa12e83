"""Products, masks and control flow in their rarer forms, and float16 on every target."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import Graph, model_from, normal, run, run_all, sqnr

TARGETS = ["onnxruntime", "onnxruntime-avx2", "openvino", "tensorrt"]
X = normal(8, 16, 16)


def faithful(model, x, target="onnxruntime"):
    result = ef.quantize(model, x, target=target)
    onnx.checker.check_model(result.model, full_check=True)
    fuse = target.startswith("onnxruntime")
    assert sqnr(run(model, x), run_all(result, x, fuse=fuse)[0]) > 28
    return result


def network(body, dtype="float", **weights):
    return model_from(f"g ({dtype}[N, 16, 16] x) => ({dtype}[N, 16, 16] y) {{ {body} }}", **weights)


@pytest.mark.parametrize(
    ("product", "shape"), [("MatMul(w, x)", (16, 16)), ("MatMul(x, w)", (1, 16, 16))]
)
def test_weights_on_the_left_or_in_a_stack_are_reported_as_float(product, shape):
    model = network(f"odd = {product} relu = Relu(odd) y = MatMul(relu, v)", w=shape, v=(16, 16))
    report = faithful(model, X).verify(X)
    assert (report.integer_kernels, list(report.float_layers)) == (1, ["odd"])


@pytest.mark.parametrize("sentinel", [-np.inf, -3.4e38, -1e9])
@pytest.mark.parametrize("masking", ["Add(scores, mask)", "Where(keep, scores, mask)"])
def test_a_constant_causal_mask_sets_no_range(masking, sentinel):
    keep = np.tri(16, dtype=bool)
    model = network(
        f"scores = MatMul(x, w) masked = {masking} p = Softmax(masked) y = MatMul(p, w)",
        w=(16, 16),
        keep=keep,
        mask=np.where(keep, 0, sentinel).astype("f"),
    )
    assert not Graph(faithful(model, X)).is_quantized("p")


def test_a_scan_stays_valid_and_its_layer_is_reported():
    model = network(
        """first = MatMul(x, w)
        start = ReduceMean<axes = [1], keepdims = 0>(first)
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = b (float[N, 16] s, float[N, 16] row) => (float[N, 16] t, float[N, 16] out) {
                [inner] step = MatMul(s, w)
                t = Add(step, row)
                out = Identity(t)
            }>(start, first)""",
        w=normal(16, 16, scale=0.1),
    )
    assert list(faithful(model, X).verify(X).float_layers) == ["inner"]


def test_a_model_whose_layers_are_all_inside_a_branch_is_told_so():
    model = network(
        """y = If<then_branch = a () => (float[N, 16, 16] p) { [inner] p = MatMul(x, w) },
            else_branch = b () => (float[N, 16, 16] q) { q = Neg(x) }>(up)""",
        w=(16, 16),
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("up", onnx.TensorProto.BOOL, []))
    with pytest.raises(ef.EightfoldError, match="'inner'.*inside If"):
        ef.quantize(model, {"x": X, "up": np.array(True)})


@pytest.mark.parametrize("target", TARGETS)
def test_a_float16_model_with_the_lowest_float16_as_its_mask(target):
    model = network(
        "scores = MatMul(x, w) masked = Add(scores, mask) p = Softmax(masked) y = MatMul(p, w)",
        "float16",
        w=normal(16, 16, scale=0.3).astype("e"),
        mask=np.where(np.tri(16), 0, -65504).astype("e"),
    )
    result = faithful(model, X.astype("e"), target)
    assert list(result.model.graph.output) == list(model.graph.output)
    assert Graph(result).codes("scores").dtype == np.int8
