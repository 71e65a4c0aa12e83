"""The answer in a sentence, and what else the reader should know."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from eightfold.analysis.debug_session import DebugSession
from eightfold.analysis.layer_statistics import LayerStatistics
from eightfold.analysis.remedies import Finding
from eightfold.analysis.verification import POOR_SQNR
from eightfold.backends.kernels import cpu_saturates
from eightfold.errors import listing

_NOTABLE_DB = 1.0
_NOTABLE_KERNEL_DB = 2.0


@dataclass(frozen=True)
class Verdict:
    """Whether the model is `healthy`, a `headline` that says so, and `notes` that qualify it."""

    healthy: bool
    headline: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([self.headline, *self.notes])


def verdict_on(
    session: DebugSession, statistics: LayerStatistics, findings: Sequence[Finding]
) -> Verdict:
    notes = [*session.notes, *_kernel_trouble(session, statistics)]
    alarms, sqnr = [finding for finding in findings if finding.alarm], statistics.fidelity.sqnr
    weight = session.config.weight
    if weight and weight.per_channel is False and "per-tensor weights" in [x.cause for x in alarms]:
        notes.append(
            "The config gives every layer one weight scale. Unless your runtime needs that, drop "
            "per_channel=False: it mends all the layers, and these rules only the worst."
        )
    collapses = list(_collapses(statistics))
    if len(alarms) == 1:
        headline = f"One layer hurts this model: {alarms[0].name}."
    elif alarms:
        rest = f" and {len(alarms) - 2} more" if len(alarms) > 2 else ""
        names = (", " if rest else " and ").join(finding.name for finding in alarms[:2])
        headline = f"{len(alarms)} layers hurt this model: {names}{rest}."
    elif collapses:
        headline = "A part of the output is lost."
    elif sqnr < POOR_SQNR:
        headline = f"The output keeps only {sqnr:.1f} dB, and no one layer is to blame."
        notes = [
            *notes,
            '`eightfold tune` finds the layers to keep in float. Or try effort "high".',
        ]
    else:
        headline = f"No layer does real harm: the output keeps {sqnr:.1f} dB."
    healthy = not alarms and not collapses and sqnr >= POOR_SQNR
    return Verdict(healthy, headline, (*collapses, *notes, *_caveats(statistics)))


def _collapses(statistics: LayerStatistics) -> Iterator[str]:
    for name, distance in statistics.fidelity.outputs.items():
        if collapsed := distance.collapsed_slices():
            yield (
                f"The output {name!r} has collapsed to a constant at {listing(collapsed[1])} of "
                f"axis {collapsed[0]}, which the whole output's SQNR hides."
            )


def _kernel_trouble(session: DebugSession, statistics: LayerStatistics) -> Iterator[str]:
    if (loss := session.kernel_loss(statistics)) > _NOTABLE_KERNEL_DB:
        weighted = [layer for layer in statistics.layers if layer.weights]
        worst = sorted(weighted, key=lambda layer: statistics.layers[layer].own.sqnr)[:3]
        hint = " This CPU has no VNNI, so products can saturate 16 bits." if cpu_saturates() else ""
        yield (
            f"The runtime's kernels lose {loss:.1f} dB against the file's own arithmetic.{hint} "
            "The ranking counts rounding only, but each layer's own SQNR counts this too: it is "
            f"lowest in {listing(layer.name for layer in worst)}."
        )


def _caveats(statistics: LayerStatistics) -> Iterator[str]:
    untouched, probed = statistics.fidelity.sqnr, statistics.probed.sqnr
    if abs(untouched - probed) > _NOTABLE_DB:
        yield (
            f"The untouched file gives {untouched:.1f} dB, but {probed:.1f} dB with probes, so the "
            "runtime fuses the two differently. The layers' figures come from the probed file."
        )
    if unpaired := statistics.layer_map.unpaired:
        yield (
            f"The float model does not hold the weights of {listing(unpaired, 3)}, so the error "
            "of those weights is not counted."
        )
