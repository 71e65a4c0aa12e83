"""Runs a model that generates as its clients do, with its cache, and compares it with another."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Protocol

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array, decibels
from eightfold.evaluate.timing import Task, idle_times
from eightfold.evaluate.verdicts import NEXT_TOKEN, Judgement, Reading
from eightfold.graph.editing import name_of
from eightfold.graph.session import Run
from eightfold.graph.storage import output_names
from eightfold.graph.weights import slabs
from eightfold.progress import track

PAST, PRESENT, USE_CACHE = "past_key_values", "present", "use_cache_branch"
ENCODER_STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"

_SINGLE_STEPS = 8  # Further tokens go in as one piece, which gives the same figures much sooner.
_TIMED_TOKENS = 64

Feeds = dict[str, Array]


@dataclass(frozen=True)
class Passage:
    """Tokens for a decoder to follow, as a batch of one, and the inputs of its encoder, if any."""

    tokens: Array
    source: Feeds = field(default_factory=dict)

    def __len__(self) -> int:
        return int(self.tokens.shape[1])

    def cut(self, longest: int) -> "Passage":
        return replace(self, tokens=self.tokens[:, :longest])


class Reference(Protocol):
    """The user's own model."""

    def logits(self, passage: Passage) -> Array:
        """The scores of the next token at each position, from one call without a cache."""

    def tasks(self, passage: Passage) -> tuple[Task, Task]:
        """A call for all but the passage's last token, and a step for that, on one thread."""


class Generator:
    """A decoder in its runtime, and the encoder before it, if it has one."""

    def __init__(self, decoder: ir.Model, run: Run, encode: Run | None = None) -> None:
        self._inputs = {name_of(value): value for value in decoder.graph.inputs}
        self._outputs, self._run, self._encode = output_names(decoder), run, encode

    def start(self, tokens: Array, source: Feeds, mask: Array | None = None) -> Feeds:
        """The feeds of a first call, with an empty cache. `mask` is 0 at the tokens' padding."""
        mask = np.ones_like(tokens) if mask is None else mask
        feeds = {"input_ids": tokens, "attention_mask": mask, USE_CACHE: np.array([False])}
        feeds["position_ids"] = (mask.cumsum(axis=1) - 1).clip(0)
        if self._encode:
            feeds[ENCODER_STATES] = self._encode(source)[0]
            feeds[ENCODER_MASK] = source.get("attention_mask", mask)
        for name, value in self._inputs.items():
            if name.startswith(PAST) and value.shape:
                sizes = [size if isinstance(size, int) else 0 for size in value.shape[1:]]
                feeds[name] = np.zeros((len(tokens), sizes[0], 0, sizes[-1]), np.float32)
        return {name: feeds[name] for name in self._inputs}

    def call(self, feeds: Feeds, then: Array) -> tuple[Array, Feeds]:
        """The logits of one call, and the feeds of the next, which takes the tokens `then`."""
        outputs = dict(zip(self._outputs, self._run(feeds), strict=True))
        # After the first step, the encoder's part of the cache comes out empty, and is kept.
        after = {PAST + name.removeprefix(PRESENT): x for name, x in outputs.items() if x.size}
        after |= {"input_ids": then, USE_CACHE: np.array([True])}
        if "attention_mask" in feeds:
            after["attention_mask"] = np.hstack([feeds["attention_mask"], np.ones_like(then)])
        if "position_ids" in feeds:
            after["position_ids"] = feeds["position_ids"][:, -1:] + 1 + np.arange(then.shape[1])
        return outputs["logits"], {name: after.get(name, x) for name, x in feeds.items()}

    def logits(self, passage: Passage) -> Array:
        """The scores at each position: half as a prompt, then single steps, then the rest."""
        prompt = 1 if self._encode else max(len(passage) // 2, 1)
        ends = [0, *range(prompt, min(prompt + _SINGLE_STEPS + 1, len(passage))), len(passage)]
        first, *later = (passage.tokens[:, start:end] for start, end in pairwise(ends))
        feeds, found = self.start(first, passage.source), []
        for then in (*later, first[:, :0]):
            logits, feeds = self.call(feeds, then)
            found.append(logits[0])
        return np.concatenate(found)

    def calls(self, passage: Passage, split: bool) -> Iterator[Feeds]:
        """Feeds to calibrate on: one prompt; or if `split`, a prompt and a call with its cache."""
        prompt = max(len(passage) // 4, 1) if split else len(passage)
        yield (feeds := self.start(passage.tokens[:, :prompt], passage.source))
        if prompt < len(passage):
            yield self.call(feeds, passage.tokens[:, prompt:])[1]

    def tasks(self, passage: Passage) -> tuple[Task, Task]:
        prompt, last = passage.tokens[:, :-1], passage.tokens[:, -1:]

        def prefill() -> tuple[Array, Feeds]:
            return self.call(self.start(prompt, passage.source), last)

        step = prefill()[1]
        return prefill, lambda: self._run(step)


@dataclass(frozen=True)
class Generation:
    """A quantized model that generates, measured against the user's own on the same tokens.

    Attributes:
        tokens: How many next-token distributions were compared.
        kl_divergence: Their mean KL divergence from the float model's, in nats.
        same_token: How often both models rank the same token first.
        sqnr: Of the logits around their mean, in dB.
        perplexity: On the given texts. For an encoder-decoder, on what the float model generated.
        accuracy: How often the token ranked first is the one that follows.
        prompt_speed: Tokens a second on one thread for a prompt, which includes any encoder.
            The float model's speeds are PyTorch's.
        step_speed: Tokens a second for one step after that prompt.
    """

    tokens: int
    kl_divergence: float
    same_token: float
    sqnr: float
    float_perplexity: float
    perplexity: float
    float_accuracy: float
    accuracy: float
    float_prompt_speed: float = math.nan
    prompt_speed: float = math.nan
    float_step_speed: float = math.nan
    step_speed: float = math.nan

    def judgement(self) -> Judgement:
        harm = self.kl_divergence if math.isfinite(self.kl_divergence) else math.inf
        return Judgement((Reading(NEXT_TOKEN, "logits", harm, harm, harm),))

    def rows(self) -> Iterator[tuple[str, str]]:
        yield "KL divergence", f"{self.kl_divergence:.3g} nats, on {self.tokens} tokens"
        yield "Same next token", f"{self.same_token:.1%}"
        yield "Perplexity", f"{self.float_perplexity:.2f} -> {self.perplexity:.2f}"
        speeds = {
            "Prompt": (self.float_prompt_speed, self.prompt_speed),
            "Step": (self.float_step_speed, self.step_speed),
        }
        for heading, (before, after) in speeds.items():
            yield heading, f"{before:.0f} in PyTorch -> {after:.0f} tokens a second, one thread"


def compare(reference: Reference, generator: Generator, passages: Iterable[Passage]) -> Generation:
    """Feed both models the same tokens, and compare their predictions at every position."""
    parts = []
    for passage in track(passages, "Generating"):
        expected, actual = reference.logits(passage), generator.logits(passage)
        following = np.append(passage.tokens[0, 1:], -1)
        parts += [_figures(expected[x], actual[x], following[x]) for x in slabs(expected)]
    found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    mean = {name: float(x.mean()) if x.size else math.nan for name, x in found.items()}
    sqnr = decibels(mean.pop("signal"), mean.pop("noise"))
    perplexities = {name: float(np.exp(mean[name])) for name in ("float_perplexity", "perplexity")}
    return Generation(tokens=len(found["same_token"]), sqnr=sqnr, **mean | perplexities)


def _figures(expected: Array, actual: Array, following: Array) -> Mapping[str, Array]:
    """Each figure for each position. `following` is the next token, or -1 where there is none."""
    theirs, ours = _log_softmax(expected), _log_softmax(actual)
    rows = np.flatnonzero(following >= 0)
    tokens = following[rows]
    return {
        "kl_divergence": (np.exp(theirs) * (theirs - ours)).sum(axis=1, dtype=float).clip(0),
        "same_token": theirs.argmax(axis=1) == ours.argmax(axis=1),
        "signal": theirs.var(axis=1),
        "noise": (theirs - ours).var(axis=1),
        "float_perplexity": -theirs[rows, tokens],
        "perplexity": -ours[rows, tokens],
        "float_accuracy": theirs[rows].argmax(axis=1) == tokens,
        "accuracy": ours[rows].argmax(axis=1) == tokens,
    }


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def with_speeds(
    found: Generation, reference: Reference, generator: Generator, passages: Sequence[Passage]
) -> Generation:
    """Time a prompt of up to 64 tokens, and a step after it."""
    passage = max(passages, key=len).cut(_TIMED_TOKENS + 1)
    times = idle_times([*reference.tasks(passage), *generator.tasks(passage)])
    float_prompt, float_step, prompt, step = (1000 / time for time in times)
    return replace(
        found,
        float_prompt_speed=float_prompt * (len(passage) - 1),
        prompt_speed=prompt * (len(passage) - 1),
        float_step_speed=float_step,
        step_speed=step,
    )
