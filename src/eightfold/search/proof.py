"""Validates a config on held-out samples, and drops the accuracy passes that overfit.

The file that ships is calibrated on all the data, so none is left to judge it fairly. Its *trial*
is the same config calibrated without a quarter of the samples, and is judged on that quarter.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from eightfold.backends.base import Artifact
from eightfold.errors import listing
from eightfold.evaluate.check import Check, Evidence, checked
from eightfold.evaluate.checker import CannotRunError, Checker, Measured
from eightfold.graph.editing import name_of
from eightfold.pipeline import Pipeline
from eightfold.placement.probabilities import has_uncapped_logits
from eightfold.plan import FASTER_IN_FLOAT
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, MinMax
from eightfold.recipe import PLAIN, Recipe, recipe_of
from eightfold.search.loop import Attempt, Proposal, Search
from eightfold.search.repair import Checked, GoodVerdict, Proposals, Repair, is_comparable, repairs
from eightfold.search.speed import with_judged_attention, with_ranges_by_frame

# The passes beat min-max on the data that they fit. If the trial is within this gap of the file
# that saw the held-out samples too, that lead has carried over, and no min-max file is built.
_GAP_DB = 2.0
_TOLERANCE_DB = 0.5  # The lead that plain min-max needs for the accuracy passes to be dropped.
_WIDE_TYPES = (ir.DataType.INT16, ir.DataType.UINT16)
TAKE_ANYWAY = "To get it anyway, take this error's `result`, or turn repair off (--no-repair)."
_MORE_DATA = (
    "It is better on the samples that set its ranges, so those are too narrow for new ones. "
    "Calibrate on more samples, drawn from all that the model will meet."
)


@dataclass(frozen=True)
class Outcome:
    """A quantized file with its config and check, and the reason to refuse the file, if any."""

    artifact: Artifact
    config: QuantConfig
    check: Check
    refusal: str | None


class Proof:
    """Makes the file of one config: builds it, repairs it, and tries it on held-out samples."""

    def __init__(self, pipeline: Pipeline, checker: Checker, config: QuantConfig) -> None:
        self._pipeline, self._checker, self._config = pipeline, checker, config
        self._shipped, self._held_out = (GoodVerdict(pipeline, checker, x) for x in (False, True))
        self._repair = Repair(self._shipped, config)
        self._trial_repair = Repair(self._held_out, config)

    def outcome(self) -> Outcome:
        best, trial = self.best()
        self._checker.refuse_if_misread(best.artifact, best.measured)
        evidence = Evidence(best.measured, trial.measured if trial else None)
        repair, worst, advice = self._repair, best, ""
        if trial and evidence.worst is trial.measured:
            repair, worst = self._trial_repair, trial
            advice = (
                f"{_MORE_DATA} {repair.advice(trial)}" if trial.measured.is_ruined else _MORE_DATA
            )
        elif best.measured.is_poor:
            advice = repair.advice(best)
        artifact, check = checked(best.artifact, self._checker, evidence, advice, best.changes)
        check = replace(check, warnings=(*check.warnings, *self._unasked_wide_ends(artifact)))
        is_refused = worst.measured.is_ruined and not repair.is_users_doing(worst)
        # The config's rules now hold every repair, and repairing it again could add more.
        config = best.config.replace(repair=False) if best.changes else best.config
        refusal = f"{evidence.warning()} {advice}" if is_refused else None
        return Outcome(artifact, config, check, refusal)

    def _unasked_wide_ends(self, artifact: Artifact) -> Iterator[str]:
        """A warning if inputs or outputs have 16 bits that the user's config does not ask for."""
        graph, config = artifact.as_qdq().graph, self._config
        ends = [name_of(x) for x in (*graph.inputs, *graph.outputs) if x.dtype in _WIDE_TYPES]
        asked = (config.activation, *(rule.setting.activation for rule in config.rules))
        has_codes = config.integer_io or artifact.backend.target.integer_ends
        if ends and has_codes and not any(x and x.bits > 8 for x in asked):
            yield (
                f"The file takes or gives 16-bit integers at {listing(ends)}, since 8 bits keep "
                "too little there. Feed and read them as such in your app."
            )

    def best(self) -> tuple[Checked, Checked | None]:
        """The file to ship, and its trial (the build without held-out samples), if it has one."""
        best = self._fixed(self._repair.first())
        first_trial = trial_of(best.config, self._pipeline, self._checker)
        if first_trial is None:
            return best, None
        trial = first = replace(first_trial, changes=best.changes)
        if repairs(self._config) and self._may_be_overfit(best, trial):
            trial = self._drop_overfitting_passes(trial)
        # If only the trial is lossy, more data fixes that at no cost in speed, so do not repair.
        if trial.measured.is_ruined and not best.measured.is_ruined:
            trial = self._trial_repair.fix(trial)
        if trial is first:
            return best, trial
        changed = self._shipped.attempt(Proposal(trial.config, trial.changes))
        if changed is None or not is_comparable(changed, best):
            return best, first
        if changed.measured.is_ruined and not best.measured.is_ruined:
            return best, first
        # The repairs were chosen beside the passes that are now gone, and may no longer suffice.
        if best.measured.is_poor or (fixed := self._repair.fix(changed)) is changed:
            return changed, trial
        return fixed, trial_of(fixed.config, self._pipeline, self._checker)

    def _fixed(self, first: Checked) -> Checked:
        if not repairs(self._config):
            return first
        judged = with_judged_attention(self._shipped, first)
        if (best := self._repair.fix(judged)) is judged:
            return best
        # The noise that repair has removed may have hidden attention's.
        best = with_judged_attention(self._shipped, best)
        return with_ranges_by_frame(self._shipped, self._repair, best)

    def _may_be_overfit(self, best: Checked, trial: Checked) -> bool:
        split = self._pipeline.calibration.split
        assert split is not None
        if trial.measured.is_poor or split.is_dependent or recipe_of(best.config).simpler:
            return True
        return _leads(best.measured, trial.measured, _GAP_DB)

    def _drop_overfitting_passes(self, trial: Checked) -> Checked:
        """Drop accuracy passes until the held-out trial is no worse than plain min-max."""
        plain, search = (
            trial_of(trial.config, self._pipeline, self._checker, PLAIN),
            Search(self._held_out),
        )

        def holds(tried: Checked) -> bool:
            is_behind = plain and _leads(plain.measured, tried.measured, _TOLERANCE_DB)
            return is_comparable(tried, trial) and not is_behind

        def drop_passes() -> Proposals:
            for config, change in _configs_with_fewer_passes(trial):
                if not holds(search.best):
                    yield Proposal(config, (*trial.changes, change), holds)

        return search.run(trial, [drop_passes])


def trial_of(
    config: QuantConfig, pipeline: Pipeline, checker: Checker, recipe: Recipe | None = None
) -> Checked | None:
    """Build and measure the config's held-out trial. `None` if no held-out data affects it."""
    if (artifact := pipeline.build_trial(config, recipe)) is None:
        return None
    try:
        measured = checker.measure(artifact, held_out=True)
    except CannotRunError:  # The shipped file does run, so it is judged without a trial.
        return None
    return Attempt(artifact, config, measured) if measured.judgement.verdict else None


def _configs_with_fewer_passes(trial: Checked) -> Iterator[tuple[QuantConfig, str]]:
    config, recipe = trial.config, recipe_of(trial.config)
    failed = "did not hold on held-out samples"
    if recipe.simpler:
        config = config.replace(effort=recipe.simpler)
        yield config, f"{recipe.extras} {failed}, so the effort is {recipe.simpler!r}."
    plan = trial.artifact.plan
    # Another quanter would also put the layers that are faster in float back in integers.
    has_cost_choices = plan is not None and FASTER_IN_FLOAT in plan.float_layers.values()
    if config.activation == AUTO and not (has_uncapped_logits(plan) or has_cost_choices):
        # No pass rescales a tensor whose quanter is not `Auto`, but biases are still corrected.
        plain_ranges = config.replace(activation=MinMax())
        yield (
            plain_ranges,
            f"Smoothing and equalization {failed}, so activations have min-max ranges.",
        )
    plain = config.replace(effort=PLAIN.effort)
    yield plain, f"The accuracy passes {failed}, so the effort is {PLAIN.effort!r}."


def _leads(first: Measured, second: Measured, decibels: float) -> bool:
    """Whether `first` leads by more than `decibels`, and than chance, on the calls both ran."""
    calls = min(len(first.running), len(second.running))
    if not calls:
        return False
    # The energy of n noise values has a relative variance of 2 / n, and two energies are compared.
    chance = 10 / math.log(10) * math.sqrt(4 / min(first.values, second.values))
    return first.running[calls - 1] - second.running[calls - 1] > max(decibels, 2 * chance)
