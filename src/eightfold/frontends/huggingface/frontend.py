"""`Pretrained`, a loaded Hugging Face model with its graphs, and the front end for each graph."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.config.rules import Selector
from eightfold.data.photos import PhotoFolder
from eightfold.data.sources import Feeds, Source
from eightfold.errors import DataError, ModelError, listing
from eightfold.evaluate.generation import Generator, Passage
from eightfold.frontends.base import Frontend, UsersModel
from eightfold.frontends.huggingface import Request, export, first_item, is_prepared, reference
from eightfold.frontends.huggingface.folder import (
    DECODER,
    ENCODER,
    FOLDER,
    GENAI_CONFIG,
    MODEL,
    Folder,
    genai_config,
)
from eightfold.frontends.huggingface.loading import load, side_files
from eightfold.frontends.huggingface.samples import Sample, Texts, reader_for
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Run, Session
from eightfold.graph.storage import output_names

_CACHED_SHARE = 4  # One text in this many calibrates a decoder in two calls, through its cache.


class Pretrained:
    """A model with its processor. Each of its graphs is exported once, when it is first needed.

    Attributes:
        parts: The names of its graphs, with any decoder last.
    """

    def __init__(self, given: Any, trust: bool) -> None:
        self.model, self.processor = load(given, trust)
        self.reader, self.generates = (
            reader_for(self.model, self.processor),
            self.model.can_generate(),
        )
        has_encoder = self.generates and self.model.config.is_encoder_decoder
        self.parts: tuple[str, ...] = (ENCODER, DECODER) if has_encoder else (MODEL,)
        self.reference = reference.TorchGenerator(self.model)
        self._is_as_saved = isinstance(given, str | os.PathLike)
        self._graphs: dict[str, FloatGraph] = {}

    @property
    def float_bytes(self) -> int:
        """The size of its weights in float32. Tied ones count once."""
        return sum(4 * int(x.numel()) for x in self.model.parameters())

    @cached_property
    def folder(self) -> Folder:
        files, model = side_files(self.model, self.processor, self._is_as_saved), self.model
        if self.is_decoder(MODEL) and MODEL in self.parts:
            inputs = export.decoder_inputs(model)
            files[GENAI_CONFIG] = genai_config(inputs, model.config, model.generation_config)
        return Folder(self.parts, files)

    def is_decoder(self, part: str) -> bool:
        return bool(self.generates) and part != ENCODER

    def graph(self, part: str) -> FloatGraph:
        if part not in self._graphs:
            model = self._exported_decoder() if self.is_decoder(part) else self._exported_encoder()
            self._graphs[part] = graph = FloatGraph.from_onnx(model)
            graph.model.meta[FOLDER] = self.folder
        return self._graphs[part]

    def encoder(self) -> Any:
        return self.model.get_encoder() if self.generates else self.model

    def built_in(self) -> list[Sample]:
        """The samples that stand in for the user's data. Only text has any."""
        return self.reader.built_in() if isinstance(self.reader, Texts) else []

    def passages(self, samples: Iterable[Sample]) -> Iterator[Passage]:
        return (x for x in map(self.reference.passage, samples) if len(x) > 1)

    def calls(self, part: str, passages: Iterable[Passage]) -> Source:
        """The calls that one graph gets when the model follows these passages."""

        def decoder_calls() -> Iterator[Sample]:
            generator = self._generator(self.graph(part).model)
            for number, passage in enumerate(passages):
                split = part == DECODER or not number % _CACHED_SHARE
                yield from generator.calls(passage, split)

        calls = Feeds((x.source for x in passages) if part == ENCODER else decoder_calls())
        # Making them all now, on disk, frees their session before calibration opens its own.
        deque(calls.read(None), maxlen=0)
        return calls

    def _generator(self, decoder: ir.Model) -> Generator:
        encode = reference.runner(self.encoder(), ["last_hidden_state"])
        return Generator(decoder, Session(decoder, lean=True), encode if self.parts[1:] else None)

    def _exported_encoder(self) -> ir.Model:
        encoder, samples = self.encoder(), self.reader.made_up()
        path = next(name for name, module in self.model.named_modules() if module is encoder)
        graph = export.export_encoder(encoder, samples, path)
        reference.require_same_encoder(encoder, graph, samples[1])
        return graph

    def _exported_decoder(self) -> ir.Model:
        if not self.parts[1:]:
            graph, source = export.export_decoder(self.model), {}
        else:
            first, source = self.reader.made_up()
            states, other = (reference.call(self.encoder(), x)[0] for x in (first, source))
            has_mask = "attention_mask" in source and isinstance(self.reader, Texts)
            is_fixed = states.shape == other.shape
            graph = export.export_merged_decoder(self.model, states, has_mask, is_fixed)
        reference.require_same_decoder(self.model, self._generator(graph), source)
        return graph


class HuggingFaceFrontend(Frontend):
    """Opens a model as a `Request` for one graph of a `Pretrained`: by default its last."""

    def open(self, model: Any, trust: bool = False) -> Request:
        request = model if isinstance(model, Request) else Request(model)
        is_loaded = isinstance(request.model, Pretrained)
        loaded = request.model if is_loaded else Pretrained(request.model, trust)
        if request.part not in (None, *loaded.parts):
            raise ModelError(
                f"The model has no graph {request.part!r}, only {listing(loaded.parts)}."
            )
        return Request(loaded, request.part or loaded.parts[-1])

    def to_graph(self, model: Request, data: Source | None) -> FloatGraph:
        graph: FloatGraph = model.model.graph(model.part)
        return graph

    def run(self, model: Request, data: Source | None) -> Run:
        graph = self.to_graph(model, data).model
        # A decoder's export was compared with PyTorch, which keeps its cache in objects of its own.
        if model.model.is_decoder(model.part):
            return Session(graph, lean=True)
        return reference.runner(model.model.encoder(), output_names(graph))

    def adapted(self, model: Request, data: Any) -> Any:
        loaded: Pretrained = model.model
        if isinstance(data, PhotoFolder):
            raise DataError(
                "The model's own processor prepares the photos. Pass the folder's path."
            )
        first, rest = first_item(data)
        if is_prepared(first) or isinstance(data, Source) or loaded.reader.is_input(first):
            return rest
        if loaded.is_decoder(model.part or MODEL):
            return loaded.calls(model.part or MODEL, loaded.passages(loaded.reader.read(rest)))
        pairs = loaded.reader.labelled(rest)
        return Source.of(x if label is None else (x, np.array([label])) for x, label in pairs)

    def users_model(self, model: Request, data: Source | None, graph: ir.Model) -> UsersModel:
        return UsersModel(partial(self.run, model, data), partial(self.adapted, model), ())

    def describe(self, item: object) -> Selector | None:
        return None
