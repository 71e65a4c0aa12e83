"""`Job`: the model and data that an API call was given, with a `Subject` for each graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import onnx_ir as ir

from eightfold.backends import backend_named
from eightfold.calibration.collect import Calibration
from eightfold.data import Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.data.sources import yields_samples
from eightfold.errors import AccuracyError, DataError, ModelError
from eightfold.evaluate.check import Check
from eightfold.evaluate.checker import Checker
from eightfold.frontends import huggingface_frontend, open_model
from eightfold.frontends.base import Frontend, UsersModel
from eightfold.frontends.huggingface import Request, requested
from eightfold.frontends.signatures import Part, chosen, data_for_each, parts_of, within
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.inputs import inputs_of
from eightfold.graph.session import Run
from eightfold.graph.weights import Weights
from eightfold.migrations.layer_names import with_short_names
from eightfold.pipeline import Pipeline
from eightfold.placement.place import NothingToQuantizeError
from eightfold.plan import Plan
from eightfold.progress import step
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, Dynamic, PerToken
from eightfold.result import QuantizedModel, joined
from eightfold.search.detector_logits import with_unrounded_scores
from eightfold.search.proof import TAKE_ANYWAY, Proof
from eightfold.statistics import Statistics

if TYPE_CHECKING:
    from eightfold.frontends.huggingface.frontend import Pretrained

Result = TypeVar("Result", bound=QuantizedModel)


class Subject:
    """One graph of the user's model, with its data. Each derived attribute is computed lazily.

    Attributes:
        model: The model as its `frontend` has opened it.
        data: The data as the float graph takes it.
        has_loader: Whether the data comes from a loader, which may shuffle on every pass.
    """

    def __init__(self, frontend: Frontend, model: Any, data: Any = None) -> None:
        self.frontend, self.model, self.has_loader = frontend, model, yields_samples(data)
        self._calibrates_on = self.data = frontend.source(model, data)

    @classmethod
    def open(cls, model: Any, data: Any = None) -> Subject:
        return cls(*open_model(model), data)

    @property
    def required_data(self) -> Source:
        return self.data or Source.of(None)  # This raises an error that lists the kinds of data.

    def calibrating_on(self, data: Source | None) -> Subject:
        """The same model and graph, with a calibration of its own on other data."""
        other = Subject(self.frontend, self.model)
        other.data, other.graph, other._calibrates_on = self.data, self.graph, data
        return other

    @cached_property
    @step("Reading the model")
    def graph(self) -> FloatGraph:
        return self.frontend.to_graph(self.model, self.data)

    @cached_property
    @step("Reading the model")
    def onnx(self) -> ir.Model:
        """The model as ONNX, changed as little as can be."""
        return self.frontend.to_onnx(self.model, self.data)

    @cached_property
    def calibration(self) -> Calibration:
        data = self._calibrates_on
        return Calibration(Dataset(data, inputs_of(self.graph.model)) if data else None)

    @cached_property
    def checker(self) -> Checker:
        """The checker that compares quantized files with the user's own model."""
        return Checker(
            self.graph, self.calibration, partial(self.frontend.run, self.model, self.data)
        )

    @cached_property
    def users(self) -> UsersModel | None:
        return self.users_model(self.graph.model)

    @step("Comparing with your model")
    def users_model(self, exported: ir.Model) -> UsersModel | None:
        return self.frontend.users_model(self.model, self.data, exported)

    def run(self) -> Run:
        """Load the user's own model as a function from inputs to outputs."""
        return self.frontend.run(self.model, self.data)

    @step("Quantizing")
    def quantized(
        self, config: QuantConfig, statistics: Statistics | None = None
    ) -> QuantizedModel:
        """Quantize, repair and check the model. Warnings are stored in the check, not emitted."""
        statistics = statistics and with_short_names(statistics, self.graph)
        if statistics is not None and not statistics.is_of(self.graph.fingerprint()):
            raise DataError("These statistics come from another model. Collect them for this one.")
        own = self.calibrating_on(self.data and part_of(self.data, config.calibration_share))
        pipeline = Pipeline(self.graph, own.calibration, statistics)
        config, repairs = with_unrounded_scores(pipeline, config)
        outcome = Proof(pipeline, own.checker, config).outcome()
        check = replace(outcome.check, repairs=(*repairs, *outcome.check.repairs))
        result = QuantizedModel(
            outcome.artifact, outcome.config, self.graph.model, check, own.users
        )
        if outcome.refusal:
            raise AccuracyError(f"{outcome.refusal} {TAKE_ANYWAY}", result)
        return result


class Job:
    """A model and its data, to be quantized into one file.

    Attributes:
        parts: The model's signatures by key, if it has several and the config's target can hold
            them. Otherwise the job has one graph, which data such as `{key: x}` may choose.
        generative: The model, if it is one of Hugging Face's that generates, and is meant whole.
    """

    def __init__(self, model: Any, data: Any, config: QuantConfig | None = None) -> None:
        model, data = requested(model, data)
        self.generative: Pretrained | None = None
        if isinstance(model, Request):
            is_whole, model = model.part is None, huggingface_frontend().open(model)
            self.generative = model.model if is_whole and model.model.generates else None
        self.model, self.data, self._config = model, data, config or QuantConfig()
        self.parts = parts_of(model, data, self._config)

    def only(self) -> Subject:
        data, model = chosen(self.data, self.model)
        return Subject.open(model, data)

    def result(
        self, make: Callable[[Subject, QuantConfig], Result], has_statistics: bool = False
    ) -> Result:
        """Quantize each graph with `make` and its own rules, and join the results in one file."""
        if isinstance(self.model, Request) and self.model.model.generates:
            raise DataError(
                f"A model that generates is quantized whole. Give the data without the name "
                f"{self.model.part!r}, which only chooses a graph to debug."
            )
        if isinstance(self.model, Request) and self.data is None and not has_statistics:
            return make(*self._without_data(self.model))
        if not self.parts:
            return make(self.only(), self._config)
        results, refusals = {}, []
        for key, part in self.parts.items():
            results[key] = _unquantized_result(part)
            if not part.has_weights:
                continue
            try:
                with within(key), suppress(NothingToQuantizeError):
                    subject = Subject.open(part.signature, part.data)
                    results[key] = make(subject, QuantConfig.copy_of(part.config))
            except AccuracyError as error:
                results[key] = error.result
                refusals.append(str(error))
            except DataError:
                if part.data is None:
                    data_for_each(self.parts, None)  # Raises an error naming every signature.
                raise
        if not any(result.plan.sites for result in results.values()):
            raise ModelError(
                "Nothing is left to quantize: in every signature, each layer stays float."
            )
        whole = joined(results, self._config)
        if refusals:
            raise AccuracyError(" ".join(refusals), whole)
        return cast(Result, whole)

    def _without_data(self, request: Request) -> tuple[Subject, QuantConfig]:
        """A Hugging Face encoder with no data, where a transformer can be rounded by token."""
        subject, config = Subject.open(request, request.model.built_in() or None), self._config
        sizes = Counter[bool]()
        for weights in filter(None, map(Weights.of, subject.graph.graph)):
            sizes[weights.node.op_type == "Conv"] += math.prod(weights.shape)
        is_open = config.activation == AUTO and backend_named(config.target).target.takes_dynamic
        if is_open and sizes[True] < sizes[False]:
            return subject, config.replace(activation=PerToken())
        if not isinstance(config.activation, Dynamic | None):
            # Fixed ranges from our own texts could clip the user's.
            noun = request.model.reader.noun
            raise DataError(f"This model needs calibration data: pass about 100 real {noun}.")
        return subject, config


def _unquantized_result(part: Part) -> QuantizedModel:
    config, model = QuantConfig.copy_of(part.config), part.graph.model
    backend = backend_named(config.target)
    artifact = replace(backend.read(model), plan=Plan(backend.target.name, (), ()))
    note = "It has no layer to quantize, so it still takes and gives floats."
    check = Check(warnings=(note,) if config.integer_io else ())
    return QuantizedModel(artifact, config, model, check)
