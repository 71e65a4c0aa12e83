"""Repair: finds the few layers that make a poor result's noise, and takes the cheapest remedies."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from eightfold.analysis.findings import Finding, the_few, with_rules
from eightfold.analysis.remedies import FLOAT, FLOAT_ACTIVATIONS, Remedy
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.config.resolution import Resolver
from eightfold.errors import ModelError, listing
from eightfold.graph.editing import name_of
from eightfold.graph.weights import Weights
from eightfold.plan import Origin
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO
from eightfold.repair.candidates import Candidates, Costs
from eightfold.repair.check import (
    POOR_DB,
    SAME_FUNCTION_DB,
    CannotRunError,
    Check,
    Checker,
    Measured,
    guilty_node,
    reconciled,
    refusal,
    size_warnings,
)

_log = logging.getLogger(__name__)

_ENOUGH_DB = 20.0  # Repair stops here: each further decibel costs ever more speed.
_AIM_DB = 23.0  # Noises add up only roughly, so layers are chosen with a margin.
_LEAST_CURE = 0.3  # A remedy must remove this share of the noise that its layers were blamed for.
_LEAST_BLAME = 0.1  # Of all the noise, for the remedies that may or may not help.
_HARMLESS_DB = 30.0  # A layer above this makes a tenth of the noise that `_ENOUGH_DB` allows.
_WORTH_FLOAT_WEIGHTS_DB = 3.0  # They take four times the bytes.
_MOST_ROUNDS = 4
_RANKING_ROWS = 2
_WIDEST_FALLBACK = 3  # In layers with weights, on each side of a node that cannot run.


@dataclass(frozen=True)
class Attempt:
    """One artifact that runs, with the config that made it and the repairs in that config."""

    artifact: Artifact
    config: QuantConfig
    measured: Measured
    repairs: tuple[str, ...] = ()

    @property
    def noise(self) -> float:
        """As a share of the signal."""
        return float(10 ** (-self.measured.decibels / 10))

    def is_below(self, decibels: float) -> bool:
        return self.measured.decibels < decibels


class Repair:
    """The search for one model. It changes only what `config` leaves to us."""

    def __init__(self, candidates: Candidates, checker: Checker, config: QuantConfig) -> None:
        self._candidates, self._checker, self._config = candidates, checker, config
        self._resolver = Resolver(config, {})
        self._chains = {chain[-1].path: chain for chain in candidates.source.layers}
        self._tried: set[tuple[Remedy, str]] = set()
        self._ranked: tuple[Attempt, list[Finding]] | None = None

    def run(self, artifact: Artifact) -> tuple[Artifact, QuantConfig, Check]:
        """Check the config's own artifact, and mend it if it needs that and the config allows."""
        best = self.best(artifact)
        self._checker.refuse_if_misread(best.artifact, best.measured)
        artifact, warnings = reconciled(best.artifact)
        if best.is_below(POOR_DB):
            warnings.append(self._why_poor(best))
        warnings += [*size_warnings(artifact, self._checker.source), *self._checker.notes]
        # The rules say it all, and a second repair could add to them.
        config = best.config.replace(repair=False) if best.repairs else best.config
        check = Check(best.measured.sqnr, self._checker.samples, best.repairs, tuple(warnings))
        return artifact, config, check

    def best(self, artifact: Artifact) -> Attempt:
        """The search alone, with no warnings."""
        try:
            best = Attempt(artifact, self._config, self._checker.measure(artifact))
        except CannotRunError as error:
            best = self._around_failure(artifact, error)
        return self._mended(best) if self._config.repair and best.is_below(POOR_DB) else best

    def _mended(self, best: Attempt) -> Attempt:
        for _ in range(_MOST_ROUNDS):
            culprits, before = self._culprits(best), best
            # Beside far larger noises, a cure for a small one could not be measured.
            leaders = [finding for finding in culprits if finding.score > _LEAST_BLAME]
            for remedy in self._candidates.remedies:
                best = self._try(best, dict.fromkeys(leaders, remedy))
                if best is not before:
                    break  # The blame has moved, so rank again.
            else:
                best = self._in_float(best, culprits)
            if best is before or not best.is_below(_ENOUGH_DB):
                break
        return self._without_passes(best) if best.is_below(POOR_DB) else best

    def _in_float(self, best: Attempt, culprits: Sequence[Finding]) -> Attempt:
        """Integer weights keep the file small, so they stay unless they are the trouble."""
        remedies = {
            x: FLOAT if x.weight_sqnr is not None and x.weight_sqnr < _AIM_DB else FLOAT_ACTIVATIONS
            for x in culprits
        }
        small = self._try(best, remedies)
        if not small.is_below(_ENOUGH_DB) or FLOAT_ACTIVATIONS not in remedies.values():
            return small
        plain = self._try(best, dict.fromkeys(culprits, FLOAT), again=True)
        # By SQNR, since a few decisions flip by chance.
        gained = (plain.measured.sqnr or 0) - (small.measured.sqnr or 0)
        return plain if gained > _WORTH_FLOAT_WEIGHTS_DB else small

    def _without_passes(self, best: Attempt) -> Attempt:
        """Where no few layers are to blame, the accuracy passes themselves may be."""
        repair = "The accuracy passes hurt this model, so the effort is 'fast'."
        plain = self._attempt(best, best.config.replace(effort="fast"), [repair])
        return plain if plain and plain.noise < (1 - _LEAST_CURE) * best.noise else best

    def _culprits(self, best: Attempt) -> list[Finding]:
        """The few layers that must be mended to reach the aim, those that cost least first."""
        findings = self._ranking(best)
        # Where decisions flip, every SQNR flatters as much as the whole file's does.
        harmless = _HARMLESS_DB + (best.measured.sqnr or 0) - best.measured.decibels
        few = [x for x in the_few(findings) if not x.rule and x.sqnr < harmless]
        costs = Costs(self._candidates.source, self._checker.rows[0])
        # Heavy noises do not add up, so the layers' own say how much there is to remove.
        total = max(best.noise, sum(10 ** (-finding.sqnr / 10) for finding in findings))
        left, needed = 1.0, []
        for finding in costs.by_harm_for_cost(few):
            if left * total > 10 ** (-_AIM_DB / 10):
                left -= finding.score
                needed.append(finding)
        return self._candidates.to_repair(needed)

    def _ranking(self, attempt: Attempt) -> list[Finding]:
        if self._ranked is None or self._ranked[0] is not attempt:
            rows = self._checker.rows[:_RANKING_ROWS]
            try:
                self._ranked = (
                    attempt,
                    self._candidates.rank(attempt.artifact, attempt.config, rows),
                )
            except ModelError as error:  # A failed measurement must not cost the user the file.
                _log.info("The layers could not be ranked. %s", error)
                self._ranked = attempt, []
        return self._ranked[1]

    def _try(self, best: Attempt, wishes: Mapping[Finding, Remedy], again: bool = False) -> Attempt:
        """`best` with those of the remedies that apply, if together they measurably help."""
        changes, repairs, blamed = [], [], 0.0
        for finding, remedy in wishes.items():
            option = finding.options.get(remedy)
            if option is None or option.at_best < _AIM_DB:
                continue
            rules = {path: setting for path, setting in option.rules.items() if self._is_ours(path)}
            is_new = again or (remedy, finding.name) not in self._tried
            if rules and is_new and self._is_allowed(remedy):
                self._tried.add((remedy, finding.name))
                changes.append(rules)
                repairs.append(f"{listing(rules)}: {remedy.action} ({finding.cause}).")
                blamed += finding.score
        tried = self._attempt(best, with_rules(best.config, changes), repairs) if changes else None
        return tried if tried and tried.noise < best.noise * (1 - _LEAST_CURE * blamed) else best

    def _attempt(self, base: Attempt, config: QuantConfig, repairs: list[str]) -> Attempt | None:
        if not self._candidates.quantizes_weights(config):
            return None
        artifact = self._candidates.build(config)
        try:
            measured = self._checker.measure(artifact)
        except CannotRunError:
            return None
        _log.info("Repair tried %s The file %s.", " ".join(repairs), measured)
        if measured.sqnr is None and base.measured.sqnr is not None:
            return None
        return Attempt(artifact, config, measured, (*base.repairs, *repairs))

    def _is_ours(self, path: str) -> bool:
        """Whether no rule of the user's governs the layer."""
        return self._resolver.resolve(self._chains[path]).origin is Origin.GLOBAL

    def _is_allowed(self, remedy: Remedy) -> bool:
        """Whether it replaces no quanter that the user chose, nor breaks `integer_io`."""
        config = self._config
        chosen = ((getattr(config, role), new) for role, new in remedy.quanters.items())
        is_free = all(old == AUTO or old is new is None for old, new in chosen)
        return is_free and (remedy.is_static or not self._stays_whole)

    @property
    def _stays_whole(self) -> bool:
        return self._config.integer_io or backend_named(self._config.target).target.integers_only

    def _around_failure(self, artifact: Artifact, error: CannotRunError) -> Attempt:
        """Keep ever more layers in float around the node that the runtime names."""
        graph, start = self._candidates.source, Attempt(artifact, self._config, Measured())
        guilty = guilty_node(graph.graph, error)
        may_fall_back = guilty and self._config.repair and self._is_allowed(FLOAT)
        for nodes in islice(_neighbourhoods(guilty), _WIDEST_FALLBACK) if may_fall_back else ():
            paths = dict.fromkeys(graph.scopes[name_of(node)][-1].path for node in nodes)
            config, ours = self._config.replace(), list(filter(self._is_ours, paths))
            config.add_layer_config(ours)
            repair = f"{listing(ours)}: float (the runtime could not run the file otherwise)."
            if ours and (attempt := self._attempt(start, config, [repair])):
                return attempt
        raise refusal(error, guilty)

    def _why_poor(self, best: Attempt) -> str:
        start = f"The file is poor: on its own calibration data it {best.measured}."
        if (exported := self._checker.float_graph_sqnr(best.artifact.backend)) < SAME_FUNCTION_DB:
            return (
                f"{start} Even before quantization, the float graph is only {exported:.1f} dB from "
                "your model in the target's runtime. Check that the model draws no random numbers "
                "at inference, and export it with a recent opset, or choose another target."
            )
        findings = self._ranking(best)
        if not (worst := the_few(findings)[:3]):
            names = f", though {listing(x.name for x in findings[:3])} lead" if findings else ""
            return (
                f'{start} No few layers make the noise{names}. Try effort="high", `tune`, or '
                "quantization-aware training."
            )
        first = worst[0]
        limits = {
            f"Its rule ({first.rule}) is the cause, and repair overrides no rule.": first.rule,
            "Repair is turned off.": not self._config.repair,
            "Repair keeps integer_io whole.": self._config.integer_io,
            "The target allows no float layer.": self._stays_whole,
            "Repair overrides no quanter that you chose.": not self._is_allowed(FLOAT),
        }
        limit = next((text for text, holds in limits.items() if holds), "Repair could not mend it.")
        return (
            f"{start} Most of the noise comes from {listing(x.name for x in worst)}. In "
            f"{first.name!r}: {first.diagnosis} {first.remedy} {limit}"
        )


def _neighbourhoods(node: ir.Node | None) -> Iterator[list[ir.Node]]:
    """The node; then with it all up to the next layers with weights on both sides; and so on."""
    found = edge = [node] if node else []
    while edge:
        yield list(found)
        waiting, edge = list(edge), []
        for current in waiting:
            for other in (*current.predecessors(), *current.successors()):
                if other not in found and other.graph is current.graph:
                    found = [*found, other]
                    (edge if Weights.of(other) else waiting).append(other)
