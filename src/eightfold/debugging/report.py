"""The verdict, and the report: one page of HTML, with SVG charts, that works offline."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from eightfold import __version__
from eightfold.config import toml
from eightfold.errors import listing, printable
from eightfold.evaluate import verdicts
from eightfold.evaluate.accumulators import ActivationStatistics
from eightfold.evaluate.check import Check
from eightfold.evaluate.debug_session import DebugSession
from eightfold.evaluate.findings import Finding, with_fixes
from eightfold.evaluate.layer_statistics import LayerStatistics
from eightfold.quant_config import QuantConfig

_NOTABLE_DB = 1.0
_NOTABLE_KERNEL_DB = 2.0
_MOST_CARDS = 3
BARS = 96
_HEIGHT = 100
_HIGHEST_DB = 70.0


class Verdict(str):
    """The debugger's verdict as a string, equal to the verdict of a check or a verification.

    Attributes:
        verdict: That word, or `None` if no output could be judged.
        healthy: Whether it is "good", and no layer raises an alarm either.
        headline: A sentence that says what is wrong, and `notes` those that qualify it.
    """

    verdict: verdicts.Verdict | None
    healthy: bool
    headline: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([f"Verdict: {self.verdict or 'none'}. {self.headline}", *self.notes])


def verdict_on(
    session: DebugSession,
    statistics: LayerStatistics,
    findings: Sequence[Finding],
    check: Check | None,
) -> Verdict:
    """The debugger's verdict. `check` is given if the file was calibrated on the debug samples."""
    notes = [
        *session.notes,
        *statistics.fidelity.length_notes(),
        *_kernel_loss_notes(session, statistics),
    ]
    alarms, sqnr = [finding for finding in findings if finding.alarm], statistics.fidelity.sqnr
    weight = session.config.weight
    if weight and weight.per_channel is False and "per-tensor weights" in [x.cause for x in alarms]:
        notes.append(
            "The config gives every layer one weight scale. Unless your runtime needs that, drop "
            "per_channel=False: it mends all the layers, and these rules only the worst."
        )
    judgement = statistics.fidelity.judgement()
    word, worst = judgement.verdict, judgement.worst
    is_part_lost = judgement.is_poor and worst is not None and bool(worst.part)
    if is_part_lost:
        notes.insert(0, f"The whole output's SQNR hides that {worst}.")
    if check and check.verdict and verdicts.worst_of([word, check.verdict]) != word:
        word = check.verdict
        notes.append(f"The file is {word} on samples that were held out of its calibration.")
    notes += [f"Repaired: {repair}" for repair in check.repairs] if check else []
    if len(alarms) == 1:
        headline = f"One layer hurts this model: {alarms[0].name}."
    elif alarms:
        rest = f" and {len(alarms) - 2} more" if len(alarms) > 2 else ""
        names = (", " if rest else " and ").join(finding.name for finding in alarms[:2])
        headline = f"{len(alarms)} layers hurt this model: {names}{rest}."
    elif is_part_lost:
        headline = "A part of the output is lost."
    elif not statistics.fidelity.is_representative:
        headline = "No layer stands out, but too few outputs could be compared to judge the model."
    elif judgement.is_poor:
        headline = f"No one layer is to blame, but {worst}."
        in_float = " `eightfold tune` finds the layers to keep in float."
        has_float = not session.artifact.backend.target.integers_only
        notes.append(
            f'Try effort "high", or quantization-aware training.{in_float if has_float else ""}'
        )
    else:
        headline = f"No layer does real harm: the output keeps {sqnr:.1f} dB."
    verdict = Verdict(word or "")
    verdict.verdict, verdict.healthy = word, word == "good" and not alarms
    verdict.headline, verdict.notes = headline, (*notes, *_measurement_caveats(statistics))
    return verdict


def _kernel_loss_notes(session: DebugSession, statistics: LayerStatistics) -> Iterator[str]:
    if (loss := session.kernel_loss(statistics)) > _NOTABLE_KERNEL_DB:
        own = {x: seen.own.measured for x, seen in statistics.layers.items() if x.weights}
        known = {layer: sqnr for layer, sqnr in own.items() if sqnr is not None}
        worst = sorted(known, key=known.__getitem__)[:3]
        saturates = session.artifact.may_saturate()
        hint = " This CPU has no VNNI, so products can saturate 16 bits." if saturates else ""
        yield (
            f"The runtime's kernels lose {loss:.1f} dB against the file's own arithmetic.{hint} "
            "The ranking counts rounding only, but each layer's own SQNR counts this too: it is "
            f"lowest in {listing(layer.name for layer in worst)}."
        )


def _measurement_caveats(statistics: LayerStatistics) -> Iterator[str]:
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


@dataclass(frozen=True)
class _Row:
    position: int
    rank: int
    finding: Finding
    statistics: dict[str, float]
    histograms: list[tuple[str, HistogramChart]]


def render(
    statistics: LayerStatistics,
    findings: Sequence[Finding],
    verdict: Verdict,
    config: QuantConfig | None,
) -> str:
    """The page offers `config` with the rules that mend the worst layers, if there is one."""
    ranks = {finding.name: rank for rank, finding in enumerate(findings)}
    rows = []
    for position, layer in enumerate(statistics.layers):
        charts = [
            ("Output" if pair is layer.output else "Input", chart)
            for pair in statistics.pairs_of(layer)
            if (chart := histogram_chart(statistics.pairs[pair]))
        ]
        charts.sort(key=lambda labelled: labelled[1].seen.error.sqnr)
        rank = ranks[layer.name]
        rows.append(_Row(position, rank + 1, findings[rank], statistics.of(layer), charts))
    ranked = sorted(rows, key=lambda row: row.rank)
    alarms = [row for row in ranked if row.finding.alarm]
    to_fix = [row.finding for row in alarms or ranked[:1] if row.finding.rules]
    offered = toml.dumps(with_fixes(config, to_fix), portable=True) if config and to_fix else ""
    return _load_html_template().render(
        verdict=verdict,
        fidelity=statistics.fidelity,
        samples=statistics.samples,
        rows=rows,
        ranked=ranked,
        alarms=alarms,
        cards=alarms[:_MOST_CARDS] or ranked[:1],
        depth=depth_chart(
            *([row.statistics.get(key) for row in rows] for key in ("sqnr", "accumulated_sqnr"))
        ),
        config_lines=offered.splitlines(),
        bars=BARS,
        version=__version__,
    )


def _load_html_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_escape_unprintable,
    )
    environment.filters |= {"db": _format_decibels, "percent": _format_percent}
    return environment.get_template("report.html")


def _escape_unprintable(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _format_decibels(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "" if value is None else "n/a"
    return "exact" if value > 120 else f"{value:.1f}"


def _format_percent(share: float | None) -> str:
    if share is None or share == 0:
        return "" if share is None else "0%"
    return "<0.01%" if share < 1e-4 else f"{share:.{2 if share < 0.01 else 1}%}"


@dataclass(frozen=True)
class HistogramChart:
    """An SVG histogram, `BARS` wide and 100 high, with the quantized range `left` to `right`."""

    path: str
    left: float
    right: float
    low: float
    high: float
    seen: ActivationStatistics


def histogram_chart(seen: ActivationStatistics) -> HistogramChart | None:
    qparams, histogram = seen.qparams, seen.histogram()
    if histogram is None:
        return None
    low, high = min(seen.low, qparams.low), max(seen.high, qparams.high)
    edges = np.linspace(low, high, BARS + 1)
    below = np.interp(edges, histogram.edges, np.concatenate([[0], histogram.counts.cumsum()]))
    below[[0, -1]] = 0, histogram.counts.sum()
    counts = np.diff(below)
    # The histogram saw only some of the values, but the extremes are exact.
    for value, count in ((0.0, histogram.zeros), (seen.low, 1), (seen.high, 1)):
        counts[min(int((value - low) / (high - low) * BARS), BARS - 1)] += count
    heights = np.rint(np.log1p(counts) / np.log1p(counts.max()) * (_HEIGHT - 4)).astype(int)
    outline = "".join(f"V{_HEIGHT - height}h1" for height in heights)
    left, right = (
        round((end - low) / (high - low) * BARS, 2) for end in (qparams.low, qparams.high)
    )
    return HistogramChart(f"M0 {_HEIGHT}{outline}V{_HEIGHT}z", left, right, low, high, seen)


@dataclass(frozen=True)
class DepthChart:
    """SQNR along the network. A layer is one unit wide, and heights run from 0 to 100."""

    own: list[float]
    accumulated: str
    ticks: list[tuple[int, float]]


def depth_chart(own: Sequence[float | None], accumulated: Sequence[float | None]) -> DepthChart:
    """The chart of SQNR by layer. A layer with no measured error gets a negative height."""
    known = {index: value for index, value in enumerate(accumulated) if value is not None}
    values = (*own, *known.values())
    shown = [x for x in values if x is not None and x <= _HIGHEST_DB] or [_HIGHEST_DB]
    bottom = 10 * math.floor(max(min(shown), -30) / 10)
    top = 10 * math.floor(max(*shown, bottom) / 10) + 10

    def height(value: float) -> float:
        return round((top - max(value, bottom)) / (top - bottom) * _HEIGHT, 1)

    points = (f"{index + 0.5},{max(height(value), 0)}" for index, value in known.items())
    ticks = [(value, height(value)) for value in range(bottom, top + 1, 10)]
    return DepthChart([-1 if x is None else height(x) for x in own], " ".join(points), ticks)
