"""The base of the cases that add to a model's quantization spec."""

from typing import Any

from eightfold.compat.tensorflow_quantization._spec import QuantizationSpec
from eightfold.frontends.keras.structure import LayerUse, class_of


class CustomQDQInsertionCase:
    """Looks at a model, and names more layers to quantize."""

    def info(self) -> str:
        return ""

    def case(self, keras_model: Any, qspec: QuantizationSpec | None) -> QuantizationSpec | None:
        """The entries to add. `qspec` holds those that the user gave, if any."""
        raise NotImplementedError(f"{type(self).__name__} must define `case(keras_model, qspec)`.")


class Neighbour(dict[str, Any]):
    """A call as NVIDIA's utilities report it: its class, module, name and layer."""

    def __init__(self, call: LayerUse) -> None:
        layer, self.call = call.operation, call
        super().__init__(
            {"class": class_of(layer)}, module=type(layer).__module__, name=layer.name, layer=layer
        )
