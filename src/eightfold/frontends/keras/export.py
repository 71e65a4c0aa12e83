"""Lowers a Keras model to a float graph, and checks the graph against Keras."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered, assemble
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.copying import copy_model
from eightfold.frontends.keras.signature import Shapes, Signature
from eightfold.frontends.keras.tensor import as_array
from eightfold.frontends.keras.tracer import Attachments, Tracer, export_advice
from eightfold.graph.folding import fold
from eightfold.graph.session import Session

_TOLERANCE = 5e-3  # Of the output's range. A wrong lowering misses by far more.
_SPREADS = ((-1, 1), (0, 255), (0, 1), (-2, 2), (64, 192))


def lower(
    model: Any, signature: Signature, attachments_of: Callable[[Any], Attachments] | None = None
) -> Lowered:
    """The model's float graph, with each bias inside its layer's node."""
    lowered = trace(model, signature, attachments_of)
    refuse_opaque(lowered)
    fold(lowered.graph, lambda host, guest: lowered.owners[host] is lowered.owners.get(guest))
    lowered.graph.folds.clear()
    check_against_keras(lowered, lowered.graph.model)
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


def check_against_keras(lowered: Lowered, model: ir.Model) -> None:
    """Compare the outputs on random inputs, and at further sizes if any size could matter."""
    signature, session = lowered.signature, Session(model)
    first, second = (
        {name: x.stored_shapes[i] for name, x in lowered.tracer.inputs.items()} for i in (0, 1)
    )
    _check_at(first, session, lowered)
    reads_sizes = any(node.op_type == "Shape" for node in model.graph)
    if reads_sizes or signature.has_lengths or has_own_code(lowered):
        _check_at(second, session, lowered)
    if signature.has_lengths:
        _check_at(signature.unseen_sizes(second), session, lowered, may_be_invalid=True)


def _check_at(
    shapes: Shapes, session: Session, lowered: Lowered, may_be_invalid: bool = False
) -> None:
    # Far from its own data a deep network can magnify rounding without bound, so one distribution
    # on which the two agree is enough. A wrong lowering fails on all of them.
    for spread in _SPREADS:
        feeds = lowered.signature.random_feeds(shapes, spread)
        try:
            expected = run_in_keras(lowered.tracer.model, lowered.signature, feeds)
            actual = session(feeds)
        except ModelError as cause:
            if may_be_invalid:
                return
            raise ModelError(_mismatch(shapes, f"fails ({cause})")) from cause
        outputs = zip(session.outputs, actual, expected, strict=True)
        wrong = [name for name, ours, theirs in outputs if not _are_close(ours, theirs)]
        if not wrong:
            return
    raise ModelError(_mismatch(shapes, f"differs from Keras in the output {wrong[0]!r}"))


def has_own_code(lowered: Lowered) -> bool:
    """Whether the trace ran any code but Keras's."""
    return any(
        isinstance(call.operation, keras.layers.Lambda)
        or not internals.has_built_in_call(call.operation)
        for call in lowered.tracer.calls
    )


def run_in_keras(model: Any, signature: Signature, feeds: Mapping[str, Array]) -> list[Array]:
    tensors = {name: keras.ops.convert_to_tensor(array) for name, array in feeds.items()}
    try:
        outputs = model(signature.packed(tensors), training=False)
    except Exception as cause:  # The user's code may raise anything.
        shapes = {name: array.shape for name, array in feeds.items()}
        raise ModelError(
            f"The model {model.name!r} fails on inputs of shape {shapes}: {cause}"
        ) from cause
    return [as_array(output) for output in keras.tree.flatten(outputs) if output is not None]


def _are_close(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape:
        return False
    finite = np.isfinite(theirs)
    reach = np.abs(theirs[finite].astype(float)).max(initial=0)
    close = np.isclose(ours[finite], theirs[finite], rtol=0, atol=_TOLERANCE * reach + 1e-6)
    # An argmax or a threshold may tip either way on a few values.
    return bool(np.count_nonzero(~close) <= 0.01 * close.size)


def _mismatch(shapes: Shapes, what: str) -> str:
    return (
        f"On inputs of shape {shapes}, the exported model {what}. The usual causes are a dynamic "
        "size that passes through NumPy, int() or an `if`, and randomness at inference. Keep "
        "sizes in keras.ops and plain arithmetic, fix the input shape, or use register_lowering."
    )
