"""TensorFlow's option messages, with its names, numbers and defaults. Zero means unset."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from eightfold.compat.tf_quantization.messages import Message, Repeated
from eightfold.data.representative import RepresentativeDatasetFile


class OpSet(IntEnum):
    OP_SET_UNSPECIFIED = 0
    TF = 1
    XLA = 2
    UNIFORM_QUANTIZED = 3
    STABLEHLO = 4


@dataclass(kw_only=True)
class QuantizationComponentSpec(Message):
    class QuantizationComponent(IntEnum):
        COMPONENT_UNSPECIFIED = 0
        COMPONENT_ACTIVATION = 1
        COMPONENT_WEIGHT = 2
        COMPONENT_BIAS = 3

    class TensorType(IntEnum):
        TENSORTYPE_UNSPECIFIED = 0
        TENSORTYPE_INT_4 = 1
        TENSORTYPE_INT_8 = 2
        TENSORTYPE_INT_32 = 3

    quantization_component: QuantizationComponent = QuantizationComponent.COMPONENT_UNSPECIFIED
    tensor_type: TensorType = TensorType.TENSORTYPE_UNSPECIFIED


@dataclass(kw_only=True)
class QuantizationMethod(Message):
    class PresetMethod(IntEnum):
        METHOD_UNSPECIFIED = 0
        METHOD_NO_QUANTIZE = 1
        METHOD_STATIC_RANGE_INT8 = 2
        METHOD_DYNAMIC_RANGE_INT8 = 3
        METHOD_STATIC_RANGE_WEIGHT_ONLY_INT8 = 4

    preset_method: PresetMethod = PresetMethod.METHOD_UNSPECIFIED
    quantization_component_specs: Repeated[QuantizationComponentSpec] = field(
        default_factory=Repeated
    )


@dataclass(kw_only=True)
class UnitWiseQuantizationSpec(Message):
    @dataclass(kw_only=True)
    class QuantizationUnit(Message):
        """TensorFlow operations of a type, or whose whole name matches a regular expression."""

        op_type: str = ""
        node_name: str = ""
        func_name: str = ""

    unit: Repeated[QuantizationUnit] = field(default_factory=Repeated)
    quantization_method: QuantizationMethod = field(default_factory=QuantizationMethod)


@dataclass(kw_only=True)
class CalibrationOptions(Message):
    class CalibrationMethod(IntEnum):
        CALIBRATION_METHOD_UNSPECIFIED = 0
        CALIBRATION_METHOD_MIN_MAX = 1
        CALIBRATION_METHOD_AVERAGE_MIN_MAX = 2
        CALIBRATION_METHOD_HISTOGRAM_PERCENTILE = 3
        CALIBRATION_METHOD_HISTOGRAM_MSE_BRUTEFORCE = 4
        CALIBRATION_METHOD_HISTOGRAM_MSE_MAX_FREQUENCY = 5
        CALIBRATION_METHOD_HISTOGRAM_MSE_SYMMETRIC = 6

    @dataclass(kw_only=True)
    class CalibrationParameters(Message):
        num_bins: int = 0
        initial_num_bins: int = 0  # The name of `num_bins` in TensorFlow 2.16.
        min_percentile: float = 0
        max_percentile: float = 0

    calibration_method: CalibrationMethod = CalibrationMethod.CALIBRATION_METHOD_UNSPECIFIED
    calibration_parameters: CalibrationParameters = field(default_factory=CalibrationParameters)
    representative_datasets: Repeated[Any] = field(default_factory=Repeated)
    calibration_data_dir: str = ""
    force_regenerate_calibration_data: bool = False


@dataclass(kw_only=True)
class DebuggerConfig(Message):
    class DebuggerType(IntEnum):
        DEBUGGER_TYPE_UNSPECIFIED = 0
        DEBUGGER_TYPE_WHOLE_MODEL = 1
        DEBUGGER_TYPE_INT_PER_LAYER = 2
        DEBUGGER_TYPE_FLOAT_PER_LAYER = 3

    debugger_type: DebuggerType = DebuggerType.DEBUGGER_TYPE_UNSPECIFIED
    unquantized_dump_model_path: str = ""
    log_dir_path: str = ""


@dataclass(kw_only=True)
class QuantizationOptions(Message):
    """The settings of `quantize_saved_model`, which refuses those that it cannot honour."""

    quantization_method: QuantizationMethod = field(default_factory=QuantizationMethod)
    op_set: OpSet = OpSet.OP_SET_UNSPECIFIED
    unit_wise_quantization_specs: Repeated[UnitWiseQuantizationSpec] = field(
        default_factory=Repeated
    )
    tags: Repeated[str] = field(default_factory=Repeated)
    signature_keys: Repeated[str] = field(default_factory=Repeated)
    representative_datasets: dict[str, RepresentativeDatasetFile] = field(default_factory=dict)
    min_num_elements_for_weights: int = 0
    freeze_all_variables: bool = True
    enable_per_channel_quantization: bool = False
    enable_two_input_tensors: bool = False
    experimental_enable_tpu_model_support: bool = False
    enable_legacy_weight_only: bool = False
    force_graph_mode_calibration: bool = False
    calibration_options: CalibrationOptions = field(default_factory=CalibrationOptions)
    debugger_config: DebuggerConfig = field(default_factory=DebuggerConfig)
