"""Runs a model on stand-in tensors, and records which layer call made each node."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import keras

from eightfold.errors import EightfoldError, ModelError
from eightfold.frontends.keras import failures, internals, lowering
from eightfold.frontends.keras.calls import Interceptor, Tap, no_tap, opened, own_call, tapped
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.registry import OPERATIONS, lowering_for
from eightfold.frontends.keras.signature import Shapes, Signature
from eightfold.frontends.keras.tables import tables_sliceable
from eightfold.frontends.keras.tensor import Builder, Tensor, Untraceable, builder_of
from eightfold.frontends.keras.unknowns import is_draw, run_for_real, sources_of, tensors_in

if TYPE_CHECKING:
    from eightfold.frontends.keras.tensorflow_code.bridge import Bridge

assert lowering  # Importing it fills the tables.


@dataclass(eq=False)
class Call:
    """One call of a layer or operation. It made the builder's nodes from `start` up to `stop`.

    Taps under a `sealed` call exist only while tracing, as its lowering replaced its `call`.
    """

    operation: Any
    number: int
    parent: Call | None
    start: int
    stop: int = 0
    taps: dict[str, Tensor] = field(default_factory=dict)
    sealed: bool = False

    @property
    def path(self) -> str:
        # A replacement that calls the layer that it replaces adds no level.
        operations = dict.fromkeys(call.operation for call in self.chain())
        return "/".join(map(sources.users_name, operations))

    def chain(self) -> list[Call]:
        """The calls from the outside in, without that of the model itself."""
        return [*self.parent.chain(), self] if self.parent else []


@dataclass(frozen=True)
class Opaque:
    """A call that could not be traced. Its outputs enter the graph as extra inputs."""

    call: Call
    reason: str
    inputs: list[Tensor]
    outputs: list[Tensor]


class Attachments(Protocol):
    """What a QAT model adds to its layers' calls."""

    def forward(self, operation: Any, number: int, tap: Tap, default: Any) -> Any:
        """The function to run in place of the operation's `call`."""

    def tap(self, operation: Any, number: int, training: bool) -> Tap: ...


class Tracer(Interceptor):
    """One trace of `model`, which must be a copy: the tracer leaves its hooks in it."""

    def __init__(self, model: Any, attachments: Attachments | None = None) -> None:
        self.model, self.attachments, self.builder = (
            model,
            attachments,
            Builder(trains=bool(attachments)),
        )
        self.calls: list[Call] = []
        self.taps: list[tuple[Call, str, Tensor]] = []  # The taps are in execution order.
        self.opaque: list[Opaque] = []
        self.inputs: dict[str, Tensor] = {}
        self.token_ids: list[Any] = []  # The inputs of embeddings with `mask_zero`.
        self.outputs: Any = None
        self.states: dict[str, Tensor] = {}  # The new states of stateful layers, by output name.
        self._current: Call | None = None
        self._active = False
        self._failure: EightfoldError | None = None
        self._bridge: Bridge | None = None
        self._needs_graph: set[Any] = set()  # The operations whose code calls TensorFlow.
        self._uncounted: Counter[Any] = Counter()  # Counts the calls that only tracing makes.
        self.install(model)

    def trace(self, signature: Signature, sizes: tuple[Shapes, Shapes]) -> None:
        for spec in signature.inputs:
            tensor = self.builder.input(str(spec.dtype), sizes[0][spec.name], sizes[1][spec.name])
            if tensor.ndim and tensor.stored_shapes[0][0] != tensor.stored_shapes[1][0]:
                self.builder.batch = self.builder.batch or tensor.shape[0]  # type: ignore[assignment]
            self.inputs[spec.name] = tensor
        as_traced = {name: OPERATIONS["cast"](x) for name, x in self.inputs.items()}
        with (
            internals.backend_redirected(self._redirect),
            tables_sliceable(self.model, self._redirect),
            self._bridged(),
            self._activated(True),
        ):
            try:
                self.outputs, self.states = signature.call(self.model, as_traced)
            except Exception as cause:  # Keras wraps errors, so `_failure` is preferred.
                if self._failure is None:
                    self._failure = failures.refused_inputs(self.model, sizes[0], cause)
        if self._failure:
            raise self._failure
        needed = sources_of((self.outputs, self.states), self.opaque)
        self.opaque = [o for o in self.opaque if any(x.value in needed for x in o.outputs)]
        if not needed.isdisjoint(self.builder.draws):
            raise ModelError(export_advice(self.calls[0], failures.RANDOMNESS))

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        if self._is_tracing:
            number -= self._uncounted[operation]
            return self._on_stand_ins(partial(self._call, operation, number), *args, **kwargs)
        self._uncounted[operation] += not self._active
        forward = own_call(operation)
        if self.attachments:
            forward = self.attachments.forward(operation, number, no_tap, forward)
        return forward(*args, **kwargs)

    def run_twin(self, twin: Any, own: Any, through_twin: Any, args: Any, kwargs: Any) -> Any:
        if self._is_tracing:
            return self._on_stand_ins(through_twin, *args, **kwargs)
        return own(*args, **kwargs)

    @property
    def _is_tracing(self) -> bool:
        return self._active and not (self._bridge and self._bridge.is_in_control_flow)

    def _on_stand_ins(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._bridge:
            return self._bridge.on_stand_ins(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _call(self, operation: Any, number: int, /, *args: Any, **kwargs: Any) -> Any:
        parent = self._current
        sealed = bool(parent and parent.sealed)
        call = Call(operation, number, parent, len(self.builder.nodes), sealed=sealed)
        self.calls.append(call)
        self._current, known = call, len(self.builder.conditions)
        try:
            attached: Tap = no_tap
            if self.attachments:
                attached = self.attachments.tap(operation, number, False)
            tap = partial(self._on_stand_ins, partial(self._record, call, attached))
            outputs = tapped(partial(self._forward, call, tap), tap, operation, args, kwargs)
        finally:
            self._current, call.stop = parent, len(self.builder.nodes)
            for condition in self.builder.conditions[known:]:
                condition.call = condition.call or call
        if getattr(operation, "mask_zero", False):
            self.token_ids.append(keras.tree.flatten((args, kwargs))[0])
        return outputs

    def _record(self, call: Call, attached: Tap, point: str, tensor: Any) -> Any:
        result = attached(point, tensor)
        if isinstance(result, Tensor):
            call.taps[point] = result
            self.taps.append((call, point, result))
        return result

    def _forward(self, call: Call, tap: Tap, /, *args: Any, **kwargs: Any) -> Any:
        layer, was_sealed, drawn = call.operation, call.sealed, len(self.builder.draws)
        entry = lowering_for(layer)
        call.sealed = was_sealed or bool(entry)
        try:
            if entry:
                outputs = _with_known_keywords(entry, layer, *args, **kwargs)
            else:
                outputs = self._trace_layer_code(call, tap, args, kwargs)
        except EightfoldError as error:
            self._failure = self._failure or error
            raise
        except Exception as cause:  # The user's code may raise anything on a stand-in.
            return self._make_opaque(call, cause, args, kwargs)
        finally:
            call.sealed = was_sealed
        draws = self.builder.draws[drawn:]
        return self._isolate_random(call, draws, (args, kwargs), outputs) if draws else outputs

    def _trace_layer_code(self, call: Call, tap: Tap, args: Any, kwargs: Any) -> Any:
        """Trace the layer's `call`. If it fails on TensorFlow, retry in a TensorFlow graph."""
        layer = call.operation

        def forward(*args: Any, **kwargs: Any) -> Any:
            own = opened(layer, tap)
            if self.attachments:
                own = self.attachments.forward(layer, call.number, tap, own)
            return own(*args, **kwargs)

        if layer not in self._needs_graph and not hasattr(layer, "runs_in_tensorflow"):
            records: list[list[Any]] = [self.calls, self.taps, self.token_ids]
            before = [len(record) for record in records]
            try:
                return forward(*args, **kwargs)
            except Exception as cause:
                is_final = isinstance(cause, EightfoldError | Untraceable)
                if is_final or self._bridge is None or failures.is_lowering_bug(cause):
                    raise
            self._needs_graph.add(layer)
            self._uncounted.update(undone.operation for undone in self.calls[before[0] :])
            for record, length in zip(records, before, strict=True):
                del record[length:]
        assert self._bridge is not None
        return self._bridge.in_graph(forward, *args, **kwargs)

    def _isolate_random(self, call: Call, draws: list[Any], inputs: Any, outputs: Any) -> Any:
        """Mark the outputs that depend on random `draws` as opaque: they may be unused."""
        leaves = keras.tree.flatten(outputs)
        is_random = [not sources_of(x, self.opaque).isdisjoint(draws) for x in leaves]
        if call.parent is None or not any(is_random):
            return outputs
        cut = [
            self.builder.input(x.dtype, x.shape_at(0), x.shape_at(1))
            for x in (self.builder.tensor(leaf) for leaf in leaves if leaf is not None)
        ]
        self.opaque.append(Opaque(call, failures.RANDOMNESS, tensors_in(inputs), cut))
        fresh = iter(cut)
        pairs = [(x, None if x is None else next(fresh)) for x in leaves]
        kept = [pair[random] for pair, random in zip(pairs, is_random, strict=True)]
        return keras.tree.pack_sequence_as(outputs, kept)

    def _make_opaque(self, call: Call, cause: Exception, args: Any, kwargs: Any) -> Any:
        """Run an untraceable layer on real tensors, and return placeholders for its outputs."""
        reason, inputs = failures.reason_for(call.operation, cause), tensors_in((args, kwargs))
        try:
            with self._activated(False):
                first, second = run_for_real(own_call(call.operation), args, kwargs)
        except Exception as error:
            # Our own refusal explains the failure better than the error of the real run.
            if isinstance(cause, Untraceable) or reason == failures.TENSORFLOW:
                self._fail(export_advice(call, reason), cause)
            self._fail(failures.fails_in_keras(_described(call), inputs, error), error)
        if any(map(failures.is_text, keras.tree.flatten(first))):
            self._fail(export_advice(call, failures.STRINGS), cause)
        if call.parent is None or failures.is_lowering_bug(cause):
            self._fail(export_advice(call, reason), cause)

        def unknown(a: Any, b: Any) -> Any:
            if not hasattr(a, "dtype"):
                return a
            return self.builder.input(keras.backend.standardize_dtype(a.dtype), a.shape, b.shape)

        outputs = keras.tree.map_structure(unknown, first, second)
        self.opaque.append(Opaque(call, reason, inputs, tensors_in(outputs)))
        return outputs

    def _fail(self, message: str, cause: Exception) -> NoReturn:
        self._failure = ModelError(message)
        raise self._failure from cause

    def _redirect(self, name: str, original: Any, args: Any, kwargs: Any) -> Any:
        if name == "is_tensor":
            return isinstance(args[0], Tensor) or original(*args)
        # `ops.cond` on a Python bool runs unconverted, as its branches capture their tensors.
        if not self._is_tracing or (name == "cond" and isinstance(args[0], bool)):
            return original(*args, **kwargs)
        return self._on_stand_ins(partial(self._lower, name, original), *args, **kwargs)

    def _lower(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_draw(name, original, args, kwargs):
            with self._activated(False):
                return self.builder.draw(*run_for_real(original, args, kwargs))
        if builder_of(args, kwargs) is None:
            return original(*args, **kwargs)
        if name not in OPERATIONS:
            raise Untraceable(failures.without_lowering(name))
        return OPERATIONS[name](*args, **kwargs)

    def _bridged(self) -> AbstractContextManager[None]:
        if keras.backend.backend() != "tensorflow" and not sources.is_twin(self.model):
            return nullcontext()
        from eightfold.frontends.keras.tensorflow_code import bridge

        self._bridge = bridge.Bridge(self.builder, self.model)
        return bridge.functions_inlined()

    @contextmanager
    def _activated(self, active: bool) -> Iterator[None]:
        before, self._active = self._active, active
        try:
            yield
        finally:
            self._active = before


def export_advice(call: Call, reason: str) -> str:
    remedy = failures.remedy_for(call.operation, reason)
    return f"Cannot export the {_described(call)}: {reason}. {remedy}"


def _described(call: Call) -> str:
    kind = "layer" if call.parent else "model"
    return f"{kind} {call.path or call.operation.name!r} ({type(call.operation).__name__})"


def _with_known_keywords(entry: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a lowering with only the keywords it declares: most ignore `training` and masks."""
    parameters = inspect.signature(entry).parameters.values()
    called = sources.source_of(layer) if hasattr(layer, "runs_in_tensorflow") else layer
    given = inspect.signature(own_call(called)).bind(*args, **kwargs).arguments
    names = {parameter.name for parameter in parameters}
    is_context = {name: name == "training" or name.endswith("mask") for name in given}
    needed = [value for name, value in given.items() if not is_context[name] and name not in kwargs]
    keywords = {n: v for n, v in given.items() if n in names and (is_context[n] or n in kwargs)}
    return entry(layer, *needed, **keywords)
