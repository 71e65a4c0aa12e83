"""wav2vec2, Silero and Piper. The speech is espeak-ng's, so that program must be on the PATH."""

import io
import json
import re
import subprocess
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.signal import resample_poly, stft

from benchmarks import models, samples
from benchmarks.measuring import Score
from benchmarks.tasks.base import CONVOLUTIONAL, Run, Samples, Task, Trial, runner, tokenizer
from benchmarks.tasks.scores import error_rate

RATE = 16000
FRAME, CONTEXT = 512, 64  # Silero's.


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


def utterances(feeds: Callable[[str, int], dict], data: Path, split: str) -> Samples:
    texts, seed = {
        "calibration": (samples.sentences(data, "calibration", 16), 0),
        "test": (samples.sentences(data, "test", 64), 1000),
    }[split]
    return Samples([feeds(text, seed + index) for index, text in enumerate(texts)], texts)


def silero_frames(name: str, data: Path, split: str) -> Samples:
    """A feed for each frame, with the state that float had there. A stream starts from zeros."""
    run, feeds = runner(models.silero(name)), []
    for utterance in utterances(silero_feeds, data, split).feeds[: None if split == "test" else 8]:
        state = np.zeros((2, 1, 128), np.float32)
        for frame in utterance["input"]:
            feeds.append({"input": frame[None], "state": state, "sr": np.array(RATE)})
            state = run(feeds[-1])[1]
    return Samples(feeds)


def streamed(run: Run, feeds: list[dict]) -> list[np.ndarray]:
    """Each file carries its own state, so that its errors add up as they would in use."""
    chances, state = [], None
    for each in feeds:
        chance, state = run(each | {"state": state} if each["state"].any() else each)
        chances.append(chance)
    return chances


def character_errors(trial: Trial) -> Score:
    heard = [tokenizer(models.WAV2VEC2).decode(x[0].argmax(axis=-1)) for x in trial.outputs]
    return error_rate(heard, [re.sub(r"[^A-Z' ]", "", text.upper()) for text in trial.truths])


def changed_decisions(trial: Trial) -> Score:
    """The frames of one stream are not independent, so each stream counts as one sample."""
    pairs = zip(trial.outputs, trial.exact, strict=True)
    changed = [(ours > 0.5) != (theirs > 0.5) for ours, theirs in pairs]
    streams = np.cumsum([not np.any(each.get("state", 0)) for each in trial.feeds]) - 1
    counts = np.bincount(streams, [x.sum() for x in changed])
    return Score.percent(counts, np.bincount(streams, [x.size for x in changed]))


def spectral_distance(trial: Trial) -> Score:
    """The mean distance in dB between log spectra, with each frame matched to its nearest."""

    def spectrum(sound: np.ndarray) -> np.ndarray:
        return 20 * np.log10(np.abs(stft(sound.ravel().astype(float), nperseg=512)[2].T) + 1e-4)

    distances = []
    for ours, theirs in zip(map(spectrum, trial.outputs), map(spectrum, trial.exact), strict=True):
        squares = (ours**2).sum(1) + (theirs**2).sum(1)[:, None] - 2 * theirs @ ours.T
        distances.append(np.sqrt(squares.min(axis=1).clip(0) / ours.shape[1]).mean())
    return Score.mean(distances)


convolutional = partial(Task, recipes=CONVOLUTIONAL)
silero = partial(convolutional, score=changed_decisions, unit="Decisions changed, %", slack=2)


def silero_stream(name: str, title: str, file: str) -> Task:
    path, frames = partial(models.silero, file), partial(silero_frames, file)
    return silero(name, title, path, frames, read=streamed)


TASKS = [
    Task(
        "wav2vec2",
        "wav2vec2-base",
        models.wav2vec2,
        partial(utterances, wav2vec2_feeds),
        character_errors,
        "Characters wrong, %",
        3,
    ),
    silero_stream("silero-if", "Silero VAD, with `If`", "silero_vad"),
    silero_stream("silero-op15", "Silero VAD, opset 15", "silero_vad_16k_op15"),
    silero(
        "silero",
        "Silero VAD, sequence",
        models.silero,
        partial(utterances, silero_feeds),
    ),
    convolutional(
        "piper",
        "Piper",
        models.piper,
        partial(utterances, piper_feeds),
        spectral_distance,
        "dB from float's spectrum",
        6,
    ),
]
