"""Models of text: encoders at fixed shapes, language models, and translation."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from benchmarks import models, samples
from benchmarks.measuring import Score
from benchmarks.tasks.base import Run, Samples, Task, Trial, exported, runner, tokenizer
from benchmarks.tasks.scores import agreement, cosine

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
T5 = "google-t5/t5-small"
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
PROMPT = 64

smollm2 = exported("smollm2", "cached_causal", SMOLLM2)
t5 = exported("t5", "t5", T5)


def padded(name: str, texts: list[str], inputs: list[str], tokens: int | None) -> Samples:
    options = {"padding": "max_length", "max_length": tokens} if tokens else {}
    return Samples(samples.tokenized(name, texts, inputs, 1, return_token_type_ids=True, **options))


def _count(tokens: int | None, split: str) -> int:
    """Long texts are slow to score, so there are fewer of them."""
    if split == "calibration":
        return 24 if tokens else 64
    return 250 if tokens and tokens > 16 else 500


def short_and_long(feeds: list[dict]) -> list[dict]:
    return [{name: np.resize(x, (1, size)) for name, x in feeds[0].items()} for size in (16, 128)]


def similar_sentences(tokens: int | None, data: Path, split: str) -> Samples:
    return padded(MINILM, samples.sentences(data, split, _count(tokens, split)), INPUTS, tokens)


def long_texts(tokens: int, data: Path, split: str) -> Samples:
    """Texts of many sentences. Some are cut at `tokens`, and the others are padded to it."""
    sentences = samples.sentences(data, split, 128 if split == "calibration" else 512)
    starts = range(0, len(sentences) - 64, 4 if split == "calibration" else 19)
    texts = [" ".join(sentences[at : at + 16 * (1 + i % 4)]) for i, at in enumerate(starts)]
    return padded(MINILM, texts, INPUTS, tokens)


def reviews(tokens: int | None, data: Path, split: str) -> Samples:
    rows = samples.table(data, "sst2_dev" if split == "test" else "sst2_calibration")
    rows = rows[: _count(tokens, split)]
    return padded(models.DISTILBERT, [row["sentence"] for row in rows], INPUTS[:2], tokens)


def embeddings(run: Run, feeds: list[dict]) -> list[np.ndarray]:
    return [run(each)[0][each["attention_mask"] == 1].mean(axis=0) for each in feeds]


def passages(name: str, data: Path, split: str, count: int, tokens: int) -> np.ndarray:
    ids = tokenizer(name)(
        " ".join(samples.sentences(data, split, 128 if split == "calibration" else 512)),
        verbose=False,
    ).input_ids
    return np.array(ids[: count * tokens]).reshape(count, 1, tokens)


def fixed_passages(data: Path, split: str) -> Samples:
    texts = passages(GPT2, data, split, 16 if split == "calibration" else 48, PROMPT)
    return Samples([{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in texts])


def causal_feeds(ids: np.ndarray, past: list[np.ndarray]) -> dict:
    seen, total = past[0].shape[2], past[0].shape[2] + ids.shape[1]
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(seen, total)[None],
        **{f"past.{i // 2}.{('key', 'value')[i % 2]}": x for i, x in enumerate(past)},
    }


def prompts_and_steps(data: Path, split: str) -> Samples:
    """Prompts, then four decoding steps. The test's are longer than any that was calibrated."""
    count, tokens = (20, PROMPT) if split == "calibration" else (8, 2 * PROMPT)
    texts, run = passages(SMOLLM2, data, split, count, tokens), runner(smollm2())
    empty = [np.zeros((1, 3, 0, 64), np.float32)] * 60
    feeds = [causal_feeds(ids, empty) for ids in texts]
    for ids in texts[:4]:
        past = run(causal_feeds(ids[:, : PROMPT - 1], empty))[1:]
        feeds.append(causal_feeds(ids[:, PROMPT - 1 : PROMPT], past))
    return Samples(feeds)


def cross_entropy(trial: Trial) -> Score:
    logs = [
        np.take_along_axis(log_softmax(logits[0, :-1], axis=1), each["input_ids"].T[1:], axis=1)
        for logits, each in zip(trial.outputs, trial.feeds, strict=True)
    ]
    return Score.mean([-each.sum() for each in logs], [*map(len, logs)])


def translations(data: Path, split: str) -> Samples:
    """Float's greedy translations. A file that agrees at every position would write the same."""
    sentences = samples.sentences(data, split, 16 if split == "calibration" else 100)
    texts = [f"translate English to German: {x}" for x in sentences]
    run, feeds = runner(t5()), samples.tokenized(T5, texts, INPUTS[:2], size=1)
    for each in feeds:
        decoded = [0]
        while decoded[-1] != tokenizer(T5).eos_token_id and len(decoded) < 48:
            each["decoder_ids"] = np.array([decoded])
            decoded.append(int(run(each)[0][0, -1].argmax()))
    return Samples(feeds)


minilm = partial(Task, score=cosine, unit="Cosine to float", slack=-0.02, read=embeddings)
distilbert = partial(Task, score=agreement, unit="Labels as float, %", slack=-5, needs_folder=True)
language_model = partial(Task, score=cross_entropy, unit="Loss, nats per token", slack=0.1)


def fixed_minilm(tokens: int, texts: Callable = similar_sentences) -> Task:
    name = f"minilm-{tokens}"
    path = exported(name, "text_encoder", "AutoModel", MINILM, INPUTS, tokens)
    return minilm(name, f"MiniLM-L6, {tokens} tokens", path, partial(texts, tokens))


def fixed_distilbert(tokens: int, dynamo: bool = False) -> Task:
    name, kind = f"distilbert-{tokens}{'-dynamo' * dynamo}", "AutoModelForSequenceClassification"
    path = exported(name, "text_encoder", kind, models.DISTILBERT, INPUTS[:2], tokens, dynamo)
    title = f"DistilBERT, {tokens} tokens{', dynamo' * dynamo}"
    return distilbert(name, title, path, partial(reviews, tokens))


TASKS = [
    fixed_minilm(16),
    fixed_minilm(128),
    fixed_minilm(512, long_texts),
    minilm(
        "minilm",
        "MiniLM-L6",
        models.minilm,
        partial(similar_sentences, None),
        timed=short_and_long,
        recipes=(),
    ),
    fixed_distilbert(16),
    fixed_distilbert(128, dynamo=True),
    distilbert(
        "distilbert",
        "DistilBERT",
        models.distilbert,
        partial(reviews, None),
        timed=short_and_long,
        recipes=(),
    ),
    language_model("smollm2", "SmolLM2-135M with a cache", smollm2, prompts_and_steps, recipes=()),
    Task("t5", "T5-small", t5, translations, agreement, "Translations as float, %", -25),
    language_model(
        "distilgpt2",
        f"DistilGPT2, {PROMPT} tokens",
        exported("distilgpt2", "fixed_causal", GPT2, PROMPT),
        fixed_passages,
    ),
]
