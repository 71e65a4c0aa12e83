"""The report: one page of HTML that works offline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from eightfold import __version__
from eightfold.config import QuantConfig, toml
from eightfold.debugging.charts import BARS, HistogramChart, depth_chart, histogram_chart
from eightfold.debugging.findings import Finding, with_rules
from eightfold.debugging.survey import Survey
from eightfold.debugging.verdict import Verdict
from eightfold.errors import printable

_MOST_CARDS = 3


@dataclass(frozen=True)
class _Row:
    position: int
    rank: int
    finding: Finding
    statistics: dict[str, float]
    histograms: list[tuple[str, HistogramChart]]


def render(
    survey: Survey, findings: Sequence[Finding], verdict: Verdict, config: QuantConfig
) -> str:
    ranks = {finding.name: rank for rank, finding in enumerate(findings)}
    rows = []
    for position, layer in enumerate(survey.layers):
        charts = [
            ("Output" if rounding is layer.output else "Input", chart)
            for rounding in survey.ranges_of(layer)
            if (chart := histogram_chart(survey.ranges[rounding]))
        ]
        charts.sort(key=lambda labelled: labelled[1].tally.rounding.sqnr)
        rank = ranks[layer.name]
        rows.append(_Row(position, rank + 1, findings[rank], survey.statistics(layer), charts))
    ranked = sorted(rows, key=lambda row: row.rank)
    alarms = [row for row in ranked if row.finding.alarm]
    mended = with_rules(config, (row.finding.rules for row in alarms or ranked[:1]))
    return _template().render(
        verdict=verdict,
        fidelity=survey.fidelity,
        samples=survey.samples,
        rows=rows,
        ranked=ranked,
        alarms=alarms,
        cards=alarms[:_MOST_CARDS] or ranked[:1],
        depth=depth_chart(
            *([row.statistics[key] for row in rows] for key in ("sqnr", "accumulated_sqnr"))
        ),
        config_lines=toml.dumps(mended, portable=True).splitlines(),
        bars=BARS,
        version=__version__,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
    )
    environment.filters |= {"db": _decibels, "percent": _percent}
    return environment.get_template("report.html")


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _decibels(value: float | None) -> str:
    return "" if value is None else "exact" if value > 120 else f"{value:.1f}"


def _percent(share: float | None) -> str:
    if share is None or share == 0:
        return "" if share is None else "0%"
    return "<0.01%" if share < 1e-4 else f"{share:.{2 if share < 0.01 else 1}%}"
