"""Quantizes a float .tflite file under TFLite's denylists, which name its operators and tensors."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from glob import escape

from eightfold.backends.litert.artifact import LiteRtArtifact
from eightfold.backends.litert.debug_interpreter import signatures_of
from eightfold.backends.litert.model import Operator
from eightfold.backends.litert.parsing import names_in, parse
from eightfold.backends.litert.probing import integer_operators
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.config.settings import Settings
from eightfold.data import Dataset
from eightfold.debugging.options import QuantizationDebugOptions, listed_names
from eightfold.debugging.tflite_data import TfliteData
from eightfold.debugging.tflite_files import TfliteFiles
from eightfold.errors import EightfoldWarning, listing, nearest
from eightfold.frontends import open_float
from eightfold.graph.inputs import inputs_of
from eightfold.passes import Draft
from eightfold.placement.place import place
from eightfold.placement.target import Kernel
from eightfold.quant_config import QuantConfig
from eightfold.repair.candidates import Candidates


@dataclass(frozen=True)
class _Request:
    kinds: frozenset[str]
    tensors: frozenset[str]
    integer_io: bool

    def denies(self, operator: Operator) -> bool:
        return operator.kind in self.kinds or any(x.name in self.tensors for x in operator.outputs)


class _Static(Candidates):
    """As in TFLite, a transformer's products too go from codes to codes, with static ranges."""

    def decide(self, config: Settings) -> Draft:
        draft = super().decide(config)
        kernels = {**draft.target.kernels, "MatMul": Kernel("required")}
        target = replace(draft.target, kernels=kernels, dynamic_transformers=False)
        plan = place(draft.graph, Resolver(config, draft.graph.scopes), target)
        return replace(draft, target=target, plan=plan)


class SelectiveQuantizer:
    """It calibrates once, for all the options that it is then given."""

    def __init__(self, float_model: bytes, data: TfliteData, config: QuantConfig) -> None:
        self._float, self._config = float_model, config
        model, graph = parse(float_model, "The converter's float model"), open_float(float_model)
        dataset = Dataset(data.source(model), inputs_of(graph.model))
        self._candidates = _Static(graph, Calibration(dataset))
        self._layers = {name for chain in graph.layers for name in chain[-1].names}
        self._operators = model.operators
        if others := [key for key in signatures_of(float_model) if key != model.signature]:
            warnings.warn(
                f"The quantized file will have only the signature {model.signature!r}. Make a "
                f"converter of its own for {listing(others)}.",
                EightfoldWarning,
                stacklevel=3,
            )
        self._last: tuple[_Request, TfliteFiles] | None = None

    def files(self, options: QuantizationDebugOptions) -> TfliteFiles:
        request = _Request(
            frozenset(name.upper() for name in listed_names(options.denylisted_ops)),
            frozenset(listed_names(options.denylisted_nodes)),
            bool(options.fully_quantize),
        )
        if self._last is None or self._last[0] != request:
            self._last = request, self._quantized(request)
        return self._last[1]

    def _quantized(self, request: _Request) -> TfliteFiles:
        """Our file may spell a layer with other operators than the float one, so both count."""
        denied, operators = self._denied(request, self._operators), list(self._operators)
        while True:
            config = self._config.replace(integer_io=request.integer_io)
            config.add_name_config(sorted(map(escape, denied)), activation=None, weight=None)
            artifact = self._candidates.build(config)
            assert isinstance(artifact, LiteRtArtifact)
            files = TfliteFiles(artifact.content, self._float, config, artifact)
            operators += files.model.operators
            if (left := self._denied(request, integer_operators(files.model))) <= denied:
                _warn_of_unknown(request, operators)
                return files
            denied |= left

    def _denied(self, request: _Request, operators: Iterable[Operator]) -> set[str]:
        return {each.name for each in operators if request.denies(each)} & self._layers


def _warn_of_unknown(request: _Request, operators: list[Operator]) -> None:
    """TFLite ignores these, so they are no error. Nor is an operator that this model lacks."""
    kinds = set(names_in("BuiltinOperator").values())
    tensors = {x.name for each in operators for x in each.outputs}
    denylists = {
        "denylisted_ops names {!r}, which is none of TFLite's operators.": (request.kinds, kinds),
        "denylisted_nodes names {!r}, but the model has no such tensor.": (
            request.tensors,
            tensors,
        ),
    }
    for complaint, (given, known) in denylists.items():
        for name in sorted(given - known):
            message = f"{complaint.format(name)} {nearest(name, sorted(known))}"
            warnings.warn(message, EightfoldWarning, stacklevel=5)
