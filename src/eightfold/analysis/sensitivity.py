"""Sensitivity analysis: the noise at the model's output with only one layer quantized.

It uses successive halving: every layer is tried on one or two samples, and only the worst go on to
more.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.analysis.layer_map import LayerMap, QuantizedLayer
from eightfold.analysis.layer_statistics import LayerStatistics
from eightfold.analysis.metrics import is_numeric, row_sums
from eightfold.analysis.pairing import PairedConstant
from eightfold.analysis.prediction import Predict
from eightfold.analysis.reference_model import ReferenceModel
from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.pairs import QdqPair
from eightfold.graph.session import Session
from eightfold.progress import track

_FINALISTS = 3
_SUSPECTS = 3
_SECOND_ROUND_LAYERS = 8
_SECOND_ROUND_SAMPLES = 6
Quantizer = PairedConstant | QdqPair


@dataclass
class Sensitivity:
    """Noise at the output, relative to the signal there, with only one layer quantized.

    Attributes:
        parts: For the worst layers, the noise of the weights alone (`None`) and of each Q/DQ pair.
    """

    noise: float = 0
    samples: int = 0
    parts: dict[Quantizer | None, float] = field(default_factory=dict)


def measure_sensitivity(
    statistics: LayerStatistics, untouched: Predict, checkpoint: Callable[[], None]
) -> dict[QuantizedLayer, Sensitivity]:
    """`checkpoint` is called between runs, and may raise to stop the work."""
    halving = _SuccessiveHalving(statistics, untouched, checkpoint)
    layers = [layer for layer in statistics.layers if layer.constants or layer.pairs]
    count = len(halving.rows)
    halving.advance(layers, 2 if count >= 16 else 1)
    # One sample can miss a fault that only some samples show, but the statistics saw them all.
    suspects = sorted(layers, key=lambda layer: _local_sqnr(statistics, layer))[:_SUSPECTS]
    second = min(_SECOND_ROUND_SAMPLES, count)
    halving.advance([*halving.leaders(_SECOND_ROUND_LAYERS), *suspects], second)
    while behind := [
        x for x in halving.leaders(_FINALISTS) if halving.sensitivities[x].samples < count
    ]:
        halving.advance(behind, count)
    for layer in halving.leaders(_FINALISTS):
        halving.take_apart(layer, second)
    return halving.sensitivities


def _local_sqnr(statistics: LayerStatistics, layer: QuantizedLayer) -> float:
    pairs = (statistics.pairs[r].error.sqnr for r in layer.pairs if r.qparams)
    return min([statistics.layers[layer].own.sqnr, *pairs])


class _SuccessiveHalving:
    def __init__(
        self, statistics: LayerStatistics, untouched: Predict, checkpoint: Callable[[], None]
    ) -> None:
        self.rows, self._checkpoint = statistics.kept.rows(), checkpoint
        self._switched = SwitchedModel(statistics.layer_map)
        names = list(statistics.fidelity.outputs)
        self._collapsed = {
            names.index(name): distance.collapsed_slices()
            for name, distance in statistics.fidelity.headline.items()
        }
        exact = self._switched.with_only(())
        self._exact = [self._views(exact, row) for row in self.rows]
        signal = np.sum(
            [[_noise(x, np.zeros_like(x)) for x in views] for views in self._exact], axis=0
        )
        self._signal = np.where(signal > 0, signal, np.inf)
        self._file_noise = np.array(self._noises(untouched, range(len(self.rows))))
        self.sensitivities = {layer: Sensitivity() for layer in statistics.layers}
        self._noise: dict[QuantizedLayer, list[Array]] = {layer: [] for layer in statistics.layers}

    def leaders(self, count: int) -> list[QuantizedLayer]:
        tried = (layer for layer, sensitivity in self.sensitivities.items() if sensitivity.samples)
        return sorted(tried, key=lambda layer: -self.sensitivities[layer].noise)[:count]

    def advance(self, layers: Sequence[QuantizedLayer], samples: int) -> None:
        for layer in track(layers, "Ranking", len(layers)):
            noise = self._noise[layer]
            if len(noise) < samples:
                model = self._switched.with_only([*layer.constants, *layer.pairs])
                noise += self._noises(model, range(len(noise), samples))
                self.sensitivities[layer] = Sensitivity(self._estimate(noise), samples)

    def take_apart(self, layer: QuantizedLayer, samples: int) -> None:
        groups: dict[Quantizer | None, Sequence[Quantizer]] = {r: [r] for r in layer.pairs}
        if layer.constants:
            groups[None] = layer.constants
        sensitivity = self.sensitivities[layer]
        if len(groups) == 1:
            sensitivity.parts = dict.fromkeys(groups, sensitivity.noise)
            return
        for part, quantizers in groups.items():
            noises = self._noises(self._switched.with_only(quantizers), range(samples))
            sensitivity.parts[part] = self._estimate(noises)

    def _estimate(self, noises: list[Array]) -> float:
        """Some samples are far more sensitive than others, which the file's own noise shows."""
        seen, whole = self._file_noise[: len(noises)].sum(axis=0), self._file_noise.sum(axis=0)
        plain = np.full_like(seen, len(self.rows) / len(noises))
        factor = np.divide(whole, seen, plain, where=seen > 0)
        return float(np.max(np.sum(noises, axis=0) * factor / self._signal))

    def _noises(self, model: Predict, positions: range) -> list[Array]:
        noises = []
        for position in positions:
            pairs = zip(self._exact[position], self._views(model, self.rows[position]), strict=True)
            noises.append(np.array([_noise(exact, view) for exact, view in pairs]))
        return noises

    def _views(self, model: Predict, row: Batch) -> list[Array]:
        """Each headline output, and each collapsed slice, which the whole output would hide."""
        self._checkpoint()
        outputs = row.real_rows(model(row))
        views = [outputs[index] for index in self._collapsed if is_numeric(outputs[index])]
        for index, collapsed in self._collapsed.items():
            if collapsed:
                axis, positions = collapsed
                output = outputs[index]
                views.append(output.take(positions, axis, mode="clip") if output.size else output)
        return views


def _noise(exact: Array, actual: Array) -> float:
    """Values of another shape do not line up, so the error is then that of the length itself."""
    if actual.shape != exact.shape:
        change = (actual.size - exact.size) / max(actual.size, exact.size, 1)
        return _noise(exact, np.zeros_like(exact)) * (change**2 or 1)
    return float(row_sums(exact.reshape(1, -1), actual.reshape(1, -1))[1, 0])


class SwitchedModel:
    """The reference model with a switch on each quantizer, so that one session can try them all.

    A switch is an input with a default: a Q/DQ pair's flag, or the float weights themselves.
    """

    def __init__(self, layer_map: LayerMap) -> None:
        self._reference = reference = ReferenceModel(layer_map)
        switches: dict[Quantizer, ir.Value] = {
            c: v for c, v in reference.constants.items() if c.exact
        }
        owned = {pair for layer in layer_map.layers for pair in layer.pairs}
        for pair in layer_map.pairs:
            value = reference[pair.source]
            if pair in owned:
                switches[pair] = reference.editor.constant("is_quantized", np.array(False))
                value = self._switch(value, pair, switches[pair])
            reference.reroute(pair, value)
        model = reference.finish()
        self._names = {key: name_of(v) for key, v in switches.items() if v.uses()}
        model.graph.inputs.extend(switches[key] for key in self._names)
        model.ir_version = max(model.ir_version, 4)  # Older files cannot override a default.
        self._session = Session(model, lean=True)

    def with_only(self, quantizers: Iterable[Quantizer]) -> Callable[[Batch], list[Array]]:
        """The model with only these quantizers."""
        feeds = {
            self._names[each]: each.stored.values()
            if isinstance(each, PairedConstant)
            else np.array(True)
            for each in quantizers
            if each in self._names
        }
        return partial(self._run, feeds)

    def _run(self, switches: dict[str, Array], batch: Batch) -> list[Array]:
        return self._session(batch.feeds | switches)

    def _switch(self, value: ir.Value, pair: QdqPair, flag: ir.Value) -> ir.Value:
        editor, nodes = self._reference.editor, list[ir.Node]()

        def step(op_type: str, *inputs: ir.Value | float, count: int = 1) -> ir.Node:
            operands = [
                x if isinstance(x, ir.Value) else editor.constant("qparams", np.float32(x))
                for x in inputs
            ]
            nodes.append(editor.node(op_type, operands, "switched", count))
            editor.graph.remove(nodes[-1])
            return nodes[-1]

        def branch() -> ir.Graph:
            result = nodes[-1].outputs[0]
            result.dtype = ir.DataType.FLOAT
            graph = ir.Graph([], [result], nodes=nodes, name=name_of(result))
            nodes.clear()
            return graph

        if qparams := pair.qparams:
            # Plain arithmetic, which the runtime cannot mistake for something to fuse.
            clipped = step("Clip", value, qparams.low, qparams.high).outputs[0]
            steps = step("Round", step("Div", clipped, qparams.scale).outputs[0]).outputs[0]
            step("Mul", steps, qparams.scale)
        else:
            step("DequantizeLinear", *step("DynamicQuantizeLinear", value, count=3).outputs)
        rounded = branch()
        step("Identity", value)
        return editor.add("If", [flag], "switch", then_branch=rounded, else_branch=branch())
