"""Paddle as a `Framework`."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import paddle

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.eager.framework import (
    RECORD,
    USE_CONVERT,
    Exported,
    Forward,
    Framework,
    Listener,
)
from eightfold.frontends.eager.signature import Signature
from eightfold.frontends.paddle import operations, tracing
from eightfold.frontends.paddle.lowering import POSITION, lower
from eightfold.graph.storage import name_everything

_labels = threading.local()


def _bounded(function: Any, side: str, x: Any, other: Any) -> Any:
    return function(x, other) if paddle.is_tensor(other) else paddle.clip(x, **{side: other})


def _reduced(function: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if isinstance(axis, list) and axis == [0, *range(2, x.ndim)] and x.ndim > 2:
        return function(function(x.flatten(2), 2), 0)  # Ten times as fast as a single reduction.
    return function(x, axis, keepdims)


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


class _StraightThrough(paddle.autograd.PyLayer):  # type: ignore[misc]
    """`rounding` gives its result, and a mask of the values that it left unclipped, or `None`."""

    @staticmethod
    def forward(context: Any, x: Any, rounding: Any) -> Any:
        result, context.inside = rounding(x)
        return result

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return (
            gradient if context.inside is None else gradient * _cast(context.inside, gradient.dtype)
        )


class Paddle(Framework):
    name, module_type = "Paddle", paddle.nn.Layer
    xp = SimpleNamespace(
        **{
            name: getattr(paddle, name)
            for name in """abs all clip exp isfinite logical_and reshape round split sqrt squeeze
            stack transpose where zeros_like""".split()
        },
        concatenate=paddle.concat,
        max=partial(_reduced, paddle.max),
        min=partial(_reduced, paddle.min),
        maximum=partial(_bounded, paddle.maximum, "min"),
        minimum=partial(_bounded, paddle.minimum, "max"),
        stop_gradient=lambda x: x.detach(),
        extremes=lambda x: paddle.stack([paddle.min(x), paddle.max(x)]),
        as_float=lambda x: _cast(x, paddle.float32),
        cast_like=lambda x, other: _cast(x, other.dtype),
        unstack=paddle.unstack,
    )

    def opened(self, model: Any) -> Any:
        if isinstance(model, paddle.jit.TranslatedLayer):
            raise ModelError("paddle.jit.load hides the layers. Pass the saved model's path.")
        return model._layers if isinstance(model, paddle.DataParallel) else model  # noqa: SLF001

    def modules(self, model: Any) -> list[tuple[str, Any]]:
        return list(model.named_sublayers(include_self=True, remove_duplicate=False))

    def aliases(self, module: Any) -> tuple[str, ...]:
        return (module.full_name(),)

    def tensors(self, model: Any) -> dict[str, Any]:
        found = dict(model.named_parameters()) | dict(model.named_buffers())
        # A recurrent layer has a buffer for its dropout's state, which holds no memory on a CPU.
        return {path: x for path, x in found.items() if not path.endswith("_dropout_state")}

    @contextmanager
    def keeping(self, tensors: Sequence[Any]) -> Iterator[None]:
        """Undo writes to the tensors by swapping in copies, since Paddle cannot report writes."""
        with ExitStack() as stack:
            for x in tensors:
                if isinstance(x, paddle.Tensor) and x.is_dense() and x._is_initialized():  # noqa: SLF001
                    stack.callback(setattr, x, "stop_gradient", x.stop_gradient)
                    _share(own := paddle.empty([1]), x)
                    stack.callback(_share, x, own)
                    _share(x, x.detach().clone())
            yield

    @contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        core, tracer = paddle.base.core, paddle.base.framework._dygraph_tracer()  # noqa: SLF001
        with ExitStack() as stack:
            # The cuBLAS and cuDNN switches allow TF32. `eval` also sets a process-wide mode.
            stack.callback(core.set_cublas_switch, core.get_cublas_switch())
            stack.callback(core.set_cudnn_switch, core.get_cudnn_switch())
            stack.callback(setattr, tracer, "_train_mode", tracer._train_mode)  # noqa: SLF001
            core.set_cublas_switch(False)
            core.set_cudnn_switch(False)
            stack.enter_context(paddle.amp.auto_cast(False))
            for x in self.tensors(model).values():
                if x.is_floating_point() and x.dtype != paddle.float32:
                    _share(x, x.detach().astype(paddle.float32))
            model.eval()
            yield

    def replace_forward(self, module: Any, wrapper: Any, shown: inspect.Signature) -> None:
        """Install `wrapper` as a bound method, as `paddle.Model` and `paddle.jit` expect."""
        vars(module).update(
            forward=_method(module, shown),
            _eightfold_forward=wrapper,
            __getstate__=partial(_state_of, module, shown),
        )

    def is_tensor(self, item: object) -> bool:
        return isinstance(item, paddle.Tensor | paddle.pir.Value)

    def is_trained(self, tensor: Any) -> bool:
        return not tensor.stop_gradient

    def tensor(self, array: Array, beside: Any) -> Any:
        return paddle.to_tensor(np.array(array), place=getattr(beside, "place", None))

    def place_of(self, tensor: Any) -> Any:
        return str(tensor.place)

    def assign(self, tensor: Any, value: Any) -> None:
        tensor.set_value(_cast(value, tensor.dtype))

    def keep(self, model: Any, name: str, array: Array, trains: bool) -> None:
        tensor = self.tensor(array, next(iter(self.tensors(model).values()), None))
        if not trains:
            model.register_buffer(name, tensor)
            return
        if getattr(getattr(model, name, None), "shape", None) != tensor.shape:
            model.add_parameter(name, model.create_parameter(tensor.shape))
        self.assign(getattr(model, name), tensor)

    def before_loading(self, model: Any, hook: Callable[[Any, Mapping[str, Any]], None]) -> None:
        for name in ("set_state_dict", "set_dict", "load_dict"):
            vars(model)[name] = partial(_loading, hook, model)

    def records_gradients(self) -> bool:
        return bool(paddle.is_grad_enabled())

    def no_grad(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()  # type: ignore[no-any-return]

    @contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        state = paddle.get_rng_state()
        try:
            yield
        finally:
            paddle.set_rng_state(state)

    def intercepting(self, listener: Listener) -> AbstractContextManager[Any]:
        return operations.intercepting(listener)

    @contextmanager
    def labelling(self, record: int, path: str) -> Iterator[None]:
        start = tracing.position() if tracing.is_tracing() else 0
        yield
        if tracing.is_tracing():
            for position in range(start, tracing.position()):
                _labels.found.setdefault(position, (record, path))  # The innermost call wins.

    def export(self, model: Any, forward: Forward, signature: Signature) -> Exported:
        def where(position: int) -> str:
            path = labels.get(position, (0, ""))[1]
            return f"the layer {path!r}" if path else "the model's own `forward`"

        _labels.found = labels = dict[int, tuple[int, str]]()
        specs = {spec.name: (spec.dtype, spec.shape or ()) for spec in signature.inputs}
        traced = tracing.trace(forward, specs, model)
        exported = lower(traced.program, traced.inputs, traced.outputs, traced.parameters, where)
        for node in exported.graph:
            if node.meta.get(POSITION) in labels:
                node.metadata_props[RECORD] = str(labels[node.meta[POSITION]][0])
        # Name weights by path: Paddle renumbers them in each copy, which would change the file.
        paths = {id(tensor): path for path, tensor in reversed(self.tensors(model).items())}
        for at, value in enumerate(list(exported.graph.initializers.values())):
            path = paths.get(id(traced.tensors.get(value.name or "")), f"constant_{at}")
            value.name = f"{path}:"
        name_everything(exported)
        return exported, []  # No size conditions: tracing refuses a branch on a dynamic size.

    def refuse_export(self) -> None:
        if not paddle.in_dynamic_mode():
            raise ModelError(USE_CONVERT)

    def fake_quantize(self, x: Any, scale: Any, lowest: Any, highest: Any) -> Any:
        def rounding(x: Any) -> Any:
            values, is_scalar = _cast(x, paddle.float32), np.prod(getattr(scale, "shape", ())) == 1
            # Multiplying by a Python scalar is four times as fast, but may round a tie differently.
            codes = values.scale(1 / float(scale)) if is_scalar and is_training else values / scale
            codes, inside = codes.round_(), None
            if not (
                is_training and codes.size and lowest <= codes.min() and codes.max() <= highest
            ):
                codes, unclipped = codes.clip(lowest, highest), codes
                inside = codes == unclipped if is_training else None
            return _cast(
                codes.scale_(float(scale)) if is_scalar else codes * scale, x.dtype
            ), inside

        is_training = paddle.is_grad_enabled() and not x.stop_gradient
        return _StraightThrough.apply(x, rounding)


def _share(tensor: Any, source: Any) -> None:
    tensor.get_tensor()._share_data_with(source.get_tensor())  # noqa: SLF001


def _method(module: Any, shown: inspect.Signature) -> MethodType:
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return vars(layer)["_eightfold_forward"](*args, **kwargs)

    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = shown.replace(parameters=[first, *shown.parameters.values()])
    return MethodType(paddle.jit.not_to_static(forward), module)


class _StoredMethod:
    """Pickles a patched `forward`, which pickle would store by name, losing the quantizers."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _method, self._arguments


def _state_of(module: Any, shown: inspect.Signature) -> dict[str, Any]:
    kind: Any = type(module)
    return {**kind.__getstate__(module), "forward": _StoredMethod(module, shown)}


def _loading(hook: Any, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    hook(model, state_dict)
    return type(model).set_state_dict(model, state_dict, *args, **kwargs)
