"""Ranks layers by their share of the output noise, each with its cause and the config to fix it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import decibels
from eightfold.config.resolution import Resolver
from eightfold.config.rules import SingleLayerConfig
from eightfold.evaluate.diagnosis import (
    Cause,
    cause_in_range,
    cause_in_weights,
    narrowing_by_mse,
    narrowing_by_smoothing,
)
from eightfold.evaluate.layer_map import QuantizedLayer
from eightfold.evaluate.layer_statistics import LayerStatistics
from eightfold.evaluate.remedies import (
    DYNAMIC_RANGE,
    FLOAT,
    FLOAT_ACTIVATIONS,
    MSE_RANGE,
    NO_SMOOTHING,
    SMOOTHING,
    WIDE,
    Remedy,
)
from eightfold.evaluate.sensitivity import Sensitivity
from eightfold.evaluate.verdicts import LOSSY_DB, RUINED_DB
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.pairs import QdqPair
from eightfold.placement.operators import Role, operator_for
from eightfold.rewrites.base import rewrites_of
from eightfold.rewrites.smoothing import ScaleInputs

if TYPE_CHECKING:
    from eightfold.quant_config import QuantConfig

# A setting that is plainly wrong raises an alarm unless the output is as good as exact.
_ALARM_IF_MAIN_FAULT = 60.0
_MAIN_NOISE_SHARE = 0.3
_LEAST_NOISE_SHARE = 0.1  # A sensitive layer has at least this share of the remaining noise.
_LEAST_NARROWING = 2.0  # A remedy must halve the scale, gaining one bit, to be worth a trial.
_NEGLIGIBLE = 1e-3  # A layer with less than this share of all the noise is ignored.

_LOSSLESS = Cause("none", "It adds no rounding of its own.", "Nothing to change.")

Rules = Mapping[str, SingleLayerConfig]


@dataclass(frozen=True)
class Option:
    """A remedy as settings by layer, and the best SQNR in dB that it could give the layer."""

    rules: Rules
    at_best: float = math.inf


@dataclass(frozen=True)
class Finding:
    """One layer of the sensitivity ranking, with its diagnosis and its fix.

    Attributes:
        score: Its share of the noise that all the layers add to the output, from 0 to 1.
        sqnr: The output's SQNR with only this layer quantized, in dB.
        weight_sqnr: The same for its weights alone. Measured for the worst layers only.
        activation_sqnr: The same for its ranges alone.
        samples: How many samples these figures come from.
        alarm: Whether it does real harm, as no layer of a healthy model does.
        cause: A short label for the `diagnosis`.
        remedy: In words, the change that `rules` makes.
        rules: The settings that fix it, by layer.
        options: Each remedy that could help it.
        rule: The user's rule that governs it, if any.
        float_layers: The layers to keep in float so that none of its quantizers is left.
        weighted_layers: All the model's layers that have integer weights.
    """

    name: str
    op_type: str
    score: float
    sqnr: float
    weight_sqnr: float | None
    activation_sqnr: float | None
    samples: int
    alarm: bool
    cause: str
    diagnosis: str
    remedy: str
    rules: Rules = field(repr=False, hash=False)
    float_layers: tuple[str, ...] = field(repr=False)
    options: Mapping[Remedy, Option] = field(repr=False, compare=False)
    rule: str | None = field(repr=False)
    _base: QuantConfig = field(repr=False, compare=False)
    weighted_layers: frozenset[str] = field(repr=False, compare=False)

    @property
    def config(self) -> QuantConfig:
        """The model's config with the change made, for `quantize`."""
        return with_fixes(self._base, [self])

    def to_dict(self) -> dict[str, Any]:
        shown = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return shown | {"rules": {name: str(setting) for name, setting in self.rules.items()}}


def with_rules(config: QuantConfig, changes: Iterable[Rules]) -> QuantConfig:
    """A copy of `config` with more rules. Where changes disagree on a layer, the first wins."""
    config, merged = config.replace(), dict[str, SingleLayerConfig]()
    for rules in changes:
        merged |= {name: setting for name, setting in rules.items() if name not in merged}
    for name, setting in merged.items():
        config.add_layer_config(name, setting.activation, setting.weight, inputs=setting.inputs)
    return config


def with_fixes(config: QuantConfig, findings: Sequence[Finding]) -> QuantConfig:
    """`config` with the findings' rules, keeping weights quantized if all would become float."""
    changes = [finding.rules for finding in findings]
    in_float = {name for rules in changes for name, x in rules.items() if x.weight is None}
    if findings and in_float >= findings[0].weighted_layers:
        changes = [
            {name: replace(x, weight=x.weight or config.weight) for name, x in rules.items()}
            for rules in changes
        ]
    return with_rules(config, changes)


def findings_of(
    statistics: LayerStatistics,
    sensitivities: Mapping[QuantizedLayer, Sensitivity],
    base: QuantConfig,
) -> list[Finding]:
    total = sum(sensitivity.noise for sensitivity in sensitivities.values()) or 1.0
    advisor = _Advisor(statistics, base)
    weighted = advisor.paths_of(layer.nodes[0] for layer in statistics.layers if layer.weights)
    findings, unexplained = [], 1.0
    for layer, sensitivity in sorted(sensitivities.items(), key=lambda item: -item[1].noise):
        cause, worst = _diagnose_layer(statistics, layer, sensitivity)
        share, sqnr = sensitivity.noise / total, decibels(1, sensitivity.noise)
        is_main_fault = cause.is_abnormal and share > _MAIN_NOISE_SHARE * unexplained
        limit = RUINED_DB if cause.kind == "rounding" else LOSSY_DB
        alarm = sqnr < (_ALARM_IF_MAIN_FAULT if is_main_fault else limit)
        unexplained -= share if alarm else 0  # A large fault must not hide a smaller one.
        in_pairs = [noise for part, noise in sensitivity.parts.items() if part]
        options = {} if cause is _LOSSLESS else advisor.options(layer, sensitivity, cause, worst)
        rules = {} if cause is _LOSSLESS else advisor.rules(layer, cause.fix, worst)
        remedy, rules = advisor.accepted(cause, rules, options)
        findings.append(
            Finding(
                layer.name,
                layer.op_type,
                share,
                sqnr,
                decibels(1, sensitivity.parts[None]) if None in sensitivity.parts else None,
                decibels(1, sum(in_pairs)) if in_pairs else None,
                sensitivity.samples,
                alarm,
                cause.kind,
                cause.diagnosis,
                remedy,
                rules,
                advisor.float_layers(layer),
                options,
                advisor.rule_of(layer, worst),
                base,
                weighted,
            )
        )
    return findings


def _is_narrow(pair: QdqPair) -> bool:
    return pair.qparams is not None and np.dtype(pair.qparams.dtype).itemsize == 1


def _has_float_rule(rules: Rules) -> bool:
    return any(x.activation is None or x.weight is None for x in rules.values())


def _diagnose_layer(
    statistics: LayerStatistics, layer: QuantizedLayer, sensitivity: Sensitivity
) -> tuple[Cause, QdqPair | None]:
    """The cause of a layer's largest noise, and the Q/DQ pair responsible unless weights are."""
    weights = statistics.layers[layer].weights
    harm: dict[Any, float] = sensitivity.parts
    if not harm:  # With no measurement at the output, pick the part with the lowest local SQNR.
        harm = {
            pair: -statistics.pairs[pair].error.sqnr if pair.qparams else -40
            for pair in layer.pairs
        }
        if layer.constants:
            harm[None] = -(weights.sqnr if weights and weights.sqnr is not None else 200)
    if not harm:
        return _LOSSLESS, None
    if worst := max(harm, key=harm.__getitem__):
        return cause_in_range(statistics, layer, worst), worst
    return cause_in_weights(weights), None


class _Advisor:
    """Turns a cause into rules. Rules govern inputs, so a range changes through its consumers."""

    def __init__(self, statistics: LayerStatistics, base: QuantConfig) -> None:
        self._statistics, self._layer_map = statistics, statistics.layer_map
        self._resolver = Resolver(base, self._layer_map.float_graph.scopes)
        artifact = self._layer_map.artifact
        smoothed = (x for x in rewrites_of(artifact.as_qdq()) if isinstance(x, ScaleInputs))
        self._smoothed = {name: each.readers for each in smoothed for name in each.readers}
        self._takes_dynamic = artifact.backend.target.takes_dynamic
        self._takes_16_bits = artifact.backend.target.takes_16_bits
        self._integers_only = artifact.backend.target.integers_only

    def accepted(
        self, cause: Cause, rules: Rules, options: Mapping[Remedy, Option]
    ) -> tuple[str, Rules]:
        """The cause's remedy and rules, or an all-integer fix if the target has no float."""
        if not (self._integers_only and _has_float_rule(rules)):
            return cause.remedy, rules
        if SMOOTHING in options and (smoothing := options[SMOOTHING].rules):
            return f"Give the layers that read it {SMOOTHING.action}.", smoothing
        if WIDE in options:
            return f"Give it and the layers around it {WIDE.action}.", options[WIDE].rules
        if cause.kind == "outlier channel":
            return "If that is the model's input, export the model to take it standardized.", {}
        if cause.kind == "unlike ranges":
            return "Export the model with each of the Concat's inputs as a tensor of its own.", {}
        return 'Try effort "high", or quantization-aware training.', {}

    def rules(self, layer: QuantizedLayer, remedy: Remedy, worst: QdqPair | None) -> Rules:
        float_nodes = self._float_nodes_for(worst) if worst else []
        if remedy.leaves_integers:
            return self._rules_with(float_nodes or layer.nodes[:1], remedy)
        if worst is None or self._layer_map.rule_of(worst):
            return self._rules_with(layer.nodes[:1], remedy)
        # Only the global setting reaches a range that no quantized layer reads.
        consumers = list(self._consumers(worst, computing=True))
        return self._rules_with(consumers, remedy) or self._rules_with(float_nodes, FLOAT)

    def options(
        self, layer: QuantizedLayer, sensitivity: Sensitivity, cause: Cause, worst: QdqPair | None
    ) -> dict[Remedy, Option]:
        consumers = list(self._consumers(worst, computing=True)) if worst else []
        family = self._smoothed.get(name_of((consumers or layer.nodes)[0]), [])
        options = {
            x: Option(self._rules_with(self._float_nodes_for_layer(layer), x))
            for x in (FLOAT_ACTIVATIONS, FLOAT)
        }
        if worst and consumers and (seen := self._statistics.pairs.get(worst)):
            # A dynamic convolution is slower than a float one.
            are_products = all(node.op_type in ("Gemm", "MatMul") for node in consumers)
            # An integer input is quantized before any smoothing scale could be applied.
            is_given = self._integers_only and self._layer_map.is_input(worst)
            narrowings = {
                MSE_RANGE: narrowing_by_mse(seen),
                SMOOTHING: 1 if family or is_given else narrowing_by_smoothing(seen),
                DYNAMIC_RANGE: math.inf if are_products and self._takes_dynamic else 1,
            }
            own = sensitivity.parts.get(worst, sensitivity.noise)
            for remedy, times in narrowings.items():
                # Smoothing scales even out the weights as well.
                fixed = (worst, None) if remedy is SMOOTHING else (worst,)
                left = sum(x for part, x in sensitivity.parts.items() if part not in fixed)
                if times > _LEAST_NARROWING:
                    at_best = decibels(1, left + own / times**2)
                    options[remedy] = Option(self._rules_with(consumers, remedy), at_best)
        if self._takes_16_bits and (narrow := [x for x in layer.pairs if _is_narrow(x)]):
            # Both the maker and the readers of a tensor must be wide, or it is rounded between.
            nodes = [x for pair in narrow for x in self._nodes_around(pair)]
            options[WIDE] = Option(self._rules_with([layer.nodes[0], *nodes], WIDE))
        if cause.fix.is_static and (worst is None or consumers):
            options[cause.fix] = Option(self.rules(layer, cause.fix, worst))
        if family:
            options[NO_SMOOTHING] = Option(self._rules_with(family, NO_SMOOTHING))
        return options

    def rule_of(self, layer: QuantizedLayer, worst: QdqPair | None) -> str | None:
        own = self._resolver(self._layer_map.float_name(layer.nodes[0]))
        return (worst and self._layer_map.rule_of(worst)) or (own.rule if own.layer else None)

    def paths_of(self, nodes: Iterable[ir.Node]) -> frozenset[str]:
        return frozenset(self._rules_with(nodes, FLOAT))

    def float_layers(self, layer: QuantizedLayer) -> tuple[str, ...]:
        return tuple(self._rules_with(self._float_nodes_for_layer(layer), FLOAT))

    def _float_nodes_for_layer(self, layer: QuantizedLayer) -> list[ir.Node]:
        """The nodes that must all be float for none of a layer's quantizers to be left."""
        return [layer.nodes[0], *(x for pair in layer.pairs for x in self._float_nodes_for(pair))]

    def _rules_with(self, nodes: Iterable[ir.Node | str], remedy: Remedy) -> Rules:
        names = (x if isinstance(x, str) else self._layer_map.float_name(x) for x in nodes)
        quanters: Any = {"inputs": None, **remedy.quanters} if remedy is FLOAT else remedy.quanters
        return {
            scope.path: replace(self._resolver(name).setting, **quanters)
            for name in names
            for scope in self._layer_map.float_graph.scopes.get(name, ())[-1:]
        }

    def _float_nodes_for(self, pair: QdqPair) -> list[ir.Node]:
        """The nodes that must all be float for a tensor to stay unquantized."""
        layer_map = self._layer_map
        for join in pair.readers:
            shared = layer_map.pairs_after(join.outputs[0]) if join.op_type == "Concat" else []
            if shared and shared[0].qparams == pair.qparams:
                return self._float_nodes_for(shared[0])
        producer = layer_map.layer_of.get(pair.source.producer())
        is_own = producer and producer.output and not layer_map.is_input(producer.output)
        needs_codes = is_own and producer and producer.op_type not in ("Gemm", "MatMul")
        return [*(producer.nodes[:1] if producer and needs_codes else ()), *self._consumers(pair)]

    def _nodes_around(self, pair: QdqPair) -> list[ir.Node]:
        maker = self._layer_map.layer_of.get(pair.source.producer())
        return [*(maker.nodes[:1] if maker else ()), *self._float_nodes_for(pair)]

    def _consumers(self, pair: QdqPair, computing: bool = False) -> Iterator[ir.Node]:
        """The quantized layers that read a Q/DQ pair, looking through data-movement operators."""
        for node in pair.readers:
            if (layer := self._layer_map.layer_of.get(node)) is None:
                continue
            is_moving = operator_for(node).role is Role.PASSES or node is not layer.nodes[0]
            onward = [pair for value in node.outputs for pair in self._layer_map.pairs_after(value)]
            if is_moving:
                for after in onward:
                    yield from self._consumers(after, computing)
            if not (is_moving and (onward or computing)):
                yield layer.nodes[0]


def main_sources(findings: Iterable[Finding]) -> list[Finding]:
    """The most sensitive layers: the top findings that each have a large share of the noise."""
    left, few = 1.0, []
    for finding in findings:
        if finding.score <= max(_LEAST_NOISE_SHARE * left, _NEGLIGIBLE):
            break
        left -= finding.score
        few.append(finding)
    return few
