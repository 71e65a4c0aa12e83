"""What programs may rely on. Names and parameters may be added here, but never changed."""

import inspect
import subprocess
import sys

import pytest

import eightfold as ef

SIGNATURES = {
    "quantize": "model, data=None, *, config=None, target=None, effort=None, statistics=None",
    "collect_statistics": "model, data",
    "prepare_qat": "keras_model, data=None, *, config=None, target=None",
    "load_qat": "path, custom_objects=None, *, compile=True, safe_mode=True",
    "convert": "qat",
    "export_float": "keras_model, path, data=None",
    "register_lowering": "layer_class, lowering=None",
    "verify": "float_model, quantized_model, data, *, target=None",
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
    "QuantizedModel.verify": "self, data",
    "QuantizationDebugger": "float_model, debug_dataset, debug_options=None, *, "
    "quantized_model=None, config=None, target=None",
    "QuantizationDebugOptions": "layer_debug_metrics=None, model_debug_metrics=None, "
    "layer_direct_compare_metrics=None, denylisted_ops=None, denylisted_nodes=None, "
    "fully_quantize=False",
    "TfRecordRepresentativeDatasetSaver": "path_map, expected_input_key_map=None",
    "TfRecordRepresentativeDatasetLoader": "file_map",
    "RepresentativeDatasetFile": "tfrecord_file_path=''",
    "PhotoFolder": "path, *, resize=None, mean=0, std=1",
    "qat.Freeze": "epoch, *, ranges=True, batch_normalization=True",
    "qat.float_layers": "model",
    "qat.freeze": "model, *, ranges=True, batch_normalization=True",
    "qat.set_enabled": "model, enabled",
}
OTHER_NAMES = (
    "AUTO EightfoldError EightfoldWarning Plan Statistics TunedModel Verification quanters"
)
QUANTERS = (
    "AUTO AbsmaxObserver Auto AverageMinMax Dynamic Entropy FakeQuanterWithAbsMaxObserver "
    "FixedRange LearnedStep MSE MinMax MovingAverage Percentile QuanterFactory"
)


def test_the_names():
    signed = {name.partition(".")[0] for name in SIGNATURES} - {"qat"}
    assert set(ef.__all__) == signed | set(OTHER_NAMES.split())
    assert all(getattr(ef, name) is not None for name in ef.__all__)
    assert set(ef.quanters.__all__) == set(QUANTERS.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    item = ef
    for part in name.split("."):
        item = getattr(item, part)
    parameters = inspect.signature(item).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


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
