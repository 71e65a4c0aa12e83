"""Repair: finds the few layers that make a poor result's noise, and takes the cheapest remedies."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import onnx_ir as ir

from eightfold.analysis.findings import Finding, Rules, the_few, with_rules
from eightfold.analysis.remedies import CHANNEL_GAINS, FLOAT, FLOAT_ACTIVATIONS, Remedy
from eightfold.analysis.verdicts import LOSSY_DB, SAME_FUNCTION_DB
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
from eightfold.repair.check import guilty_node, refusal
from eightfold.repair.checker import CannotRunError, Checker, Measured

_log = logging.getLogger(__name__)

_ENOUGH_DB = LOSSY_DB + 3  # Repair stops here: each further decibel costs ever more speed.
_AIM_DB = _ENOUGH_DB + 3  # Noises add up only roughly, so layers are chosen with a margin.
_LEAST_CURE = 0.3  # A remedy must remove this share of the noise that its layers were blamed for.
_LEAST_BLAME = 0.1  # Of all the noise, for the remedies that may or may not help.
_HARMLESS_DB = _ENOUGH_DB + 10  # A layer above this makes a tenth of the noise that is allowed.
_WORTH_FLOAT_WEIGHTS_DB = 3.0  # They take four times the bytes.
_MOST_ROUNDS = 4
_WIDEST_FALLBACK = 3  # In layers with weights, on each side of a node that cannot run.


@dataclass(frozen=True)
class Attempt:
    """One artifact that runs, with the config that made it and the repairs in that config."""

    artifact: Artifact
    config: QuantConfig
    measured: Measured
    repairs: tuple[str, ...] = ()

    @property
    def grade(self) -> float:
        return self.measured.judgement.grade

    @property
    def noise(self) -> float:
        """As a share of the signal."""
        return float(10 ** (-max(self.grade, -200) / 10))

    @property
    def is_ruined(self) -> bool:
        return self.measured.judgement.verdict == "ruined"

    def is_below(self, decibels: float) -> bool:
        return self.grade < decibels


class Repair:
    """The search for one model. It changes only what `config` leaves to us.

    With `on_trial`, it builds each file without the held-out samples, and judges it on those.
    """

    def __init__(
        self, candidates: Candidates, checker: Checker, config: QuantConfig, on_trial: bool = False
    ) -> None:
        self._candidates, self._checker, self._config = candidates, checker, config
        self._on_trial, self._resolver = on_trial, Resolver(config, {})
        self._chains = {chain[-1].path: chain for chain in candidates.source.layers}
        self._tried: set[tuple[Remedy, str]] = set()
        self._ranked: tuple[Attempt, list[Finding]] | None = None

    @property
    def is_on(self) -> bool:
        return self._config.repair and self._config.effort != "fast"

    def first(self) -> Attempt:
        """The config's own file, or the nearest to it that runs."""
        artifact = self._candidates.build(self._config)
        try:
            return Attempt(artifact, self._config, self._checker.measure(artifact))
        except CannotRunError as error:
            return self._around_failure(artifact, error)

    def mend(self, best: Attempt) -> Attempt:
        if not (self.is_on and best.measured.judgement.is_poor):
            return best
        best = self._mended(best)
        return self._unruined(best) if best.is_ruined and self._candidates.is_final else best

    def attempt(self, base: Attempt, config: QuantConfig, repairs: Sequence[str]) -> Attempt | None:
        """The file of another config, if there is one that runs and can be judged as `base` was."""
        if not self._candidates.quantizes_weights(config):
            return None
        build = self._candidates.build_trial if self._on_trial else self._candidates.build
        # A config that fits nothing to the data has no trial: the file itself has not seen it.
        artifact = build(config) or self._candidates.build(config)
        try:
            measured = self._checker.measure(artifact, held_out=self._on_trial)
        except CannotRunError:
            return None
        _log.info("Tried %s Its worst: %s.", " ".join(repairs), measured.judgement.worst)
        if measured.judgement.verdict is None and base.measured.judgement.verdict is not None:
            return None
        return Attempt(artifact, config, measured, (*base.repairs, *repairs))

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
        return self._without_passes(best) if best.measured.judgement.is_poor else best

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
        plain = self.attempt(best, best.config.replace(effort="fast"), [repair])
        return plain if plain and plain.noise < (1 - _LEAST_CURE) * best.noise else best

    def _unruined(self, best: Attempt) -> Attempt:
        """The last resort: twice as many layers in float each time, the most harmful first."""
        if not self._is_allowed(FLOAT) or self._blames_a_rule(best) or self._is_misexported(best):
            return best
        for config, repair in self._ever_more_in_float(best):
            tried = self.attempt(best, config, [f"{repair} (the file was ruined otherwise)."])
            if tried and not tried.is_ruined:
                return tried
        return best

    def _ever_more_in_float(self, best: Attempt) -> Iterator[tuple[QuantConfig, str]]:
        findings = [finding for finding in self._ranking(best) if finding.options]
        counts = [2**power for power in range(len(findings).bit_length())]
        # A file must keep one layer in integers, so the least harmful ones are left out in turn.
        for count in sorted({*counts, *(max(len(findings) - left, 1) for left in (2, 1, 0))}):
            for remedy in (FLOAT_ACTIVATIONS, FLOAT):
                changes = [self._ours_of(x.options[remedy].rules) for x in findings[:count]]
                if paths := dict.fromkeys(path for rules in changes for path in rules):
                    yield with_rules(best.config, changes), f"{listing(paths)}: {remedy.action}"
        yield best.config.replace(activation=None), f"Every layer: {FLOAT_ACTIVATIONS.action}"

    def _culprits(self, best: Attempt) -> list[Finding]:
        """The few layers that must be mended to reach the aim, those that cost least first."""
        findings = self._ranking(best)
        # Where the judge finds more harm than the file's SQNR shows, so it would in each layer.
        harmless = _HARMLESS_DB + max((best.measured.sqnr or 0) - best.grade, 0)
        few = [x for x in the_few(findings) if not x.rule and x.sqnr < harmless]
        costs = Costs(self._candidates.source, self._checker.first_calls(1)[0])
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
            rows = self._checker.telling_calls(attempt.measured, self._on_trial)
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
            rules = self._ours_of(option.rules)
            is_new = again or (remedy, finding.name) not in self._tried
            if rules and is_new and self._is_allowed(remedy):
                self._tried.add((remedy, finding.name))
                changes.append(rules)
                repairs.append(f"{listing(rules)}: {remedy.action} ({finding.cause}).")
                blamed += finding.score
        tried = self.attempt(best, with_rules(best.config, changes), repairs) if changes else None
        return tried if tried and tried.noise < best.noise * (1 - _LEAST_CURE * blamed) else best

    def _is_ours(self, path: str) -> bool:
        """Whether no rule of the user's governs the layer."""
        return self._resolver.resolve(self._chains[path]).origin is Origin.GLOBAL

    def _ours_of(self, rules: Rules) -> Rules:
        return {path: setting for path, setting in rules.items() if self._is_ours(path)}

    def _is_allowed(self, remedy: Remedy) -> bool:
        """Whether it replaces no quanter that the user chose, nor breaks `integer_io`."""
        # Samples that are all alike would approve gains that clip whatever else comes.
        split = self._candidates.calibration.split
        is_blind = remedy is CHANNEL_GAINS and split is not None and split.distinct == 1
        if self._stays_whole:
            return remedy.is_static and self._is_free(remedy)
        return self._is_free(remedy) and not is_blind

    def _is_free(self, remedy: Remedy) -> bool:
        chosen = ((getattr(self._config, role), new) for role, new in remedy.quanters.items())
        return all(old == AUTO or old is new is None for old, new in chosen)

    @property
    def _integers_only(self) -> bool:
        return backend_named(self._config.target).target.integers_only

    @property
    def _stays_whole(self) -> bool:
        return self._config.integer_io or self._integers_only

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
            if ours and (attempt := self.attempt(start, config, [repair])):
                return attempt
        raise refusal(error, guilty)

    def is_users_doing(self, best: Attempt) -> bool:
        """Whether a setting of the user's is why the file is poor, or why it was not mended."""
        if not (self.is_on and self._is_free(FLOAT)) or self._blames_a_rule(best):
            return True
        # No setting could keep unlike parts apart in one tensor of codes.
        worst = best.measured.judgement.worst
        return self._config.integer_io and not (self._integers_only or (worst and worst.part))

    def _blames_a_rule(self, best: Attempt) -> bool:
        findings = self._ranking(best) if self._config.rules else []
        return sum(finding.score for finding in findings if finding.rule) > _LEAST_CURE

    def _is_misexported(self, best: Attempt) -> bool:
        return self._float_graph_sqnr(best) < SAME_FUNCTION_DB

    def _float_graph_sqnr(self, best: Attempt) -> float:
        sqnr = self._checker.measure_run(self._checker.float_graph_in(best.artifact.backend)).sqnr
        return math.inf if sqnr is None else sqnr

    def advice(self, best: Attempt) -> str:
        """Why a file is still poor, and what the user can do."""
        if self._config.effort == "fast":
            return "The effort 'fast' runs no accuracy pass and no repair. Use the default effort."
        if (exported := self._float_graph_sqnr(best)) < SAME_FUNCTION_DB:
            return (
                f"Even before quantization, the float graph is only {exported:.1f} dB from your "
                "model in the target's runtime. Check that the model draws no random numbers at "
                "inference, and export it with a recent opset, or choose another target."
            )
        findings = self._ranking(best)
        if not (worst := the_few(findings)[:3]):
            names = f", though {listing(x.name for x in findings[:3])} lead" if findings else ""
            return (
                f'No few layers make the noise{names}. Try effort="high", `tune`, or '
                "quantization-aware training."
            )
        first = worst[0]
        limits = (
            (first.rule, f"Its rule ({first.rule}) is the cause, and repair overrides no rule."),
            (not self._config.repair, "Repair is turned off."),
            (self._config.integer_io, "Repair keeps integer_io whole."),
            (self._integers_only, "The target allows no float layer."),
            (not self._is_free(FLOAT), "Repair overrides no quanter that you chose."),
        )
        limit = next((text for holds, text in limits if holds), "Repair could not mend it.")
        return (
            f"Most of the noise comes from {listing(x.name for x in worst)}. In "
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
