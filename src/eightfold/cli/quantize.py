"""`eightfold quantize`."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import eightfold as ef
from eightfold.cli import options
from eightfold.cli.output import Outcome, held_out_rows, summary
from eightfold.errors import ConfigError, DataError, MissingExtraError, ModelError, OutputError

_log = logging.getLogger(__name__)

Statistics = Annotated[
    Path | None,
    Option(metavar="FILE", help="Saved statistics of this model, to calibrate without --data."),
]
IntegerIO = Annotated[
    bool, Option("--integer-io", help="Make the file take and give integer codes, not floats.")
]
ChannelsLast = Annotated[
    bool, Option("--channels-last", help="Give a .tflite file NHWC images where MODEL has NCHW.")
]
NoRepair = Annotated[
    bool, Option("--no-repair", help="Leave a poor result as it is, and only warn of it.")
]


def quantize(
    model: options.Model,
    out: options.Output,
    data: options.OptionalData = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    config: options.Config = None,
    target: options.Target = None,
    effort: options.Effort = None,
    exclude: options.Exclude = None,
    statistics: Statistics = None,
    integer_io: IntegerIO = False,
    no_repair: NoRepair = False,
    channels_last: ChannelsLast = False,
    trust: options.Trust = False,
) -> Outcome:
    """Write a model as an INT8 ONNX or .tflite file, and measure it.

    About 100 real inputs calibrate it. A QAT .keras file keeps its trained scales, so it needs no
    data; nor do dynamic-range and weight-only configs, or Hugging Face's transformers.
    """
    from eightfold.frontends import is_qat
    from eightfold.frontends.signatures import several_in
    from eightfold.generative import GenerativeModel
    from eightfold.quant_config import check_suffix

    inputs = [*options.data_paths(data).values(), config, statistics]
    load, output = options.load_for_output(model, trust, out, [], inputs)
    settings = options.open_config(config, target, effort, exclude)
    if integer_io:
        settings = settings.replace(integer_io=True)
    if channels_last:
        settings = settings.replace(channels_last=True)
    if no_repair:
        settings = settings.replace(repair=False)
    samples = options.open_data(data, model, resize, mean, std)
    opened = load()
    if is_qat(opened):
        result = ef.convert(opened, samples)
        is_retargeted = target is not None and settings.target != result.plan.target
        if (
            config
            or is_retargeted
            or effort
            or exclude
            or statistics
            or integer_io
            or channels_last
        ):
            raise ConfigError(
                f"{model} was trained with its own settings, for {result.plan.target!r}. Leave out "
                "--config, --target, --effort, --exclude, --statistics, --integer-io and "
                "--channels-last, or give those settings to prepare_qat and train again."
            )
        try:
            check_suffix(output, result.config)
        except OutputError as error:
            raise OutputError(
                f"{error} A QAT model's target is chosen in prepare_qat, before training."
            ) from error
    else:
        settings = options.for_output(settings, model, output, target)
        try:
            result = ef.quantize(opened, samples, config=settings, statistics=statistics)
        except DataError as error:
            if data or statistics or several_in(opened) or options.takes_raw_data(model):
                raise
            raise DataError(
                f"{model} needs calibration data: pass about 100 real inputs with --data. Only a "
                'config with activation = "Dynamic" or "float" does without.'
            ) from error

    result.save(output)
    if isinstance(result, GenerativeModel):  # Its check has already run it as a client does.
        verification = result.summary()
    else:
        verification = samples and _verified(result, samples, opened if is_qat(opened) else None)
    document = {"output": output, "target": result.plan.target, "verified": bool(verification)}
    document |= {"verdict": result.check.verdict, "check": asdict(result.check)}
    repairs = [("Repaired", repair) for repair in result.check.repairs]
    written = f"Wrote {output} for {result.plan.target}."
    if verification:
        # `verify` ran on the calibration samples, so the check's verdict overrides its own.
        verification = replace(verification, verdict=result.check.verdict)
        verdict, *rows = verification.rows()
        if not data:
            verdict = (verdict[0], f"{verdict[1]}, on Eightfold's own texts")
        rows = [verdict, *held_out_rows(result.check), *rows]
        return Outcome(document | verification.to_dict(), [written, summary([*rows, *repairs])])
    size = sum(x.stat().st_size for x in (output.rglob("*.onnx*") if output.is_dir() else [output]))
    rows = [("Size", f"{size / 1e6:.2f} MB"), ("Not measured", "`eightfold verify` does that")]
    if result.check.verdict and not data:
        checked = f"{result.check.verdict}, on Eightfold's own texts"
        rows = [("Verdict", checked), rows[0], ("Your data", "`eightfold verify` measures that")]
    return Outcome(document | {"quantized_bytes": size}, [written, summary(rows)])


def _verified(result: "ef.QuantizedModel", samples: Any, qat: Any) -> "ef.Verification | None":
    """Verify the result. On failure, warn and return `None`, since the file is still useful."""
    try:
        return result.verify(samples) if qat is None else ef.verify(qat, result, samples)
    except (DataError, MemoryError, MissingExtraError, ModelError) as error:
        _log.warning("The file could not be verified. %s", error)
        return None
