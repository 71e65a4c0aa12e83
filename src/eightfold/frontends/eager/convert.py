"""Reads a trained module's quantizers back, from its state dict and a new trace."""

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.config import toml
from eightfold.config.settings import Settings
from eightfold.errors import ModelError, listing
from eightfold.graph.editing import values_by_name
from eightfold.graph.float_graph import FloatGraph
from eightfold.passes import Draft
from eightfold.plan import Site
from eightfold.training.quantizers import Quantizers
from eightfold.training.readback import read_back
from eightfold.training.trained import GraphLayers, TrainedActivation


def trained_draft(graph: FloatGraph, quantizers: Quantizers, ranges: Array, steps: Array) -> Draft:
    """The draft of a trained module, from its state and a new trace without quantizers."""
    _require_quantized_nodes(graph, quantizers)
    qparams = []
    for own, (low, high, _) in zip(quantizers.ranges, ranges.T, strict=False):
        scale, zero_point = arithmetic.qparams(low, high, own.format)
        qparams.append((scale if own.step is None else scale * np.exp(steps[own.step]), zero_point))
    activations = []
    for x in quantizers.activations:
        format = quantizers.ranges[x.range].format
        site = Site(x.kind, x.tensor, format, x.layer, tuple(x.edges), x.group)
        parts = map(x.parts.get, ("gain", "ceiling"))
        activations.append(TrainedActivation(site.with_qparams(*qparams[x.range]), *parts))
    layers = GraphLayers(graph)
    weights = {
        x.node: layers.trained(x, None if x.source is None else qparams[x.source][0], steps)
        for x in quantizers.weights
    }
    weights |= {x.node: weights[x.head].for_table() for x in quantizers.weights if x.head}
    return read_back(
        graph, toml.loads(quantizers.config, Settings), activations, weights, quantizers
    )


def _require_quantized_nodes(graph: FloatGraph, quantizers: Quantizers) -> None:
    known = {*(node.name for node in graph.graph), *values_by_name(graph.graph)}
    needed = [name for x in quantizers.weights for name in (x.node, x.normalization) if name]
    for each in quantizers.activations:
        needed += [name for name, _ in each.edges] or [each.tensor]
    if missing := [name for name in needed if name not in known]:
        raise ModelError(
            f"The model has changed since `prepare_qat`: it lacks {listing(missing, 3)}. "
            "Make such changes first, and prepare it again."
        )
