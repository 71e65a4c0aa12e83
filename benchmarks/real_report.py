"""The real models' results as a Markdown table."""

from pathlib import Path

from peers_report import GENERATED, machine
from real_recipes import PEERS
from real_task import Task

COLUMNS = "Model|Recipe|Score|SQNR dB|MB|Size of float|Latency of float|Of the peer|In float|CPU s"
TITLES = {
    "float": "Float",
    "dynamic": "`quantize_dynamic`",
    "dynamic-conv": "`quantize_dynamic`, Conv too",
    "static": "`quantize_static`",
    "nbits": "`MatMulNBitsQuantizer`",
    "default": "Eightfold",
    "blocks": "Eightfold, no data",
    "blocks-high": "Eightfold, high effort",
}
NOTES = (
    "† No constant of Eightfold was fitted to this model. The peer, in bold, is the fastest that "
    "keeps the task. ‡ No peer keeps the task, so it is the one with the best score."
)


def table(results: list[tuple[Task, dict[str, dict]]]) -> str:
    """Each task comes with its figures by recipe."""
    lines = [COLUMNS.split("|"), ["---"] * 2 + ["--:"] * 8]
    lines += [line for task, rows in results for line in _lines(task, rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def write_report(results: list[tuple[Task, dict[str, dict]]], page: Path) -> None:
    text = f"{table(results)}\n\n{NOTES}\n\n{machine()}\n"
    old = page.read_text(encoding="utf-8") if page.exists() else ""
    if not GENERATED.search(old):
        print(f"{page} has no markers for the results, so they are only printed.\n\n{text}")
        return
    page.write_text(GENERATED.sub(lambda found: found[1] + text + found[2], old), encoding="utf-8")


def _peer(task: Task, rows: dict[str, dict]) -> tuple[str | None, str]:
    timed = {
        name: row for name, row in rows.items() if name in PEERS and row.keys() >= {"ms", "score"}
    }
    if kept := [x for x, row in timed.items() if task.keeps(row["score"], rows["float"]["score"])]:
        return min(kept, key=lambda name: rows[name]["ms"][0]), ""
    return min(timed, key=lambda name: rows[name]["score"] / task.slack, default=None), " ‡"


def _lines(task: Task, rows: dict[str, dict]) -> list[list[str]]:
    exact, lines = rows["float"], []
    if "score" not in exact:
        return []
    peer, mark = _peer(task, rows)
    for recipe, row in rows.items():
        title = TITLES.get(recipe, f"Eightfold, {recipe}")
        if "error" in row:
            lines.append(["", title, row["error"].partition(":")[0], *[""] * 7])
        elif "score" in row:
            is_float, times = recipe == "float", row.get("ms", [])
            in_ms = " / ".join(f"{x:.4g} ms" for x in times)
            lines.append(
                [
                    task.title + " †" * task.is_stranger if is_float else "",
                    f"**{title}**{mark}" if recipe == peer else title,
                    f"{round(row['score'], 4):.4g}" + f" {task.unit}" * is_float,
                    "" if row["sqnr"] is None else f"{row['sqnr']:.1f}",
                    f"{row['bytes'] / 1e6:.2f}",
                    "" if is_float else f"{row['bytes'] / exact['bytes']:.3f}",
                    in_ms if is_float else _shares(times, exact.get("ms", [])),
                    _shares(times, rows[peer]["ms"]) if peer else "",
                    str(row["float_layers"]),
                    f"{row['seconds']:.0f}" if "seconds" in row else "",
                ]
            )
    return lines


def _shares(times: list[float], others: list[float]) -> str:
    return " / ".join(f"{a / b:.2f}" for a, b in zip(times, others, strict=False))
