"""The public functions that take a model."""

import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from eightfold import generative
from eightfold.backends import artifact_of, is_quantized
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.data import Dataset
from eightfold.data.dataset import part_of
from eightfold.errors import ConfigError, EightfoldWarning, ModelError
from eightfold.evaluate.check import Evidence, checked, measure_or_refuse
from eightfold.evaluate.checker import Checker
from eightfold.evaluate.prediction import Evaluate
from eightfold.evaluate.summary import Verification, overall
from eightfold.evaluate.verification import measure, steps_apart
from eightfold.files import PathLike, check_writable
from eightfold.frontends import (
    is_qat,
    keras_frontend,
    open_onnx,
    open_trainable,
    training_frontend,
)
from eightfold.frontends.huggingface.folder import MODEL, quantized_files
from eightfold.frontends.signatures import (
    chosen,
    data_for_each,
    require_signatures,
    several_in,
    within,
)
from eightfold.frontends.tflite import Signature, signatures_of
from eightfold.graph.inputs import inputs_of
from eightfold.graph.opset import use_lowest_opset
from eightfold.graph.qdq.reader import quantized_node
from eightfold.graph.session import Run, Session
from eightfold.graph.storage import write_onnx
from eightfold.job import Job, Subject
from eightfold.pipeline import write
from eightfold.progress import step
from eightfold.quant_config import QuantConfig, resolve_config
from eightfold.result import QuantizedModel, announced
from eightfold.search.training import kept_data, start_training
from eightfold.statistics import Statistics

_log = logging.getLogger(__name__)

_AS_TRAINED = (
    "That is against its own trained weights in float, which training may have left behind. Score "
    "the file on your task, and if that has dropped, train for longer or with more bits."
)


def quantize(
    model: Any,
    data: Any = None,
    *,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
    effort: str | None = None,
    statistics: Statistics | PathLike | None = None,
) -> QuantizedModel:
    """Quantize a trained model, run the result, and repair it if its accuracy is poor.

    Args:
        model: A model of PyTorch, Keras or Paddle, an `onnx.ModelProto`, or the path of an
            `.onnx`, `.tflite`, `.keras` or `.h5` file, a SavedModel or a saved Paddle model.
            Or a Hugging Face model: `hf://org/name`, its folder, or `(model, tokenizer)`.
        data: About 100 real inputs. Only dynamic-range and weight-only configs need none.
            A Hugging Face model takes raw texts, chats, photos or sounds; a transformer, or none.
            For a .tflite file with several signatures, a dict with the inputs of each.
        config: The settings, or the path of a TOML file of them.
        target: Overrides the config's runtime.
        effort: Overrides the config's effort: `fast`, `default` or `high`.
        statistics: From `collect_statistics`, to calibrate without running the model again.

    Raises:
        AccuracyError: If the defaults could only give a ruined file.
    """
    settings = resolve_config(config, target=target, effort=effort)
    job = Job(model, data, settings)
    if job.generative:
        if statistics is not None:
            raise ConfigError("A model that generates takes raw data, or none, but no statistics.")
        return announced(generative.quantize(job.generative, job.data, settings))
    if job.parts and statistics is not None:
        raise ConfigError("Statistics are those of one signature. Pass the data of each.")
    saved = Statistics.load(statistics) if isinstance(statistics, str | os.PathLike) else statistics
    return announced(
        job.result(lambda subject, own: subject.quantized(own, saved), saved is not None)
    )


def collect_statistics(model: Any, data: Any) -> Statistics:
    """Observe every tensor once, for `quantize` to use with any config. Shards can be merged."""
    subject = Job(model, data).only()
    subject, flat = subject.calibrating_on(subject.required_data), subject.graph.flat()
    watch = Watchlist.everything(flat)
    return collect(flat, subject.calibration, watch, subject.graph.fingerprint()).whole


def prepare_qat(
    model: Any,
    data: Any = None,
    *,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
    effort: str | None = None,
) -> Any:
    """A copy of a PyTorch, Keras or Paddle model that trains with quantization, for `convert`.

    With `data` it starts from what `quantize` gives at that effort. Only Keras can do without:
    then the first training steps set its activation ranges.
    """
    settings = resolve_config(config, target=target, effort=effort)
    frontend, opened = open_trainable(model)
    source = frontend.source(opened, data)
    source = source and part_of(source, settings.calibration_share)
    with step("Reading the model"):
        trainee = frontend.trainee(opened, source, settings)
    return start_training(trainee, settings)


def load_qat(
    path: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    *,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Load a saved QAT model. The arguments are those of `keras.saving.load_model`."""
    if Path(path).suffix.lower() in (".pt", ".pth", ".pdparams"):
        raise ModelError(
            f"{path} is not a Keras file, and load_qat reads only those. For PyTorch or Paddle, "
            "call `prepare_qat` again, and load the state dict into what it returns."
        )
    return keras_frontend().load_qat(path, custom_objects, compile, safe_mode)


def convert(qat: Any, data: Any = None) -> QuantizedModel:
    """Export a QAT model, or the path of one, with the scales that it was trained with.

    The file is checked on `data` against the trained weights in float. Without `data`, the model
    that `prepare_qat` returned is checked on some of the samples that prepared it.
    """
    frontend, opened = open_trainable(qat)
    with step("Reading the trained model"):
        draft = frontend.read_back(opened)
        config, graph = QuantConfig.copy_of(draft.config), draft.source
        users = frontend.users_model(opened, None, graph.model)
    source = frontend.source(opened, data) or kept_data(qat)
    calibration = Calibration(Dataset(source, inputs_of(graph.model)) if source else None)

    def in_float() -> Run:
        return (users and users.reference()) or Session(graph.model, lean=True)

    checker, artifact = Checker(graph, calibration, in_float), write(draft)
    evidence = Evidence(measure_or_refuse(artifact, checker))
    artifact, check = checked(artifact, checker, evidence, _AS_TRAINED, frontend.repairs(opened))
    return announced(QuantizedModel(artifact, config, graph.model, check, users))


def export_float(model: Any, path: PathLike, data: Any = None) -> None:
    """Write a framework's model as float ONNX. `data` supplies inputs that are not declared."""
    check_writable(path, model if isinstance(model, str | os.PathLike) else None)
    subject = Subject(*open_trainable(model), data)
    exported = subject.onnx
    users = subject.users_model(exported)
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
    job = Job(float_model, data)
    if job.generative:
        graphs = _graphs_of(quantized_model, target)
        return generative.verify(job.generative, graphs, job.data, evaluate)
    float_model, data = job.model, job.data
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
    artifact, subject = open_quantized(quantized_model, target), Job(float_model, data).only()
    source, reference = subject.required_data, subject.onnx
    if quantized_node(reference):
        raise ModelError("The model given as the float one is quantized. Pass the original first.")
    users = subject.users_model(reference)
    result = measure(reference, artifact, source, evaluate, users.reference() if users else None)
    if is_qat(subject.model):
        steps = steps_apart(subject.run(), reference, artifact, source)
        return replace(result, steps_from_training=steps)
    if artifact.plan and artifact.plan.is_trained and result.verdict != "good":
        _log.warning(
            "If training has moved this file's weights, the figures count that as noise. To "
            "measure rounding alone, pass the QAT model as the float one."
        )
    return result


def _graphs_of(model: Any, target: str | None) -> dict[str, Artifact]:
    """The graphs of a quantized Hugging Face model: a result, a folder, or a decoder's file."""
    if isinstance(model, QuantizedModel):
        graphs: Mapping[str, Any] = model.parts
    else:
        graphs = quantized_files(Path(model)) if isinstance(model, str | os.PathLike) else {}
    return {name: open_quantized(x, target) for name, x in (graphs or {MODEL: model}).items()}


def as_one_model(model: Any) -> Any:
    """A multi-signature result as its file's bytes. Any other model is returned unchanged."""
    has_signatures = isinstance(model, QuantizedModel) and model.signatures
    return model.artifact.to_bytes() if has_signatures else model


def open_quantized(model: Any, target: str | None = None) -> Artifact:
    """Open a result, QAT model or quantized file, for `target` or else for its own runtime."""
    if frontend := training_frontend(model):
        trained = frontend.open(model)
        if not frontend.is_qat(trained):
            raise ModelError(
                "The model given as the quantized one is not a QAT model, but a float one. The "
                "float model comes first, and what `quantize` or `prepare_qat` made of it second."
            )
        model = convert(trained if isinstance(model, str | os.PathLike) else model)
    if isinstance(model, QuantizedModel) and not target:
        return model.artifact
    opened = model.artifact.as_qdq() if isinstance(model, QuantizedModel) else open_onnx(model)
    if not (is_quantized(opened) or (isinstance(model, Signature) and model.is_in_quantized_file)):
        raise ModelError(
            "The model given as the quantized one has no quantized operator: float16 counts as "
            "float. The float model comes first, and the one with integers second."
        )
    return artifact_of(opened, target)
