"""`Frontend`: all that the rest of Eightfold knows about a kind of model."""

from abc import ABC, abstractmethod
from typing import Any

import onnx_ir as ir

from eightfold.config.rules import Selector
from eightfold.config.settings import Settings
from eightfold.data import Source
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Run
from eightfold.passes import Draft


class Frontend(ABC):
    """Turns one kind of model into a float graph. Its `Registration` says what it accepts.

    The methods take what `open` returned. `data` is for a model that does not declare its inputs.
    """

    @abstractmethod
    def open(self, model: Any, trust: bool = False) -> Any:
        """The model, loaded and checked. With `trust`, a file may run the code that it holds."""

    def to_onnx(self, model: Any, data: Source | None) -> ir.Model:
        """The model as ONNX, changed as little as can be."""
        return self.to_graph(model, data).model

    @abstractmethod
    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        """The model as the stages want it, with the layer that each node comes from."""

    @abstractmethod
    def run(self, model: Any, data: Source | None) -> Run:
        """The user's own model, taking and giving arrays as its float graph does."""

    @abstractmethod
    def describe(self, item: object) -> Selector | None:
        """What a rule holds for a layer of this framework, or for a class as `module:name`."""


class TrainingFrontend(Frontend):
    """A front end whose models can also train with quantization."""

    @abstractmethod
    def prepare_qat(self, model: Any, data: Source | None, config: Settings, /) -> Any:
        """A copy of the model with quantizers, calibrated if there is data."""

    @abstractmethod
    def is_qat(self, model: Any) -> bool: ...

    @abstractmethod
    def read_back(self, model: Any) -> Draft:
        """The graph and the plan of a QAT model, with its trained qparams."""
