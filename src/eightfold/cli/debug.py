"""`eightfold debug`."""

from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Argument, Option

import eightfold as ef
from eightfold.cli import options
from eightfold.cli.output import Outcome, summary, table
from eightfold.errors import listing

Quantized = Annotated[
    Path | None,
    Argument(
        metavar="[QUANTIZED]",
        help="Any tool's Q/DQ .onnx or .tflite file, or a QAT model. By default, FLOAT quantized.",
    ),
]
Html = Annotated[
    Path | None,
    Option(metavar="FILE.html", parser=options.output, help="Where to write the report."),
]
Csv = Annotated[
    Path | None,
    Option(metavar="FILE.csv", parser=options.output, help="Where to write each layer's figures."),
]
Top = Annotated[int, Option(metavar="N", min=1, help="How many layers of the ranking to print.")]


def debug(
    float_model: options.FloatModel,
    data: options.Data,
    quantized: Quantized = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    html: Html = None,
    csv: Csv = None,
    top: Top = 5,
    save_config: options.SaveConfig = None,
    config: options.Config = None,
    target: options.Target = None,
    effort: options.Effort = None,
    exclude: options.Exclude = None,
    trust: options.Trust = False,
) -> Outcome:
    """Find the layers that lose the most accuracy, and why.

    Ranks the layers by their effect on the model's output, and says what mends the worst.
    """
    from eightfold.debugging.debugger import BETTER_WITHOUT_RULES

    options.check_outputs(
        [html, csv, save_config],
        [float_model, quantized, *options.data_paths(data).values(), config],
    )
    options.check_formats({".html": html, ".csv": csv, ".toml": save_config})
    is_configured = config or target or effort or exclude
    debugger = ef.QuantizationDebugger(
        options.load_model(float_model, trust),
        options.open_data(data, float_model, resize, mean, std),
        quantized_model=quantized and options.load_model(quantized, trust),
        config=options.open_config(config, target, effort, exclude) if is_configured else None,
        target=target,
    )
    ranking, verdict = debugger.ranking(), debugger.verdict()
    if html:
        debugger.save_report(html)
    if csv:
        debugger.layer_statistics_dump(csv)
    suggested = debugger.suggested_config()
    if save_config:
        suggested.save(save_config)

    rows = (
        (rank, x.name, x.op_type, f"{x.score:.1%}", _format_layer_sqnr(x.sqnr, x.samples), x.cause)
        for rank, x in enumerate(ranking[:top], 1)
        if x.samples or x.score
    )
    headings = ("Rank", "Layer", "Operator", "Share of noise", "Output SQNR alone", "Cause")
    blocks: list[str | Table] = [
        summary(
            [
                ("Verdict", f"{verdict.verdict or 'none'}. {verdict.headline}"),
                *(("Note", note) for note in verdict.notes),
            ]
        ),
        table(headings, rows),
    ]
    needs_no_rules = BETTER_WITHOUT_RULES in verdict.notes
    for finding in (finding for finding in ranking[:top] if finding.alarm):
        account = [("Layer", finding.name), ("Why", finding.diagnosis)]
        remedy = [("Remedy", finding.remedy)]
        remedy += [("Rule", f"{name}: {setting}") for name, setting in finding.rules.items()]
        blocks.append(summary(account if needs_no_rules else account + remedy))
    if unshown := [finding.name for finding in ranking[top:] if finding.alarm]:
        blocks.append(f"These layers raise an alarm too, and --top shows them: {listing(unshown)}.")
    if needs_no_rules:
        blocks.append("To mend it, run `eightfold quantize` on the float model.")
    elif any(finding.alarm and finding.rules for finding in ranking):
        saving = "" if save_config else "write these rules with --save-config FILE.toml, then "
        blocks.append(f"To mend it, {saving}quantize with --config {save_config or 'FILE.toml'}.")
    if written := [str(path) for path in (html, csv, save_config) if path]:
        blocks.append(f"Wrote {' and '.join(written)}.")
    document = {
        "healthy": verdict.healthy,
        "verdict": verdict.verdict,
        "headline": verdict.headline,
        "notes": verdict.notes,
        "ranking": [finding.to_dict() for finding in ranking],
        "config": suggested.to_toml(),
        "model_statistics": debugger.model_statistics,
        "layer_statistics": debugger.layer_statistics,
    }
    return Outcome(document, blocks)


def _format_layer_sqnr(sqnr: float, samples: int) -> str:
    return f"{sqnr:.1f} dB" if samples else f"about {sqnr:.0f} dB"
