"""A file has the lowest opset and IR version that its operators need, and computes the same."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.graph.opset import use_lowest_opset
from tests.support import model_from, normal, run, sqnr

X = normal(2, 6, 8, 8)
CONSTANTS = {
    "axes": np.array([2, 3]),
    "none": np.array([], np.int64),
    "flat": np.array([2, -1]),
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "twice": np.float32([1, 1, 2, 2]),
    "ones": np.ones(6, "f"),
    "row": np.ones(8, "f"),
    "scale": np.float32(0.05),
    "zero8": np.uint8(128),
    "zero16": np.int16(0),
}
BRANCH = "{} = b () => (float[2, 6, 1, 1] {}) {{ {} = {}(x, axes) }}"
CASES = {
    "y = Relu(x)": 13,
    "y = ReduceMean(x, axes)": 13,
    "y = ReduceMax<keepdims = 0>(x, none)": 13,
    "y = ReduceMax<noop_with_empty_axes = 1>(x, none)": 18,
    "s = Shape(pads) a = Div(axes, s) y = ReduceMean(x, a)": 18,
    "y = ReduceSum(x, axes)": 13,
    "y = Reshape<allowzero = 1>(x, flat)": 13,
    "s = Shape(x) y = Reshape<allowzero = 1>(x, s)": 14,
    "y = Shape<start = 1>(x)": 15,
    "a, y = Split<axis = 1, num_outputs = 2>(x)": 13,
    "a, b, y = Split<axis = 2, num_outputs = 3>(x)": 18,
    'y = Pad<mode = "reflect">(x, pads)': 13,
    'y = Pad<mode = "wrap">(x, pads)': 19,
    'y = Resize<mode = "linear", antialias = 0>(x, , twice)': 13,
    'y = Resize<mode = "linear", antialias = 1>(x, , twice)': 18,
    'y = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, , twice)': 19,
    "y = AveragePool<kernel_shape = [2, 2], dilations = [1, 1]>(x)": 13,
    "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2]>(x)": 19,
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)": 22,
    "y = BatchNormalization<training_mode = 0>(x, ones, ones, ones, ones)": 13,
    "y = HardSwish(x)": 14,
    "y = LayerNormalization(x, row)": 17,
    "y = Gelu(x)": 20,
    "y = GroupNormalization<num_groups = 2>(x, ones, ones)": 21,
    "i = Cast<to = 6>(x) y = Relu(i)": 14,
    "q = QuantizeLinear<saturate = 1>(x, scale, zero8) y = DequantizeLinear(q, scale, zero8)": 13,
    "q = QuantizeLinear(x, scale, zero16) y = DequantizeLinear(q, scale, zero16)": 21,
    "g = com.microsoft.Gelu(x) y = ReduceMean(g, axes)": 13,
    "s = ReduceSum<keepdims = 0>(x) c = Less(s, scale) y = If(c) <"
    + BRANCH.format("then_branch", "t", "t", "ReduceMean")
    + ","
    + BRANCH.format("else_branch", "e", "e", "ReduceMax")
    + ">": 13,
}
IR_VERSIONS = {13: 7, 14: 7, 15: 8, 16: 8, 17: 8, 18: 8, 19: 9, 20: 9, 21: 10, 22: 10}


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


@pytest.mark.parametrize(("body", "lowest"), CASES.items(), ids=range(len(CASES)))
def test_each_form_gets_its_own_lowest_opset(body, lowest):
    source = model_from(f"g (float[2, 6, 8, 8] x) => (y) {{ {body} }}", 22, **CONSTANTS)
    source.ir_version = 10
    model = ir.from_proto(source)
    use_lowest_opset(model)
    lowered = ir.to_proto(model)
    assert (opset_of(lowered), lowered.ir_version) == (lowest, IR_VERSIONS[lowest])
    onnx.shape_inference.infer_shapes(lowered, check_type=True, strict_mode="microsoft" not in body)
    np.testing.assert_allclose(run(lowered, X), run(source, X), atol=1e-6)


@pytest.mark.parametrize("op_type", ["AveragePool", "LpPool", "MaxPool"])
@pytest.mark.parametrize("opset", [19, 22])
def test_poolings_keep_their_edges(op_type, opset):
    """ONNX Runtime has other kernels for the older versions."""
    random = np.random.default_rng(opset)
    for _ in range(40):
        size, stride, pad = (int(random.integers(*ends)) for ends in ((2, 5), (1, 4), (0, 2)))
        given = [f"kernel_shape = [{size}, {size}]", f"strides = [{stride}, {stride}]"]
        given.append(
            random.choice([f"pads = {[pad, 0, pad, 1]}"] * 2 + ['auto_pad = "SAME_UPPER"'])
        )
        given.append(f"ceil_mode = {random.integers(2)}")
        if op_type == "AveragePool":
            given.append(f"count_include_pad = {random.integers(2)}")
        text = f"g (float[2, 6, 8, 8] x) => (y) {{ y = {op_type}<{', '.join(given)}>(x) }}"
        source = model_from(text, opset)
        use_lowest_opset(model := ir.from_proto(source))
        np.testing.assert_allclose(
            run(ir.to_proto(model), X), run(source, X), 0, 1e-5, err_msg=text
        )


@pytest.mark.parametrize(
    ("settings", "lowest"),
    [
        ({}, 13),
        ({"target": "openvino"}, 13),
        ({"target": "tensorrt"}, 13),
        ({"target": "tensorrt", "float16": True}, 19),
        ({"activation": ef.quanters.Dynamic()}, 13),
        ({"activation": None, "weight": ef.quanters.MinMax(bits=4, block_size=32)}, 21),
    ],
)
def test_a_result_is_lowered_for_every_target(settings, lowest, tmp_path):
    text = "g (float[N, 4, 64] x) => (float[N, 64] y) { h = MatMul(x, w) "
    text += "y = ReduceMean<keepdims = 0>(h, axes) }"
    source, x = model_from(text, 21, w=(64, 64), axes=np.array([1])), normal(32, 4, 64)
    source.ir_version = 10
    ef.quantize(source, x, config=ef.QuantConfig(**settings)).save(path := tmp_path / "m.onnx")
    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    assert (opset_of(written), written.ir_version) == (lowest, IR_VERSIONS[lowest])
    assert sqnr(run(source, x), run(written, x)) > 18
