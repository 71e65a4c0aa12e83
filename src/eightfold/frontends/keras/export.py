"""Lowers a Keras model to a float graph."""

from collections.abc import Callable, Sequence
from typing import Any

from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered, assemble
from eightfold.frontends.keras.calls import remove_hook, walk
from eightfold.frontends.keras.checking import Feeds, check_against_keras, run_in_keras
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.signature import Shapes, Signature
from eightfold.frontends.keras.tracer import Attachments, Tracer, export_advice
from eightfold.graph.folding import fold


def lower(
    model: Any,
    signature: Signature,
    samples: Sequence[Feeds],
    attachments_of: Callable[[Any], Attachments] | None = None,
) -> Lowered:
    """The model's float graph, checked, with each bias inside its layer's node."""
    lowered = trace(model, signature, attachments_of)
    refuse_opaque(lowered)
    check_against_keras(lowered, samples)
    fold(lowered.graph, lambda host, guest: lowered.owners.get(host) is lowered.owners.get(guest))
    lowered.graph.folds.clear()
    return lowered


def trace(
    model: Any, signature: Signature, attachments_of: Callable[[Any], Attachments] | None = None
) -> Lowered:
    """Trace a copy of `model` at the first sample sizes that it accepts, and that stay apart."""
    failures, fallback = [], None
    for sizes in signature.sample_sizes():
        clone = copy_model(model, share_weights=True)
        pairs = zip(walk(clone), walk(model), strict=True)
        originals = {id(copied): original for (_, copied), (_, original) in pairs}
        try:
            build(clone, signature, sizes[0])
            attachments = attachments_of(clone) if attachments_of else None
            for _, operation in walk(clone):
                internals.compute_in_float32(operation)
            tracer = Tracer(clone, attachments)
            for _, operation in walk(clone.preprocessor) if signature.preprocesses else ():
                remove_hook(operation)  # It runs before the model's call, so it is no part of it.
            tracer.trace(signature, sizes)
        except ModelError as failure:
            failures.append(failure)
        else:
            if not tracer.builder.lost_a_length:
                return assemble(tracer, signature, originals)
            fallback = fallback or (tracer, signature, originals)
    if fallback:
        return assemble(*fallback)
    raise failures[0]


def build(model: Any, signature: Signature, shapes: Shapes) -> None:
    """Make the weights of a model that has not been called yet."""
    if not model.built or (internals.graph_of(model) is None and not model.weights):
        run_in_keras(model, signature, signature.random_feeds(shapes))


def refuse_opaque(lowered: Lowered) -> None:
    for opaque in lowered.tracer.opaque:
        raise ModelError(export_advice(opaque.call, opaque.reason))
