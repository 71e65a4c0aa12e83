"""Writes the measured tables into the manual, between the marks that name them, and the chart."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
CHART = ROOT / "docs" / "headlines.svg"
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PACKAGES = "onnxruntime onnx openvino nncf ai-edge-litert torch torchao".split()

# The chart has these rows of the table `models`: a win of each kind, and two losses of SQNR.
HEADLINES = (
    "ResNet-50",
    "ViT-B/16",
    "PP-OCRv4 recogniser",
    "Whisper-tiny encoder",
    "DistilBERT, 16 tokens",
    "Silero VAD, sequence",
    "MiniLM-L6, 128 tokens",
    "OCR direction classifier",
)
PANELS = {
    "Output SQNR in dB. Higher is better": ("SQNR", "Peer's SQNR"),
    "Time, as a share of float's. Lower is better": ("Latency", "Peer's latency"),
}
BARS = (("Eightfold", "#1f5fbf", -0.2), ("The best of ONNX Runtime's quantizers", "#b0b0b0", 0.2))

Row = dict[str, str]


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    return (
        f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, "
        f"{'with' if 'vnni' in info else 'without'} VNNI"
    )


def marks() -> list[str]:
    return [found[2] for found in MARKED.finditer(PAGE.read_text(encoding="utf-8"))]


def markdown(rows: list[Row]) -> str:
    """A first cell that repeats is left empty, and columns of numbers are set to the right."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    cells = [[str(row.get(title, "")) for title in titles] for row in rows]
    rules = [
        "--:" if all(re.match(r"[-+]?[\d.]+(?![\d.]*(-\w| bits))|$", x) for x in column) else "---"
        for column in zip(*cells, strict=True)
    ]
    for line, above in reversed(list(zip(cells[1:], cells, strict=False))):
        line[0] = "" if line[0] == above[0] else line[0]
    return "".join(f"| {' | '.join(line)} |\n" for line in (titles, rules, *cells))


def write(results: dict[str, dict]) -> None:
    """Each result holds a table's `rows`, and the `machine` that measured them."""
    cpu, *others = {result["machine"] for result in results.values()}
    if others:
        raise SystemExit("These tables come from several machines. Run again without --resume.")
    texts = {name: markdown(result["rows"]) for name, result in results.items()}
    versions = ", ".join(f"{each} {importlib.metadata.version(each)}" for each in PACKAGES)
    texts["machine"] = f"CPU: {cpu}. Versions: {versions}.\n"
    old = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(MARKED.sub(lambda x: x[1] + texts[x[2]] + x[3], old), encoding="utf-8")
    rows = {row["Model"]: row for row in results["models"]["rows"]}
    draw_chart([rows[model] for model in HEADLINES], cpu)


def draw_chart(rows: list[Row], cpu: str) -> None:
    import matplotlib.pyplot as plt

    # Text stays text, and the ids are seeded, so that the file is small and changes little.
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "eightfold", "font.size": 9}
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(8.6, 3.3), layout="constrained")
    for axes, (title, columns) in zip(panels, PANELS.items(), strict=True):
        for column, (tool, colour, shift) in zip(columns, BARS, strict=True):
            places, cells = [at + shift for at in range(len(rows))], [row[column] for row in rows]
            bars = axes.barh(places, [*map(float, cells)], 0.4, color=colour, label=tool)
            axes.bar_label(bars, cells, padding=2, fontsize=8)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.set(xticks=[], yticks=range(len(rows)), ylim=(len(rows) - 0.5, -0.5), xmargin=0.1)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticklabels([row["Model"] for row in rows])
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower left", ncols=2, frameon=False)
    figure.text(0.99, 0.04, f"One thread. {cpu}", ha="right", color="#555555", fontsize=8)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})
