"""Repair: the search for a poor file's few sensitive layers, and for their cheapest fixes."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import onnx_ir as ir

from eightfold.backends import backend_named
from eightfold.config.resolution import Resolver
from eightfold.errors import ModelError, listing
from eightfold.evaluate.check import failing_node, refusal
from eightfold.evaluate.checker import CannotRunError, Checker, Measured
from eightfold.evaluate.findings import Finding, Rules, main_sources, with_rules
from eightfold.evaluate.remedies import (
    DYNAMIC_RANGE,
    FLOAT,
    FLOAT_ACTIVATIONS,
    IN_INTEGERS,
    SMOOTHING,
    WIDE,
    Remedy,
)
from eightfold.evaluate.verdicts import LOSSY_DB, SAME_FUNCTION_DB
from eightfold.graph.editing import name_of
from eightfold.graph.weights import Weights
from eightfold.pipeline import Pipeline
from eightfold.placement.operators import has_frames
from eightfold.plan import Origin
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, PerToken
from eightfold.recipe import PLAIN, recipe_of
from eightfold.search.costs import Costs
from eightfold.search.loop import Attempt, Proposal, Search, rank_layers

_log = logging.getLogger(__name__)

_ENOUGH_DB = LOSSY_DB + 3  # Repair stops here: each further decibel costs ever more speed.
_AIM_DB = _ENOUGH_DB + 3  # Noises add up only roughly, so layers are chosen with a margin.
_LEAST_IMPROVEMENT = 0.3  # A fix must remove this much of its layers' share of the noise.
_LEAST_SHARE = 0.1  # Beside far larger noises, a fix for a smaller share could not be measured.
_HARMLESS_DB = _ENOUGH_DB + 10  # A layer above this makes a tenth of the noise that is allowed.
_WORTH_FLOAT_WEIGHTS_DB = (
    3.0  # Float weights take four times the bytes, so they must halve the noise.
)
_MOST_ROUNDS = 4
_WIDEST_FALLBACK = 3  # In layers with weights, on each side of a node that cannot run.
_MOST_BEFORE_TRAINING = 2  # With more ordinary noisy layers than this, QAT is left to fix them.

Checked = Attempt[Measured]
Proposals = Iterator[Proposal[Measured]]


@dataclass(frozen=True)
class GoodVerdict:
    """Repair's objective: a file that is safely above the threshold of "lossy".

    With `on_trial`, it builds each file without the held-out samples, and judges it on those.
    """

    pipeline: Pipeline
    checker: Checker
    on_trial: bool = False

    def attempt(self, proposal: Proposal[Measured]) -> Checked | None:
        config, pipeline = proposal.config, self.pipeline
        if not pipeline.quantizes_weights(config):
            return None
        # A config that uses no data has no trial build, so the file itself is measured.
        artifact = (self.on_trial and pipeline.build_trial(config)) or pipeline.build(config)
        try:
            measured = self.checker.measure(artifact, held_out=self.on_trial)
        except CannotRunError:
            return None
        _log.info("Tried %s Its worst: %s.", " ".join(proposal.changes), measured.judgement.worst)
        return Attempt(artifact, config, measured, proposal.changes)

    def is_met(self, attempt: Checked) -> bool:
        return attempt.measured.grade >= _ENOUGH_DB

    def rank(self, attempt: Checked) -> list[Finding]:
        rows = self.checker.calls_to_rank_on(attempt.measured, self.on_trial)
        try:
            return rank_layers(self.pipeline.source, attempt, rows)
        except ModelError as error:  # A failed measurement must not cost the user the file.
            _log.info("The layers could not be ranked. %s", error)
            return []


def is_comparable(tried: Checked, base: Checked) -> bool:
    """Whether `tried` has a verdict if `base` has."""
    return tried.measured.judgement.verdict is not None or base.measured.judgement.verdict is None


def repairs(config: QuantConfig) -> bool:
    return config.repair and not recipe_of(config).is_plain


class Repair:
    """Repair's search moves for one model. They never override a setting of the user's."""

    def __init__(self, objective: GoodVerdict, config: QuantConfig) -> None:
        self._pipeline, self._checker = objective.pipeline, objective.checker
        self._config, self._resolver = config, Resolver(config, {})
        self._chains = {chain[-1].path: chain for chain in self._pipeline.source.layers}
        self._target = backend_named(config.target).target
        self._tried: set[tuple[Remedy, str]] = set()
        self._search = Search(objective)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self._pipeline.source, self._checker.first_calls(1)[0], self._config.target)

    def first(self) -> Checked:
        """Build the config's file. If it cannot run, leave the layers at the failure in float."""
        artifact = self._pipeline.build(self._config)
        try:
            return Attempt(artifact, self._config, self._checker.measure(artifact))
        except CannotRunError as error:
            failed = Attempt(artifact, self._config, Measured())
            failing = failing_node(self._pipeline.source.graph, error)
            found = self._search.run(failed, [lambda: self._propose_float_at_failure(failing)])
            if found is failed:
                raise refusal(error, failing) from error
            return found

    def fix(self, start: Checked) -> Checked:
        if not (repairs(self._config) and start.measured.is_poor):
            return start
        return self._search.run(
            start, [self._fix_layers, self._widen_all, self._drop_passes, self._last_resort]
        )

    def _fix_layers(self) -> Proposals:
        """Each round ranks the layers, and takes the first remedy that helps, with float last."""
        trains = self._pipeline.reach.trains
        remedies = [x for x in IN_INTEGERS if not (trains and x in (DYNAMIC_RANGE, WIDE))]
        for _ in range(_MOST_ROUNDS):
            before = self._search.best
            sensitive = self._sensitive_layers(before)
            leaders = [finding for finding in sensitive if finding.score > _LEAST_SHARE]
            for remedy in remedies:
                yield from self._propose_remedies(before, dict.fromkeys(leaders, remedy))
                if self._search.best is not before:
                    break
            else:
                yield from self._propose_float_layers(before, sensitive)
            if self._search.best is before:
                return

    def _propose_float_layers(self, base: Checked, layers: Sequence[Finding]) -> Proposals:
        """Propose float activations for the layers, and float weights only where those help."""
        remedies = {
            x: FLOAT if x.weight_sqnr is not None and x.weight_sqnr < _AIM_DB else FLOAT_ACTIVATIONS
            for x in layers
        }
        yield from self._propose_remedies(base, remedies)
        if FLOAT_ACTIVATIONS not in remedies.values():
            return
        # Float weights are judged by SQNR, since a few predictions flip by chance.
        least = (self._search.best.measured.sqnr or 0) + _WORTH_FLOAT_WEIGHTS_DB
        self._tried -= {(FLOAT, finding.name) for finding in layers}
        yield from self._propose_remedies(base, dict.fromkeys(layers, FLOAT), least)

    def _widen_all(self) -> Proposals:
        """Where float is forbidden, propose 16 bits throughout, without the repairs so far."""
        best, forbids_float = self._search.best, not self._is_remedy_allowed(FLOAT)
        is_allowed = self._target.takes_16_bits and self._is_remedy_allowed(WIDE)
        if (
            best.measured.is_poor
            and forbids_float
            and is_allowed
            and not self._pipeline.reach.trains
        ):
            config = self._config.replace(activation=WIDE.quanters["activation"])
            change = f"Every layer: {WIDE.action}."
            yield _noise_cut(replace(best, changes=()), config, [change], share=1)

    def _drop_passes(self) -> Proposals:
        """Propose plain min-max, since noise spread over many layers may come from the passes."""
        best = self._search.best
        if best.measured.is_poor:
            change = f"The accuracy passes hurt this model, so the effort is {PLAIN.effort!r}."
            config = best.config.replace(effort=PLAIN.effort)
            yield _noise_cut(best, config, [change], share=1)

    def _last_resort(self) -> Proposals:
        """For a ruined file: twice as many layers in float each time, the most sensitive first.

        A lossy stream gets the same, since a ranking on single steps understates what builds up.
        """
        best = self._search.best
        is_needed = best.measured.is_ruined or (self._checker.is_streamed and best.measured.is_poor)
        if not is_needed or self._pipeline.reach.trains or not self._is_remedy_allowed(FLOAT):
            return
        if self._is_noise_from_rules(best) or self._float_graph_sqnr(best) < SAME_FUNCTION_DB:
            return

        def suffices(tried: Checked) -> bool:
            if best.measured.is_ruined:
                return is_comparable(tried, best) and not tried.measured.is_ruined
            return is_comparable(tried, best) and tried.measured.grade >= _ENOUGH_DB

        why = f"the file was {best.measured.judgement.verdict} otherwise"
        for config, change in self._float_fallback_configs(best):
            yield Proposal(config, (*best.changes, f"{change} ({why})."), suffices)
            if self._search.best is not best:
                return

    def _float_fallback_configs(self, best: Checked) -> Iterator[tuple[QuantConfig, str]]:
        findings = [finding for finding in self._search.ranking(best) if finding.options]
        counts = [2**power for power in range(len(findings).bit_length())]
        # A file must keep one layer in integers, so the least harmful ones are left out in turn.
        for count in sorted({*counts, *(max(len(findings) - left, 1) for left in (2, 1, 0))}):
            for remedy in (FLOAT_ACTIVATIONS, FLOAT):
                changes = [self._without_users(x.options[remedy].rules) for x in findings[:count]]
                if paths := dict.fromkeys(path for rules in changes for path in rules):
                    yield with_rules(best.config, changes), f"{listing(paths)}: {remedy.action}"
        yield best.config.replace(activation=None), f"Every layer: {FLOAT_ACTIVATIONS.action}"

    def _propose_float_at_failure(self, failing: ir.Node | None) -> Proposals:
        """Propose ever more float layers around the node that the runtime could not run."""
        if not (self._config.repair and self._is_remedy_allowed(FLOAT)):
            return
        failed, scopes = self._search.best, self._pipeline.source.scopes
        for nodes in islice(_growing_neighbourhoods(failing), _WIDEST_FALLBACK):
            paths = dict.fromkeys(scopes[name_of(node)][-1].path for node in nodes)
            free = [path for path in paths if not self._has_users_rule(path)]
            if free and self._search.best is failed:
                config = self._config.replace()
                config.add_layer_config(free)
                why = "the runtime could not run the file otherwise"
                yield Proposal(config, (f"{listing(free)}: float ({why}).",))

    def _sensitive_layers(self, best: Checked) -> list[Finding]:
        """The few layers that must be fixed to reach `_AIM_DB`, the cheapest first."""
        findings, measured = self._search.ranking(best), best.measured
        # If the file's grade is below its SQNR, each layer's SQNR is too optimistic by as much.
        harmless = _HARMLESS_DB + max((measured.sqnr or 0) - measured.grade, 0)
        few = [x for x in main_sources(findings) if not x.rule and x.sqnr < harmless]
        # Large noises do not add linearly, so take the file's or the layers' sum, if that is more.
        total = max(measured.noise, sum(10 ** (-finding.sqnr / 10) for finding in findings))
        left, needed = 1.0, []
        for finding in self.costs.by_harm_for_cost(few):
            if left * total > 10 ** (-_AIM_DB / 10):
                left -= finding.score
                needed.append(finding)
        faults = [finding for finding in needed if finding.cause != "rounding"]
        is_for_training = len(needed) - len(faults) > _MOST_BEFORE_TRAINING
        return faults if self._pipeline.reach.trains and is_for_training else needed

    def _propose_remedies(
        self, base: Checked, wishes: Mapping[Finding, Remedy], least_sqnr: float = -math.inf
    ) -> Proposals:
        """One proposal with all of the remedies that apply and are new, if any are."""
        rules, changes, share = [], [], 0.0
        for finding, remedy in wishes.items():
            option = finding.options.get(remedy)
            if option is None or option.at_best < _AIM_DB or (remedy, finding.name) in self._tried:
                continue
            if (own := self._without_users(option.rules)) and self._is_remedy_allowed(remedy):
                self._tried.add((remedy, finding.name))
                rules.append(own)
                changes.append(f"{listing(own)}: {remedy.action} ({finding.cause}).")
                share += finding.score
        if rules:
            yield _noise_cut(base, with_rules(base.config, rules), changes, share, least_sqnr)

    def layers_for_frames(self, best: Checked) -> Rules:
        """Rules with a range for each frame, for the 1-D convolutions that repair left in float."""
        source, is_static = self._pipeline.source, not self._target.takes_dynamic
        if is_static or self._pipeline.reach.trains or not self._is_remedy_allowed(DYNAMIC_RANGE):
            return {}
        resolver, rules = Resolver(best.config, source.scopes), {}
        for name in (name_of(node) for node in source.graph.all_nodes() if has_frames(node)):
            setting, weight = resolver(name).setting, self._config.weight
            if weight and not setting.activation:
                path = source.scopes[name][-1].path
                rules[path] = replace(setting, activation=PerToken(), weight=weight)
        return self._without_users(rules)

    def _has_users_rule(self, path: str) -> bool:
        return self._resolver.resolve(self._chains[path]).origin is not Origin.GLOBAL

    def _without_users(self, rules: Rules) -> Rules:
        """The rules for those layers that no rule of the user's governs."""
        return {path: x for path, x in rules.items() if not self._has_users_rule(path)}

    def _is_remedy_allowed(self, remedy: Remedy) -> bool:
        """Whether the remedy replaces no quanter that the user chose, and keeps `integer_io`."""
        if self._config.integer_io or self._target.integers_only:
            return remedy.is_static and self._keeps_user_quanters(remedy)
        # Identical samples would approve a smoothing that clips any other input.
        split = self._pipeline.calibration.split
        is_blind = remedy is SMOOTHING and split is not None and split.distinct == 1
        return self._keeps_user_quanters(remedy) and not is_blind

    def _keeps_user_quanters(self, remedy: Remedy) -> bool:
        chosen = ((getattr(self._config, role), new) for role, new in remedy.quanters.items())
        return all(old == AUTO or old is new is None for old, new in chosen)

    def is_users_doing(self, best: Checked) -> bool:
        """Whether a setting of the user's is why the file is poor, or why it was not fixed."""
        is_free = repairs(self._config) and self._keeps_user_quanters(FLOAT)
        if not is_free or self._is_noise_from_rules(best):
            return True
        # If one part of an output is worst, `integer_io` is no cause: parts share one scale anyway.
        worst = best.measured.judgement.worst
        return self._config.integer_io and not (
            self._target.integers_only or (worst and worst.part)
        )

    def _is_noise_from_rules(self, best: Checked) -> bool:
        findings = self._search.ranking(best) if self._config.rules else []
        return sum(finding.score for finding in findings if finding.rule) > _LEAST_IMPROVEMENT

    def _float_graph_sqnr(self, best: Checked) -> float:
        try:
            sqnr = self._checker.measure_run(
                self._checker.float_graph_in(best.artifact.backend)
            ).sqnr
        except ModelError:  # The runtime may refuse the float graph, and yet run the file.
            return math.inf
        return math.inf if sqnr is None else sqnr

    def advice(self, best: Checked) -> str:
        """Why a file is still poor, and what the user can do."""
        if recipe_of(self._config).is_plain:
            return (
                f"The effort {self._config.effort!r} runs no accuracy pass and no repair. Use the "
                "default effort."
            )
        if (exported := self._float_graph_sqnr(best)) < SAME_FUNCTION_DB:
            return (
                f"Even before quantization, the float graph is only {exported:.1f} dB from your "
                "model in the target's runtime. Check that the model draws no random numbers at "
                "inference, and export it with a recent opset, or choose another target."
            )
        findings = self._search.ranking(best)
        if not (worst := main_sources(findings)[:3]):
            names = f", though {listing(x.name for x in findings[:3])} lead" if findings else ""
            return (
                f'No few layers make the noise{names}. Try effort="high", `tune`, or '
                "quantization-aware training."
            )
        first = worst[0]
        # The file's config has repair's own rules too.
        is_users_rule = first.rule and any(str(x) in first.rule for x in self._config.rules)
        limits = (
            (is_users_rule, f"Its rule ({first.rule}) is the cause, and repair overrides no rule."),
            (not self._config.repair, "Repair is turned off."),
            (self._config.integer_io, "Repair keeps integer_io whole."),
            (self._target.integers_only, "The target allows no float layer."),
            (not self._keeps_user_quanters(FLOAT), "Repair overrides no quanter that you chose."),
        )
        limit = next((text for holds, text in limits if holds), "Repair could not fix it.")
        return (
            f"Most of the noise comes from {listing(x.name for x in worst)}. In "
            f"{first.name!r}: {first.diagnosis} {first.remedy} {limit}"
        )


def _noise_cut(
    base: Checked,
    config: QuantConfig,
    changes: Sequence[str],
    share: float,
    least_sqnr: float = -math.inf,
) -> Proposal[Measured]:
    """A proposal, accepted only if it removes enough of the noise `share` that it targets."""
    most = base.measured.noise * (1 - _LEAST_IMPROVEMENT * share)

    def accepts(tried: Checked) -> bool:
        is_better = tried.measured.noise < most and (tried.measured.sqnr or 0) > least_sqnr
        return is_better and is_comparable(tried, base)

    return Proposal(config, (*base.changes, *changes), accepts)


def _growing_neighbourhoods(node: ir.Node | None) -> Iterator[list[ir.Node]]:
    """Yield growing sets of nodes around `node`, each out to the next layers with weights."""
    found = edge = [node] if node else []
    while edge:
        yield list(found)
        waiting, edge = list(edge), []
        for current in waiting:
            for other in (*current.predecessors(), *current.successors()):
                if other not in found and other.graph is current.graph:
                    found = [*found, other]
                    (edge if Weights.of(other) else waiting).append(other)
