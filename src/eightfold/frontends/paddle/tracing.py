"""Runs a live layer once in Paddle's static mode, without rewriting its source.

That rewriting does two things which a plain call needs too, and patches stand in for them: a
captured tensor joins the program, and `shape` gives a tensor for each dynamic axis.
"""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import _dygraph_guard
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder, _program_hash
from paddle.jit.dy2static.program_translator import ProgramTranslator, graph_tracing_guard
from paddle.pir import Value
from paddle.pir.core import _convert_into_value

from eightfold.arithmetic import Array
from eightfold.errors import EightfoldError, ModelError

Spec = tuple[Any, Sequence[int | None]]
"""An input's type, and its shape with `None` for each dynamic axis."""

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_OPERATORS = [
    *(f"__{side}{name}__" for name in _BINARY for side in ("", "r")),
    *(f"__{name}__" for name in "eq ne lt le gt ge neg abs invert getitem".split()),
]
# A captured tensor's other methods call functions that know of static mode.
_METHODS = "astype cast clone detach contiguous".split()
_READS_A_VALUE = (
    "bool(Tensor)",
    "int(Tensor)",
    "float(Tensor)",
    "only can be called by",
    "dygraph",
)
_ABSENT = object()


@dataclass(frozen=True)
class Traced:
    """A traced program, as `lower` takes it. `tensors` has the live tensor of each parameter."""

    program: Any
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    parameters: dict[str, Array]
    tensors: dict[str, Any]


@dataclass
class _Trace:
    program: Any
    batch_sizes: set[int] = field(default_factory=set)


_local = threading.local()
_lock = threading.RLock()  # Paddle has one current program for all threads.


def is_tracing() -> bool:
    """Whether this thread is inside `trace`."""
    return getattr(_local, "trace", None) is not None


def position() -> int:
    """How many operators this thread's trace has so far, counted as `operators_of` does."""
    program = _local.trace.program
    parameters = _global_parameter_recorder.tensor2value.get(_program_hash(program), ())
    return len(program.global_block()) - len(parameters)


def trace(
    call: Callable[[dict[str, Any]], Mapping[str, Any]], specs: Mapping[str, Spec], layer: Any
) -> Traced:
    """Trace `call` into a static program, with `layer` in eval mode and restored afterwards."""
    program, failure = paddle.static.Program(), None
    with _lock, ExitStack() as stack:
        stack.enter_context(_temporary_eval_mode(layer))
        stack.enter_context(_dygraph_guard(None))
        stack.enter_context(paddle.utils.unique_name.guard("traced_"))
        stack.enter_context(paddle.static.program_guard(program, paddle.static.Program()))
        recorded = stack.enter_context(graph_tracing_guard(program))
        stack.enter_context(_temporary_attribute(_local, "trace", _Trace(program)))
        for owner, name, patch in _tracing_patches():
            stack.enter_context(_temporary_attribute(owner, name, patch))
        try:
            inputs = {name: _make_static_input(name, *spec) for name, spec in specs.items()}
            outputs = {name: _to_static_output(name, x) for name, x in call(dict(inputs)).items()}
        except BaseException as cause:  # Paddle's guard only cleans up after a success.
            failure = cause
    if isinstance(failure, Exception) and not isinstance(failure, EightfoldError):
        raise ModelError(_trace_failure_message(failure)) from failure
    if failure:
        raise failure
    tensors = _name_captured_tensors(*recorded.get_params_with_values())
    held = {name: x.numpy() for name, x in tensors.items() if x._is_initialized()}  # noqa: SLF001
    return Traced(program, inputs, outputs, held, tensors)


def _make_static_input(name: str, dtype: Any, shape: Sequence[int | None]) -> Any:
    dtype = dtype if isinstance(dtype, str | paddle.dtype) else np.dtype(dtype).name
    return paddle.static.data(name, [-1 if n is None else n for n in shape], dtype)


def _to_static_output(name: str, x: Any) -> Any:
    if not isinstance(x := _convert_into_value(x), Value):
        raise ModelError(f"The output {name!r} is a {type(x).__name__}. Return only tensors.")
    return x


def _name_captured_tensors(tensors: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
    """Give the captured tensors unique parameter names, since Paddle allows duplicates."""
    named: dict[str, Any] = {}
    for tensor, value in zip(tensors, values, strict=True):
        name = tensor.name or "tensor"
        while name in named:
            name += "_"
        value.get_defining_op().set_str_attr("parameter_name", name)
        named[name] = tensor
    return named


@contextmanager
def _temporary_eval_mode(layer: Any) -> Iterator[None]:
    """Put the layer in eval mode, and afterwards remove the symbolic values that it stored."""
    states = [vars(each) for each in layer.sublayers(include_self=True)]
    tables = [*states, *(state[name] for state in states for name in ("_parameters", "_buffers"))]
    before = [dict(table) for table in tables]
    try:
        for state in states:
            state["training"] = False
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


@contextmanager
def _temporary_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _tracing_patches() -> list[tuple[Any, str, Any]]:
    """The `(owner, attribute, patch)` triples for tracing. Tensor patches spare other threads."""
    names = [x for x in _OPERATORS + _METHODS if hasattr(paddle.Tensor, x) and hasattr(Value, x)]
    in_place = [x for x in dir(Value) if x[-1] == "_" != x[0] and hasattr(Value, x[:-1])]
    return [
        *((owner, x, _patched_op(owner, x)) for owner in (paddle.Tensor, Value) for x in names),
        *((Value, x, _patched_in_place(getattr(Value, x))) for x in in_place),
        (Value, "shape", _patched_shape_property(Value.shape)),
        (Value, "__bool__", _patched_bool(Value.__bool__)),
        (Value, "__iter__", _patched_iter),
        # `name_struct` numbers layers for the life of the process, and takes quadratic time.
        (paddle.nn.layer.layers, "name_struct", nullcontext),
        # Disable `to_static`, so that a decorated `forward` runs as it was written.
        (ProgramTranslator.get_instance(), "enable_to_static", False),
    ]


def _patched_op(owner: Any, name: str) -> Callable[..., Any]:
    """Patch an eager tensor method to accept traced operands, which would crash the process."""
    original, traced = getattr(owner, name), getattr(Value, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing() or paddle.in_dynamic_mode():
            return original(*args, **kwargs)
        return traced(*map(_to_static_value, args), **kwargs)

    return method


def _patched_in_place(original: Callable[..., Any]) -> Callable[..., Any]:
    """Patch an in-place method such as `add_`, which in static mode would not write its tensor."""

    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return original(x, *args, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "In static graph mode")
            result = original(x, *args, **kwargs)
        if (result.shape, result.dtype) == (x.shape, x.dtype):
            paddle.assign(result, x)
        return result

    return method


def _to_static_value(x: Any) -> Any:
    return tuple(map(_to_static_value, x)) if type(x) is tuple else _convert_into_value(x)


def _is_user_code(module: str) -> bool:
    is_model = module.startswith("paddle.vision.models")
    return is_model or module.partition(".")[0] not in ("paddle", "eightfold")


def _patched_shape_property(original: Any) -> property:
    """Patch `shape` to give user code a tensor for a dynamic axis. Paddle's code still gets -1."""

    def shape(x: Any) -> Any:
        lengths = original.__get__(x)
        caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
        if not is_tracing() or -1 not in lengths or not _is_user_code(caller):
            return lengths
        whole = paddle.shape(x)
        found = [whole[axis] if n < 0 else n for axis, n in enumerate(lengths)]
        if lengths[0] < 0:
            _local.trace.batch_sizes.add(found[0].hash())
        return found

    return property(shape, original.fset)


def _patched_bool(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Patch `__bool__` so that dynamic batch sizes compare equal, as in `x.shape == y.shape`."""

    def truth(x: Any) -> bool:
        op = x.get_defining_op()
        answer = {"pd_op.equal": True, "pd_op.not_equal": False}.get(op.name())
        sizes = _local.trace.batch_sizes if is_tracing() else ()
        if answer is not None and all(each.hash() in sizes for each in op.operands_source()):
            return answer
        return original(x)

    return truth


def _patched_iter(x: Any) -> Iterator[Any]:
    """Iterate over a traced tensor's first axis. Raise if it is dynamic: the loop would not end."""
    if x.shape[0] < 0:
        raise TypeError("A loop over a dynamic axis needs int(Tensor).")
    return (x[at] for at in range(x.shape[0]))


def _trace_failure_message(cause: Exception) -> str:
    frames = [*traceback.walk_tb(cause.__traceback__)]
    users = [x for x in frames if _is_user_code(x[0].f_globals.get("__name__", ""))]
    (last,) = traceback.StackSummary.extract(iter((users or frames)[-1:]))
    place = f"{last.filename}, line {last.lineno}"
    place += f":\n    {last.line}\n" if last.line else ". "
    if any(words in str(cause) for words in _READS_A_VALUE):
        return (
            f"The model reads a tensor's value, or the length of a dynamic axis, at {place}"
            "An exported graph cannot branch on that, or make it a Python number. Use tensor "
            "operations such as paddle.where, or move that step out of the model."
        )
    said = next((line.strip() for line in str(cause).splitlines() if line.strip()), "")
    return (
        f"Paddle cannot trace the model at {place}{type(cause).__name__}: {said}\n"
        "Check that the data fits the model, and that this line works in Paddle's static mode."
    )
