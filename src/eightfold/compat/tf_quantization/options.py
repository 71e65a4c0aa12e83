"""TensorFlow's option messages, with its names, numbers and defaults. Zero means unset.

They are dataclasses that are filled in as protobuf messages are, or by plain assignment.
"""

import copy
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass
from enum import EnumType, IntEnum
from numbers import Integral, Real
from typing import Any, Generic, Self, TypeVar, get_args, get_origin, get_type_hints

from eightfold.data.representative import RepresentativeDatasetFile
from eightfold.errors import ConfigError, nearest

T = TypeVar("T")

_PLAIN_TYPES: dict[Any, Any] = {bool: Integral, int: Integral, float: Real, str: str | os.PathLike}


class Repeated(list[T], Generic[T]):
    """A protobuf-style repeated field, which converts each item as it is added."""

    def __init__(self, kind: Any = None, items: Iterable[Any] = ()) -> None:
        self._kind = kind
        self.extend(items)

    def append(self, item: Any) -> None:
        super().append(converted(item, self._kind))

    def extend(self, items: Iterable[Any]) -> None:
        super().extend([converted(item, self._kind) for item in items])

    def add(self, **settings: Any) -> T:
        self.append(settings)
        return self[-1]


class Message:
    """A protobuf-style message. The constants of its nested enums are also its attributes."""

    def __init_subclass__(cls) -> None:
        for enum in [part for part in vars(cls).values() if isinstance(part, EnumType)]:
            constants: Mapping[str, Any] = enum.__members__
            for name, constant in constants.items():
                setattr(cls, name, constant)

    def __setattr__(self, name: str, value: Any) -> None:
        kinds = get_type_hints(type(self))
        if name not in kinds:
            raise ConfigError(
                f"{type(self).__name__} has no field {name!r}. {nearest(name, kinds)}"
            )
        if not isinstance(value, _PLAIN_TYPES.get(kinds[name], object)):
            raise ConfigError(f"{name} takes the type {kinds[name].__name__}, not {value!r}.")
        super().__setattr__(name, converted(value, kinds[name]))

    def CopyFrom(self, other: Self) -> None:
        vars(self).update(vars(copy.deepcopy(converted(other, type(self)))))

    def HasField(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(type(self)(), name))


def converted(value: Any, kind: Any) -> Any:
    """`value` as a field of type `kind`: from a dict, a constant's name or a protobuf message."""
    if get_origin(kind) is Repeated:
        return Repeated(get_args(kind)[0], [value] if isinstance(value, str) else value or ())
    if get_origin(kind) is dict:
        return defaultdict(get_args(kind)[1], value or {})
    if isinstance(kind, EnumType):
        return _to_enum_member(value, kind)
    if isinstance(kind, type) and is_dataclass(kind) and not isinstance(value, kind):
        return _to_message_dataclass(value, kind)
    return value


def _to_enum_member(value: Any, enum: Any) -> Any:
    try:
        return enum[value] if isinstance(value, str) else enum(value)
    except (KeyError, ValueError):
        hint = nearest(str(value), enum.__members__)
        raise ConfigError(f"{value!r} is not a {enum.__name__}. {hint}") from None


def _to_message_dataclass(value: Any, kind: Any) -> Any:
    if hasattr(value, "ListFields"):
        value = {field.name: setting for field, setting in value.ListFields()}
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"Expected a {kind.__name__}, not {value!r}.")
    message = kind()
    for name, setting in (value or {}).items():
        setattr(message, name, setting)
    return message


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
    """The settings of `quantize_saved_model`, which raises an error for unsupported ones."""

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
