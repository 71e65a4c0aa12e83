"""Quantizes a float .tflite file under TFLite's denylists, which name its operators and tensors."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from glob import escape

from eightfold.backends.litert.artifact import LiteRtArtifact, file_of
from eightfold.backends.litert.backend import LITERT
from eightfold.backends.litert.model import Operator
from eightfold.backends.litert.parsing import names_in
from eightfold.compat.tf_lite.data import TfliteData
from eightfold.compat.tf_lite.files import TfliteFiles
from eightfold.compat.tf_lite.probing import integer_operators
from eightfold.debugging.options import QuantizationDebugOptions, listed_names
from eightfold.errors import EightfoldWarning, nearest
from eightfold.frontends.signatures import split
from eightfold.frontends.tflite import signatures_of
from eightfold.job import Subject
from eightfold.pipeline import Pipeline
from eightfold.placement.place import NothingToQuantizeError
from eightfold.placement.target import Kernel, Target
from eightfold.quant_config import QuantConfig


@dataclass(frozen=True)
class _Request:
    kinds: frozenset[str]
    tensors: frozenset[str]
    integer_io: bool

    def denied(self, operators: Iterable[Operator]) -> set[str]:
        return {
            each.name
            for each in operators
            if each.kind in self.kinds or any(x.name in self.tensors for x in each.outputs)
        }


def _static_target(target: Target) -> Target:
    """The target with static int8 inputs and outputs on every MatMul, as TFLite has them."""
    kernels = {**target.kernels, "MatMul": Kernel("required")}
    return replace(target, kernels=kernels, dynamic_transformers=False)


class SelectiveQuantizer:
    """Quantizes a float .tflite file under any number of denylists, and calibrates only once."""

    def __init__(self, float_model: bytes, data: TfliteData, config: QuantConfig) -> None:
        self._float, self._config = float_model, config
        self._parts = split(signatures_of(float_model), None, config)
        self._pipelines: dict[str, Pipeline] = {}
        for key, part in self._parts.items():
            if part.has_weights:
                source = data.source(part.signature.parsed, self._parts)
                subject = Subject.open(part.signature, source)
                pipeline = Pipeline(subject.graph, subject.calibration, adapt_target=_static_target)
                self._pipelines[key] = pipeline
        self._last: tuple[_Request, TfliteFiles] | None = None

    def files(self, options: QuantizationDebugOptions) -> TfliteFiles:
        request = _Request(
            frozenset(name.upper() for name in listed_names(options.denylisted_ops)),
            frozenset(listed_names(options.denylisted_nodes)),
            bool(options.fully_quantize),
        )
        if self._last is None or self._last[0] != request:
            self._last = request, self._quantize_with_denylists(request)
        return self._last[1]

    def _quantize_with_denylists(self, request: _Request) -> TfliteFiles:
        operators = [x for part in self._parts.values() for x in part.signature.parsed.operators]
        made = [self._quantize_signature(key, request, operators) for key in self._parts]
        artifacts = [artifact for artifact, _ in made]
        if not any(artifact.plan for artifact in artifacts):
            raise NothingToQuantizeError("Nothing is left to quantize: every layer stays float.")
        _warn_of_unknown_names(request, operators)
        first, config = min(made, key=lambda pair: pair[0].lite.envelope.graph_index)
        return TfliteFiles(file_of(artifacts), self._float, config, first)

    def _quantize_signature(
        self, key: str, request: _Request, seen: list[Operator]
    ) -> tuple[LiteRtArtifact, QuantConfig]:
        """Quantize one signature, applying the denylists to both float and lowered operators.

        The operators of each file that is tried are added to `seen`.
        """
        part = self._parts[key]
        layers = {name for chain in part.graph.layers for name in chain[-1].names}
        denied = request.denied(part.signature.parsed.operators) & layers
        while True:
            config = self._config.replace(integer_io=request.integer_io)
            config.add_name_config(sorted(map(escape, denied)), activation=None, weight=None)
            artifact = LITERT.read(part.graph.model)
            with suppress(NothingToQuantizeError):
                if key in self._pipelines:
                    artifact = self._pipelines[key].build(config)
            assert isinstance(artifact, LiteRtArtifact)
            seen += artifact.lite.operators
            if (left := request.denied(integer_operators(artifact.lite)) & layers) <= denied:
                return artifact, config
            denied |= left


def _warn_of_unknown_names(request: _Request, operators: list[Operator]) -> None:
    """Warn of denylist entries that name no TFLite operator, or no tensor. TFLite ignores them."""
    kinds = set(names_in("BuiltinOperator").values())
    names = {x.name for each in operators for x in each.outputs}
    for given, known, complaint in (
        (request.kinds, kinds, "denylisted_ops names {!r}, which is none of TFLite's operators."),
        (request.tensors, names, "denylisted_nodes names {!r}, but the model has no such tensor."),
    ):
        for name in sorted(given - known):
            message = f"{complaint.format(name)} {nearest(name, sorted(known))}"
            warnings.warn(message, EightfoldWarning, stacklevel=5)
