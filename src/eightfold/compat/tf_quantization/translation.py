"""Translates TensorFlow's `QuantizationOptions` into a `QuantConfig` for each signature."""

import re
from collections.abc import Mapping

from eightfold import quanters
from eightfold.compat.tf_quantization.options import (
    CalibrationOptions,
    OpSet,
    QuantizationMethod,
    QuantizationOptions,
    UnitWiseQuantizationSpec,
)
from eightfold.errors import ConfigError, nearest
from eightfold.frontends.saved_model import OnnxSignature, Operation
from eightfold.quant_config import QuantConfig
from eightfold.statistics import BINS

Preset = QuantizationMethod.PresetMethod
Calibration = CalibrationOptions.CalibrationMethod
Unit = UnitWiseQuantizationSpec.QuantizationUnit

_SMALLEST_WEIGHTS = 1024
_PERCENTILES = (0.001, 99.999)
_TENSOR_TYPES = {
    "COMPONENT_ACTIVATION": "TENSORTYPE_INT_8",
    "COMPONENT_WEIGHT": "TENSORTYPE_INT_8",
    "COMPONENT_BIAS": "TENSORTYPE_INT_32",
}
# Freezing a graph prefixes each op's name with the function calls that it inlined.
_CALL_PREFIX = re.compile(r"^((Stateful)?PartitionedCall(_\d+)?/)+")


def needs_data(options: QuantizationOptions) -> bool:
    return _preset_or_default(options.quantization_method) == Preset.METHOD_STATIC_RANGE_INT8


def global_config(options: QuantizationOptions) -> QuantConfig:
    """The settings that all the signatures share. Every option is checked here."""
    _check_options_supported(options)
    preset = _preset_or_default(options.quantization_method)
    for spec in options.unit_wise_quantization_specs:
        _check_unit_wise_spec(spec, preset)
    activation = {
        Preset.METHOD_STATIC_RANGE_INT8: _calibration_quanter(options.calibration_options),
        Preset.METHOD_DYNAMIC_RANGE_INT8: quanters.Dynamic(),
        Preset.METHOD_STATIC_RANGE_WEIGHT_ONLY_INT8: None,
    }[preset]
    weight = quanters.Auto(per_channel=bool(options.enable_per_channel_quantization))
    # As in TensorFlow, static range takes weights of any size, and -1 lifts the limit elsewhere.
    smallest = max(options.min_num_elements_for_weights or _SMALLEST_WEIGHTS, 0)
    return QuantConfig(
        activation, weight, min_weight_elements=0 if needs_data(options) else smallest
    )


def with_exclusions(
    config: QuantConfig, options: QuantizationOptions, signatures: Mapping[str, OnnxSignature]
) -> dict[str, QuantConfig]:
    """A copy of `config` for each signature, with rules for its excluded nodes. Later specs win."""
    operations = {
        (key, node): origins
        for key, signature in signatures.items()
        for node, origins in signature.origins.items()
    }
    is_excluded: dict[tuple[str, str], bool] = {}
    for spec in options.unit_wise_quantization_specs:
        excludes = spec.quantization_method.preset_method == Preset.METHOD_NO_QUANTIZE
        for unit in spec.unit:
            nodes = [at for at, ops in operations.items() if any(_matches(unit, op) for op in ops)]
            if not nodes:
                raise _unmatched_unit_error(unit, [op for ops in operations.values() for op in ops])
            is_excluded |= dict.fromkeys(nodes, excludes)
    configs = {key: config.replace() for key in signatures}
    for (key, node), excluded in is_excluded.items():
        if excluded:
            configs[key].add_layer_config(node, activation=None, weight=None)
    return configs


def _preset_or_default(method: QuantizationMethod) -> Preset:
    return method.preset_method or Preset.METHOD_STATIC_RANGE_INT8


def _calibration_quanter(calibration: CalibrationOptions) -> quanters.QuanterFactory:
    method, parameters = calibration.calibration_method, calibration.calibration_parameters
    if method == Calibration.CALIBRATION_METHOD_HISTOGRAM_PERCENTILE:
        return quanters.Percentile(
            parameters.max_percentile or _PERCENTILES[1],
            lower=parameters.min_percentile or _PERCENTILES[0],
        )
    if method == Calibration.CALIBRATION_METHOD_AVERAGE_MIN_MAX:
        return quanters.AverageMinMax()
    # TensorFlow's three MSE methods are three searches for the same least error.
    return quanters.MSE() if "MSE" in method.name else quanters.MinMax()


def _check_options_supported(options: QuantizationOptions) -> None:
    calibration, method = options.calibration_options, options.quantization_method
    bins = calibration.calibration_parameters
    refusals = {
        "METHOD_NO_QUANTIZE": (
            method.preset_method == Preset.METHOD_NO_QUANTIZE,
            "it is for unit-wise specs. For a float ONNX file, run tf2onnx",
        ),
        f"op_set={options.op_set.name}": (
            options.op_set in (OpSet.UNIFORM_QUANTIZED, OpSet.STABLEHLO),
            "the outputs hold fake-quant and Q/DQ operations. Leave op_set unset",
        ),
        "freeze_all_variables=False": (
            not options.freeze_all_variables,
            "the outputs hold their weights as constants. Leave it unset",
        ),
        "enable_two_input_tensors": (
            options.enable_two_input_tensors,
            "the target decides about products without weights. Name them in a QuantConfig",
        ),
        "experimental_enable_tpu_model_support": (
            options.experimental_enable_tpu_model_support,
            "the model is read through ONNX. Export it for a CPU",
        ),
        "enable_legacy_weight_only": (
            options.enable_legacy_weight_only,
            "use METHOD_STATIC_RANGE_WEIGHT_ONLY_INT8",
        ),
        "debugger_config": (
            options.HasField("debugger_config"),
            "use eightfold.QuantizationDebugger",
        ),
        "calibration_data_dir": (
            calibration.calibration_data_dir,
            "keep statistics with eightfold.collect_statistics",
        ),
        "calibration_options.representative_datasets": (
            calibration.representative_datasets,
            "use the representative_datasets of QuantizationOptions",
        ),
        "num_bins": (
            not all(0 <= count <= BINS for count in (bins.num_bins, bins.initial_num_bins)),
            f"histograms have {BINS} bins. Leave it unset",
        ),
    }
    for option, (is_set, reason) in refusals.items():
        if is_set:
            raise ConfigError(f"Eightfold cannot honour {option}: {reason}.")
    _check_component_types(method)


def _check_component_types(method: QuantizationMethod) -> None:
    for spec in method.quantization_component_specs:
        component, tensor_type = spec.quantization_component.name, spec.tensor_type.name
        if _TENSOR_TYPES.get(component) != tensor_type:
            raise ConfigError(
                f"Eightfold cannot honour {tensor_type} for {component} here: activations and "
                "weights take 8 bits, and biases 32. For other widths, use a QuantConfig."
            )


def _check_unit_wise_spec(spec: UnitWiseQuantizationSpec, preset: Preset) -> None:
    _check_component_types(spec.quantization_method)
    if _preset_or_default(spec.quantization_method) not in (Preset.METHOD_NO_QUANTIZE, preset):
        raise ConfigError(f"A unit-wise method must be METHOD_NO_QUANTIZE or {preset.name}.")
    for unit in spec.unit or [Unit()]:
        if unit.func_name:
            raise ConfigError(
                "Eightfold cannot honour func_name: freezing opens the functions. Use node_name."
            )
        if not (unit.op_type or unit.node_name):
            raise ConfigError("A unit-wise spec needs units, each with an op_type or a node_name.")
        try:
            re.compile(unit.node_name)
        except re.error as cause:
            raise ConfigError(
                f"The node_name {unit.node_name!r} is not a regular expression: {cause}."
            ) from None


def _matches(unit: Unit, operation: Operation) -> bool:
    names = (operation.name, _CALL_PREFIX.sub("", operation.name))
    is_named = any(re.fullmatch(unit.node_name or ".*", name) for name in names)
    return is_named and unit.op_type in ("", operation.type)


def _unmatched_unit_error(unit: Unit, operations: list[Operation]) -> ConfigError:
    types = sorted({operation.type for operation in operations})
    names = sorted({_CALL_PREFIX.sub("", operation.name) for operation in operations})
    is_type_known = unit.op_type in ("", *types)
    hint = nearest(unit.node_name, names) if is_type_known else nearest(unit.op_type, types)
    return ConfigError(
        f"The unit with op_type={unit.op_type!r} and node_name={unit.node_name!r} matches nothing. "
        f"A node_name is a regular expression for the whole name. {hint}"
    )
