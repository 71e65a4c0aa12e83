"""The interface of `tf.quantization.experimental`. It writes a SavedModel, and ONNX files."""

from eightfold.compat.tf_quantization.options import (
    CalibrationOptions,
    DebuggerConfig,
    OpSet,
    QuantizationComponentSpec,
    QuantizationMethod,
    QuantizationOptions,
    UnitWiseQuantizationSpec,
)
from eightfold.compat.tf_quantization.signatures import quantize_saved_model
from eightfold.data.representative import (
    RepresentativeDatasetFile,
    TfRecordRepresentativeDatasetLoader,
    TfRecordRepresentativeDatasetSaver,
)

__all__ = [
    "CalibrationOptions",
    "DebuggerConfig",
    "OpSet",
    "QuantizationComponentSpec",
    "QuantizationMethod",
    "QuantizationOptions",
    "RepresentativeDatasetFile",
    "TfRecordRepresentativeDatasetLoader",
    "TfRecordRepresentativeDatasetSaver",
    "UnitWiseQuantizationSpec",
    "quantize_saved_model",
]
