"""Writes the peer benchmark's results into the manual: a table, and a chart."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

from peers_cases import CASES

PAGE, CHART = "benchmarks.md", "benchmarks.svg"
GENERATED = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)
COLUMNS = "Model|Recipe|Fidelity|Fidelity, exact|Latency ms|Of the peer|MB|Tool s|Peak MiB"
COLOURS = {"ORT": "#8a8f98", "NNCF": "#c9ccd1", "Eightfold": "#1f6feb", "Eightfold high": "#0a3069"}


def write_report(results: dict[str, dict[str, dict]], docs: Path) -> None:
    """`results` holds the figures by model and recipe: the float model first, then the peer."""
    measured = {
        model: {recipe: row for recipe, row in rows.items() if "milliseconds" in row}
        for model, rows in results.items()
        if "milliseconds" in rows["Float"]
    }
    text = f"{_table(measured)}\n\n{machine()}\n"
    page = docs / PAGE
    page.write_text(GENERATED.sub(lambda found: found[1] + text + found[2], page.read_text()))
    _chart(measured, docs / CHART)
    print(text)


def _table(results: dict) -> str:
    lines = [COLUMNS.split("|"), ["---"] * 2 + ["--:"] * 7]
    for model, rows in results.items():
        peer = list(rows.values())[1]["milliseconds"]
        for recipe, row in rows.items():
            times = row["milliseconds"]
            lines.append(
                [
                    CASES[model].title if recipe == "Float" else "",
                    recipe,
                    *(_fidelity(model, row.get(kind)) for kind in ("here", "exact")),
                    " / ".join(f"{time:.1f}" for time in times.values()),
                    " / ".join(f"{time / peer[size]:.2f}" for size, time in times.items()),
                    f"{row['bytes'] / 1e6:.2f}",
                    f"{row['seconds']:.1f}" if row.get("seconds") else "",
                    f"{row['peak_mib']:.0f}" if row.get("peak_mib") else "",
                ]
            )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _fidelity(model: str, figures: dict | None) -> str:
    if figures is None:
        return ""
    cosine = f", cosine {figures['cosine']:.4f}" if CASES[model].is_embedding else ""
    return f"{figures['sqnr']:.1f} dB{cosine}"


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    packages = ("eightfold", "onnxruntime", "nncf", "onnx")
    versions = ", ".join(f"{each} {importlib.metadata.version(each)}" for each in packages)
    return (
        f"CPU: {name[1] if name else platform.machine()}, {os.cpu_count()} cores, "
        f"{'with' if 'vnni' in info else 'without'} VNNI. Versions: {versions}."
    )


def _chart(results: dict, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "eightfold", "svg.fonttype": "none", "font.size": 9})
    figure, (fidelity, latency) = plt.subplots(1, 2, figsize=(9, 5), sharey=True, layout="tight")
    for place, rows in enumerate(results.values()):
        bars = [(name, row) for name, row in rows.items() if _series(name) in COLOURS]
        for index, (name, row) in enumerate(bars):
            style = {"height": 0.2, "color": COLOURS[_series(name)], "label": _series(name)}
            at = place + 0.21 * (index - (len(bars) - 1) / 2)
            if "here" in row:
                sqnr = row.get("exact", row["here"])["sqnr"]
                fidelity.bar_label(fidelity.barh(at, sqnr, **style), fmt="%.1f", padding=2)
            share = [*row["milliseconds"].values()][-1] / [*rows["Float"]["milliseconds"].values()][
                -1
            ]
            latency.bar_label(
                latency.barh(at, min(share, 1.3), **style), [f"{share:.2f}"], padding=2
            )
    fidelity.set_yticks(range(len(results)), [CASES[model].title for model in results])
    fidelity.invert_yaxis()
    fidelity.set_xlabel("SQNR in dB, without saturation (higher is better)")
    latency.set_xlabel("Share of float's latency, cut at 1.3 (lower is better)")
    handles, labels = latency.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    fidelity.legend(legend.values(), legend, loc="lower right", frameon=False)
    for axes in (fidelity, latency):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def _series(recipe: str) -> str:
    return "ORT" if recipe.startswith("ORT") else recipe
