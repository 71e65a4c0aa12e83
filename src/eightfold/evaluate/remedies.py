"""The table of remedies that repair, `tune` and the debugger share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from eightfold.quanters import AUTO, MSE, Auto, Dynamic, MinMax, QuanterFactory
from eightfold.quanters.observers import Equalized


@dataclass(frozen=True, eq=False)
class Remedy:
    """A change to the setting of the layers around one quantizer.

    Attributes:
        action: What it does to a layer, as the end of a sentence.
        quanters: The new quanter of each role that it changes. `None` means float.
    """

    action: str
    quanters: Mapping[Literal["activation", "weight"], QuanterFactory | None]

    @property
    def is_static(self) -> bool:
        """Whether the remedy keeps the layer in integers, with fixed ranges."""
        return all(x is not None and not isinstance(x, Dynamic) for x in self.quanters.values())

    @property
    def leaves_integers(self) -> bool:
        return None in self.quanters.values()


AUTO_WEIGHTS = Remedy("8-bit weights over their own range", {"weight": AUTO})
CHANNEL_SCALES = Remedy("a weight scale for each channel", {"weight": Auto(per_channel=True)})
AUTO_RANGE = Remedy("8-bit activations over their calibrated range", {"activation": AUTO})
FULL_RANGE = Remedy("a min-max range", {"activation": MinMax()})
# No pass rescales a tensor whose quanter is not `Auto`.
NO_SMOOTHING = Remedy("no smoothing", {"activation": MinMax()})
MSE_RANGE = Remedy("an MSE range", {"activation": MSE()})
SMOOTHING = Remedy("a smoothing scale for each input channel", {"activation": Equalized()})
DYNAMIC_RANGE = Remedy("a dynamic range", {"activation": Dynamic()})
WIDE = Remedy("16-bit activations", {"activation": Auto(bits=16)})
FLOAT_ACTIVATIONS = Remedy("float activations, with integer weights", {"activation": None})
FLOAT = Remedy("float", {"activation": None, "weight": None})

IN_INTEGERS = (
    *(AUTO_WEIGHTS, CHANNEL_SCALES, AUTO_RANGE, FULL_RANGE),
    *(NO_SMOOTHING, MSE_RANGE, SMOOTHING, DYNAMIC_RANGE, WIDE),
)
"""The remedies that keep a layer on an integer kernel, cheapest first."""
