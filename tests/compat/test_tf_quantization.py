import copy
import sys

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold import quanters
from eightfold.compat import tf_quantization as tfq
from eightfold.compat.tf_quantization.translation import global_config
from tests.support import Graph, float_kernels, kernels, normal, residual_network, run, sqnr

Method = tfq.QuantizationMethod
Calibration = tfq.CalibrationOptions
IMAGES = normal(16, 8, 8, 3)
SAMPLES = [{"image": image[None]} for image in IMAGES]
PAIRS = [{"a": normal(1, 8, seed=i), "b": normal(1, 8, seed=i + 50)} for i in range(16)]


def preset(method, **options):
    return tfq.QuantizationOptions(quantization_method=Method(preset_method=method), **options)


def excluding(*units, **options):
    method = Method(preset_method=Method.METHOD_NO_QUANTIZE)
    spec = tfq.UnitWiseQuantizationSpec(unit=units, quantization_method=method)
    return tfq.QuantizationOptions(unit_wise_quantization_specs=[spec], **options)


def test_options_are_filled_in_as_protobuf_messages_are():
    assigned = tfq.QuantizationOptions()
    assigned.quantization_method.preset_method = Method.PresetMethod.METHOD_DYNAMIC_RANGE_INT8
    assigned.signature_keys.append("embed")
    assigned.tags.extend({"serve"})
    assigned.representative_datasets["embed"].tfrecord_file_path = "embed.tfrecord"
    assigned.calibration_options.CopyFrom(Calibration(calibration_method=3))
    assigned.calibration_options.calibration_parameters.max_percentile = 99
    spec = assigned.unit_wise_quantization_specs.add()
    spec.unit.add(op_type="MatMul")
    spec.quantization_method.preset_method = Method.METHOD_NO_QUANTIZE
    assert copy.deepcopy(assigned) == tfq.QuantizationOptions(
        quantization_method={"preset_method": "METHOD_DYNAMIC_RANGE_INT8"},
        signature_keys=["embed"],
        tags={"serve"},
        representative_datasets={"embed": tfq.RepresentativeDatasetFile("embed.tfrecord")},
        calibration_options=Calibration(
            calibration_method=Calibration.CALIBRATION_METHOD_HISTOGRAM_PERCENTILE,
            calibration_parameters=Calibration.CalibrationParameters(max_percentile=99),
        ),
        unit_wise_quantization_specs=excluding({"op_type": "MatMul"}).unit_wise_quantization_specs,
    )
    assert assigned.HasField("calibration_options") and not assigned.HasField("debugger_config")


def test_a_mistyped_field_or_constant_is_refused():
    with pytest.raises(ef.EightfoldError, match="Nearest: 'signature_keys'"):
        tfq.QuantizationOptions().signature_key = "embed"
    with pytest.raises(ef.EightfoldError, match="Nearest: 'METHOD_DYNAMIC_RANGE_INT8'"):
        preset("DYNAMIC_RANGE_INT8")
    with pytest.raises(ef.EightfoldError, match="takes the type bool, not 'false'"):
        tfq.QuantizationOptions(enable_per_channel_quantization="false")


@pytest.mark.parametrize(
    ("calibration", "observer"),
    [
        ({}, quanters.MinMax()),
        ({"calibration_method": 1}, quanters.MinMax()),
        ({"calibration_method": 2}, quanters.AverageMinMax()),
        ({"calibration_method": 3}, quanters.Percentile(99.999, lower=0.001)),
        (
            {
                "calibration_method": 3,
                "calibration_parameters": {"min_percentile": 2, "max_percentile": 95},
            },
            quanters.Percentile(95, lower=2),
        ),
        *(({"calibration_method": number}, quanters.MSE()) for number in (4, 5, 6)),
    ],
)
def test_each_calibration_method_has_its_observer(calibration, observer):
    options = tfq.QuantizationOptions(calibration_options=calibration)
    assert global_config(options).activation == observer


@pytest.mark.parametrize(
    ("method", "given", "smallest"), [(2, 64, 0), (3, 0, 1024), (4, 64, 64), (3, -1, 0)]
)
def test_the_size_threshold_follows_tensorflow(method, given, smallest):
    options = preset(method, min_num_elements_for_weights=given)
    assert global_config(options).min_weight_elements == smallest


@pytest.mark.parametrize(("method", "integer_convolutions"), [(3, True), (4, False)])
def test_the_presets_without_data_are_ordinary_configs(method, integer_convolutions):
    model, x = residual_network(), normal(4, 3, 16, 16)
    result = ef.quantize(model, config=global_config(preset(method)))
    stored = {array.size for array in Graph(result).constants.values() if array.itemsize == 1}
    assert 16 * 16 * 9 in stored and 16 * 3 * 9 not in stored
    assert ("DynamicQuantizeLinear" in kernels(result)) == integer_convolutions
    assert sqnr(run(model, x), run(result, x)) > 25


INT4 = {"quantization_component": "COMPONENT_WEIGHT", "tensor_type": "TENSORTYPE_INT_4"}
DYNAMIC_UNIT = {"unit": [{"op_type": "MatMul"}], "quantization_method": {"preset_method": 3}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op_set": tfq.OpSet.STABLEHLO}, "op_set=STABLEHLO"),
        ({"freeze_all_variables": False}, "freeze_all_variables"),
        ({"enable_two_input_tensors": True}, "enable_two_input_tensors"),
        ({"experimental_enable_tpu_model_support": True}, "tpu"),
        ({"enable_legacy_weight_only": True}, "enable_legacy_weight_only"),
        ({"debugger_config": {"debugger_type": 1}}, "QuantizationDebugger"),
        ({"calibration_options": {"calibration_data_dir": "kept"}}, "collect_statistics"),
        ({"calibration_options": {"calibration_parameters": {"num_bins": 10**6}}}, "num_bins"),
        ({"quantization_method": {"preset_method": 1}}, "METHOD_NO_QUANTIZE"),
        ({"quantization_method": {"quantization_component_specs": [INT4]}}, "TENSORTYPE_INT_4"),
        ({"unit_wise_quantization_specs": [DYNAMIC_UNIT]}, "must be METHOD_NO_QUANTIZE or"),
        (excluding({}), "op_type or a node_name"),
        (excluding({"op_type": "MatMul", "func_name": "f"}), "func_name"),
        (excluding({"node_name": "*conv"}), "regular expression"),
        ({"signature_keys": ["../up"]}, "cannot name a file"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tfq.quantize_saved_model(tmp_path, tmp_path / "out", options, SAMPLES)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_is_no_saved_model_points_to_one_inside_it(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "saved_model.pb").write_bytes(b"\x08\x01")
    with pytest.raises(ef.EightfoldError, match=r"not a SavedModel.*Did you mean .*1\?"):
        ef.quantize(tmp_path, IMAGES)
    with pytest.raises(ef.EightfoldError, match="does not exist"):
        tfq.quantize_saved_model(tmp_path / "nowhere", representative_dataset=SAMPLES)


def test_without_tensorflow_the_message_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for quantize in (ef.quantize, tfq.quantize_saved_model):
        with pytest.raises(ef.EightfoldError, match=r"pip install \"eightfold\[tensorflow\]\""):
            quantize(tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder, and the float outputs of its two signatures."""
    import tensorflow as tf

    shapes = {
        "conv": (3, 3, 3, 16),
        "depthwise": (3, 3, 16, 1),
        "wide": (16, 128),
        "head": (128, 4),
    }
    net = tf.Module()
    net.w = {n: tf.Variable(normal(*shape, scale=0.2)) for n, shape in shapes.items()}
    net.embedding = tf.Variable(normal(8, 256))

    @tf.function(input_signature=[tf.TensorSpec((None, 8, 8, 3), name="image")])
    def serve(image):
        x = tf.nn.conv2d(image, net.w["conv"], 1, "SAME", name="first_conv")
        x = tf.nn.relu(tf.nn.bias_add(x, normal(16)))
        x = tf.nn.depthwise_conv2d(x, net.w["depthwise"], [1] * 4, "SAME")
        x = tf.matmul(tf.reduce_mean(x, [1, 2]), net.w["wide"], name="wide") + normal(128)
        logits = tf.matmul(tf.nn.gelu(x), net.w["head"], name="head")
        return {"logits": logits, "chances": tf.nn.softmax(logits)}

    @tf.function(input_signature=[tf.TensorSpec((None, 8), name=name) for name in "ba"])
    def embed(b, a):
        return {"embedding": tf.matmul(a - 2 * b, net.embedding)}

    folder = tmp_path_factory.mktemp("modèle enregistré")
    tf.saved_model.save(net, str(folder), {"serving_default": serve, "embed": embed})
    return folder, serve(IMAGES)["logits"].numpy(), embed(**PAIRS[0])["embedding"].numpy()


@pytest.mark.extras
def test_a_saved_model_is_a_model_for_quantize_and_verify(saved):
    folder, logits, _ = saved
    result = ef.quantize(folder, IMAGES)
    graph = result.model.graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["image", "chances", "logits"]
    assert float_kernels(result) == 0
    assert sqnr(logits, result.predict(IMAGES)[1]) > 25
    assert ef.verify(str(folder), result, IMAGES).samples == 16
    assert ef.quantize(folder / "saved_model.pb", IMAGES).model == result.model


@pytest.mark.extras
def test_each_signature_gets_a_file_and_runs(saved, tmp_path):
    folder, logits, embedding = saved
    data = {"serving_default": SAMPLES, "embed": PAIRS}
    files = tfq.TfRecordRepresentativeDatasetSaver({k: tmp_path / k for k in data}).save(data)
    options = tfq.QuantizationOptions(signature_keys=list(data), representative_datasets=files)
    before, out = copy.deepcopy(options), tmp_path / "new" / "out"
    signatures = tfq.quantize_saved_model(folder, out, options).signatures
    assert options == before
    names = sorted(file.name for file in out.iterdir())
    assert names == ["embed.onnx", "saved_model.pb", "serving_default.onnx"]
    assert sqnr(logits, signatures["serving_default"](image=IMAGES)["logits"].numpy()) > 25
    assert sqnr(embedding, signatures["embed"](**PAIRS[0])["embedding"]) > 25
    assert float_kernels(out / "embed.onnx") == float_kernels(out / "serving_default.onnx") == 0


@pytest.mark.extras
@pytest.mark.parametrize(("per_channel", "scales"), [(False, 1), (True, 256)])
def test_tensorflows_own_options_are_understood(saved, per_channel, scales):
    import tensorflow as tf

    options = tf.quantization.experimental.QuantizationOptions(
        signature_keys=["embed"], tags=["serve"], enable_per_channel_quantization=per_channel
    )
    options.calibration_options.calibration_method = 3
    result = tfq.quantize_saved_model(saved[0], None, options, iter(PAIRS))
    graph = Graph(result.directory / "embed.onnx")
    (product,) = (name for name, node in graph.nodes.items() if node.op_type in ("MatMul", "Gemm"))
    assert graph.scale(product, 1).size == scales
    assert result.signatures["embed"].model.config.activation == quanters.Percentile(lower=0.001)
    directory = result.directory
    del result
    assert not directory.exists()


@pytest.mark.extras
@pytest.mark.parametrize("method", [3, 4])
def test_without_data_only_large_weights_are_quantized(saved, method):
    signature = tfq.quantize_saved_model(saved[0], None, preset(method)).signatures[
        "serving_default"
    ]
    constants = Graph(signature.model).constants.values()
    assert [array.size for array in constants if array.itemsize == 1 and array.ndim > 1] == [2048]
    assert sqnr(saved[1], signature(IMAGES)["logits"]) > 30


@pytest.mark.extras
@pytest.mark.parametrize(
    ("unit", "float_layers"),
    [
        ({"op_type": "MatMul"}, 2),
        ({"op_type": "Conv2D"}, 1),
        ({"op_type": "DepthwiseConv2dNative"}, 1),
        ({"node_name": ".*conv.*"}, 1),
        ({"node_name": "wide", "op_type": "MatMul"}, 1),
    ],
)
def test_units_are_kept_in_float(saved, unit, float_layers):
    result = tfq.quantize_saved_model(saved[0], None, excluding(unit), SAMPLES)
    assert float_kernels(result.directory / "serving_default.onnx") == float_layers


@pytest.mark.extras
@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"tags": ["gpu"]}, SAMPLES, r"no graph with the tags \['gpu'\].*\['serve'\]"),
        ({"signature_keys": ["emb"]}, SAMPLES, "no signature 'emb', only 'embed', 'serving_def"),
        ({}, None, "needs calibration data"),
        ({"representative_datasets": {"serving_default": "a"}}, SAMPLES, "given one way"),
        ({"signature_keys": ["embed", "serving_default"]}, SAMPLES, "dict of samples by signature"),
        ({}, {"embed": PAIRS}, "no data for the signature 'serving_default'"),
        ({}, [], "no samples"),
        ({}, [{"image": np.zeros((1, 9, 9, 3))}], "Sample 0, input 'image'"),
        (excluding({"node_name": "conv"}), SAMPLES, "matches nothing.*Nearest: 'first_conv'"),
    ],
)
def test_bad_input_writes_nothing(saved, options, data, message, tmp_path):
    with pytest.raises(ef.EightfoldError, match=message):
        tfq.quantize_saved_model(saved[0], tmp_path / "out", options, data)
    assert not any(tmp_path.iterdir())


@pytest.mark.extras
def test_overwriting_replaces_only_our_own_files(saved, tmp_path):
    for name in ("notes.txt", "other.onnx", "serving_default.onnx"):
        (tmp_path / name).write_text("old")
    with pytest.raises(FileExistsError, match="overwrite_output_directory"):
        tfq.quantize_saved_model(saved[0], tmp_path, None, SAMPLES)
    tfq.quantize_saved_model(saved[0], tmp_path, None, SAMPLES, overwrite_output_directory=True)
    assert (tmp_path / "notes.txt").read_text() == (tmp_path / "other.onnx").read_text() == "old"
    onnx.checker.check_model(tmp_path / "serving_default.onnx", full_check=True)


@pytest.mark.extras
def test_an_operation_that_onnx_lacks_is_named(tmp_path):
    import tensorflow as tf

    net = tf.Module()
    net.call = tf.function(lambda x: tf.math.lgamma(x), input_signature=[tf.TensorSpec((None, 4))])
    tf.saved_model.save(net, str(tmp_path), net.call)
    with pytest.raises(ef.EightfoldError, match="cannot convert 'Lgamma'"):
        ef.quantize(tmp_path, normal(4, 4))


@pytest.mark.extras
def test_tensorflow_calibrates_its_own_quantizer_from_our_file(saved, tmp_path):
    import tensorflow as tf

    theirs = tf.quantization.experimental
    ours = tfq.TfRecordRepresentativeDatasetSaver({"embed": tmp_path / "embed.tfrecord"})
    options = theirs.QuantizationOptions(signature_keys=["embed"])
    path = ours.save({"embed": PAIRS})["embed"].tfrecord_file_path
    options.representative_datasets["embed"].tfrecord_file_path = path
    quantized = theirs.quantize_saved_model(str(saved[0]), str(tmp_path / "out"), options)
    embedding = quantized.signatures["embed"](**PAIRS[0])["embedding"]
    assert 25 < sqnr(saved[2], embedding) < 60  # Close to float, but rounded.
