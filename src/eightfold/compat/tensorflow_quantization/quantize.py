"""`quantize_model`: turns a spec and the wrapper classes into the rules of a `QuantConfig`."""

import copy
import logging
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from eightfold.api import prepare_qat
from eightfold.compat.tensorflow_quantization import quantize_wrappers as wrappers
from eightfold.compat.tensorflow_quantization._spec import LayerConfig, QuantizationSpec, UsageError
from eightfold.compat.tensorflow_quantization.custom_qdq_case_base import CustomQDQInsertionCase
from eightfold.compat.tensorflow_quantization.quantize_wrapper_base import BaseQuantizeWrapper
from eightfold.errors import EightfoldWarning, listing, nearest
from eightfold.frontends import open_trainable
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.structure import (
    calls_in,
    class_of,
    is_block,
    layers_by_path,
    source_of,
    users_name,
)
from eightfold.quant_config import QuantConfig
from eightfold.quanters import Auto, MovingAverage, QuanterFactory

__all__ = ["LayerConfig", "QuantizationSpec", "quantize_model"]
_log = logging.getLogger(__name__)

_SUFFIX = "QuantizeWrapper"
_WEIGHTLESS = (
    wrappers.NonWeightedBaseQuantizeWrapper,
    wrappers.NonWeightedBaseQuantizeWrapperForMultipleInputs,
)


def quantize_model(
    model: Any,
    quantization_mode: str = "full",
    quantization_spec: QuantizationSpec | None = None,
    custom_qdq_cases: Iterable[CustomQDQInsertionCase] | None = None,
) -> Any:
    """An uncompiled copy of a Functional or Sequential model that trains with quantization.

    Args:
        quantization_mode: `full` quantizes every class that is on by default as well as what the
            spec and the cases pick; `partial` quantizes only what they pick.
        quantization_spec: Layers and classes to quantize, or to leave out. It is not changed.
        custom_qdq_cases: Each looks at the model, and adds entries to the spec.
    """
    model = _checked_keras_model(model)
    if quantization_mode not in ("full", "partial"):
        raise UsageError(f"quantization_mode is 'full' or 'partial', not {quantization_mode!r}.")
    if not isinstance(quantization_spec, QuantizationSpec | None):
        raise UsageError(f"quantization_spec takes a QuantizationSpec, not {quantization_spec!r}.")
    entries = list(quantization_spec.layers) if quantization_spec else []
    cases: Any = custom_qdq_cases or []
    for case in cases if isinstance(cases, Iterable) else [cases]:
        entries += _entries_of(case, model, quantization_spec)
    if quantization_mode == "partial" and quantization_spec is None and not entries:
        raise UsageError("Partial mode needs a quantization_spec, or a case that picks a layer.")
    config = QuantConfig(activation=None, weight=None, target="tensorrt")
    if not add_rules(config, model, entries, _quanter(), defaults=quantization_mode == "full"):
        return source_of(copy_model(open_trainable(model)[1]))
    return prepare_qat(model, config=config, effort="fast")


def _checked_keras_model(given: Any) -> Any:
    if not hasattr(given, "layers"):
        raise UsageError(f"quantize_model takes a Keras model, not {given!r}.")
    model = source_of(open_trainable(given)[1])
    if not calls_in(model):
        raise UsageError(
            f"quantize_model takes a Functional model, or a built Sequential one, and "
            f"{model.name!r} is neither. `eightfold.prepare_qat(model, data)` takes any model, "
            "subclassed ones too."
        )
    return model


def _entries_of(case: Any, model: Any, spec: QuantizationSpec | None) -> list[LayerConfig]:
    if isinstance(case, type) or not hasattr(case, "case"):
        raise UsageError(
            f"custom_qdq_cases takes instances, as in [ResNetV1QDQCase()], not {case!r}."
        )
    added = case.case(model, copy.deepcopy(spec))
    if added and not isinstance(added, QuantizationSpec):
        raise UsageError(
            f"{type(case).__name__}.case must return a QuantizationSpec or None, not {added!r}."
        )
    return list(added.layers) if added else []


def _quanter() -> Auto:
    settings = sys.modules[str(__package__)]
    if not settings.G_SYMMETRIC:
        message = "G_SYMMETRIC=False has no effect: TensorRT takes symmetric ranges only."
        warnings.warn(message, EightfoldWarning, stacklevel=3)
    return Auto(bits=settings.G_NUM_BITS)


def add_rules(
    config: QuantConfig,
    model: Any,
    entries: Sequence[LayerConfig],
    quanter: QuanterFactory,
    defaults: bool,
) -> bool:
    """Add a rule for each layer that gets a quantizer, and say whether any does."""
    layers, registered = layers_by_path(model), _registered_wrappers()
    by_class, by_layer = _class_entries(entries, registered), _layer_entries(entries, layers)
    has_rules, left_out = False, []
    for path, layer in layers.items():
        kind = class_of(layer)
        entry, wrapper = by_layer.get(id(layer)) or by_class.get(kind), registered.get(kind)
        is_default = defaults and kind not in wrappers.DISABLED_LAYER_QUANTIZATION_DEFAULT
        # A block may hold a layer that it never calls, which Keras leaves unbuilt.
        if wrapper and (entry or is_default) and layer.built:
            has_rules |= _add_layer_rule(config, layer, wrapper, entry or LayerConfig(), quanter)
        elif entry and (entry.quantize_input or entry.quantize_weight):
            _warn(f"The layer {path!r} stays float, as there is no {kind}{_SUFFIX}.", depth=4)
        elif is_default and not entry and _has_kernel(layer):
            left_out.append(path)
    if left_out:
        _log.warning(
            "NVIDIA's recipe leaves these layers in float: %s. Define a <Class>%s for each of "
            "their classes, or use eightfold.prepare_qat.",
            listing(left_out),
            _SUFFIX,
        )
    return has_rules


def _add_layer_rule(
    config: QuantConfig, layer: Any, wrapper: type, entry: LayerConfig, quanter: QuanterFactory
) -> bool:
    _warn_of_custom_call(wrapper)
    inputs = _input_indices_to_quantize(entry, layer)
    # Like NVIDIA's, these ranges follow the batches' own extremes.
    averaging = MovingAverage(bits=quanter.bits, moving_rate=quanter.moving_rate)
    activation = averaging if entry.quantize_input and inputs != [] else None
    weight = quanter if entry.quantize_weight and not issubclass(wrapper, _WEIGHTLESS) else None
    if activation or weight:
        config.add_layer_config(layer, activation, weight, inputs=inputs if activation else None)
    return bool(activation or weight)


def _has_kernel(layer: Any) -> bool:
    return not is_block(layer) and any(len(weight.shape) > 1 for weight in layer.trainable_weights)


def _registered_wrappers() -> dict[str, type]:
    """The wrappers by layer class name. A wrapper may use a Keras alias, such as MaxPool2D."""
    registered: dict[str, type] = {}
    for name, wrapper in BaseQuantizeWrapper.CHILD_WRAPPERS.items():
        if name.endswith(_SUFFIX) and not name.endswith(f"Base{_SUFFIX}"):
            kind = name.removesuffix(_SUFFIX)
            registered[kind] = registered[_canonical_class_name(kind)] = wrapper
    return registered


def _canonical_class_name(kind: str) -> str:
    return str(getattr(getattr(keras.layers, kind, None), "__name__", kind))


def _class_entries(
    entries: Sequence[LayerConfig], registered: Mapping[str, type]
) -> dict[str, LayerConfig]:
    found = {}
    for entry in (entry for entry in entries if entry.is_keras_class):
        kind = str(entry.name)
        if kind not in registered:
            raise UsageError(
                f"The class {kind!r} cannot be quantized until a {kind}{_SUFFIX} is defined. "
                f"{nearest(kind, registered)}"
            )
        found[_canonical_class_name(kind)] = entry
    return found


def _layer_entries(
    entries: Sequence[LayerConfig], layers: Mapping[str, Any]
) -> dict[int, LayerConfig]:
    """The spec's entries by `id(layer)`. A bare name also matches layers in nested models."""
    found: dict[int, LayerConfig] = {}
    for entry in (entry for entry in entries if not entry.is_keras_class):
        name = str(entry.name)
        named = (
            [layers[name]]
            if name in layers
            else [x for x in layers.values() if users_name(x) == name]
        )
        if not named:
            hint = nearest(name, layers)
            _warn(f"The model has no layer {name!r}, so its entry is ignored. {hint}", depth=5)
        found |= {id(layer): entry for layer in named}
    return found


def _input_indices_to_quantize(entry: LayerConfig, layer: Any) -> list[int] | None:
    """The indices of the inputs to quantize, for a layer that takes a list. `None` means all."""
    given = getattr(layer, "input", None)
    if entry.quantization_index is None or not isinstance(given, list | tuple):
        return None
    picked = keras.tree.flatten(entry.quantization_index)
    if beyond := [index for index in picked if index not in range(len(given))]:
        _warn(
            f"The layer {layer.name!r} has {len(given)} inputs, so the quantization_index "
            f"{beyond} is out of range, and ignored.",
            depth=6,
        )
    return [int(index) for index in picked if index not in beyond]


def _warn_of_custom_call(wrapper: type) -> None:
    call = getattr(wrapper, "call", None)
    if call and not set(call.__code__.co_names) <= {"super", "call", wrapper.__name__}:
        _warn(
            f"{wrapper.__name__}.call is not run: the class only turns quantization on. To train "
            "through your own code, use QuantConfig.add_qat_layer_mapping.",
            depth=6,
        )


def _warn(message: str, depth: int) -> None:
    warnings.warn(message, EightfoldWarning, stacklevel=depth)
