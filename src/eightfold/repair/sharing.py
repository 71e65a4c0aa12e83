"""Keeps the weights that several signatures share equal, so that their file stores them once."""

from dataclasses import replace

from eightfold.calibration.collect import Calibration
from eightfold.frontends.signatures import SHARED_LAYERS
from eightfold.passes import Draft
from eightfold.quanters import Auto, MinMax
from eightfold.repair.candidates import Candidates


class SharingCandidates(Candidates):
    """The codes of a shared layer follow from its weights alone, whatever the signature's data."""

    def run_passes(self, draft: Draft, calibration: Calibration) -> Draft:
        if not (shared := self.source.model.meta.get(SHARED_LAYERS)):
            return super().run_passes(draft, calibration)
        # No pass rescales weights whose quanter is not `Auto`.
        plain = (
            replace(site, quanter=MinMax(**site.quanter.settings()))
            for site in draft.plan.sites
            if site.kind == "weight" and site.layer in shared and isinstance(site.quanter, Auto)
        )
        draft = replace(draft, plan=draft.plan.updated(plain))
        if draft.config.effort == "high":  # GPTQ leaves a layer alone if it has no moments.
            draft = replace(draft, statistics=draft.statistics.copy())
            for layer in shared:
                draft.statistics.moments.pop(layer, None)
        return super().run_passes(draft, calibration)
