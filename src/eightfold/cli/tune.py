"""`eightfold tune`."""

from typing import Annotated

from typer import Option

import eightfold as ef
from eightfold.cli import options
from eightfold.cli.output import Outcome, summary, table
from eightfold.errors import ConfigError, DataError

MaxDrop = Annotated[
    float | None,
    Option(metavar="FRACTION", min=0, max=1, help="The accuracy to give up: 0.01 is a point."),
]
MinSqnr = Annotated[
    float | None, Option(metavar="DB", help="The least SQNR against the float model's outputs.")
]
MaxSize = Annotated[
    float | None,
    Option(
        metavar="SHARE", help="The largest file, as a share of float's: layers get 4 or 8 bits."
    ),
]
MaxSeconds = Annotated[
    float | None, Option(metavar="SECONDS", min=0, help="When to settle for the best so far.")
]
MaxEvaluations = Annotated[int, Option(metavar="N", min=1, help="The most models to score.")]


def tune(
    model: options.Model,
    out: options.Output,
    data: options.OptionalData = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    max_drop: MaxDrop = None,
    min_sqnr: MinSqnr = None,
    max_size: MaxSize = None,
    max_seconds: MaxSeconds = None,
    max_evaluations: MaxEvaluations = 32,
    save_config: options.SaveConfig = None,
    config: options.Config = None,
    target: options.Target = None,
    effort: options.Effort = None,
    exclude: options.Exclude = None,
    trust: options.Trust = False,
) -> Outcome:
    """Find the fastest model that meets an accuracy budget, or the most accurate within a size.

    Scores come from samples held out of calibration. Ctrl-C writes the best model so far. A missed
    budget writes the nearest model, and gives exit status 1.
    """
    from eightfold.frontends.signatures import several_in

    if max_drop is None and min_sqnr is None and max_size is None:
        raise ConfigError(
            "Give a budget: --max-drop if the data has labels, --min-sqnr or --max-size."
        )
    if not (data or options.takes_raw_data(model)):
        raise DataError("Tuning needs data: pass about 100 real inputs with --data.")
    inputs = [*options.data_paths(data).values(), config]
    load, output = options.load_for_output(model, trust, out, [save_config], inputs)
    options.check_formats({".toml": save_config})
    settings = options.for_output(
        options.open_config(config, target, effort, exclude), model, output, target
    )
    if save_config and settings.target == "litert" and several_in(model):
        raise ConfigError(
            f"Each signature of {model} is tuned to a config of its own, so --save-config has none "
            "to write. In Python they are in `result.signatures`."
        )
    result = ef.tune(
        load(),
        options.open_data(data, model, resize, mean, std),
        max_drop=max_drop,
        min_sqnr=min_sqnr,
        max_size=max_size,
        max_seconds=max_seconds,
        max_evaluations=max_evaluations,
        config=settings,
    )
    result.save(output)
    if save_config:
        result.config.save(save_config)

    trials = [
        {"change": x.change, "met_budget": x.met_budget, **vars(x.scores)} for x in result.trials
    ]
    steps = (
        (
            f"{x.scores.sqnr:.1f} dB",
            _percent(x.scores.score),
            "met" if x.met_budget else "missed",
            x.change,
        )
        for x in result.trials
    )
    rows = [("Budget", "met" if result.met_budget else "missed"), ("SQNR", f"{result.sqnr:.1f} dB")]
    rows.insert(0, ("Verdict", result.check.verdict or "None: no output could be judged"))
    if result.score is not None:
        rows.append(("Accuracy", f"{_percent(result.score)}, float {_percent(result.float_score)}"))
    if result.size is not None:
        rows.append(("Size", f"{result.size:.3f} of float's"))
    rows.append(("Left in float", ", ".join(result.float_layers) or "no layer"))
    if result.stopped_by:
        rows.append(("Stopped by", result.stopped_by.replace("max_", "--max-")))
    fields = "met_budget float_score score drop sqnr size float_layers stopped_by seconds".split()
    document = {"output": output, **{name: getattr(result, name) for name in fields}}
    document["verdict"] = result.check.verdict
    written = " and ".join(str(path) for path in (output, save_config) if path)
    more = " Allow a longer search, or go on from its config." if result.stopped_by else ""
    missed = f"No model that was tried meets the budget. {output} came nearest.{more}"
    return Outcome(
        document | {"trials": trials, "config": result.config.to_toml()},
        [table(("SQNR", "Accuracy", "Budget", "Tried"), steps), summary(rows), f"Wrote {written}."],
        [] if result.met_budget else [missed],
    )


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"
