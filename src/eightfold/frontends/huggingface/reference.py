"""Runs the user's own model in PyTorch, as the reference for its export and its quantized files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from transformers import DynamicCache, EncoderDecoderCache

from eightfold.arithmetic import Array, decibels
from eightfold.errors import ModelError
from eightfold.evaluate.generation import Feeds, Generator, Passage
from eightfold.evaluate.timing import Task
from eightfold.frontends.huggingface.loading import quiet
from eightfold.graph.session import Run, Session
from eightfold.graph.storage import output_names

_NEW_TOKENS = 48
_SAME_DB = 40  # Right exports of real models gave 70 dB and more, and wrong masks under 25.


def _tensors(feeds: Mapping[str, Array]) -> dict[str, Any]:
    return {name: torch.tensor(x) for name, x in feeds.items()}


def _decoder_config(model: Any) -> Any:
    """A model that joins two others, as TrOCR does, has a config for each."""
    return getattr(model.config, "decoder", model.config)


def call(module: Any, feeds: Mapping[str, Array], **options: Any) -> Any:
    with torch.no_grad(), quiet():
        try:
            return module(**_tensors(feeds), **options)
        except (IndexError, RuntimeError, TypeError, ValueError) as cause:
            raise ModelError(f"{type(module).__name__} fails on this data: {cause}") from cause


def runner(module: Any, outputs: Sequence[str]) -> Run:
    def run(feeds: Mapping[str, Array]) -> list[Array]:
        found = call(module, feeds)
        return [found[name].numpy() for name in outputs]

    return run


class TorchGenerator:
    """A model that generates, as `evaluate.generation.Reference` asks for it."""

    def __init__(self, model: Any) -> None:
        self._model, self._has_encoder = model, model.config.is_encoder_decoder

    def passage(self, sample: Feeds) -> Passage:
        """A decoder's own text, or what an encoder-decoder generates for a sample."""
        if not self._has_encoder:
            return Passage(sample["input_ids"])
        config = _decoder_config(self._model)
        positions = getattr(config, "max_target_positions", None)
        positions = positions or getattr(config, "max_position_embeddings", 1024)
        count = min(_NEW_TOKENS, positions // 2)
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
        generated = call(self._model.generate, sample, max_new_tokens=count, **options)
        return Passage(generated["sequences"].numpy(), sample)

    def logits(self, passage: Passage) -> Array:
        return np.asarray(call(self._model, self._feeds(passage), use_cache=False).logits[0])

    def tasks(self, passage: Passage) -> tuple[Task, Task]:
        def prefill() -> Any:
            cache = DynamicCache()
            cache = EncoderDecoderCache(cache, DynamicCache()) if self._has_encoder else cache
            feeds = self._feeds(passage.cut(len(passage) - 1))
            return call(self._model, feeds, cache=cache, use_cache=True)

        state, last = prefill(), self._feeds(Passage(passage.tokens[:, -1:], passage.source))
        options = {"cache": state.cache, "use_cache": True}
        if self._has_encoder:
            options["encoder_outputs"] = (state.encoder_last_hidden_state,)

        def step() -> None:
            call(self._model, last, **options)
            state.cache.crop(-1)

        return partial(_on_one_thread, prefill), partial(_on_one_thread, step)

    def _feeds(self, passage: Passage) -> Feeds:
        name = "decoder_input_ids" if self._has_encoder else "input_ids"
        return {**passage.source, name: passage.tokens}


def _on_one_thread(task: Callable[[], object]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        task()
    finally:
        torch.set_num_threads(threads)


def padded_batch(sample: Feeds) -> Feeds:
    """Three rows, so not as many as the export saw. With a mask, the last has padding."""
    batch = {name: x.repeat(3, axis=0) for name, x in sample.items()}
    if "attention_mask" in batch:
        batch["attention_mask"][-1, -1] = 0
    return batch


def require_same_encoder(module: Any, graph: ir.Model, sample: Feeds) -> None:
    feeds, names = padded_batch(sample), output_names(graph)
    expected, actual = runner(module, names)(feeds), Session(graph, lean=True)(feeds)
    for name, theirs, ours in zip(names, expected, actual, strict=True):
        _require_same(module, theirs, ours, f"its output {name!r}")


def require_same_decoder(model: Any, generator: Generator, source: Feeds) -> None:
    """Compare a prompt, steps with the cache, and a batch with padding, on made-up tokens."""
    tokens = np.random.default_rng(0).integers(_decoder_config(model).vocab_size, size=(3, 14))
    passage, reference = Passage(tokens[:1], source), TorchGenerator(model)
    _require_same(model, reference.logits(passage), generator.logits(passage), "steps with a cache")
    mask = np.ones_like(tokens)
    if source:
        source = padded_batch(source)
        feeds, theirs = generator.start(tokens, source), {**source, "decoder_input_ids": tokens}
    else:
        mask[-1, :2] = 0
        feeds = generator.start(tokens, {}, mask)
        theirs = {
            x: feeds[x] for x in ("input_ids", "attention_mask", "position_ids") if x in feeds
        }
    expected, actual = call(model, theirs, use_cache=False).logits, generator.call(feeds, tokens)[0]
    _require_same(model, expected.numpy()[mask == 1], actual[mask == 1], "a padded batch")


def _require_same(model: Any, theirs: Array, ours: Array, where: str) -> None:
    if ours.shape == theirs.shape:
        noise = np.square(ours - theirs, dtype=float).mean()
        if not noise or decibels(np.square(theirs, dtype=float).mean(), noise) > _SAME_DB:
            return
    raise ModelError(
        f"{type(model).__name__} is not supported: its export from Transformers differs from the "
        f"model itself, in {where}. A later Transformers may export it rightly."
    )
