"""Reads a `TFLiteConverter` without changing it: its float model, its data and its settings."""

import copy
from typing import Any

from eightfold.errors import ConfigError, import_extra
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, Auto


def calibration_data(converter: Any) -> Any:
    if not (hasattr(converter, "convert") and hasattr(converter, "representative_dataset")):
        raise ConfigError(
            f"`converter` takes a tf.lite.TFLiteConverter, not a {type(converter).__name__}. To "
            "debug a model with no converter, use eightfold.QuantizationDebugger."
        )
    if not converter.optimizations:
        raise ConfigError(
            "The converter does not ask for quantization. Set "
            "converter.optimizations = [tf.lite.Optimize.DEFAULT]."
        )
    if (data := converter.representative_dataset) is None:
        raise ConfigError(
            "The converter has no data to calibrate on. Set converter.representative_dataset to a "
            "function that yields about 100 real inputs."
        )
    # Converting wraps the user's function in a RepresentativeDataset.
    return getattr(data, "input_gen", data)


def config_of(converter: Any) -> QuantConfig:
    per_tensor = getattr(converter, "_experimental_disable_per_channel", False)
    return QuantConfig(weight=Auto(per_channel=False) if per_tensor else AUTO, target="litert")


def float_model_of(converter: Any) -> bytes:
    tf = import_extra("tensorflow", "tensorflow", "A TFLiteConverter")
    plain = copy.copy(converter)
    # `convert` mutates these attributes, which a shallow copy shares with the caller's converter.
    for name, value in vars(converter).items():
        if isinstance(value, dict | list | set):
            setattr(plain, name, copy.copy(value))
        elif name == "_metadata":
            setattr(plain, name, copy.deepcopy(value))
        elif name == "_tflite_metrics":
            setattr(plain, name, type(value)())
    # Keep Flex ops allowed, so that Eightfold's own error names the unsupported operator.
    operators = {tf.lite.OpsSet.SELECT_TF_OPS} & set(converter.target_spec.supported_ops)
    plain.target_spec = tf.lite.TargetSpec({tf.lite.OpsSet.TFLITE_BUILTINS, *operators})
    plain.optimizations, plain.representative_dataset = set(), None
    plain.inference_input_type = plain.inference_output_type = tf.float32
    return bytes(plain.convert())
