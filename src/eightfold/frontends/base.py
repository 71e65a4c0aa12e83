"""`Frontend`: all that the rest of Eightfold knows about a kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from eightfold.config.rules import Scope, Selector
from eightfold.config.settings import Settings
from eightfold.data import Source
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Run
from eightfold.passes import Draft
from eightfold.training.trainee import Trainee


@dataclass(frozen=True)
class UsersModel:
    """What a result keeps of the user's original model, when the graph is a translation of it.

    Attributes:
        reference: Loads its float form, or gives `None` if the user has since changed its weights.
        adapted: As `Frontend.adapted`.
        notes: What the user must know to feed the file.
    """

    reference: Callable[[], Run | None]
    adapted: Callable[[Any], Any]
    notes: Sequence[str]


class Frontend(ABC):
    """Turns one kind of model into a float graph. Its `Registration` says what it accepts.

    The methods take what `open` returned. `data` is for a model that does not declare its inputs.
    """

    @abstractmethod
    def open(self, model: Any, trust: bool = False) -> Any:
        """The model, loaded and checked. With `trust`, a file may run the code that it holds."""

    def to_onnx(self, model: Any, data: Source | None) -> ir.Model:
        """Convert the model to ONNX, with as few changes as possible."""
        return self.to_graph(model, data).model

    @abstractmethod
    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        """Convert the model to a normalized float graph that records each node's source layer."""

    @abstractmethod
    def run(self, model: Any, data: Source | None) -> Run:
        """A function that runs the user's original model, with its float graph's feeds."""

    def adapted(self, model: Any, data: Any) -> Any:
        """Convert data from the form that the user's model takes to the float graph's form."""
        return data

    def source(self, model: Any, data: Any) -> Source | None:
        return None if data is None else Source.of(self.adapted(model, data))

    def layers(self, model: Any) -> list[tuple[Scope, ...]]:
        """The scopes of the model's layers, as far as they are known without data."""
        return self.to_graph(model, None).layers

    def users_model(self, model: Any, data: Source | None, graph: ir.Model) -> UsersModel | None:
        """What a result must keep of the original model; `None` if the graph is enough."""
        return None

    @abstractmethod
    def describe(self, item: object) -> Selector | None:
        """The rule selector for a layer of this framework, or for a class as `module:name`."""


class TrainingFrontend(Frontend):
    """A front end whose models can also train with quantization."""

    @abstractmethod
    def trainee(self, model: Any, data: Source | None, config: Settings, /) -> Trainee:
        """A traced copy of the model, ready for its quantizers."""

    @abstractmethod
    def repairs(self, model: Any) -> tuple[str, ...]:
        """The changes that accuracy repair made before this QAT model was trained."""

    @abstractmethod
    def is_qat(self, model: Any) -> bool: ...

    @abstractmethod
    def read_back(self, model: Any) -> Draft:
        """The graph and the plan of a QAT model, with its trained qparams."""

    @abstractmethod
    def set_enabled(self, model: Any, enabled: bool) -> None: ...

    @abstractmethod
    def freeze(self, model: Any, ranges: bool, batch_normalization: bool) -> None: ...

    @abstractmethod
    def float_layers(self, model: Any) -> dict[str, str]: ...
