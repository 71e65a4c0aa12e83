"""The public functions that take a model."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from eightfold import stages
from eightfold.analysis.measure import measure
from eightfold.analysis.verification import Verification
from eightfold.calibration.collect import Watchlist, collect
from eightfold.config import QuantConfig
from eightfold.config.resolution import Resolver
from eightfold.data import Dataset, Source
from eightfold.data.holdout import part_of
from eightfold.errors import ConfigError, DataError, ModelError
from eightfold.files import PathLike, check_writable
from eightfold.graph.qdq.reader import stored_plan
from eightfold.graph.simplify import quantized_node
from eightfold.graph.storage import inputs_of, write_onnx
from eightfold.models import is_keras, is_qat, keras_part, open_float, open_keras, open_onnx
from eightfold.placement.targets import target_named
from eightfold.result import QuantizedModel
from eightfold.statistics import Statistics

_log = logging.getLogger(__name__)

_PLAINLY_APART_DB = 25


def quantize(
    model: Any,
    data: Any = None,
    *,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
    effort: str | None = None,
    statistics: Statistics | PathLike | None = None,
) -> QuantizedModel:
    """Quantize a trained model.

    Args:
        model: A Keras 3 model, an `onnx.ModelProto`, or the path of an `.onnx` file, a `.keras`
            file or a SavedModel folder.
        data: About 100 real inputs. Only dynamic-range and weight-only configs need none.
        config: The settings, or the path of a TOML file of them.
        target: Overrides the config's runtime.
        effort: Overrides the config's effort: `fast`, `default` or `high`.
        statistics: From `collect_statistics`, to calibrate without running the model again.
    """
    settings = settled(config, target=target, effort=effort)
    source = _calibration_source(data, settings)
    graph = open_float(model, source)
    if isinstance(statistics, str | os.PathLike):
        statistics = Statistics.load(statistics)
    if statistics is not None and statistics.fingerprint != graph.fingerprint():
        raise DataError("These statistics come from another model. Collect them for this one.")
    dataset = Dataset(source, inputs_of(graph.model)) if source else None
    return stages.quantize_graph(graph, settings, dataset, statistics)


def collect_statistics(model: Any, data: Any) -> Statistics:
    """Observe every tensor once, for `quantize` to use with any config. Shards can be merged."""
    source = Source.of(data)
    graph = open_float(model, source)
    dataset = Dataset(source, inputs_of(graph.model))
    return collect(graph, dataset, Watchlist.everything(graph), graph.fingerprint())


def prepare_qat(
    keras_model: Any,
    data: Any = None,
    *,
    config: QuantConfig | PathLike | None = None,
    target: str | None = None,
) -> Any:
    """A copy of a Keras model that trains with quantization. Compile it, fit it, then `convert` it.

    With `data` it starts calibrated. Without, the first training steps set its ranges.
    """
    settings = settled(config, target=target)
    source = _calibration_source(data, settings)
    return keras_part("frontends.keras.qat.prepare").prepare(
        open_keras(keras_model), source, settings
    )


def load_qat(
    path: PathLike,
    custom_objects: Mapping[str, Any] | None = None,
    *,
    compile: bool = True,
    safe_mode: bool = True,
) -> Any:
    """Load a saved QAT model. The arguments are those of `keras.saving.load_model`."""
    return keras_part("frontends.keras.qat.saving").load_qat(
        path, custom_objects, compile, safe_mode
    )


def convert(qat: Any) -> QuantizedModel:
    """Export a QAT model, or the path of one, with the scales that it was trained with."""
    source, graph, plan, config = keras_part("frontends.keras.qat.convert").read_back(
        open_keras(qat)
    )
    return stages.finish(stages.Draft(source, graph, plan, config))


def export_float(keras_model: Any, path: PathLike, data: Any = None) -> None:
    """Write a Keras model as float ONNX. `data` gives a subclassed model its input shapes."""
    check_writable(path, keras_model if isinstance(keras_model, str | os.PathLike) else None)
    source = None if data is None else Source.of(data)
    write_onnx(open_float(open_keras(keras_model), source).model, path)


def verify(
    float_model: Any, quantized_model: Any, data: Any, *, target: str | None = None
) -> Verification:
    """Measure any tool's quantized file against its float model, as it will really run.

    The target defaults to the one that the file was made for, or else to `onnxruntime`.
    """
    source = Source.of(data)
    quantized = open_quantized(quantized_model)
    plan = stored_plan(quantized)
    chosen = target_named(target or (plan.target if plan else "onnxruntime"))
    float_model = open_keras(float_model) if is_keras(float_model) else float_model
    reference = open_onnx(float_model, source)
    if quantized_node(reference):
        raise ModelError("The model given as the float one is quantized. Pass the original first.")
    result = measure(reference, quantized, source, chosen)
    if is_qat(float_model):
        steps = keras_part("frontends.keras.qat.agreement").steps_apart
        return replace(
            result, steps_from_training=steps(float_model, reference, quantized, source, chosen)
        )
    if plan and plan.is_trained and result.sqnr < _PLAINLY_APART_DB:
        _log.warning(
            "If training has moved this file's weights, the figures count that as noise. To "
            "measure rounding alone, pass the QAT model as the float one."
        )
    return result


def open_quantized(model: Any) -> ir.Model:
    """The ONNX model of a result, a QAT model, or a quantized file."""
    if is_keras(model):
        model = convert(model)
    opened = model._model if isinstance(model, QuantizedModel) else open_onnx(model)
    if stored_plan(opened) or quantized_node(opened):
        return opened
    raise ModelError(
        "The model given as the quantized one has no quantized operator. The float model comes "
        "first, and the quantized one second."
    )


def settled(config: QuantConfig | PathLike | None, **overrides: Any) -> QuantConfig:
    """A private copy of the config, with the keywords that override it."""
    if isinstance(config, str | os.PathLike):
        config = QuantConfig.load(config)
    if not isinstance(config, QuantConfig | None):
        raise ConfigError(f"`config` takes a QuantConfig or a path, not {config!r}.")
    chosen = (config or QuantConfig()).replace(**overrides)
    target_named(chosen.target)
    return chosen


def _calibration_source(data: Any, config: QuantConfig) -> Source | None:
    return None if data is None else part_of(Source.of(data), config.calibration_share)


def describe_config(config: QuantConfig, model: Any) -> str:
    """A line for each layer: its setting, and the rule that chose it."""
    graph = open_float(model)
    resolver = Resolver(config, graph.scopes)
    resolver.check_all_rules_match(scope for chain in graph.layers for scope in chain)
    lines = {}
    for chain in graph.layers:
        layer, resolution = chain[-1], resolver.resolve(chain)
        lines[layer.path] = (
            f"{layer.path} ({layer.types[0]}): {resolution.setting}  [{resolution.rule}]"
        )
    return "\n".join(lines.values())
