"""Pairs a quantized .tflite file with its float original, and builds the debug model from them."""

import math
import os
import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.api import open_quantized
from eightfold.backends.base import Artifact
from eightfold.backends.litert.interpreter import survive
from eightfold.backends.litert.lowering import lower
from eightfold.backends.litert.model import Model, Quantization
from eightfold.backends.litert.parsing import parse, signature_keys
from eightfold.backends.litert.serializing import serialize
from eightfold.compat.tf_lite import probing
from eightfold.compat.tf_lite.data import TfliteData
from eightfold.compat.tf_lite.probe_statistics import ProbeStatistics
from eightfold.debugging.debugger import QuantizationDebugger
from eightfold.debugging.options import QuantizationDebugOptions, listed_names
from eightfold.errors import ConfigError, EightfoldWarning, ModelError, listing
from eightfold.evaluate.ends import End, Ends, Sides
from eightfold.evaluate.pairing import replayed
from eightfold.files import PathLike, read_head
from eightfold.frontends import open_float
from eightfold.frontends.signatures import require_signatures, several_in
from eightfold.graph.curves import floors_of, largest_logit
from eightfold.graph.editing import clamp_bounds, values_by_name
from eightfold.migrations.layer_names import as_named_in
from eightfold.quant_config import QuantConfig


def content_of(path: PathLike | None, content: bytes | None, role: str) -> bytes | None:
    """The file given as `{role}_path` or as `{role}_content`, if any."""
    if path is not None and content is not None:
        raise ConfigError(f"Pass `{role}_path` or `{role}_content`, not both.")
    if not isinstance(path, str | os.PathLike | None):
        raise ConfigError(
            f"`{role}_path` takes a path, not a {type(path).__name__}. Pass bytes as "
            f"`{role}_content`, and a converter as `converter`."
        )
    if not isinstance(content, bytes | bytearray | memoryview | None):
        raise ConfigError(
            f"`{role}_content` takes the bytes of a .tflite file, not a {type(content).__name__}."
        )
    if path is not None:
        read_head(Path(path), ModelError)
        content = Path(path).read_bytes()
    if content is None:
        return None
    content, name = bytes(content), str(path or f"`{role}_content`")
    survive(content, parse(content, name), name)
    return content


class TfliteFiles:
    """The files to debug. `content` is a debug model, or with `float_model` any quantized file.

    A freshly quantized file comes with its `config` and its `artifact`. As in TFLite, only the
    first subgraph is measured.
    """

    def __init__(
        self,
        content: bytes,
        float_model: bytes | None,
        config: QuantConfig | None = None,
        artifact: Artifact | None = None,
    ) -> None:
        self.content, self._float, self._config = content, float_model, config
        self._artifact = artifact
        self.model = parse(content, "The quantized model")
        self._keys = signature_keys(content)
        if float_model is not None and probing.integer_operators(
            parse(float_model, "The float model")
        ):
            raise ModelError("The model given as the float one is quantized. Pass the original.")

    @cached_property
    def ends(self) -> Ends | None:
        """How the files' inputs and outputs pair. Without it they go by position, as in TFLite."""
        if self._float is None:
            return None
        try:
            ends = Ends.between(_sides_of(parse(self._float)), _sides_of(self.model))
        except ModelError as error:
            ends, notes = None, [f"{error} Until then they are paired in order, as in TFLite."]
        for note in ends.notes if ends else notes:
            warnings.warn(note, EightfoldWarning, stacklevel=6)
        return ends

    @cached_property
    def debug_model(self) -> bytes:
        if probing.has_probes(self.model):
            return self.content
        if not probing.integer_operators(self.model):
            if self._config:  # The denylists have left nothing to measure, which is no mistake.
                return self.content
            raise ModelError(
                "The quantized model is not in debug mode, and has no operator with an integer "
                "output to measure. Quantize it with a representative dataset, or for a "
                "dynamic-range file, use eightfold.QuantizationDebugger."
            )
        if self._float is None:
            raise ModelError(
                "The quantized model is not in debug mode: it has no NumericVerify operators. Pass "
                "its float model too, or pass what get_debug_quantized_model() gives."
            )
        originals, limits = self._float_model_and_limits(self._float)
        weights = probing.FloatWeights(originals)
        if self._config is None and (missing := weights.missing(self.model)):
            warnings.warn(
                f"The float model does not hold the weights of {listing(missing, 3)}, so the error "
                "of those weights is not counted. Check that it is the right one.",
                EightfoldWarning,
                stacklevel=2,
            )
        probed = probing.with_probes(self.model, weights, limits)
        key = self.model.signature
        return serialize(
            *(probed if x == key else parse(self.content, signature=x) for x in self._keys)
        )

    def statistics(self, options: QuantizationDebugOptions) -> ProbeStatistics:
        if others := [key for key in self._keys if key != self.model.signature]:
            warnings.warn(
                f"The statistics cover only the signature {self.model.signature!r}, as in TFLite. "
                f"For {listing(others)}, give eightfold.QuantizationDebugger `{{key: samples}}`.",
                EightfoldWarning,
                stacklevel=4,
            )
        debug, ends, names = self.debug_model, self.ends, [*self.model.inputs]
        order = ([*map(names.index, ends.inputs.values())], ends.outputs) if ends else None
        return ProbeStatistics(debug, self._float, options, order)

    def debugger(self, data: TfliteData) -> QuantizationDebugger:
        """Eightfold's own debugger, on the file without its probes."""
        quantized, float_model = self.content, self._float
        if probing.has_probes(self.model):
            plain = probing.without_probes(self.model)
            if float_model is None:
                # A debug model holds the float weights, as any rewrites have left them.
                float_model = serialize(probing.in_float(plain, probing.FloatWeights(self.model)))
                plain = replace(plain, metadata={})
            quantized = serialize(plain)
        source = data.for_float_model(self.model, self.ends)
        return QuantizationDebugger(
            self._measured(float_model),
            source,
            quantized_model=self._artifact or self._measured(quantized),
            config=self._config,
        )

    def warn_of_unused(self, options: QuantizationDebugOptions) -> None:
        has_integer_ends = any(x.quantization for x in self.model.inputs.values())
        asked = {
            "denylisted_ops": listed_names(options.denylisted_ops),
            "denylisted_nodes": listed_names(options.denylisted_nodes),
            "fully_quantize": options.fully_quantize and not has_integer_ends,
        }
        if unused := [name for name, is_asked in asked.items() if is_asked]:
            warnings.warn(
                f"{listing(unused)} cannot change a file that is quantized already. Pass "
                "`converter` to quantize again.",
                EightfoldWarning,
                stacklevel=3,
            )

    def _measured(self, content: bytes | None) -> Any:
        """The file's bytes, or only the measured signature if the file has several."""
        if not (signatures := several_in(content)):
            return content
        require_signatures(signatures, [self.model.signature])
        return signatures[self.model.signature]

    def _float_model_and_limits(self, float_model: bytes) -> tuple[Model, probing.Limits]:
        """The float model and clip limits, after replaying any weight rescaling by our passes."""
        artifact = self._artifact or open_quantized(self._measured(self.content))
        if artifact.plan is None:
            key = self.model.signature if several_in(float_model) else None
            return parse(float_model, signature=key), {}
        source = as_named_in(artifact.plan, open_float(self._measured(float_model)))
        rewritten = replayed(source, artifact.as_qdq())
        values = values_by_name(rewritten.graph)
        limits = {
            Quantization.of(*site.qparams): _clip_limits_of(values[site.tensor])
            for site in reversed(artifact.plan.sites)  # Of sites with equal scales, the first wins.
            if site.kind != "weight" and site.scale is not None and site.tensor in values
        }
        return lower(rewritten.model), limits


def _sides_of(model: Model) -> Sides:
    return [
        [End(k, x.shape, bool(x.quantization) or x.dtype.kind == "f") for k, x in side.items()]
        for side in (model.inputs, model.outputs)
    ]


def _clip_limits_of(value: ir.Value) -> tuple[float, float]:
    """The bounds of the clamp that produces `value`, or those past which its consumers saturate."""
    if {node.op_type for node in value.consumers()} == {"Sigmoid"}:
        return -largest_logit(8), largest_logit(8)
    return clamp_bounds(value.producer()) or (float(floors_of(value).min()), math.inf)
