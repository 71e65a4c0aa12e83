"""Lowers a Keras model to a float graph."""

from collections.abc import Callable, Sequence
from typing import Any

from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered, assemble
from eightfold.frontends.keras.calls import counterparts, remove_hook, walk
from eightfold.frontends.keras.checking import check_against_keras
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.guards import guard_sizes
from eightfold.frontends.keras.precision import exact_products
from eightfold.frontends.keras.reference import Feeds, Reference, built, untouched
from eightfold.frontends.keras.signature import Signature
from eightfold.frontends.keras.tracer import Attachments, Tracer, export_advice
from eightfold.graph.folding import fold


def lower(
    model: Any,
    signature: Signature,
    samples: Sequence[Feeds],
    attachments_of: Callable[[Any], Attachments] | None = None,
) -> Lowered:
    """The model's float graph, checked against Keras, with biases folded into their nodes."""
    given, model = model, built(model, signature)
    lowered = trace(model, signature, attachments_of, given)
    refuse_opaque(lowered)
    reference = Reference(model, signature, internals.compute_in_float32)
    guard_sizes(lowered, reference)
    check_against_keras(lowered, reference, samples)
    fold(lowered.graph, lambda host, guest: lowered.owners.get(host) is lowered.owners.get(guest))
    lowered.graph.folds.clear()
    return lowered


def trace(
    model: Any,
    signature: Signature,
    attachments_of: Callable[[Any], Attachments] | None = None,
    unbuilt: Any = None,
) -> Lowered:
    """Trace a copy of `model` at the first sample sizes that keep its dynamic axes dynamic.

    Config rules refer to the layers of `unbuilt`, if `model` is a built copy of that model.
    """
    failures, fallback = [], None
    for sizes in signature.sample_sizes():
        clone = copy_model(model, share_weights=True)
        originals = counterparts(clone, model) | counterparts(clone, unbuilt or model)
        try:
            attachments = attachments_of(clone) if attachments_of else None
            for _, operation in walk(clone):
                internals.compute_in_float32(operation)
            tracer = Tracer(clone, attachments)
            if signature.preprocesses:  # The preprocessor runs outside the model's call.
                for _, operation in walk(clone.preprocessor):
                    remove_hook(operation)
            with untouched(model), exact_products():  # The copy shares its variables.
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


def refuse_opaque(lowered: Lowered) -> None:
    for opaque in lowered.tracer.opaque:
        raise ModelError(export_advice(opaque.call, opaque.reason))
