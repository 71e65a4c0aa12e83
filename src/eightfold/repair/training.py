"""Finds where training starts: the effort's passes and repair, on the sites that it can reach."""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

from eightfold import stages
from eightfold.analysis.findings import Finding
from eightfold.analysis.remedies import DYNAMIC_RANGE, IN_INTEGERS
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration
from eightfold.calibration.holdout import Split
from eightfold.config.settings import Settings
from eightfold.data import Source
from eightfold.graph.session import Session
from eightfold.passes import Draft, run_passes
from eightfold.quant_config import QuantConfig
from eightfold.repair.candidates import Candidates
from eightfold.repair.checker import Checker
from eightfold.repair.proof import Proof
from eightfold.training.start import Start, Trainee, kept_plain, require_trainable

_FEW_LAYERS = 2
# They are kept beside the model and not in it, so that no checkpoint or copy holds samples.
_KEPT_SAMPLES: dict[int, Split] = {}


def start_training(trainee: Trainee, config: QuantConfig) -> Any:
    """The QAT model. With data, it starts as the best file that `config` gives without training."""
    candidates, dataset = _Starts(trainee), trainee.calibration.dataset
    if dataset is None:
        return trainee.attach(candidates.place(config), None)
    repairs: tuple[str, ...] = ()
    source, masks = trainee.graph.model, trainee.calibration.masks(trainee.graph)
    checker = Checker(source, trainee.calibration, partial(Session, source, lean=True), masks)
    # Few bits start poor by design. Training is their remedy, and float layers would only be slow.
    has_few_bits = any(x and x.bits < 8 for x in (config.activation, config.weight))
    if config.repair and config.effort != "fast" and trainee.is_whole and not has_few_bits:
        best, _ = Proof(candidates, checker, config).best()
        config, repairs = best.config, best.repairs
    placed = candidates.place(config)
    model = trainee.attach(placed, Start.between(placed, candidates.finished(config), repairs))
    # A graph with layers missing takes their results as inputs, which the file will not.
    if trainee.is_whole and (split := trainee.calibration.split):
        _KEPT_SAMPLES[id(model)] = split
        weakref.finalize(model, _KEPT_SAMPLES.pop, id(model), None)
    return model


def kept_data(model: Any) -> Source | None:
    """Some of the samples that prepared this very object, in this process."""
    if (split := _KEPT_SAMPLES.get(id(model))) is None:
        return None
    return Source(lambda _: (x.real_feeds for fold in split.folds for x in fold.batches()))


class _Starts(Candidates):
    """Candidates that training can simulate."""

    remedies = tuple(remedy for remedy in IN_INTEGERS if remedy is not DYNAMIC_RANGE)
    is_final = False

    def __init__(self, trainee: Trainee) -> None:
        super().__init__(trainee.graph, trainee.calibration)
        self._trainee = trainee
        self._placed: Draft | None = None
        self._finished: Draft | None = None

    def place(self, config: Settings) -> Draft:
        if self._placed is None or self._placed.config is not config:
            self._placed = self._trainee.place(config)
            backend_named(config.target).admit(self._placed)
            for site in self._placed.plan.sites:
                require_trainable(site.format)
        return self._placed

    def to_repair(self, culprits: list[Finding]) -> list[Finding]:
        """Ordinary rounding in many layers is what training is for, so they stay in integers."""
        faults = [finding for finding in culprits if finding.cause != "rounding"]
        return culprits if len(culprits) - len(faults) <= _FEW_LAYERS else faults

    def decide(self, config: Settings) -> Draft:
        draft = self.place(config)
        return replace(draft, plan=kept_plain(draft.plan, self._trainee.without_gains(draft)))

    def run_passes(self, draft: Draft, calibration: Calibration) -> Draft:
        return run_passes(stages.EFFORTS[draft.config.effort].trainable_passes, draft, calibration)

    def finished(self, config: Settings) -> Draft:
        if self._finished is None or self._finished.config is not config:
            self._finished = self.run_passes(self.observed(config), self.calibration)
        return self._finished

    def build(self, config: Settings) -> Artifact:
        return stages.write(self.finished(config))
