"""Eightfold turns a trained network into an INT8 ONNX file that runs on integer kernels."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# ONNX Runtime reads this when it is imported, and sends telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that `import eightfold` is instant and needs no Keras.
_EXPORTS = {
    "config": ("QuantConfig", "SingleLayerConfig"),
    "data.photos": ("PhotoFolder",),
    "data.representative": (
        "RepresentativeDatasetFile",
        "TfRecordRepresentativeDatasetLoader",
        "TfRecordRepresentativeDatasetSaver",
    ),
    "debugging": ("QuantizationDebugOptions", "QuantizationDebugger"),
    "errors": ("EightfoldError", "EightfoldWarning"),
    "keras_io.registry": ("register_lowering",),
    "pipeline": (
        "collect_statistics",
        "convert",
        "export_float",
        "load_qat",
        "prepare_qat",
        "quantize",
        "verify",
    ),
    "plan": ("Plan",),
    "quanters": ("AUTO",),
    "result": ("QuantizedModel",),
    "runtime.verification": ("Verification",),
    "statistics": ("Statistics",),
    "tuning": ("TunedModel", "tune"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_SUBMODULES = ("compat", "qat", "quanters")

if TYPE_CHECKING:
    from eightfold import quanters as quanters
    from eightfold.config import QuantConfig as QuantConfig
else:
    __all__ = sorted([*_HOMES, "quanters"])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES, "__version__"])
