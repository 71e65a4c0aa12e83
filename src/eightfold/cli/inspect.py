"""`eightfold inspect`."""

from collections import Counter
from dataclasses import asdict, astuple

from rich.table import Table

from eightfold.cli import options
from eightfold.cli.output import Outcome, table
from eightfold.errors import ConfigError

_HEADINGS = ("Layer", "Operator", "Status", "Inputs", "Weights", "Rule", "Reason")
_TITLES = {
    "eightfold": "{model} was quantized for {target}.",
    "float": "{model} is a float model. This is how it would be quantized for {target}.",
    "foreign": "{model} was quantized by another tool. This is how {runtime} runs it.",
}


def inspect(
    model: options.Model,
    config: options.Config = None,
    target: options.Target = None,
    exclude: options.Exclude = None,
    trust: options.Trust = False,
) -> Outcome:
    """Show what is quantized, layer by layer, and why not.

    For a float model, shows what `quantize` would do with the same options. For another tool's
    file, shows which layers its runtime runs in integers.
    """
    from eightfold.inspection import inspect_model, named_operators

    settings = options.open_config(config, target, exclude=exclude)
    found = inspect_model(options.load_model(model, trust), settings)
    if found.kind != "float" and (
        config or exclude or (target and settings.target != found.target)
    ):
        raise ConfigError(
            f"{model} is already quantized. --config, --target and --exclude are for a float model."
        )
    counts = Counter(row.status for row in found.layers)
    rows = [astuple(row) for row in found.layers]
    used = [index for index in range(len(_HEADINGS)) if any(row[index] for row in rows)]
    runtime = "LiteRT" if found.target == "litert" else "ONNX Runtime"
    outside = named_operators(found.outside_xnnpack)
    blocks: tuple[str | Table, ...] = (
        _TITLES[found.kind].format(model=model, target=found.target, runtime=runtime),
        table([_HEADINGS[i] for i in used], ([row[i] for i in used] for row in rows)),
        ", ".join(f"{count} {status}" for status, count in counts.most_common()) + ".",
        *([f"Outside XNNPACK: {outside}."] if outside else []),
    )
    return Outcome({"model": model, "counts": counts} | asdict(found), blocks)
