"""Quantizes a Hugging Face model that generates, and judges its graphs together, as they run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from eightfold.backends.base import Artifact
from eightfold.errors import AccuracyError, ConfigError, DataError, ModelError, listing
from eightfold.evaluate.check import Check, reconciled
from eightfold.evaluate.generation import ENCODER_STATES, PAST, Generation, compare, with_speeds
from eightfold.evaluate.prediction import Evaluate
from eightfold.evaluate.summary import Verification
from eightfold.evaluate.verification import float_layer_reasons
from eightfold.graph.editing import name_of
from eightfold.plan import Plan
from eightfold.progress import step
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO
from eightfold.recipe import recipe_of
from eightfold.result import QuantizedModel
from eightfold.search.generation import NearFloat, Tried, Workbench, generator_of
from eightfold.search.loop import Proposal
from eightfold.search.proof import TAKE_ANYWAY
from eightfold.search.repair import repairs

if TYPE_CHECKING:
    from eightfold.frontends.huggingface.frontend import Pretrained

# In nats. Rounding by block gives about half of this, so a file within it has little to gain.
_NEAR_FLOAT = 0.02
_ADVICE = "`eightfold debug` finds the layer that hurts."


class GenerativeModel(QuantizedModel):
    """A quantized model that generates. `predict` and `model` are those of its decoder."""

    def __init__(self, bench: Workbench, best: Tried) -> None:
        loaded, (artifacts, check) = bench.loaded, _checked(bench, best)
        # The config's rules now hold every repair, and repairing it again could add more.
        config = best.config.replace(repair=False) if best.changes else best.config
        self.parts = {
            name: QuantizedModel(artifact, config, loaded.graph(name).model, Check())
            for name, artifact in artifacts.items()
        }
        *_, decoder = parts = self.parts.values()
        QuantizedModel.__init__(self, decoder.artifact, config, decoder.source, check)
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


@step("Quantizing")
def quantize(loaded: Pretrained, data: Any, config: QuantConfig) -> GenerativeModel:
    """Quantize the model. If it strays from float, its most sensitive layers give up speed."""
    bench = Workbench(loaded, data, config, thorough=bool(recipe_of(config).simpler))
    objective = NearFloat(bench, lambda found: found.kl_divergence <= _NEAR_FLOAT)
    best = objective.attempt(Proposal(config, ()))
    is_default = repairs(config) and config.weight == AUTO
    if is_default:
        best = objective.run(best, _is_poor)
    result = GenerativeModel(bench, best)
    if result.check.verdict == "ruined" and is_default and not config.rules:
        raise AccuracyError(f"{' '.join(result.check.warnings)} {TAKE_ANYWAY}", result)
    return result


def _is_poor(tried: Tried) -> bool:
    return bool(tried.measured.found and tried.measured.found.judgement().is_poor)


def _checked(bench: Workbench, best: Tried) -> tuple[dict[str, Artifact], Check]:
    """The files as they ship, and their check."""
    shipped, warnings = {}, []
    for part, artifact in best.measured.artifacts.items():
        shipped[part], unfused = reconciled(artifact)
        warnings += unfused
    if (found := best.measured.found) is None:
        warnings.append(f"The model was not checked. Pass some {bench.loaded.reader.noun}.")
        return shipped, Check(warnings=(*warnings,))
    if bench.lacks_own_check:
        warnings.append(
            "Fewer than 4 samples leave none to hold out, so Eightfold's own texts checked it."
        )
    found = with_speeds(found, bench.loaded.reference, generator_of(shipped, 1), bench.judged)
    return shipped, Check(
        sqnr=found.sqnr,
        samples=len(bench.judged),
        repairs=best.changes,
        warnings=(*warnings, *_warnings(found)),
        verdict=found.judgement().verdict,
        held_out=bool(bench.held_out),
        generation=found,
    )


def verify(
    loaded: Pretrained, artifacts: Mapping[str, Artifact], data: Any, evaluate: Evaluate | None
) -> Verification:
    refuse_own_score(evaluate)
    if tuple(artifacts) != loaded.parts:
        raise ModelError(
            f"The float model has the graphs {listing(loaded.parts)}, but the quantized one has "
            f"{listing(artifacts)}. Pass the folder that was made from it."
        )
    _require_same_interface(loaded, [*artifacts.values()][-1].as_qdq())
    samples = loaded.built_in() if data is None else loaded.reader.read(data)
    if not (passages := list(loaded.passages(samples))):
        raise DataError(f"There is nothing to predict. Pass some longer {loaded.reader.noun}.")
    found = compare(loaded.reference, generator_of(artifacts), passages)
    found = with_speeds(found, loaded.reference, generator_of(artifacts, 1), passages)
    return _verification(loaded, artifacts, found, len(passages))


def refuse_own_score(evaluate: Evaluate | None) -> None:
    if evaluate:
        raise ConfigError(
            "`evaluate` scores one call of one graph, so it cannot judge a model that generates. "
            "Save the folder, and score it in its client."
        )


def _require_same_interface(loaded: Pretrained, decoder: ir.Model) -> None:
    inputs = {name_of(value) for value in decoder.graph.inputs}
    logits = next((x.shape for x in decoder.graph.outputs if x.name == "logits"), None)
    has_cache = any(name.startswith(PAST) for name in inputs)
    kind, vocabulary = type(loaded.model).__name__, len(loaded.model.get_output_embeddings().weight)
    fits = has_cache and (ENCODER_STATES in inputs) == (len(loaded.parts) > 1)
    if not (fits and logits and logits[-1] == vocabulary):
        raise ModelError(
            f"The quantized model is no decoder with a cache for this {kind} "
            f"and its {vocabulary:,} tokens. Pass the folder that was made from it."
        )


def _warnings(found: Generation) -> Iterator[str]:
    if (judgement := found.judgement()).is_poor:
        yield f"{judgement.warning(f'on {found.tokens} tokens')} {_ADVICE}"


def _verification(
    loaded: Pretrained, artifacts: Mapping[str, Artifact], found: Generation, samples: int
) -> Verification:
    files = list(artifacts.values())
    kernels = [file.kernels() for file in files]
    in_float = map(float_layer_reasons, files, kernels)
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
        float_layers={name: why for reasons in in_float for name, why in reasons.items()},
        float_products=sum(x.float_products for x in kernels),
        operators=dict(sorted(sum((x.operators for x in kernels), Counter[str]()).items())),
        violations=tuple(x for file in files for x in file.violations()),
        warnings=tuple(_warnings(found)),
        verdict=found.judgement().verdict,
        generation=found,
    )
