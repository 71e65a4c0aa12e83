"""The base class of custom Q/DQ insertion cases, which add layers to a quantization spec."""

from typing import Any

from eightfold.compat.tensorflow_quantization._spec import QuantizationSpec
from eightfold.frontends.keras.structure import LayerUse, class_of


class CustomQDQInsertionCase:
    """A rule that inspects a Keras model, and names more layers to quantize."""

    def info(self) -> str:
        return ""

    def case(self, keras_model: Any, qspec: QuantizationSpec | None) -> QuantizationSpec | None:
        """A spec of the layers to add. `qspec` is the user's own spec, if any."""
        raise NotImplementedError(f"{type(self).__name__} must define `case(keras_model, qspec)`.")


class Neighbour(dict[str, Any]):
    """A neighbouring layer as NVIDIA's utilities report it: its class, module, name and layer."""

    def __init__(self, call: LayerUse) -> None:
        layer, self.call = call.operation, call
        super().__init__(
            {"class": class_of(layer)}, module=type(layer).__module__, name=layer.name, layer=layer
        )
