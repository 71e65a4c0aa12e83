"""`QuantizationDebugger`, with TFLite's parameters, attributes and methods."""

from typing import IO, TYPE_CHECKING, Any

from eightfold.compat.tf_lite.converter import calibration_data, config_of, float_model_of
from eightfold.compat.tf_lite.data import TfliteData
from eightfold.compat.tf_lite.files import TfliteFiles, content_of
from eightfold.compat.tf_lite.selective import SelectiveQuantizer
from eightfold.debugging import debugger as ours
from eightfold.debugging.options import QuantizationDebugOptions, checked
from eightfold.debugging.report import Verdict
from eightfold.errors import ConfigError, DataError
from eightfold.files import PathLike
from eightfold.frontends.tflite import naming

if TYPE_CHECKING:
    from eightfold.evaluate.findings import Finding


class QuantizationDebugger:
    """Measures each integer operator of a .tflite model against the same operator in float.

    Args:
        quant_debug_model_path: A debug model, TFLite's or ours. With a float model, any quantized
            .tflite file will do.
        quant_debug_model_content: The same, as bytes.
        float_model_path: The float .tflite file, which `model_debug_metrics` need.
        float_model_content: The same, as bytes.
        debug_dataset: A function that yields a list of arrays for each sample, or other data.
        debug_options: Ours, or TensorFlow's own.
        converter: A `TFLiteConverter`, in place of the files. Eightfold quantizes its model, on
            its `representative_dataset`, and leaves it unchanged.

    Attributes:
        layer_statistics: After `run`, the metrics under `NumericVerify/{tensor}:{index}`.
        model_statistics: After `run`, the `model_debug_metrics`, if there are any.
    """

    layer_statistics: dict[str, dict[str, float]] | None
    model_statistics: dict[str, float] | None

    def __init__(
        self,
        quant_debug_model_path: PathLike | None = None,
        quant_debug_model_content: bytes | None = None,
        float_model_path: PathLike | None = None,
        float_model_content: bytes | None = None,
        debug_dataset: Any = None,
        debug_options: Any = None,
        converter: Any = None,
    ) -> None:
        options = debug_options or QuantizationDebugOptions()
        checked(options)  # Before the long work.
        self.converter, self._path = converter, quant_debug_model_path
        self._data = None if debug_dataset is None else TfliteData(debug_dataset)
        self._quantizer: SelectiveQuantizer | None = None
        if converter is not None:
            data = TfliteData(calibration_data(converter))
            self.float_model: bytes | None = float_model_of(converter)
            self._quantizer = SelectiveQuantizer(self.float_model, data, config_of(converter))
        else:
            given = content_of(
                quant_debug_model_path, quant_debug_model_content, "quant_debug_model"
            )
            if given is None:
                raise ConfigError(
                    "There is no model to debug. Pass `converter`, `quant_debug_model_path` or "
                    "`quant_debug_model_content`."
                )
            self.float_model = content_of(float_model_path, float_model_content, "float_model")
            self._files = TfliteFiles(given, self.float_model)
        self.options = options

    @property
    def options(self) -> Any:
        """The debug options. Setting them clears the results, and quantizes again if needed."""
        return self._options

    @options.setter
    def options(self, options: Any) -> None:
        settings = checked(options)
        files = self._quantizer.files(settings) if self._quantizer else self._files
        if not self._quantizer:
            files.warn_of_unused(settings)
        with naming(self._path):
            self._statistics = files.statistics(settings)
        self._files, self._options = files, options
        self._ours: ours.QuantizationDebugger | None = None
        self.layer_statistics = self.model_statistics = None

    @property
    def quant_model(self) -> bytes:
        """The debug model that `run` measures."""
        return self._files.debug_model

    def run(self) -> None:
        """Fill in `layer_statistics` and `model_statistics`."""
        samples = self._required_dataset().samples(self._files.model, self._files.ends)
        with naming(self._path):
            self.layer_statistics, self.model_statistics = self._statistics.measure(samples)

    def layer_statistics_dump(self, file: IO[str] | PathLike) -> None:
        """Write the layers' statistics as CSV, to an open text file or to a path."""
        with ours.opened_for_csv(file) as text:
            self._statistics.write_csv(text, self.layer_statistics or {})

    def get_nondebug_quantized_model(self) -> bytes:
        """The .tflite file to ship, under the current options."""
        if not self._quantizer:
            raise ConfigError(
                "No converter was given, so there is nothing to quantize. Pass `converter`, or "
                'call eightfold.quantize(float_model, data, target="litert").'
            )
        return self._quantizer.files(checked(self._options)).content

    def get_debug_quantized_model(self) -> bytes:
        """The quantized .tflite file, with a `NumericVerify` probe on each integer operator."""
        # As in TFLite, in-place changes to the options take effect here.
        files = self._quantizer.files(checked(self._options)) if self._quantizer else self._files
        return files.debug_model

    def ranking(self) -> "list[Finding]":
        """The layers, worst first, by their effect on the model's output."""
        return self._eightfold_debugger().ranking()

    def verdict(self) -> Verdict:
        """The overall result, equal to "good", "lossy" or "ruined". Printing it shows why."""
        return self._eightfold_debugger().verdict()

    def report(self) -> str:
        """The report, as one page of HTML that needs no network."""
        return self._eightfold_debugger().report()

    def save_report(self, path: PathLike) -> None:
        self._eightfold_debugger().save_report(path)

    def _eightfold_debugger(self) -> ours.QuantizationDebugger:
        self._ours = self._ours or self._files.debugger(self._required_dataset())
        return self._ours

    def _required_dataset(self) -> TfliteData:
        if self._data is None:
            raise DataError("The debugger needs data: pass some real inputs as `debug_dataset`.")
        return self._data
