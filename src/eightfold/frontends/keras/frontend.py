"""The Keras front end: opens Keras models and files, exports them and prepares them for QAT."""

import os
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx_ir as ir

from eightfold.config.rules import Selector
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source
from eightfold.data.spec import Inputs
from eightfold.errors import ModelError, listing
from eightfold.files import PathLike
from eightfold.frontends.base import TrainingFrontend, UsersModel
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.checking import samples_of
from eightfold.frontends.keras.export import lower
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.loading import load, naming_the_file
from eightfold.frontends.keras.preprocessing import has_tokenizer, tokenized
from eightfold.frontends.keras.qat import controls
from eightfold.frontends.keras.qat.convert import read_quantizers
from eightfold.frontends.keras.qat.model import QatModel, preparation_of, without_quantizers
from eightfold.frontends.keras.qat.prepare import KerasTrainee
from eightfold.frontends.keras.qat.quantizers.weights import default_layer_mapping
from eightfold.frontends.keras.reference import Reference, built
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.states import states_of
from eightfold.frontends.keras.structure import is_layer, is_model
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.editing import Editor
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.plain_forms import make_plain
from eightfold.graph.session import Run
from eightfold.passes import Draft


class KerasFrontend(TrainingFrontend):
    def open(self, model: Any, trust: bool = False) -> Any:
        if isinstance(model, str | os.PathLike):
            model = load(Path(model), None, False, not trust)
        if not is_layer(model):
            raise ModelError(f"Expected a Keras model, not a {type(model).__name__}.")
        if not is_model(model):
            raise ModelError(f"{model.name!r} is a single layer. Wrap it in keras.Sequential.")
        if sources.is_keras2(model):
            from eightfold.frontends.keras.keras2.qat import opened  # This imports TensorFlow.

            return opened(model)
        _refuse_quantized_model(model)
        return model

    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        """Export the model's float graph. A QAT model gives its trained weights, unquantized."""
        signature = _signature_of(model, data)
        samples = samples_of(data, signature)
        with naming_the_file(model):
            if not self.is_qat(model):
                return _with_canonical_matmuls(lower(model, signature, samples).graph)
            clone = without_quantizers(model)
            return lower(clone, signature, samples, lambda x: preparation_of(x).wiring).graph

    def run(self, model: Any, data: Source | None) -> Run:
        signature = _signature_of(model, data)
        return Reference(built(model, signature), signature)

    def users_model(self, model: Any, data: Source | None, graph: ir.Model) -> UsersModel:
        def reference() -> Run | None:
            if _weight_checksums(model) != before:
                return None
            float_model = without_quantizers(model) if self.is_qat(model) else model
            return Reference(built(float_model, signature), signature)

        before, signature = _weight_checksums(model), _signature_of(model, data)
        note = (
            "The file has no tokenizer. It takes what `model.preprocessor` gives: "
            f"{listing(value.name for value in graph.graph.inputs)}."
        )
        notes = [note] if has_tokenizer(model) else []
        return UsersModel(reference, partial(self.adapted, model), notes)

    def adapted(self, model: Any, data: Any) -> Any:
        data = tokenized(model, data) if has_tokenizer(model) else data
        return _carry_rnn_states(model, Source.of(data)) if any(states_of(model)) else data

    def describe(self, item: Any) -> Selector | None:
        if not isinstance(item, type):
            is_named = isinstance(item, keras.Operation) or is_layer(item)
            return Selector(sources.users_name(item), item) if is_named else None
        module = item.__module__
        if internals.is_built_in(item):
            module = f"{module.partition('.')[0]}.layers"
        is_layer_class = any(
            x.__name__ == "Layer" and internals.is_built_in(x) for x in item.__mro__
        )
        return Selector(f"{module}:{item.__qualname__}", item) if is_layer_class else None

    def is_qat(self, model: Any) -> bool:
        return isinstance(model, QatModel)

    def trainee(self, model: Any, data: Source | None, config: Settings, /) -> KerasTrainee:
        return KerasTrainee(model, data, config)

    def read_back(self, model: Any) -> Draft:
        with naming_the_file(model):
            return read_quantizers(model)

    def repairs(self, model: Any) -> tuple[str, ...]:
        return tuple(preparation_of(model).repairs)

    def freeze(self, model: Any, ranges: bool, batch_normalization: bool) -> None:
        controls.freeze(model, ranges=ranges, batch_normalization=batch_normalization)

    set_enabled = staticmethod(controls.set_enabled)
    float_layers = staticmethod(controls.float_layers)
    qat_layer_mapping = staticmethod(default_layer_mapping)

    def load_qat(self, path: PathLike, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(
                f"load_qat takes the path of a .keras file, not a {type(path).__name__}."
            )
        model = load(Path(path), custom_objects, compile, safe_mode)
        preparation_of(self.open(model))
        return model


def _with_canonical_matmuls(graph: FloatGraph) -> FloatGraph:
    """Canonicalize the MatMuls. QAT skips this: its quantizers need Keras's weight layout."""
    editor = Editor(graph.graph)
    for node in [node for node in graph.graph if node.op_type == "MatMul"]:
        make_plain(node, editor)
    editor.finish()
    return graph


def _signature_of(model: Any, source: Source | None) -> Signature:
    is_qat = isinstance(model, QatModel)
    return preparation_of(model).signature if is_qat else Signature.of(model, source)


def _carry_rnn_states(model: Any, source: Source) -> Source:
    """Feed each batch the RNN states after the previous one, unless the data holds states."""
    zeros = {name: np.zeros(state.shape, np.float32) for name, _, state in states_of(model)}
    first = next(iter(source.read(None)), None)
    if first is None or zeros.keys() <= set(_input_names_in_batch(first)):
        return source
    signature = _signature_of(model, source)
    run = Reference(model, signature)

    def calls(specs: Inputs) -> Iterator[Any]:
        """Yield batches with states. The graph's `specs` add whether pixels need scaling."""
        states, known = zeros, {x.name: x for x in specs or ()}
        own = [
            replace(x, needs_scaled_pixels=known.get(x.name, x).needs_scaled_pixels)
            for x in signature.inputs
            if x.name not in zeros
        ]
        for batch in Dataset(source, own):
            real = batch.real_feeds | {name: x[: batch.size] for name, x in states.items()}
            yield real if batch.labels is None else (real, batch.labels)
            states = dict(zip(zeros, run(batch.feeds | states)[-len(zeros) :], strict=True))

    return Source(calls)


def _input_names_in_batch(item: Any) -> list[Any]:
    inputs = item[0] if isinstance(item, tuple) else item
    return list(inputs) if isinstance(inputs, Mapping) else []


def _weight_checksums(model: Any) -> list[int]:
    weights = sources.source_of(model).get_weights() if sources.is_twin(model) else model.weights
    return [zlib.crc32(as_array(weight).tobytes()) for weight in weights]


def _refuse_quantized_model(model: Any) -> None:
    for _, layer in walk(model):
        if mode := getattr(layer, "quantization_mode", None):
            raise ModelError(
                f"The model is already quantized: Keras's `quantize` has made {layer.name!r} "
                f"{mode}. Pass the float model."
            )
