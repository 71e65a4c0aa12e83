"""NVIDIA's built-in Q/DQ insertion cases. They skip any layer that the user's spec names."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from eightfold.compat.tensorflow_quantization.custom_qdq_case_base import (
    CustomQDQInsertionCase,
    Neighbour,
)
from eightfold.compat.tensorflow_quantization.quantize import QuantizationSpec
from eightfold.frontends.keras.structure import LayerUse, calls_by_path, class_of

_Picks = Iterator[tuple[str, list[int] | None]]
"""Paths of layers, each with the inputs to quantize; `None` means all."""

# The longest chain of layers from a convolution to the Add that it fuses with, last first.
_LONGEST_CHAIN = ("Dropout", "Activation", "BatchNorm", "Conv")


def check_is_quantizable_by_layer_name(
    qspec: QuantizationSpec | None, current_layer_name: str
) -> bool:
    """Whether the user's spec has no entry for this layer."""
    path = f"/{current_layer_name}"
    return qspec is None or not any(path.endswith(f"/{entry.name}") for entry in qspec.layers)


def is_parent_type(parent_class: str, class_type: str = "Conv") -> bool:
    return class_type in parent_class


def is_parent_pattern(
    parent_info: Neighbour, pattern: Sequence[str] = ("BatchNorm", "Conv")
) -> bool:
    """Whether a layer and its chain of first inputs have the classes in `pattern`."""
    return _matches_layer_chain(parent_info.call, pattern)


def _matches_layer_chain(call: LayerUse, pattern: Sequence[str]) -> bool:
    first, *rest = pattern
    if not is_parent_type(class_of(call.operation), first):
        return False
    return not rest or any(_matches_layer_chain(source, rest) for source in call.sources[:1])


def _is_end_of_conv_chain(call: LayerUse) -> bool:
    chains = (_LONGEST_CHAIN[start:] for start in range(len(_LONGEST_CHAIN)))
    return len(call.readers) == 1 and any(_matches_layer_chain(call, chain) for chain in chains)


def _pick_residual_inputs(model: Any) -> _Picks:
    for path, call in calls_by_path(model, "Add"):
        fused = next(
            (i for i, source in enumerate(call.sources) if _is_end_of_conv_chain(source)), None
        )
        yield path, [index for index in range(len(call.sources)) if index != fused]


def _pick_unfolded_batch_norms(model: Any) -> _Picks:
    for path, call in calls_by_path(model, "BatchNormalization"):
        if not _matches_layer_chain(call.sources[0], ["Conv"]):
            yield path, None


def _pick_max_pools(model: Any) -> _Picks:
    return ((path, None) for path, _ in calls_by_path(model, "MaxPooling2D"))


def _pick_multiply_inputs(model: Any) -> _Picks:
    return ((path, [0, 1]) for path, _ in calls_by_path(model, "Multiply"))


class _ShippedCase(CustomQDQInsertionCase):
    _pickers: ClassVar[Sequence[Any]]

    def info(self) -> str:
        return type(self).__doc__ or ""

    def case(self, keras_model: Any, qspec: QuantizationSpec | None) -> QuantizationSpec:
        spec = QuantizationSpec()
        for pick in self._pickers:
            for path, inputs in pick(keras_model):
                if check_is_quantizable_by_layer_name(qspec, path):
                    spec.add(path, quantize_weight=False, quantization_index=inputs)
        return spec


class ResidualConnectionQDQCase(_ShippedCase):
    """Quantizes each Add's inputs, except the convolution's branch that the Add fuses with."""

    _pickers = (_pick_residual_inputs,)


class BNQDQCase(_ShippedCase):
    """Quantizes the input of each BatchNormalization that has no convolution to fold into."""

    _pickers = (_pick_unfolded_batch_norms,)


class MaxPoolQDQCase(_ShippedCase):
    """Quantizes the input of each MaxPooling2D, so that sibling branches share one Q/DQ."""

    _pickers = (_pick_max_pools,)


class ResNetV1QDQCase(_ShippedCase):
    """Quantizes residual connections."""

    _pickers = (_pick_residual_inputs,)


class ResNetV2QDQCase(_ShippedCase):
    """Quantizes residual connections, pre-activation normalizations and max pooling."""

    _pickers = (_pick_residual_inputs, _pick_unfolded_batch_norms, _pick_max_pools)


class MobileNetQDQCase(_ShippedCase):
    """Quantizes residual connections."""

    _pickers = (_pick_residual_inputs,)


class EfficientNetQDQCase(_ShippedCase):
    """Quantizes residual connections, and both factors of each squeeze-excite product."""

    _pickers = (_pick_residual_inputs, _pick_multiply_inputs)


class InceptionQDQCase(_ShippedCase):
    """Quantizes max pooling."""

    _pickers = (_pick_max_pools,)
