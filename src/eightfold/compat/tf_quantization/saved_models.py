"""Quantizes a SavedModel's signatures into another SavedModel, and checks that in TensorFlow."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from eightfold.backends.litert.artifact import LiteRtArtifact
from eightfold.backends.litert.model import Model
from eightfold.compat.tf_quantization.writer.folder import check_replaceable, replacing
from eightfold.data import Source
from eightfold.errors import AccuracyError, ConfigError, EightfoldWarning, ModelError, listing
from eightfold.evaluate.checker import Measured
from eightfold.frontends.saved_model import OnnxSignature, SavedModel, SavedModelFrontend
from eightfold.job import Subject
from eightfold.pipeline import Pipeline
from eightfold.quant_config import QuantConfig
from eightfold.result import QuantizedModel

__all__ = ["Export", "check_replaceable", "export", "to_onnx"]

_WORSE_DB = 3  # Warn only at twice the ONNX file's noise, since that file has its own warning.
_REMEDIES = (
    "Set enable_per_channel_quantization, keep some layers in float with "
    "unit_wise_quantization_specs, or use METHOD_DYNAMIC_RANGE_INT8."
)


@dataclass(frozen=True)
class Export:
    """The serialized quantized SavedModel (`None` if unsupported), and warnings for the user."""

    graph: bytes | None
    source: Path
    warnings: tuple[str, ...]

    def writing(self, folder: Path) -> AbstractContextManager[Path]:
        """Yield a staging folder. On success, its files and the SavedModel move to `folder`."""
        return replacing(folder, self.graph, self.source)


def to_onnx(signature: OnnxSignature, data: Source | None, config: QuantConfig) -> QuantizedModel:
    """Quantize one signature for ONNX Runtime, with TensorFlow's run of it as the reference."""
    return Subject(SavedModelFrontend(), signature.model, data).quantized(config)


def export(
    source: SavedModel,
    floats: Mapping[str, OnnxSignature],
    results: Mapping[str, QuantizedModel],
    data: Mapping[str, Source],
) -> Export:
    """Build the SavedModel: quantize each signature again, for LiteRT, with its ONNX config.

    TFLiteConverter needs LiteRT's rules to make a full-integer file of the SavedModel.
    """
    from eightfold.compat.tf_quantization.writer.graph import SavedGraph, check_operators

    saved, found = SavedGraph(source.tags), []
    for key, signature in floats.items():
        _refuse_lookup_tables(key, signature)
        given = data.get(key)
        subject = Subject(SavedModelFrontend(), signature.model, given)
        try:
            lite = _for_litert(subject, results[key].config)
            check_operators(lite)
        except (ModelError, ConfigError) as cause:  # These errors come only from LiteRT's limits.
            message = (
                f"Only the ONNX files are written, and no SavedModel, because of the signature "
                f"{key!r}. The SavedModel takes the operators and settings of the target 'litert'. "
                f"{cause}"
            )
            return Export(None, source.folder, (message,))
        saved.add(key, lite, source.signature_def(key))
        for alias in source.aliases(key):
            saved.add_alias(alias, key)
        if given:
            measured = subject.checker.measure_run(saved.session(key, signature.output_names))
            found += _accuracy_warnings(key, measured, results[key])
    return Export(saved.serialized(), source.folder, tuple(found))


def _refuse_lookup_tables(key: str, signature: OnnxSignature) -> None:
    nodes = signature.model.graph.all_nodes()
    if lookups := [node.name for node in nodes if node.op_type == "CategoryMapper"]:
        raise ModelError(
            f"The signature {key!r} reads a lookup table, in {listing(lookups, 3)}, and the "
            "quantized SavedModel cannot hold one. Export a signature without the lookup, or use "
            "eightfold.quantize, whose ONNX file keeps the table."
        )


def _for_litert(subject: Subject, config: QuantConfig) -> Model:
    # The ONNX quantization has already given the warnings about the data.
    with warnings.catch_warnings(action="ignore", category=EightfoldWarning):
        pipeline = Pipeline(subject.graph, subject.calibration)
        artifact = pipeline.build(config.replace(target="litert"))
    assert isinstance(artifact, LiteRtArtifact)
    return artifact.lite


def _accuracy_warnings(key: str, measured: Measured, in_onnx: QuantizedModel) -> list[str]:
    """Warn if a signature is much less accurate than its ONNX file. Raise if it alone is ruined."""
    sqnr, better = measured.sqnr, in_onnx.check.sqnr
    if sqnr is None or better is None or sqnr >= better - _WORSE_DB:
        return []
    message = (
        f"The SavedModel's signature {key!r} is poor: on its own calibration data it keeps "
        f"{sqnr:.1f} dB SQNR, where the ONNX file, which rounds fewer tensors, keeps {better:.1f}. "
        f"{_REMEDIES}"
    )
    if measured.judgement.verdict == "ruined" and in_onnx.check.verdict != "ruined":
        raise AccuracyError(f"{message} This error's `result` is the ONNX file.", in_onnx)
    return [message] if measured.judgement.is_poor else []
