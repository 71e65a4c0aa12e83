"""The front end for .tflite files, and for their bytes."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.backends.litert.custom import head_of, is_custom
from eightfold.backends.litert.dynamic_range import with_float_weights
from eightfold.backends.litert.interpreter import LiteRtSession, survive
from eightfold.backends.litert.lifting import LITERT_FILE, lift
from eightfold.backends.litert.lifting.checking import Feeds, check_lifted
from eightfold.backends.litert.metadata import graph_in
from eightfold.backends.litert.model import FUSED_LSTM, Model
from eightfold.backends.litert.naming import short_names, shortened
from eightfold.backends.litert.parsing import parse, signature_keys
from eightfold.backends.litert.schema import IDENTIFIER
from eightfold.backends.litert.serializing import serialize
from eightfold.config.rules import Scope
from eightfold.data import Dataset, Source
from eightfold.errors import EightfoldError, ModelError, listing
from eightfold.files import PathLike, read_head
from eightfold.frontends.base import UsersModel
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.graph.editing import Names, name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.inputs import inputs_of
from eightfold.graph.qdq.reader import stored_plan
from eightfold.graph.session import Run
from eightfold.graph.storage import (
    CARRIED,
    GIVEN_BYTES,
    HAD_LOOPS,
    ORIGIN,
    SOURCE_CONSTANTS,
    SOURCE_FILES,
)

_CHECKED_CALLS = 2
_SHORT_NAMES = "short names"  # A key of `model.meta`: what `short_names` gives for the file.


def is_tflite(path: Path) -> bool:
    """Whether `path` is a .tflite file, by its suffix or by its FlatBuffer identifier."""
    try:
        is_marked = path.is_file() and read_head(path, ModelError).startswith(IDENTIFIER, 4)
    except (ModelError, OSError):
        is_marked = False
    return is_marked or path.suffix.lower() == ".tflite"


@dataclass(frozen=True, eq=False)
class Signature:
    """One signature of a .tflite file, as a model of its own. `name` is for messages."""

    content: bytes = field(repr=False)
    name: str
    path: Path | None
    key: str

    @cached_property
    def parsed(self) -> Model:
        return parse(self.content, self.name, self.key)

    @property
    def is_in_quantized_file(self) -> bool:
        """Whether any signature of the file is quantized, even if this one is float."""
        others = [key for key in signature_keys(self.content) if key != self.key]
        models = [self.parsed, *(parse(self.content, self.name, key) for key in others)]
        return any(x.quantization for model in models for x in model.tensors())

    @cached_property
    def lifted(self) -> ir.Model:
        """The signature as ONNX. A float one's nodes get their short names in `to_graph`."""
        parsed, names = head_of(self.parsed), {}
        tail = parsed.envelope.tail
        if tail and len(signature_keys(self.content)) > 1:
            raise ModelError(
                f"{self.name} has custom operators and several signatures. Convert "
                "each signature to a file of its own."
            )
        content = serialize(parsed) if tail else self.content
        with naming(self.path):
            if (opened := graph_in(parsed)) is None:
                parsed = replace(parsed, metadata={})
                has_fused_lstm = any(each.kind == FUSED_LSTM for each in parsed.operators)
                readable = with_float_weights(parsed) if has_fused_lstm else parsed
                opened, names = lift(readable), short_names(parsed)
        if names and self.is_in_quantized_file:
            _shorten_nodes(opened.graph, names)
        operators = [replace(x, name=names.get(x.name, x.name)) for x in parsed.operators]
        parsed = replace(parsed, operators=operators)
        survive(content, parsed, self.name)
        opened.meta[SOURCE_FILES], opened.meta[GIVEN_BYTES] = [self.path], len(self.content)
        if self.path:
            opened.graph.meta[ORIGIN] = str(self.path)
        opened.meta[LITERT_FILE], opened.meta[_SHORT_NAMES] = (content, parsed), names
        opened.meta[HAD_LOOPS] = any(each.subgraphs for each in parsed.operators)
        opened.meta[CARRIED] = (
            sorted({x.kind for x in tail.operators if is_custom(x)}) if tail else []
        )
        opened.meta[SOURCE_CONSTANTS] = {
            (each.name, index): tensor.data
            for each in parsed.operators
            for index, tensor in enumerate(each.inputs)
            if tensor and tensor.data is not None
        }
        return opened


def signatures_of(model: Any) -> dict[str, Signature]:
    """The signatures of a .tflite file or its bytes, by key. Empty for any other model."""
    if isinstance(model, bytes | bytearray | memoryview):
        content, name, path = bytes(model), "The model", None
    elif (
        isinstance(model, str | os.PathLike) and is_tflite(Path(model)) and not Path(model).is_dir()
    ):
        path = Path(model).absolute()
        read_head(path, ModelError)
        content, name = path.read_bytes(), str(model)
    else:
        return {}
    return {key: Signature(content, name, path, key) for key in signature_keys(content, name)}


def how_to_choose(keys: Collection[str]) -> str:
    first = next(iter(keys))
    return (
        f"the signatures {listing(keys, len(keys))}, and this takes one at a time. Choose it by "
        f"its data, as in {{{first!r}: samples}} or --data {first}=FILE. Only the target 'litert' "
        "puts them all in one file."
    )


class TfliteFrontend(OnnxFrontend):
    """Opens a .tflite model as ONNX, and runs the original in LiteRT as the reference."""

    def open(self, model: Any, trust: bool = False) -> ir.Model:
        if isinstance(model, Signature):
            return model.lifted
        found = signatures_of(model)
        first, *others = found.values()
        if others:
            raise ModelError(f"{first.name} has {how_to_choose(found)}")
        return first.lifted

    def to_graph(self, model: ir.Model, data: Source | None) -> FloatGraph:
        """The float graph, in which rules match short names, the file's names and its types."""
        content, parsed = model.meta[LITERT_FILE]
        with naming(*model.meta[SOURCE_FILES]):
            # A file whose weights alone are integers is still a model to quantize.
            if not stored_plan(model) and (plain := with_float_weights(parsed)) is not parsed:
                source, model, parsed = model, lift(plain), plain
                model.meta.update(source.meta)
                content = serialize(plain)
            graph = super().to_graph(model, data)
            check_lifted(graph.model, content, parsed, _first_sample_feeds(graph.model, data))
        names = model.meta[_SHORT_NAMES]
        long = {short: name for name, short in names.items()}
        kinds = {long.get(each.name, each.name): each.kind for each in parsed.operators}
        dropped = [chain for chain in graph.layers if chain[-1].path not in graph.scopes]
        known = {chain[-1].path for chain in graph.layers}
        # Rules may also name operators that left no node: reshapes, and parts of re-fused layers.
        unseen = [(Scope((x,), (kind,)),) for x, kind in kinds.items() if x not in known]
        nodes = _shorten_nodes(graph.graph, names)
        graph.long_names = {short: name for name, short in nodes.items() if short != name}
        names = names | nodes
        graph.scopes = {
            nodes[name]: _renamed(_retyped(chain, kinds), names)
            for name, chain in graph.scopes.items()
        }
        others = [*(_retyped(chain, kinds) for chain in dropped), *unseen]
        graph.layers = [*graph.scopes.values(), *(_renamed(chain, names) for chain in others)]
        return graph

    def run(self, model: ir.Model, data: Source | None) -> Run:
        return LiteRtSession(*model.meta[LITERT_FILE])

    def adapted(self, model: ir.Model, data: Any) -> Any:
        """Unwrap `{signature key: samples}` data, unless an input has the same name."""
        _, parsed = model.meta[LITERT_FILE]
        key = parsed.signature
        is_keyed = isinstance(data, Mapping) and [*data] == [key] and key not in parsed.inputs
        return data[key] if is_keyed else data

    def users_model(self, model: ir.Model, data: Source | None, graph: ir.Model) -> UsersModel:
        reference = partial(LiteRtSession, *model.meta[LITERT_FILE])
        return UsersModel(reference, partial(self.adapted, model), ())


@contextmanager
def prefixing(prefix: str, kind: type[EightfoldError] = EightfoldError) -> Iterator[None]:
    """Prepend `prefix` to the message of any error of type `kind` raised in the block."""
    try:
        yield
    except kind as error:
        error.args = (f"{prefix}{error}",)
        raise


def naming(path: PathLike | None) -> AbstractContextManager[None]:
    """Makes the errors about a model say which file it came from."""
    return prefixing(f"{path}: " if path else "", ModelError)


def _first_sample_feeds(model: ir.Model, data: Source | None) -> list[Feeds]:
    if data is None:
        return []
    dataset = Dataset(data, inputs_of(model))
    rows = (row.feeds for batch in dataset for row in dataset.rows_of(batch))
    return list(islice(rows, _CHECKED_CALLS))


def _retyped(chain: tuple[Scope, ...], kinds: Mapping[str, str]) -> tuple[Scope, ...]:
    """Add the .tflite operator's type to a node's scope, and drop other operators' names."""
    *blocks, own = chain
    names = (own.path, *(name for name in own.names[1:] if name not in kinds))
    types = (kinds[own.path], *own.types) if own.path in kinds else own.types
    return (*blocks, replace(own, names=names, types=types))


def _shorten_nodes(graph: ir.Graph, names: Mapping[str, str]) -> dict[str, str]:
    """Rename the nodes after their operators' short names, and return the new name of each."""
    taken, renamed = Names(), {}
    for node in sorted(graph, key=lambda x: x.name not in names):
        old = name_of(node)
        node.name = renamed[old] = taken.fresh(shortened(old, names))
    return renamed


def _renamed(chain: tuple[Scope, ...], names: Mapping[str, str]) -> tuple[Scope, ...]:
    """A node's scopes under its short path. They still answer to their names in the file."""
    *blocks, own = chain
    path = shortened(own.path, names)
    if path == own.path:
        return chain
    inner = {path[:at]: Scope((path[:at],)) for at, letter in enumerate(path) if letter == "/"}
    outer = []
    for block in blocks:
        if (short := shortened(block.path, names)) in inner:
            inner[short] = Scope((short, *block.names))
        else:
            outer.append(block)
    return (*outer, *inner.values(), replace(own, names=(path, *own.names)))
