"""The export check: runs a traced graph beside Keras, on the user's data and on random inputs."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from onnx.reference import ReferenceEvaluator

from eightfold.arithmetic import Array
from eightfold.data import Dataset, Source
from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.assembly import Lowered
from eightfold.frontends.keras.calls import OutputRecorder, walk
from eightfold.frontends.keras.failures import first_line
from eightfold.frontends.keras.signature import Shapes, Signature
from eightfold.frontends.keras.tensor import as_array
from eightfold.graph.agreement import Comparison, agree
from eightfold.graph.editing import name_of
from eightfold.graph.session import Session
from eightfold.graph.storage import to_proto

_log = logging.getLogger(__name__)

Feeds = Mapping[str, Array]

_SPREADS = ((-1, 1), (-16, 16), (0, 255))


def check_against_keras(lowered: Lowered, samples: Sequence[Feeds] = ()) -> None:
    """Raise unless they agree on all inputs that both can take, at every size that could matter."""
    check, signature = _Check(lowered), lowered.signature
    for feeds in samples:
        check.compare(feeds, "your data")
    first, second = (
        {name: x.stored_shapes[i] for name, x in lowered.tracer.inputs.items()} for i in (0, 1)
    )
    if not check.at_random(first, may_be_invalid=bool(samples)) and not samples:
        _log.warning("The export was not checked, as the model refuses random inputs. Pass data.")
    reads_sizes = any(node.op_type == "Shape" for node in lowered.graph.graph)
    if first != second and (reads_sizes or signature.has_lengths or _has_own_code(lowered)):
        check.at_random(second)
    if signature.has_lengths:
        check.at_random(signature.unseen_sizes(second), may_be_invalid=True)


def samples_of(source: Source | None, signature: Signature) -> list[Feeds]:
    """Two rows of the data: the first traced size, which the backend has then compiled for."""
    if source is None:
        return []
    batch = next(iter(Dataset(source, signature.inputs)))
    feeds = batch.feeds if batch.axes.fixed_size else batch.rows(0, 2).feeds
    return [{name: array.copy() for name, array in feeds.items()}]


def run_in_keras(model: Any, signature: Signature, feeds: Feeds) -> list[Array]:
    try:
        outputs, states = signature.call(model, feeds)
    except Exception as cause:  # The user's code may raise anything.
        shapes = {name: array.shape for name, array in feeds.items()}
        raise ModelError(
            f"The model {model.name!r} fails on inputs of shape {shapes}: {first_line(cause)}."
        ) from cause
    leaves = (*keras.tree.flatten(outputs), *states.values())
    return [as_array(output) for output in leaves if output is not None]


class _Check:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self._model = lowered, lowered.graph.model
        self._comparison = Comparison(self._model)
        self._session = self._comparison.session

    def at_random(self, shapes: Shapes, may_be_invalid: bool = False) -> bool:
        """Whether any could be compared: they may be out of the domain of a logarithm, say."""
        signature, failures = self._lowered.signature, []
        has_floats = any(
            spec.dtype.kind == "f" or spec.dtype == np.uint8 for spec in signature.inputs
        )
        spreads = _SPREADS if has_floats else _SPREADS[:1]
        for spread in spreads:
            try:
                self.compare(
                    signature.random_feeds(shapes, spread), "random inputs", spread != spreads[0]
                )
            except _Unusable as failure:
                failures.append(failure)
        ours = [failure for failure in failures if not isinstance(failure, _RefusedByKeras)]
        if len(failures) == len(spreads) and ours and not may_be_invalid:
            raise ours[0]
        return len(failures) < len(spreads)

    def compare(self, feeds: Feeds, what: str, is_extreme: bool = False) -> None:
        where = f"On {what} of shape { {name: x.shape for name, x in feeds.items()} }"
        try:
            expected = run_in_keras(self._lowered.tracer.model, self._lowered.signature, feeds)
        except ModelError as cause:
            raise _RefusedByKeras(str(cause)) from cause
        try:
            actual = self._session(feeds)
        except ModelError as cause:
            raise _Unusable(f"{where}, the exported model fails ({cause}). {_ADVICE}") from cause
        for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if not self._comparison.agrees(feeds, at, ours, theirs):
                if is_extreme and self._agrees_by_definition(feeds, at, theirs):
                    continue
                layer, has_overflowed = self._first_wrong_layer(feeds)
                is_out_of_domain = has_overflowed or np.isnan(ours.astype(float)).any()
                raise (_Unusable if is_out_of_domain else ModelError)(
                    f"{where}, the exported model differs from Keras in the output "
                    f"{self._session.outputs[at]!r}{layer}. {_ADVICE}"
                )

    def _agrees_by_definition(self, feeds: Feeds, output: int, theirs: Array) -> bool:
        """ONNX Runtime's sigmoid and the like are inexact in their far tails. NumPy's are not."""
        try:
            with np.errstate(all="ignore"):
                outputs: Any = ReferenceEvaluator(to_proto(self._model)).run(None, dict(feeds))
        except Exception:  # It lacks some operators' settings, and has no error class.
            return False
        return agree(np.asarray(outputs[output]), theirs)

    def _first_wrong_layer(self, feeds: Feeds) -> tuple[str, bool]:
        """Where the two part, for the message; and whether Keras met NaN or infinity before."""
        tracer = self._lowered.tracer
        taps = [
            (call, x)
            for call, point, x in tracer.taps
            if point == "output:0" and x.value.graph is not None and x.value.producer()
        ]
        with OutputRecorder({(call.operation, call.number) for call, _ in taps}).on(
            tracer.model
        ) as seen:
            run_in_keras(tracer.model, self._lowered.signature, feeds)
        names = list(dict.fromkeys(name_of(x.value) for _, x in taps))
        values = dict(zip(names, Session(self._model, names)(feeds) if names else (), strict=True))
        for call, x in taps:
            if outputs := seen.outputs[call.operation, call.number]:
                ours = values[name_of(x.value)].transpose(np.argsort(x.order))
                if not ((theirs := as_array(outputs[0])) < np.inf).all():  # A mask may hold -inf.
                    return "", True
                if call.path and not agree(ours, theirs):
                    return (
                        f", and already after {call.path!r} ({type(call.operation).__name__})",
                        False,
                    )
        return "", False


class _Unusable(ModelError):
    """One of the two cannot compute with these inputs."""


class _RefusedByKeras(_Unusable):
    pass


_ADVICE = (
    "The usual causes are a wrong lowering, a dynamic size that passes through NumPy, int() or an "
    "`if`, and randomness at inference. Keep sizes in keras.ops and plain arithmetic, or fix the "
    "input shape."
)


def _has_own_code(lowered: Lowered) -> bool:
    """Whether the model has any code but Keras's."""
    return any(
        isinstance(layer, keras.layers.Lambda) or not internals.has_built_in_call(layer)
        for _, layer in walk(lowered.tracer.model)
    )
