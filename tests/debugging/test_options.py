import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold import QuantizationDebugOptions as Options
from tests.debugging.cases import IMAGES, chain, debugged, encoder
from tests.support import float_kernels, model_from, residual_network, run, run_all


def file_of(debugger):
    return onnx.load_from_string(debugger.get_nondebug_quantized_model())


@pytest.mark.parametrize("twice", [(0, 1), (0, 2), (1, 2)])
def test_a_key_in_two_metric_dicts_is_a_value_error(twice):
    with pytest.raises(ValueError, match="'same'"):
        Options(*({"same": np.mean} if place in twice else None for place in range(3)))


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        (Options(denylisted_ops=["FULLY_CONNECTED"]), {"head"}),
        (Options(denylisted_ops=["Dense"]), {"head"}),
        (Options(denylisted_ops="Gemm"), {"head"}),
        (Options(denylisted_ops=["conv_2d"]), {"c1", "c2", "c3"}),
        (Options(denylisted_nodes=["c2"]), {"c2"}),
        (Options(denylisted_nodes=["r2"]), {"c2"}),
    ],
)
def test_a_denylisted_layer_runs_in_float_and_loses_its_row(options, gone):
    debugger = debugged(data=IMAGES[:2], options=options)
    assert {"c1", "c2", "c3", "head"} - set(debugger.layer_statistics) == gone
    assert float_kernels(file_of(debugger)) == len(gone)


def test_tflite_tells_depthwise_convolutions_apart():
    model = model_from(
        "m (float[N, 3, 8, 8] x) => (y) { c = Conv(x, w) y = Conv<group = 8>(c, v) }",
        w=(8, 3, 3, 3),
        v=(8, 1, 3, 3),
    )
    for kind, left in (("CONV_2D", "y"), ("DEPTHWISE_CONV_2D", "c")):
        assert list(debugged(model, options=Options(denylisted_ops=[kind])).layer_statistics) == [
            left
        ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(denylisted_ops=["CONV_2E"]), "'CONV_2E'.*Nearest: 'CONV_2D'"),
        (Options(denylisted_nodes=["heed"]), "'heed'.*Nearest: 'head'"),
        ("model.int8.onnx", "quantized_model="),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ef.EightfoldError, match=message):
        ef.QuantizationDebugger(chain(), IMAGES, options)


def test_fully_quantize_clips_what_is_out_of_range():
    ends = file_of(debugged(options=Options(fully_quantize=True))).graph
    assert {v.type.tensor_type.elem_type for v in (*ends.input, *ends.output)} == {
        onnx.TensorProto.UINT8
    }
    result = ef.quantize(chain(), IMAGES, config=ef.QuantConfig(integer_io=True))
    loud = debugged(data=IMAGES * 1.5, quantized_model=result)
    assert loud.layer_statistics["c1"]["clipped_share"] > 0.005
    assert loud.model_statistics["sqnr"] > 10  # Wrapping around would leave nothing.


def test_assigning_options_quantizes_again_and_clears_the_results():
    debugger = debugged(data=iter([IMAGES]))
    debugger.options = Options(None, {"count": lambda a, b: len(a)}, denylisted_nodes=["c1"])
    assert debugger.layer_statistics is None
    debugger.run()
    assert "c1" not in debugger.layer_statistics
    assert debugger.model_statistics["count"] == 1
    debugger.options = Options()
    assert float_kernels(file_of(debugger)) == 0


def test_the_debug_model_is_the_file_with_more_outputs():
    debugger = ef.QuantizationDebugger(chain(), IMAGES)
    assert file_of(debugger) == ef.quantize(chain(), IMAGES).model
    outputs = run_all(onnx.load_from_string(debugger.get_debug_quantized_model()), IMAGES)
    assert len(outputs) > 10
    np.testing.assert_allclose(outputs[0], run(file_of(debugger), IMAGES), atol=0.02)


def test_models_that_cannot_be_debugged_are_refused():
    result = ef.quantize(chain(), IMAGES)
    refusals = {
        "cannot apply": (chain(), IMAGES, Options(denylisted_nodes=["c1"]), result),
        "no quantized operator": (chain(), IMAGES, None, chain()),
        "already quantized": (result.model, IMAGES, None, result),
        "not the same model": (encoder(), IMAGES, None, result),
        "needs data": (chain(), None, None, None),
        "no samples": (chain(), [], None, None),
    }
    for message, (model, data, options, quantized) in refusals.items():
        with pytest.raises(ef.EightfoldError, match=message):
            ef.QuantizationDebugger(model, data, options, quantized_model=quantized).run()


def test_a_file_of_other_weights_is_called_out():
    other, images = residual_network(), np.tile(IMAGES, (1, 1, 2, 2))
    result = ef.quantize(other, images, effort="fast")
    other.graph.node[4].name = "renamed"
    other.graph.initializer[6].raw_data = other.graph.initializer[8].raw_data
    notes = " ".join(debugged(other, images, quantized_model=result.model).verdict().notes)
    assert "is not the float model" in notes
    assert "does not hold the weights of 'conv1'" in notes
