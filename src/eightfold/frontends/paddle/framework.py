"""Paddle as a `Framework`."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import paddle

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.frontends.eager.framework import RECORD, USE_CONVERT, Forward, Framework, Listener
from eightfold.frontends.eager.signature import Signature
from eightfold.frontends.paddle import operations, tracing
from eightfold.frontends.paddle.lowering import POSITION, lower
from eightfold.graph.storage import name_everything

_labels = threading.local()


def _bounded(function: Any, side: str, x: Any, other: Any) -> Any:
    return function(x, other) if paddle.is_tensor(other) else paddle.clip(x, **{side: other})


def _reduced(function: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if isinstance(axis, list) and axis == [0, *range(2, x.ndim)] and x.ndim > 2:
        return function(function(x.flatten(2), 2), 0)  # Ten times as fast as all at once.
    return function(x, axis, keepdims)


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


class _StraightThrough(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, rounding: Any) -> Any:
        return rounding(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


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
        return dict(model.named_parameters()) | dict(model.named_buffers())

    def copy(self, model: Any, kept: Sequence[Any] = ()) -> Any:
        return copy.deepcopy(model, {id(each): each for each in kept})

    def view(self, model: Any, kept: Sequence[Any] = ()) -> Any:
        trained = (x for x in model.parameters() if not x.stop_gradient)
        view = self.copy(model, [*kept, *(x for x in trained if x.dtype == paddle.float32)])
        if any(x.dtype != paddle.float32 for x in view.parameters()):
            view.float()
        view.eval()
        return view

    def replace_forward(self, module: Any, wrapper: Any, shown: inspect.Signature) -> None:
        """As a method, which is what `paddle.Model` and `paddle.jit` expect."""

        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            return vars(layer)["_eightfold_forward"](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = shown.replace(
            parameters=[first, *shown.parameters.values()]
        )
        method = MethodType(paddle.jit.not_to_static(forward), module)
        vars(module).update(forward=method, _eightfold_forward=wrapper)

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
        for position in range(start, tracing.position()) if tracing.is_tracing() else ():
            _labels.found.setdefault(position, (record, path))  # The innermost ends first.

    def export(self, model: Any, forward: Forward, signature: Signature) -> ir.Model:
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
        # Paddle numbers its parameters anew in each copy, so the file would never be the same.
        paths = {id(tensor): path for path, tensor in reversed(self.tensors(model).items())}
        for at, value in enumerate(list(exported.graph.initializers.values())):
            path = paths.get(id(traced.tensors.get(value.name or "")), f"constant_{at}")
            value.name = f"{path}:"
        name_everything(exported)
        return exported

    def refuse_export(self) -> None:
        if not paddle.in_dynamic_mode():
            raise ModelError(USE_CONVERT)

    def fake_quantize(self, x: Any, scale: Any, lowest: Any, highest: Any) -> Any:
        def rounding(x: Any) -> Any:
            values = _cast(x, paddle.float32)
            if np.prod(getattr(scale, "shape", ())) > 1:
                return _cast((values / scale).round_().clip_(lowest, highest) * scale, x.dtype)
            # Paddle's arithmetic is four times as fast with a number, but may tip a tie.
            codes = values.scale(1 / float(scale)) if is_training else values / scale
            return _cast(codes.round_().clip_(lowest, highest).scale_(float(scale)), x.dtype)

        is_training = paddle.is_grad_enabled() and not x.stop_gradient
        return _StraightThrough.apply(x, rounding)


def _loading(hook: Any, model: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    hook(model, state_dict)
    return type(model).set_state_dict(model, state_dict, *args, **kwargs)
