"""Runs a model on stand-in tensors, and records which layer call made each node."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import keras
import numpy as np
import onnx_ir as ir

from eightfold.errors import EightfoldError, ModelError
from eightfold.frontends.keras import internals, lowering
from eightfold.frontends.keras.calls import Interceptor, Tap, no_tap, opened, own_call, tapped, walk
from eightfold.frontends.keras.registry import OPERATIONS, lowering_for
from eightfold.frontends.keras.signature import Shapes, Signature
from eightfold.frontends.keras.tensor import (
    Builder,
    Tensor,
    Untraceable,
    as_array,
    builder_of,
    symbolic_shape,
)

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
        return "/".join(
            operation.name for operation in dict.fromkeys(c.operation for c in self.chain())
        )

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
        """What runs in place of the operation's `call`."""

    def tap(self, operation: Any, number: int, training: bool) -> Tap: ...


class Tracer(Interceptor):
    """One trace of `model`, which must be a copy: the tracer leaves its hooks in it."""

    def __init__(self, model: Any, attachments: Attachments | None = None) -> None:
        self.model, self.attachments, self.builder = model, attachments, Builder()
        self.calls: list[Call] = []
        self.taps: list[tuple[Call, str, Tensor]] = []  # In the order in which they were passed.
        self.opaque: list[Opaque] = []
        self.inputs: dict[str, Tensor] = {}
        self.token_ids: list[Any] = []  # The inputs of embeddings that take zero for padding.
        self.outputs: Any = None
        self.states: dict[str, Tensor] = {}  # The new states of stateful layers, by output name.
        self._current: Call | None = None
        self._active = False
        self._failure: ModelError | None = None
        self.install(model)

    def trace(self, signature: Signature, sizes: tuple[Shapes, Shapes]) -> None:
        for spec in signature.inputs:
            tensor = self._input(str(spec.dtype), sizes[0][spec.name], sizes[1][spec.name])
            if tensor.ndim and tensor.stored_shapes[0][0] != tensor.stored_shapes[1][0]:
                self.builder.batch = self.builder.batch or tensor.shape[0]  # type: ignore[assignment]
            self.inputs[spec.name] = tensor
        as_traced = {name: OPERATIONS["cast"](x) for name, x in self.inputs.items()}
        with (
            internals.backend_redirected(_redirect),
            _tables_sliceable(self.model),
            self._activated(True),
        ):
            try:
                self.outputs, self.states = signature.call(self.model, as_traced)
            except Exception as cause:  # Keras has wrapped it in the arguments of every layer.
                raise self._failure or ModelError(
                    f"Cannot call the model {self.model.name!r}: {_reason(cause)}. Its `call` must "
                    "take all its inputs as one tensor, list or dict, as `fit` passes them."
                ) from cause

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        if not self._active:
            forward = own_call(operation)
            if self.attachments:
                forward = self.attachments.forward(operation, number, no_tap, forward)
            return forward(*args, **kwargs)
        parent = self._current
        call = Call(
            operation,
            number,
            parent,
            len(self.builder.nodes),
            sealed=bool(parent and parent.sealed),
        )
        self.calls.append(call)
        self._current = call
        try:
            attached = (
                self.attachments.tap(operation, number, False) if self.attachments else no_tap
            )
            tap = partial(self._record, call, attached)
            outputs = tapped(partial(self._forward, call, tap), tap, operation, args, kwargs)
        finally:
            self._current, call.stop = parent, len(self.builder.nodes)
        if getattr(operation, "mask_zero", False):
            self.token_ids.append(keras.tree.flatten((args, kwargs))[0])
        return outputs

    def _record(self, call: Call, attached: Tap, point: str, tensor: Any) -> Any:
        result = attached(point, tensor)
        if isinstance(result, Tensor):
            call.taps[point] = result
            self.taps.append((call, point, result))
        return result

    def _forward(self, call: Call, tap: Tap, *args: Any, **kwargs: Any) -> Any:
        layer, was_sealed = call.operation, call.sealed
        entry = lowering_for(layer)
        forward = partial(_with_known_keywords, entry, layer) if entry else opened(layer, tap)
        if self.attachments and not entry:
            forward = self.attachments.forward(layer, call.number, tap, forward)
        call.sealed = was_sealed or bool(entry)
        try:
            return forward(*args, **kwargs)
        except EightfoldError:
            raise
        except Exception as cause:  # The user's code may raise anything on a stand-in.
            return self._give_up(call, cause, args, kwargs)
        finally:
            call.sealed = was_sealed

    def _give_up(self, call: Call, cause: Exception, args: Any, kwargs: Any) -> Any:
        """Run the layer for real to learn its output shapes, and go on from there."""
        reason = _reason(cause)
        inputs = [x for x in keras.tree.flatten((args, kwargs)) if isinstance(x, Tensor)]
        try:
            if call.parent is None:
                raise cause
            with self._activated(False):
                first, second = (_run_for_real(call.operation, args, kwargs, i) for i in (0, 1))
        except Exception:
            self._failure = ModelError(export_advice(call, reason))
            raise self._failure from cause
        outputs = keras.tree.map_structure(
            lambda a, b: self._input(keras.backend.standardize_dtype(a.dtype), a.shape, b.shape),
            first,
            second,
        )
        self.opaque = [inner for inner in self.opaque if call not in inner.call.chain()]
        self.opaque.append(Opaque(call, reason, inputs, keras.tree.flatten(outputs)))
        return outputs

    def _input(self, dtype: str, first: Any, second: Any) -> Tensor:
        shapes = tuple(map(int, first)), tuple(map(int, second))
        value_type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
        return Tensor(
            self.builder, ir.Value(type=value_type, shape=symbolic_shape(*shapes)), shapes
        )

    @contextmanager
    def _activated(self, active: bool) -> Iterator[None]:
        before, self._active = self._active, active
        try:
            yield
        finally:
            self._active = before


class _Table(np.ndarray[Any, Any]):
    """A layer's constant array, which can be cut to a dynamic length."""

    def __getitem__(self, key: Any) -> Any:
        plain = np.asarray(self)
        return OPERATIONS["__getitem__"](plain, key) if builder_of(key) else plain[key]


@contextmanager
def _tables_sliceable(model: Any) -> Iterator[None]:
    """Position encodings are often plain tensors, whose indexing the backend does by itself."""
    tables = [
        (vars(layer), name, value)
        for _, layer in walk(model)
        if not internals.is_built_in(type(layer))
        for name, value in vars(layer).items()
        if (isinstance(value, np.ndarray) or keras.ops.is_tensor(value))
        and not isinstance(value, keras.Variable)
    ]
    for attributes, name, value in tables:
        attributes[name] = as_array(value).view(_Table)
    try:
        yield
    finally:
        for attributes, name, value in tables:
            attributes[name] = value


def export_advice(call: Call, reason: str) -> str:
    name = type(call.operation).__name__
    return (
        f"Cannot export the layer {call.path or call.operation.name!r} ({name}): {reason}. "
        "Write its `call` in the keras.ops that have lowerings, or say how it exports:\n\n"
        f"    @eightfold.register_lowering({name})\n"
        "    def lower(layer, x):\n"
        '        return keras.ops.tanh(x)  # or x.onnx("Tanh"): whatever the layer computes'
    )


def _redirect(name: str, original: Any, args: Any, kwargs: Any) -> Any:
    if name == "is_tensor":
        return isinstance(args[0], Tensor) or original(*args)
    if builder_of(args, kwargs) is None:
        return original(*args, **kwargs)
    if name not in OPERATIONS:
        raise Untraceable(f"there is no lowering for the operation {name!r}")
    return OPERATIONS[name](*args, **kwargs)


def _with_known_keywords(entry: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a lowering with the arguments that it names: most ignore `training` and masks."""
    parameters = inspect.signature(entry).parameters.values()
    given = inspect.signature(own_call(layer)).bind(*args, **kwargs).arguments
    names = {parameter.name for parameter in parameters}
    is_context = {name: name == "training" or name.endswith("mask") for name in given}
    needed = [value for name, value in given.items() if not is_context[name] and name not in kwargs]
    keywords = {n: v for n, v in given.items() if n in names and (is_context[n] or n in kwargs)}
    return entry(layer, *needed, **keywords)


def _run_for_real(operation: Any, args: Any, kwargs: Any, sample: int) -> Any:
    def real(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        stored = x.stored_shapes[sample]
        return keras.ops.ones([stored[x.stored_axis(axis)] for axis in range(x.ndim)], x.dtype)

    real_args, real_kwargs = keras.tree.map_structure(real, (args, kwargs))
    with keras.StatelessScope():
        return own_call(operation)(*real_args, **real_kwargs)


def _reason(cause: BaseException) -> str:
    """Keras wraps a layer's errors in a list of its arguments; the line in bold is the cause."""
    text = str(cause)
    if "\x1b[1m" in text:
        text = text.partition("\x1b[1m")[2].partition("\x1b[0m")[0]
    line = re.sub(r"\x1b\[\d+m", "", text).strip().partition("\n")[0].rstrip(".")
    if isinstance(cause, Untraceable):
        return line
    return f"its code needs real tensors ({type(cause).__name__}: {line[:200]})"
