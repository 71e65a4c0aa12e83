"""Whisper's two halves. Each is judged by the words that it gives with the other half in float."""

import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import samples
from benchmarks.measuring import Score
from benchmarks.tasks.base import Run, Samples, Task, Trial, exported, runner, tokenizer
from benchmarks.tasks.scores import error_rate
from benchmarks.tasks.speech import RATE, spoken

PROMPT = [50258, 50259, 50359, 50363]  # Start, English, transcribe, no timestamps.
END = 50257  # Every later token is a special one.
LONGEST = 48  # A ruined model may never stop.
UNIT = "Words wrong, %"
STEPS = 3  # The decoder's samples from each sentence: the prompt, a middle step and the last.


def part(size: str, name: str):
    return exported(f"whisper-{size}-{name}", f"whisper_{name}", f"openai/whisper-{size}")


@cache
def in_float(size: str, name: str) -> Run:
    return runner(part(size, name)())


def spectrograms(data: Path, split: str, tested: int) -> Samples:
    """One sentence that ends early moves the score of a small test by several points."""
    from transformers import WhisperFeatureExtractor

    texts = samples.sentences(data, split, 8 if split == "calibration" else tested)
    extract = partial(WhisperFeatureExtractor(), sampling_rate=RATE, return_tensors="np")
    return Samples([{"input": extract(spoken(text)).input_features} for text in texts], texts)


def named(prefix: str, tensors: list[np.ndarray]) -> dict:
    return {f"{prefix}.{i // 2}.{('key', 'value')[i % 2]}": x for i, x in enumerate(tensors)}


def first_step(size: str, states: np.ndarray) -> dict:
    cross = in_float(size, "cross")({"states": states})
    prompt = {"input_ids": np.array([PROMPT]), "position_ids": np.arange(len(PROMPT))[None]}
    return prompt | named("past", [x[:, :, :0].copy() for x in cross]) | named("cross", cross)


def greedy(decoder: Run, feeds: dict) -> Iterator[tuple[dict, int]]:
    """Each step's feeds, and the token that it chose."""
    for position in range(len(PROMPT), LONGEST):
        logits, *present = decoder(feeds)
        token = int(logits[0, -1, : END + 1].argmax())
        yield feeds, token
        if token == END:
            return
        step = {"input_ids": np.array([[token]]), "position_ids": np.array([[position]])}
        feeds = feeds | step | named("past", present)


def decoder_steps(data: Path, split: str) -> Samples:
    sounds, texts = spectrograms(data, split, 32)  # Each holds 18 MB of cache.
    feeds = []
    for sound in sounds:
        start = first_step("tiny", in_float("tiny", "encoder")(sound)[0])
        steps = [each for each, _ in greedy(in_float("tiny", "decoder"), start)]
        feeds += [steps[at] for at in np.linspace(0, len(steps) - 1, STEPS, dtype=int)]
    return Samples(feeds, texts)


def word_errors(decoder: Run, starts, texts: list[str]) -> Score:
    def words(text: str) -> list[str]:
        return re.findall(r"[\w']+", text.lower())

    decode = partial(
        tokenizer("openai/whisper-tiny").decode,
        skip_special_tokens=True,
        clean_up_tokenization_spaces=False,
    )
    heard = [decode([token for _, token in greedy(decoder, start)]) for start in starts]
    return error_rate([*map(words, heard)], [*map(words, texts)])


def encoder_errors(size: str, trial: Trial) -> Score:
    starts = (first_step(size, states) for states in trial.outputs)
    return word_errors(in_float(size, "decoder"), starts, trial.truths)


def decoder_errors(trial: Trial) -> Score:
    return word_errors(trial.run, trial.feeds[::STEPS], trial.truths)


def encoder(name: str, size: str, tested: int, dynamo: bool = False) -> Task:
    file = f"whisper-{size}-encoder{'-dynamo' * dynamo}"
    path = exported(file, "whisper_encoder", f"openai/whisper-{size}", dynamo)
    title = f"Whisper-{size} encoder{', dynamo' * dynamo}"
    score = partial(encoder_errors, size)
    return Task(name, title, path, partial(spectrograms, tested=tested), score, UNIT, 5)


TASKS = [
    encoder("whisper-encoder", "tiny", 128),
    Task(
        "whisper-decoder",
        "Whisper-tiny decoder with a cache",
        part("tiny", "decoder"),
        decoder_steps,
        decoder_errors,
        UNIT,
        5,
        timed=lambda feeds: feeds[1:2],
    ),
    encoder("whisper-base", "base", 64, dynamo=True),
]
