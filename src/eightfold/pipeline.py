"""The public functions that take a model."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

from eightfold import stages
from eightfold.analysis.prediction import Evaluate
from eightfold.analysis.summary import Verification, overall
from eightfold.analysis.verification import measure, steps_apart
from eightfold.backends import artifact_of, backend_named, is_quantized
from eightfold.backends.base import Artifact
from eightfold.backends.litert.artifact import LiteRtArtifact
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.data import Dataset, Source
from eightfold.data.dataset import part_of
from eightfold.errors import AccuracyError, ConfigError, DataError, EightfoldWarning, ModelError
from eightfold.files import PathLike, check_writable
from eightfold.frontends import (
    is_qat,
    keras_frontend,
    open_model,
    open_onnx,
    open_trainable,
    training_frontend,
)
from eightfold.frontends.base import Frontend
from eightfold.frontends.signatures import (
    Part,
    chosen,
    data_for_each,
    parts_of,
    require_signatures,
    several_in,
    within,
)
from eightfold.frontends.tflite import Signature, signatures_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.inputs import inputs_of
from eightfold.graph.opset import use_lowest_opset
from eightfold.graph.qdq.reader import quantized_node
from eightfold.graph.session import Run, Session
from eightfold.graph.storage import write_onnx
from eightfold.placement.place import NothingToQuantizeError
from eightfold.plan import Plan
from eightfold.quant_config import QuantConfig, resolve_config
from eightfold.repair.check import Check, Evidence, checked, measure_or_refuse
from eightfold.repair.checker import Checker
from eightfold.repair.proof import Proof
from eightfold.repair.scores import with_unrounded_scores
from eightfold.repair.sharing import SharingCandidates
from eightfold.repair.training import kept_data, start_training
from eightfold.result import QuantizedModel, announced, joined
from eightfold.statistics import Statistics

_log = logging.getLogger(__name__)

_AS_TRAINED = (
    "That is against its own trained weights in float, which training may have left behind. Score "
    "the file on your task, and if that has dropped, train for longer or with more bits."
)

Function = TypeVar("Function", bound=Callable[..., Any])


def _or_model(function: Function) -> Function:
    """Its first parameter was released as `keras_model`, and answers to `model` too."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(
            *args, **{"keras_model" if k == "model" else k: x for k, x in kwargs.items()}
        )

    return cast(Function, call)


def quantize(
    model: Any,
    data: Any = None,
    *,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
    effort: str | None = None,
    statistics: Statistics | PathLike | None = None,
) -> QuantizedModel:
    """Quantize a trained model, run the result, and mend it if that shows it to be poor.

    Args:
        model: A model of PyTorch, Keras 3 or Paddle, an `onnx.ModelProto`, or the path of an
            `.onnx`, `.tflite`, `.keras` or `.h5` file, a SavedModel or a saved Paddle model.
        data: About 100 real inputs. Only dynamic-range and weight-only configs need none.
            For a .tflite file with several signatures, a dict with the inputs of each.
        config: The settings, or the path of a TOML file of them.
        target: Overrides the config's runtime.
        effort: Overrides the config's effort: `fast`, `default` or `high`.
        statistics: From `collect_statistics`, to calibrate without running the model again.

    Raises:
        AccuracyError: If the defaults could only give a ruined file.
    """
    settings = resolve_config(config, target=target, effort=effort)
    if parts := parts_of(model, data, settings):
        if statistics is not None:
            raise ConfigError("Statistics are those of one signature. Pass the data of each.")
        return announced(quantize_parts(parts, settings, _quantized))
    data, model = chosen(data, model)
    return announced(_quantized(model, data, settings, statistics))


def _quantized(
    model: Any, data: Any, settings: QuantConfig, statistics: Statistics | PathLike | None = None
) -> QuantizedModel:
    frontend, opened = open_model(model)
    source = calibration_source(frontend.source(opened, data), settings)
    graph = frontend.to_graph(opened, source)
    if isinstance(statistics, str | os.PathLike):
        statistics = Statistics.load(statistics)
    if statistics is not None and not statistics.is_of(graph.fingerprint()):
        raise DataError("These statistics come from another model. Collect them for this one.")
    return quantize_opened(frontend, opened, graph, source, settings, statistics)


def quantize_parts(
    parts: Mapping[str, Part],
    config: QuantConfig,
    make: Callable[[Signature, Any, QuantConfig], QuantizedModel],
) -> QuantizedModel:
    """One .tflite file of all the signatures. `make` takes each, with its data and its config."""
    results, refusals = {}, []
    for key, part in parts.items():
        results[key] = _left_in_float(part)
        if not part.has_weights:
            continue
        try:
            with within(key), suppress(NothingToQuantizeError):
                results[key] = make(part.signature, part.data, QuantConfig.copy_of(part.config))
        except AccuracyError as error:
            results[key] = error.result
            refusals.append(str(error))
        except DataError:
            if part.data is None:
                data_for_each(parts, None)  # Its error names every signature.
            raise
    if not any(result.plan.sites for result in results.values()):
        raise ModelError("Nothing is left to quantize: in every signature, each layer stays float.")
    whole = joined(results, config)
    if refusals:
        raise AccuracyError(" ".join(refusals), whole)
    return whole


def _left_in_float(part: Part) -> QuantizedModel:
    config, model = QuantConfig.copy_of(part.config), part.graph.model
    backend = backend_named(config.target)
    artifact = replace(backend.read(model), plan=Plan(backend.target.name, (), ()))
    note = "It has no layer to quantize, so it still takes and gives floats."
    check = Check(warnings=(note,) if config.integer_io else ())
    return QuantizedModel(artifact, config, model, check)


def quantize_opened(
    frontend: Frontend,
    opened: Any,
    graph: FloatGraph,
    source: Source | None,
    config: QuantConfig,
    statistics: Statistics | None = None,
) -> QuantizedModel:
    """`quantize`, for a model that is open already. It leaves the warnings in the check."""
    calibration = Calibration(Dataset(source, inputs_of(graph.model)) if source else None)
    masks = calibration.masks(graph) if source else None
    checker = Checker(graph.model, calibration, partial(frontend.run, opened, source), masks)
    candidates = SharingCandidates(graph, calibration, statistics)
    config, repairs = with_unrounded_scores(candidates, config)
    outcome = Proof(candidates, checker, config).outcome()
    check = replace(outcome.check, repairs=(*repairs, *outcome.check.repairs))
    users = frontend.users_model(opened, source, graph.model)
    result = QuantizedModel(outcome.artifact, outcome.config, graph.model, check, users)
    if outcome.refusal:
        anyway = "To get it anyway, take this error's `result`, or turn repair off (--no-repair)."
        raise AccuracyError(f"{outcome.refusal} {anyway}", result)
    return result


def collect_statistics(model: Any, data: Any) -> Statistics:
    """Observe every tensor once, for `quantize` to use with any config. Shards can be merged."""
    data, model = chosen(data, model)
    frontend, opened = open_model(model)
    source = Source.of(frontend.adapted(opened, data))
    graph = frontend.to_graph(opened, source)
    calibration = Calibration(Dataset(source, inputs_of(graph.model)))
    flat = graph.flat()
    return collect(flat, calibration, Watchlist.everything(flat), graph.fingerprint()).whole


@_or_model
def prepare_qat(
    keras_model: Any,
    data: Any = None,
    *,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
    effort: str | None = None,
) -> Any:
    """A copy of a PyTorch, Keras or Paddle model that trains with quantization, for `convert`.

    With `data` it starts from what `quantize` gives at that effort. Only Keras can do without:
    then the first training steps set its ranges.
    """
    settings = resolve_config(config, target=target, effort=effort)
    frontend, opened = open_trainable(keras_model)
    source = calibration_source(frontend.source(opened, data), settings)
    return start_training(frontend.trainee(opened, source, settings), settings)


def load_qat(
    path: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    *,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Load a saved QAT model. The arguments are those of `keras.saving.load_model`."""
    return keras_frontend().load_qat(path, custom_objects, compile, safe_mode)


def convert(qat: Any, data: Any = None) -> QuantizedModel:
    """Export a QAT model, or the path of one, with the scales that it was trained with.

    The file is checked on `data` against the trained weights in float. Without `data`, the model
    that `prepare_qat` returned is checked on some of the samples that prepared it.
    """
    frontend, opened = open_trainable(qat)
    draft = frontend.read_back(opened)
    config, graph = QuantConfig.copy_of(draft.config), draft.source
    users = frontend.users_model(opened, None, graph.model)
    source = frontend.source(opened, data) or kept_data(opened)
    calibration = Calibration(Dataset(source, inputs_of(graph.model)) if source else None)

    def in_float() -> Run:
        return (users and users.reference()) or Session(graph.model, lean=True)

    masks = calibration.masks(graph) if source else None
    checker, artifact = Checker(graph.model, calibration, in_float, masks), stages.write(draft)
    evidence = Evidence(measure_or_refuse(artifact, checker))
    artifact, check = checked(artifact, checker, evidence, _AS_TRAINED, frontend.repairs(opened))
    return announced(QuantizedModel(artifact, config, graph.model, check, users))


@_or_model
def export_float(keras_model: Any, path: PathLike, data: Any = None) -> None:
    """Write a framework's model as float ONNX. `data` gives it the inputs that it leaves open."""
    check_writable(path, keras_model if isinstance(keras_model, str | os.PathLike) else None)
    frontend, opened = open_trainable(keras_model)
    exported = frontend.to_onnx(opened, source := frontend.source(opened, data))
    users = frontend.users_model(opened, source, exported)
    use_lowest_opset(exported)
    write_onnx(exported, path)
    for note in users.notes if users else ():
        warnings.warn(note, EightfoldWarning, stacklevel=2)


def verify(
    float_model: Any,
    quantized_model: Any,
    data: Any,
    *,
    target: str | None = None,
    evaluate: Evaluate | None = None,
) -> Verification:
    """Measure any tool's quantized file against its float model, as it will really run.

    The target defaults to the one that the file was made for, or else to `onnxruntime`.
    `evaluate(predict)` is a score of your own, as in `tune`, and is called once for each model.
    """
    quantized_model = as_one_model(quantized_model)
    floats = several_in(float_model)
    if floats and (files := signatures_of(quantized_model)) and not evaluate:
        require_signatures(files, floats)
        constant = [key for key, each in floats.items() if not each.parsed.inputs]
        found = {}
        for key, samples in data_for_each(floats, data, constant).items():
            with within(key):
                found[key] = verify(floats[key], files[key], samples, target=target)
        return overall(found)
    data, float_model, quantized_model = chosen(data, float_model, quantized_model)
    artifact, (frontend, opened) = open_quantized(quantized_model, target), open_model(float_model)
    source = Source.of(frontend.adapted(opened, data))
    reference = frontend.to_onnx(opened, source)
    if quantized_node(reference):
        raise ModelError("The model given as the float one is quantized. Pass the original first.")
    users = frontend.users_model(opened, source, reference)
    result = measure(reference, artifact, source, evaluate, users.reference() if users else None)
    if is_qat(opened):
        steps = steps_apart(frontend.run(opened, source), reference, artifact, source)
        return replace(result, steps_from_training=steps)
    if artifact.plan and artifact.plan.is_trained and result.verdict != "good":
        _log.warning(
            "If training has moved this file's weights, the figures count that as noise. To "
            "measure rounding alone, pass the QAT model as the float one."
        )
    return result


def as_one_model(model: Any) -> Any:
    """A result that has several signatures as its file's bytes, and anything else as it is."""
    if isinstance(model, QuantizedModel) and isinstance(model.artifact, LiteRtArtifact):
        return model.artifact.given or model
    return model


def open_quantized(model: Any, target: str | None = None) -> Artifact:
    """A result, a QAT model or a quantized file: for `target`, or else for its own runtime."""
    if training_frontend(model):
        model = convert(model)
    if isinstance(model, QuantizedModel) and not target:
        return model.artifact
    opened = model.artifact.as_qdq() if isinstance(model, QuantizedModel) else open_onnx(model)
    if not (is_quantized(opened) or (isinstance(model, Signature) and model.is_in_quantized_file)):
        raise ModelError(
            "The model given as the quantized one has no quantized operator: float16 counts as "
            "float. The float model comes first, and the one with integers second."
        )
    return artifact_of(opened, target)


def calibration_source(source: Source | None, config: QuantConfig) -> Source | None:
    return None if source is None else part_of(source, config.calibration_share)
