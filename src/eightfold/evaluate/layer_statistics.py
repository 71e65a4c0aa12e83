"""One streaming pass over the data, which measures every layer and the whole model."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.masks import Masks, Padding
from eightfold.data import Batch, Dataset
from eightfold.evaluate.accumulators import (
    ActivationStatistics,
    ChannelSignalNoise,
    Errors,
    Means,
    Reservoir,
    WeightStatistics,
    thinned,
)
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.layer_map import LayerMap, QuantizedLayer
from eightfold.evaluate.metrics import output_bytes
from eightfold.evaluate.prediction import Predict
from eightfold.evaluate.reference_model import Probes
from eightfold.graph.curves import floors_of, largest_logit
from eightfold.graph.editing import values_by_name
from eightfold.graph.qdq.pairs import QdqPair
from eightfold.graph.qdq.reader import QParams

# After this many bit-identical outputs, the probes are trusted to have changed no fusion.
_IDENTICAL_TO_TRUST = 4


@dataclass
class CustomMetrics:
    """The user's own metrics, as `QuantizationDebugOptions` describes them."""

    layer_debug_metrics: Mapping[str, Callable[[Array], Any]] | None = None
    model_debug_metrics: Mapping[str, Callable[[list[Array], list[Array]], Any]] | None = None
    layer_direct_compare_metrics: Mapping[str, Callable[[Array, Array, Any, Any], Any]] | None = (
        None
    )


@dataclass
class LayerAccumulator:
    """A layer's local error, its accumulated error, and its metrics' means over samples."""

    weights: WeightStatistics | None
    own: ChannelSignalNoise = field(default_factory=ChannelSignalNoise)
    accumulated: ChannelSignalNoise = field(default_factory=ChannelSignalNoise)
    means: Means = field(default_factory=partial(Means, skip_nan=True))
    errors: Errors = field(default_factory=Errors)


class LayerStatistics:
    """The accumulators of every layer and quantizer.

    Attributes:
        fidelity: The untouched file against the float model.
        probed: The same for the file with its probes, which can change what the runtime fuses.
        kept: A few rows for the ranking.
    """

    def __init__(self, layer_map: LayerMap, options: CustomMetrics, masks: Masks) -> None:
        self.layer_map, self._options = layer_map, options
        self.layers = {
            x: LayerAccumulator(WeightStatistics.of(x.weights) if x.weights else None)
            for x in layer_map.layers
        }
        self.pairs = {
            pair: ActivationStatistics(pair.qparams) for pair in layer_map.pairs if pair.qparams
        }
        model, self.masks = layer_map.float_graph.model, masks
        self.fidelity, self.probed = Fidelity.of(model, masks), Fidelity.of(model, masks)
        self.model_means, self.kept, self.samples = Means(skip_nan=False), Reservoir(), 0
        values = {*(x.result for x in layer_map.layers), *(pair.source for pair in self.pairs)}
        self._axes = {value: layer_map.activation_axis(value) for value in values}
        self._limits = dict(_saturation_limits(layer_map))
        self._padding: Padding | None = None
        self._turn, self._identical = 0, 0.0

    def run(
        self, dataset: Dataset, whole_batches: bool, untouched: Predict, exact: Predict | None
    ) -> None:
        """Measure every layer on `dataset`. `exact` runs the float model, if it is needed."""
        probes = Probes(self.layer_map)
        session = self.layer_map.artifact.simulate(probes.model, lean=True)
        options = self._options
        needs_whole = whole_batches and (
            options.layer_debug_metrics
            or options.layer_direct_compare_metrics
            or options.model_debug_metrics
        )
        for batch in dataset.tracked("Debugging"):
            for row in [batch] if needs_whole else dataset.rows_of(batch):
                seen = probes.read(session(row.feeds))
                reference, probed = (
                    row.real_rows(seen[name] for name in names)
                    for names in (probes.exact_outputs, probes.outputs)
                )
                actual = probed if self._identical >= _IDENTICAL_TO_TRUST else untouched(row)
                self._identical += 1 if all(map(np.array_equal, actual, probed)) else -math.inf
                self._add_output_metrics(row, exact(row) if exact else reference, actual, probed)
                self._padding = Padding(self.masks, row.feeds)
                self._add_probed_tensors(row, seen, probes)
                del seen
                if not whole_batches:
                    self._flush_sample_metrics()
            self._flush_sample_metrics()
            self.samples += batch.size

    def pairs_of(self, layer: QuantizedLayer) -> list[QdqPair]:
        """The static pairs that describe a layer: its own, its output's, or else its inputs'."""
        inputs = (self.layer_map.pair_of.get(value) for value in layer.nodes[0].inputs if value)
        own = [
            pair for pair in dict.fromkeys([*layer.pairs, layer.output]) if pair and pair.qparams
        ]
        return own or [pair for pair in inputs if pair and pair.qparams]

    def of(self, layer: QuantizedLayer) -> dict[str, float]:
        """A layer's metrics. Those that do not apply to it are left out."""
        accumulator, means = self.layers[layer], self.layers[layer].means.values()
        pairs = [self.pairs[pair] for pair in self.pairs_of(layer)]
        pairs = [pair for pair in pairs if pair.error.measured is not None]
        worst = accumulator.own.worst_channel() or (None, None)
        more = {
            "sqnr": accumulator.own.measured,
            "accumulated_sqnr": accumulator.accumulated.measured,
            "weight_sqnr": accumulator.weights.sqnr if accumulator.weights else None,
            "activation_sqnr": min((pair.error.sqnr for pair in pairs), default=None),
            "rmse_over_scale": None,
            "clipped_share": max((pair.clipped_share for pair in pairs), default=None),
            "codes_used": min((pair.codes_used for pair in pairs), default=None),
            "worst_channel": worst[0],
            "worst_channel_sqnr": worst[1],
        }
        if (qparams := layer.output and layer.output.qparams) and "mean_squared_error" in means:
            more["rmse_over_scale"] = math.sqrt(abs(means["mean_squared_error"])) / qparams.scale
        return means | {k: v for k, v in more.items() if v is not None and k not in means}

    def _add_output_metrics(
        self, row: Batch, exact: list[Array], actual: list[Array], probed: list[Array]
    ) -> None:
        before = {name: distance.noise for name, distance in self.fidelity.outputs.items()}
        self.fidelity.add(exact, actual, row.labels, row)
        self.probed.add(exact, probed, None, row)
        noise = sum(each.noise - before[name] for name, each in self.fidelity.headline.items())
        self.kept.add(row, noise, output_bytes(exact))
        for name, metric in (self._options.model_debug_metrics or {}).items():
            self.model_means.add(name, metric(exact, actual))

    def _add_probed_tensors(self, row: Batch, seen: Mapping[str, Array], probes: Probes) -> None:
        self._turn = row.first_sample
        with np.errstate(invalid="ignore", over="ignore"):
            for layer, probe in probes.layers.items():
                if seen[probe.actual].size:
                    floats = (
                        self._clamped(seen[x], layer.result) for x in (probe.alone, probe.exact)
                    )
                    self._add_layer(layer, seen[probe.actual], *floats)
            for pair, name in probes.pairs.items():
                if (values := self._remove_padding(self._clamped(seen[name], pair.source))).size:
                    self.pairs[pair].add(values, self._axes[pair.source], self._turn)

    def _add_layer(self, layer: QuantizedLayer, raw: Array, alone: Array, exact: Array) -> None:
        accumulator, qparams = self.layers[layer], layer.output and layer.output.qparams
        error = raw.astype(np.float32)
        if qparams:
            if qparams.zero_point:
                error -= np.float32(qparams.zero_point)
            error *= np.float32(qparams.scale)
        error = self._clamped(error, layer.result)
        error -= alone
        accumulator.errors.add(error)
        some, own = (self._thinned(self._remove_padding(x), layer.result) for x in (alone, error))
        accumulator.own.add(some, some + own)
        if exact.shape == alone.shape:
            reference = self._thinned(self._remove_padding(exact), layer.result)
            accumulator.accumulated.add(reference, some + own)
        for name, metric in (self._options.layer_debug_metrics or {}).items():
            accumulator.means.add(name, metric(error))
        for name, compare in (self._options.layer_direct_compare_metrics or {}).items():
            if qparams:
                shift = int8_shift(qparams)
                codes = (raw.astype(np.int32) - shift).astype(f"i{qparams.dtype.itemsize}")
                qparam_arguments = np.float32(qparams.scale), np.int32(qparams.zero_point - shift)
                accumulator.means.add(name, compare(alone, codes, *qparam_arguments))

    def _flush_sample_metrics(self) -> None:
        options = self._options
        replaced = {
            *(options.layer_debug_metrics or ()),
            *(options.layer_direct_compare_metrics or ()),
        }
        for accumulator in self.layers.values():
            if accumulator.errors.count:
                for name, value in accumulator.errors.metrics().items():
                    if name not in replaced:
                        accumulator.means.add(name, value)
                accumulator.errors = Errors()

    def _clamped(self, x: Array, value: ir.Value) -> Array:
        """Clamp `x` to where the next activation saturates, since clipping there is no error."""
        if value not in self._limits:
            return x
        floors, ceiling = self._limits[value]
        return x.clip(floors.reshape(-1, *[1] * (x.ndim - 2)), ceiling)

    def _remove_padding(self, x: Array) -> Array:
        """`x` without padding, which calibration ignores and so must not count as range error."""
        return self._padding.removed(x) if self._padding else x

    def _thinned(self, x: Array, value: ir.Value) -> Array:
        return thinned(x, self._axes[value], self._turn)


def _saturation_limits(layer_map: LayerMap) -> Iterator[tuple[ir.Value, tuple[Array, float]]]:
    """For each quantized tensor, the per-channel floor and the ceiling where readers saturate."""
    originals = values_by_name(layer_map.float_graph.graph)
    for pair, site in layer_map.sites.items():
        if site.kind != "output" or (value := originals.get(site.tensor)) is None:
            continue
        rounded = {x.op_type if layer_map.pairs_after(x.outputs[0]) else "" for x in pair.readers}
        if rounded == {"Sigmoid"}:
            limit = largest_logit(site.format.bits)
            yield pair.source, (np.array([-limit], np.float32), limit)
        elif np.isfinite(floors := floors_of(value)).any():
            yield pair.source, (floors.astype(np.float32), math.inf)


def int8_shift(qparams: QParams) -> int:
    """The offset to subtract from unsigned codes and zero points to get TFLite's signed ones."""
    return 0 if qparams.lowest < 0 else 128 if qparams.highest < 256 else 32768
