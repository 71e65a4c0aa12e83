"""The registry of layer classes that `quantize_model` can quantize."""

from __future__ import annotations

from typing import Any, ClassVar

from eightfold.compat.tensorflow_quantization._spec import UsageError
from eightfold.frontends.keras.structure import is_layer, is_model

NO_WEIGHT_LAYERS = {
    *("Add", "AveragePooling2D", "BatchNormalization", "Concatenate"),
    *("GlobalAveragePooling2D", "MaxPooling2D", "Multiply"),
}


class BaseQuantizeWrapper:
    """Defining a subclass named `<Class>QuantizeWrapper` makes that Keras class quantizable.

    The subclass is a declaration only. Quantizers go onto the layer itself, which keeps its name.
    """

    CHILD_WRAPPERS: ClassVar[dict[str, type[BaseQuantizeWrapper]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.CHILD_WRAPPERS[cls.__name__] = cls

    def __init__(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        if not is_layer(layer) or is_model(layer):
            raise UsageError(f"{type(self).__name__} takes a single Keras layer, not {layer!r}.")
        raise UsageError(
            f"{type(self).__name__} is not built by hand. Pass the model to `quantize_model`."
        )
