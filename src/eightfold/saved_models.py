"""Quantizes a SavedModel's signatures into another SavedModel, and checks that in TensorFlow."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from eightfold import stages
from eightfold.backends.litert.artifact import LiteRtArtifact
from eightfold.backends.saved_model.folder import check_replaceable, replacing
from eightfold.calibration.collect import Calibration
from eightfold.data import Dataset, Source
from eightfold.errors import EightfoldWarning
from eightfold.frontends import open_model
from eightfold.frontends.saved_model import OnnxSignature, SavedModel
from eightfold.graph.inputs import inputs_of
from eightfold.repair.checker import Checker, Measured
from eightfold.result import QuantizedModel

if TYPE_CHECKING:
    from eightfold.backends.saved_model.graph import SavedGraph

__all__ = ["Export", "check_replaceable", "export"]

_WORSE_DB = 3  # Twice the noise. Short of that, the ONNX file's own warning has said it all.


@dataclass(frozen=True)
class Export:
    """The bytes of the quantized SavedModel, if there can be one, and what its user should know."""

    graph: bytes | None
    warnings: tuple[str, ...]

    def writing(self, folder: Path) -> AbstractContextManager[None]:
        """If the block succeeds, this takes the place of any SavedModel in `folder`."""
        return replacing(folder, self.graph)


def export(
    source: SavedModel,
    floats: Mapping[str, OnnxSignature],
    results: Mapping[str, QuantizedModel],
    data: Mapping[str, Source],
) -> Export:
    """Quantize each signature again, with the config of its ONNX result, by LiteRT's rules.

    Those are what TFLiteConverter needs to make a full-integer file of the SavedModel.
    """
    from eightfold.backends.saved_model.graph import SavedGraph

    graph, found = SavedGraph(source.tags), []
    for key, signature in floats.items():
        try:
            measured = _add(graph, source, key, signature, results[key], data.get(key))
        except Exception as cause:  # Whatever the cause, it must not cost the user the ONNX files.
            message = (
                f"Only the ONNX files are written, and no SavedModel, because of the signature "
                f"{key!r}. The SavedModel takes the operators and settings of the target 'litert'. "
                f"{cause}"
            )
            return Export(None, (message,))
        sqnr, in_onnx = measured.sqnr, results[key].check.sqnr
        is_worse = sqnr is not None and in_onnx is not None and sqnr < in_onnx - _WORSE_DB
        if is_worse and measured.judgement.is_poor:
            found.append(
                f"The SavedModel's signature {key!r} is poor: on its own calibration data it keeps "
                f"{sqnr:.1f} dB SQNR, where the ONNX file, which rounds fewer tensors, keeps "
                f"{in_onnx:.1f}. Set enable_per_channel_quantization, keep some layers in float "
                "with unit_wise_quantization_specs, or use METHOD_DYNAMIC_RANGE_INT8."
            )
    return Export(graph.serialized(), tuple(found))


def _add(
    saved: SavedGraph,
    source: SavedModel,
    key: str,
    signature: OnnxSignature,
    result: QuantizedModel,
    data: Source | None,
) -> Measured:
    """Add one signature, and measure it in TensorFlow if there is data."""
    frontend, opened = open_model(signature.model)
    graph = frontend.to_graph(opened, data)
    dataset = Dataset(data, inputs_of(graph.model)) if data else None
    calibration = Calibration(dataset)
    with warnings.catch_warnings():
        # Those about the data have been given once already.
        warnings.simplefilter("ignore", EightfoldWarning)
        artifact = stages.quantize_graph(graph, result.config.replace(target="litert"), calibration)
    assert isinstance(artifact, LiteRtArtifact)
    saved.add(key, artifact.lite, source.signature_def(key))
    if dataset is None:
        return Measured()
    own = partial(frontend.run, opened, data)
    checker = Checker(graph.model, calibration, own, calibration.masks(graph))
    return checker.measure_run(saved.session(key, signature.output_names))
