"""Proves a config on samples that did not calibrate it, and backs off where it does not hold.

The file that ships is calibrated on all the data, so none is left to judge it fairly. Its *trial*
is the same config calibrated without a quarter of the samples, and is judged on that quarter.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eightfold.backends.base import Artifact
from eightfold.placement.probabilities import has_uncapped_logits
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, MinMax
from eightfold.repair.candidates import Candidates
from eightfold.repair.check import Check, Evidence, checked
from eightfold.repair.checker import CannotRunError, Checker, Measured
from eightfold.repair.search import Attempt, Repair

# The passes beat min-max on the data that they fit. If the trial is within this gap of the file
# that saw the held-out samples too, that lead has carried over, and no min-max file is built.
_GAP_DB = 2.0
_TOLERANCE_DB = 0.5  # By which plain min-max must win for the passes to be dropped.
_MORE_DATA = (
    "It is better on the samples that set its ranges, so those are too narrow for new ones. "
    "Calibrate on more samples, drawn from all that the model will meet."
)


@dataclass(frozen=True)
class Outcome:
    """`refusal` says why the file must not be handed over, if that is so."""

    artifact: Artifact
    config: QuantConfig
    check: Check
    refusal: str | None


class Proof:
    """Makes the file of one config: builds it, repairs it, and tries it on held-out samples."""

    def __init__(self, candidates: Candidates, checker: Checker, config: QuantConfig) -> None:
        self._candidates, self._checker = candidates, checker
        self._repair = Repair(candidates, checker, config)
        self._trial_repair = Repair(candidates, checker, config, on_trial=True)

    def outcome(self) -> Outcome:
        best, trial = self.best()
        self._checker.refuse_if_misread(best.artifact, best.measured)
        evidence = Evidence(best.measured, trial.measured if trial else None)
        repair, worst, advice = self._repair, best, ""
        if trial and evidence.worst is trial.measured:
            repair, worst = self._trial_repair, trial
        if worst is trial:
            advice = f"{_MORE_DATA} {repair.advice(worst)}" if worst.is_ruined else _MORE_DATA
        elif worst.measured.judgement.is_poor:
            advice = repair.advice(worst)
        artifact, check = checked(best.artifact, self._checker, evidence, advice, best.repairs)
        is_refused = worst.is_ruined and not repair.is_users_doing(worst)
        # The rules say it all, and a second repair could add to them.
        config = best.config.replace(repair=False) if best.repairs else best.config
        return Outcome(
            artifact, config, check, f"{evidence.warning()} {advice}" if is_refused else None
        )

    def best(self) -> tuple[Attempt, Attempt | None]:
        """The file to ship, and its trial, if it has one."""
        best = self._repair.mend(self._repair.first())
        first_trial = trial_of(best.config, self._candidates, self._checker)
        if first_trial is None:
            return best, None
        trial = first = replace(first_trial, repairs=best.repairs)
        if self._repair.is_on and self._is_in_doubt(best, trial):
            trial = self._backed_off(trial)
        # If only the trial is lossy, more data mends that, at no cost in speed.
        if trial.is_ruined and not best.is_ruined:
            trial = self._trial_repair.mend(trial)
        if trial is first:
            return best, trial
        changed = self._repair.attempt(replace(best, repairs=trial.repairs), trial.config, ())
        if changed is None or (changed.is_ruined and not best.is_ruined):
            return best, first
        return changed, trial

    def _is_in_doubt(self, best: Attempt, trial: Attempt) -> bool:
        split = self._candidates.calibration.split
        assert split is not None
        if trial.measured.judgement.is_poor or split.is_dependent or best.config.effort == "high":
            return True
        return _leads(best.measured, trial.measured, _GAP_DB)

    def _backed_off(self, trial: Attempt) -> Attempt:
        """The trial with the most passes that is no worse than plain min-max."""
        plain = trial_of(trial.config, self._candidates, self._checker, effort="fast")
        if plain is None or not _leads(plain.measured, trial.measured, _TOLERANCE_DB):
            return trial
        for config, repair in _fewer_passes(trial):
            tried = self._trial_repair.attempt(trial, config, [repair])
            if tried and not _leads(plain.measured, tried.measured, _TOLERANCE_DB):
                return tried
        return trial


def trial_of(
    config: QuantConfig, candidates: Candidates, checker: Checker, effort: str | None = None
) -> Attempt | None:
    """`None` if the data sets nothing in the file, or has nothing to hold out."""
    if (artifact := candidates.build_trial(config, effort)) is None:
        return None
    try:
        measured = checker.measure(artifact, held_out=True)
    except CannotRunError:  # The file that ships does run, and is then judged by itself.
        return None
    return Attempt(artifact, config, measured) if measured.judgement.verdict else None


def _fewer_passes(trial: Attempt) -> Iterator[tuple[QuantConfig, str]]:
    config, failed = trial.config, "did not hold on held-out samples"
    if config.effort == "high":
        config = config.replace(effort="default")
        yield config, f"GPTQ, MSE ranges and equalization {failed}, so the effort is 'default'."
    if config.activation == AUTO and not has_uncapped_logits(trial.artifact.plan):
        # No pass rescales a tensor whose quanter is not `Auto`, but biases are still corrected.
        plain_ranges = config.replace(activation=MinMax())
        yield plain_ranges, f"Smoothing and gains {failed}, so activations have min-max ranges."
    yield config.replace(effort="fast"), f"The accuracy passes {failed}, so the effort is 'fast'."


def _leads(first: Measured, second: Measured, decibels: float) -> bool:
    """Whether `first` is ahead by more than that, and than chance, on the calls that both ran."""
    calls = min(len(first.running), len(second.running))
    if not calls:
        return False
    # The energy of n values of noise has a relative variance of 2 / n, and there are two of them.
    chance = 10 / math.log(10) * math.sqrt(4 / min(first.values, second.values))
    return first.running[calls - 1] - second.running[calls - 1] > max(decibels, 2 * chance)
