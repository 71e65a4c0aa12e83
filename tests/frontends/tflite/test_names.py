"""Short names for the converter's chains, and files whose inputs and outputs were renamed."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.backends.litert.model import Model, Operator, Tensor
from eightfold.backends.litert.naming import short_names
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.serializing import serialize
from eightfold.compat import tf_lite
from eightfold.inspection import inspect_model
from tests.frontends.tflite.nets import Net
from tests.support import model_from, normal

STEM = "model/relu/Relu;model/bn/FusedBatchNormV3;model/conv2d_1/Conv2D;model/conv2d/Conv2D1"


def names_of(*rows):
    """Each row is an operator's kind, its result's name, and perhaps its weights' name."""
    x, operators = Tensor("x", np.dtype("f4"), ()), []
    for kind, name, *weights in map(str.split, rows):
        stored = [Tensor(each, x.dtype, (), np.zeros(())) for each in weights]
        operators.append(Operator(kind, [x, *stored], [x := Tensor(name, x.dtype, ())], name=name))
    names = short_names(Model({}, {"y": x}, operators))
    return " ".join(names[each.name] for each in operators)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([f"CONV_2D {STEM} w", "ADD model/relu_1/Relu;model/add/add"], "conv2d add"),
        (["FULLY_CONNECTED Identity_int8 m/box/Tensordot/MatMul"], "box"),
        (
            ["SOFTMAX StatefulPartitionedCall:01", "DEQUANTIZE StatefulPartitionedCall:0"],
            "softmax dequantize",
        ),
        (["CONV_2D head1 w", "DEQUANTIZE head"], "head head_1"),
        (["CONV_2D m/a/conv/Conv2D w", "CONV_2D m/b/conv/convolution1 w"], "a/conv b/conv"),
        (["CONV_2D Relu;BiasAdd;Conv2D w", "CONV_2D conv_2d w"], "conv_2d_1 conv_2d"),
        (
            ["RESHAPE m/conv1d/conv1d/ExpandDims1", "CONV_2D m/conv1d/conv1d2 w"],
            "conv1d/reshape conv1d",
        ),
        (
            ["MUL mul;m/cell/PartitionedCall/mul", "MUL mul_1;m/cell/PartitionedCall/mul_11"],
            "cell/mul cell/mul_1",
        ),
        (  # The second layer lends its bias of zeros to the first.
            [
                "DEPTHWISE_CONV_2D m/a/depthwise;m/b/depthwise w",
                "DEPTHWISE_CONV_2D m/b/depthwise v",
            ],
            "a b",
        ),
    ],
)
def test_an_operator_is_named_after_its_layer(rows, expected):
    assert names_of(*rows) == expected


@pytest.mark.parametrize(
    ("name", "in_float"),
    [
        ("conv2d", "conv2d"),
        (STEM, "conv2d"),
        ("*FusedBatchNormV3*", "conv2d"),
        ("head", "head/dense"),
        ("model/head", "head/dense"),
    ],
)
def test_rules_match_short_names_and_the_files_own(name, in_float):
    n = Net((1, 4, 4, 3))
    x = n.conv(n.x, fusedActivationFunction="RELU", name=STEM)
    x = n.conv(x, name="model/conv2d_1/BiasAdd;model/conv2d_1/Conv2D")
    content = n.content(n.dense(x, 3, name="model/head/dense/MatMul"))
    config = ef.QuantConfig()
    add = config.add_name_config if "*" in name else config.add_layer_config
    add(name, activation=None, weight=None)
    rows = inspect_model(content, config).layers
    assert {x.name for x in rows if x.weights} == {"conv2d", "conv2d_1", "head/dense"} - {in_float}


@pytest.fixture(scope="module")
def twins():
    """A float file, and as another tool's its int8 twin, with renamed ends in the other order."""
    weights = {"u": normal(8, 8, seed=1), "v": normal(8, 8, seed=2)}
    model = model_from(
        """net (float[1, 8] a, float[1, 8] b) => (float[1, 8] y, float[1, 8] z) {
            y = Gemm(a, u)
            z = Gemm(b, v)
        }""",
        **weights,
    )
    data = {"a": normal(8, 8, seed=3), "b": normal(8, 8, seed=4, scale=5)}
    config = ef.QuantConfig(target="litert", integer_io=True)
    artifact = ef.quantize(model, data, config=config, effort="fast").artifact
    lite = parse(artifact.to_bytes())
    for at, tensor in enumerate(lite.tensors()):
        tensor.name = f"tensor{at}"
    for each in lite.operators:
        each.name = each.outputs[0].name
    inputs, outputs = (
        {f"{name}_int8": x for name, x in reversed(side.items())}
        for side in (lite.inputs, lite.outputs)
    )
    renamed = serialize(Model(inputs, outputs, lite.operators))
    return model, artifact.backend.read(ir.from_proto(model)).to_bytes(), renamed, data


@pytest.mark.slow
@pytest.mark.parametrize("source", [0, 1], ids=["onnx", "tflite"])
def test_a_file_with_renamed_ends_is_verified_and_debugged(twins, source):
    *_, renamed, data = twins
    found = ef.verify(twins[source], renamed, data)
    assert [*found.output_sqnr] == ["y", "z"] and found.sqnr > 30 and not found.unmeasured
    debugger = ef.QuantizationDebugger(twins[source], data, quantized_model=renamed)
    assert not debugger.verdict().notes and debugger.model_statistics["sqnr"] > 30
    assert all(40 < debugger.layer_statistics[name]["weight_sqnr"] < 60 for name in "yz")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [("a", "b"), ("a_int8", "b_int8"), None])
def test_tflites_debugger_pairs_renamed_ends(twins, keys):
    _, float_file, renamed, data = twins
    rows = [[a[None], b[None]] for a, b in zip(*data.values(), strict=True)]
    samples = [dict(zip(keys, row, strict=True)) if keys else row[::-1] for row in rows]
    metrics = {"error": lambda a, b: np.abs(np.subtract(a, b)).max() / np.abs(a).max()}
    debugger = tf_lite.QuantizationDebugger(
        quant_debug_model_content=renamed,
        float_model_content=float_file,
        debug_dataset=lambda: iter(samples),
        debug_options=ef.QuantizationDebugOptions(model_debug_metrics=metrics),
    )
    debugger.run()
    assert debugger.model_statistics["error"] < 0.05 and debugger.verdict() == "good"


@pytest.mark.slow
def test_inputs_that_cannot_be_told_apart_are_never_paired_in_silence(twins):
    _, float_file, renamed, data = twins
    lite = parse(renamed)
    inputs = dict(zip("pq", lite.inputs.values(), strict=True))
    other = serialize(replace(lite, inputs=inputs, envelope=replace(lite.envelope, listed=None)))
    with pytest.raises(ef.ModelError, match="'a', 'b' cannot be paired"):
        ef.verify(float_file, other, data)
    with pytest.warns(ef.EightfoldWarning, match="paired in order"):
        tf_lite.QuantizationDebugger(
            quant_debug_model_content=other, float_model_content=float_file
        )
