"""Builds the graphs of a model that generates, judges them together, and repairs the decoder."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.config.rules import SingleLayerConfig
from eightfold.data import Batch, Dataset
from eightfold.data.dataset import GOLDEN_RATIO
from eightfold.errors import ConfigError, ModelError, listing
from eightfold.evaluate.findings import Finding, main_sources, with_rules
from eightfold.evaluate.generation import Generation, Generator, Passage, compare
from eightfold.frontends.huggingface.folder import ENCODER
from eightfold.graph.inputs import inputs_of
from eightfold.pipeline import Pipeline
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, Dynamic, PerToken
from eightfold.search.costs import Costs
from eightfold.search.loop import Attempt, Proposal, Search, rank_layers
from eightfold.search.size_budget import within_size
from eightfold.search.speed import integer_products

if TYPE_CHECKING:
    from eightfold.frontends.huggingface.frontend import Pretrained
    from eightfold.frontends.huggingface.samples import Sample

_log = logging.getLogger(__name__)

_RANKED_CALLS = 2
_LEAST_CUT = 0.8  # A slower file must leave at most this share of the KL divergence.
_DEFAULTS = (AUTO, Dynamic(), PerToken())
_BY_BLOCK = PerToken(block_size=32)
_HELD_OUT = 4  # One sample in this many judges the result, and does not calibrate it.
_CHECKED_TOKENS, _LONGEST_PASSAGE = 512, 256
# Smoothing needs only each channel's energy. GPTQ estimates a covariance of thousands of channels.
_CALIBRATION_TOKENS, _GPTQ_TOKENS = 1024, 4096
_MOST_SOURCES = 24  # An encoder may read thousands of frames for each token that it leads to.


class Workbench:
    """A model's graphs with their calibration, and the held-out passages that judge their files.

    Args:
        thorough: Whether to calibrate on enough tokens for GPTQ.
    """

    def __init__(self, loaded: Pretrained, data: Any, config: QuantConfig, thorough: bool) -> None:
        backend = backend_named(config.target)
        if not backend.target.takes_dynamic or backend.translates or config.integer_io:
            raise ConfigError(
                "A model that generates becomes a folder of ONNX files with float ends, for ONNX "
                "Runtime. Choose the target 'onnxruntime', without integer_io."
            )
        self.loaded = loaded
        own = _divided([] if data is None else list(loaded.reader.read(data)))
        built_in = _divided(loaded.built_in())
        tokens = _GPTQ_TOKENS if thorough else _CALIBRATION_TOKENS
        # Our own texts add other languages and code, which the user's may lack.
        fitted = [x for samples in (own[0], built_in[0]) for x in self._passages(samples, tokens)]
        if ENCODER not in loaded.parts:
            fitted = list(_packed(fitted))
        self.held_out = self._passages(own[1], _CHECKED_TOKENS)
        self.lacks_own_check = bool(data is not None and built_in[1] and not self.held_out)
        self.held_out = self.held_out or self._passages(built_in[1], _CHECKED_TOKENS)
        self.judged = self.held_out or fitted
        self.pipelines = {}
        for part in loaded.parts:
            graph = loaded.graph(part)
            dataset = (
                Dataset(loaded.calls(part, fitted), inputs_of(graph.model)) if fitted else None
            )
            self.pipelines[part] = Pipeline(graph, Calibration(dataset))
        layers = (chain for x in self.pipelines.values() for chain in x.source.layers)
        Resolver(config, {}).check_all_rules_match(x for chain in layers for x in chain)

    def config_for(self, part: str, config: QuantConfig) -> QuantConfig:
        """The config with the rules for one graph's layers, and per-token rounding by default."""
        is_default = config.activation in _DEFAULTS
        own = config.replace(activation=PerToken()) if is_default else config.replace()
        scopes = [scope for chain in self.pipelines[part].source.layers for scope in chain]
        own.rules = [rule for rule in own.rules if any(map(rule.matches, scopes))]
        for at, rule in enumerate(own.rules):
            if rule.setting.activation in _DEFAULTS:
                own.rules[at] = replace(rule, setting=replace(rule.setting, activation=PerToken()))
        own.leaves = [leaf for leaf in own.leaves if any(x.is_a(leaf) for x in scopes)]
        return own

    def build(self, config: QuantConfig) -> dict[str, Artifact]:
        return {x: each.build(self.config_for(x, config)) for x, each in self.pipelines.items()}

    def measure(self, artifacts: Mapping[str, Artifact]) -> Generation | None:
        if not self.judged:
            return None
        return compare(self.loaded.reference, generator_of(artifacts), self.judged)

    def within_size(self, config: QuantConfig, share: float) -> Tried:
        """The most accurate files that together take at most that share of the float weights."""
        sources = [(each, self.config_for(x, config)) for x, each in self.pipelines.items()]
        whole = self.loaded.float_bytes
        files = within_size(sources, int(share * whole), whole)
        chosen = config.replace(effort=files[0].config.effort, repair=False)
        for (_, given), file in zip(sources, files, strict=True):
            chosen.rules += file.config.rules[len(given.rules) :]
        artifacts = {x: file.artifact for x, file in zip(self.pipelines, files, strict=True)}
        return Attempt(files[-1].artifact, chosen, Built(artifacts, self.measure(artifacts)))

    def _passages(self, samples: Iterable[Sample], tokens: int) -> list[Passage]:
        """The first passages, up to about that many tokens."""
        found: list[Passage] = []
        for passage in self.loaded.passages(samples):
            found.append(passage.cut(_LONGEST_PASSAGE))
            is_enough = ENCODER in self.loaded.parts and len(found) == _MOST_SOURCES
            if is_enough or sum(map(len, found)) >= tokens:
                break
        return found


def _packed(passages: Sequence[Passage]) -> Iterator[Passage]:
    """Join short texts, since each call reads all the weights however few its tokens are."""
    longest = max(map(len, passages), default=0)  # The model is known to take that many.
    waiting: list[Array] = []
    for passage in passages:
        if waiting and sum(x.size for x in waiting) + len(passage) > longest:
            yield Passage(np.hstack(waiting))
            waiting = []
        waiting.append(passage.tokens)
    if waiting:
        yield Passage(np.hstack(waiting))


def _divided(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The distinct samples that calibrate, and those held out, each from all over the data."""
    distinct = {hash(b"".join(x.tobytes() for x in each.values())): each for each in samples}
    ranked = sorted(enumerate(distinct.values(), 1), key=lambda x: x[0] * GOLDEN_RATIO % 1)
    return [x for at, x in ranked if at % _HELD_OUT], [x for at, x in ranked if not at % _HELD_OUT]


def generator_of(artifacts: Mapping[str, Artifact], threads: int = 0) -> Generator:
    *encoder, decoder = artifacts.values()
    encode = encoder[0].session(threads) if encoder else None
    return Generator(decoder.as_qdq(), decoder.session(threads), encode)


@dataclass(frozen=True)
class Built:
    """The files of one config by their graphs' names, and their figures if there is data."""

    artifacts: Mapping[str, Artifact]
    found: Generation | None

    @property
    def kl_divergence(self) -> float:
        return self.found.judgement().readings[0].harm if self.found else math.nan


Tried = Attempt[Built]


@dataclass
class NearFloat:
    """The objective of generation that `is_enough`. Its moves give up ever more speed.

    Attributes:
        checkpoint: Called before each file is built. It may raise to stop the search.
        tried: Every attempt, in order.
    """

    bench: Workbench
    is_enough: Callable[[Generation], bool]
    checkpoint: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.tried: list[Tried] = []
        self.search, self._decoder = Search(self), [*self.bench.pipelines.values()][-1]

    def attempt(self, proposal: Proposal[Built]) -> Tried:
        self.checkpoint()
        artifacts = self.bench.build(proposal.config)
        built = Built(artifacts, self.bench.measure(artifacts))
        tried = Attempt([*artifacts.values()][-1], proposal.config, built, proposal.changes)
        self.tried.append(tried)
        return tried

    def is_met(self, attempt: Tried) -> bool:
        return attempt.measured.found is None or self.is_enough(attempt.measured.found)

    def rank(self, attempt: Tried) -> list[Finding]:
        config = self.bench.config_for(self.bench.loaded.parts[-1], attempt.config)
        attempt = replace(attempt, config=config)
        try:
            return rank_layers(self._decoder.source, attempt, self._calls(), self.checkpoint)
        except ModelError as error:  # A failed measurement must not cost the user the files.
            _log.info("The layers could not be ranked. %s", error)
            return []

    def run(self, first: Tried, is_thorough: Callable[[Tried], bool]) -> Tried:
        """Search from `first`. The slowest remedies are tried only where `is_thorough` says so."""
        if self.is_met(first):
            return first

        def slow_moves() -> Iterator[Proposal[Built]]:
            for move in (self._all_by_block, self._sensitive_in_float):
                if is_thorough(self.search.best):
                    yield from move()

        return self.search.run(
            first, [self._attention_in_float, self._sensitive_by_block, slow_moves]
        )

    def _attention_in_float(self) -> Iterator[Proposal[Built]]:
        """Undo the integer attention that a long encoder gets."""
        best, paths = self.search.best, list[str]()
        for part, artifact in best.measured.artifacts.items():
            scopes = self.bench.pipelines[part].source.scopes
            paths += [scopes[name][-1].path for name in integer_products(artifact)]
        if paths:
            config = with_rules(best.config, [dict.fromkeys(paths, SingleLayerConfig(None, None))])
            yield self._if_better(config, f"{listing(paths)}: float.")

    def _sensitive_by_block(self) -> Iterator[Proposal[Built]]:
        """Blocks for the layers that make half of the noise, at the least cost in time."""
        if self.search.best.config.activation not in _DEFAULTS:
            return
        costs = Costs(self._decoder.source, self._calls()[0], self.search.best.config.target)
        findings = costs.by_harm_for_cost(self._free_layers(self.search.ranking(self.search.best)))
        before = accumulate((x.score for x in findings), initial=0.0)
        chosen = [x for x, share in zip(findings, before, strict=False) if share < 0.5]
        setting = SingleLayerConfig(_BY_BLOCK, self.search.best.config.weight)
        yield from self._with_rules(chosen, setting, "a range for each block of a token")

    def _all_by_block(self) -> Iterator[Proposal[Built]]:
        if (config := self.search.best.config).activation in _DEFAULTS:
            change = "Every layer: a range for each block of a token."
            yield self._if_better(config.replace(activation=_BY_BLOCK), change)

    def _sensitive_in_float(self) -> Iterator[Proposal[Built]]:
        sensitive = main_sources(self.search.ranking(self.search.best))
        yield from self._with_rules(
            self._free_layers(sensitive), SingleLayerConfig(None, None), "float"
        )

    def _free_layers(self, findings: Iterable[Finding]) -> list[Finding]:
        """The layers with weights that no rule of the user's governs."""
        scopes, config = self._decoder.source.scopes, self.tried[0].config
        users = Resolver(config, scopes)
        return [
            x
            for x in findings
            if x.op_type in ("Gemm", "MatMul") and x.name in scopes and not users(x.name).layer
        ]

    def _with_rules(
        self, layers: Sequence[Finding], setting: SingleLayerConfig, action: str
    ) -> Iterator[Proposal[Built]]:
        # A rule for the module reaches the layer in both branches of a merged decoder.
        paths = dict.fromkeys(x.name.rpartition("/")[0] or x.name for x in layers)
        if paths:
            config = with_rules(self.search.best.config, [dict.fromkeys(paths, setting)])
            yield self._if_better(config, f"{listing(paths)}: {action}.")

    def _if_better(self, config: QuantConfig, change: str) -> Proposal[Built]:
        best = self.search.best
        limit = _LEAST_CUT * best.measured.kl_divergence
        return Proposal(
            config,
            (*best.changes, change),
            lambda x: x.measured.kl_divergence < limit or self.is_met(x),
        )

    def _calls(self) -> list[Batch]:
        assert self._decoder.calibration.dataset is not None
        return list(islice(self._decoder.calibration.dataset, _RANKED_CALLS))
