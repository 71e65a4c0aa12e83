"""A .tflite file with several signatures: which data, rules and shared weights each one has.

The pipeline knows one graph. So each signature goes through it alone, and `result.joined` puts
what they give into one file.
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eightfold.backends import backend_named
from eightfold.backends.litert.serializing import serialize
from eightfold.config.rules import Rule
from eightfold.config.settings import Settings
from eightfold.data.array_files import open_archive
from eightfold.errors import ConfigError, DataError, ModelError, listing
from eightfold.frontends.huggingface import Request, file_in, requested
from eightfold.frontends.tflite import (
    Signature,
    TfliteFrontend,
    how_to_choose,
    prefixing,
    signatures_of,
)
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import SHARED_LAYERS, FloatGraph
from eightfold.graph.storage import GIVEN_BYTES
from eightfold.graph.weights import Weights


@dataclass(frozen=True)
class Part:
    """One signature to quantize. Its config has only the rules that match something in it."""

    signature: Signature
    graph: FloatGraph
    data: Any
    config: Settings

    @property
    def has_weights(self) -> bool:
        """Whether the signature has inputs and weighted layers. If not, it is not quantized."""
        return bool(self.graph.graph.inputs) and any(map(Weights.of, self.graph.graph))


def several_in(model: Any) -> dict[str, Signature]:
    """A model's signatures by key, or nothing unless it is a .tflite file with two or more."""
    found = signatures_of(model)
    return found if len(found) > 1 else {}


def within(key: str) -> AbstractContextManager[None]:
    """Makes the errors of a block say which signature they are about."""
    return prefixing(f"In the signature {key!r}: ")


def parts_of(model: Any, data: Any, config: Settings) -> dict[str, Part]:
    """One `Part` per signature, if the model has several and the target's file can hold them."""
    backend = backend_named(config.target)
    if not backend.holds_signatures or not (signatures := several_in(model)):
        return {}
    if backend.target.integers_only:
        raise ConfigError(
            f"A microcontroller runs one signature, but the model has {_all(signatures)}. Convert "
            "each to a file of its own, or choose the target 'litert'."
        )
    return split(signatures, data, config)


def split(signatures: Mapping[str, Signature], data: Any, config: Settings) -> dict[str, Part]:
    graphs = {}
    for key, signature in signatures.items():
        with within(key):
            graphs[key] = TfliteFrontend().to_graph(signature.lifted, None)
    by_key = {} if data is None else data_for_each(signatures, data, _without_inputs(graphs))
    layers = {key: _layers_by_weight_checksum(graph) for key, graph in graphs.items()}
    holders = Counter(weights for each in layers.values() for weights in each)
    parts = {}
    for key, signature in signatures.items():
        shared = {
            x for weights, names in layers[key].items() if holders[weights] > 1 for x in names
        }
        signature.lifted.meta[SHARED_LAYERS] = graphs[key].model.meta[SHARED_LAYERS] = shared
        own = _config_for(graphs[key], graphs.values(), config)
        parts[key] = Part(signature, graphs[key], by_key.get(key), own)
    return parts


def data_for_each(
    keys: Collection[str], data: Any, optional: Collection[str] = ()
) -> dict[str, Any]:
    """Split the data by signature key. Only the `optional` signatures may have no data."""
    given = _data_by_signature(keys, data)
    if missing := [key for key in keys if given.get(key) is None and key not in optional]:
        pairs = ", ".join(f"{key!r}: ..." for key in keys)
        options = " ".join(f"--data {key}=FILE" for key in keys)
        raise DataError(
            f"The model has the signatures {_all(keys)}, and there is no data for {_all(missing)}. "
            f"Pass a dict with the samples of each, as in {{{pairs}}}, or {options}."
        )
    return {key: given[key] for key in keys if given.get(key) is not None}


def data_for_one(keys: Collection[str], data: Any) -> tuple[str, Any]:
    """The key and the samples of the one signature that `{key: samples}` data selects."""
    given = _data_by_signature(keys, data)
    if len(given) != 1:
        raise DataError(f"The model has {how_to_choose(keys)}")
    return next(iter(given.items()))


def chosen(data: Any, *models: Any) -> tuple[Any, ...]:
    """Return `(samples, *models)`, narrowed to the graph that `{key: samples}` selects."""
    request, data = requested(models[0], data)
    if isinstance(request, Request):
        return data, request, *(file_in(model, request.part) for model in models[1:])
    found = [several_in(model) for model in models]
    if not any(found):
        return data, *models
    key, data = data_for_one(next(filter(None, found)), data)
    for signatures in filter(None, found):
        require_signatures(signatures, [key])
    if found[0] and not any(found[1:]):
        # Compare a single-signature file's size with that signature's size, not the whole model's.
        found[0][key].lifted.meta[GIVEN_BYTES] = len(serialize(found[0][key].parsed))
    return data, *(each.get(key, model) for each, model in zip(found, models, strict=True))


def require_signatures(signatures: Mapping[str, Signature], keys: Collection[str]) -> None:
    if lacking := [key for key in keys if key not in signatures]:
        raise ModelError(
            f"{next(iter(signatures.values())).name} lacks the signatures {_all(lacking)} of the "
            "float model, so it cannot take that model's place. Quantize the model again."
        )


def _data_by_signature(keys: Collection[str], data: Any) -> Mapping[str, Any]:
    """The data by signature key, from a dict or a .npz file. Empty for any other data."""
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".npz":
        with open_archive(Path(data)) as arrays:
            data = {key: x[...] for key, x in arrays.items()} if arrays.keys() & keys else {}
    if not isinstance(data, Mapping):
        return {}
    if unknown := [key for key in data if key not in keys]:
        raise DataError(
            f"The model has the signatures {_all(keys)}, so a dict of data goes by signature, but "
            f"this one has {listing(unknown)}. Put a dict by input name under its signature's key."
        )
    return data


def _all(keys: Collection[str]) -> str:
    return listing(keys, most=len(keys))


def _without_inputs(graphs: Mapping[str, FloatGraph]) -> list[str]:
    return [key for key, each in graphs.items() if not each.graph.inputs]


def _layers_by_weight_checksum(graph: FloatGraph) -> dict[tuple[int, ...], list[str]]:
    """Group layer names by a weight checksum that ignores order, so transposed ties match."""
    found: dict[tuple[int, ...], list[str]] = {}
    for weights in filter(None, map(Weights.of, graph.graph)):
        bits = weights.array.ravel("K").view(np.uint32)
        key = bits.size, int(bits.sum(dtype=np.uint64)), int(np.bitwise_xor.reduce(bits))
        found.setdefault(key, []).append(name_of(weights.node))
    return found


def _config_for(own: FloatGraph, graphs: Collection[FloatGraph], config: Settings) -> Settings:
    """The config without the rules that match only in other signatures."""

    def matches(rule: Rule, graph: FloatGraph) -> bool:
        return any(rule.matches(scope) for chain in graph.layers for scope in chain)

    def belongs(rule: Rule) -> bool:
        return matches(rule, own) or not any(matches(rule, graph) for graph in graphs)

    config = config.replace()
    config.rules = [rule for rule in config.rules if belongs(rule)]
    config.leaves = [x for x in config.leaves if belongs(Rule("type", x, config.global_config))]
    return config
