import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold import quanters
from eightfold.plan import METADATA_KEY, Plan
from tests.support import (
    Graph,
    float_kernels,
    kernels,
    model_from,
    normal,
    residual_network,
    run,
    run_all,
    sqnr,
)

IMAGES = normal(8, 4, 8, 8)
DYNAMIC, WEIGHTS_ONLY = ef.QuantConfig(quanters.Dynamic()), ef.QuantConfig(None)


def conv_net(after="y = Relu(conv)", **weights):
    return model_from(
        f"f (float[N, 4, 8, 8] x) => (float[N, C, H, W] y) {{ conv = Conv(x, w, b) {after} }}",
        **{"w": (8, 4, 3, 3), "b": (8,), **weights},
    )


def quantized(model, samples=IMAGES, **settings):
    result = ef.quantize(model, samples, config=ef.QuantConfig(**settings))
    onnx.checker.check_model(result.model, full_check=True)
    return result


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
@pytest.mark.parametrize("settings", [{}, {"target": "tensorrt", "float16": True}])
def test_dead_and_tiny_filters_get_positive_finite_scales(settings, effort):
    weights = normal(8, 4, 3, 3) * np.float32([0, 1e-9, 1, 1, 1, 1, 1, 1])[:, None, None, None]
    scale = Graph(quantized(conv_net(w=weights), effort=effort, **settings)).scale("conv", 1)
    assert scale.dtype == (np.float16 if settings else np.float32)
    assert ((scale > 0) & np.isfinite(scale)).all()


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_a_large_bias_on_tiny_weights_fits_int32(effort):
    model = conv_net(w=normal(8, 4, 3, 3, scale=1e-7), b=np.full(8, 5, np.float32))
    np.testing.assert_allclose(run(quantized(model, effort=effort), IMAGES), 5, atol=0.03)


@pytest.mark.parametrize("symmetric", [False, True])
def test_relu_is_dropped_only_where_rounding_clamps_alike(symmetric):
    result = quantized(conv_net(), activation=quanters.Auto(symmetric=symmetric))
    assert any(node.op_type == "Relu" for node in result.model.graph.node) == symmetric
    assert run(result, IMAGES).min() == 0
    assert float_kernels(result) == 0


def test_integer_weights_feed_their_layer_through_one_dq_in_onnx_layout():
    weights = normal(8, 4, 3, 3)
    graph = Graph(quantized(conv_net(w=weights), effort="fast"))
    stored, scale = graph.codes("conv"), graph.scale("conv", 1)[:, None, None, None]
    assert stored.dtype == np.int8
    assert (np.abs(stored * scale - weights) <= 0.501 * scale).all()
    assert graph.codes("conv", 2).dtype == np.int32
    np.testing.assert_array_equal(graph.scale("conv", 2), graph.scale("conv") * scale.ravel())


def test_the_file_is_a_quarter_of_the_size_and_slabs_do_not_change_it(monkeypatch):
    model = model_from(
        "f (float[N, 512] x) => (float[N, 512] y) { y = MatMul(x, w) }", w=(512, 512)
    )
    whole = quantized(model, normal(4, 512), effort="fast").model
    assert whole.ByteSize() < 0.26 * model.ByteSize()
    monkeypatch.setattr("eightfold.graph.weights._SLAB_ELEMENTS", 50_000)
    assert quantized(model, normal(4, 512), effort="fast").model == whole


@pytest.mark.parametrize("effort", ["fast", "default", "high"])
def test_a_shared_weight_stays_tied_with_a_range_for_each_use(effort):
    model = conv_net(
        "large = Mul(x, k) again = Conv(large, w, b) y = Add(conv, again)", k=np.float32(100)
    )
    result = quantized(model, effort=effort)
    graph = Graph(result)
    assert graph.feeder("conv", 1).input[0] == graph.feeder("again", 1).input[0]
    assert graph.scale("again") == pytest.approx(100 * graph.scale("conv"), rel=0.02)
    assert sqnr(run(model, IMAGES), run(result, IMAGES)) > 28


LAYERS = {
    "Conv": ("y = Conv<group = 2>(x, w, b)", (2, 8, 6, 6), {"w": (6, 4, 3, 3), "b": (6,)}),
    "Gemm": ("y = Gemm<transB = 1>(x, w, b)", (3, 16), {"w": (5, 16), "b": (5,)}),
    "MatMul": ("y = MatMul(x, w)", (2, 3, 16), {"w": (16, 5)}),
}


@pytest.mark.parametrize("config", [DYNAMIC, WEIGHTS_ONLY], ids=["dynamic", "weights"])
@pytest.mark.parametrize("layer", LAYERS)
def test_modes_that_need_no_data(layer, config):
    text, shape, weights = LAYERS[layer]
    model = model_from(f"f (float{list(shape)} x) => (float[] y) {{ {text} }}", **weights)
    result, x = ef.quantize(model, config=config), normal(*shape)
    sizes = {a.dtype.name: a.size for a in Graph(result).constants.values() if a.size > 10}
    assert sizes == {"int8": np.prod(weights["w"])}
    assert sqnr(run(model, x), run(result, x)) > 33
    assert config is WEIGHTS_ONLY or float_kernels(result) == 0


@pytest.mark.parametrize("per_channel", [True, False])
def test_embeddings_are_looked_up_as_integers(per_channel):
    model = model_from(
        "f (int64[N, T] x) => (float[N, T, 16] y) { y = Gather(table, x) }", table=(50, 16)
    )
    result = quantized(model, None, activation=None, weight=quanters.Auto(per_channel=per_channel))
    graph, ids = Graph(result), np.array([[0, 49, 7, -1]])
    assert graph.constants[graph.nodes["y"].input[0]].dtype == np.int8
    assert sqnr(run(model, ids), run(result, ids)) > 38


def test_integer_io_takes_and_gives_codes_under_the_same_names():
    model = conv_net()
    plain, result = quantized(model), quantized(model, integer_io=True)
    ends = [*result.model.graph.input, *result.model.graph.output]
    assert [(end.name, end.type.tensor_type.elem_type) for end in ends] == [
        ("x", onnx.TensorProto.UINT8),
        ("y", onnx.TensorProto.UINT8),
    ]
    scale, zero_point = result.plan.output_site("y").qparams
    decoded = (result.predict(IMAGES)[0].astype(np.float32) - zero_point) * scale
    np.testing.assert_allclose(decoded, run(plain, IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    "gate",
    [
        "act = HardSwish(conv)",
        "g = HardSigmoid<alpha = 0.1666667>(conv) act = Mul(conv, g)",
        "act = HardSigmoid(conv)",
    ],
)
def test_hard_gates_run_in_integers(gate):
    model = conv_net(f"{gate} y = Conv(act, v)", v=(8, 8, 1, 1))
    result, expected = quantized(model, 2 * IMAGES), run(model, 2 * IMAGES)
    assert {"HardSigmoid", "Mul", "Add", "FusedConv"}.isdisjoint(kernels(result))
    assert kernels(result)["QuantizeLinear"] == 1
    for fuse in (True, False):
        assert sqnr(expected, run_all(result, 2 * IMAGES, fuse)[0]) > 30


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target": "tensorrt"},
        {"activation": quanters.Dynamic()},
        {"activation": quanters.Auto(bits=4), "weight": quanters.Auto(bits=4)},
    ],
)
def test_the_plan_comes_back_from_the_metadata(settings):
    result = quantized(residual_network(), normal(4, 3, 16, 16), **settings)
    text = next(entry.value for entry in result.model.metadata_props if entry.key == METADATA_KEY)
    stored = Plan.from_json(text, Graph(result).constants)
    assert stored == result.plan
    for read, made in zip(stored.sites, result.plan.sites, strict=True):
        np.testing.assert_array_equal(read.scale, made.scale)
        np.testing.assert_array_equal(read.zero_point, made.zero_point)
