"""Eightfold as a quantizer of `transformers.exporters`."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from eightfold.api import quantize
from eightfold.data.sources import Feeds
from eightfold.errors import import_extra
from eightfold.files import PathLike
from eightfold.quant_config import QuantConfig

import_extra("transformers.exporters", "huggingface", "eightfold.compat.transformers")

from transformers.exporters.configs import ExportFormat  # noqa: E402
from transformers.exporters.quantizers.base import CalibrationSet, ExportQuantizer  # noqa: E402
from transformers.exporters.utils import onnx_feed  # noqa: E402

__all__ = ["EightfoldQuantizer"]


class EightfoldQuantizer(ExportQuantizer):
    """Quantizes and checks each graph of an ONNX export: `OnnxConfig(quantizer=...)`.

    Args:
        config: The settings, or the path of a TOML file of them.
        calibration_dataset: Dicts of the model's inputs, or of `generate`'s arguments.
    """

    supported_formats = (ExportFormat.ONNX,)

    def __init__(
        self,
        config: QuantConfig | PathLike | None = None,
        calibration_dataset: Iterable[dict[str, Any]] | None = None,
    ) -> None:
        super().__init__(calibration_dataset)
        self.config = config

    def quantize(
        self, model: ir.Model, sample_inputs: dict[str, Any], export_format: Any
    ) -> ir.Model:
        names = [value.name for value in model.graph.inputs]
        calls = CalibrationSet(
            self.calibration_dataset, sample_inputs, lambda x: onnx_feed(names, x)
        )
        return ir.from_proto(quantize(model, Feeds(iter(calls)), config=self.config).model)
