"""Each verdict beside the task's own score, for the benchmark's models spoiled by degrees."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import eightfold as ef
from benchmarks.models import RUN
from benchmarks.page import Row
from benchmarks.tasks import TASKS
from benchmarks.tasks.base import Task, runner, stored

# The judge's limits were set on the first models, and only tried on the others.
FITTED = "resnet18 minilm-16 distilbert-16 ocr-rec silero whisper-encoder distilgpt2 piper".split()
STRANGERS = "lite0 resnet50 dinov2 detr ocr-det ocr-cls wav2vec2 t5 whisper-decoder".split()

FORETOLD = (
    "resnet18 lite0 resnet50 vit detr dinov2 ocr-rec ocr-det ocr-cls ocr-det-v3 whisper-encoder "
    "whisper-decoder whisper-base wav2vec2 silero piper minilm distilbert smollm2 t5 distilgpt2"
).split()
_MOST_VERIFIED = dict.fromkeys(("whisper-encoder", "whisper-base", "whisper-decoder"), 24)

SPOILINGS = {
    "8 bits": {},
    "6-bit activations": {"activation": ef.quanters.MinMax(bits=6)},
    "5-bit weights": {"weight": ef.quanters.MinMax(bits=5)},
    "4-bit weights": {"weight": ef.quanters.MinMax(bits=4)},
    "3-bit weights": {"weight": ef.quanters.MinMax(bits=3)},
}
# A score has collapsed once it has lost this many times the slack within which it holds.
COLLAPSE = 4


@dataclass(frozen=True)
class Spoiled:
    verdict: str | None
    score: float
    state: str


def _spoiled(task: Task, data: Path, settings: dict) -> Spoiled:
    """The verdict is the check's, which sees none of the samples that are scored."""
    config, exact = ef.QuantConfig(**settings, repair=not settings), _float_score(task, data)
    with warnings.catch_warnings(action="ignore"):
        result = ef.quantize(task.path(data), task.calibration(data), config=config)
    score = task.score(task.trial(runner(result.model.SerializeToString()), data))
    lost = (score - exact) / task.slack
    state = "holds" if lost <= 1 else "collapsed" if lost >= COLLAPSE else "dropped"
    return Spoiled(result.check.verdict, score, state)


def _float_score(task: Task, data: Path) -> float:
    def score() -> float:
        return task.score(task.trial(runner(task.path(data)), data))

    return stored(RUN / "verdicts" / f"{task.name}.pickle", score)


def verdicts(data: Path) -> Iterator[Row]:
    marks = {"holds": "", "dropped": "↓", "collapsed": "✗"}
    for name in (*FITTED, *STRANGERS):
        task = TASKS[name]
        row = {
            "Model": f"{task.title}{'*' if name in FITTED else ''} ({task.unit})",
            "Float": f"{_float_score(task, data):.3g}",
        }
        for index, (title, settings) in enumerate(SPOILINGS.items()):
            file = stored(
                RUN / "verdicts" / f"{name}-{index}.pickle", _spoiled, task, data, settings
            )
            row[title] = f"{file.score:.3g}{marks[file.state]} {file.verdict}"
        yield row


def foretold_row(task: Task, data: Path, result: ef.QuantizedModel) -> Row:
    check, other = result.check, result.verify(task.test(data)[: _MOST_VERIFIED.get(task.name)])
    return {
        "Model": task.title,
        "Verdict": check.verdict,
        "Check's SQNR": "" if check.sqnr is None else f"{check.sqnr:.1f}",
        "Its samples": str(check.samples),
        "`verify`'s verdict": other.verdict,
        "`verify`'s SQNR": f"{other.sqnr:.1f}" if other.is_representative else "",
    }


def foretold(data: Path) -> Iterator[Row]:
    """The check of each default file, beside `verify` on other samples from the same source."""
    for name in FORETOLD:
        task = TASKS[name]
        with warnings.catch_warnings(action="ignore"):
            result = ef.quantize(task.path(data), task.calibration(data))
        yield foretold_row(task, data, result)
