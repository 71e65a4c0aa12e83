"""The default beside plain min-max on unseen data, when the calibration set is a poor sample."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import eightfold as ef
from benchmarks import calibration_sets, measuring, samples
from benchmarks.page import Row
from benchmarks.tasks import TASKS, language
from benchmarks.tasks.base import first_outputs, runner


def _with_sets(name: str, data: Path, seed: int) -> tuple[dict[str, list[dict]], list[dict]]:
    """The feeds of each kind of calibration set, and those of the test."""
    if name == "minilm":
        sets, tested = calibration_sets.sentence_sets(data, seed)
        feeds = partial(samples.tokenized, language.MINILM, inputs=language.INPUTS, size=1)
        return {kind: feeds(texts) for kind, texts in sets.items()}, feeds(tested)
    if name == "table":
        sets, tested = calibration_sets.table_sets(seed)
    else:
        normalization = "lite0" if name == "lite0" else "resnet18"
        sets, tested = calibration_sets.photo_sets(data, normalization, seed)
    named = {kind: [{"input": x} for x in batches] for kind, batches in sets.items()}
    return named, [{"input": x} for x in tested]


def _row(name: str, data: Path, seed: int = 0) -> Row:
    task = TASKS.get(name)
    path = task.path(data) if task else calibration_sets.table_model()
    read = task.read if task else first_outputs
    sets, tested = _with_sets(name, data, seed)
    expected, row = read(runner(path), tested), {"Model": task.title if task else "Sensor table"}
    for kind, feeds in sets.items():
        with warnings.catch_warnings(action="ignore"):
            files = [ef.quantize(path, feeds, effort=effort) for effort in ("default", "fast")]
        outputs = (read(runner(file.model.SerializeToString()), tested) for file in files)
        row[kind] = " / ".join(f"{measuring.sqnr(expected, each):.1f}" for each in outputs)
    return row


def unseen(data: Path) -> Iterator[Row]:
    for name in ("resnet18", "lite0", "resnet50", "minilm", "table"):
        yield _row(name, data)
