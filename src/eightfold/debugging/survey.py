"""One streaming pass over the data, which measures every layer and the whole model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import Batch, Dataset
from eightfold.debugging.anatomy import Anatomy, Layer
from eightfold.debugging.options import QuantizationDebugOptions
from eightfold.debugging.probes import Probes
from eightfold.debugging.roundings import Grid, Range
from eightfold.debugging.samples import Reservoir
from eightfold.debugging.tallies import Errors, Means, RangeTally, Ratio, WeightTally, thinned
from eightfold.debugging.twin import open_session
from eightfold.graph.editing import name_of
from eightfold.runtime.fidelity import Fidelity
from eightfold.runtime.prediction import Predict

# If the probes leave this many outputs the same to the bit, they have changed no fusion.
_ALIKE_FOR_TRUST = 4


@dataclass
class LayerTally:
    """A layer's error on its own, its error with all before it, and its means over samples."""

    weights: WeightTally | None
    own: Ratio = field(default_factory=Ratio)
    accumulated: Ratio = field(default_factory=Ratio)
    means: Means = field(default_factory=partial(Means, skip_nan=True))
    errors: Errors = field(default_factory=Errors)


class Survey:
    """The tallies of every layer and range.

    Attributes:
        fidelity: The untouched file against the float model.
        probed: The same for the file with its probes, which can change what the runtime fuses.
        kept: A few rows for the ranking.
    """

    def __init__(self, anatomy: Anatomy, options: QuantizationDebugOptions) -> None:
        self.anatomy, self._options = anatomy, options
        self.layers = {
            x: LayerTally(WeightTally.of(x.weights) if x.weights else None) for x in anatomy.layers
        }
        self.ranges = {r: RangeTally(r.grid) for r in anatomy.ranges if r.grid}
        names = [name_of(value) for value in anatomy.reference.graph.outputs]
        self.fidelity, self.probed = Fidelity(names), Fidelity(names)
        self.model_means, self.kept, self.samples = Means(skip_nan=False), Reservoir(), 0
        values = {*(x.result for x in anatomy.layers), *(r.source for r in self.ranges)}
        self._axes = {value: anatomy.channel_axis(value) for value in values}
        self._padding: Array | None = None
        self._turn, self._alike = 0, 0.0

    def run(
        self, dataset: Dataset, whole_batches: bool, untouched: Predict, exact: Predict | None
    ) -> None:
        """`exact` runs the float model, unless the twin is known to give the same."""
        probes = Probes(self.anatomy)
        session = open_session(probes.model)
        options = self._options
        needs_whole = whole_batches and (
            options.layer_debug_metrics
            or options.layer_direct_compare_metrics
            or options.model_debug_metrics
        )
        for batch in dataset.tracked("Debugging"):
            for row in [batch] if needs_whole else dataset.rows_of(batch):
                seen = probes.read(session.run(row.feeds))
                twin, probed = (
                    row.real_rows(seen[name] for name in names)
                    for names in (probes.exact_outputs, probes.outputs)
                )
                actual = probed if self._alike >= _ALIKE_FOR_TRUST else untouched(row)
                self._alike += 1 if all(map(np.array_equal, actual, probed)) else -math.inf
                self._add_outputs(row, exact(row) if exact else twin, actual, probed)
                self._add_tensors(row, seen, probes)
                del seen
                if not whole_batches:
                    self._close_sample()
            self._close_sample()
            self.samples += batch.size

    def ranges_of(self, layer: Layer) -> list[Range]:
        """The fixed ranges that describe a layer: its own, its output's, or else its inputs'."""
        inputs = (self.anatomy.range_of.get(value) for value in layer.nodes[0].inputs if value)
        own = [r for r in dict.fromkeys([*layer.ranges, layer.output]) if r and r.grid]
        return own or [r for r in inputs if r and r.grid]

    def statistics(self, layer: Layer) -> dict[str, float]:
        """A layer's metrics. Those that do not apply to it are left out."""
        tally, means = self.layers[layer], self.layers[layer].means.values()
        ranges = [self.ranges[rounding] for rounding in self.ranges_of(layer)]
        worst = tally.own.worst_channel() or (None, None)
        more = {
            "sqnr": tally.own.sqnr,
            "accumulated_sqnr": tally.accumulated.sqnr,
            "weight_sqnr": tally.weights.sqnr if tally.weights else None,
            "activation_sqnr": min((r.rounding.sqnr for r in ranges), default=None),
            "rmse_over_scale": None,
            "clipped_share": max((r.clipped_share for r in ranges), default=None),
            "codes_used": min((r.codes_used for r in ranges), default=None),
            "worst_channel": worst[0],
            "worst_channel_sqnr": worst[1],
        }
        if (grid := layer.output and layer.output.grid) and "mean_squared_error" in means:
            more["rmse_over_scale"] = math.sqrt(abs(means["mean_squared_error"])) / grid.scale
        return means | {k: v for k, v in more.items() if v is not None and k not in means}

    def _add_outputs(
        self, row: Batch, exact: list[Array], actual: list[Array], probed: list[Array]
    ) -> None:
        before = sum(distance.noise for distance in self.fidelity.outputs.values())
        self.fidelity.add(exact, actual, row.labels)
        self.probed.add(exact, probed, None)
        noise = sum(distance.noise for distance in self.fidelity.outputs.values()) - before
        self.kept.add(row, noise, sum(np.asarray(output).nbytes for output in exact))
        for name, metric in (self._options.model_debug_metrics or {}).items():
            self.model_means.add(name, metric(exact, actual))

    def _add_tensors(self, row: Batch, seen: Mapping[str, Array], probes: Probes) -> None:
        mask = row.feeds.get(self.anatomy.reference.padding_mask or "")
        self._padding = None if mask is None or mask.all() or not mask.any() else mask == 0
        self._turn = row.first_sample
        with np.errstate(invalid="ignore", over="ignore"):
            for layer, probe in probes.layers.items():
                if seen[probe.actual].size:
                    self._add_layer(layer, seen[probe.actual], seen[probe.alone], seen[probe.exact])
            for rounding, name in probes.ranges.items():
                if (values := self._unpadded(seen[name])).size:
                    self.ranges[rounding].add(values, self._axes[rounding.source], self._turn)

    def _add_layer(self, layer: Layer, raw: Array, alone: Array, exact: Array) -> None:
        tally, grid = self.layers[layer], layer.output and layer.output.grid
        error = raw.astype(np.float32)
        if grid:
            if grid.zero_point:
                error -= np.float32(grid.zero_point)
            error *= np.float32(grid.scale)
        error -= alone
        tally.errors.add(error)
        some, own = (self._thinned(self._unpadded(x), layer.result) for x in (alone, error))
        tally.own.add(some, own)
        if exact.shape == alone.shape:
            reference = self._thinned(self._unpadded(exact), layer.result)
            tally.accumulated.add(reference, some + own - reference)
        for name, metric in (self._options.layer_debug_metrics or {}).items():
            tally.means.add(name, metric(error))
        for name, compare in (self._options.layer_direct_compare_metrics or {}).items():
            if grid:
                shift = int8_shift(grid)
                codes = (raw.astype(np.int32) - shift).astype(f"i{raw.itemsize}")
                grid_arguments = np.float32(grid.scale), np.int32(grid.zero_point - shift)
                tally.means.add(name, compare(alone, codes, *grid_arguments))

    def _close_sample(self) -> None:
        options = self._options
        replaced = {
            *(options.layer_debug_metrics or ()),
            *(options.layer_direct_compare_metrics or ()),
        }
        for tally in self.layers.values():
            if tally.errors.count:
                for name, value in tally.errors.metrics().items():
                    if name not in replaced:
                        tally.means.add(name, value)
                tally.errors = Errors()

    def _unpadded(self, x: Array) -> Array:
        """Calibration passes over padding, so a range is not to blame for what it holds."""
        if self._padding is None or x.ndim != 3 or x.shape[:2] != self._padding.shape:
            return x
        return np.asarray(x[~self._padding][None])

    def _thinned(self, x: Array, value: ir.Value) -> Array:
        return thinned(x, self._axes[value], self._turn)


def int8_shift(grid: Grid) -> int:
    """What turns unsigned codes and their zero point into TFLite's signed ones."""
    return 0 if grid.lowest < 0 else 128 if grid.highest < 256 else 32768
