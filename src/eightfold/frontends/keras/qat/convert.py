"""Keras models as graphs: a float graph of any, and a draft of a QAT model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from eightfold.backends import backend_named
from eightfold.data import Source
from eightfold.errors import ModelError, listing
from eightfold.frontends.keras.export import check_against_keras, has_own_code, lower, refuse_opaque
from eightfold.frontends.keras.qat.markers import Marker, trace_quantized
from eightfold.frontends.keras.qat.model import QatModel, preparation_of, without_quantizers
from eightfold.frontends.keras.signature import Signature
from eightfold.graph.float_graph import FloatGraph
from eightfold.passes import Draft
from eightfold.plan import Site
from eightfold.training.readback import TrainedWeights, read_back


def signature_of(model: Any, source: Source | None) -> Signature:
    is_qat = isinstance(model, QatModel)
    return preparation_of(model).signature if is_qat else Signature.of(model, source)


def float_graph(model: Any, source: Source | None) -> FloatGraph:
    """Any Keras model as a float graph. A QAT model gives its trained weights, unquantized."""
    signature = signature_of(model, source)
    if not isinstance(model, QatModel):
        return lower(model, signature).graph
    clone = without_quantizers(model)
    return lower(clone, signature, lambda traced: preparation_of(traced).wiring).graph


def convert(model: Any) -> Draft:
    """Trace a QAT model, and make a plan of the quantizers that it meets."""
    preparation = preparation_of(model)
    config, target = preparation.config, backend_named(preparation.config.target).target
    if not preparation.wiring.enabled:
        raise ModelError(
            "The quantizers are switched off, so the model is not being trained for its INT8 file. "
            "Call eightfold.qat.set_enabled(model, True), or use `export_float`."
        )
    found = trace_quantized(model, preparation.signature)
    refuse_opaque(found.lowered)
    if unset := [m.layer for m in found.activations if not m.quantizer.is_calibrated]:
        raise ModelError(
            f"The activation ranges of {listing(dict.fromkeys(unset), 3)} have never been set. "
            "Train the model with `fit` first, or pass `data` to `prepare_qat`."
        )
    source = found.lowered.graph
    if has_own_code(found.lowered) or preparation.signature.has_lengths:
        # Otherwise the graph holds only tested lowerings, and the check takes most of the time.
        check_against_keras(found.lowered, source.model)

    activations = [site for marker in found.activations for site in _sites_of(marker)]
    weights = {
        name: TrainedWeights(quantizer.format, *quantizer.qparams(kernel, np))
        for name, (quantizer, kernel) in found.weights.items()
    }
    notes = preparation.reasons, preparation.pinned
    return read_back(source, config, target, activations, weights, *notes)


def _sites_of(marker: Marker) -> list[Site]:
    quantizer, members = marker.quantizer, marker.quantizer.group.members
    group = members[0].name if len(members) > 1 else None
    site = Site("output", marker.tensor, quantizer.format, marker.layer, group=group)
    site = site.with_qparams(*quantizer.qparams(np))
    return [replace(site, kind="input", edges=(edge,)) for edge in marker.edges] or [site]
