"""TFLite's debugger options."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from eightfold.arithmetic import Array
from eightfold.errors import ConfigError, listing


@dataclass
class QuantizationDebugOptions:
    """What to measure, and what to leave in float. Each metric is averaged over the samples.

    Attributes:
        layer_debug_metrics: Functions of a layer's own error: dequantized minus float.
        model_debug_metrics: Functions of the float outputs and the quantized outputs, two lists.
        layer_direct_compare_metrics: Functions of a layer's float values, its raw int8 values,
            its scale and its zero point.
        denylisted_ops: The ONNX, Keras or TFLite names of operators to keep in float.
        denylisted_nodes: The names of layers, or of their output tensors, to keep in float.
        fully_quantize: Whether the model's inputs and outputs are integers too.
    """

    layer_debug_metrics: Mapping[str, Callable[[Array], Any]] | None = None
    model_debug_metrics: Mapping[str, Callable[[list[Array], list[Array]], Any]] | None = None
    layer_direct_compare_metrics: Mapping[str, Callable[[Array, Array, Any, Any], Any]] | None = (
        None
    )
    denylisted_ops: Sequence[str] | None = None
    denylisted_nodes: Sequence[str] | None = None
    fully_quantize: bool = False

    def __post_init__(self) -> None:
        tables: list[Any] = [
            self.layer_debug_metrics or {},
            self.model_debug_metrics or {},
            self.layer_direct_compare_metrics or {},
        ]
        for table in tables:
            if not isinstance(table, Mapping) or not all(map(callable, table.values())):
                raise ConfigError(f"Metrics are a dict from names to functions, not {table!r}.")
        counts = Counter(name for table in tables for name in table)
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ConfigError(
                f"The metric dicts have duplicate keys: {listing(repeated)}. Give each metric a "
                "name of its own."
            )
