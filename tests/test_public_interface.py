"""What programs may rely on. Names, keywords, fields and flags may be added, but never changed."""

import inspect
import pkgutil
import subprocess
import sys

import pytest
import typer

import eightfold as ef
from eightfold.cli.app import app
from tests.support import normal, residual_network

SIGNATURES = {
    "quantize": "model, data=None, *, config=None, target=None, effort=None, statistics=None",
    "collect_statistics": "model, data",
    "prepare_qat": "model, data=None, *, config=None, target=None, effort=None",
    "load_qat": "path, custom_objects=None, *, compile=True, safe_mode=True",
    "convert": "qat, data=None",
    "export_float": "model, path, data=None",
    "register_lowering": "layer_class, lowering=None",
    "verify": "float_model, quantized_model, data, *, target=None, evaluate=None",
    "tune": "model, data, *, max_drop=None, evaluate=None, min_sqnr=None, max_seconds=None, "
    "config=None, target=None, max_evaluations=32",
    "QuantConfig": "activation=Auto(), weight=Auto(), *, target='onnxruntime', effort='default', "
    "integer_io=False, float16=False, min_weight_elements=0, calibration_share=1.0",
    "QuantConfig.add_layer_config": "self, layer, activation=None, weight=None, *, inputs=None",
    "QuantConfig.add_name_config": "self, layer_name, activation=None, weight=None, *, inputs=None",
    "QuantConfig.add_type_config": "self, layer_type, activation=None, weight=None, *, inputs=None",
    "QuantConfig.add_qat_layer_mapping": "self, source, target",
    "QuantConfig.add_customized_leaf": "self, layer_type",
    "QuantConfig.details": "self, model=None",
    "SingleLayerConfig": "activation, weight, inputs=None",
    "QuantizedModel.save": "self, path",
    "QuantizedModel.predict": "self, batch",
    "QuantizedModel.verify": "self, data, *, evaluate=None",
    "QuantizationDebugger": "float_model, debug_dataset, debug_options=None, *, "
    "quantized_model=None, config=None, target=None",
    "QuantizationDebugOptions": "layer_debug_metrics=None, model_debug_metrics=None, "
    "layer_direct_compare_metrics=None, denylisted_ops=None, denylisted_nodes=None, "
    "fully_quantize=False",
    "TfRecordRepresentativeDatasetSaver": "path_map, expected_input_key_map=None",
    "TfRecordRepresentativeDatasetLoader": "file_map",
    "RepresentativeDatasetFile": "tfrecord_file_path=''",
    "PhotoFolder": "path, *, resize=None, mean=None, std=None",
    "Feeds": "items_or_folder",
    "Recorder": "session, folder, max_feeds=256",
    "Recorder.run": "self, output_names, input_feed, run_options=None",
    "qat.Freeze": "epoch, *, ranges=True, batch_normalization=True",
    "qat.float_layers": "model",
    "qat.freeze": "model, *, ranges=True, batch_normalization=True",
    "qat.set_enabled": "model, enabled",
    "QuantConfig.replace": "self, **settings",
    "QuantConfig.save": "self, path",
    "QuantConfig.load": "path",
    "QuantConfig.to_toml": "self",
    "Plan.output_site": "self, tensor",
    "Plan.weight_site": "self, layer",
    "Plan.save": "self, path",
    "Plan.load": "path",
    "Statistics.merge": "self, *later",
    "Statistics.save": "self, path",
    "Statistics.load": "path",
    "QuantizationDebugger.layer_statistics_dump": "self, file",
    "QuantizationDebugger.save_report": "self, path",
    "quanters.QuanterFactory": "*, bits=8, symmetric=None, per_channel=None, block_size=None, "
    "moving_rate=0.99",
    "quanters.QuanterFactory.choose_range": "self, seen, format",
    "quanters.QuanterFactory.choose_weight_ranges": "self, rows, format",
    "qat.ActivationQuantizer": "quanter=Auto()",
    "qat.WeightQuantizer": "quanter=Auto(), channel_axes=-1",
    "compat.tf_quantization.quantize_saved_model": "saved_model_path, output_directory=None, "
    "quantization_options=None, representative_dataset=None, *, overwrite_output_directory=False",
}
NVIDIA_SIGNATURES = {
    "quantize.quantize_model": "model, quantization_mode='full', quantization_spec=None, "
    "custom_qdq_cases=None",
    "quantize.QuantizationSpec.add": "self, name, is_keras_class=False, quantize_input=True, "
    "quantize_weight=True, quantization_index=None",
    "quantize.LayerConfig": "name=None, is_keras_class=False, quantize_input=True, "
    "quantize_weight=True, quantization_index=None",
    "custom_qdq_case_base.CustomQDQInsertionCase.case": "self, keras_model, qspec",
    "custom_qdq_cases.check_is_quantizable_by_layer_name": "qspec, current_layer_name",
    "custom_qdq_cases.is_parent_type": "parent_class, class_type='Conv'",
    "custom_qdq_cases.is_parent_pattern": "parent_info, pattern=('BatchNorm', 'Conv')",
    "quantizers.LastValueQuantize": "inputs, min_var, max_var, per_channel=False, "
    "channel_axis=-1, name_prefix='LastValueQuant', is_training=True, num_bits=8, "
    "narrow_range=False, symmetric=False",
    "utils.CreateAssetsFolders": "base_experiment_directory",
    "utils.CreateAssetsFolders.add_folder": "self, folder_name",
    "utils.Folder": "folder_name",
    "utils.ensure_and_clean_dir": "dir_path, do_clean_dir=True",
    "utils.convert_saved_model_to_onnx": "saved_model_dir, onnx_model_path, opset=13",
    "utils.convert_keras_model_to_onnx": "keras_model, onnx_model_path, opset=13",
    "utils.find_my_predecessors": "model, current_layer_name",
    "utils.find_my_successors": "model, current_layer_name",
    "utils.KerasModelTraveller": "print_layer_config=False",
    "utils.KerasModelTraveller.get_layer_names": "self, keras_model, filter_by_class=None",
    "utils.KerasModelTraveller.get_layer_information": "self, keras_model, filter_by_class=None",
}
NAMES = {
    "": "AUTO EightfoldError EightfoldWarning Plan Statistics TunedModel Verification quanters "
    "AccuracyError "
    "ConfigError DataError MissingExtraError ModelError OutputError Finding Format Observation "
    "Site",
    "quanters": "AUTO MSE AbsmaxObserver Auto AverageMinMax Dynamic PerToken Entropy Equalized "
    "FakeQuanterWithAbsMaxObserver FixedRange LearnedStep MinMax MovingAverage Percentile "
    "QuanterFactory",
    "compat.tensorflow_quantization": "G_NARROW_RANGE G_NUM_BITS G_SYMMETRIC BaseQuantizeWrapper "
    "CreateAssetsFolders CustomQDQInsertionCase NonWeightedBaseQuantizeWrapper QuantizationSpec "
    "WeightedBaseQuantizeWrapper convert_keras_model_to_onnx convert_saved_model_to_onnx "
    "custom_qdq_cases quantize_model quantizers utils",
    "compat.tensorflow_quantization.custom_qdq_cases": "ResidualConnectionQDQCase BNQDQCase "
    "MaxPoolQDQCase ResNetV1QDQCase ResNetV2QDQCase MobileNetQDQCase EfficientNetQDQCase "
    "InceptionQDQCase",
    "compat.tensorflow_quantization.quantize_wrapper_base": "BaseQuantizeWrapper NO_WEIGHT_LAYERS",
    "compat.tensorflow_quantization.quantize_wrappers": "BaseQuantizeWrapper "
    "DISABLED_LAYER_QUANTIZATION_DEFAULT WeightedBaseQuantizeWrapper "
    "NonWeightedBaseQuantizeWrapper NonWeightedBaseQuantizeWrapperForMultipleInputs "
    "Conv2DQuantizeWrapper DenseQuantizeWrapper DepthwiseConv2DQuantizeWrapper "
    "AveragePooling2DQuantizeWrapper GlobalAveragePooling2DQuantizeWrapper "
    "MaxPooling2DQuantizeWrapper BatchNormalizationQuantizeWrapper AddQuantizeWrapper "
    "MultiplyQuantizeWrapper ConcatenateQuantizeWrapper",
    "compat.tf_lite": "QuantizationDebugOptions QuantizationDebugger",
    "compat.paddle_quantization": "PTQ QAT QuantConfig observers quanters",
    "compat.tf_quantization": "CalibrationOptions DebuggerConfig OpSet QuantizationComponentSpec "
    "QuantizationMethod QuantizationOptions RepresentativeDatasetFile "
    "TfRecordRepresentativeDatasetLoader TfRecordRepresentativeDatasetSaver "
    "UnitWiseQuantizationSpec quantize_saved_model",
}
FIELDS = {
    "result": "save predict verify model plan config check",
    "check": "sqnr samples repairs warnings verdict held_out",
    "tuned": "save predict verify model plan config met_budget float_score score drop sqnr "
    "float_layers trials stopped_by seconds",
    "plan": "target sites layers float_layers is_trained",
    "site": "kind tensor format scale zero_point group layer rule",
    "format": "bits signed symmetric narrow per_channel block_size pair_safe dynamic lowest "
    "highest",
    "layer": "name op_type status reason",
    "verification": "sqnr output_sqnr cosine top1_agreement float_accuracy quantized_accuracy "
    "float_bytes quantized_bytes size_ratio float_latency_ms quantized_latency_ms latency_ratio "
    "integer_kernels float_kernels float_layers float_products operators violations "
    "saturation_db warnings steps_from_training target runtime samples verdict to_dict",
    "debugger": "run options layer_statistics model_statistics ranking verdict suggested_config "
    "report get_nondebug_quantized_model get_debug_quantized_model",
    "finding": "name op_type score sqnr weight_sqnr activation_sqnr samples alarm cause "
    "diagnosis remedy rules config float_layers",
    "verdict": "verdict healthy headline notes",
    "config": "activation weight target effort integer_io float16 min_weight_elements "
    "calibration_share customized_leaves global_config default_qat_layer_mapping "
    "qat_layer_mappings",
}
FLAGS = {
    "quantize": "--output -o --data --resize --mean --std --config --target --effort --exclude "
    "--statistics --integer-io --channels-last --no-repair --trust --json --verbose -v",
    "verify": "--data --resize --mean --std --target --min-sqnr --max-drop --min-agreement "
    "--max-latency --strict --trust --json --verbose -v",
    "inspect": "--config --target --exclude --trust --json --verbose -v",
    "debug": "--data --resize --mean --std --html --csv --top --save-config --config --target "
    "--effort --exclude --trust --json --verbose -v",
    "tune": "--data --output -o --resize --mean --std --max-drop --min-sqnr --max-seconds "
    "--max-evaluations --save-config --config --target --effort --exclude --trust --json "
    "--verbose -v",
    "demo": "--out --quick --json --verbose -v",
}


def resolved(path):
    return pkgutil.resolve_name(f"eightfold.{path}".rstrip("."))


def assert_takes(function, pinned):
    """A parameter may be added if it has a default, and moves none of the pinned ones."""
    names = {part.partition("=")[0].lstrip("*") for part in pinned.split(", ")}
    parameters = list(inspect.signature(function).parameters.values())
    kept = [p.replace(annotation=p.empty) for p in parameters if p.name in names]
    assert str(inspect.Signature(kept)) == f"({pinned})"
    by_position = [p.name for p in kept if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert [p.name for p in parameters[: len(by_position)]] == by_position
    added = (p for p in parameters if p.name not in names and p.kind is not p.VAR_KEYWORD)
    assert [p.name for p in added if p.default is p.empty] == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda a: 0,
        lambda a, b=2: 0,
        lambda a, c=0, b=1: 0,
        lambda a, b=1, *, c: 0,
        lambda a, *, b=1: 0,
    ],
)
def test_only_an_added_keyword_passes_for_the_same_signature(changed):
    assert_takes(lambda a, b=1, c=0, *, d=0: 0, "a, b=1")
    with pytest.raises(AssertionError):
        assert_takes(changed, "a, b=1")


def test_every_exported_name_is_pinned():
    signed = {name.partition(".")[0] for name in SIGNATURES} - {"compat", "qat"}
    assert set(ef.__all__) == signed | set(NAMES[""].split())
    assert all(getattr(ef, name) is not None for name in ef.__all__)
    assert set(ef.quanters.__all__) == set(NAMES["quanters"].split())


@pytest.mark.parametrize("module", NAMES)
def test_the_names(module):
    assert [name for name in NAMES[module].split() if not hasattr(resolved(module), name)] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    assert_takes(resolved(name), SIGNATURES[name])


@pytest.mark.parametrize("name", NVIDIA_SIGNATURES)
def test_nvidias_signatures(name):
    assert_takes(resolved(f"compat.tensorflow_quantization.{name}"), NVIDIA_SIGNATURES[name])


def test_the_results_fields():
    model, x = residual_network(), normal(8, 3, 16, 16)
    result = ef.quantize(model, x)
    debugger = ef.QuantizationDebugger(model, x, quantized_model=result)
    results = {
        "result": result,
        "check": result.check,
        "tuned": ef.tune(model, x, min_sqnr=10),
        "plan": result.plan,
        "site": result.plan.sites[0],
        "format": result.plan.sites[0].format,
        "layer": result.plan.layers[0],
        "verification": result.verify(x),
        "debugger": debugger,
        "finding": debugger.ranking()[0],
        "verdict": debugger.verdict(),
        "config": result.config,
    }
    for kind, names in FIELDS.items():
        assert [name for name in names.split() if not hasattr(results[kind], name)] == [], kind


@pytest.mark.parametrize("command", FLAGS)
def test_the_command_lines_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(FLAGS[command].split()) <= {flag for each in parameters for flag in each.opts}
    arguments = [each.name for each in parameters if not each.opts[0].startswith("-")]
    assert len(arguments) == {"verify": 2, "debug": 2, "demo": 0}.get(command, 1)


def test_importing_loads_nothing_heavy_and_onnx_files_need_no_keras():
    script = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
import eightfold as ef
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert not {"numpy", "onnx", "onnxruntime"} & sys.modules.keys()
from eightfold import *
assert not {"keras", "tensorflow", "jax", "openvino"} & sys.modules.keys()
sys.modules["keras"] = None
try:
    ef.quantize("model.keras", [])
except ef.EightfoldError as error:
    print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    )
    assert 'pip install "eightfold[keras]"' in done.stdout
