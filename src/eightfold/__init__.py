"""Eightfold turns a trained network into an INT8 file that runs on integer kernels."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# ONNX Runtime reads this when it is imported, and sends telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from eightfold import qat as qat, quanters as quanters
    from eightfold.api import (
        collect_statistics as collect_statistics,
        convert as convert,
        export_float as export_float,
        load_qat as load_qat,
        prepare_qat as prepare_qat,
        quantize as quantize,
        verify as verify,
    )
    from eightfold.arithmetic import Format as Format
    from eightfold.config.rules import SingleLayerConfig as SingleLayerConfig
    from eightfold.data.photos import PhotoFolder as PhotoFolder
    from eightfold.data.recorder import Recorder as Recorder
    from eightfold.data.representative import (
        RepresentativeDatasetFile as RepresentativeDatasetFile,
        TfRecordRepresentativeDatasetLoader as TfRecordRepresentativeDatasetLoader,
        TfRecordRepresentativeDatasetSaver as TfRecordRepresentativeDatasetSaver,
    )
    from eightfold.data.sources import Feeds as Feeds
    from eightfold.debugging.debugger import QuantizationDebugger as QuantizationDebugger
    from eightfold.debugging.options import QuantizationDebugOptions as QuantizationDebugOptions
    from eightfold.errors import (
        AccuracyError as AccuracyError,
        ConfigError as ConfigError,
        DataError as DataError,
        EightfoldError as EightfoldError,
        EightfoldWarning as EightfoldWarning,
        MissingExtraError as MissingExtraError,
        ModelError as ModelError,
        OutputError as OutputError,
    )
    from eightfold.evaluate.findings import Finding as Finding
    from eightfold.evaluate.summary import Verification as Verification
    from eightfold.frontends.keras.registry import register_lowering as register_lowering
    from eightfold.plan import Plan as Plan, Site as Site
    from eightfold.quant_config import QuantConfig as QuantConfig
    from eightfold.quanters import AUTO as AUTO
    from eightfold.result import QuantizedModel as QuantizedModel
    from eightfold.statistics import Observation as Observation, Statistics as Statistics
    from eightfold.tuning import TunedModel as TunedModel, tune as tune

# Names load on first use, so that `import eightfold` is instant and needs no Keras.
_EXPORTS = {
    "evaluate.findings": "Finding",
    "arithmetic": "Format",
    "config.rules": "SingleLayerConfig",
    "data.photos": "PhotoFolder",
    "data.recorder": "Recorder",
    "data.sources": "Feeds",
    "data.representative": "RepresentativeDatasetFile TfRecordRepresentativeDatasetLoader "
    "TfRecordRepresentativeDatasetSaver",
    "debugging.debugger": "QuantizationDebugger",
    "debugging.options": "QuantizationDebugOptions",
    "errors": "AccuracyError ConfigError DataError EightfoldError EightfoldWarning "
    "MissingExtraError ModelError OutputError",
    "frontends.keras.registry": "register_lowering",
    "api": "collect_statistics convert export_float load_qat prepare_qat quantize verify",
    "plan": "Plan Site",
    "quant_config": "QuantConfig",
    "quanters": "AUTO",
    "result": "QuantizedModel",
    "evaluate.verification": "Verification",
    "statistics": "Observation Statistics",
    "tuning": "TunedModel tune",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBMODULES = ("compat", "qat", "quanters")

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "quanters"])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES, "__version__"])
