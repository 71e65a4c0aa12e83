"""`QuantizationDebugger`: each layer's statistics, the ranking and the report, for any model."""

import csv
import html
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from eightfold.api import as_one_model, convert, open_quantized
from eightfold.backends.base import Artifact
from eightfold.debugging.misplaced import pointing_to_tf_lite
from eightfold.debugging.options import QuantizationDebugOptions, checked, configured
from eightfold.debugging.report import Verdict, render, verdict_on
from eightfold.errors import AccuracyError, ConfigError, DataError, EightfoldError, printable
from eightfold.evaluate.check import Check
from eightfold.evaluate.debug_session import DebugSession
from eightfold.evaluate.findings import Finding, with_fixes
from eightfold.evaluate.layer_map import LayerMap
from eightfold.evaluate.layer_statistics import LayerStatistics, int8_shift
from eightfold.evaluate.reference_model import Probes
from eightfold.files import PathLike, atomic_write
from eightfold.frontends import training_frontend
from eightfold.frontends.signatures import chosen, data_for_one, several_in, split
from eightfold.graph.storage import to_proto
from eightfold.job import Job
from eightfold.progress import step
from eightfold.quant_config import QuantConfig, resolve_config
from eightfold.result import QuantizedModel

TFLITE_METRICS = ("num_elements", "stddev", "mean_error", "max_abs_error", "mean_squared_error")
OUR_METRICS = (
    *("sqnr", "accumulated_sqnr", "weight_sqnr", "activation_sqnr", "rmse_over_scale"),
    *("clipped_share", "codes_used", "worst_channel", "worst_channel_sqnr"),
)

BETTER_WITHOUT_RULES = (
    "Quantize the float model again, with no new rules. That was tried on this data, and gave a "
    "better file than the rules for these layers did."
)


class QuantizationDebugger:
    """Finds the layers most sensitive to quantization, shows why, and suggests a fix.

    Args:
        float_model: Any model that `quantize` takes.
        debug_dataset: Real inputs, in any form that `quantize` takes. For a .tflite file with
            several signatures, `{key: inputs}` chooses the one to examine.
        debug_options: More metrics, and layers to keep in float.
        quantized_model: A result of `quantize`, a QAT model, or any tool's quantized file.
            Without one, it is the file that `quantize` gives for `debug_dataset`.
        config: The settings to quantize with, or those that `quantized_model` was made with.
        target: Overrides the config's runtime.

    Attributes:
        layer_statistics: After `run`, the metrics of each layer by its name, in graph order.
        model_statistics: After `run`, the whole model's metrics.
    """

    layer_statistics: dict[str, dict[str, float]] | None
    model_statistics: dict[str, float] | None
    _statistics: LayerStatistics | None
    _ranking: list[Finding] | None
    _verdict: Verdict | None
    _rules_hurt: bool | None
    _check: Check | None = None
    _is_saved_file = False

    @pointing_to_tf_lite
    def __init__(
        self,
        float_model: Any,
        debug_dataset: Any,
        debug_options: QuantizationDebugOptions | None = None,
        *,
        quantized_model: Any = None,
        config: QuantConfig | PathLike | None = None,
        target: str | None = None,
    ) -> None:
        if debug_dataset is None:
            raise DataError("The debugger needs data: pass some real inputs as `debug_dataset`.")
        if isinstance(debug_dataset, QuantizedModel):
            raise DataError(
                "The debugger takes the data second: "
                "QuantizationDebugger(float_model, data, quantized_model=result)."
            )
        signatures = several_in(float_model) if quantized_model is None else {}
        self._is_partial = bool(signatures)
        if signatures:
            # The signature is quantized as it would be beside the others, whose weights it shares.
            key, debug_dataset = data_for_one(signatures, debug_dataset)
            part = split(signatures, None, resolve_config(config, target=target))[key]
            float_model, config = part.signature, QuantConfig.copy_of(part.config)
        else:
            models = float_model, as_one_model(quantized_model)
            debug_dataset, float_model, quantized_model = chosen(debug_dataset, *models)
        self._subject = Job(float_model, debug_dataset).only()
        self._float, self._data = self._subject.graph, self._subject.required_data
        self._is_given = quantized_model is not None
        self._base = resolve_config(config, target=target)
        options = checked(debug_options or QuantizationDebugOptions())
        if self._is_given:
            self._session = self._given(quantized_model, target, self._base if config else None)
        else:
            self._session = self._quantized(configured(self._base, options, self._float))
        self.options = options

    @property
    def options(self) -> QuantizationDebugOptions:
        """The debug options. Setting them clears the results, and requantizes if need be."""
        return self._options

    @options.setter
    def options(self, options: QuantizationDebugOptions) -> None:
        options = checked(options)
        config = configured(self._base, options, self._float)
        if self._is_given and config != self._base:
            raise ConfigError(
                "denylisted_ops, denylisted_nodes and fully_quantize change how the model is "
                "quantized, so they cannot apply to a given `quantized_model`. Leave that out."
            )
        if not self._is_given and config != self._asked:
            self._session = self._quantized(config)
        self._options = options
        self._clear_results()

    @step("Measuring each layer")
    def run(self) -> None:
        """Measure every layer, and the whole model, in one pass over the data."""
        self._clear_results()
        statistics = self._session.measure(self._options, self._subject.has_loader)
        fidelity = statistics.fidelity
        overall = {
            "sqnr": fidelity.sqnr,
            "probed_sqnr": statistics.probed.sqnr,
            "cosine": fidelity.cosine,
            "top1_agreement": fidelity.agreement.value,
            "kl_divergence": fidelity.kl_divergence,
            "float_accuracy": fidelity.float_accuracy.value,
            "quantized_accuracy": fidelity.accuracy.value,
        }
        self.layer_statistics = {x.name: statistics.of(x) for x in statistics.layers}
        known = {name: value for name, value in overall.items() if value is not None}
        self.model_statistics = known | statistics.model_means.values()
        self._statistics = statistics

    @step("Finding the layers to blame")
    def ranking(self) -> list[Finding]:
        """The layers, worst first, by their effect on the model's output."""
        if self._ranking is None:
            self._ranking = self._session.rank(self._measured())
        return list(self._ranking)

    def verdict(self) -> Verdict:
        """The model's verdict: equal to "good", "lossy" or "ruined", and printed with reasons."""
        if self._verdict is None:
            self._verdict = verdict_on(self._session, self._measured(), self.ranking(), self._check)
            if self._is_better_without_rules():
                self._verdict.notes = (BETTER_WITHOUT_RULES, *self._verdict.notes)
        return self._verdict

    def suggested_config(self) -> QuantConfig:
        """The model's config, with the fixes for every layer that raises an alarm.

        A saved file may come from other settings, or another tool. Its fixes are therefore tried,
        and left out if quantizing again does better without them.
        """
        return self._session.config.replace() if self._is_better_without_rules() else self._fixed()

    def layer_statistics_dump(self, file: IO[str] | PathLike) -> None:
        """Write the layers' statistics as CSV, to an open text file or to a path."""
        with opened_for_csv(file) as text:
            write_csv(text, self._session.layer_map, self._options, self.layer_statistics)

    def report(self) -> str:
        """The report, as one page of HTML that needs no network."""
        config = None if self._is_better_without_rules() else self._session.config
        return render(self._measured(), self.ranking(), self.verdict(), config)

    def save_report(self, path: PathLike) -> None:
        with atomic_write(path, ".html") as draft:
            draft.write_text(self.report(), encoding="utf-8")

    def get_nondebug_quantized_model(self) -> bytes:
        """The file under the current options: .tflite for LiteRT, and otherwise ONNX."""
        if self._is_partial and self._session.artifact.backend.holds_signatures:
            raise ConfigError(
                "The debugger has quantized one of the model's signatures, so its file would lack "
                "the others. Give `quantize` the data of all, and `suggested_config()`."
            )
        return self._session.artifact.to_bytes()

    def get_debug_quantized_model(self) -> bytes:
        """An ONNX model whose extra outputs are each layer's quantized and float results."""
        return bytes(to_proto(Probes(self._session.layer_map).model).SerializeToString())

    def _repr_html_(self) -> str | None:
        if self._statistics is None:
            return None
        # An iframe keeps the report's styles and the notebook's apart.
        return (
            f'<iframe srcdoc="{html.escape(self.report())}" sandbox="allow-scripts" '
            'title="Quantization report" style="width:100%;height:900px;border:0"></iframe>'
        )

    def _fixed(self) -> QuantConfig:
        return with_fixes(self._session.config, [x for x in self.ranking() if x.alarm])

    def _is_better_without_rules(self) -> bool:
        """Rules keep smoothing and repair away from their layers, and those may do more."""
        if self._rules_hurt is None:
            self._rules_hurt = False
            if self._is_saved_file and (fixed := self._fixed()) != self._session.config:
                with suppress(EightfoldError), warnings.catch_warnings(action="ignore"):
                    ruled = self._result(fixed).check
                    if ruled.verdict != "good" and ruled.sqnr is not None:
                        plain = self._result(self._session.config).check
                        self._rules_hurt = plain.sqnr is not None and plain.sqnr > ruled.sqnr
        return self._rules_hurt

    def _result(self, config: QuantConfig) -> QuantizedModel:
        try:
            return self._subject.quantized(config)
        except AccuracyError as error:  # A ruined file is the one that most needs debugging.
            result: QuantizedModel = error.result
            return result

    def _quantized(self, config: QuantConfig) -> DebugSession:
        result = self._result(config)
        self._asked, self._check = config, result.check
        return DebugSession(
            self._float, result.artifact, self._data, result.config, self._float.model
        )

    @step("Pairing the layers")
    def _given(self, model: Any, target: str | None, config: QuantConfig | None) -> DebugSession:
        model, made_from = convert(model) if training_frontend(model) else model, None
        self._is_saved_file = not isinstance(model, QuantizedModel)
        if isinstance(model, QuantizedModel):
            config, made_from = config or model.config, model.source
        artifact = model if isinstance(model, Artifact) else open_quantized(model, target)
        config = (config or QuantConfig()).replace(target=artifact.backend.target.name)
        return DebugSession(self._float, artifact, self._data, config, made_from)

    def _clear_results(self) -> None:
        self.layer_statistics = self.model_statistics = None
        self._statistics = self._ranking = self._verdict = self._rules_hurt = None

    def _measured(self) -> LayerStatistics:
        if self._statistics is None:
            self.run()
        assert self._statistics is not None
        return self._statistics


@contextmanager
def opened_for_csv(file: IO[str] | PathLike) -> Iterator[IO[str]]:
    if isinstance(file, str | os.PathLike):
        with (
            atomic_write(file, ".csv") as draft,
            draft.open("w", encoding="utf-8", newline="") as text,
        ):
            yield text
    else:
        yield file


def write_csv(
    file: IO[str],
    layer_map: LayerMap,
    options: QuantizationDebugOptions,
    statistics: Mapping[str, Mapping[str, float]] | None,
) -> None:
    custom = [*(options.layer_debug_metrics or ()), *(options.layer_direct_compare_metrics or ())]
    theirs = ["op_name", "tensor_idx", *TFLITE_METRICS, *custom, "scale", "zero_point"]
    columns = list(dict.fromkeys([*theirs, "tensor_name", "layer", *OUR_METRICS]))
    writer = csv.writer(file)
    writer.writerow(map(inert, columns))
    if not statistics:
        return
    for index, layer in enumerate(layer_map.layers):
        row: dict[str, Any] = dict(statistics[layer.name])
        row |= {"op_name": layer.op_type, "tensor_idx": index}
        row |= {"tensor_name": layer_map.tensor_name(layer), "layer": layer.name}
        if qparams := layer.output and layer.output.qparams:
            row |= {"scale": qparams.scale, "zero_point": qparams.zero_point - int8_shift(qparams)}
        writer.writerow(inert(row.get(column, "")) for column in columns)


def inert(cell: Any) -> Any:
    """A CSV cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
