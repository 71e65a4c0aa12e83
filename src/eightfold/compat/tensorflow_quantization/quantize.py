"""`quantize_model`, and the spec that tells it which layers to quantize."""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from eightfold.compat.tensorflow_quantization._spec import LayerConfig, QuantizationSpec, UsageError
from eightfold.compat.tensorflow_quantization._translation import add_rules
from eightfold.compat.tensorflow_quantization.custom_qdq_case_base import CustomQDQInsertionCase
from eightfold.errors import EightfoldWarning
from eightfold.frontends import open_trainable
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.structure import calls_in
from eightfold.pipeline import prepare_qat
from eightfold.quant_config import QuantConfig
from eightfold.quanters import Auto

__all__ = ["LayerConfig", "QuantizationSpec", "quantize_model"]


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
    model = _checked_model(model)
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
        return copy_model(model)
    return prepare_qat(model, config=config)


def _checked_model(given: Any) -> Any:
    if not hasattr(given, "layers"):
        raise UsageError(f"quantize_model takes a Keras model, not {given!r}.")
    model = open_trainable(given)[1]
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
