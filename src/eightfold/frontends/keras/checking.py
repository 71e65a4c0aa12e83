"""The export check: runs a traced graph beside Keras, on the user's data and on random inputs."""

import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import keras
import numpy as np
from onnx.reference import ReferenceEvaluator

from eightfold.arithmetic import Array
from eightfold.data import Dataset, Source
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import OutputRecorder, counterparts, walk
from eightfold.frontends.keras.failures import refused_inputs
from eightfold.frontends.keras.guards import GUARD
from eightfold.frontends.keras.reference import Feeds, Reference
from eightfold.frontends.keras.signature import Shapes, Signature
from eightfold.frontends.keras.states import states_of
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.agreement import Comparison, agree
from eightfold.graph.editing import name_of
from eightfold.graph.session import Session
from eightfold.graph.storage import to_proto

_log = logging.getLogger(__name__)

_INPUT_RANGES = ((-1, 1), (-16, 16), (0, 255))


def check_against_keras(
    lowered: Lowered, reference: Reference, samples: Sequence[Feeds] = ()
) -> None:
    """Raise if the graph and Keras disagree, on the samples or on random inputs of any size."""
    check, signature = _ExportCheck(lowered, reference), lowered.signature
    for feeds in samples:
        check.compare(feeds, "your data")
    first, second = (
        {name: x.stored_shapes[i] for name, x in lowered.tracer.inputs.items()} for i in (0, 1)
    )
    if not check.compare_on_random_inputs(first, may_be_invalid=bool(samples)) and not samples:
        _refuse_unrunnable_model(reference, first)
        _log.warning("The export was not checked, as the model refuses random inputs. Pass data.")
    _refuse_hidden_state(reference, samples[0] if samples else signature.random_feeds(first))
    reads_sizes = any(node.op_type == "Shape" for node in lowered.graph.graph)
    if first != second and (reads_sizes or signature.has_lengths or has_own_code(reference.model)):
        check.compare_on_random_inputs(second)
    if signature.has_lengths:
        check.compare_on_random_inputs(signature.unseen_sizes(second), may_be_invalid=True)


def samples_of(source: Source | None, signature: Signature) -> list[Feeds]:
    """Two rows of the data, a batch size that the backend has compiled for while tracing."""
    if source is None:
        return []
    batch = next(iter(Dataset(source, signature.inputs)))
    feeds = batch.feeds if batch.axes.fixed_size else batch.rows(0, 2).feeds
    return [{name: array.copy() for name, array in feeds.items()}]


def _refuse_unrunnable_model(reference: Reference, shapes: Shapes) -> None:
    """Raise if a float model of built-in layers fails on random inputs: data cannot help."""
    model, signature = reference.model, reference.signature
    takes_floats = all(spec.dtype.kind == "f" for spec in signature.inputs)
    if takes_floats and not (signature.has_lengths or has_own_code(model)):
        try:
            reference(signature.random_feeds(shapes))
        except ModelError as cause:
            raise refused_inputs(model, shapes, cause) from cause


def _refuse_hidden_state(reference: Reference, feeds: Feeds) -> None:
    """Raise if a call updates a variable that changes later outputs: ONNX keeps no state."""
    model = reference.model
    if not has_own_code(model):
        return
    carried = {id(variable) for *_, variable in states_of(model)}
    with suppress(_RefusedByKeras), keras.StatelessScope() as scope:
        first = _keras_outputs(reference, feeds)
        updated = [
            (layer, x)
            for _, layer in walk(model)
            for x in getattr(layer, "weights", ())
            if id(x) not in carried and scope.get_current_value(x) is not None
        ]
        if updated and not all(map(agree, _keras_outputs(reference, feeds), first)):
            layer, variable = updated[-1]
            raise ModelError(
                f"Cannot export the layer {layer.name!r} ({type(layer).__name__}): each call "
                f"updates its variable {variable.name!r}, which changes the next call's result. "
                "Take that state as an input and return it as an output, or update it only under "
                "`if training:`."
            )


def _keras_outputs(reference: Reference, feeds: Feeds) -> list[Array]:
    try:
        return reference(feeds)
    except ModelError as cause:
        raise _RefusedByKeras(str(cause)) from cause


class _ExportCheck:
    def __init__(self, lowered: Lowered, reference: Reference) -> None:
        self._lowered, self._model, self._reference = lowered, lowered.graph.model, reference
        self._comparison = Comparison(self._model)
        self._session = self._comparison.session

    def compare_on_random_inputs(self, shapes: Shapes, may_be_invalid: bool = False) -> bool:
        """Whether any random input could be compared. Some are invalid, as for a logarithm."""
        signature, failures = self._lowered.signature, []
        has_floats = any(
            spec.dtype.kind == "f" or spec.dtype == np.uint8 for spec in signature.inputs
        )
        ranges = _INPUT_RANGES if has_floats else _INPUT_RANGES[:1]
        for spread in ranges:
            try:
                self.compare(
                    signature.random_feeds(shapes, spread), "random inputs", spread != ranges[0]
                )
            except _UnusableInputs as failure:
                failures.append(failure)
        ours = [x for x in failures if not isinstance(x, _RefusedByKeras | _RefusedByGuard)]
        if len(failures) == len(ranges) and ours and not may_be_invalid:
            raise ours[0]
        return len(failures) < len(ranges)

    def compare(self, feeds: Feeds, what: str, is_extreme: bool = False) -> None:
        where = f"On {what} of shape { {name: x.shape for name, x in feeds.items()} }"
        expected = _keras_outputs(self._reference, feeds)
        try:
            actual = self._session(feeds)
        except ModelError as cause:
            error = _RefusedByGuard if GUARD in str(cause) else _UnusableInputs
            raise error(f"{where}, the exported model fails ({cause}). {_ADVICE}") from cause
        for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if not self._comparison.agrees(feeds, at, ours, theirs):
                if is_extreme and self._onnx_reference_agrees(feeds, at, theirs):
                    continue
                layer, has_overflowed = self._first_wrong_layer(feeds)
                is_out_of_domain = has_overflowed or np.isnan(ours.astype(float)).any()
                raise (_UnusableInputs if is_out_of_domain else ModelError)(
                    f"{where}, the exported model differs from Keras in the output "
                    f"{self._session.outputs[at]!r}{layer}. {_ADVICE}"
                )

    def _onnx_reference_agrees(self, feeds: Feeds, output: int, theirs: Array) -> bool:
        """Recheck with ONNX's NumPy evaluator, as ONNX Runtime's sigmoid tails are inexact."""
        try:
            with np.errstate(all="ignore"):
                outputs: Any = ReferenceEvaluator(to_proto(self._model)).run(None, dict(feeds))
        except Exception:  # The evaluator lacks some attributes, and has no error class.
            return False
        return agree(np.asarray(outputs[output]), theirs)

    def _first_wrong_layer(self, feeds: Feeds) -> tuple[str, bool]:
        """A phrase naming the first layer that differs, and whether Keras overflowed first."""
        tracer = self._lowered.tracer
        taps = [
            (call, x)
            for call, point, x in tracer.taps
            if point == "output:0" and x.value.graph is not None and x.value.producer()
        ]
        model = self._reference.model
        users = counterparts(tracer.model, model)
        calls = {call: (users.get(id(call.operation)), call.number) for call, _ in taps}
        with OutputRecorder(set(calls.values())).on(model) as seen:
            self._reference(feeds)
        names = list(dict.fromkeys(name_of(x.value) for _, x in taps))
        values = dict(zip(names, Session(self._model, names)(feeds) if names else (), strict=True))
        for call, x in taps:
            if outputs := seen.outputs[calls[call]]:
                ours = values[name_of(x.value)].transpose(np.argsort(x.order))
                if not ((theirs := as_array(outputs[0])) < np.inf).all():  # A mask may hold -inf.
                    return "", True
                if call.path and not agree(ours, theirs):
                    kind = type(call.operation).__name__
                    return f", and already after {call.path!r} ({kind})", False
        return "", False


class _UnusableInputs(ModelError):
    """Keras or the exported model cannot compute with these inputs."""


class _RefusedByKeras(_UnusableInputs):
    pass


class _RefusedByGuard(_UnusableInputs):
    """A size guard in the exported model rejects these input sizes."""


_ADVICE = (
    "The usual causes are a wrong lowering, a dynamic size that passes through NumPy, int() or an "
    "`if`, and randomness at inference. Keep sizes in keras.ops and plain arithmetic, or fix the "
    "input shape."
)


def has_own_code(model: Any) -> bool:
    """Whether the model has a custom layer, a Lambda or a custom activation."""
    layers = [layer for _, layer in walk(model)]
    activations = filter(None, (vars(layer).get("activation") for layer in layers))
    return any(
        isinstance(layer, keras.layers.Lambda) or not internals.has_built_in_call(layer)
        for layer in layers
    ) or not all(inspect.isfunction(x) and internals.is_built_in(x) for x in activations)
