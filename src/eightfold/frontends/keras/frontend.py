"""The Keras front end: it opens models and files, with errors that say what to do."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx_ir as ir

from eightfold.config.rules import Selector
from eightfold.config.settings import Settings
from eightfold.data import Dataset, Source
from eightfold.errors import EightfoldError, ModelError, listing
from eightfold.files import PathLike, read_head
from eightfold.frontends.base import TrainingFrontend, UsersModel
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.checking import run_in_keras, samples_of
from eightfold.frontends.keras.export import lower
from eightfold.frontends.keras.preprocessing import has_tokenizer, tokenized
from eightfold.frontends.keras.qat import controls
from eightfold.frontends.keras.qat.convert import read_quantizers
from eightfold.frontends.keras.qat.model import QatModel, preparation_of, without_quantizers
from eightfold.frontends.keras.qat.prepare import KerasTrainee
from eightfold.frontends.keras.qat.quantizers.weights import default_layer_mapping
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.states import states_of
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.editing import Editor
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.plain_forms import make_plain
from eightfold.graph.session import Run


class KerasFrontend(TrainingFrontend):
    def open(self, model: Any, trust: bool = False) -> Any:
        if isinstance(model, str | os.PathLike):
            model = _load(Path(model), None, False, not trust)
        if isinstance(model, keras.Model):
            _refuse_quantized(model)
            return model
        if isinstance(model, keras.Layer):
            raise ModelError(f"{model.name!r} is a single layer. Wrap it in keras.Sequential.")
        raise ModelError(
            f"This {type(model).__name__} comes from {type(model).__module__.partition('.')[0]}, "
            f"which is Keras 2, but Eightfold needs Keras 3 (found {keras.__version__}). Build the "
            "model with `import keras`, or export it as a SavedModel and pass that folder."
        )

    def to_graph(self, model: Any, data: Source | None) -> FloatGraph:
        """A QAT model gives its trained weights, unquantized."""
        signature = _signature_of(model, data)
        samples = samples_of(data, signature)
        if not self.is_qat(model):
            return _with_plain_products(lower(model, signature, samples).graph)
        clone = without_quantizers(model)
        return lower(clone, signature, samples, lambda x: preparation_of(x).wiring).graph

    def run(self, model: Any, data: Source | None) -> Run:
        return partial(run_in_keras, model, _signature_of(model, data))

    def users_model(self, model: Any, data: Source | None, graph: ir.Model) -> UsersModel:
        def reference() -> Run | None:
            if _fingerprint(model) != before:
                return None
            float_model = without_quantizers(model) if self.is_qat(model) else model
            return partial(run_in_keras, float_model, signature)

        before, signature = _fingerprint(model), _signature_of(model, data)
        note = (
            "The file has no tokenizer. It takes what `model.preprocessor` gives: "
            f"{listing(value.name for value in graph.graph.inputs)}."
        )
        return UsersModel(reference, partial(self.adapted, model), [note] * has_tokenizer(model))

    def adapted(self, model: Any, data: Any) -> Any:
        data = tokenized(model, data) if has_tokenizer(model) else data
        return _with_states_carried(model, Source.of(data)) if any(states_of(model)) else data

    def describe(self, item: Any) -> Selector | None:
        if not isinstance(item, type):
            return Selector(item.name, item) if isinstance(item, keras.Operation) else None
        module = "keras.layers" if internals.is_built_in(item) else item.__module__
        is_layer = issubclass(item, keras.Layer)
        return Selector(f"{module}:{item.__qualname__}", item) if is_layer else None

    def is_qat(self, model: Any) -> bool:
        return isinstance(model, QatModel)

    def trainee(self, model: Any, data: Source | None, config: Settings, /) -> KerasTrainee:
        return KerasTrainee(model, data, config)

    def repairs(self, model: Any) -> tuple[str, ...]:
        return tuple(preparation_of(model).repairs)

    def freeze(self, model: Any, ranges: bool, batch_normalization: bool) -> None:
        controls.freeze(model, ranges=ranges, batch_normalization=batch_normalization)

    set_enabled = staticmethod(controls.set_enabled)
    float_layers = staticmethod(controls.float_layers)
    read_back = staticmethod(read_quantizers)
    qat_layer_mapping = staticmethod(default_layer_mapping)

    def load_qat(self, path: PathLike, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(
                f"load_qat takes the path of a .keras file, not a {type(path).__name__}."
            )
        model = _load(Path(path), custom_objects, compile, safe_mode)
        preparation_of(model)
        return model


def _with_plain_products(graph: FloatGraph) -> FloatGraph:
    """Training cannot take this step, since its quantizers sit on the weights as Keras has them."""
    editor = Editor(graph.graph)
    for node in [node for node in graph.graph if node.op_type == "MatMul"]:
        make_plain(node, editor)
    editor.finish()
    return graph


def _signature_of(model: Any, source: Source | None) -> Signature:
    is_qat = isinstance(model, QatModel)
    return preparation_of(model).signature if is_qat else Signature.of(model, source)


def _with_states_carried(model: Any, source: Source) -> Source:
    """The batches follow one another, from states of zero, unless they bring their own."""
    zeros = {name: np.zeros(state.shape, np.float32) for name, _, state in states_of(model)}
    first = next(iter(source.read(None)), None)
    if first is None or zeros.keys() <= set(_keys_of(first)):
        return source
    signature = _signature_of(model, source)

    def calls() -> Iterator[Any]:
        states = zeros
        for batch in Dataset(source, [x for x in signature.inputs if x.name not in zeros]):
            real = batch.real_feeds | {name: x[: batch.size] for name, x in states.items()}
            yield real if batch.labels is None else (real, batch.labels)
            outputs = run_in_keras(model, signature, batch.feeds | states)
            states = dict(zip(zeros, outputs[-len(zeros) :], strict=True))

    return Source.of(calls)


def _keys_of(item: Any) -> list[Any]:
    inputs = item[0] if isinstance(item, tuple) else item
    return list(inputs) if isinstance(inputs, Mapping) else []


def _fingerprint(model: Any) -> list[int]:
    return [zlib.crc32(as_array(weight).tobytes()) for weight in model.weights]


def _refuse_quantized(model: Any) -> None:
    for _, layer in walk(model):
        if mode := getattr(layer, "quantization_mode", None):
            raise ModelError(
                f"The model is already quantized: Keras's `quantize` has made {layer.name!r} "
                f"{mode}. Pass the float model."
            )


def _load(path: Path, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
    is_hdf5, name = read_head(path, ModelError).startswith(b"\x89HDF"), path.name.lower()
    if name.endswith(".weights.h5"):
        raise ModelError(
            f"{path} holds only weights. Build the model, call its `load_weights`, and pass that."
        )
    if is_hdf5 and path.suffix not in (".h5", ".hdf5"):
        raise ModelError(f"{path} is an HDF5 file, as Keras 2 wrote. Name it .h5.")
    if not (is_hdf5 or zipfile.is_zipfile(path)):
        raise ModelError(
            f"{path} is not a Keras 3 file, or is cut off. Save the model again with "
            'model.save("name.keras").'
        )
    try:
        return internals.load_model(path, custom_objects, compile, safe_mode)
    except Exception as cause:  # Keras raises many types, and buries the cause in the whole config.
        root: BaseException = cause
        while not isinstance(root, EightfoldError) and (root.__cause__ or root.__context__):
            root = root.__cause__ or root.__context__ or root
        text = str(root).partition("Full object config")[0].strip()
        if "safe_mode" in text or "unsafe_deserialization" in text:
            text = (
                "it holds Python code, such as a Lambda. If you trust it, pass safe_mode=False to "
                "load_qat or keras.saving.load_model, or --trust on the command line"
            )
        remedy = " Load it with the Keras that wrote it, and save it as .keras." * is_hdf5
        raise ModelError(f"Cannot load {path}: {text[:600].rstrip('.')}.{remedy}") from cause
