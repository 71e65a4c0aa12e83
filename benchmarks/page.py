"""Writes the measured tables into the manual, between the marks that name them."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
PACKAGES = "onnxruntime onnx openvino nncf ai-edge-litert keras jax torch paddlepaddle".split()

# The README repeats these rows of the table `models`: of each kind a win, and every kind of loss.
HEADLINES = (
    "ResNet-50",
    "ViT-B/16",
    "PP-OCRv4 recogniser",
    "Whisper-tiny encoder",
    "DistilBERT, 16 tokens",
    "Silero VAD, sequence",
    "Piper",
    "OCR direction classifier",
)
HEADLINE_COLUMNS = "Model|Score|Float|Eightfold|Peer|Size|Latency|Peer's latency".split("|")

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
    rows = {row["Model"]: row for row in results["models"]["rows"]}
    headlines = [{title: rows[model][title] for title in HEADLINE_COLUMNS} for model in HEADLINES]
    texts["headlines"] = f"{markdown(headlines)}\nCPU: {cpu}.\n"
    versions = ", ".join(f"{each} {importlib.metadata.version(each)}" for each in PACKAGES)
    texts["machine"] = f"CPU: {cpu}. Versions: {versions}.\n"
    for path in (ROOT / "README.md", PAGE):
        old = path.read_text(encoding="utf-8")
        path.write_text(MARKED.sub(lambda x: x[1] + texts[x[2]] + x[3], old), encoding="utf-8")
