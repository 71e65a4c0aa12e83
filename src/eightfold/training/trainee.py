"""`Trainee`: all that the shared part of training needs to know of a framework's model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from eightfold.arithmetic import Format
from eightfold.calibration.collect import Calibration
from eightfold.errors import ConfigError
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.weights import Weights
from eightfold.placement.regions import Reach

if TYPE_CHECKING:
    from eightfold.training.connector import Connector, InitialState


@dataclass(frozen=True)
class LayerTap:
    """What training can do with one layer's weights and bias.

    Attributes:
        variable: Tells the framework's variable apart from others. `None` if it is computed.
        is_assignable: Whether that variable is trained, and holds just the graph's weights.
        has_channels_first: Whether its first axis runs along the output channels, as in a table.
        shifts_bias: Whether a correction can be added to the layer's bias.
        rounds_bias: Whether that bias can be rounded, as an integer kernel will.
    """

    variable: Hashable | None
    is_assignable: bool
    has_channels_first: bool
    shifts_bias: bool
    rounds_bias: bool


class Trainee(ABC):
    """A copy of the user's model, traced, which has no quantizers yet.

    A *tap* is a point of the framework's forward pass at which a quantizer can run.

    Attributes:
        graph: Its float graph, not folded.
        calibration: The data, as that graph takes it.
        reach: The tensors, edges and weights of that graph that have a tap.
        is_whole: Whether the graph has all the layers, and so can be written as a file.
    """

    graph: FloatGraph
    calibration: Calibration
    reach: Reach
    is_whole: bool

    @abstractmethod
    def layer_tap(self, weights: Weights) -> LayerTap | None:
        """The tap on these weights, or `None` if the user's own layer quantizes them."""

    @abstractmethod
    def taps_normalization(self, node: str) -> bool:
        """Whether training can read the statistics of this node, as a batch normalization's."""

    @abstractmethod
    def taps_logits(self, sigmoid: str) -> bool:
        """Whether a quantizer can round the input of this node alone."""

    @abstractmethod
    def unsmoothable(self, connector: Connector) -> Collection[str]:
        """The names of the sites whose taps could not apply a smoothing scale to each channel."""

    @abstractmethod
    def attach(self, connector: Connector, state: InitialState) -> Any:
        """The QAT model, with the connector's quantizers on their taps."""


def require_trainable(format: Format) -> None:
    if format.dynamic or format.block_size:
        raise ConfigError(f"Training cannot simulate {format}. Use `quantize` for that format.")
