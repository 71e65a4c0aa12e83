"""The front end for the modules of PyTorch and Paddle."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.config.rules import Scope, Selector
from eightfold.config.settings import Settings
from eightfold.data import Source, to_numpy
from eightfold.errors import DataError, EightfoldWarning, ModelError, listing
from eightfold.frontends.base import TrainingFrontend, UsersModel
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import forward_of
from eightfold.frontends.eager.checking import arrays_of, in_float, refuse_unless_alike
from eightfold.frontends.eager.convert import trained_draft
from eightfold.frontends.eager.copying import copied
from eightfold.frontends.eager.export import Traced, chain_of, module_scopes, trace
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.inference import fed, inferred
from eightfold.frontends.eager.quantizers import RANGES, STEPS
from eightfold.frontends.eager.signature import Parameters, Signature
from eightfold.frontends.eager.simulation import SIMULATOR, Simulator
from eightfold.frontends.eager.states import carrying
from eightfold.frontends.eager.trainee import ModuleTrainee, with_mapped_layers
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Run
from eightfold.passes import Draft
from eightfold.training.trainee import Trainee

WAITING = "_eightfold_waiting"
"""The attribute that marks a model whose quantizers `prepared()` adds after its first run."""
_RISKY_NORMS = 4  # Warn from this many untrained batch norms, as each amplifies the gradient.


class EagerFrontend(TrainingFrontend):
    """The front end for eager modules. It traces the user's module, and copies it only for QAT."""

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self._signatures: dict[tuple[int, Source], Signature] = {}

    def open(self, model: Any, trust: bool = False) -> Any:
        if not isinstance(model, self.framework.module_type):
            kind = self.framework.module_type.__name__
            advice = self.framework.advice_for(model)
            given = "a tensor" if self.framework.is_tensor(model) else f"{model!r:.80}"
            raise ModelError(f"Expected a {kind} of {self.framework.name}, not {given}. {advice}")
        model = self.framework.opened(model)
        return vars(model)[WAITING].prepared() if WAITING in vars(model) else model

    def adapted(self, model: Any, data: Any) -> Any:
        return Parameters(forward_of(model)).adapted(data)

    def source(self, model: Any, data: Any) -> Source | None:
        if data is None:
            return None
        if self.is_qat(model):
            return Source.of(fed(self.framework, model, simulator_of(model).signature, data))
        source = Source.of(self.adapted(model, data))
        if (signature := self.signature(model, source)).states:
            source = carrying(self.framework, model, signature, source)
            self._signatures[id(model), source] = signature
        return source

    def signature(self, model: Any, data: Source | None) -> Signature:
        if self.is_qat(model):
            return simulator_of(model).signature
        if data is None:
            raise DataError(
                f"A module of {self.framework.name} does not declare its inputs. Pass `data`: "
                "about 100 real inputs to calibrate on, or one batch where nothing is calibrated."
            )
        if (key := (id(model), data)) not in self._signatures:
            self._signatures[key] = inferred(self.framework, model, data)
        return self._signatures[key]

    def copy(self, model: Any) -> Any:
        return copied(self.framework, model)

    def traced(self, model: Any, signature: Signature, opens_gates: bool) -> Traced:
        with self.framework.merged(model):
            scopes = module_scopes(self.framework, model)
            return trace(self.framework, model, signature, scopes, opens_gates)

    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        """Export the module to a float graph. A QAT model gives its unquantized weights."""
        return self.traced(model, self.signature(model, data), self.is_qat(model)).graph

    def layers(self, model: Any) -> list[tuple[Scope, ...]]:
        with self.framework.merged(model):
            scopes = module_scopes(self.framework, model)
        return [chain_of(path, scopes) for path in scopes]

    def run(self, model: Any, data: Source | None) -> Run:
        signature, loan = self.signature(model, data), Loan(self.framework, model)

        def simulated(feeds: Mapping[str, Array]) -> list[Array]:
            with loan.evaluating():
                return list(arrays_of(self.framework, model, signature, feeds).values())

        return simulated if self.is_qat(model) else in_float(self.framework, model, signature)

    def users_model(self, model: Any, data: Source | None, graph: ir.Model) -> UsersModel:
        def fingerprint() -> list[int]:
            tensors = self.framework.tensors(model).values()
            return [zlib.crc32(to_numpy(tensor).tobytes()) for tensor in tensors]

        def reference() -> Run | None:
            return in_float(self.framework, model, signature) if fingerprint() == was else None

        was, signature = fingerprint(), self.signature(model, data)
        return UsersModel(reference, partial(fed, self.framework, model, signature), ())

    def describe(self, item: Any) -> Selector | None:
        if isinstance(item, type):
            is_layer = issubclass(item, self.framework.module_type)
            return Selector(f"{item.__module__}:{item.__qualname__}", item) if is_layer else None
        return Selector("", item) if isinstance(item, self.framework.module_type) else None

    def is_qat(self, model: Any) -> bool:
        return SIMULATOR in vars(model)

    def trainee(self, model: Any, data: Source | None, config: Settings, /) -> Trainee:
        if any(self.is_qat(module) for _, module in self.framework.modules(model)):
            raise ModelError("The model is already a QAT model, or holds one. Train it as it is.")
        copy = self.copy(model)
        refuse_unless_alike(self.framework, model, copy, self.signature(model, data))
        with self.framework.merged(model), self.framework.merged(copy):
            scopes = with_mapped_layers(self.framework, copy, model, config)
            trainee = ModuleTrainee(self, copy, scopes, data)
        if (count := trainee.untrained_normalizations()) >= _RISKY_NORMS:
            message = (
                f"{count} batch normalizations have no statistics yet, so the ranges will be too "
                "narrow in training mode, and the gradients may explode. Train the float model "
                "first, or run it on 100 batches in training mode."
            )
            warnings.warn(message, EightfoldWarning, stacklevel=3)
        return trainee

    def repairs(self, model: Any) -> tuple[str, ...]:
        return tuple(simulator_of(model).quantizers.repairs)

    def read_back(self, model: Any) -> Draft:
        own = simulator_of(model)
        if not own.enabled:
            raise ModelError(
                "The quantizers are switched off, so the model is not being trained for its INT8 "
                "file. Call eightfold.qat.set_enabled(model, True), or use `export_float`."
            )
        if skipped := own.coverage.skipped():
            raise ModelError(
                f"Training has changed {listing(skipped, 3)} without running their quantizers, so "
                "they were trained in float. Call those layers, and not a function on their "
                "weights. To quantize the weights as they are, pass the model to `export_float`, "
                "and that file to `quantize`."
            )
        graph, tensors = self.to_graph(model, None), self.framework.tensors(model)
        ranges, steps = (to_numpy(tensors.get(x, [])).astype("float32") for x in (RANGES, STEPS))
        return trained_draft(graph, own.quantizers, ranges, steps)

    def set_enabled(self, model: Any, enabled: bool) -> None:
        own = simulator_of(model)
        own.enabled, own.coverage.is_paused = enabled, not enabled

    def freeze(self, model: Any, ranges: bool, batch_normalization: bool) -> None:
        own = simulator_of(model)
        own.freezes_ranges, own.freezes_statistics = ranges, batch_normalization

    def float_layers(self, model: Any) -> dict[str, str]:
        return dict(simulator_of(model).quantizers.reasons)


def simulator_of(model: Any) -> Simulator:
    if SIMULATOR not in vars(model):
        raise ModelError(
            f"This {type(model).__name__} is not a QAT model. Pass what `prepare_qat` returned, or "
            "use `quantize`. To resume training, call `prepare_qat` again and load the state dict."
        )
    simulator: Simulator = vars(model)[SIMULATOR]
    return simulator
