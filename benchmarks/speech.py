"""Speech models, each judged by its own task: `quantize` with no settings, and `tune`.

The speech is espeak-ng reading sentences, so that program must be on the PATH. Every file is run
here in plain ONNX Runtime, on other samples than Eightfold was given.
"""

import argparse
import io
import json
import re
import subprocess
import time
import wave
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
import numpy as np
import samples
from onnxruntime.quantization import quantize_dynamic
from peers import session
from scipy.signal import resample_poly, stft

import eightfold as ef
from eightfold.analysis.timing import interleaved_medians

RATE = 16000
FRAME, CONTEXT = 512, 64  # Silero's.


def sentences(data: Path, split: str, count: int) -> list[str]:
    texts = dict.fromkeys(row["sentence1"] for row in samples.table(data, f"stsb_{split}"))
    return list(texts)[:: max(len(texts) // count, 1)][:count]


def espeak(text: str, *options: str) -> bytes:
    command = ["espeak-ng", "-v", "en-us", "-s", "150", *options]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


def spoken(text: str) -> np.ndarray:
    with wave.open(io.BytesIO(espeak(text, "--stdout"))) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        return resample_poly(sound, RATE, file.getframerate()).astype(np.float32)


def wav2vec2_feeds(text: str, seed: int) -> dict:
    sound = spoken(text)
    return {"input": ((sound - sound.mean()) / sound.std())[None]}


def silero_feeds(text: str, seed: int) -> dict:
    """A sentence between two pauses, at a random loudness and with some noise."""
    random = np.random.default_rng(seed)
    sound = np.pad(spoken(text), RATE // 2) * random.uniform(0.1, 1)
    sound = np.pad(sound + random.normal(0, random.uniform(0.001, 0.02), len(sound)), (CONTEXT, 0))
    frames = np.lib.stride_tricks.sliding_window_view(sound, FRAME + CONTEXT)[::FRAME]
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": frames.astype(np.float32), "h": state, "c": state}


def piper_feeds(text: str, seed: int) -> dict:
    """Its own noise is turned off, so that two files can be compared."""
    table = json.loads(models.piper(".json").read_text(encoding="utf-8"))["phoneme_id_map"]
    phonemes = ["^", *" ".join(espeak(text, "-q", "--ipa").decode().split()), "$"]
    ids = [x for phoneme in phonemes if phoneme in table for x in table[phoneme] + table["_"]]
    scales = np.float32([0, 1, 0])
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def edit_distance(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        before, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(before[j] + (x != y), before[j + 1] + 1, row[j] + 1))
    return row[-1]


def character_errors(outputs: list, exact: list, texts: list[str]) -> float:
    from transformers import AutoTokenizer

    decode = AutoTokenizer.from_pretrained(models.WAV2VEC2).decode
    truths = [re.sub(r"[^A-Z' ]", "", text.upper()) for text in texts]
    heard = [decode(logits[0].argmax(axis=-1)) for logits in outputs]
    return 100 * sum(map(edit_distance, heard, truths)) / sum(map(len, truths))


def changed_decisions(outputs: list, exact: list, texts: list[str]) -> float:
    return 100 * float(np.mean((np.concatenate(outputs) > 0.5) != (np.concatenate(exact) > 0.5)))


def spectral_distance(outputs: list, exact: list, texts: list[str]) -> float:
    """The mean distance in dB between log spectra, with each frame matched to its nearest."""

    def spectrum(sound: np.ndarray) -> np.ndarray:
        return 20 * np.log10(np.abs(stft(sound.ravel(), nperseg=512)[2].T) + 1e-4)

    distances = []
    for ours, theirs in zip(map(spectrum, outputs), map(spectrum, exact), strict=True):
        squares = (ours**2).sum(1) + (theirs**2).sum(1)[:, None] - 2 * theirs @ ours.T
        distances.append(np.sqrt(squares.min(axis=1).clip(0) / ours.shape[1]).mean())
    return float(np.mean(distances))


@dataclass(frozen=True)
class Task:
    """`loss` is lower for a better file. `budget` is how much of it `tune` may add."""

    path: Callable[[], Path]
    feeds: Callable[[str, int], dict]
    loss: Callable[[list, list, list[str]], float]
    unit: str
    budget: float | None = None
    dynamic_operators: tuple[str, ...] | None = None

    def samples(self, texts: list[str], seed: int = 0) -> list[dict]:
        return [self.feeds(text, seed + index) for index, text in enumerate(texts)]


TASKS = {
    "wav2vec2": Task(
        models.wav2vec2, wav2vec2_feeds, character_errors, "% of characters", None, ("MatMul",)
    ),
    "silero": Task(models.silero, silero_feeds, changed_decisions, "% of decisions", 0.5),
    "piper": Task(models.piper, piper_feeds, spectral_distance, "dB of spectrum", 4),
}


def first_outputs(run: Callable, feeds: list[dict]) -> list[np.ndarray]:
    return [run(each)[0] for each in feeds]


def runner(path: Path) -> Callable:
    return partial(session(path).run, None)


def tuned(task: Task, data: Path, calibration: list[dict]):
    texts = sentences(data, "calibration", 48)[1::2]
    feeds = task.samples(texts, seed=500)
    exact = first_outputs(runner(task.path()), feeds)

    def evaluate(predict: Callable) -> float:
        return -task.loss(first_outputs(predict, feeds), exact, texts)

    result = ef.tune(task.path(), calibration, max_drop=task.budget, evaluate=evaluate)
    print(f"  {result}, after {len(result.trials)} trials")
    return result


def measure(name: str, data: Path, recipes: list[str]) -> None:
    task, folder = TASKS[name], models.CACHE / "speech" / name
    folder.mkdir(parents=True, exist_ok=True)
    calibration, texts = (
        task.samples(sentences(data, "calibration", 16)),
        sentences(data, "test", 24),
    )
    operators = task.dynamic_operators
    makers = {
        "dynamic": lambda to: quantize_dynamic(task.path(), to, op_types_to_quantize=operators),
        "unrepaired": lambda to: ef.quantize(
            task.path(), calibration, config=ef.QuantConfig(repair=False)
        ).save(to),
        "default": lambda to: ef.quantize(task.path(), calibration).save(to),
        "tune": lambda to: tuned(task, data, calibration).save(to),
    }
    paths, seconds = {"float": task.path()}, {"float": 0.0}
    for recipe in (x for x in recipes if x != "tune" or task.budget):
        paths[recipe], start = folder / f"{recipe}.onnx", time.process_time()
        makers[recipe](paths[recipe])
        seconds[recipe] = time.process_time() - start
    feeds, runs = task.samples(texts, seed=1000), [runner(path) for path in paths.values()]
    exact, *_ = outputs = [first_outputs(run, feeds) for run in runs]
    times = interleaved_medians([partial(run, feeds[0]) for run in runs], seconds=6)
    for (recipe, path), actual, latency in zip(paths.items(), outputs, times, strict=True):
        a, b = (np.concatenate([x.ravel() for x in each]) for each in (exact, actual))
        is_compared = recipe != "float" and all(
            x.shape == y.shape for x, y in zip(exact, actual, strict=True)
        )
        sqnr = f"{10 * np.log10(a @ a / np.square(a - b).sum()):5.1f} dB" if is_compared else ""
        print(
            f"{name:<9} {recipe:<11} {task.loss(actual, exact, texts):6.2f} {task.unit} {sqnr:>8} "
            f"{path.stat().st_size / 1e6:7.2f} MB  {latency / times[0]:.2f} of float  "
            f"{seconds[recipe]:4.0f} CPU s"
        )


if __name__ == "__main__":
    recipes = ["dynamic", "unrepaired", "default", "tune"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of real samples")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--recipes", nargs="+", choices=recipes, default=recipes)
    options = parser.parse_args()
    for model in options.models:
        measure(model, options.data, options.recipes)
