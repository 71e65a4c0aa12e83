"""TensorRT cannot run here, so these check its documented rules, and ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import eightfold as ef
from tests.placement import networks
from tests.placement.networks import X, network
from tests.support import Graph, model_from, normal, run, sqnr


def quantized(model, data=X, **settings):
    return ef.quantize(model, data, config=ef.QuantConfig(target="tensorrt", **settings))


def reference(result, x=X[:2]):
    """The evaluator has Q and DQ from opset 19 on."""
    model = result.model
    if model.opset_import[0].version < 19:
        model = onnx.version_converter.convert_version(model, 19)
    return ReferenceEvaluator(model).run(None, {"x": x})[0]


def rounded(graph, layer):
    return [graph.is_quantized(layer, index) for index in range(len(graph.nodes[layer].input))]


@pytest.mark.parametrize("make", networks.ALL)
def test_files_are_symmetric_int8_with_q_dq_on_inputs_and_weights(make):
    result = quantized(make())
    graph = Graph(result)
    onnx.checker.check_model(graph.proto, full_check=True)
    for node in graph.proto.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            scale, zero_point = (graph.constants[name] for name in node.input[1:])
            assert zero_point.dtype == np.int8 and not zero_point.any() and (scale > 0).all()
            assert scale.ndim == 0 or node.input[0] in graph.constants
        if node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            assert rounded(graph, node.name)[:2] == [True, True]
    assert graph.producers["y"].op_type in ("Conv", "Gemm")
    assert sqnr(run(make(), X[:2]), reference(result)) > 24


def test_biases_stay_float():
    graph = Graph(quantized(network("y = Conv(x, w0, b)", b=(8,))))
    assert graph.constants[graph.nodes["y"].input[2]].dtype == np.float32


def test_a_residual_add_rounds_its_skip_input_only():
    graph = Graph(quantized(networks.residual()))
    assert rounded(graph, "identity") == [True, False]
    assert graph.feeder("identity", 0) == graph.feeder("a")
    # Of two convolutions, it fuses with the one that has no activation in between.
    assert rounded(graph, "projection") == [True, False]
    assert graph.feeder("r1").name == "identity"


def test_an_add_does_not_fuse_through_a_resize():
    assert rounded(Graph(quantized(networks.pyramid())), "merged") == [True, False]


def test_a_preactivation_stream_is_rounded_once_for_both_its_readers():
    graph = Graph(quantized(networks.preactivation()))
    assert rounded(graph, "add1") == [True, False] and rounded(graph, "add2") == [False, True]
    assert graph.feeder("bn1") == graph.feeder("add1", 0)
    assert graph.feeder("bn2") == graph.feeder("add2", 1)
    assert graph.is_quantized("bn3")


def test_max_pooling_keeps_its_scale_and_average_pooling_gets_its_own():
    graph = Graph(quantized(networks.pooling()))
    assert graph.scale("largest") == graph.scale("a")
    assert graph.scale("mean") > graph.scale("y")


def test_a_concatenation_needs_no_requantization():
    graph = Graph(quantized(networks.branches()))
    assert {float(graph.scale("joined", i)) for i in range(3)} == {float(graph.scale("y"))}


@pytest.mark.parametrize(
    ("pool", "gate"),
    [("GlobalAveragePool", "Sigmoid"), ("ReduceMean<axes = [-1, -2]>", "HardSigmoid")],
)
def test_squeeze_excite_rounds_both_factors_and_leaves_silu_whole(pool, gate):
    graph = Graph(quantized(networks.squeeze_excite(pool, gate)))
    assert rounded(graph, "excite") == [True, True]
    assert graph.feeder("squeeze") == graph.feeder("excite", 0)
    assert rounded(graph, "silu") == [False, False] and not graph.is_quantized("gate")


def test_a_gate_made_by_a_matmul_is_rounded_too():
    body = (
        "c = Conv(x, w0) m = MatMul(c, w1) g = Sigmoid(m) excite = Mul(c, g) y = Conv(excite, w2)"
    )
    assert rounded(Graph(quantized(network(body, w1=(8, 8)))), "excite") == [True, True]


@pytest.mark.parametrize("channels", [5, 8])
def test_a_transposed_convolution_has_a_scale_for_each_output_channel(channels):
    model = networks.upsampling(channels)
    graph = Graph(quantized(model, effort="fast"))
    assert onnx.helper.get_node_attr_value(graph.feeder("up", 1), "axis") == 1
    peaks = np.abs(Graph(model).constants["w1"]).max(axis=(0, 2, 3))
    np.testing.assert_allclose(graph.scale("up", 1), peaks / 127, rtol=1e-5)


def test_a_grouped_transposed_convolution_stays_float_with_a_reason():
    result = quantized(networks.upsampling(8, groups=8))
    assert rounded(Graph(result), "up") == [False, False]
    assert "grouped ConvTranspose" in result.verify(X).float_layers["up"]


def test_an_embedding_stays_float_with_a_reason():
    text = "net (int64[N, 5] x) => (float[N, 5, 8] y) { e = Gather(table, x) y = MatMul(e, w) }"
    ids = np.arange(40).reshape(8, 5)
    result = quantized(model_from(text, table=(40, 16), w=(16, 8)), ids)
    assert Graph(result).constants["table"].dtype == np.float32
    assert "table of integers" in result.plan.float_layers["e"]


@pytest.mark.parametrize("make", networks.ALL)
def test_the_float16_option_halves_everything_but_the_ends(make):
    result = quantized(make(), float16=True)
    graph = Graph(result)
    onnx.checker.check_model(graph.proto, full_check=True)
    assert {graph.scale("y", index).dtype for index in (0, 1)} == {np.dtype(np.float16)}
    assert all(a.dtype != np.float32 or "scales" in name for name, a in graph.constants.items())
    actual = reference(result)
    assert actual.dtype == np.float32 and sqnr(run(make(), X[:2]), actual) > 24


def test_float16_scales_stay_positive_for_tiny_and_dead_channels():
    kernel = normal(8, 8, 1, 1) * np.float32([0, 1e-9, *[1] * 6])[:, None, None, None]
    assert (
        Graph(quantized(network("y = Conv(x, w0)", w0=kernel), float16=True)).scale("y", 1) > 0
    ).all()


def test_other_targets_refuse_the_float16_option():
    with pytest.raises(ef.EightfoldError, match="no float16 option"):
        ef.quantize(networks.residual(), X, config=ef.QuantConfig(float16=True))


def test_asymmetric_activations_are_refused():
    with pytest.raises(ef.EightfoldError, match="must be symmetric"):
        quantized(networks.residual(), activation=ef.quanters.MinMax(symmetric=False))


def test_convolutions_state_their_kernels_shape():
    node = Graph(quantized(network("y = Conv(x, w0)"))).nodes["y"]
    weights = Graph(network("y = Conv(x, w0)")).constants["w0"]
    stated = {each.name: each.ints for each in node.attribute}
    assert tuple(stated["kernel_shape"]) == weights.shape[2:]


def test_an_operator_that_the_importer_refuses_is_a_violation():
    model = network("c = Conv(x, w0) y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(c)")
    assert any("y" in line for line in quantized(model).verify(X).violations)
