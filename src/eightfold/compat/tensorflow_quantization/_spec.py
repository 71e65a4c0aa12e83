"""The spec that tells `quantize_model` which layers to quantize, and the error for misuse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eightfold.errors import ConfigError


class UsageError(ConfigError, AssertionError):
    """Raised where NVIDIA's toolkit fails an `assert`, and under `python -O` too."""


@dataclass
class LayerConfig:
    """What to quantize of one layer, or of every layer of a class."""

    name: str | None = None
    is_keras_class: bool = False
    quantize_input: bool = True
    quantize_weight: bool = True
    quantization_index: Sequence[int] | None = None


class QuantizationSpec:
    """The layers to quantize. A layer's entry overrides its class's, and later entries win."""

    def __init__(self) -> None:
        self.layers: list[LayerConfig] = []

    def add(
        self,
        name: str | Sequence[str],
        is_keras_class: bool | Sequence[bool] = False,
        quantize_input: bool | Sequence[bool] = True,
        quantize_weight: bool | Sequence[bool] = True,
        quantization_index: Sequence[Any] | None = None,
    ) -> None:
        """Add an entry for a layer's name or path, or for a class's name.

        With a list of names, each other argument is one value for all, or a list as long.
        """
        settings = (is_keras_class, quantize_input, quantize_weight, quantization_index)
        if isinstance(name, list | tuple):
            columns = [s if isinstance(s, list | tuple) else [s] * len(name) for s in settings]
            if any(len(column) != len(name) for column in columns):
                raise UsageError(
                    f"With {len(name)} names, each list of settings needs {len(name)} items, but "
                    f"their lengths are {[len(column) for column in columns]}."
                )
            rows = list(zip(name, *columns, strict=True))
        else:
            rows = [(name, *settings)]
        self.layers += [LayerConfig(*row) for row in rows]

    def __str__(self) -> str:
        return "\n".join(map(repr, self.layers))
