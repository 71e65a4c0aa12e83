"""Lowers a Keras model to a float graph, and checks the graph against Keras."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import Source
from eightfold.errors import ModelError
from eightfold.graph.folding import fold
from eightfold.keras_io import internals
from eightfold.keras_io.assembly import Lowered, assemble
from eightfold.keras_io.calls import walk
from eightfold.keras_io.copying import copy_model
from eightfold.keras_io.signature import Shapes, Signature
from eightfold.keras_io.tensor import as_array
from eightfold.keras_io.tracer import Attachments, Tracer, export_advice
from eightfold.runtime.session import Session

_TOLERANCE = 5e-3  # Of the output's range. A wrong lowering misses by far more.
_SPREADS = ((-1, 1), (0, 255), (0, 1), (-2, 2), (64, 192))


def lower(
    model: Any,
    source: Source | None,
    signature: Signature | None = None,
    attachments_of: Callable[[Any], Attachments] | None = None,
) -> Lowered:
    """The model's float graph, with each bias inside its layer's node."""
    lowered = trace(model, signature or Signature.of(model, source), source, attachments_of)
    refuse_opaque(lowered)
    fold(lowered.graph, lambda host, guest: lowered.owners[host] is lowered.owners.get(guest))
    lowered.graph.folds.clear()
    check_against_keras(lowered, lowered.graph.model)
    return lowered


def trace(
    model: Any,
    signature: Signature,
    source: Source | None = None,
    attachments_of: Callable[[Any], Attachments] | None = None,
) -> Lowered:
    """Trace a copy of `model` at the first sample sizes that it accepts."""
    failures = []
    for sizes in signature.sample_sizes(source):
        twin = copy_model(model, share_weights=True)
        pairs = zip(walk(twin), walk(model), strict=True)
        originals = {id(copied): original for (_, copied), (_, original) in pairs}
        try:
            build(twin, signature, sizes[0])
            attachments = attachments_of(twin) if attachments_of else None
            for _, operation in walk(twin):
                internals.compute_in_float32(operation)
            tracer = Tracer(twin, attachments)
            tracer.trace(signature, sizes)
        except ModelError as failure:
            failures.append(failure)
        else:
            return assemble(tracer, signature, originals)
    raise failures[0]


def build(model: Any, signature: Signature, shapes: Shapes) -> None:
    """Make the weights of a model that has not been called yet."""
    if not model.built or (internals.graph_of(model) is None and not model.weights):
        _run(model, signature, signature.random_feeds(shapes))


def refuse_opaque(lowered: Lowered) -> None:
    for opaque in lowered.tracer.opaque:
        raise ModelError(export_advice(opaque.call, opaque.reason))


def check_against_keras(lowered: Lowered, model: ir.Model) -> None:
    """Compare the outputs on random inputs, at a second size too if any size could matter."""
    tracer, signature, session = lowered.tracer, lowered.signature, Session(model)
    reads_sizes = any(node.op_type == "Shape" for node in model.graph)
    has_lengths = any(None in (spec.shape or ())[1:] for spec in signature.inputs)
    for sample in (0, 1) if reads_sizes or has_lengths or has_own_code(lowered) else (0,):
        shapes = {name: tensor.stored_shapes[sample] for name, tensor in tracer.inputs.items()}
        # Far from its own data a deep network can magnify rounding without bound, so one
        # distribution on which the two agree is enough. A wrong lowering fails on all of them.
        trials = (signature.random_feeds(shapes, spread) for spread in _SPREADS)
        faults = (_disagreement(session, lowered, feeds) for feeds in trials)
        if (fault := next(faults)) and all(faults):
            raise ModelError(_mismatch(shapes, fault))


def _disagreement(session: Session, lowered: Lowered, feeds: dict[str, Array]) -> str | None:
    try:
        actual = session.run(feeds)
    except ModelError as cause:
        return f"fails ({cause})"
    expected = _run(lowered.tracer.model, lowered.signature, feeds)
    for name, ours, theirs in zip(session.outputs, actual, expected, strict=True):
        if not _are_close(ours, theirs):
            return f"differs from Keras in the output {name!r}"
    return None


def has_own_code(lowered: Lowered) -> bool:
    """Whether the trace ran any code but Keras's."""
    return any(
        isinstance(call.operation, keras.layers.Lambda)
        or not type(call.operation).call.__module__.startswith("keras.")
        for call in lowered.tracer.calls
    )


def _run(model: Any, signature: Signature, feeds: dict[str, Array]) -> list[Array]:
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
        "size that passes through NumPy or int(), and randomness at inference. Keep sizes in "
        "keras.ops and plain arithmetic, fix the input shape, or use eightfold.register_lowering."
    )
