"""Quantizes a Hugging Face model that generates, and judges its graphs together, as they run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.data import Dataset
from eightfold.data.dataset import GOLDEN_RATIO
from eightfold.errors import AccuracyError, ConfigError, DataError, ModelError, listing
from eightfold.evaluate.check import Check, reconciled
from eightfold.evaluate.generation import Generation, Generator, Passage, compare, with_speeds
from eightfold.evaluate.prediction import Evaluate
from eightfold.evaluate.summary import Verification
from eightfold.frontends.huggingface.folder import ENCODER
from eightfold.graph.inputs import inputs_of
from eightfold.pipeline import Pipeline
from eightfold.plan import Plan
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, Dynamic, PerToken
from eightfold.recipe import recipe_of
from eightfold.result import QuantizedModel

if TYPE_CHECKING:
    from eightfold.frontends.huggingface.frontend import Pretrained
    from eightfold.frontends.huggingface.samples import Sample

_HELD_OUT = 4  # One sample in this many judges the result, and does not calibrate it.
_CHECKED_TOKENS, _LONGEST_PASSAGE = 512, 256
# Smoothing needs only each channel's energy. GPTQ estimates a covariance of thousands of channels.
_CALIBRATION_TOKENS, _GPTQ_TOKENS = 1024, 8192
_MOST_SOURCES = 24  # An encoder may read thousands of frames for each token that it leads to.
_ADVICE = "`eightfold debug` finds the layer that hurts."


class GenerativeModel(QuantizedModel):
    """A quantized model that generates. `predict` and `model` are those of its decoder."""

    def __init__(
        self,
        loaded: Pretrained,
        artifacts: Mapping[str, Artifact],
        config: QuantConfig,
        check: Check,
    ) -> None:
        self.parts = {
            name: QuantizedModel(artifact, config, loaded.graph(name).model, Check())
            for name, artifact in artifacts.items()
        }
        *_, decoder = parts = self.parts.values()
        super().__init__(decoder.artifact, config, decoder.source, check)
        sites = tuple(site for part in parts for site in part.plan.sites)
        self.plan = Plan(self.plan.target, sites, tuple(x for y in parts for x in y.plan.layers))
        self._loaded: Pretrained | None = loaded

    def verify(self, data: Any, *, evaluate: Evaluate | None = None) -> Verification:
        """Measure this model against the PyTorch model, by generating on raw `data`."""
        if self._loaded is None:
            raise ModelError(
                "A pickled result has no float model. Use ef.verify(model, result, data)."
            )
        return verify(self._loaded, artifacts_of(self), data, evaluate)

    def summary(self) -> Verification | None:
        """The check's figures, if it had data, with the files' sizes and kernels."""
        if not (self._loaded and self.check.generation):
            return None
        return _verification(
            self._loaded, artifacts_of(self), self.check.generation, self.check.samples
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loaded": None}


def artifacts_of(result: QuantizedModel) -> dict[str, Artifact]:
    return {name: part.artifact for name, part in result.parts.items()}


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
        self.held_out = self._passages(own[1], _CHECKED_TOKENS)
        self.held_out = self.held_out or self._passages(built_in[1], _CHECKED_TOKENS)
        self._judged = self.held_out or fitted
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
        is_default = config.activation in (AUTO, Dynamic())
        own = config.replace(activation=PerToken()) if is_default else config.replace()
        scopes = [scope for chain in self.pipelines[part].source.layers for scope in chain]
        own.rules = [rule for rule in own.rules if any(map(rule.matches, scopes))]
        own.leaves = [leaf for leaf in own.leaves if any(x.is_a(leaf) for x in scopes)]
        return own

    def build(self, config: QuantConfig) -> dict[str, Artifact]:
        return {x: each.build(self.config_for(x, config)) for x, each in self.pipelines.items()}

    def measure(self, artifacts: Mapping[str, Artifact]) -> Generation | None:
        if not self._judged:
            return None
        return compare(self.loaded.reference, _generator(artifacts), self._judged)

    def result(
        self,
        artifacts: Mapping[str, Artifact],
        config: QuantConfig,
        found: Generation | None,
        repairs: Sequence[str] = (),
    ) -> GenerativeModel:
        shipped, warnings = {}, []
        for part, artifact in artifacts.items():
            shipped[part], unfused = reconciled(artifact)
            warnings += unfused
        if found is None:
            warnings.append(f"The model was not checked. Pass some {self.loaded.reader.noun}.")
            return GenerativeModel(self.loaded, shipped, config, Check(warnings=(*warnings,)))
        found = with_speeds(found, self.loaded.reference, _generator(shipped, 1), self._judged)
        warnings += _warnings(found)
        verdict, samples = found.judgement().verdict, len(self._judged)
        check = Check(
            found.sqnr, samples, (*repairs,), (*warnings,), verdict, bool(self.held_out), found
        )
        return GenerativeModel(self.loaded, shipped, config, check)

    def _passages(self, samples: Iterable[Sample], tokens: int) -> list[Passage]:
        """The first passages, up to about that many tokens."""
        found: list[Passage] = []
        for passage in self.loaded.passages(samples):
            found.append(passage.cut(_LONGEST_PASSAGE))
            is_enough = ENCODER in self.loaded.parts and len(found) == _MOST_SOURCES
            if is_enough or sum(map(len, found)) >= tokens:
                break
        return found


def _divided(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """The distinct samples that calibrate, and those held out, each from all over the data."""
    distinct = {hash(b"".join(x.tobytes() for x in each.values())): each for each in samples}
    ranked = sorted(enumerate(distinct.values(), 1), key=lambda x: x[0] * GOLDEN_RATIO % 1)
    return [x for at, x in ranked if at % _HELD_OUT], [x for at, x in ranked if not at % _HELD_OUT]


def quantize(loaded: Pretrained, data: Any, config: QuantConfig) -> GenerativeModel:
    bench = Workbench(loaded, data, config, thorough=bool(recipe_of(config).simpler))
    artifacts = bench.build(config)
    result = bench.result(artifacts, config, bench.measure(artifacts))
    is_default = config.repair and not config.rules and config.weight == config.activation == AUTO
    if result.check.verdict == "ruined" and is_default:
        anyway = "To get it anyway, take this error's `result`, or turn repair off (--no-repair)."
        raise AccuracyError(f"{' '.join(result.check.warnings)} {anyway}", result)
    return result


def verify(
    loaded: Pretrained, artifacts: Mapping[str, Artifact], data: Any, evaluate: Evaluate | None
) -> Verification:
    if evaluate:
        raise ConfigError(
            "`evaluate` scores one call of one graph, so it cannot judge a model that generates. "
            "Save the folder, and score it in its client."
        )
    if tuple(artifacts) != loaded.parts:
        raise ModelError(
            f"The float model has the graphs {listing(loaded.parts)}, but the quantized one has "
            f"{listing(artifacts)}. Pass the folder that was made from it."
        )
    samples = loaded.built_in() if data is None else loaded.reader.read(data)
    if not (passages := list(loaded.passages(samples))):
        raise DataError(f"There is nothing to predict. Pass some longer {loaded.reader.noun}.")
    found = compare(loaded.reference, _generator(artifacts), passages)
    found = with_speeds(found, loaded.reference, _generator(artifacts, 1), passages)
    return _verification(loaded, artifacts, found, len(passages))


def _generator(artifacts: Mapping[str, Artifact], threads: int = 0) -> Generator:
    *encoder, decoder = artifacts.values()
    encode = encoder[0].session(threads) if encoder else None
    return Generator(decoder.as_qdq(), decoder.session(threads), encode)


def _warnings(found: Generation) -> Iterator[str]:
    if (judgement := found.judgement()).is_poor:
        yield f"{judgement.warning(f'on {found.tokens} tokens')} {_ADVICE}"


def _verification(
    loaded: Pretrained, artifacts: Mapping[str, Artifact], found: Generation, samples: int
) -> Verification:
    files = list(artifacts.values())
    kernels = [file.kernels() for file in files]
    reasons = {k: x for file in files if file.plan for k, x in file.plan.float_layers.items()}
    return Verification(
        target=files[0].backend.target.name,
        runtime=files[0].runtime(),
        samples=samples,
        sqnr=found.sqnr,
        output_sqnr={"logits": found.sqnr},
        cosine=math.nan,
        top1_agreement=found.same_token,
        kl_divergence=found.kl_divergence,
        float_accuracy=found.float_accuracy,
        quantized_accuracy=found.accuracy,
        float_bytes=loaded.float_bytes,
        quantized_bytes=sum(file.size() for file in files),
        float_latency_ms=1000 / found.float_step_speed,
        quantized_latency_ms=1000 / found.step_speed,
        integer_kernels=sum(x.integer for x in kernels),
        float_layers={
            name: reasons.get(name, "the runtime has no integer kernel for it as it is written")
            for x in kernels
            for name in x.float_layers
        },
        float_products=sum(x.float_products for x in kernels),
        operators=dict(sorted(sum((x.operators for x in kernels), Counter[str]()).items())),
        violations=tuple(x for file in files for x in file.violations()),
        warnings=tuple(_warnings(found)),
        verdict=found.judgement().verdict,
        generation=found,
    )
