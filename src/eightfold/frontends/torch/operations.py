"""PyTorch's functions that quantizers can surround, and the mode that intercepts them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from eightfold.frontends.eager.framework import ATTENTION, NORMALIZATION, Listener, Operation
from eightfold.frontends.torch.attention import attention

_LAYER = Operation("conv", ("input", "weight", "bias"), weight=1, bias=2)
_PAIR = Operation("add", ("input", "other"), inputs=(0, 1))
_STATISTICS = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
_SPATIAL = ("1d", "2d", "3d")
_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool")
_UNARY = "clamp clip gelu hardsigmoid hardswish hardtanh leaky_relu mean relu relu6 sigmoid silu "
_UNARY += "prelu softmax tanh interpolate pixel_shuffle group_norm layer_norm rms_norm"

_BY_NAME = {
    **{f"conv{rank}": _LAYER for rank in _SPATIAL},
    **{f"conv_transpose{rank}": replace(_LAYER, axis=1) for rank in _SPATIAL},
    "linear": replace(_LAYER, kind="linear"),
    "addmm": Operation("linear", ("input", "mat1", "mat2"), (1,), weight=2, bias=0, axis=1),
    "embedding": Operation("embedding", ("input", "weight"), inputs=(), weight=1),
    **dict.fromkeys(("matmul", "__matmul__"), replace(_PAIR, kind="matmul", weight=1, axis=1)),
    **dict.fromkeys(("mm", "bmm"), Operation("matmul", ("input", "mat2"), (0, 1), 1, axis=1)),
    **{name: replace(_PAIR, kind=name) for name in ("add", "sub", "mul", "div")},
    **{f"__{side}{x}__": replace(_PAIR, kind=x) for x in ("add", "mul") for side in ("", "r")},
    **dict.fromkeys(("cat", "concat", "concatenate"), Operation("cat", ("tensors",), None)),
    **{pool + rank: Operation(pool, ("input",)) for pool in _POOLS for rank in _SPATIAL},
    **{name: Operation(name, ("input",)) for name in _UNARY.split()},
}
_OWNERS = (F, torch, Tensor)

# The keys are the function objects, since compiled code cannot look a function up by name.
OPERATIONS: dict[Any, Operation] = {
    getattr(owner, name): operation
    for name, operation in _BY_NAME.items()
    for owner in _OWNERS
    if hasattr(owner, name) and (owner, name) != (torch, "embedding")
}
OPERATIONS[F.batch_norm] = Operation(NORMALIZATION, ("input", *_STATISTICS))
_OUT_OF_PLACE: dict[Any, Any] = {
    getattr(owner, in_place): getattr(owner, name)
    for name in _BY_NAME
    for owner in _OWNERS
    for in_place in (f"{name}_", f"__i{name}__")
    if hasattr(owner, in_place) and hasattr(owner, name) and name != "addmm"
}
_GATES = {F.silu: torch.sigmoid, F.hardswish: F.hardsigmoid}
_NO_SAVED_INPUT = ("add", "relu", "sigmoid", "sub", "tanh")  # Backward does not need their input.
_FUSED_ATTENTION = Operation(ATTENTION, ("query", "key", "value"), inputs=())
_ATTENTION = F.multi_head_attention_forward
# The same function, but it runs its steps where the original would hand itself to our mode again.
_open_attention = FunctionType(
    _ATTENTION.__code__,
    _ATTENTION.__globals__ | {"has_torch_function": lambda _: False},
    argdefs=_ATTENTION.__defaults__,
)


class Interceptor(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _ATTENTION:
            with self:
                return _open_attention(*args, **kwargs)
        if func is F.scaled_dot_product_attention and self.listener.opens_gates:
            args, kwargs = _FUSED_ATTENTION.bind(args, kwargs)
            return self.listener.step(_FUSED_ATTENTION, args, partial(attention, **kwargs))
        plain = _OUT_OF_PLACE.get(func, func)
        operation = OPERATIONS.get(plain)
        if operation is None or "out" in kwargs or "alpha" in kwargs or "beta" in kwargs:
            return func(*args, **kwargs)
        args, kwargs = operation.bind(args, kwargs)
        listener, is_in_place = self.listener, plain is not func or kwargs.get("inplace")
        if listener.opens_gates and func in _GATES:
            x = args[0].clone() if is_in_place else args[0]
            gate = listener.step(OPERATIONS[_GATES[func]], [x], _GATES[func])
            product = listener.step(OPERATIONS[torch.mul], [x, gate], torch.mul)
            return args[0].copy_(product) if is_in_place else product
        if func is F.batch_norm and listener.freezes_statistics and args[1] is not None:
            args[5] = False
        out_of_place = partial(_out_of_place, plain, operation, kwargs) if is_in_place else None
        return listener.step(operation, args, partial(func, **kwargs), out_of_place)


def _out_of_place(
    function: Callable[..., Any], operation: Operation, kwargs: Any, x: Any, *others: Any
) -> Any:
    keywords = {name: value for name, value in kwargs.items() if name != "inplace"}
    return function(x if operation.kind in _NO_SAVED_INPUT else x.clone(), *others, **keywords)
