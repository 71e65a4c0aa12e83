"""TFLite's statistics, from the `NumericVerify` probes of a debug model that LiteRT runs."""

import csv
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.compat.tf_lite.debug_interpreter import DebugInterpreter
from eightfold.compat.tf_lite.probing import tensor_name
from eightfold.debugging.debugger import inert
from eightfold.errors import ConfigError
from eightfold.evaluate.accumulators import Means
from eightfold.evaluate.layer_statistics import CustomMetrics

_DEFAULT_METRICS: dict[str, Callable[[Array], Any]] = {
    "num_elements": np.size,
    "stddev": np.std,
    "mean_error": np.mean,
    "max_abs_error": lambda error: np.abs(error).max(),
    "mean_squared_error": lambda error: np.square(error).mean(),
}

ByProbe = dict[str, dict[str, float]]


class ProbeStatistics:
    """Averages each debug metric over the samples. Layer metrics skip NaN.

    `order` has the debug model's position for each of the float model's inputs, and outputs.
    """

    def __init__(
        self,
        debug: bytes,
        float_model: bytes | None,
        options: CustomMetrics,
        order: Sequence[Sequence[int]] | None,
    ) -> None:
        self._order = order
        self._direct = dict(options.layer_direct_compare_metrics or {})
        self._of_model = dict(options.model_debug_metrics or {})
        of_errors = _DEFAULT_METRICS | dict(options.layer_debug_metrics or {})
        self._of_errors = {key: x for key, x in of_errors.items() if key not in self._direct}
        self._metrics = list(of_errors | self._direct)
        self._model = DebugInterpreter(debug, keeps_all=bool(self._direct))
        if self._of_model and float_model is None:
            raise ConfigError(
                "model_debug_metrics compare the model with its float one. Pass "
                "`float_model_path` or `float_model_content`."
            )
        self._float = DebugInterpreter(float_model) if float_model and self._of_model else None

    def measure(
        self, samples: Iterable[Sequence[Array]]
    ) -> tuple[ByProbe, dict[str, float] | None]:
        """The layers' metrics, and the model's if there are any."""
        model, overall = self._model, Means(skip_nan=False)
        layers = {probe: Means(skip_nan=True) for probe in model.probes}
        for sample in samples:
            outputs = model(sample)
            for probe, means in layers.items():
                if not (error := model[probe.difference]).size:
                    continue
                for name, metric in self._of_errors.items():
                    means.add(name, metric(error))
                for name, compare in self._direct.items():
                    tensors = model[probe.reference], model[probe.codes]
                    means.add(name, compare(*tensors, probe.scale, probe.zero_point))
            fed = [sample[at] for at in self._order[0]] if self._order else sample
            expected = self._float(fed) if self._float else []
            if self._order:  # A signature may list a tensor twice, which the interpreter does not.
                outputs = [outputs[at] for at in self._order[1] if at < len(outputs)]
            for name, score in self._of_model.items():
                overall.add(name, score(expected, outputs))
        by_probe = {probe.name: _means_as_numpy_scalars(means) for probe, means in layers.items()}
        return by_probe, _means_as_numpy_scalars(overall) if self._of_model else None

    def write_csv(self, file: IO[str], statistics: Mapping[str, Mapping[str, float]]) -> None:
        columns = ["op_name", "tensor_idx", *self._metrics, "scale", "zero_point", "tensor_name"]
        writer = csv.writer(file)
        writer.writerow(map(inert, columns))
        for probe in (each for each in self._model.probes if each.name in statistics):
            metrics = (statistics[probe.name].get(name, "") for name in self._metrics)
            qparams = probe.scale, probe.zero_point
            row = probe.kind, probe.codes, *metrics, *qparams, tensor_name(probe.name)
            writer.writerow(map(inert, row))


def _means_as_numpy_scalars(means: Means) -> dict[str, float]:
    """The means as NumPy scalars, since scripts call NumPy methods on TFLite's statistics."""
    return {name: np.float64(value) for name, value in means.values().items()}
